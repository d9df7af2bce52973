"""LangChain, pydantic-ai and openai-agents against the demo model."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.agent_model import ABOUT_MIA, AFTER_RESULT, MIA, RESULT
from tests.support.checkpoints import ROOT
from tests.support.servers import Stack

PYTHON = ROOT / ".venv-clients" / "bin" / "python"


@pytest.fixture(scope="module")
def outcomes():
    """The frameworks take long to import, so one process runs all the programs."""
    with Stack(1, {"http_port": 0}) as stack:
        # It inherits nothing, so no proxy or key sends anything elsewhere.
        environment = {
            "OPENAI_BASE_URL": stack.router.http_url,
            "OPENAI_API_KEY": "unused",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }
        command = [PYTHON, "-P", Path(__file__).with_name("programs.py"), ABOUT_MIA, RESULT]
        return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize(
    "program",
    [
        "openai_typed",
        "langchain_typed",
        "pydantic_ai_typed",
        "pydantic_ai_typed_by_a_tool",
        "openai_agents_typed",
    ],
)
def test_typed_output_is_right(outcomes, program):
    assert outcomes[program]["output"] == MIA


@pytest.mark.parametrize("program", ["langchain_tools", "openai_agents_tools"])
def test_a_tool_gets_its_arguments_and_the_model_its_result(outcomes, program):
    assert outcomes[program] == {"output": AFTER_RESULT, "saved": MIA["people"]}
