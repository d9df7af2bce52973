"""What cut-offs, penalties and a schema add to a sampled step, at 32 requests through the router.

TOKENIZER is a folder with a tokenizer of about 150,000 tokens, since a grammar's cost grows with
the vocabulary. The model has LLaDA2.0-mini's shape and random weights.
"""

import asyncio
import random
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import click

from benchmarks.cases import SHAPE, TOKEN_IDS
from benchmarks.tables import table
from demask import AsyncClient
from demask_launcher.child import serving

REQUESTS, PROMPT_TOKENS, MAX_TOKENS = 32, 256, 64
MASK_ID = 156895  # LLaDA2's
ROUNDS = 3
WORD = {"type": "string", "maxLength": 24}
PERSON = {
    "type": "object",
    "properties": {"name": WORD, "age": {"type": "integer", "minimum": 0, "maximum": 150}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
# Random weights break the schema in every block, so this is a grammar's dearest case.
PEOPLE = {"type": "array", "items": PERSON, "minItems": 20}
VARIANTS: dict[str, dict[str, Any]] = {
    "Temperature 1 alone": {},
    "`top_p` 0.9": {"top_p": 0.9},
    "`top_k` 50": {"top_k": 50},
    "`top_k` 50 and `top_p` 0.9": {"top_k": 50, "top_p": 0.9},
    "`min_p` 0.05": {"min_p": 0.05},
    "`repetition_penalty` 1.1": {"repetition_penalty": 1.1},
    "A schema": {"json_schema": PEOPLE},
}


async def step_milliseconds(
    client: AsyncClient, prompts: list[list[int]], options: dict[str, Any]
) -> float:
    calls = [
        client.generate(prompt, max_tokens=MAX_TOKENS, temperature=1.0, seed=seed, **options)
        for seed, prompt in enumerate(prompts)
    ]
    stats = [reply.stats for reply in await asyncio.gather(*calls)]
    return 1000 * sum(each.decode_seconds for each in stats) / sum(each.steps for each in stats)


async def compare(address: str) -> list[dict[str, str]]:
    chance = random.Random(0)
    prompts = [chance.choices(TOKEN_IDS, k=PROMPT_TOKENS) for _ in range(REQUESTS)]
    times: dict[str, list[float]] = {name: [] for name in VARIANTS}
    async with AsyncClient(address) as client:
        # This puts the prompts in the prefix cache, so that no variant's steps include a prefill.
        await step_milliseconds(client, prompts, {})
        for _ in range(ROUNDS):
            for name, options in VARIANTS.items():
                times[name].append(await step_milliseconds(client, prompts, options))
    baseline = statistics.median(times["Temperature 1 alone"])
    return [
        {
            "Variant": name,
            "ms per step": f"{statistics.median(rounds):.2f}",
            "Change": f"{statistics.median(rounds) / baseline - 1:+.1%}",
            "Range": f"{min(rounds):.2f} to {max(rounds):.2f}",
        }
        for name, rounds in times.items()
    ]


@click.command(help=__doc__)
@click.argument("tokenizer", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--shape", type=click.Path(exists=True, path_type=Path), default=SHAPE)
def main(tokenizer: Path, shape: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(shape / "config.json", folder)
        shutil.copy(tokenizer / "tokenizer.json", folder)
        with serving(model=folder, load_format="random", mask_id=MASK_ID) as address:
            print(table(asyncio.run(compare(address))))


if __name__ == "__main__":
    main()
