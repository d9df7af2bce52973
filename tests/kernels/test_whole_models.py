"""The families that need kernel paths of their own, from the prompt to the answer."""

import pytest
import torch

from demask_shard.engine import backend_choice
from demask_shard.kernels import Kernels, cuda
from tests.support.checkpoints import random_prompt
from tests.support.engines import answers, make_engine, request
from tests.support.ways import OWN_WAYS


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the traces on these kernels")
@pytest.mark.parametrize("way", ["canvas", "indel", "speculative", "scheduled"])
def test_tritons_interpreter_gives_the_twins_answer(way, monkeypatch):
    family, settings = OWN_WAYS[way]
    brief = {"max_denoising_steps": 2, "steps": 1, "max_post_edit_steps": 0}
    one = request(random_prompt(27), 3, logprobs=True, **settings | brief)
    [expected] = answers(make_engine(family), [one])

    monkeypatch.setattr(backend_choice, "kernels_for", lambda _: Kernels.from_module(cuda))
    monkeypatch.setattr("demask_shard.engine.startup.warm_up", lambda *_: None)
    [answer] = answers(make_engine(family), [one])
    assert answer.token_ids == expected.token_ids
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=2e-3)
