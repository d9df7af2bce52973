"""The workloads, with the seeded prompts and arrivals that every contender gets."""

import random

from benchmarks.cases import TOKEN_IDS, WORKLOADS
from benchmarks.versus_sglang.peer.plan import Load, Run
from demask_launcher.load import Workload, arrival_times

# This is the rate of the distribution. The seeded arrivals of the timed run happen to come faster,
# at 16 per second.
STAGGERED = Workload(requests=48, rate=12, runs=1)
COMPARED = [*WORKLOADS, STAGGERED]


def load_of(workload: Workload) -> Load:
    """No two prompts are alike, so no prefix cache can help."""
    chance = random.Random(repr(workload))

    def draw_run() -> Run:
        length = workload.prompt_tokens
        prompts = [chance.choices(TOKEN_IDS, k=length) for _ in range(workload.requests)]
        return Run(prompts, arrival_times(workload.requests, workload.rate, chance))

    return Load(workload.max_tokens, draw_run(), [draw_run() for _ in range(workload.runs)])
