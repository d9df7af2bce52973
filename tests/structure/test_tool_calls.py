"""The parser of each syntax, and its agreement with the grammar."""

import functools
import json
import random

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from demask import DemaskError
from demask_common.grammar.constraints import Constraint
from demask_router.structure.form import Form, Thinking
from demask_router.structure.parser import Parser
from demask_router.structure.syntaxes import syntax_of
from demask_router.structure.tools import Calls, Tool
from tests.support.checkpoints import EOS, MASK
from tests.support.grammars import Vocabulary, random_object_schema, small_vocabulary

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = (Tool("weather", WEATHER, False, "tools[0]"), Tool("now", {}, False, "tools[1]"))
EXPECTED_CALLS = [("weather", {"city": "5", "days": 5}), ("now", {})]
# Both calls, as each kind of model writes them. Each text also holds the signs of its syntax.
WRITTEN = {
    "json": (
        '<tool_call>\n{"name": "weather", "arguments": {"city": "5", "days": 5}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    ),
    "gemma": (
        '<|tool_call>call:weather{city:<|"|>5<|"|>,days:5}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>"
    ),
    "sections": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        '<|tool_call_argument_begin|>{"city": "5", "days": 5}<|tool_call_end|>'
        "<|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>"
    ),
    "xml": (
        "<tool_call>\n<function=weather>\n<parameter=city>\n5\n</parameter>\n"
        "<parameter=days>\n5\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
}


def form_for(name, tools=TOOLS, forced=False, parallel=True, **fields):
    return Form(calls=Calls(tools, forced, parallel), syntax=syntax_of(WRITTEN[name]), **fields)


def parse(form, *pieces):
    """Returns the reasoning, the content and the calls."""
    parser = Parser(form)
    parts = [*(parser.feed(piece) for piece in pieces), parser.feed("", last=True)]
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.text for part in parts),
        [(name, json.loads(arguments)) for part in parts for name, arguments in part.calls],
    )


@pytest.mark.parametrize("name", WRITTEN)
def test_thinking_content_and_calls_come_apart(name):
    text = f"<think>\nHm.\n</think>\n\nLet me see.\n{WRITTEN[name]}\n"
    form = form_for(name, thinking=Thinking.OPTIONAL)
    assert parse(form, text) == ("Hm.", "Let me see.", EXPECTED_CALLS)
    assert parse(form_for(name, parallel=False), WRITTEN[name]) == ("", "", EXPECTED_CALLS[:1])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (Thinking.OPENED, "Hm.\n</think>\n\n  2", ("Hm.", "  2")),
        (Thinking.OPENED, "Cut off </thi", ("Cut off </thi", "")),
        (Thinking.OPTIONAL, "\n 2 <think>", ("", "\n 2 <think>")),
        (Thinking.OPTIONAL, "<thi", ("", "<thi")),
    ],
)
def test_thinking_counts_only_at_the_start(thinking, text, expected):
    assert parse(Form(thinking), text) == (*expected, [])


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_that_is_cut_off_or_not_offered_stays_in_the_content(name):
    cut_off = WRITTEN[name][:60]
    assert parse(form_for(name), cut_off) == ("", cut_off, [])
    others = (Tool("other", {}, False, "tools[0]"),)
    assert parse(form_for(name, others), WRITTEN[name]) == ("", WRITTEN[name], [])


@pytest.mark.parametrize("name", WRITTEN)
def test_an_argument_may_spell_the_closing_marker(name):
    form = form_for(name)
    city = f"a{form.syntax.closing}b"
    text = WRITTEN[name].replace("5", city, 1)
    assert parse(form, text)[2][0] == ("weather", {"city": city, "days": 5})


@pytest.mark.parametrize("name", WRITTEN)
@given(data=st.data(), thinking=st.sampled_from(Thinking), parallel=st.booleans())
def test_the_result_does_not_depend_on_how_the_text_is_cut(name, data, thinking, parallel):
    form = form_for(name, thinking=thinking, parallel=parallel)
    words = [WRITTEN[name], WRITTEN[name][:50], *form.markers, "a", " ", "\n", '"', "<", "{"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=7)))
    assert parse(form, *text) == parse(form, text)
    cut = data.draw(st.integers(0, len(text)))
    assert parse(form, text[:cut], text[cut:]) == parse(form, text)


@functools.cache
def vocabulary_with(markers):
    """Its markers are tokens of their own. Returns their ids too."""
    backend = Tokenizer.from_str(small_vocabulary().backend.to_str())
    backend.add_tokens(list(markers))
    marker_ids = {marker: backend.token_to_id(marker) for marker in markers}
    return Vocabulary(backend, [EOS], MASK, size=512), marker_ids


@pytest.mark.parametrize("name", WRITTEN)
@given(
    seed=st.integers(0, 10**6),
    markers_are_tokens=st.booleans(),
    forced=st.booleans(),
    parallel=st.booleans(),
)
def test_the_parser_finds_valid_calls_in_all_that_the_grammar_allows(
    name, seed, markers_are_tokens, forced, parallel
):
    rng = random.Random(seed)
    schemas = {key: random_object_schema(rng) for key in ("get", "get_all")}
    tools = tuple(Tool(key, schema, True, "tools") for key, schema in schemas.items())
    form = form_for(name, tools, forced, parallel)
    vocabulary, marker_ids = vocabulary_with(form.markers if markers_are_tokens else ())
    try:
        grammar = vocabulary.grammar(form, marker_ids)
    except DemaskError as error:
        # Bare text cannot be held to every keyword.
        assert error.reason == "UNSUPPORTED_PARAMETER"
        assert name == "xml" or (name == "gemma" and "uses format" in error.message)
        return
    text = vocabulary.random_answer(grammar, rng, favoured=marker_ids.values())
    if text is None:
        return
    _, content, calls = parse(form, text)
    assert form.syntax.opening not in content
    if forced:
        assert calls and not content
    for function, arguments in calls:
        jsonschema.validate(arguments, schemas[function])


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize("name", WRITTEN)
def test_the_grammar_takes_calls_as_models_write_them(name, markers_are_tokens):
    tools = tuple(Tool(tool.name, tool.parameters, True, tool.field) for tool in TOOLS)

    def accepts(text, **fields):
        form = form_for(name, tools, thinking=Thinking.OPTIONAL, **fields)
        vocabulary, marker_ids = vocabulary_with(form.markers if markers_are_tokens else ())
        return vocabulary.accepts(vocabulary.grammar(form, marker_ids), text)

    calls = WRITTEN[name]
    thought = "<think>\nHm.\n</think>\n\n"
    for text in (calls, thought + calls):
        assert accepts(text) and accepts(text, forced=True)
        assert not accepts(text, parallel=False)
    for text in ("No call < here.", f"Let me see.\n{calls}"):
        assert accepts(text) and not accepts(text, forced=True)
    assert not accepts(calls.replace("weather", "climate"))
    assert not accepts(calls.replace("city", "town"))

    # Beside a constraint, an answer is either calls or content that fits.
    constraint = Constraint("json_schema", ('{"type": "integer"}',))
    assert accepts(calls, constraint=constraint)
    assert accepts(f"{thought}5", constraint=constraint)
    assert not accepts("Five", constraint=constraint)
