"""Generated schemas, and grammars for them that are compiled in the test's own process."""

import functools
import json

import numpy as np

from demask_common.grammar.constraints import Constraint
from demask_common.grammar.tokenizer import GrammarTokenizer
from demask_router.structure.form import Form
from demask_router.structure.grammar import compile_form
from demask_shard.decoding.matcher import Matcher
from demo.tokenizer import build_tokenizer
from tests.support.checkpoints import EOS, MASK

KEYS = ["name", "age", "city", "a b", "é", 'say "hi"', "$ref", "<role>"]
LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -20, "maximum": 150},
    {"type": "integer", "minimum": 0, "exclusiveMaximum": 50, "multipleOf": 5},
    {"type": "number", "enum": [0.5, -3, 1e3]},
    {"type": "string", "maxLength": 4},
    {"type": "string", "minLength": 1, "maxLength": 2, "description": "An annotation"},
    {"type": "string", "pattern": "^[A-Z][a-z]{1,3}$"},
    {"type": "string", "format": "ipv4"},
    {"type": ["string", "null"], "maxLength": 2},
    {"enum": ["Mia", "Mi", "Tokyo", "日本", "<|mask|>", 'a"b\n']},
    {"const": {"fixed": [1, "two"]}},
]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "city": {"type": "string"},
        "job": {"type": "string"},
    },
    "required": ["name", "age", "city", "job"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON}  # what the demo model writes


def random_schema(rng, depth=2):
    """Every value that fits is short, so that even a model with random weights comes to an end."""
    definitions = {}
    return _random_value(rng, depth, definitions) | {"$defs": definitions}


def random_object_schema(rng):
    definitions = {}
    return _random_object(rng, 2, definitions) | {"$defs": definitions}


def _random_value(rng, depth, definitions):
    kind = rng.choice(["leaf", "object", "object", "array", "union", "reference"])
    if depth == 0 or kind == "leaf":
        return rng.choice(LEAVES)
    if kind == "object":
        return _random_object(rng, depth, definitions)
    inner = _random_value(rng, depth - 1, definitions)
    if kind == "array":
        return {"type": "array", "items": inner, "minItems": rng.randrange(2), "maxItems": 2}
    if kind == "union":
        return {"anyOf": [inner, _random_value(rng, depth - 1, definitions)]}
    name = f"Type{len(definitions)}"
    definitions[name] = inner
    return {"$ref": f"#/$defs/{name}"}


def _random_object(rng, depth, definitions):
    keys = rng.sample(KEYS, rng.randint(1, 3))
    return {
        "type": "object",
        "properties": {key: _random_value(rng, depth - 1, definitions) for key in keys},
        "required": [key for key in keys if rng.random() < 0.7],
        "additionalProperties": False,
    }


class Vocabulary:
    """A tokenizer with a model's control ids."""

    def __init__(self, backend, stop_ids, mask_id, size):
        self.backend = backend
        self.stop_ids = frozenset(stop_ids)
        self.mask_id = mask_id
        self.tokenizer = GrammarTokenizer(backend.to_str().encode(), stop_ids, size)

    def grammar(self, form, marker_ids=None):
        return compile_form(form, marker_ids or {}, self.tokenizer)

    def schema_grammar(self, schema, any_key_order=False):
        constraint = Constraint("json_schema", (json.dumps(schema),))
        return self.grammar(Form(constraint=constraint, any_key_order=any_key_order))

    def matcher(self, grammar):
        return Matcher(self.tokenizer, grammar, stop_ids=self.stop_ids, mask_id=self.mask_id)

    def encode(self, text):
        return self.backend.encode(text).ids

    def decode(self, token_ids):
        text_ids = [token_id for token_id in token_ids if token_id not in self.stop_ids]
        return self.backend.decode(text_ids, skip_special_tokens=False)

    def accepts(self, grammar, text):
        token_ids = [*self.encode(text), min(self.stop_ids)]
        return self.matcher(grammar).consume(token_ids) == len(token_ids)

    def random_answer(self, grammar, rng, favoured=(), most=600):
        """Draws allowed tokens until a stop id, and returns their text. None if none comes."""
        matcher = self.matcher(grammar)
        closing = [*self.stop_ids, *favoured, *(self.encode(mark)[0] for mark in '"]},')]
        token_ids = []
        while not matcher.has_ended and len(token_ids) < most:
            bits = np.unpackbits(matcher.bitmask().view(np.uint8), bitorder="little")
            choices = [token_id for token_id in closing if bits[token_id]]
            if not choices or rng.random() < 0.6:
                choices = bits.nonzero()[0].tolist()
            token_ids.append(rng.choice(choices))
            matcher.consume_allowed(token_ids[-1])
            assert not matcher.has_failed, self.decode(token_ids)
        return self.decode(token_ids) if matcher.has_ended else None


@functools.cache
def small_vocabulary():
    """It suits the reference checkpoints, which have no tokenizer of their own."""
    return Vocabulary(build_tokenizer(500), [EOS], MASK, size=512)
