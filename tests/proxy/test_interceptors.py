"""The proxy's interceptors: inline ones that replace or answer requests, and those in the analysis worker."""

import gzip
import json
import math
import socket
from contextlib import ExitStack

import pytest
from gateways import HOST, Peer, RawUpstream, build_http_message
from msgspec import structs
from services import wait_until
from support import send_request

from thinkbind.flow import FlowError, Interceptor, Response
from thinkbind.protocol import sse
from thinkbind.protocol.dialects import DIALECTS
from thinkbind.protocol.errors import ApiError
from thinkbind.proxy.forwarding import Proxy
from thinkbind.proxy.upstream import Upstream
from thinkbind.proxy.worker import AnalysisWorker
from thinkbind.server import hosting

POST = b"POST /v1/messages HTTP/1.1"
OK = b"HTTP/1.1 200 OK"
BODY = {"model": "claude-fable-5-1", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi."}]}
RAW_BODY = json.dumps(BODY).encode()
MESSAGE = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}, {"type": "text", "text": "Hello."}],
    "stop_reason": "end_turn",
    "usage": {"output_tokens": 2},
}
BEDROCK_PATH = "/model/anthropic.claude-fable-5-1"
VERTEX_PATH = "/v1/projects/p/locations/global/publishers/anthropic/models/claude-fable-5-1"


class RecordingInterceptor(Interceptor):
    """Stores a copy of the flow in each hook. The `request` hook then assigns `changes` to the flow."""

    def __init__(self, **changes):
        self.changes = changes
        self.requests = []
        self.responses = []
        self.errors = []

    def request(self, flow):
        self.requests.append(structs.replace(flow))
        for name, value in self.changes.items():
            setattr(flow, name, value)

    def response(self, flow):
        self.responses.append(structs.replace(flow))

    def error(self, flow):
        self.errors.append(flow.error)


@pytest.fixture
def upstream():
    with RawUpstream() as upstream:
        yield upstream


@pytest.fixture
def analysis():
    return RecordingInterceptor()


@pytest.fixture
def serve_proxy(upstream, analysis):
    """A function that starts a proxy with the given inline interceptors, and returns its URL."""
    with ExitStack() as stack:

        def start_proxy(*inline_interceptors, writer=None):
            proxy = Proxy(Upstream(upstream.url), AnalysisWorker(analysis, math.inf, writer), inline_interceptors)
            return stack.enter_context(hosting.serve_in_background(proxy, hosting.create_listener("127.0.0.1", 0)))

        yield start_proxy


def forward_request(url, upstream, request):
    """Send `request`, respond with `MESSAGE`, and return the headers and the body that the upstream received."""
    with Peer.connect(url) as client:
        client.send(request)
        with upstream.accept() as server:
            _, headers, body = server.read_message()
            server.send(build_http_message(OK, [(b"connection", b"close")], json.dumps(MESSAGE).encode()))
        assert json.loads(client.read_message()[2]) == MESSAGE
    return headers[1:], body


@pytest.mark.parametrize("chunk_size", [None, 20])
def test_request_that_no_hook_changes_is_forwarded_byte_for_byte(serve_proxy, upstream, chunk_size):
    inline = RecordingInterceptor()
    headers = [(b"anthropic-beta", b"b, a"), (b"content-encoding", b"gzip")]
    compressed = gzip.compress(RAW_BODY)
    request = build_http_message(POST, [HOST, *headers], compressed, chunk_size)
    forwarded_headers, body = forward_request(serve_proxy(inline), upstream, request)
    assert (forwarded_headers[:-1], body) == (headers, compressed)
    assert (json.loads(inline.requests[0].raw_body), inline.requests[0].betas) == (BODY, {"a", "b"})
    assert [flow.response.body for flow in inline.responses] == [MESSAGE]


@pytest.mark.parametrize("chunk_size", [None, 20])
def test_replaced_request_reaches_the_next_hook_the_upstream_and_the_analysis(
    serve_proxy, upstream, analysis, chunk_size
):
    replacement = json.dumps(BODY | {"system": "Added."}).encode()
    second = RecordingInterceptor()
    url = serve_proxy(RecordingInterceptor(raw_body=replacement, betas=frozenset("ca")), second)
    headers = [HOST, (b"anthropic-beta", b"a"), (b"content-encoding", b"gzip"), (b"x-api-key", b"key")]
    forwarded = forward_request(url, upstream, build_http_message(POST, headers, gzip.compress(RAW_BODY), chunk_size))
    assert dict(forwarded[0]) == {
        b"x-api-key": b"key",
        b"anthropic-beta": b"a,c",
        b"content-length": b"%d" % len(replacement),
    }
    assert forwarded[1] == replacement
    wait_until(lambda: analysis.responses)
    for [flow] in (second.requests, analysis.requests):
        assert (flow.raw_body, flow.betas) == (replacement, {"a", "c"})


@pytest.mark.parametrize(
    ("path", "fields", "dialect", "is_streamed"),
    [
        ("/v1/messages", {}, "anthropic", False),
        ("/v1/messages", {"stream": True}, "anthropic", True),
        (f"{BEDROCK_PATH}/invoke", {}, "bedrock", False),
        (f"{BEDROCK_PATH}/invoke-with-response-stream", {}, "bedrock", True),
        (f"{VERTEX_PATH}:rawPredict", {}, "vertex", False),
        (f"{VERTEX_PATH}:streamRawPredict", {"stream": True}, "vertex", True),
    ],
)
def test_hook_answers_in_the_dialect_of_the_route(serve_proxy, upstream, analysis, path, fields, dialect, is_streamed):
    inline = RecordingInterceptor(response=Response(200, MESSAGE, {b"x-hook": b"1"}))
    response = send_request(serve_proxy(inline), "POST", path, BODY | fields)
    assert (response.status, response.headers["x-hook"]) == (200, "1")
    if is_streamed:
        assert response.headers["content-type"].encode() == DIALECTS[dialect].stream_content_type
        assert DIALECTS[dialect].decode_stream(response.data) == MESSAGE
    else:
        assert json.loads(response.data) == MESSAGE
    wait_until(lambda: analysis.responses)
    assert [flow.response.body for flow in inline.responses + analysis.responses] == [MESSAGE, MESSAGE]
    assert upstream.pending_connections.empty()


def test_hook_answers_with_an_error_in_the_dialect_of_the_route(serve_proxy):
    url = serve_proxy(RecordingInterceptor(response=Response(529, ApiError("Overloaded", 529).build_envelope())))
    response = send_request(url, "POST", "/v1/messages", BODY | {"stream": True})
    assert response.status == 529
    assert json.loads(response.data)["error"] == {"type": "overloaded_error", "message": "Overloaded"}
    response = send_request(url, "POST", f"{BEDROCK_PATH}/invoke", BODY)
    assert (response.status, json.loads(response.data)) == (503, {"message": "Overloaded"})
    assert response.headers["x-amzn-errortype"] == "ServiceUnavailableException"


def test_response_is_streamed_and_its_hook_runs_before_the_client_has_the_last_event(serve_proxy, upstream):
    inline = RecordingInterceptor()
    with Peer.connect(serve_proxy(inline)) as client:
        client.send(build_http_message(POST, [HOST], RAW_BODY))
        with upstream.accept() as server:
            server.read_message()
            server.send(OK + b"\r\ntransfer-encoding: chunked\r\n\r\n")
            client.read_head()
            for event in map(sse.encode_event, sse.build_events(MESSAGE)):
                assert not inline.responses
                server.send(b"%x\r\n%b\r\n" % (len(event), event))
                assert client.read_chunk() == event
            assert [flow.response.body for flow in inline.responses] == [MESSAGE]


def test_other_routes_are_streamed_past_inline_interceptors(serve_proxy, upstream):
    inline = RecordingInterceptor()
    with Peer.connect(serve_proxy(inline)) as client:
        client.send(b"POST /v1/files HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nup\r\n")
        with upstream.accept() as server:
            server.read_head()
            assert server.read_chunk() == b"up"
    assert not inline.requests


def test_oversized_request_for_inline_interceptors_gives_a_413(serve_proxy):
    with Peer.connect(serve_proxy(RecordingInterceptor())) as client:
        client.send(POST + b"\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % 2**30)
        assert client.read_message()[0].split()[1] == b"413"


def test_exception_in_an_inline_hook_forwards_the_original_request(serve_proxy, upstream, caplog):
    class FailingInterceptor(RecordingInterceptor):
        def request(self, flow):
            super().request(flow)
            raise KeyError("CANARY")

    inline = FailingInterceptor(raw_body=b"{}")
    assert forward_request(serve_proxy(inline), upstream, build_http_message(POST, [HOST], RAW_BODY))[1] == RAW_BODY
    assert (inline.errors, inline.responses) == ([FlowError.INTERNAL_ERROR], [])
    assert "KeyError" in caplog.text and "CANARY" not in caplog.text


@pytest.mark.parametrize("has_writer", [False, True])
def test_raw_body_is_kept_until_the_response_only_for_a_writer(serve_proxy, upstream, analysis, has_writer):
    writer = RecordingInterceptor()
    body = json.dumps(BODY | {"system": "Long. " * 10_000}).encode()
    url = serve_proxy(writer=writer if has_writer else None)
    with Peer.connect(url) as client:
        client.send(build_http_message(POST, [HOST], body))
        with upstream.accept() as server:
            server.read_message()
            if not has_writer:
                wait_until(lambda: analysis.requests)  # before there is any response
            server.send(build_http_message(OK, [], json.dumps(MESSAGE).encode()))
            wait_until(lambda: analysis.responses)
    assert [flow.raw_body for flow in analysis.requests] == [body]
    assert [flow.raw_body for flow in analysis.responses + writer.responses] == ([body, body] if has_writer else [b""])


def test_requests_in_the_listen_backlog_are_analyzed_at_shutdown(upstream, analysis):
    proxy = Proxy(Upstream(upstream.url), AnalysisWorker(analysis, math.inf))
    listener = hosting.create_listener("127.0.0.1", 0)
    for _ in range(20):
        with socket.create_connection(listener.getsockname()) as client:
            client.sendall(build_http_message(POST, [HOST], RAW_BODY))
    with hosting.serve_in_background(proxy, listener):
        pass
    assert [flow.raw_body for flow in analysis.requests] == [RAW_BODY] * 20
    assert len(analysis.responses) == 20
