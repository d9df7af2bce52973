"""A schema's grammar allows only what fits the schema, and what cannot be enforced is refused."""

import json
import random
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from demask import DemaskError
from demask_common.grammar.constraints import Constraint
from demask_router.structure.form import Form
from tests.support.grammars import PERSON, random_schema, small_vocabulary

TREE = {
    "type": "object",
    "properties": {"children": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}},
    "additionalProperties": False,
}
CLOSED = {"type": "object", "additionalProperties": False}
CAT = CLOSED | {"properties": {"kind": {"const": "cat"}, "lives": {"type": "integer"}}}
DOG = CLOSED | {"properties": {"kind": {"const": "dog"}}}
LOWER, UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
# Each has a value that it must accept.
SCHEMAS = {
    "anything": ({}, [{"a": None}]),
    "any object": ({"type": "object"}, {"a": [1.5, "x"]}),
    "recursive": (TREE, {"children": [{}]}),
    "tagged union": (
        {"oneOf": [{"$ref": "#/$defs/Cat"}, DOG], "$defs": {"Cat": CAT}},
        {"kind": "cat", "lives": 9},
    ),
    "open interval": ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, 0.25),
    "draft 4 bound": (
        {"$schema": DRAFT_4, "type": "integer", "minimum": 3, "exclusiveMinimum": True},
        4,
    ),
    "draft 7 tuple": (
        {"$schema": DRAFT_7, "type": "array", "items": [{"const": 1}], "additionalItems": False},
        [1],
    ),
    "map": ({"type": "object", "additionalProperties": {"type": "boolean"}}, {"on": True}),
    "uuid": ({"type": "string", "format": "uuid4"}, "123e4567-e89b-42d3-a456-426614174000"),
    "old definitions": ({"$ref": "#/definitions/A", "definitions": {"A": {"const": 7}}}, 7),
}


@pytest.fixture(scope="module")
def vocabulary():
    return small_vocabulary()


@given(seed=st.integers(0, 10**6), any_key_order=st.booleans())
def test_all_that_a_generated_schemas_grammar_allows_is_valid(vocabulary, seed, any_key_order):
    rng = random.Random(seed)
    schema = random_schema(rng, depth=3)
    text = vocabulary.random_answer(vocabulary.schema_grammar(schema, any_key_order), rng)
    jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("any_key_order", [False, True])
@pytest.mark.parametrize("name", SCHEMAS)
def test_schemas_as_libraries_write_them(vocabulary, name, any_key_order):
    schema, value = SCHEMAS[name]
    grammar = vocabulary.schema_grammar(schema, any_key_order)
    for layout in ({}, {"indent": 4}, {"separators": (",", ":")}):
        assert vocabulary.accepts(grammar, f"\n{json.dumps(value, **layout)} ")
    texts = [vocabulary.random_answer(grammar, random.Random(seed)) for seed in range(8)]
    assert any(texts)
    for text in filter(None, texts):
        jsonschema.validate(json.loads(text), schema)


@given(
    kind=st.sampled_from(["number", "integer"]),
    keywords=st.tuples(*(st.sampled_from(pair) for pair in (LOWER, UPPER))),
    low=st.sampled_from([-10.5, -1, -0.5, 0, 0.1, 1, 9.99]),
    width=st.sampled_from([1.5, 2, 10.5]),
)
@example(kind="number", keywords=(LOWER[1], UPPER[0]), low=0, width=0.5)
@example(kind="number", keywords=(LOWER[0], UPPER[1]), low=-0.5, width=0.5)
def test_no_spelling_of_a_number_passes_a_bound(vocabulary, kind, keywords, low, width):
    schema = {"type": kind} | dict(zip(keywords, (low, low + width), strict=True))
    grammar = vocabulary.schema_grammar(schema)
    texts = {"0", "-0", "-0.0", "0e0", "1e-400"}
    for bound in (low, low + width):
        near = (bound, bound + 1e-3, bound - 1e-3)
        texts |= {form.format(x) for x in near for form in ("{:.0f}", "{:.3f}", "{:.0e}")}
        texts |= {f"{Decimal(bound) + Decimal(sign) / 10**20:.20f}" for sign in (1, -1)}
    for text in texts:
        if vocabulary.accepts(grammar, text):
            jsonschema.validate(json.loads(text), schema)


def test_keys_come_in_the_schemas_order_unless_any_is_allowed(vocabulary):
    members = ['"name": "Mia"', '"age": 27', '"city": "Oslo"', '"job": "pilot"']

    def accepts(members, any_key_order):
        grammar = vocabulary.schema_grammar(PERSON, any_key_order)
        return vocabulary.accepts(grammar, "{" + ", ".join(members) + "}")

    assert accepts(members, False) and accepts(members, True)
    assert accepts(members[::-1], True) and not accepts(members[::-1], False)
    assert not accepts(members[1:], True)
    assert not accepts([*members, members[0]], True)


def test_white_space_is_bounded(vocabulary):
    grammar = vocabulary.schema_grammar({"type": "array"})
    assert vocabulary.accepts(grammar, "[" + " " * 64 + "]")
    assert not vocabulary.accepts(grammar, "[" + " " * 200 + "]")
    assert not vocabulary.accepts(grammar, " " * 65 + "[]")


@pytest.mark.parametrize(
    ("constraint", "accepted", "rejected"),
    [
        (Constraint("regex", (r"\d+/\d+",)), "3/4", "٣/4"),
        (Constraint("regex", ("",)), "", "a"),
        (Constraint("choice", ("yes", "yes, sir", 'a"\n/')), 'a"\n/', "yes,"),
        (Constraint("choice", ("", "a")), "", "b"),
        (Constraint("grammar", ('start: "(" start? ")"',)), "(())", "(()"),
    ],
)
def test_other_constraints_hold_the_whole_answer(vocabulary, constraint, accepted, rejected):
    grammar = vocabulary.grammar(Form(constraint=constraint))
    assert vocabulary.accepts(grammar, accepted)
    assert not vocabulary.accepts(grammar, rejected)
    assert not vocabulary.accepts(grammar, accepted + "!")


@pytest.mark.parametrize(
    ("field", "value", "reason", "cause"),
    [
        ("json_schema", {"type": "array", "uniqueItems": True}, "UNSUPPORTED", "uniqueItems"),
        ("json_schema", {"properties": {"a": {"not": {}}}}, "UNSUPPORTED", "#/properties/a"),
        ("json_schema", {"format": "postcode"}, "UNSUPPORTED", "postcode"),
        ("json_schema", {"multipleOf": 0.1}, "UNSUPPORTED", "multipleOf"),
        ("json_schema", {"$ref": "other.json"}, "UNSUPPORTED", "$ref"),
        ("json_schema", {"x-guidance": {"lenient": True}}, "UNSUPPORTED", "x-guidance"),
        ("json_schema", {"oneOf": [{"minimum": 1}, {"maximum": 3}]}, "UNSUPPORTED", "oneOf"),
        ("json_schema", {"$ref": "#/$defs/Missing"}, "INVALID", "Missing"),
        ("json_schema", {"type": "strnig"}, "INVALID", "strnig"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 1}, "INVALID", "minimum"),
        ("json_schema", {"$ref": "#"}, "INVALID", "itself"),
        ("json_schema", False, "INVALID", "false"),
        ("json_schema", "{", "INVALID", "not valid JSON"),
        ("json_schema", "[" * 65 + "]" * 65, "INVALID", "64 levels"),
        ("regex", "(a", "INVALID", "unclosed"),
        ("regex", "a(?=b)", "UNSUPPORTED", "look-around"),
        ("regex", "a\\", "INVALID", "escape"),
        ("grammar", "start: missing", "INVALID", "missing"),
        ("grammar", 'start: "a"\n}\nx: "b"', "INVALID", "grammar"),
        ("grammar", "start: a\na[max_tokens=3]: /.*/", "UNSUPPORTED", "max_tokens"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(vocabulary, field, value, reason, cause):
    text = value if isinstance(value, str) else json.dumps(value)
    with pytest.raises(DemaskError) as refusal:
        vocabulary.grammar(Form(constraint=Constraint(field, (text,))))
    assert refusal.value.field == field
    assert refusal.value.reason.startswith(reason)
    assert cause in refusal.value.message
