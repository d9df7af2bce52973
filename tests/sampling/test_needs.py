import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from demask_shard.sampling.needs import MOST_LOGITS, Need, group_by_need
from demask_shard.step.rows import NO_BIAS, HeadInputs, greedy_rows, join_rows

VOCABULARY = 157184
KINDS = {  # what rows of each kind ask for, and what they then need
    "greedy": (lambda count: {}, Need.GREEDY),
    "unused biases": (lambda count: biases(count, NO_BIAS), Need.GREEDY),
    "biased": (lambda count: biases(count, 7), Need.LOGITS),
    "sampled": (lambda count: {"temperatures": np.ones(count, np.float32)}, Need.LOGITS),
    "smoothed": (lambda count: {"keep_slots": np.zeros(count, np.int32)}, Need.EXPECTED_EMBEDDING),
    "constrained": (lambda count: {}, Need.BITMASK),
}


def biases(count, token_id):
    return {
        "bias_ids": np.full((count, 2), token_id, np.int32),
        "bias_amounts": np.ones((count, 2), np.float32),
    }


@given(
    st.lists(st.tuples(st.sampled_from(list(KINDS)), st.integers(1, 500)), min_size=1, max_size=6)
)
def test_every_row_goes_once_through_what_it_needs_and_no_more_and_comes_back_in_its_place(
    requests,
):
    groups, needs = [], []
    for kind, count in requests:
        fields, need = KINDS[kind]
        groups.append(greedy_rows(len(needs) + np.arange(count))._replace(**fields(count)))
        needs += [need] * count
    constrained = [row for row, need in enumerate(needs) if need is Need.BITMASK]
    bitmasks = {row: np.array([row], np.int32) for row in reversed(constrained)}
    grouped = group_by_need(HeadInputs(join_rows(groups), bitmasks), VOCABULARY)
    if constrained:
        last_rows = grouped.rows.tokens[-len(constrained) :]
        assert grouped.bitmasks[:, 0].tolist() == last_rows.tolist()

    visited = [
        (token, chunk.need) for chunk in grouped.chunks for token in grouped.rows.tokens[chunk.rows]
    ]
    assert grouped.in_row_order(np.array(visited)).tolist() == [
        list(pair) for pair in enumerate(needs)
    ]
    for chunk in grouped.chunks:
        assert (
            chunk.need is Need.GREEDY
            or (chunk.rows.stop - chunk.rows.start) * VOCABULARY <= MOST_LOGITS
        )


@given(rows=st.integers(1, 200_000), vocabulary=st.sampled_from([1, 512, VOCABULARY, 262_144]))
def test_stored_logits_fit_in_memory_and_in_a_grid_even_for_greedy_rows(rows, vocabulary):
    inputs = HeadInputs(greedy_rows(np.arange(rows)), bitmasks={})
    chunks = group_by_need(inputs, vocabulary, fused_head=False).chunks
    sizes = [chunk.rows.stop - chunk.rows.start for chunk in chunks]
    assert sum(sizes) == rows
    assert max(sizes) <= min(MOST_LOGITS // vocabulary, 65_535)
