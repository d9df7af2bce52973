"""From `--sweep NAME=A,B` flags to the settings of each run."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import click
from click.core import ParameterSource

from demask_common.checks import SPECS

SWEEPABLE = (*SPECS, "max_tokens", "model")
MOST_RUNS = 256


def runs_of(sweeps: Sequence[str], context: click.Context) -> list[dict[str, Any]]:
    """Every combination of the values. Each is read and checked as its own flag's would be."""
    axes: dict[str, list[Any]] = {}
    for sweep in sweeps:
        name, values = _parse(sweep, context)
        if name in axes:
            raise click.UsageError(f"--sweep names {name} twice; give all its values in one")
        axes[name] = values
    count = math.prod(map(len, axes.values()))
    if count > MOST_RUNS:
        raise click.UsageError(f"--sweep makes {count} runs; the limit is {MOST_RUNS}")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def label_of(settings: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items()) or "defaults"


def _parse(sweep: str, context: click.Context) -> tuple[str, list[Any]]:
    spelling, _, listed = sweep.partition("=")
    name = spelling.strip().replace("-", "_")
    texts = [text.strip() for text in listed.split(",")]
    if not all(texts):
        raise click.UsageError(f"--sweep takes NAME=VALUE,VALUE,..., not {sweep!r:.80}")
    if name not in SWEEPABLE:
        raise click.UsageError(f"--sweep cannot vary {name!r:.40}, only {', '.join(SWEEPABLE)}")
    [parameter] = [each for each in context.command.params if each.name == name]
    if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
        raise click.UsageError(f"{parameter.opts[0]} cannot go with --sweep {name}")
    try:
        values = [parameter.process_value(context, text) for text in texts]
    except click.BadParameter as error:
        raise click.UsageError(f"--sweep {name}: {error.message}") from None
    return name, list(dict.fromkeys(values))
