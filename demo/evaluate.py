"""Scores the demo model through a server, on prompts that it was not trained on."""

import asyncio
from typing import Any, NamedTuple

import click

from demask import AsyncClient
from demask_launcher.child import serving
from demo.tasks import held_out

PROMPTS = 500
THRESHOLDS = (0.3, 0.5, 0.7, 0.9, 0.99)


class Score(NamedTuple):
    accuracy: float  # the share of answers that are exactly right
    tokens_per_step: float  # answer tokens only: not the stop token, nor the padding after it


async def score(address: str, **settings: Any) -> Score:
    examples = held_out(PROMPTS)
    async with AsyncClient(address) as client:
        chats = [[{"role": "user", "content": example.prompt}] for example in examples]
        replies = await asyncio.gather(
            *(client.generate(chat, max_tokens=192, **settings) for chat in chats)
        )
    right = sum(
        reply.text == example.answer for reply, example in zip(replies, examples, strict=True)
    )
    tokens = sum(len(reply.token_ids) for reply in replies)
    steps = sum(reply.stats.steps for reply in replies)
    return Score(right / len(examples), tokens / steps)


@click.command()
@click.option("--device", default="auto")
@click.option("--dtype", default="auto")
@click.option("--quantization", default="none")
def main(device: str, dtype: str, quantization: str) -> None:
    with serving(device=device, dtype=dtype, quantization=quantization) as address:
        print("| Threshold | Exactly right | Tokens per step |\n|---|---|---|")
        for threshold in THRESHOLDS:
            accuracy, tokens_per_step = asyncio.run(score(address, threshold=threshold))
            print(f"| {threshold} | {accuracy:.1%} | {tokens_per_step:.1f} |")


if __name__ == "__main__":
    main()
