"""Times one workload on SGLang, and checks that it did the work that demask does."""

import json
import random
import statistics
import time
from pathlib import Path

from sglang.srt.entrypoints.engine import Engine

from benchmarks.versus_sglang.figures import Timing
from benchmarks.versus_sglang.peer.audit import Audit
from benchmarks.versus_sglang.peer.plan import Load, Plan

MASK_ID = 156895  # fixed in SGLang, as in LLaDA2's vocabulary; prompts use the ids below it


def time_load(engine: Engine, plan: Plan, load: Load, folder: Path) -> Timing:
    engine.flush_cache()  # so that no timed run spends time on evicting old prompts
    engine.collective_rpc("begin_audit")
    _run(engine, load)
    engine.collective_rpc("end_audit", path=str(folder / "audit"))
    audit = Audit(**json.loads((folder / "audit").read_text()))
    _check(audit, plan, load)

    engine.freeze_gc()  # as SGLang advises after a warm-up
    timing = Timing(
        [_run(engine, load) for _ in range(load.runs)], statistics.mean(audit.experts_touched)
    )
    print(f"SGLang, {load}: {audit.steps} steps for {audit.blocks} blocks; {timing}", flush=True)
    return timing


def _run(engine: Engine, load: Load) -> float:
    """Returns tokens per second.

    The prompts go in one call and nothing streams, which is the least work for SGLang.
    """
    prompts = [random.choices(range(MASK_ID), k=load.prompt_tokens) for _ in range(load.requests)]
    sampling = {"max_new_tokens": load.max_tokens, "temperature": 0, "ignore_eos": True}
    began = time.perf_counter()
    replies = engine.generate(input_ids=prompts, sampling_params=sampling)
    seconds = time.perf_counter() - began
    for answer in (reply["output_ids"] for reply in replies):
        if len(answer) != load.max_tokens or MASK_ID in answer:
            raise SystemExit(
                f"SGLang returned {len(answer)} tokens, of which {answer.count(MASK_ID)} are masks"
            )
    return load.requests * load.max_tokens / seconds


def _check(audit: Audit, plan: Plan, load: Load) -> None:
    blocks = load.requests * load.max_tokens // plan.block_length
    if (audit.blocks, audit.steps) != (blocks, blocks * plan.steps):
        raise SystemExit(
            f"SGLang took {audit.steps} steps for {audit.blocks} blocks, "
            f"not {plan.steps} each for {blocks}"
        )
    if audit.routed_outside_graphs:
        raise SystemExit("SGLang ran a forward outside its CUDA graphs, so it is not at its best")
