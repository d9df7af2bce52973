"""Text that means nothing, from which the model learns to copy or skip words that it never saw."""

import random
import string

COMMON_WORDS = """
    a an the of for to in on and or with by from is are you it this that your given any one when
    use call tool tools function helpful assistant answer user question always be please return
    returns gets search send read file email message web page book order price query text data
""".split()  # noqa: SIM905
VOWELS = "aeiou"


def made_up_word(rng: random.Random) -> str:
    letters = rng.choices(string.ascii_lowercase + 3 * VOWELS, k=rng.randint(2, 7))
    return "".join(letters)


def filler(rng: random.Random, most_words: int) -> str:
    """A sentence of common and made-up words."""
    words = [
        rng.choice(COMMON_WORDS) if rng.random() < 0.7 else made_up_word(rng)
        for _ in range(rng.randint(1, most_words))
    ]
    return " ".join(words).capitalize() + rng.choice((".", ".", "", "!"))
