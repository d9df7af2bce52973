"""Constraints through a router, on the demo model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from demask import DemaskError, Reason
from tests.support.agent_model import ABOUT_MIA, MIA, SORT
from tests.support.batches import jsonl, records_of
from tests.support.grammars import PEOPLE, PERSON
from tests.support.servers import Stack, all_gone, frozen, run_demask, user, wait_until

ROMAN = {"type": "array", "items": PERSON | {"properties": PERSON["properties"].copy()}}
ROMAN["items"]["properties"]["city"] = {"const": "Rome"}
MIA_IN_ROME = [MIA["people"][0] | {"city": "Rome"}]


def compiler_of(stack):
    """The router's one child, which it has once it has compiled a grammar."""
    stack.client.generate(user(SORT), choice=["a"])
    wait_until(lambda: len(stack.router.descendants()) == 1)
    return stack.router.descendants()[0]


def test_an_answer_that_fits_its_schema_anyway_is_unchanged(demo):
    free = demo.client.generate(user(ABOUT_MIA))
    bound = demo.client.generate(user(ABOUT_MIA), json_schema=PEOPLE)
    assert json.loads(bound.text) == MIA["people"]
    assert (bound.token_ids, bound.stats.steps) == (free.token_ids, free.stats.steps)


def test_a_schema_overrules_the_model_in_a_reply_a_stream_and_a_batch(demo):
    reply = demo.client.generate(user(ABOUT_MIA), json_schema=ROMAN)
    assert (json.loads(reply.text), reply.finish_reason) == (MIA_IN_ROME, "stop")
    events = demo.client.stream(user(ABOUT_MIA), json_schema=ROMAN, drafts=True)
    assert "".join(event.text for event in events) == reply.text
    line = jsonl({"prompt": ABOUT_MIA, "json_schema": ROMAN})
    result = run_demask("generate", input="-", stdin=line, address=demo.address)
    assert records_of(result.stdout)[0]["text"] == reply.text


def test_any_key_order_lets_the_model_keep_its_own(demo):
    backwards = PERSON | {"properties": dict(reversed(PERSON["properties"].items()))}
    schema = {"type": "array", "items": backwards}
    reply = demo.client.generate(user(ABOUT_MIA), json_schema=schema, any_key_order=True)
    assert reply.text == demo.client.generate(user(ABOUT_MIA)).text
    ordered = demo.client.generate(user(ABOUT_MIA), json_schema=schema, max_tokens=12)
    assert re.match(r'\[\s*\{\s*"job"', ordered.text)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d+, \d+"}, "7, 15"),
        ({"choice": ["yes", "<|mask|>", "日本"]}, r"yes|<\|mask\|>|日本"),
        ({"grammar": 'start: N ", " N ", " N "."\nN: /[0-9]{1,2}/'}, r"7, 15, 42\."),
    ],
)
def test_a_regex_a_choice_and_a_grammar_hold(demo, constraint, pattern):
    reply = demo.client.generate(user(SORT), **constraint)
    assert re.fullmatch(pattern, reply.text)
    assert reply.finish_reason == "stop"


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "field", "words"),
    [
        ({"json_schema": {"type": "wizard"}}, "json_schema", "not a valid schema"),
        ({"json_schema": "{"}, "json_schema", "JSON"),
        ({"json_schema": {"uniqueItems": True}}, "json_schema", "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema", "$ref"),
        ({"json_schema": nested(100)}, "json_schema", "64"),
        ({"json_schema": {"const": "x" * 300_000}}, "json_schema", "250000"),
        ({"regex": "(a"}, "regex", "cannot be compiled"),
        ({"grammar": "start: missing"}, "grammar", "line 1, column 8"),
        ({"json_schema": {"name": "x", "schema": {}}}, "json_schema", "the schema itself"),
        ({"regex": "a", "choice": ["a"]}, "choice", "one constraint"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos", "stop id"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(demo, options, field, words):
    with pytest.raises(DemaskError) as raised:
        demo.client.generate(user(SORT), **options)
    assert (raised.value.code.name, raised.value.field) == ("INVALID_ARGUMENT", field)
    assert words in raised.value.message


def test_other_requests_go_on_while_a_grammar_waits_for_the_compiler(demo):
    with ThreadPoolExecutor() as threads:
        with frozen(compiler_of(demo)):
            waiting = threads.submit(demo.client.generate, user(SORT), choice=["new"])
            assert demo.client.generate(user(SORT)).finish_reason == "stop"
            assert demo.client.generate(user(SORT), choice=["a"]).text == "a"  # It is cached.
            assert not waiting.done()
        assert waiting.result().text == "new"


def test_a_compiler_that_died_is_replaced(demo):
    compiler = compiler_of(demo)
    compiler.kill()
    wait_until(lambda: all_gone([compiler]))
    assert demo.client.generate(user(SORT), choice=["again"]).text == "again"


def test_a_constraint_past_the_compilers_limits_is_refused_and_harms_no_other(demo):
    with pytest.raises(DemaskError) as raised:
        demo.client.generate(user(SORT), regex="((a{1000}){1000}){1000}")
    assert (raised.value.reason, raised.value.field) == (Reason.INVALID_VALUE, "regex")
    assert "too complex" in raised.value.message
    assert demo.client.generate(user(SORT), choice=["fine"]).text == "fine"


@pytest.mark.slow
def test_an_answer_under_a_schema_moves_between_shards_of_two_ranks():
    people = (
        "Mia, 27, is a pilot in Tokyo. Bob, 51, is a chef in Oslo. Eve, 33, is a judge in Lima."
    )
    prompt = user(f"Convert to JSON: {people}")
    options = {"json_schema": ROMAN, "rule": "fixed", "steps": 32}
    with Stack(2, tp=2) as stack:
        expected = stack.client.generate(prompt, **options)
        jsonschema.validate(json.loads(expected.text), ROMAN)
        stream = stack.client.stream(prompt, **options)
        events = [next(stream)]
        stack.busy_shard().process.kill()
        events += stream
        assert "".join(event.text for event in events) == expected.text
        assert events[-1].failovers == 1

        compiler = compiler_of(stack)
        stack.router.process.kill()
        wait_until(lambda: all_gone([compiler]))


@pytest.mark.parametrize(
    "keys", [("job", "city", "age", "name"), ("age", "name"), ("name", "city")]
)
def test_the_demo_model_follows_a_schemas_keys_and_their_order(demo, keys):
    properties = {key: PERSON["properties"][key] for key in keys}
    schema = PERSON | {"properties": properties, "required": keys}
    reply = demo.client.generate(user(ABOUT_MIA), json_schema=schema)
    assert list(json.loads(reply.text).items()) == [(key, MIA["people"][0][key]) for key in keys]
