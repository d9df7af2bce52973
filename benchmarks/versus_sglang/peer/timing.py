"""Times one workload on SGLang, and checks that it did the work that demask does."""

import asyncio
import json
import statistics
import time
from pathlib import Path

from sglang.srt.entrypoints.engine import Engine

from benchmarks.versus_sglang.figures import Timing
from benchmarks.versus_sglang.peer.audit import Audit
from benchmarks.versus_sglang.peer.plan import Load, Plan, Run

MASK_ID = 156895  # fixed in SGLang, as in LLaDA2's vocabulary


def time_load(engine: Engine, plan: Plan, load: Load, folder: Path) -> Timing:
    engine.flush_cache()  # so that no timed run spends time on evicting old prompts
    engine.collective_rpc("begin_audit")
    engine.loop.run_until_complete(_time_run(engine, load, load.warm_up))
    engine.collective_rpc("end_audit", path=str(folder / "audit"))
    audit = Audit(**json.loads((folder / "audit").read_text()))
    _check(audit, plan, load)

    engine.freeze_gc()  # as SGLang advises after a warm-up
    rates, latencies = [], []
    for run in load.runs:
        began = time.perf_counter()
        latencies += engine.loop.run_until_complete(_time_run(engine, load, run))
        rates.append(len(run.prompts) * load.max_tokens / (time.perf_counter() - began))
    latency_ms = 1000 * statistics.median(latencies)
    timing = Timing(rates, statistics.mean(audit.experts_touched), latency_ms)
    print(f"SGLang: {timing}", flush=True)
    return timing


async def _time_run(engine: Engine, load: Load, run: Run) -> list[float]:
    """Returns the seconds that each call took.

    Prompts that arrive together go in one call and nothing streams, which is the least work for
    SGLang.
    """

    async def call(prompts: list[list[int]], arrival: float) -> float:
        await asyncio.sleep(arrival)
        sampling = {"max_new_tokens": load.max_tokens, "temperature": 0, "ignore_eos": True}
        began = time.perf_counter()
        replies = await engine.async_generate(input_ids=prompts, sampling_params=sampling)
        seconds = time.perf_counter() - began
        for reply in replies:
            _check_answer(reply["output_ids"], load)
        return seconds

    if not load.is_staggered:
        return [await call(run.prompts, 0)]
    calls = [call([prompt], at) for prompt, at in zip(run.prompts, run.arrivals, strict=True)]
    return await asyncio.gather(*calls)


def _check_answer(answer: list[int], load: Load) -> None:
    if len(answer) != load.max_tokens or MASK_ID in answer:
        raise SystemExit(
            f"SGLang returned {len(answer)} tokens, of which {answer.count(MASK_ID)} are masks"
        )


def _check(audit: Audit, plan: Plan, load: Load) -> None:
    blocks = len(load.warm_up.prompts) * load.max_tokens // plan.block_length
    if audit.steps != blocks * plan.steps:
        raise SystemExit(
            f"SGLang took {audit.steps} steps, not {plan.steps} for each of {blocks} blocks"
        )
    if audit.routed_outside_graphs:
        raise SystemExit("SGLang ran a forward outside its CUDA graphs, so it is not at its best")
