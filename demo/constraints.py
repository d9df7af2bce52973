"""Scores the demo model's JSON with and without a schema, through a server."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import click
import jsonschema

from demask import AsyncClient, Reply
from demask_launcher.child import serving
from demo.tasks import CITIES, Example, held_out

PROMPTS = 100
FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "city": {"type": "string"},
    "job": {"type": "string"},
}
HOT = {"threshold": 0, "temperature": 3}


class Case(NamedTuple):
    name: str
    fields: dict[str, Any]  # of a person
    options: dict[str, Any]


CASES = (
    Case("The model's own layout", FIELDS, {}),
    Case("Half of the cities are ruled out", FIELDS | {"city": {"enum": CITIES[::2]}}, {}),
    Case("Keys in reverse order", dict(reversed(FIELDS.items())), {}),
    Case("The same, with `any_key_order`", dict(reversed(FIELDS.items())), {"any_key_order": True}),
    Case("Threshold 0, temperature 3", FIELDS, HOT),
)


def schema_of(case: Case) -> dict[str, Any]:
    person = {
        "type": "object",
        "properties": case.fields,
        "required": list(case.fields),
        "additionalProperties": False,
    }
    return {"type": "array", "items": person}


async def answer(address: str, examples: Sequence[Example], **options: Any) -> list[Reply]:
    async with AsyncClient(address) as client:
        chats = [[{"role": "user", "content": example.prompt}] for example in examples]
        calls = [
            client.generate(chat, max_tokens=192, seed=seed, **options)
            for seed, chat in enumerate(chats)
        ]
        return await asyncio.gather(*calls)


def cells(replies: Sequence[Reply], examples: Sequence[Example], schema: dict[str, Any]) -> str:
    """How many answers are valid, how many are also right, and the tokens per step."""
    valid = right = 0
    for reply, example in zip(replies, examples, strict=True):
        try:
            value = json.loads(reply.text)
            jsonschema.validate(value, schema)
        except (ValueError, jsonschema.ValidationError):
            continue
        valid += 1
        right += value == json.loads(example.answer)
    tokens = sum(len(reply.token_ids) for reply in replies)
    steps = sum(reply.stats.steps for reply in replies)
    return f"{valid} / {right} / {tokens / steps:.1f}"


@click.command()
@click.option("--device", default="auto")
def main(device: str) -> None:
    examples = [example for example in held_out(3 * PROMPTS) if example.task == "json"]
    with serving(device=device) as address:
        print("| Case | Without the schema | With it | Cut by `max_tokens` |\n|---|---|---|---|")
        for case in CASES:
            schema = schema_of(case)
            free = asyncio.run(answer(address, examples, **case.options))
            bound = asyncio.run(answer(address, examples, json_schema=schema, **case.options))
            cut = sum(reply.finish_reason == "length" for reply in bound)
            scores = [cells(replies, examples, schema) for replies in (free, bound)]
            print(f"| {case.name} | {scores[0]} | {scores[1]} | {cut} |")


if __name__ == "__main__":
    main()
