"""Shows an answer as it is written."""

import re
import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from demask import Client, Event, Prompt
from demask.v1 import inference_pb2 as pb

MASK = "░"
# A model's text must not steer the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show_answer(client: Client, prompt: Prompt, **options: Any) -> None:
    if sys.stdout.isatty():
        model = client.model_info(timeout=options.get("timeout"), model=options.get("model"))
        _show_live(client.stream(prompt, drafts=model.has_drafts, **options))
        return
    for event in client.stream(prompt, **options):
        print(event.text, end="", flush=True)
    print()


def _show_live(events: Iterable[Event]) -> None:
    console = Console(highlight=False)
    line = ""  # finished lines leave the live region, which could not scroll
    try:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for event in events:
                *finished, line = (line + _printable(event.text)).split("\n")
                live.update(Text(line) + _draft(event.draft) if event.draft else Text(line))
                for text in finished:
                    console.print(Text(text), soft_wrap=True)
                live.refresh()
    finally:
        console.print(Text(line), soft_wrap=True)
    if event.usage and event.stats:
        tokens, steps = event.usage.completion_tokens, event.stats.steps
        seconds = event.stats.prefill_seconds + event.stats.decode_seconds
        pace = f" in {steps} steps ({tokens / steps:.1f} per step)" if steps else ""
        summary = f"{tokens} tokens{pace}, {seconds:.2f} s"
        if event.finish_reason == "length":
            summary += ", cut at max_tokens"
        console.print(summary, style="dim")
        if not tokens:
            console.print(
                "The model's answer was empty. If it is the demo model, try: Sort 42, 7, 93, 15",
                style="dim",
            )


def _draft(draft: pb.Draft) -> Text:
    text = Text()
    for piece, masked in zip(draft.pieces, draft.masked, strict=True):
        if masked:
            text.append(MASK, style="dim")
        else:
            text.append(_printable(piece), style="cyan")
    return text


def _printable(text: str) -> str:
    return CONTROL_CHARACTERS.sub("", text)
