from contextlib import ExitStack

import pytest

from tests.compat.versions import RELEASES, TODAY, MissingReleaseError, export_release


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    try:
        return export_release(request.param, tmp_path_factory.mktemp("release"))
    except MissingReleaseError as error:
        message = str(error)
    pytest.fail(message, pytrace=False)


@pytest.fixture(scope="session")
def versions(release):
    return {"old": release, "new": TODAY}


@pytest.fixture(scope="session")
def same_model(release):
    """The flags with which today's shard serves the release's demo model, as that one does."""
    folder = release.root / "shard" / "demask_shard" / "demo_model"
    return {"model": folder, "served_model_name": "demask-demo"}


@pytest.fixture(scope="session")
def shards(versions, same_model):
    """An old and a new shard with the same weights."""
    with ExitStack() as stack:
        shards = {}
        for age, flags in (("old", {}), ("new", same_model)):
            shards[age] = stack.enter_context(versions[age].start("shard", metrics_port=0, **flags))
        for age, shard in shards.items():
            versions[age].check_server(shard)
        yield shards


@pytest.fixture(scope="session")
def routers(versions, shards):
    """A router of each age in front of each shard. The keys are (router's age, shard's age)."""
    with ExitStack() as stack:
        routers = {}
        for router_age, version in versions.items():
            for shard_age, shard in shards.items():
                router = version.start("router", shard=shard.address, metrics_port=0)
                routers[router_age, shard_age] = stack.enter_context(router)
        for (router_age, _), router in routers.items():
            versions[router_age].check_server(router)
        yield routers
