"""Three tasks that have exactly one right answer, split into training and held-out prompts."""

import hashlib
import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Person = dict[str, Any]  # with the keys name, age, city and job

NUMBERS = range(100)
OPERANDS = range(1, 21)
AGES = range(18, 100)
NAMES = """
    Ada Alan Alice Amir Anna Ben Bob Carla Carol Chen Dan Dave David Elena Emma Eve Frank Grace Hana
    Ivan Jack James Jane John Kate Leo Lisa Lucy Maria Mary Max Mia Nina Noah Omar Paul Priya Sam
    Sara Tom
""".split()  # noqa: SIM905
CITIES = """
    Athens Berlin Boston Cairo Chicago Delhi Dublin Lagos Lima Lisbon London Madrid Nairobi Oslo
    Paris Prague Rome Seoul Sydney Tokyo Toronto Vienna Warsaw Zurich
""".split()  # noqa: SIM905
JOBS = """
    actor artist baker chef dentist designer doctor driver engineer farmer judge lawyer nurse
    painter pilot programmer scientist singer teacher writer
""".split()  # noqa: SIM905

JSON_PROMPTS = (
    "Convert to JSON: {}",
    "Turn this into JSON: {}",
    "Write as JSON: {}",
    "To JSON: {}",
)
SENTENCES = (
    "{name} is {age} years old, lives in {city} and works as {a_job}.",
    "{name} is {a_job} from {city}, aged {age}.",
    "{name}, {age}, is {a_job} in {city}.",
    "{name} is a {age}-year-old {job} from {city}.",
)
SORT_PROMPTS = (
    "Sort {}",
    "Sort: {}",
    "Sort these numbers: {}",
    "Sort the list [{}]",
    "Put in ascending order: {}",
)
ARITHMETIC_PROMPTS = (
    "What is {}?",
    "Calculate {}",
    "Compute {}",
    "Work out {} step by step",
    "Step by step: {}",
)


@dataclass(frozen=True)
class Example:
    """A user's message and the whole reply expected. `task` is `json`, `sort` or `arithmetic`."""

    task: str
    prompt: str
    answer: str


def is_held_out(prompt: str) -> bool:
    """Whether training skips this prompt.

    The text alone decides, so no seed can put a prompt on both sides.
    """
    return hashlib.sha256(prompt.encode()).digest()[0] < 16


def training(seed: int) -> Iterator[Example]:
    """An endless stream of the examples that training may see."""
    rng = random.Random(f"training {seed}")
    examples = (generate(rng) for generate in itertools.cycle(_GENERATORS))
    return (example for example in examples if not is_held_out(example.prompt))


def held_out(count: int, seed: int = 0) -> list[Example]:
    """`count` examples with distinct prompts that training never sees. The tasks take turns."""
    rng = random.Random(f"held out {seed}")
    examples: dict[str, Example] = {}
    while len(examples) < count:
        example = _GENERATORS[len(examples) % len(_GENERATORS)](rng)
        if is_held_out(example.prompt):
            examples[example.prompt] = example
    return list(examples.values())


def random_people(rng: random.Random, count: int) -> tuple[list[Person], str]:
    """That many people, and a sentence about each."""
    people, sentences = [], []
    for name in rng.sample(NAMES, count):
        job = rng.choice(JOBS)
        person = {"name": name, "age": rng.choice(AGES), "city": rng.choice(CITIES), "job": job}
        people.append(person)
        sentences.append(sentence_about(person, rng.choice(SENTENCES)))
    return people, " ".join(sentences)


def sentence_about(person: Person, template: str) -> str:
    article = "an" if person["job"][0] in "aeiou" else "a"
    return template.format(**person, a_job=f"{article} {person['job']}")


def json_in_rows(people: list[Person]) -> str:
    rows = [f"  {json.dumps(person)}" for person in people]
    return "[\n" + ",\n".join(rows) + "\n]"


def _people_to_json(rng: random.Random) -> Example:
    people, sentences = random_people(rng, _size(rng, short=range(1, 3), long=range(3, 5)))
    return Example("json", phrase(rng, JSON_PROMPTS, sentences), json_in_rows(people))


def _sort_numbers(rng: random.Random) -> Example:
    size = _size(rng, short=range(3, 22), long=range(22, 33))
    # Lists that people type are short, and favour small and repeated numbers.
    numbers = (
        rng.choices(NUMBERS[: rng.choice((10, 30, 100, 100))], k=size)
        if size <= 10
        else rng.sample(NUMBERS, size)
    )
    separator = rng.choice((", ", ", ", ", ", ",", " "))
    prompt = phrase(rng, SORT_PROMPTS, separator.join(map(str, numbers)))
    return Example("sort", prompt, ", ".join(map(str, sorted(numbers))))


def _add_and_subtract(rng: random.Random) -> Example:
    total = rng.choice(NUMBERS)
    terms, lines = [str(total)], []
    for step in range(_size(rng, short=range(1, 6), long=range(6, 12))):
        change = rng.choice(
            [signed for n in OPERANDS for signed in (n, -n) if total + signed in NUMBERS]
        )
        term = f"{'+' if change > 0 else '-'} {abs(change)}"
        terms.append(term)
        lines.append(f"Step {step + 1}: {total} {term} = {total + change}")
        total += change
    expression = " ".join(terms)
    if rng.random() < 0.2:
        expression = expression.replace(" ", "")
    lines.append(f"The answer is {total}.")
    return Example("arithmetic", phrase(rng, ARITHMETIC_PROMPTS, expression), "\n".join(lines))


def _size(rng: random.Random, short: range, long: range) -> int:
    """Mostly a long size, whose answer spans three blocks or more."""
    return rng.choice(long if rng.random() < 0.75 else short)


def phrase(rng: random.Random, templates: tuple[str, ...], subject: str) -> str:
    """A prompt about `subject`.

    Its opening capital and closing punctuation vary as a typist's do.
    """
    prompt = rng.choice(templates).format(subject)
    if rng.random() < 0.15:
        prompt = prompt[0].lower() + prompt[1:]
    if rng.random() < 0.25:
        prompt = prompt[:-1] if prompt[-1] in ".?" else prompt + "."
    return prompt


_GENERATORS = (_people_to_json, _sort_numbers, _add_and_subtract)
