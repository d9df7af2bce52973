import torch

from demask_shard.engine.staging import Column, StagedColumns


def test_a_smaller_upload_leaves_padding_and_no_stale_entries():
    staged = StagedColumns([Column((3,), -1), Column((3, 2), 0.5, torch.float32), Column((8,))], torch.device("cpu"))
    staged.upload([torch.tensor([1, 2, 3]), torch.ones(3, 2), torch.arange(8)])
    staged.upload([torch.tensor([9]), torch.full((1, 2), 2.0), torch.tensor([7, 7])])
    assert staged.tensors[0].tolist() == [9, -1, -1]
    assert staged.tensors[1].tolist() == [[2, 2], [0.5, 0.5], [0.5, 0.5]]
    assert staged.tensors[2][:2].tolist() == [7, 7]
    assert all(tensor.data_ptr() % 16 == 0 for tensor in staged.tensors)
