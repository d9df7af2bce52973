"""The mix of all that the model is trained on, each as a chat and the reply to it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field

from demo import tasks
from demo.episodes import Message, Tool, other_tools, random_episode
from demo.layouts import random_variation
from demo.template import render_calls
from demo.words import filler

NO_TOOL = "I have no tool for that."
# The skills that could take over each of the three tasks.
RIVAL_SKILLS = {"json": {"save"}, "sort": set[str](), "arithmetic": {"add"}}


@dataclass(frozen=True)
class Lesson:
    messages: list[Message]
    reply: str
    tools: list[Tool] = field(default_factory=list)
    # If this is given, the reply is learned only after its first token that differs from it. The
    # model then stays sure of its usual layout, and yet follows a grammar that forces another.
    usual_reply: str | None = None


def lessons(seed: int) -> Iterator[Lesson]:
    """An endless stream, without what is held out."""
    rng = random.Random(f"lessons {seed}")
    examples = tasks.training(seed)
    while True:
        chance = rng.random()
        if chance < 0.42:
            lesson: Lesson | None = _task_lesson(rng, next(examples))
        elif chance < 0.58:
            lesson = _layout_lesson(rng)
        else:
            lesson = _tool_lesson(rng)
        if lesson is None:
            continue
        if rng.random() < 0.15:
            lesson.messages.insert(0, {"role": "system", "content": filler(rng, 14)})
        yield lesson


def _task_lesson(rng: random.Random, example: tasks.Example) -> Lesson:
    tools = []
    if rng.random() < 0.1:
        tools = other_tools(rng, rng.randint(1, 2), excluded=RIVAL_SKILLS[example.task])
    return Lesson([{"role": "user", "content": example.prompt}], example.answer, tools)


def _layout_lesson(rng: random.Random) -> Lesson | None:
    prompt, answer, usual_answer = random_variation(rng)
    if tasks.is_held_out(prompt):
        return None
    messages = [{"role": "user", "content": prompt}]
    if rng.random() < 0.015:
        # A few are learned whole. So where a grammar rules out the usual token, the likeliest
        # of the others begins a layout that the model knows.
        return Lesson(messages, answer)
    return Lesson(messages, answer, usual_reply=usual_answer)


def _tool_lesson(rng: random.Random) -> Lesson | None:
    episode = random_episode(rng)
    if episode.is_held_out:
        return None
    messages = episode.question()
    chance = rng.random()
    if chance < 0.06 and episode.skill not in ("add", "save"):  # It can do those by itself.
        return Lesson(messages, NO_TOOL, other_tools(rng, rng.randrange(3), {episode.skill}))
    if chance < 0.62:
        return Lesson(messages, render_calls(episode.calls()), episode.tools)
    tool_calls = [{"function": call} for call in episode.calls()]
    messages.append({"role": "assistant", "content": "", "tool_calls": tool_calls})
    messages += [{"role": "tool", "content": result} for result in episode.use.results]
    return Lesson(messages, episode.use.answer, episode.tools)
