"""Prints the HTTP routes of the router on PYTHONPATH, as JSON. The argument is a shard's address.

It runs `demask router` up to the point where aiohttp would start to serve. It therefore needs no
name from inside the router, where any version may differ.
"""

import json
import os
import re
import runpy
import sys
from unittest import mock

from aiohttp import web


async def print_routes_and_exit(runner):
    surface = {}
    for route in runner.app.router.routes():
        # Callers never see the name of a path's variable.
        path = re.sub(r"\{\w+\}", "{}", route.resource.canonical)
        surface[f"{route.method} {path}"] = {}
    print(json.dumps(surface), flush=True)
    os._exit(0)


if __name__ == "__main__":
    sys.argv = ["demask", "router", f"--shard={sys.argv[1]}", "--port=0", "--http-port=0"]
    with mock.patch.object(web.AppRunner, "setup", print_routes_and_exit):
        runpy.run_module("demask_launcher", run_name="__main__")
