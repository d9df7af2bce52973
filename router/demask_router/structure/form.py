"""The form of an answer: first any thinking, then content or tool calls.

The grammar that holds a model to a form, and the parser that takes its answer apart, both follow
from this one description.
"""

from dataclasses import dataclass
from enum import Enum, auto

from demask_common.grammar.constraints import Constraint
from demask_router.structure.syntaxes import Syntax
from demask_router.structure.tools import Calls


@dataclass(frozen=True)
class ThoughtSyntax:
    """How a model marks its thinking."""

    opening: str
    closing: str
    label: str = ""  # a word on the line of the opening marker, which is no part of the thought
    gap: str = ""  # Up to this much belongs to neither the thinking nor the content.
    anywhere: bool = False  # whether a thought may also come later than at the answer's start


THINK_TAGS = ThoughtSyntax("<think>", "</think>", gap="\n\n")
CHANNEL = ThoughtSyntax("<|channel>", "<channel|>", label="thought", anywhere=True)


class Thinking(Enum):
    NONE = auto()
    OPTIONAL = auto()  # The answer may open with it.
    EMPTY = auto()  # The answer may open with a thought that has no text.
    OPENED = auto()  # The prompt has opened it.


@dataclass(frozen=True)
class Form:
    thinking: Thinking = Thinking.NONE
    constraint: Constraint | None = None
    calls: Calls | None = None
    syntax: Syntax | None = None  # set if `calls` is
    any_key_order: bool = False
    thought: ThoughtSyntax = THINK_TAGS

    @property
    def needs_grammar(self) -> bool:
        return bool(self.constraint or (self.calls and self.calls.needs_grammar))

    @property
    def field(self) -> str:
        """The field of the request that an error about the grammar names."""
        return self.constraint.field if self.constraint else "tools"

    @property
    def markers(self) -> tuple[str, ...]:
        markers = self.syntax.markers if self.syntax else ()
        if self.thinking is Thinking.NONE:
            return markers
        return (self.thought.opening, self.thought.closing, *markers)
