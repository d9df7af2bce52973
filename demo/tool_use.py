"""Scores the demo model's use of tools through a server, in chats that it was not trained on."""

import asyncio
import json
from typing import NamedTuple

import click

from demask import AsyncClient
from demask_launcher.child import serving
from demo.episodes import Episode, held_out_episodes
from demo.skills import SKILLS

EPISODES = 400


class Outcome(NamedTuple):
    right_calls: bool
    right_answer: bool  # after right calls


async def play(client: AsyncClient, episode: Episode) -> Outcome:
    messages = episode.question()
    reply = await client.generate(messages, tools=episode.tools, max_tokens=192)
    functions = [call["function"] for call in reply.tool_calls]
    calls = [each | {"arguments": json.loads(each["arguments"])} for each in functions]
    if calls != episode.calls():
        return Outcome(right_calls=False, right_answer=False)

    messages.append({"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls})
    for call, result in zip(reply.tool_calls, episode.use.results, strict=True):
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    reply = await client.generate(messages, tools=episode.tools, max_tokens=192)
    return Outcome(right_calls=True, right_answer=reply.text == episode.use.answer)


async def play_all(address: str, episodes: list[Episode]) -> list[Outcome]:
    async with AsyncClient(address) as client:
        return await asyncio.gather(*(play(client, episode) for episode in episodes))


@click.command()
@click.option("--device", default="auto")
def main(device: str) -> None:
    episodes = held_out_episodes(EPISODES)
    with serving(device=device) as address:
        print("| Tool | Chats | Right calls | And the right answer |\n|---|---|---|---|")
        for skill in SKILLS:
            outcomes = asyncio.run(play_all(address, [e for e in episodes if e.skill == skill]))
            calls = sum(outcome.right_calls for outcome in outcomes)
            answers = sum(outcome.right_answer for outcome in outcomes)
            print(f"| {skill.capitalize()} | {len(outcomes)} | {calls} | {answers} |")


if __name__ == "__main__":
    main()
