"""`demask bench`."""

import asyncio
import json
from dataclasses import replace
from typing import Any

import click
from click.core import ParameterSource

from demask_common.settings import Settings
from demask_launcher.connection import Connection
from demask_launcher.file_load import measure_file, read_calls
from demask_launcher.flags import collect, flag, flags, given
from demask_launcher.load import Workload, measure
from demask_launcher.models import ServedModel, find_model, model_flag


@click.command()
@model_flag
@flag(
    "input",
    metavar="FILE",
    help="Send these prompts, as for a batch. Their answers end by themselves.",
)
@flag("json", is_flag=True, help="Print JSON and not a table.")
@flags(Workload, Connection)
@flags(Settings, unset=True)
def bench(**values: Any) -> None:
    """Measure a running router with random prompts, or with your own."""
    connection, workload = collect(Connection, values), collect(Workload, values)
    settings = given(Settings, values)
    with connection.client() as client:
        model = find_model(client, values["model"])

    async def with_random_prompts() -> dict[str, Any]:
        async with connection.async_client() as client:
            return await measure(client, workload, settings, model_name=model.name)

    if values["input"] is None:
        result = asyncio.run(with_random_prompts())
    else:
        result = asyncio.run(_with_file(values["input"], workload, settings, model, connection))
    click.echo(json.dumps(result, indent=2) if values["json"] else _table(result))


async def _with_file(
    source: str,
    workload: Workload,
    settings: dict[str, Any],
    model: ServedModel,
    connection: Connection,
) -> dict[str, Any]:
    if _is_given("prompt_tokens"):
        raise click.UsageError("--prompt-tokens is for random prompts, and cannot go with --input")
    calls = read_calls(source, settings | {"model": model.name, "max_tokens": workload.max_tokens})
    if not _is_given("requests"):
        workload = replace(workload, requests=len(calls))
    async with connection.async_client() as client:
        figures = await measure_file(client, workload, calls, model)
    described = vars(workload) | {"prompt_tokens": None, "input": source}
    return {"model": model.name, **described, "settings": settings, **figures}


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def _describe_workload(result: dict[str, Any]) -> str:
    if "input" in result:
        prompts = f"from {result['input']}"
    else:
        prompts = f"of {result['prompt_tokens']} + {result['max_tokens']} tokens"
    parts = [f"{_count(result['requests'], 'request')} {prompts}", _count(result["runs"], "run")]
    if result["rate"]:
        parts.append(f"{result['rate']:g} arrivals per second")
    return ", ".join(parts)


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _table(result: dict[str, Any]) -> str:
    def spread(name: str) -> str:
        return "  ".join(f"{percentile} {value:,.1f}" for percentile, value in result[name].items())

    rows = {
        "model": result["model"],
        "workload": _describe_workload(result),
        "tokens/s": f"{result['tokens_per_second']:,.0f}",
        "first block, ms": spread("first_block_ms"),
        "latency, ms": spread("latency_ms"),
    }
    if result["ms_per_step"] is not None:  # SGLang does not tell its steps
        rows["ms per step"] = f"{result['ms_per_step']:.2f}"
        rows["tokens per step"] = f"{result['tokens_per_step']:.2f}"
        rows["experts per layer"] = f"{result['experts_touched']:.1f}"
    return "\n".join(f"{name:<19}{value}" for name, value in rows.items())
