"""What spans hold. tests/monitoring follows a whole trace into a real receiver."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from demask import DemaskError
from tests.support.servers import Server, Stack, free_port, run_demask, user

TRACE_ID, PARENT_ID = "ab" * 16, "cd" * 8
SECRET = "confidential"


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.raw = [], b""

    def Export(self, request, context):
        self.raw += request.SerializeToString()
        for resource in request.resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture
def receiver():
    receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    receiver.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield receiver
    server.stop(None)


@pytest.mark.slow
def test_an_http_call_joins_its_callers_trace_and_no_span_holds_its_text(receiver):
    tracing = {"otlp_endpoint": receiver.url}
    with Stack(1, {"http_port": 0, **tracing}, **tracing) as stack:
        client = openai.OpenAI(base_url=stack.router.http_url, api_key=SECRET)
        reply = client.chat.completions.create(
            model="demask-demo",
            messages=user(f"Sort 5, 3, 9, 1 {SECRET}"),
            extra_body={"stop": SECRET, "cache_salt": SECRET},
            extra_headers={"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"},
        )
        with pytest.raises(DemaskError, match=SECRET):
            stack.client.generate([{"role": SECRET, "content": "x"}])
        assert TRACE_ID in stack.router.log

    joined = {span.name: span for span in receiver.spans if span.trace_id.hex() == TRACE_ID}
    assert joined["POST /v1/chat/completions"].parent_span_id.hex() == PARENT_ID
    assert {"queue", "prefill", "decode"} <= joined.keys()
    assert "INVALID_VALUE" in {span.status.message for span in receiver.spans}
    for text in (SECRET, reply.choices[0].message.content):
        assert text.encode() not in receiver.raw


@pytest.mark.slow
def test_a_receiver_that_is_gone_costs_no_request_and_no_clean_exit():
    with Server("serve", otlp_endpoint=f"http://127.0.0.1:{free_port()}") as server:
        assert (
            run_demask("generate", "Sort 5, 3, 9, 1", address=server.address).stdout
            == b"1, 3, 5, 9\n"
        )
    assert server.process.returncode == 0


def test_an_endpoint_that_is_no_url_is_refused():
    result = run_demask("router", shard="127.0.0.1:1", port=0, otlp_endpoint="localhost:4317")
    assert result.returncode == 1 and b"--otlp-endpoint must be a URL" in result.stderr
