from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deploy.images import Image


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """What each Dockerfile installs, by role."""
    with ThreadPoolExecutor() as pool:
        builds = {
            role: pool.submit(Image, role, tmp_path_factory.mktemp(role))
            for role in ("router", "shard")
        }
    return {role: build.result() for role, build in builds.items()}
