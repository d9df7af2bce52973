"""Steps that compile kernels and measure memory before any request depends on either."""

from array import array
from collections.abc import Sequence

import numpy as np

from demask_shard.running.packing import pack_lanes
from demask_shard.running.runner import Runner
from demask_shard.step.controls import Adjustments, Controls, CutOffs, Measure
from demask_shard.step.pages import PAGE_SIZE, PageTable, pages_for
from demask_shard.step.rows import greedy_rows
from demask_shard.step.segments import Segment, Visibility


def warm_up(runner: Runner, tokens: int, measures: Sequence[Measure]) -> None:
    """Runs steps with that many tokens in each lane, once for each way through the sampler.

    Every token is a row. `measures` are those that the model's requests can ask for. The steps
    overwrite page 0.
    """
    length = min(tokens, PAGE_SIZE, runner.model.config.max_positions)
    pages = array("i", [0])
    table = PageTable(pages, window=pages if runner.cache.has_window_pool else None)
    segment = Segment(0, np.zeros(length, np.int32), table, Visibility(length))
    lane = [segment] * pages_for(tokens)
    lanes = [lane] * runner.model.backend.split.attention_groups
    inputs = pack_lanes(lanes, runner.lane_length(len(lane) * length))
    greedy = greedy_rows(np.arange(len(inputs.token_ids)))
    runner.run(inputs, greedy)

    sampled = greedy._replace(temperatures=np.ones_like(greedy.temperatures))
    if runner.cache.kept is not None:
        sampled = sampled._replace(keep_slots=np.zeros_like(greedy.keep_slots))
    runner.run(inputs, sampled)
    all_rows = slice(len(sampled.tokens))
    for measure in measures:
        runner.run(inputs, sampled, [Controls(all_rows, measure=measure)])
    one = np.ones(1, np.float32)
    one_adjustment = Adjustments(np.zeros(1, np.int32), biases=one, divisors=one, penalties=one)
    steering = Controls(all_rows, CutOffs(top_p=0.9), one_adjustment, wants_details=True)
    runner.run(inputs, sampled, [steering])
