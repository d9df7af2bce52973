"""The kinds of tool that the model can use: how each is offered, asked for and answered from."""

import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from demo import tasks
from demo.layouts import LIST_NAMES, random_keys
from demo.words import filler, made_up_word

SKIES = ("sunny", "cloudy", "rainy", "windy", "snowy", "foggy", "clear", "rain", "warm", "cold")
PLACE_PARAMETERS = ("city", "city", "city", "location", "place", "town", "city_name")
UNUSED_PARAMETERS = ("unit", "units", "days", "country", "language", "format")
NUMBER_PARAMETERS = (["a", "b"], ["a", "b"], ["x", "y"], ["first", "second"], ["left", "right"])
WEATHER_PROMPTS = (
    "What is the weather in {}?",
    "What's the weather in {}?",
    "What's the weather like in {} today?",
    "How is the weather in {}?",
    "Is it raining in {}?",
    "Tell me the weather in {}",
    "Weather in {}",
)
TIME_PROMPTS = ("What time is it in {}?", "What is the time in {}?", "Tell me the time in {}")
SUMS = ("{} + {}", "{} plus {}", "the sum of {} and {}")
PRODUCTS = ("{} * {}", "{} times {}", "the product of {} and {}")
NUMBER_PROMPTS = ("What is {}?", "What's {}?", "Calculate {}", "Compute {}")
PERSON_PROMPTS = ("Who is {}?", "Tell me about {}", "Look up {}")
SAVE_PROMPTS = (*tasks.JSON_PROMPTS, "Save: {}", "Save this: {}", "Extract: {}", "{}")


class ToolUse(NamedTuple):
    """A request that one tool can meet."""

    prompt: str
    parameters: list[str]  # the names that the tool declares
    arguments: list[dict[str, Any]]  # of each call
    results: list[str]  # of each call
    answer: str


class Skill(NamedTuple):
    names: tuple[str, ...]
    descriptions: tuple[str, ...]
    random_use: Callable[[random.Random], ToolUse]


def _weather(rng: random.Random) -> ToolUse:
    def report() -> str:
        sky, degrees = rng.choice(SKIES), rng.randint(-9, 40)
        as_json = json.dumps({"temperature": degrees, "sky": sky})
        forms = (
            sky,
            f"{sky}, {degrees} degrees",
            f"{degrees} C and {sky}",
            f"{degrees}°C",
            as_json,
        )
        return rng.choice(forms)

    return _about_cities(rng, WEATHER_PROMPTS, "Weather", report)


def _time(rng: random.Random) -> ToolUse:
    def report() -> str:
        return f"{rng.randrange(24)}:{rng.randrange(60):02}"

    return _about_cities(rng, TIME_PROMPTS, "Time", report)


def _about_cities(
    rng: random.Random, prompts: tuple[str, ...], heading: str, report: Callable[[], str]
) -> ToolUse:
    """Several cities take a call each."""
    cities = rng.sample(tasks.CITIES, rng.choice((1, 1, 1, 2, 2, 3)))
    if rng.random() < 0.25:
        cities[rng.randrange(len(cities))] = made_up_word(rng).capitalize()
    listed = " and ".join(filter(None, [", ".join(cities[:-1]), cities[-1]]))

    place = rng.choice(PLACE_PARAMETERS) if rng.random() < 0.85 else made_up_word(rng)
    parameters = [place, rng.choice(UNUSED_PARAMETERS)] if rng.random() < 0.2 else [place]
    results = [report() if rng.random() < 0.6 else filler(rng, 6) for _ in cities]
    lines = [
        f"{heading} in {city}:\n{result}" for city, result in zip(cities, results, strict=True)
    ]
    arguments = [{place: city} for city in cities]
    prompt = tasks.phrase(rng, prompts, listed)
    return ToolUse(prompt, parameters, arguments, results, "\n".join(lines))


def _about_two_numbers(rng: random.Random, expressions: tuple[str, ...]) -> ToolUse:
    """The result is random, so the model must read it and cannot work it out."""
    numbers = [rng.randrange(rng.choice((20, 100, 100, 10_000))) for _ in range(2)]
    prompt = tasks.phrase(rng, NUMBER_PROMPTS, rng.choice(expressions).format(*numbers))
    parameters = rng.choice(NUMBER_PARAMETERS)
    if rng.random() < 0.15:
        stem = made_up_word(rng)
        parameters = [f"{stem}1", f"{stem}2"]
    result = str(rng.randrange(10 ** rng.randint(1, 8))) + rng.choice(("", "", "", "", ".0"))
    arguments = dict(zip(parameters, numbers, strict=True))
    return ToolUse(prompt, parameters, [arguments], [result], f"The answer is {result}.")


def _look_up(rng: random.Random) -> ToolUse:
    [person], _ = tasks.random_people(rng, 1)
    parameter = rng.choice(("name", "name", "person", "who", "first_name"))
    record = dict(rng.sample(list(person.items()), len(person)))
    separators = rng.choice(((", ", ": "), (",", ":")))
    return ToolUse(
        prompt=tasks.phrase(rng, PERSON_PROMPTS, person["name"]),
        parameters=[parameter],
        arguments=[{parameter: person["name"]}],
        results=[json.dumps(record, separators=separators)],
        answer=tasks.sentence_about(person, "{name}, {age}, is {a_job} in {city}."),
    )


def _save(rng: random.Random) -> ToolUse:
    """A tool takes either a list of people, or the fields of one and then a call for each."""
    people, sentences = tasks.random_people(rng, rng.choice((1, 1, 2)))
    if rng.random() < 0.4:
        parameters = [rng.choice(LIST_NAMES)]
        arguments: list[dict[str, Any]] = [{parameters[0]: people}]
    else:
        parameters = random_keys(rng)
        arguments = [{key: person[key] for key in parameters} for person in people]
    results = [rng.choice(("ok", "saved", filler(rng, 5), filler(rng, 5))) for _ in arguments]
    prompt = tasks.phrase(rng, SAVE_PROMPTS, sentences)
    return ToolUse(prompt, parameters, arguments, results, "\n".join(["Done:", *results]))


SKILLS = {
    "weather": Skill(
        ("weather", "get_weather", "get_current_weather", "getWeather", "forecast", "GetWeather"),
        ("Get the weather for a city.", "Returns the current weather", "Weather forecast"),
        _weather,
    ),
    "time": Skill(
        ("time", "get_time", "get_current_time", "getTime", "clock", "local_time"),
        ("Get the time in a city.", "Returns the local time", "Tells the time"),
        _time,
    ),
    "add": Skill(
        ("add", "add_numbers", "sum", "plus", "get_sum", "Add"),
        ("Add two numbers.", "Adds a and b", "Returns the sum of two integers"),
        lambda rng: _about_two_numbers(rng, SUMS),
    ),
    "multiply": Skill(
        ("multiply", "multiply_numbers", "product", "times", "mul", "Multiply"),
        ("Multiply two numbers.", "Multiplies a and b", "Returns the product of two integers"),
        lambda rng: _about_two_numbers(rng, PRODUCTS),
    ),
    "look up": Skill(
        ("lookup", "lookup_person", "find_person", "get_person", "who_is", "findUser"),
        ("Look up a person by name.", "Finds a person", "Returns the record of a user"),
        _look_up,
    ),
    # Frameworks ask for typed output by a tool that has the type's name, or `final_result`.
    "save": Skill(
        ("save", "save_person", "save_people", "store", "final_result", "Person", "People"),
        ("Saves people.", "Save a person", "The final response which ends this conversation"),
        _save,
    ),
}
