"""The health service, as load balancers and meshes watch it."""

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support.health import assert_a_watcher_outlasts_another
from tests.support.servers import Server


def test_one_watchers_leaving_does_not_silence_another(demo):
    with Server("router", shard=demo.shard.address) as router:
        assert_a_watcher_outlasts_another(router.address, stop=router.process.terminate)
        assert router.process.wait(60) == 0
        assert "Traceback" not in router.log


def test_an_unknown_service_is_reported_as_the_protocol_asks(demo):
    request = HealthCheckRequest(service="unknown")
    with grpc.insecure_channel(demo.address) as channel:
        stub = HealthStub(channel)
        assert stub.Check.future(request, timeout=60).code() == grpc.StatusCode.NOT_FOUND
        assert next(stub.Watch(request, timeout=60)).status == HealthCheckResponse.SERVICE_UNKNOWN
