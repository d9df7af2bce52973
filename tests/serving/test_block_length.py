"""Warnings about a block length that the model was not trained with."""

import torch

from demask_launcher import DiffusionLLMServing
from tests.support.checkpoints import copy_checkpoint, reference_flags
from tests.support.servers import Stack


def test_a_shard_warns_at_start_up_and_once_for_each_length(tmp_path):
    folder = copy_checkpoint("sdar", tmp_path, block_size=16, tie_word_embeddings=True)
    with Stack(**reference_flags("sdar", model=folder, block_length=4)) as stack:
        assert "The stored head is used" in stack.shard.log
        assert "the default block_length is 4, but sdar was trained with 16" in stack.shard.log
        for length in (4, 8, 16, 8):
            stack.client.generate([1, 2, 3], max_tokens=1, block_length=length)
        assert "a request's block_length is 8" in stack.shard.log
        assert stack.shard.log.count("was trained with") == 2


def test_dinfers_class_warns_of_its_own_default(caplog):
    prompts = torch.tensor([[100, 200, 300]])
    with DiffusionLLMServing(None, num_gpus=0) as server:
        server.generate(prompts, gen_length=1, block_length=32)
        assert "was trained with" not in caplog.text
        server.generate(prompts, gen_length=1)
        server.generate(prompts, gen_length=1)
    assert caplog.text.count("block_length is 128, but demask-demo was trained with 32") == 1
