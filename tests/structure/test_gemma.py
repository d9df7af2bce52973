"""DiffusionGemma's arguments and its thinking channel, whose markers are special tokens."""

import asyncio
import functools
import json
import random

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from demask import DemaskError
from demask.requests import generate_request
from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from demask_router.answer import join_commits
from demask_router.model import Model
from demask_router.prompts import read_prompt
from demask_router.structure.form import CHANNEL, Form, Thinking
from demask_router.structure.planning import form_of
from demask_router.structure.reader import Reader
from demask_router.structure.tools import Tool
from demask_router.tokenizer import ModelTokenizer
from demo.tokenizer import END_OF_TEXT_ID, MASK_ID
from tests.structure.test_tool_calls import WEATHER, WRITTEN, form_for, parse, vocabulary_with
from tests.support.checkpoints import PUBLISHED, needs_published
from tests.support.grammars import Vocabulary, small_vocabulary

QUOTE = '<|"|>'
OPEN, CLOSE = "<|channel>thought\n", "<channel|>"
MARKERS = [
    *("<bos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", CLOSE, QUOTE, "<|tool>", "<tool|>"),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
]
# It has the published template's signs, and ends its prompts in the same ways.
OWN_TEMPLATE = """\
{% if false %}{{ tools }}{{ messages[0].tool_calls }}<|tool_call>call:<|"|>{% endif %}
{% if enable_thinking %}<|think|>{% endif %}
{% for message in messages %}<|turn>{{ message.content }}<turn|>{% endfor %}
{% if enable_thinking and messages[-1].role == 'tool' %}{{ '<|channel>thought\\n' }}{% endif %}"""
TEMPLATES = ["own", pytest.param("published", marks=needs_published)]

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
CALL = f"<|tool_call>call:weather{{city:{QUOTE}Oslo{QUOTE}}}<tool_call|>"
QUESTION = [{"role": "user", "content": "Rain?"}]
AFTER_RESULT = [
    *QUESTION,
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "weather"}}]},
    {"role": "tool", "tool_call_id": "a", "content": "Yes"},
]
THINKING_ON = {"chat_template_kwargs": {"enable_thinking": True}}


def call_with(arguments):
    """A single quote stands for the marker."""
    return f"<|tool_call>call:weather{arguments}<tool_call|>".replace("'", QUOTE)


def written(value):
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, list):
        return "[" + ",".join(map(written, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{written(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


KEYS = st.sampled_from(["a", "a b", "é", "ids[]", "$ref", "1", "true", 'say "hi"'])
WORDS = st.sampled_from([*'a"\\\n{}[]:,< é', "<tool_call|>", CLOSE])
STRINGS = st.lists(WORDS, max_size=4).map("".join)
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_arguments_are_read_back_and_fit_the_grammar_of_any_object(arguments):
    text = f"<|tool_call>call:weather{written(arguments)}<tool_call|>"
    form = form_for("gemma", thinking=Thinking.OPTIONAL, thought=CHANNEL)
    assert parse(form, *text) == ("", "", [("weather", arguments)])
    vocabulary, grammar = grammar_for('{"type": "object"}', markers_are_tokens=False)
    assert vocabulary.accepts(grammar, text)


def test_spaces_and_quoted_keys_are_read_and_no_number_is_rounded():
    call = call_with("{ a : [ 0.10000000000000000001 , {} ], 'b:c': '' }")
    body = call.removeprefix("<|tool_call>").removesuffix("<tool_call|>")
    [(_, arguments)] = form_for("gemma").syntax.parse(body, {})
    assert arguments == '{"a": [0.10000000000000000001, {}], "b:c": ""}'


@pytest.mark.parametrize(
    "arguments",
    [
        *("", "[]", "{a}", "{a:}", "{:1}", "{a:1,}", "{a:1 b:2}", "{a:[1}", "{a:1}}", "{a:01}"),
        *("{a:Oslo}", '{a:"Oslo"}', '{"a":1}', "{a:'Oslo}", "{a:NaN}", "{a:truer}"),
        pytest.param("{a:" + "[" * 5000 + "}", id="deep"),
    ],
)
def test_a_malformed_call_stays_text_and_spoils_no_later_one(arguments):
    bad = call_with(arguments)
    assert parse(form_for("gemma"), bad + CALL) == ("", bad, [("weather", {"city": "Oslo"})])


@functools.cache
def grammar_for(schema_text, markers_are_tokens):
    tools = (Tool("weather", json.loads(schema_text), True, "tools[0]"),)
    form = form_for("gemma", tools, forced=True, parallel=False)
    vocabulary, marker_ids = vocabulary_with(form.markers if markers_are_tokens else ())
    return vocabulary, vocabulary.grammar(form, marker_ids)


def object_with(schema):
    closed = {"type": "object", "required": ["a"], "additionalProperties": False}
    return closed | {"properties": {"a": schema}}


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize(
    ("schema", "fitting", "others"),
    [
        ({"type": "string"}, ["''", "'a\"\\\n<|'"], ["1", '"a"', "'a'b'"]),
        ({"type": "string", "minLength": 1, "maxLength": 2}, ["'é\n'"], ["''", "'abc'"]),
        ({"type": "string", "pattern": "^ab"}, ["'ab'", "'abc'"], ["'cab'"]),
        ({"type": "string", "pattern": "[^a]b$"}, ["'acb'"], ["'cbc'", "'ab'"]),
        ({"type": "string", "pattern": "^a$|b"}, ["'a'", "'b'"], ["'ac'"]),
        ({"type": ["string", "integer"], "minimum": 3}, ["'1'", "3"], ["2", "null"]),
        ({"type": "string", "enum": ["a", "ab", 1]}, ["'a'", "'ab'"], ["1", "'b'"]),
        ({"enum": [None, [], {"b": ["c"], "A": 1}]}, ["null", "[]", "{A:1,b:['c']}"], ["{A:1}"]),
        (WEATHER, ["{days:1,city:''}", "{city:'',cit:[]}"], ["{days:1}", "{city:'',days:''}"]),
        ({"type": "object", "required": ["b:c"]}, ["{'b:c':1}"], ["{b:1}"]),
        ({"type": "array", "items": {"$ref": "#"}}, ["[{a:[{a:[]}]}]"], ["[{a:[1]}]"]),
    ],
)
def test_the_grammar_holds_values_to_their_schema(schema, fitting, others, markers_are_tokens):
    vocabulary, grammar = grammar_for(json.dumps(object_with(schema)), markers_are_tokens)
    for value in fitting + others:
        assert vocabulary.accepts(grammar, call_with(f"{{a:{value}}}")) == (value in fitting), value


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "string", "format": "date"}, "format"),
        ({"allOf": [{"type": "string"}, {"maxLength": 1}]}, "allOf"),
        ({"enum": ["a", "ab"], "maxLength": 1}, "maxLength"),
        ({"type": "string", "enum": [1]}, "enum"),
        ({"const": QUOTE}, QUOTE),
        ({"anyOf": [False]}, "false"),
        ({"type": "object", "patternProperties": {"^a": {}}}, "patternProperties"),
        ({"type": "object", "maxProperties": 1}, "maxProperties"),
    ],
)
def test_what_the_notation_cannot_be_held_to_is_refused_by_name(schema, named):
    with pytest.raises(DemaskError) as raised:
        grammar_for(json.dumps(object_with(schema)), markers_are_tokens=True)
    assert (raised.value.reason, raised.value.field) == ("UNSUPPORTED_PARAMETER", "tools[0]")
    assert named in raised.value.message


@given(
    data=st.data(),
    thinking=st.sampled_from([Thinking.OPTIONAL, Thinking.OPENED]),
    has_tools=st.booleans(),
)
def test_however_an_answer_is_cut_its_content_shows_nothing_of_the_channel(
    data, thinking, has_tools
):
    form = form_for("gemma", thinking=thinking, thought=CHANNEL)
    if not has_tools:
        form = Form(thinking, thought=CHANNEL)
    words = [OPEN, "<|channel>thought", CLOSE, WRITTEN["gemma"], "a", " ", "\n", "<"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=8)))
    reasoning, content, _ = whole = parse(form, text)
    assert parse(form, *text) == whole
    for word in ("thought", "channel"):
        assert word not in reasoning + content


@functools.cache
def special_vocabulary():
    backend = Tokenizer.from_str(small_vocabulary().backend.to_str())
    backend.add_special_tokens(MARKERS)
    return Vocabulary(backend, [END_OF_TEXT_ID], MASK_ID, size=backend.get_vocab_size())


@functools.cache
def model_with(template):
    source = OWN_TEMPLATE
    if template == "published":
        source = (PUBLISHED / "DiffusionGemma" / "chat_template.jinja").read_text()
    settings = {"chat_template": source, "bos_token": "<bos>"}
    files = {
        "tokenizer.json": special_vocabulary().backend.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }
    info = pb.ModelInfo(name="tiny", context_length=4096, has_chat_template=True)
    tokenizer = ModelTokenizer(files, info)
    return Model(info, "", tokenizer, None, names=set(), has_served_name=False, served_since=0)


class Exchange:
    """A request as the router plans it. The test writes the model's answer."""

    def __init__(self, template, messages, **options):
        model = model_with(template)
        self._tokenizer = model.tokenizer
        self._request = generate_request(messages, options)
        prompt = asyncio.run(read_prompt(self._request, model))
        self._prepared = shard_pb2.ShardGenerateRequest(prompt_ids=prompt.token_ids)
        self._form = form_of(self._request, prompt, model)

    def grammar(self):
        marker_ids = self._tokenizer.added_ids(self._form.markers)
        return special_vocabulary().grammar(self._form, marker_ids)

    def read(self, answer):
        """Returns the reasoning, the content and the calls' names."""
        reader = Reader(self._request, self._prepared, self._form, self._tokenizer)
        token_ids = special_vocabulary().encode(answer)
        commits = [reader.push([token_id], last=False)[0] for token_id in token_ids]
        reply = join_commits([*commits, reader.push([], last=True)[0]])
        return reply.reasoning, reply.text, [call.name for call in reply.tool_calls]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("messages", "options", "answer", "expected"),
    [
        (QUESTION, {}, "thought so", ("", "thought so", [])),
        (QUESTION, {}, f"{OPEN}{CLOSE}\nNo", ("", "\nNo", [])),
        (QUESTION, {}, "<|channel>thou", ("", "", [])),
        (QUESTION, {}, f"No{OPEN}Or?{CLOSE}.{CLOSE}", ("", "No.", [])),
        (QUESTION, THINKING_ON, f"{OPEN}thought\nHm.\n{CLOSE}No", ("thought\nHm.", "No", [])),
        (QUESTION, THINKING_ON, f"{OPEN}Cut off", ("Cut off", "", [])),
        (QUESTION, {"tools": TOOLS}, f"{OPEN}{CLOSE}{CALL}{CALL}", ("", "", ["weather"] * 2)),
        (AFTER_RESULT, {}, f"{OPEN}{CLOSE}Yes", ("", "Yes", [])),
        (AFTER_RESULT, THINKING_ON, f"thoughts\n{CLOSE}Yes", ("thoughts", "Yes", [])),
        (AFTER_RESULT, THINKING_ON, f"{OPEN}Hm.{CLOSE}Yes", ("Hm.", "Yes", [])),
        (
            [*QUESTION, {"role": "assistant", "content": "It"}],
            {"continue_final_message": True},
            f" is{OPEN}{CLOSE}.",
            ("", " is.", []),
        ),
    ],
)
def test_the_channel_comes_apart_from_the_content(template, messages, options, answer, expected):
    assert Exchange(template, messages, **options).read(answer) == expected


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("bond", "content"),
    [
        ({"json_schema": {"type": "integer"}}, "5"),
        ({"choice": ["\n5"]}, "\n5"),
        ({"tools": TOOLS, "tool_choice": "required"}, CALL),
    ],
)
def test_a_grammar_allows_as_much_thinking_as_the_prompt_asks_for(template, bond, content):
    none, empty, full, rest = "", OPEN + CLOSE, f"{OPEN}Hm.\n{CLOSE}", f"Hm.\n{CLOSE}"
    expected = ("", ["weather"]) if content == CALL else (content, [])
    for messages, options, allowed in (
        (QUESTION, {}, [none, empty]),
        (QUESTION, THINKING_ON, [none, empty, full]),
        (AFTER_RESULT, {}, [none, empty]),
        (AFTER_RESULT, THINKING_ON, [rest, CLOSE]),
    ):
        exchange = Exchange(template, messages, **options, **bond)
        grammar = exchange.grammar()
        for thought in (none, empty, full, rest, CLOSE):
            assert special_vocabulary().accepts(grammar, thought + content) == (thought in allowed)
        for thought in allowed:
            assert exchange.read(thought + content) == ("Hm." if "Hm" in thought else "", *expected)


@pytest.mark.parametrize("messages", [QUESTION, AFTER_RESULT])
@pytest.mark.parametrize("options", [{}, THINKING_ON])
def test_the_content_of_all_that_a_schemas_grammar_allows_is_valid(messages, options):
    schema = {"type": "string", "maxLength": 3}
    exchange = Exchange("own", messages, json_schema=schema, **options)
    vocabulary, grammar = special_vocabulary(), exchange.grammar()
    favoured = vocabulary.encode("<|channel>" + CLOSE)
    for seed in range(10):
        answer = vocabulary.random_answer(grammar, random.Random(seed), favoured)
        jsonschema.validate(json.loads(exchange.read(answer)[1]), schema)
