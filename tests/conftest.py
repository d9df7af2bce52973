import os
import signal

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run many processes on few cores

import pytest
import torch
from hypothesis import settings

from tests.support.checkpoints import reference_flags
from tests.support.servers import Stack

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A shell starts a background job with SIGINT ignored, and children inherit that. The tests that
# press Ctrl-C need programs that hear it, however the test run was started.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Tests freeze the shared shards. One that fails slowly must not end the shard for all the others.
SHARED_STEP_TIMEOUT = 600  # seconds


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def reference():
    """A router and a shard with the tiny llada2 checkpoint, which has no tokenizer."""
    with Stack(step_timeout=SHARED_STEP_TIMEOUT, **reference_flags("llada2")) as stack:
        yield stack


@pytest.fixture(scope="session")
def demo():
    """A router and a shard with the demo model."""
    with Stack(step_timeout=SHARED_STEP_TIMEOUT) as stack:
        yield stack
