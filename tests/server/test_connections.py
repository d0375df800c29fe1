"""The HTTP connection handling that the server and the proxy share, tested with raw sockets and an echo application."""

import asyncio
import json
import logging
import socket
import sys
import time
from contextlib import nullcontext, suppress

import pytest
from gateways import HOST, Peer, build_http_message
from hypothesis import given
from hypothesis import strategies as st
from services import wait_until
from support import make_user_message

from thinkbind.server import hosting, http, http_protocol

POST = b"POST /echo HTTP/1.1\r\nHost: x"
GET = b"GET /echo HTTP/1.1\r\nHost: x\r\n\r\n"
EXPECT = b"\r\nExpect: 100-Continue\r\nContent-Length: 2\r\n\r\n"
LARGE_BODY_BYTES = 2**25
UPGRADE = [(b"Connection", b"Upgrade, HTTP2-Settings"), (b"Upgrade", b"h2c"), (b"HTTP2-Settings", b"AAEAAEAA")]


class EchoApp:
    """An ASGI application that returns the request body in two chunks. Other paths behave as they are named."""

    def __init__(self):
        self.scopes = []

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            await http.run_lifespan(nullcontext(), receive, send)
            return
        self.scopes.append(scope)
        with suppress(http.ClientDisconnectedError):
            await self.send_response(scope["path"], receive, send)

    async def send_response(self, path, receive, send):
        body = b"early" if path == "/early" else await http.read_body(receive, {}, 2**30)
        if path == "/large":
            await http.start_response(send, 200, [(b"content-length", b"%d" % LARGE_BODY_BYTES)])
            await http.send_chunk(send, b"a" * LARGE_BODY_BYTES, is_last=True)
            return
        if path == "/slow":
            await asyncio.sleep(0.3)
        if path == "/fault":
            raise RuntimeError
        await http.start_response(send, 200, [(b"x-name", b"a\r\nset-cookie: b")] if path == "/line-break" else [])
        await http.send_chunk(send, body[:1], is_last=False)
        if path != "/unfinished":
            await http.send_chunk(send, body[1:], is_last=True)


@pytest.fixture(scope="module")
def echo():
    app = EchoApp()
    with hosting.serve_in_background(app, hosting.create_listener("127.0.0.1", 0)) as app.url:
        yield app


@pytest.fixture
def client(echo):
    with Peer.connect(echo.url) as peer:
        yield peer


REQUESTS = st.tuples(st.binary(max_size=200), st.sampled_from([None, 1, 7]), st.sampled_from([[], UPGRADE]))


@given(st.lists(REQUESTS, min_size=1, max_size=5), st.integers(1, 400))
def test_pipelined_requests_are_answered_in_order_for_any_segmentation(echo, requests, size):
    sent = b"".join(build_http_message(POST, headers, body, chunk_size) for body, chunk_size, headers in requests)
    with Peer.connect(echo.url) as client:
        client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(sent), size):
            client.send(sent[start : start + size])
            time.sleep(0)
        assert [client.read_message()[2] for _ in requests] == [body for body, _, _ in requests]


@pytest.mark.parametrize("paths", [[b"/echo"], [b"/slow"], [b"/slow", b"/slow"]], ids=["fast", "slow", "pipelined"])
def test_client_that_half_closes_gets_its_responses(client, paths):
    client.send(b"".join(build_http_message(b"POST %b HTTP/1.1" % path, [HOST], b"whole") for path in paths))
    client.socket.shutdown(socket.SHUT_WR)
    assert [client.read_message()[::2] for _ in paths] == [(b"HTTP/1.1 200 OK", b"whole")] * len(paths)
    assert client.file.read() == b""


def test_server_replies_to_a_client_that_half_closes(server_url):
    body = {"model": "claude-fable-5-1", "max_tokens": 99, "messages": [make_user_message("Hello. " * 50_000)]}
    with Peer.connect(server_url) as client:
        headers = [HOST, (b"x-api-key", b"k")]
        client.send(build_http_message(b"POST /v1/messages HTTP/1.1", headers, json.dumps(body).encode()))
        client.socket.shutdown(socket.SHUT_WR)
        assert json.loads(client.read_message()[2])["stop_reason"] == "end_turn"


def test_long_pipeline_is_answered_in_order(client):
    bodies = [b"%d" % index * 1000 for index in range(200)]
    client.send(b"".join(build_http_message(POST, [], body) for body in bodies))
    assert [client.read_message()[2] for _ in bodies] == bodies


def test_requests_are_served_at_the_lowest_log_level(caplog):
    caplog.set_level(logging.NOTSET)  # at which uvicorn wraps the application
    with (
        hosting.serve_in_background(EchoApp(), hosting.create_listener("127.0.0.1", 0)) as url,
        Peer.connect(url) as client,
    ):
        client.send(build_http_message(POST, [], b"heard", None))
        assert client.read_message()[2] == b"heard"


def test_large_request_is_pipelined_behind_a_slow_one(client):
    large = bytes(range(256)) * 2**13
    client.send(
        build_http_message(b"POST /slow HTTP/1.1", [HOST], b"first") + build_http_message(POST, [], large) + GET
    )
    assert [client.read_message()[2] for _ in range(3)] == [b"first", large, b""]


def test_scope_has_the_decoded_target_and_no_trailers(client, echo):
    client.send(
        b"POST http://a.test/caf%C3%A9?x=%20 HTTP/1.1\r\nHost: x\r\nX-One: 1 \r\nTransfer-Encoding: chunked\r\n\r\n"
    )
    client.send(b"0\r\nX-Trailer: late\r\n\r\n" + GET)
    client.read_message()
    client.read_message()
    first, second = echo.scopes[-2:]
    request_line = [first[key] for key in ("method", "path", "raw_path", "query_string", "http_version")]
    assert request_line == ["POST", "/café", b"/caf%C3%A9", b"x=%20", "1.1"]
    assert first["headers"] == [(b"host", b"x"), (b"x-one", b"1"), (b"transfer-encoding", b"chunked")]
    assert second["headers"] == [(b"host", b"x")]


def test_request_with_an_h2c_upgrade_offer_is_served(server_url):
    body = json.dumps(
        {"model": "claude-fable-5-1", "max_tokens": 99, "messages": [make_user_message("Hello.")]}
    ).encode()
    with Peer.connect(server_url) as client:
        client.send(build_http_message(b"POST /v1/messages HTTP/1.1", [HOST, (b"x-api-key", b"k"), *UPGRADE], body))
        assert json.loads(client.read_message()[2])["stop_reason"] == "end_turn"


def test_100_continue_is_sent_only_when_the_body_is_read(client):
    client.send(POST + EXPECT)
    assert client.read_head() == (b"HTTP/1.1 100 Continue", [])
    client.send(b"{}")
    assert client.read_message()[2] == b"{}"
    client.send(b"POST /early HTTP/1.1\r\nHost: x" + EXPECT)
    assert client.read_message()[::2] == (b"HTTP/1.1 200 OK", b"early")  # with no 100 before it


def test_remaining_body_is_discarded_after_an_early_response(client):
    client.send(
        build_http_message(b"POST /early HTTP/1.1", [HOST], GET * 2**16) + build_http_message(POST, [], b"next")
    )
    assert [client.read_message()[2] for _ in range(2)] == [b"early", b"next"]


def test_early_response_reaches_a_client_that_sent_connection_close(client):
    client.send(build_http_message(b"POST /early HTTP/1.1", [HOST, (b"Connection", b"close")], b"a" * 2**25))
    assert client.read_message()[2] == b"early" and client.is_closed()


def test_head_response_has_no_body(client):
    client.send(build_http_message(b"HEAD /echo HTTP/1.1", [HOST], b"unseen") + build_http_message(POST, [], b"next"))
    assert (client.read_head(), client.read_message()[2]) == ((b"HTTP/1.1 200 OK", []), b"next")


def test_http_1_0_connection_is_closed_after_one_response(server_url):
    with Peer.connect(server_url) as client:
        client.send(b"GET /healthz HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
        assert (b"connection", b"close") in client.read_head()[1]
        assert client.file.read() == b'{"status":"ok"}'


@pytest.mark.parametrize("first", [[], [(b"Connection", b"close")]], ids=["kept", "closed"])
def test_request_followed_by_invalid_bytes_is_answered(client, first):
    client.send(build_http_message(POST, first, b"sound") + b"\x00nonsense")
    assert client.read_message()[2] == b"sound" and client.is_closed()


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"\x16\x03\x01\x02\x00", "not valid HTTP: Invalid method"),
        (POST + b"\r\nContent-Length: two\r\n\r\n", "Content-Length"),
        (POST + b"\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", "chunk size"),
        (b"GET http://[ HTTP/1.1\r\nHost: x\r\n\r\n", "invalid url"),
        pytest.param(
            b"GET /echo HTTP/1.1\r\n\r\n",
            "Host header",
            marks=pytest.mark.skipif(
                sys.version_info < (3, 11), reason="the last uvicorn for Python 3.10 has no such check"
            ),
        ),
        (b"CONNECT a.test:443 HTTP/1.1\r\n\r\n", "CONNECT"),
    ],
)
def test_invalid_http_gives_a_400_with_the_cause(client, sent, cause):
    client.send(sent)
    line, _, body = client.read_message()
    assert line == b"HTTP/1.1 400 Bad Request" and cause in json.loads(body)["error"]["message"]
    assert client.is_closed()


def test_exception_before_the_response_gives_a_500(client):
    client.send(b"GET /fault HTTP/1.1\r\nHost: x\r\n\r\n")
    assert client.read_message()[0].split()[1] == b"500"


def test_header_with_a_line_break_is_not_sent(client):
    client.send(b"GET /line-break HTTP/1.1\r\nHost: x\r\n\r\n")
    assert client.file.read() == b""


def test_incomplete_response_has_no_final_chunk(client):
    client.send(build_http_message(b"POST /unfinished HTTP/1.1", [HOST], b"ab"))
    client.read_head()
    assert client.file.read() == b"1\r\na\r\n"


def test_shutdown_finishes_responses_and_closes_idle_connections():
    app = EchoApp()
    with hosting.serve_in_background(app, hosting.create_listener("127.0.0.1", 0)) as url:
        idle = Peer.connect(url)
        busy = Peer.connect(url)
        busy.send(build_http_message(b"POST /slow HTTP/1.1", [HOST], b"last"))
        wait_until(lambda: app.scopes)
    with idle, busy:
        assert busy.read_message()[2] == b"last" and busy.is_closed() and idle.is_closed()


@pytest.fixture
def shorten_timeouts(monkeypatch):
    """A function that sets the named timeouts to 0.1 seconds."""
    monkeypatch.setattr(http_protocol, "TIMEOUT_CHECK_INTERVAL_SECONDS", 0.02)
    return lambda *timeout_names: [
        monkeypatch.setattr(http_protocol, f"{timeout_name}_TIMEOUT_SECONDS", 0.1) for timeout_name in timeout_names
    ]


@pytest.mark.parametrize(
    ("initial_bytes", "repeated_bytes", "timeout_name"),
    [
        (b"GET /echo HTTP/1.1\r\nx: ", b"a", "HEADER"),
        (GET + b"GET /echo HTTP/1.1\r\nx: ", b"a", "HEADER"),
        (POST + b"\r\ncontent-length: 9999\r\n\r\n", b"a", "BODY"),
        (GET, b"\r\n", "IDLE"),
        (build_http_message(POST, [], b"a" * 2**25), b"\r\n", "BODY"),
    ],
    ids=["headers", "later headers", "body", "idle", "reading"],
)
def test_slow_client_is_disconnected_after_the_timeout(
    echo, shorten_timeouts, initial_bytes, repeated_bytes, timeout_name
):
    shorten_timeouts(timeout_name)
    with Peer.connect(echo.url) as client, pytest.raises(ConnectionError):
        client.send(initial_bytes)
        for _ in range(1000):
            time.sleep(0.01)
            client.send(repeated_bytes)


def test_slow_reader_that_makes_progress_has_no_timeout(echo, shorten_timeouts, monkeypatch):
    monkeypatch.setattr(http_protocol, "BODY_TIMEOUT_SECONDS", 0.5)
    with Peer.connect(echo.url) as client:
        client.send(b"GET /large HTTP/1.0\r\n\r\n")
        client.read_head()
        size = 0
        while chunk := client.file.read(2**20):
            size += len(chunk)
            time.sleep(0.04)
        assert size == LARGE_BODY_BYTES


def test_slow_handler_has_no_timeout(echo, shorten_timeouts):
    shorten_timeouts("HEADER", "BODY", "IDLE")
    with Peer.connect(echo.url) as client:
        client.send(build_http_message(b"POST /slow HTTP/1.1", [HOST], b"in time"))
        assert client.read_message()[2] == b"in time"


@pytest.mark.parametrize(
    "initial_bytes", [b"", b"transfer-encoding: chunked\r\n\r\n0\r\n"], ids=["headers", "trailers"]
)
def test_oversized_headers_close_the_connection(client, initial_bytes):
    with pytest.raises(ConnectionError):
        client.send(POST + b"\r\n" + initial_bytes + b"x-long: ")
        for _ in range(1000):
            client.send(b"a" * 2**16)
