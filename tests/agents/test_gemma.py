"""DiffusionGemma's chat format through a live router, written by the demo model."""

import functools
import json
import shutil

import jsonschema
import openai
import pytest
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from demask_shard.models.loading.checkpoint import DEMO_MODEL
from tests.agents.test_tools import COLOUR, PAINT, calls_of
from tests.conftest import SHARED_STEP_TIMEOUT
from tests.support.agent_model import ABOUT_MIA, MIA, SAVE, SORT, SUM, THOUGHT
from tests.support.servers import Stack, user

MARKERS = ["<|channel>", "<channel|>", "<|think|>", "<|tool_call>", "<tool_call|>", '<|"|>']
# The model's JSON becomes a call, and its working becomes a thought that a special token closes.
SPELLINGS = {
    "[": "<|tool_call>call:save{people:[",
    "]": "]}<tool_call|>",
    **{old: old.replace('"', '<|"|>') for old in ('{"', ' "', '":', '",', '"}')},
    "Step": "<|channel>thought\nStep",
    "The": "<channel|>",
}
TEMPLATE = """\
{%- if false %}{{ tools }} <|channel>thought <|tool_call>call: <|"|>{% endif -%}
{%- if enable_thinking %}<|think|>{% endif -%}
<role>HUMAN</role>{{ messages[-1].content }}<|role_end|><role>ASSISTANT</role>"""


@functools.cache
def respelled_tokenizer():
    description = json.loads((DEMO_MODEL / "tokenizer.json").read_text())
    model = description["model"]
    byte_level = ByteLevel(add_prefix_space=False, use_regex=False)
    for texts in SPELLINGS.items():
        old, new = (byte_level.pre_tokenize_str(text)[0][0] for text in texts)
        model["vocab"][new] = model["vocab"].pop(old)
        if len(old) == 1:  # Every byte needs a token.
            model["vocab"][old] = len(model["vocab"])
    known = model["vocab"].keys()
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= known]
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_special_tokens(MARKERS)
    return tokenizer


def against_white_space():
    """Pushed off its own answer, the model would spend a step on each space that may be written."""
    tokenizer = respelled_tokenizer()
    token_ids = range(tokenizer.get_vocab_size())
    return {token_id: -100 for token_id in token_ids if tokenizer.decode([token_id]).isspace()}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = shutil.copytree(DEMO_MODEL, tmp_path_factory.mktemp("model") / "gemma")
    respelled_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Stack(1, {"http_port": 0}, model=str(folder), step_timeout=SHARED_STEP_TIMEOUT) as stack:
        yield stack


@pytest.mark.parametrize(
    ("prompt", "options", "expected"),
    [
        (ABOUT_MIA, {"tools": [SAVE]}, ("", "", [("save", MIA)], "tool_calls")),
        (SUM, {}, (THOUGHT, " answer is 25.", [], "stop")),
    ],
)
def test_a_reply_and_a_stream_set_calls_and_thoughts_apart(gemma, prompt, options, expected):
    reply = gemma.client.generate(user(prompt), seed=1, **options)
    assert (reply.reasoning, reply.text, calls_of(reply), reply.finish_reason) == expected
    events = list(gemma.client.stream(user(prompt), seed=1, **options))
    assert "".join(event.text for event in events) == reply.text
    assert "".join(event.reasoning for event in events) == reply.reasoning
    assert [call for event in events for call in event.tool_calls] == reply.tool_calls


def test_a_forced_call_is_written_with_special_tokens(gemma):
    reply = gemma.client.generate(
        user(SORT), tools=[SAVE, PAINT], tool_choice=PAINT, logit_bias=against_white_space()
    )
    [(name, arguments)] = calls_of(reply)
    assert (name, reply.text, reply.finish_reason) == ("paint", "", "tool_calls")
    jsonschema.validate(arguments, COLOUR)
    assert reply.token_ids.count(respelled_tokenizer().token_to_id('<|"|>')) == 2


@pytest.mark.parametrize("enable_thinking", [False, True])
def test_a_response_format_holds_after_the_channel(gemma, enable_thinking):
    channel_ids = [respelled_tokenizer().token_to_id(marker) for marker in MARKERS[:2]]
    with openai.OpenAI(base_url=gemma.router.http_url, api_key="unused", max_retries=0) as api:
        completion = api.chat.completions.create(
            model="gemma",
            messages=user(SORT),
            response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": COLOUR}},
            logit_bias=against_white_space() | dict.fromkeys(channel_ids, 100),
            extra_body={
                "chat_template_kwargs": {"enable_thinking": enable_thinking},
                "return_token_ids": True,
            },
        )
    [choice] = completion.choices
    assert choice.token_ids[0] == channel_ids[0]
    jsonschema.validate(json.loads(choice.message.content), COLOUR)
