"""`demask bench --input`: a load of the user's own prompts."""

import itertools
import secrets
from typing import Any

import click

from demask import AsyncClient, DemaskError
from demask_launcher.batch.parsing import Defaults, fields_of, request_of
from demask_launcher.batch.reading import holds_json_lines, read_lines
from demask_launcher.evaluation.cases import LABELS
from demask_launcher.load import Call, Workload, measure_calls
from demask_launcher.models import ServedModel


def read_calls(source: str, options: dict[str, Any]) -> list[Call]:
    """The lines of a batch or of an evaluation. Their own options override those given."""
    lines = read_lines(source)
    if not lines:
        raise click.ClickException(f"--input {source} holds no requests")
    json_lines = holds_json_lines(source, lines)
    defaults = Defaults(system=None, raw=False, options=options)
    calls = []
    for line in lines:
        try:
            fields = fields_of(line, json_lines, text_hint="")
            request = {key: value for key, value in fields.items() if key not in LABELS}
            calls.append(Call(*request_of(request, defaults)))
        except DemaskError as error:
            raise click.ClickException(f"line {line.number} of {source}: {error.message}") from None
    return calls


async def measure_file(
    client: AsyncClient, workload: Workload, calls: list[Call], model: ServedModel
) -> dict[str, Any]:
    """A run takes the first lines, and goes round the file again if it needs more."""

    def next_calls() -> list[Call]:
        chosen: list[Call] = []
        while len(chosen) < workload.requests:
            # A fresh salt keeps a prompt from finding its own last round in the prefix cache.
            salt = {"cache_salt": secrets.token_hex(8)} if model.info.has_cache_salt else {}
            wanted = itertools.islice(calls, workload.requests - len(chosen))
            chosen += [Call(prompt, salt | options) for prompt, options in wanted]
        return chosen

    return await measure_calls(client, workload, next_calls)
