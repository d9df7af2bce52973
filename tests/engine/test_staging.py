import numpy as np
import pytest
import torch

from demask_shard.running.staging import Column, StagedColumns


@pytest.mark.parametrize("always_sent", [0, 1, 8, 100])
def test_a_smaller_step_leaves_padding_and_no_stale_entries(always_sent):
    columns = [Column((3,), padding=-1), Column((3, 2), torch.float32, 0.5), Column((8,))]
    staged = StagedColumns(columns, torch.device("cpu"), always_sent)
    staged.fill([np.array([1, 2, 3]), np.ones((3, 2)), np.arange(8)])
    staged.send()
    assert staged.tensors[2].tolist() == list(range(8))
    staged.fill([np.array([9]), np.full((1, 2), 2.0), np.array([7, 7])])
    staged.send()
    assert staged.tensors[0].tolist() == [9, -1, -1]
    assert staged.tensors[1].tolist() == [[2, 2], [0.5, 0.5], [0.5, 0.5]]
    assert staged.tensors[2][:2].tolist() == [7, 7]
    assert all(tensor.data_ptr() % 16 == 0 for tensor in staged.tensors)
