"""What sampling and each rule add to a step, over greedy threshold decoding, through the router."""

import asyncio
from dataclasses import replace
from typing import Any

from benchmarks.cases import SETTINGS, SHAPE
from benchmarks.tables import table
from demask import AsyncClient
from demask_launcher.child import serving
from demask_launcher.load import Workload, measure

# On random weights each of these unmasks a token or two per step.
VARIANTS: dict[str, dict[str, Any]] = {
    "Greedy threshold": {"rule": "threshold"},
    # This variant does the work of sampling, on greedy's tokens.
    "Temperature 0.001": {"rule": "threshold", "temperature": 0.001},
    "Temperature 1": {"rule": "threshold", "temperature": 1.0},
    **{
        rule.capitalize(): {"rule": rule}
        for rule in ("credit", "hierarchy", "fixed", "soft", "joint")
    },
    "Joint with a penalty": {"rule": "joint", "penalty_lambda": 1.0},
}
RUNS = {1: 4, 64: 1}  # by requests; few requests differ most in the experts that they touch


async def compare(address: str, requests: int) -> dict[str, str]:
    workload = Workload(requests=requests, max_tokens=64, runs=RUNS[requests], warmup_runs=0)
    async with AsyncClient(address) as client:
        # All get the same prompts. This puts those in the prefix cache, so that no variant's steps
        # include a prefill.
        await measure(client, replace(workload, max_tokens=32), SETTINGS, f"{requests}")
        results = {
            name: await measure(client, workload, settings, f"{requests}")
            for name, settings in VARIANTS.items()
        }
    baseline = results["Greedy threshold"]["ms_per_step"]
    cells = {}
    for name, result in results.items():
        milliseconds = result["ms_per_step"]
        change = milliseconds / baseline - 1
        cells[name] = f"{milliseconds:.2f} ({change:+.0%}), {result['experts_touched']:.0f}"
    return cells


def main() -> None:
    with serving(model=SHAPE, load_format="random", device="cuda") as address:
        columns = {requests: asyncio.run(compare(address, requests)) for requests in RUNS}
    rows = [
        {"Variant": name}
        | {f"{requests} x 256: ms, experts": cells[name] for requests, cells in columns.items()}
        for name in VARIANTS
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
