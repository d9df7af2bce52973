"""Tells the markers that a chat template wrote from those that a caller's text spells.

A marker is the spelling of a control token. To seal one is to swap its first and last characters
for stand-ins. These are lone surrogates, which no valid text holds, so a caller cannot forge them.
A sealed marker is part of an ordinary string, and so it survives whatever a template does to join,
trim or slice strings. Only searching needs help, and `Seals.search` gives it.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

FIRST_STAND_IN = 0xD800
# These are the methods of `str` that look for a string in another.
QUERIES = ("startswith", "endswith", "find", "rfind", "index", "rindex", "count")
CUTS = ("strip", "lstrip", "rstrip", "removeprefix", "removesuffix")
SPLITS = ("split", "rsplit", "partition", "rpartition")
SEARCHES = (*QUERIES, *CUTS, *SPLITS, "replace")


class Seals:
    """`assembled` are the markers that a template builds from parts, as in '<|' + role + '|>'."""

    def __init__(self, markers: Collection[str] = (), assembled: Collection[str] = ()) -> None:
        self._stand_ins = {
            edge: chr(FIRST_STAND_IN + index) for index, edge in enumerate(sorted(_edges(markers)))
        }
        brackets = [edge for edge in _edges(assembled) if not edge.isalnum()]
        self._in_templates = one_of([*markers, *brackets])

    def seal(self, marker: str) -> str:
        first, last = self._stand_ins[marker[0]], self._stand_ins[marker[-1]]
        return first + marker[1:-1] + last if len(marker) > 1 else first

    def seal_matches(self, markers: re.Pattern[str], text: str) -> str:
        return markers.sub(lambda match: self.seal(match[0]), text)

    def seal_literal(self, text: str) -> str:
        """For text that is the template's own."""
        return self.seal_matches(self._in_templates, text)

    def unseal(self, text: str) -> str:
        for edge, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, edge)
        return text

    def unseal_operand(self, value: Any) -> Any:
        """Unseals a string, or the strings that `in` would find in a collection."""
        if isinstance(value, str):
            return self.unseal(value)
        if type(value) in (list, tuple):
            return type(value)(self.unseal(x) if isinstance(x, str) else x for x in value)
        if isinstance(value, dict):
            return {self.unseal_operand(key): item for key, item in value.items()}
        return value

    def search(self, text: str, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls one of SEARCHES as if nothing were sealed. What it keeps of `text` keeps its seals.

        Sealing changes no length, so an offset in the unsealed text holds in the sealed one too.
        """
        if method == "replace":
            return self._replace(text, *arguments, **keywords)
        plain = self.unseal(text)
        needles = [self.unseal_operand(argument) for argument in arguments]
        keywords = {name: self.unseal_operand(value) for name, value in keywords.items()}
        result = getattr(plain, method)(*needles, **keywords)
        if method in QUERIES or plain == text:
            return result
        if method in ("lstrip", "removeprefix"):
            return text[len(text) - len(result) :]
        if method in ("rstrip", "removesuffix"):
            return text[: len(result)]
        if method == "strip":
            start = len(plain) - len(plain.lstrip(*needles))
            return text[start : start + len(result)]

        separator = needles[0] if needles else keywords.get("sep")
        if separator is None:  # It splits at white space.
            return getattr(text, method)(*needles, **keywords)
        gap = len(separator) if method in ("split", "rsplit") else 0
        pieces = []
        start = 0
        for piece in result:
            pieces.append(text[start : start + len(piece)])
            start += len(piece) + gap
        return type(result)(pieces)

    def _replace(self, text: str, old: str, new: str, count: int = -1) -> str:
        if not old:
            return text.replace(old, new, count)
        return new.join(self.search(text, "split", old, count))


def one_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest spelling that fits, as a group, so that `split` returns it too."""
    alternatives = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    matches_nothing = "(?!)"
    return re.compile(f"({alternatives or matches_nothing})")


def _edges(markers: Iterable[str]) -> set[str]:
    return {edge for marker in markers for edge in (marker[0], marker[-1])}
