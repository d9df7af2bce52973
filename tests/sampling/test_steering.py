"""Cut-offs, penalties, biases and ranked tokens in the engine."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from demask_shard.scheduling.messages import Failure
from tests.engine.test_on_each_device import chi_square_excess
from tests.support.checkpoints import (
    EOS,
    MASK,
    llama_checkpoint,
    poisoned_checkpoint,
    random_prompt,
)
from tests.support.engines import answers, logits_of, make_engine, request, run
from tests.support.grammars import small_vocabulary
from tests.support.plain_decoding import decode_plainly

PENALTIES = {"presence_penalty": 0.7, "frequency_penalty": -0.4, "repetition_penalty": 1.6}
BIASES = {7: 6.0, 300: 5.0, 41: -100.0}
EVERYTHING = {
    **PENALTIES,
    "temperature": 3.0,
    "top_k": 30,
    "top_p": 0.8,
    "min_p": 0.02,
    "logit_bias": BIASES,
    "logprobs": True,
    "top_logprobs": 3,
    "block_length": 8,
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def engines(request, tmp_path_factory):
    folders = {"llada2": "llada2", "llada": "llada"}
    folders["llama"] = llama_checkpoint(tmp_path_factory.mktemp("llama"))
    options = {"device": request.param, "step_tokens": 512, "max_waiting": 10_000}
    return {
        name: make_engine(folder, tokenizer=small_vocabulary().tokenizer, **options)
        for name, folder in folders.items()
    }


@pytest.mark.parametrize(
    ("name", "rule"),
    [("llada2", "threshold"), ("llada2", "credit"), ("llada2", "joint"), ("llada", "fixed")],
)
@pytest.mark.parametrize("temperature", [0.0, 2.0])
def test_penalties_and_ranked_tokens_equal_plain_decoding(engines, name, rule, temperature):
    prompt = random_prompt(5)
    settings = {"rule": rule, "steps": 3, "max_post_edit_steps": 2, "threshold": 0.5}
    settings |= {"block_length": 8, "cache": "none", "temperature": temperature, **PENALTIES}
    one = request(prompt, 19, logprobs=True, top_logprobs=20, logit_bias=BIASES, **settings)
    [answer] = answers(engines[name], [one])
    expected = decode_plainly(
        engines[name].model,
        prompt + [MASK] * 19,
        one.settings,
        whole_blocks=name == "llada2",
        logit_bias=BIASES,
    ).values()
    assert answer.token_ids == [each.token_id for each in expected]
    assert answer.logprobs == pytest.approx([own[token_id] for token_id, own in expected], abs=1e-3)
    for top, (_, own) in zip(answer.top_logprobs, expected, strict=True):
        likeliest = [token_id for token_id in np.argsort(-own) if token_id != MASK][:20]
        assert list(top.values()) == pytest.approx(own[likeliest], abs=1e-3)
        assert list(top.values()) == pytest.approx(own[list(top)], abs=1e-3)


@pytest.mark.parametrize("name", ["llada2", "llada", "llama"])
def test_a_stop_id_comes_as_soon_as_min_tokens_lets_it(engines, name):
    eager = {"stop_ids": [EOS], "logit_bias": {EOS: 100.0}, "block_length": 8}
    requests = [request(random_prompt(5), 24, min_tokens=n, **eager) for n in (0, 1, 3, 13)]
    assert [answer.index(EOS) for answer in run(engines[name], requests)] == [0, 1, 3, 13]


def test_cut_candidates_follow_the_distribution_that_transformers_samples_from(engines):
    engine, prompt = engines["llada2"], random_prompt(3)
    settings = {"block_length": 4, "temperature": 4.0, "top_k": 60, "top_p": 0.8, "min_p": 0.02}
    requests = [request(prompt, 1, seed=seed, **settings) for seed in range(2000)]
    token_ids = [token_id for [token_id] in run(engine, requests)]

    scores = logits_of(engine.model, [*prompt, MASK], 4)[3:] / 4
    scores[0, MASK] = -torch.inf
    for warper in (TopKLogitsWarper(60), TopPLogitsWarper(0.8), MinPLogitsWarper(0.02)):
        scores = warper(None, scores)
    kept = scores[0].isfinite()
    assert set(token_ids) == set(kept.nonzero()[:, 0].tolist())
    # The statistic pools the rare tokens, and needs that pool to have some probability.
    logits = scores[0].clamp(min=scores[0][kept].min() - 30)
    assert chi_square_excess(token_ids, logits) < 4
    assert chi_square_excess(token_ids, logits * 2) > 4  # The test can tell.


def test_penalised_tokens_follow_the_penalised_distribution(engines):
    engine, prompt, answer = engines["llada2"], random_prompt(20), random_prompt(16, seed=1)
    text = prompt + answer + 3 * answer[:6]  # Some tokens of the answer have come four times.
    settings = {"repetition_penalty": 2.0, "frequency_penalty": 2.0, "presence_penalty": 2.0}
    settings |= {"block_length": 1, "temperature": 6.0, "logit_bias": dict.fromkeys(answer, 80.0)}
    requests = [
        replace(request(text, 1, seed=seed, **settings), answer_tokens=len(text) - len(prompt))
        for seed in range(800)
    ]
    token_ids = [token_id for [token_id] in run(engine, requests)]

    biased = logits_of(engine.model, [*text, MASK], 1)[-1:].clone()
    biased[0, MASK] = -1e4
    biased[0, answer] += 80
    repeated = RepetitionPenaltyLogitsProcessor(2.0)(torch.tensor([text]), biased)[0]
    counts = torch.bincount(torch.tensor(text[len(prompt) :]), minlength=len(repeated))
    penalised = repeated - 2.0 * counts - 2.0 * (counts > 0)
    assert chi_square_excess(token_ids, penalised / 6) < 4
    for incomplete in (biased[0], repeated):  # The test can tell.
        assert chi_square_excess(token_ids, incomplete / 6) > 4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llada2", {"rule": "joint", "penalty_lambda": 3.0, "max_post_edit_steps": 2}),
        ("llada2", {"rule": "soft"}),
        ("llada", {"cont_weight": 0.3}),
        ("llama", {}),
    ],
)
@pytest.mark.parametrize("cut_off", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}])
def test_the_narrowest_cut_is_greedy(engines, name, settings, cut_off):
    settings = {"block_length": 8, "logprobs": True, **settings}
    greedy = request(random_prompt(5), 11, **settings)
    narrow = request(random_prompt(5), 11, temperature=5.0, **cut_off, **settings)
    expected, answer = answers(engines[name], [greedy, narrow])
    assert (answer.token_ids, answer.fixed_at) == (expected.token_ids, expected.fixed_at)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-2)


@pytest.mark.parametrize("name", ["llada2", "llada", "llama"])
def test_no_neighbour_changes_an_answer_and_each_can_move(engines, name):
    engine = engines[name]
    digits = {"grammar": "start: /[0-9]{12}/", "stop_ids": [EOS]}
    requests = [
        request(random_prompt(8), 16, seed=1, **EVERYTHING),
        request(random_prompt(9), 16, block_length=8),
        request(random_prompt(3), 16, seed=2, **EVERYTHING, **digits),
        request(random_prompt(4), 16, block_length=8, **digits),
        request(random_prompt(6), 16, block_length=8, temperature=2.0, top_p=0.5),
    ]
    alone = [answers(engine, [one])[0] for one in requests]
    together = answers(engine, requests, stagger=1)
    for answer, expected in zip(together, alone, strict=True):
        assert answer.token_ids == expected.token_ids
        assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert list(map(list, answer.top_logprobs)) == list(map(list, expected.top_logprobs))
    assert small_vocabulary().decode(alone[2].token_ids).isdigit()

    done, rest = alone[0].token_ids[:8], alone[0].token_ids[8:]
    moved = replace(requests[0], prompt=random_prompt(8) + done, max_tokens=8, answer_tokens=8)
    assert run(engine, [moved]) == [rest]


def test_a_request_that_computes_nan_fails_alone(tmp_path):
    engine = make_engine(poisoned_checkpoint(tmp_path, 77))
    healthy = request([1, 2], 4, **EVERYTHING)
    expected = run(engine, [healthy])
    assert run(engine, [request([77], 4, **EVERYTHING), healthy]) == [Failure.NOT_FINITE, *expected]
