import math
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demask_shard.decoding.predictions import read_predictions
from demask_shard.kernels.batch import SUMMARY_WIDTH, Summary


@given(counts=st.lists(st.integers(0, 6), min_size=1, max_size=8), data=st.data())
def test_each_segment_gets_its_own_rows_as_soon_as_they_arrive_however_they_are_cut(counts, data):
    total = sum(counts)
    summaries = np.random.default_rng(total).uniform(0, 50, (total, SUMMARY_WIDTH)).astype(np.float32)
    for row in data.draw(st.sets(st.integers(0, total), max_size=2)) - {total}:
        summaries[row, row % SUMMARY_WIDTH] = math.inf if row % 2 else math.nan
    cuts = sorted(data.draw(st.sets(st.integers(1, total + 1))) - {total + 1} | {total})
    taken = []

    def arrivals():
        for cut in cuts:
            taken.append(cut)
            yield summaries[:cut]

    rows = [range(100 * n, 100 * n + count) for n, count in enumerate(counts)]
    for positions, end, predictions in zip(rows, accumulate(counts), read_predictions(arrivals(), rows), strict=True):
        assert all(cut < end for cut in taken[:-1])
        own = summaries[end - len(positions) : end]
        assert (predictions is None) == (not np.isfinite(own).all())
        for position, row in zip(positions, map(Summary._make, own.tolist()), strict=True) if predictions else ():
            assert predictions.token[position] == int(row.candidate_id)
            assert predictions.confidence[position] == pytest.approx(
                math.exp(row.candidate_logit - row.biased_log_norm)
            )
            assert predictions.in_full()[position] == row
