"""What each loop takes and refuses, and the whole stack on trained weights."""

from unittest import mock

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from demask import DemaskError, Hole
from demask_shard.step.noise import gumbel, noise_keys
from tests.support.checkpoints import reference_flags
from tests.support.servers import Stack, user

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    user("What is the capital of France?"),
    user("请用中文写一句关于春天的话。"),
    user("Repeat exactly: 🙂🎉🚀 héllo wörld"),
    user("Write a Python function that reverses a string."),
    user("Fix this code:\n```c\nint main() {\n\treturn x\n}\n```"),
    user("Count from 1 to 20."),
    user("Translate to German: The weather is lovely today."),
    user("Give me JSON for a user named Ada, aged 36."),
    [{"role": "system", "content": "You are a pirate."}, *user("Say hello.")],
    [
        *user("My name is Sam."),
        {"role": "assistant", "content": "Hello, Sam!"},
        *user("What is my name?"),
    ],
]


@pytest.fixture(scope="module")
def full_attention():
    with Stack(**reference_flags("llada")) as stack:
        yield stack


@pytest.fixture(scope="module")
def smollm():
    try:
        snapshot_download(SMOLLM, allow_patterns=["config.json"])
    except Exception as error:
        pytest.skip(f"the hub is out of reach: {error}")
    with Stack(model=SMOLLM) as stack:
        yield stack


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "soft"}, "rule must be one of .* in the full_attention loop, not 'soft'"),
        ({"rule": "joint"}, "rule must be one of .* in the full_attention loop, not 'joint'"),
        ({"edit_threshold": 0.5}, "edit_threshold does not apply.*full_attention loop"),
        ({"cache": "none", "prefix_look": 4}, "prefix_look does not apply without a cache"),
    ],
)
def test_full_attention_refuses_by_name(full_attention, options, message):
    with pytest.raises(DemaskError, match=f"INVALID_ARGUMENT: {message}"):
        full_attention.client.generate([1], **options)


def test_full_attention_decodes_every_block_when_early_stop_is_off(full_attention):
    options = {"max_tokens": 24, "block_length": 8, "rule": "fixed", "steps": 2}
    stop_id = full_attention.client.generate([1, 2], **options).token_ids[0]
    for early_stop, steps in ((True, 2), (False, 6)):
        reply = full_attention.client.generate(
            [1, 2], stop_token_ids=[stop_id], early_stop=early_stop, **options
        )
        assert (reply.token_ids, reply.finish_reason, reply.stats.steps) == ([], "stop", steps)


@pytest.mark.parametrize("options", [{"rule": "threshold"}, {"threshold": 0.5}, {"cache": "dual"}])
def test_jacobi_takes_no_rule(smollm, options):
    with pytest.raises(
        DemaskError, match=f"INVALID_ARGUMENT: {next(iter(options))} does not apply.*jacobi loop"
    ):
        smollm.client.generate("x", **options)


def test_a_causal_model_fills_no_hole(smollm):
    with pytest.raises(DemaskError, match="INVALID_ARGUMENT: infilling needs a diffusion model"):
        smollm.client.infill(["x", Hole(1)])


def test_smollm2_answers_exactly_as_transformers_does(smollm):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    replies = smollm.generate_all(
        [(chat, {"max_tokens": 40, "include_stop": True}) for chat in CHATS]
    )
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        CHATS, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    outputs = model.generate(**inputs, max_new_tokens=40, do_sample=False)[
        :, inputs["input_ids"].shape[1] :
    ].tolist()
    for reply, output in zip(replies, outputs, strict=True):
        expected = (
            output[: output.index(tokenizer.eos_token_id) + 1]
            if tokenizer.eos_token_id in output
            else output
        )
        assert reply.token_ids == expected
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert sum(reply.stats.steps for reply in replies) < sum(
        len(reply.token_ids) for reply in replies
    )


@pytest.mark.slow
def test_penalties_and_cut_offs_on_smollm2_equal_transformers(smollm):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    prompt = smollm.client.tokenize(CHATS[0])
    [paris] = tokenizer.encode(" Paris")
    options = {"max_tokens": 20, "min_tokens": 16, "repetition_penalty": 1.3, "block_length": 4}
    options["logit_bias"] = {paris: -4.0}
    theirs = {"max_new_tokens": 20, "min_new_tokens": 16, "repetition_penalty": 1.3}
    theirs["sequence_bias"] = [[[paris], -4.0]]
    greedy = smollm.client.generate(prompt, include_stop=True, **options)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, **theirs)
    assert greedy.token_ids == expected[0, len(prompt) :].tolist()

    # With our noise in place of its own, transformers must draw the same tokens.
    cut_offs = {"temperature": 2.0, "top_k": 40, "top_p": 0.8, "min_p": 0.05}
    sampled = smollm.client.generate(prompt, seed=1, include_stop=True, **options, **cut_offs)
    assert sampled.token_ids != greedy.token_ids

    def draw_as_we_do(probabilities, num_samples):
        position = len(prompt) + len(drawn) - 1
        noise = gumbel(noise_keys(1, np.array([position]), 0), np.arange(probabilities.shape[1]))
        drawn.append(int((probabilities.log() + torch.from_numpy(noise)).argmax()))
        return torch.tensor([[drawn[-1]]])

    drawn = []
    with mock.patch("torch.multinomial", draw_as_we_do):
        model.generate(torch.tensor([prompt]), do_sample=True, **theirs, **cut_offs)
    assert sampled.token_ids == drawn
