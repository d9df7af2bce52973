"""Options are declared once, as dataclass fields.

The command makes its flags and environment variables from them.
"""

from dataclasses import Field, dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Spec:
    help: str
    low: float | None = None
    high: float | None = None
    choices: tuple[str, ...] | None = None

    def violation(self, value: Any) -> str | None:
        """Says what is wrong with a value, in words that follow its name. NaN fails every bound."""
        if self.choices is not None and value not in self.choices:
            return f"must be one of {', '.join(map(repr, self.choices))}, not {value!r:.40}"
        if self.high is not None and not self.low <= value <= self.high:
            return f"must be from {self.low} to {self.high}, not {value}"
        if self.low is not None and not self.low <= value:
            return f"must be at least {self.low}, not {value}"
        return None


def option(
    default: T,
    help: str,
    *,
    low: float | None = None,
    high: float | None = None,
    choices: tuple[str, ...] | None = None,
    secret: bool = False,
) -> T:
    spec = Spec(help=help, low=low, high=high, choices=choices)
    return field(default=default, repr=not secret, metadata={"spec": spec})


def spec_of(declared: Field[Any]) -> Spec:
    spec: Spec = declared.metadata["spec"]
    return spec
