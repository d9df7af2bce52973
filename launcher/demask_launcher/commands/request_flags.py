"""The flags that shape every request of `generate` and `eval`."""

from typing import Any

import click

from demask_common.settings import INT32_MAX, Settings
from demask_launcher.batch.parsing import Defaults
from demask_launcher.flags import Command, flag, given
from demask_launcher.models import model_flag

PRIORITIES = click.IntRange(-INT32_MAX - 1, INT32_MAX)
OPTION_NAMES = ("max_tokens", "stop", "priority", "cache_salt", "timeout", "model")
FLAGS = [
    model_flag,
    flag("system", help="A system message to put before the prompt."),
    flag("raw", is_flag=True, help="Continue the text as it is, without the chat template."),
    flag("max_tokens", type=int, help="The most tokens to return."),
    flag("stop", multiple=True, help="A string that ends the answer; repeatable."),
    flag("priority", type=PRIORITIES, help="A lower number goes first. The default is 0."),
    flag("cache_salt", help="Share cached prefixes only with requests that have this salt."),
    flag(
        "timeout",
        type=click.FloatRange(0, min_open=True),
        help="Seconds after which to give up on a prompt.",
    ),
]


def request_flags(command: Command) -> Command:
    # click lists flags in the reverse of the order in which they are added.
    for add_flag in reversed(FLAGS):
        command = add_flag(command)
    return command


def defaults_of(values: dict[str, Any]) -> Defaults:
    """`values` holds these flags, and those of Settings."""
    if values["raw"] and values["system"] is not None:
        raise click.UsageError("--system needs the chat template, which --raw leaves out")
    options = given(Settings, values) | {name: values[name] for name in OPTION_NAMES}
    return Defaults(system=values["system"], raw=values["raw"], options=options)
