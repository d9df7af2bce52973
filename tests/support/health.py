import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub


def assert_a_watcher_outlasts_another(address, stop):
    """Two callers watch a ready server and one leaves. The other must hear that `stop` ran."""
    with grpc.insecure_channel(address) as channel:
        stub = HealthStub(channel)
        leaving, staying = (stub.Watch(HealthCheckRequest(), timeout=60) for _ in range(2))
        assert next(leaving).status == next(staying).status == HealthCheckResponse.SERVING
        leaving.cancel()
        # This follows the cancellation on the same connection, so the server has seen that too.
        stub.Check(HealthCheckRequest(), timeout=60)
        stop()
        assert next(staying).status == HealthCheckResponse.NOT_SERVING
