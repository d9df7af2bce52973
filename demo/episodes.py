"""Chats in which tools are on offer, the model calls one, and it then answers from the results."""

import json
import random
from dataclasses import dataclass
from typing import Any

from demo.skills import SKILLS, ToolUse
from demo.tasks import is_held_out
from demo.words import COMMON_WORDS, filler, made_up_word

Message = dict[str, Any]
Tool = dict[str, Any]  # in OpenAI's form


@dataclass(frozen=True)
class Episode:
    skill: str
    tools: list[Tool]
    name: str  # of the tool that fits
    use: ToolUse

    @property
    def is_held_out(self) -> bool:
        return is_held_out(self.use.prompt + json.dumps(self.tools))

    def question(self) -> list[Message]:
        return [{"role": "user", "content": self.use.prompt}]

    def calls(self) -> list[dict[str, Any]]:
        return [{"name": self.name, "arguments": each} for each in self.use.arguments]


def random_episode(rng: random.Random) -> Episode:
    skill = rng.choice([*SKILLS, "weather", "save"])
    use = SKILLS[skill].random_use(rng)
    tool = _tool_for(rng, skill, use.parameters)
    tools = [tool, *other_tools(rng, rng.choice((0, 1, 1, 2, 3)), excluded={skill})]
    rng.shuffle(tools)
    return Episode(skill, tools, tool["function"]["name"], use)


def held_out_episodes(count: int) -> list[Episode]:
    rng = random.Random("held out episodes")
    episodes: list[Episode] = []
    while len(episodes) < count:
        episode = random_episode(rng)
        names = {tool["function"]["name"] for tool in episode.tools}
        if episode.is_held_out and len(names) == len(episode.tools):
            episodes.append(episode)
    return episodes


def other_tools(rng: random.Random, count: int, excluded: set[str]) -> list[Tool]:
    """Tools of other skills, and some that are good for nothing that the model knows."""
    tools = []
    for skill in rng.sample([skill for skill in SKILLS if skill not in excluded], count):
        if rng.random() < 0.7:
            tools.append(_tool_for(rng, skill, SKILLS[skill].random_use(rng).parameters))
        else:
            parameters = [_unknown_name(rng) for _ in range(rng.randrange(3))]
            tools.append(_tool(_unknown_name(rng), filler(rng, 7), parameters))
    return tools


def _tool_for(rng: random.Random, skill: str, parameters: list[str]) -> Tool:
    """Its name or its description tells what it does, and mostly both do."""
    name = rng.choice(SKILLS[skill].names)
    description = rng.choice(SKILLS[skill].descriptions)
    chance = rng.random()
    if chance < 0.2:
        name = _unknown_name(rng)
    elif chance < 0.3:
        name = "_".join(rng.sample([name, _unknown_name(rng)], 2))
    elif chance < 0.6:
        description = rng.choice(("", filler(rng, 7)))
    if description and rng.random() < 0.15:
        description = f"{description.removesuffix('.')} {filler(rng, 7).lower()}"
    return _tool(name, description, parameters)


def _unknown_name(rng: random.Random) -> str:
    words = [rng.choice((made_up_word(rng), rng.choice(COMMON_WORDS))) for _ in range(2)]
    return rng.choice((words[0], "_".join(words)))


def _tool(name: str, description: str, parameters: list[str]) -> Tool:
    """The template shows the model only the parameters' names, so they need no types."""
    schema = {"type": "object", "properties": {parameter: {} for parameter in parameters}}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}
