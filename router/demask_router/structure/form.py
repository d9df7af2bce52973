"""The form of an answer: first any thinking, then content or tool calls.

The grammar that holds a model to a form, and the parser that takes its answer apart, both follow
from this one description.
"""

from dataclasses import dataclass
from enum import Enum, auto

from demask_common.grammar.constraints import Constraint
from demask_router.structure.syntaxes import Syntax
from demask_router.structure.tools import Calls

THINK, END_THINK = "<think>", "</think>"
AFTER_THINKING = "\n\n"  # Up to this much belongs to neither the thinking nor the content.


class Thinking(Enum):
    NONE = auto()
    OPTIONAL = auto()  # The answer may open with it.
    OPENED = auto()  # The prompt has opened it.


@dataclass(frozen=True)
class Form:
    thinking: Thinking = Thinking.NONE
    constraint: Constraint | None = None
    calls: Calls | None = None
    syntax: Syntax | None = None  # set if `calls` is
    any_key_order: bool = False

    @property
    def needs_grammar(self) -> bool:
        return bool(self.constraint or (self.calls and self.calls.needs_grammar))

    @property
    def field(self) -> str:
        """The field of the request that an error about the grammar names."""
        return self.constraint.field if self.constraint else "tools"

    @property
    def markers(self) -> tuple[str, ...]:
        thinking = () if self.thinking is Thinking.NONE else (THINK, END_THINK)
        return thinking + (self.syntax.markers if self.syntax else ())
