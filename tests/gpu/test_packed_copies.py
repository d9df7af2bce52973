"""The packed copies of large dense matrices, through a shard's life."""

import pytest
import torch

from demask import Admin
from tests.gpu.shapes import shortened
from tests.support.checkpoints import random_prompt
from tests.support.servers import Stack
from tests.support.updates import ADMIN, KEY

pytestmark = pytest.mark.gpu
FLAGS = {"device": "cuda", "load_format": "random", "kv_tokens": 4096, "step_tokens": 256}
REQUEST = {"max_tokens": 16, "ignore_eos": True, "logprobs": True}


def test_hopper_makes_them_by_default_and_again_after_a_sleep(tmp_path):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("packing is the default on Hopper alone")
    folder = shortened("sdar-4b", tmp_path, layers=3)
    made = "7 of 7 large dense matrices have packed copies"
    with (
        Stack(environment=ADMIN, model=str(folder), gpu_memory_fraction=1.0, **FLAGS) as stack,
        Admin(stack.address, api_key=KEY) as admin,
    ):
        assert stack.shard.log.count(made) == 1
        before = stack.client.generate(random_prompt(100), **REQUEST)
        admin.sleep()
        admin.wake()
        after = stack.client.generate(random_prompt(100), **REQUEST)
        assert stack.shard.log.count(made) == 2
    assert (after.token_ids, after.logprobs) == (before.token_ids, before.logprobs)
