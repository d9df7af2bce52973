"""`demask bench`."""

import asyncio
import json
from typing import Any

import click

from demask_common.settings import Settings
from demask_launcher.connection import Connection
from demask_launcher.flags import collect, flag, flags, given
from demask_launcher.load import Workload, measure
from demask_launcher.models import find_model, model_flag


@click.command()
@model_flag
@flag("json", is_flag=True, help="Print JSON and not a table.")
@flags(Workload, Connection)
@flags(Settings, unset=True)
def bench(**values: Any) -> None:
    """Measure a running router with random prompts."""
    connection = collect(Connection, values)
    with connection.client() as client:
        model = find_model(client, values["model"])

    async def run() -> dict[str, Any]:
        async with connection.async_client() as client:
            workload = collect(Workload, values)
            return await measure(client, workload, given(Settings, values), model_name=model.name)

    result = asyncio.run(run())
    click.echo(json.dumps(result, indent=2) if values["json"] else _table(result))


def _table(result: dict[str, Any]) -> str:
    def spread(name: str) -> str:
        return "  ".join(f"{percentile} {value:,.1f}" for percentile, value in result[name].items())

    workload = "{requests} requests of {prompt_tokens} + {max_tokens} tokens, {runs} runs"
    rows = {
        "model": result["model"],
        "workload": workload.format(**result),
        "tokens/s": f"{result['tokens_per_second']:,.0f}",
        "first block, ms": spread("first_block_ms"),
        "latency, ms": spread("latency_ms"),
    }
    if result["ms_per_step"] is not None:  # SGLang does not tell its steps
        rows["ms per step"] = f"{result['ms_per_step']:.2f}"
        rows["tokens per step"] = f"{result['tokens_per_step']:.2f}"
        rows["experts per layer"] = f"{result['experts_touched']:.1f}"
    return "\n".join(f"{name:<19}{value}" for name, value in rows.items())
