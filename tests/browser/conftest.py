import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.page import Playground
from tests.support.servers import Server

# Without these, Chromium calls its maker's servers as it starts.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]
expect.set_options(timeout=60_000)  # milliseconds, for a busy machine


@pytest.fixture(scope="session")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "put chromium on the PATH, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture(scope="session")
def router(demo):
    with Server("router", shard=demo.shard.address, http_port=0) as router:
        yield router


@pytest.fixture
def visit(browser):
    """Opens a router's playground. No script may fail there, or reach another origin."""
    opened = []

    def visit(router, **options):
        opened.append(Playground(browser.new_context(**options).new_page(), router))
        return opened[-1]

    yield visit
    for playground in opened:
        playground.page.context.close()
        assert not playground.faults


@pytest.fixture
def playground(visit, router):
    return visit(router, reduced_motion="reduce")  # That turns slow motion off.
