"""Only a GPU leaves the host time to rehearse, so here the CPU's runner is made to."""

import pytest

from demask_shard.running.runner import Runner
from tests.support.checkpoints import random_prompt
from tests.support.engines import answers, make_engine, request


@pytest.mark.parametrize(("model", "settings"), [("llada2", {}), ("gemma", {"block_length": 16})])
def test_rehearsing_changes_no_answer(model, settings, monkeypatch):
    prompts = [random_prompt(length) for length in (5, 40)]

    def sampled_answers():
        requests = [request(prompt, temperature=1.0, seed=3, **settings) for prompt in prompts]
        return [answer.token_ids for answer in answers(make_engine(model), requests)]

    expected = sampled_answers()
    collect = Runner.collect

    def collect_after_rehearsing(runner, meanwhile=lambda: None):
        for _ in range(4):  # A round of rehearsals has three tasks.
            meanwhile()
        return collect(runner)

    monkeypatch.setattr(Runner, "collect", collect_after_rehearsing)
    assert all(expected)
    assert sampled_answers() == expected
