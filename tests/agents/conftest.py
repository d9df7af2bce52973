import openai
import pytest

from tests.conftest import SHARED_STEP_TIMEOUT
from tests.support.agent_model import agent_checkpoint
from tests.support.servers import Stack


@pytest.fixture(scope="package")
def agent(tmp_path_factory):
    """A router with an HTTP port, and a shard whose model thinks and calls a tool."""
    folder = agent_checkpoint(tmp_path_factory.mktemp("model"))
    router_flags = {
        "http_port": 0,
        "cors_origin": ("https://app.example.com",),
        "stream_keep_alive": 0.2,
    }
    with Stack(1, router_flags, model=str(folder), step_timeout=SHARED_STEP_TIMEOUT) as stack:
        yield stack


@pytest.fixture(scope="package")
def api(agent):
    with openai.OpenAI(base_url=agent.router.http_url, api_key="unused", max_retries=0) as client:
        yield client
