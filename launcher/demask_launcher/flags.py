"""Flags and DEMASK_* environment variables from option dataclasses, and back."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import Field, fields
from typing import Any, TypeVar, get_args, get_origin

import click
from click.core import ParameterSource

from demask_common.options import spec_of

T = TypeVar("T")
Command = Callable[..., Any]

KNOWN_VARIABLES: set[str] = set()  # filled as the commands are declared


def is_service_link(variable: str) -> bool:
    """Kubernetes sets NAME_PORT=tcp://IP:PORT for each Service, and Docker for each link.

    So a Service named `demask` or `demask-metrics` sets one of our variables by accident.
    """
    value = os.environ.get(variable, "")
    return variable.endswith("_PORT") and value.startswith(("tcp://", "udp://", "sctp://"))


class Flag(click.Option):
    """An option that ignores service links, and whose errors name the variable at fault."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        return None if is_service_link(str(self.envvar)) else super().resolve_envvar_value(ctx)

    def get_error_hint(self, ctx: click.Context | None) -> str:
        hint = super().get_error_hint(ctx)
        if ctx and ctx.get_parameter_source(str(self.name)) is ParameterSource.ENVIRONMENT:
            return f"{hint} (set by {self.envvar})"
        return hint


class WholeText(click.types.StringParamType):
    """For a repeatable flag whose environment variable is one value, spaces and all."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]


def flag(name: str, *, switch: bool = False, **details: Any) -> Callable[[Command], Command]:
    spelling = name.replace("_", "-")
    if details.get("multiple") and details.get("type", str) is str:
        details["type"] = WholeText()
    KNOWN_VARIABLES.add(f"DEMASK_{name.upper()}")
    declaration = f"--{spelling}/--no-{spelling}" if switch else f"--{spelling}"
    return click.option(declaration, name, cls=Flag, envvar=f"DEMASK_{name.upper()}", **details)


def flags(
    *kinds: Any, unset: bool = False, only: Collection[str] = (), **defaults: Any
) -> Callable[[Command], Command]:
    """Adds a flag for each field, or `only` for some.

    With `unset`, one that is not given arrives as None and not as its default.
    """

    def decorate(command: Command) -> Command:
        # click lists flags in the reverse of the order in which they are added.
        for kind in reversed(kinds):
            for declared in reversed(fields(kind)):
                if only and declared.name not in only:
                    continue
                default = None if unset else defaults.get(declared.name, declared.default)
                command = _flag_for(declared, default)(command)
        return command

    return decorate


def _flag_for(declared: Field[Any], default: Any) -> Callable[[Command], Command]:
    spec = spec_of(declared)
    repeatable = get_origin(declared.type) is tuple
    # For `int | None` and for `tuple[int, ...]`, the flag's type is the first argument.
    type_arguments = get_args(declared.type)
    kind = type_arguments[0] if type_arguments else declared.type

    def check(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        items = value if repeatable else [value]
        for item in items:
            if item is None:
                continue
            if violation := spec.violation(item):
                raise click.BadParameter(violation)
        return value

    return flag(
        declared.name,
        switch=kind is bool,
        type=click.Choice(spec.choices) if spec.choices else kind,
        multiple=repeatable,
        default=default,
        show_default=default not in (None, ()),
        help=spec.help,
        callback=check,
    )


def given(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that belong to an option dataclass and are set."""
    return {
        declared.name: values[declared.name]
        for declared in fields(kind)
        if values[declared.name] is not None
    }


def collect(kind: type[T], values: Mapping[str, Any]) -> T:
    return kind(**given(kind, values))


def to_arguments(values: Mapping[str, Any]) -> list[str]:
    arguments = []
    for name, value in values.items():
        spelling = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{spelling}" if value else f"--no-{spelling}")
        elif isinstance(value, tuple):
            arguments += [f"--{spelling}={item}" for item in value]
        elif value is not None:
            arguments.append(f"--{spelling}={value}")
    return arguments
