"""The JSON task in the other layouts that a schema may ask for."""

import json
import random
from typing import Any, NamedTuple

from demo import tasks
from demo.words import made_up_word

KEYS = ("name", "age", "city", "job")
LIST_NAMES = ("people", "people", "persons", "items", "response", "result", "records", "users")
SPACINGS: tuple[dict[str, Any], ...] = ({}, {}, {}, {"separators": (",", ":")}, {"indent": 2})


class Variation(NamedTuple):
    prompt: str
    answer: str
    usual_answer: str  # what the model writes if nothing steers it


def random_keys(rng: random.Random) -> list[str]:
    """All keys or some of them, in the usual order or another."""
    count = len(KEYS) if rng.random() < 0.75 else rng.randrange(1, len(KEYS))
    keys = rng.sample(KEYS, count)
    return sorted(keys, key=KEYS.index) if rng.random() < 0.35 else keys


def random_variation(rng: random.Random) -> Variation:
    shape = rng.choice(("rows", "rows", "list", "one person", "one person", "named list"))
    count = 1 if shape == "one person" else rng.randint(1, 4)
    people, sentences = tasks.random_people(rng, count)
    keys = random_keys(rng)
    records = [{key: person[key] for key in keys} for person in people]

    spacing = rng.choice(SPACINGS)
    if shape == "rows":
        answer = tasks.json_in_rows(records)
    elif shape == "list":
        answer = json.dumps(records, **spacing)
    elif shape == "one person":
        answer = json.dumps(records[0], **spacing)
    else:
        list_name = rng.choice(LIST_NAMES) if rng.random() < 0.8 else made_up_word(rng)
        answer = json.dumps({list_name: records}, **spacing)
    prompt = tasks.phrase(rng, tasks.JSON_PROMPTS, sentences)
    return Variation(prompt, answer, tasks.json_in_rows(people))
