import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run many processes on few cores

import pytest
import torch
from hypothesis import settings

from tests.support.checkpoints import reference_flags
from tests.support.servers import Stack

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def reference():
    """A router and a shard with the tiny llada2 checkpoint, which has no tokenizer."""
    with Stack(**reference_flags("llada2")) as stack:
        yield stack


@pytest.fixture(scope="session")
def demo():
    """A router and a shard with the demo model."""
    with Stack() as stack:
        yield stack
