"""`demask generate`."""

import sys
from typing import Any

import click

from demask import Prompt
from demask_common.settings import Settings
from demask_common.text import decode_text
from demask_launcher.connection import Connection
from demask_launcher.flags import collect, flag, flags, given


@click.command()
@click.argument("prompt")
@flag("system", help="A system message to put before the prompt.")
@flag("raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@flag("max_tokens", type=int, help="The most tokens to return.")
@flag("stop", multiple=True, help="A string that ends the answer; repeatable.")
@flag("timeout", type=click.FloatRange(0, min_open=True), help="Seconds after which to give up.")
@flags(Connection)
@flags(Settings, unset=True)
def generate(prompt: str, system: str | None, raw: bool, **values: Any) -> None:
    """Answer PROMPT, or standard input if it is "-".

    A terminal shows each block being unmasked. A pipe gets plain text.
    """
    from demask_launcher.display import show_answer

    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw leaves out")
    text = _read_input() if prompt == "-" else prompt
    turns = [{"role": "system", "content": system}] if system is not None else []
    request: Prompt = text if raw else [*turns, {"role": "user", "content": text}]
    options = given(Settings, values) | {name: values[name] for name in ("max_tokens", "stop", "timeout")}
    with collect(Connection, values).client() as client:
        show_answer(client, request, **options)


def _read_input() -> str:
    try:
        return decode_text(sys.stdin.buffer.read()).removesuffix("\n")
    except UnicodeError as error:
        raise click.ClickException(f"standard input is neither UTF-8 nor UTF-16: {error}") from None
