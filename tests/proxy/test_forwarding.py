"""The bytes that the proxy forwards in each direction, directly and through an egress proxy."""

import datetime
import ipaddress
import json
import socket
import ssl
import subprocess
import time
from base64 import b64encode

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from gateways import HOST, EgressProxy, Peer, RawUpstream, build_http_message, start_proxy
from hypothesis import given
from hypothesis import strategies as st
from services import find_free_port, wait_until
from support import send_request

CLOSE = (b"Connection", b"close")
POST = b"POST /v1/messages HTTP/1.1"
OK = b"HTTP/1.1 200 OK"
FRAMING = (b"content-length", b"transfer-encoding")
STREAM = OK + b"\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
MAX_SENT_BYTES = 256 * 2**20


@pytest.fixture(scope="module")
def other_server():
    """A server to which the proxy must never connect."""
    with RawUpstream() as other_server:
        yield other_server
        assert other_server.pending_connections.empty()


@pytest.fixture(scope="module")
def upstream():
    with RawUpstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, upstream, other_server):
    variables = dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY"), other_server.url)
    variables["ANTHROPIC_API_KEY"] = "the-operator's-own"
    with start_proxy(tmp_path_factory.mktemp("proxy"), upstream.url + "/base/", env=variables) as gateway:
        yield gateway


@pytest.fixture
def client(gateway):
    with Peer.connect(gateway.url) as client:
        yield client


def forward_request(client, upstream, sent, response=None):
    """Send a request, respond with `response`, and return the messages that the upstream and the client received."""
    client.send(sent)
    with upstream.accept() as server:
        forwarded = server.read_message()
        server.send(response or build_http_message(OK, [CLOSE], b"{}"))
    return forwarded, client.read_message()


def remove_framing_headers(headers):
    return [(name.lower(), value) for name, value in headers if name.lower() not in FRAMING]


NAMES = b"anthropic-beta X-Api-Key Authorization Cookie Set-Cookie Content-Encoding Accept-Encoding Location Date x-new"
VALUES = st.binary(max_size=30).map(lambda value: bytes(byte for byte in value if byte > 31 and byte != 127).strip())
HEADERS = st.lists(st.tuples(st.sampled_from(NAMES.split()), VALUES), max_size=8)
BODIES = st.tuples(st.binary(max_size=100), st.sampled_from([1, 1, 3000])).map(lambda pair: pair[0] * pair[1])
CHUNK_SIZES = st.none() | st.integers(50, 100_000)
PARTS = st.lists(st.sampled_from([b"/", b"..", b"%2F", b"%2f", b"%ff", b"a", b";", b"@", b"+", b"=", b"&", b"%"]))
PATHS = st.just(b"/v1/messages") | PARTS.map(lambda parts: b"".join([b"/", *parts]))
QUERIES = st.just(b"") | PARTS.map(lambda parts: b"".join([b"?q", *parts]))


@given(
    st.sampled_from([b"POST", b"GET", b"PUT", b"DELETE", b"OPTIONS"]),
    st.tuples(PATHS, QUERIES).map(b"".join),
    st.tuples(HEADERS, BODIES, CHUNK_SIZES),
    st.sampled_from([200, 201, 302, 307, 400, 401, 429, 500, 529]),
    st.tuples(HEADERS, BODIES, CHUNK_SIZES),
)
def test_request_and_response_are_forwarded_byte_for_byte(gateway, upstream, method, target, sent, status, response):
    with Peer.connect(gateway.url) as client:
        (line, headers, body), (status_line, returned_headers, returned_body) = forward_request(
            client,
            upstream,
            build_http_message(b"%b %b HTTP/1.1" % (method, target), [HOST, *sent[0]], *sent[1:]),
            build_http_message(b"HTTP/1.1 %d Whatever" % status, [CLOSE, *response[0]], *response[1:]),
        )
    assert line == b"%b /base%b HTTP/1.1" % (method, target)
    assert (remove_framing_headers(headers), body) == (
        remove_framing_headers([(b"host", upstream.authority.encode()), *sent[0]]),
        sent[1],
    )
    assert int(status_line.split()[1]) == status
    assert (remove_framing_headers(returned_headers), returned_body) == (
        remove_framing_headers(response[0]),
        response[1],
    )


def test_hop_by_hop_headers_are_removed(client, upstream):
    hop = [(b"Connection", b"X-Hop, Content-Length"), (b"X-Hop", b"1"), (b"Keep-Alive", b"timeout=5")]
    sent = build_http_message(
        POST, [HOST, *hop, (b"TE", b"trailers"), (b"Proxy-Authorization", b"Basic eA==")], b"body"
    )
    forwarded, returned = forward_request(client, upstream, sent, build_http_message(OK, [*hop, CLOSE], b"answer"))
    assert forwarded[1][1:] == [(b"content-length", b"4")]
    assert returned[1:] == ([(b"content-length", b"6")], b"answer")


@pytest.mark.parametrize(
    ("target", "path"), [("http://{}/v1/models", "/v1/models"), ("//{}/v1", "//{}/v1"), ("/@{}/", "/@{}/")]
)
def test_target_host_and_redirect_cannot_select_another_server(client, upstream, other_server, target, path):
    other = other_server.authority
    sent = f"GET {target.format(other)} HTTP/1.1\r\nHost: {other}\r\n\r\n".encode()
    redirect = build_http_message(b"HTTP/1.1 307 Go", [(b"location", other_server.url.encode()), CLOSE], b"")
    forwarded, returned = forward_request(client, upstream, sent, redirect)
    assert forwarded == (
        f"GET /base{path.format(other)} HTTP/1.1".encode(),
        [(b"host", upstream.authority.encode())],
        b"",
    )
    assert returned[0].split()[1] == b"307"
    assert other_server.pending_connections.empty()


@pytest.mark.parametrize(
    "sent",
    [
        b"OPTIONS * HTTP/1.1\r\nHost: x\r\n\r\n",
        b"CONNECT 127.0.0.1:1 HTTP/1.1\r\nHost: x\r\n\r\n",
        build_http_message(POST, [HOST, (b"Content-Length", b"2")], b"{}", chunk_size=1),
    ],
    ids=["asterisk", "connect", "two framings"],
)
def test_unforwardable_request_gives_a_400(client, upstream, sent):
    client.send(sent)
    assert client.read_message()[0].split()[1] == b"400"
    assert upstream.pending_connections.empty()


def test_upgrade_offer_is_removed(client, upstream):
    offer = [(b"Connection", b"Upgrade, HTTP2-Settings"), (b"Upgrade", b"h2c"), (b"HTTP2-Settings", b"AAEAAEAA")]
    (_, headers, body), _ = forward_request(client, upstream, build_http_message(POST, [HOST, *offer], b"{}"))
    assert (remove_framing_headers(headers), body) == ([(b"host", upstream.authority.encode())], b"{}")


def test_connection_is_reused_and_cookies_are_not_stored(client, upstream):
    client.send(build_http_message(POST, [HOST], b"1"))
    with upstream.accept() as server:
        server.read_message()
        server.send(
            b"HTTP/1.1 103 Early Hints\r\nlink: </x>\r\n\r\n"
            + build_http_message(OK, [(b"set-cookie", b"a=b")], b"one")
        )
        assert client.read_message()[1:] == ([(b"set-cookie", b"a=b"), (b"content-length", b"3")], b"one")
        client.send(build_http_message(POST, [HOST], b"2"))
        assert server.read_message()[1][1:] == [(b"content-length", b"1")]
        server.send(build_http_message(OK, [], b"two") + build_http_message(OK, [], b"nobody asked"))
        assert client.read_message()[2] == b"two"
        assert server.is_closed()


def test_idle_connection_is_reused_after_1_second_but_not_after_4(client, upstream):
    client.send(build_http_message(POST, [HOST], b"1"))
    with upstream.accept() as server:
        server.read_message()
        server.send(build_http_message(OK, [], b"one"))
        client.read_message()
        time.sleep(1)
        client.send(build_http_message(POST, [HOST], b"2"))
        assert server.read_message()[2] == b"2"
        server.send(build_http_message(OK, [], b"two"))
        client.read_message()
        time.sleep(4.2)
        assert forward_request(client, upstream, build_http_message(POST, [HOST], b"3"))[0][2] == b"3"


def test_response_sent_on_an_idle_connection_reaches_no_client(client, upstream):
    client.send(build_http_message(POST, [HOST], b"1"))
    with upstream.accept() as server:
        server.read_message()
        server.send(build_http_message(OK, [], b"one"))
        client.read_message()
        server.send(build_http_message(OK, [], b"unsolicited"))
        time.sleep(0.5)  # until the proxy has read it
        assert forward_request(client, upstream, build_http_message(POST, [HOST], b"2"))[1][2] == b"{}"


@pytest.mark.parametrize("method", [b"GET", b"DELETE", b"POST"])
def test_request_without_a_body_gets_no_added_header_and_no_retry(client, upstream, method):
    client.send(method + b" / HTTP/1.1\r\nHost: x\r\n\r\n")
    with upstream.accept() as server:
        assert server.read_head()[1] == [(b"host", upstream.authority.encode())]
    assert client.read_message()[0].split()[1] == b"502"
    assert upstream.pending_connections.empty()


@pytest.mark.parametrize("is_mid_response", [False, True], ids=["before the response", "during the response"])
@pytest.mark.parametrize("chunk_size", [None, 3], ids=["content-length", "chunked"])
def test_client_that_half_closes_gets_its_response(client, upstream, chunk_size, is_mid_response):
    response = build_http_message(OK, [CLOSE], b"onetwo", chunk_size)
    split_offset = response.index(b"one") + (5 if chunk_size else 3) if is_mid_response else 0
    client.send(build_http_message(POST, [HOST], b"{}"))
    with upstream.accept() as server:
        server.read_message()
        server.send(response[:split_offset])
        if is_mid_response:
            client.file.peek()
        client.socket.shutdown(socket.SHUT_WR)
        time.sleep(0.3)  # several of the proxy's checks for a TCP reset
        server.send(response[split_offset:])
        assert client.read_message()[::2] == (OK, b"onetwo")
    assert client.file.read() == b""


def test_stream_finishes_after_sigterm(tmp_path):
    def is_refusing_connections():
        with socket.socket() as probe:
            return probe.connect_ex(address)

    with RawUpstream() as upstream, start_proxy(tmp_path, upstream.url) as gateway, Peer.connect(gateway.url) as client:
        address = client.socket.getpeername()
        client.send(build_http_message(POST, [HOST], b"{}"))
        with upstream.accept() as server:
            server.read_message()
            server.send(STREAM)
            client.read_head()
            gateway.process.terminate()
            wait_until(is_refusing_connections)
            server.send(b"4\r\nrest\r\n0\r\n\r\n")
            assert [client.read_chunk(), client.read_chunk()] == [b"rest", b""]
        assert gateway.process.wait(60) == 0


@pytest.mark.parametrize(("method", "status"), [(b"HEAD", b"200"), (b"GET", b"304"), (b"DELETE", b"204")])
def test_bodiless_response_ends_after_its_headers(client, upstream, method, status):
    client.send(method + b" / HTTP/1.1\r\nHost: x\r\n\r\n")
    with upstream.accept() as server:
        server.read_head()
        server.send(b"HTTP/1.1 %b X\r\ncontent-length: 5\r\nconnection: close\r\n\r\n" % status)
        assert client.read_head()[0].split()[1] == status
        assert forward_request(client, upstream, build_http_message(POST, [HOST], b""))[1][2] == b"{}"


def test_body_delimited_by_connection_close_is_forwarded(client, upstream):
    assert (
        forward_request(client, upstream, build_http_message(POST, [HOST], b""), b"HTTP/1.0 200 OK\r\n\r\nall")[1][2]
        == b"all"
    )


def test_request_and_response_stream_concurrently(client, upstream):
    client.send(POST + b"\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nup\r\n")
    with upstream.accept() as server:
        server.read_head()
        assert server.read_chunk() == b"up"
        server.send(STREAM)
        assert client.read_head()[0] == OK
        for word in (b"one", b"two"):
            server.send(b"3\r\n%b\r\n" % word)
            assert client.read_chunk() == word
            client.send(b"3\r\n%b\r\n" % word)
            assert server.read_chunk() == word


def send_until_blocked(peer):
    """Send until the socket blocks, and return the number of bytes sent."""
    peer.socket.settimeout(0.5)
    sent = 0
    chunk = bytes(2**20)
    with pytest.raises(socket.timeout):
        while sent < MAX_SENT_BYTES:
            sent += peer.socket.send(chunk)
    peer.socket.settimeout(30)
    return sent


def test_back_pressure_applies_in_both_directions(client, upstream):
    check_back_pressure(client, upstream)


def check_back_pressure(client, upstream):
    client.send(b"POST /v1/files HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % 2**40)
    client.send(b"x")
    with upstream.accept() as server:
        server.read_head()
        sent = 1 + send_until_blocked(client)
        assert len(server.file.read(sent)) == sent
        server.send(OK + b"\r\ncontent-length: %d\r\n\r\n" % 2**40)
        sent = send_until_blocked(server)
        client.read_head()
        assert len(client.file.read(sent)) == sent


@pytest.mark.parametrize(("missing", "response"), [(1, b""), (0, b""), (0, STREAM + b"1\r\nx\r\n")])
def test_client_disconnect_cancels_the_upstream_request(client, upstream, missing, response):
    client.send(POST + b"\r\nHost: x\r\nContent-Length: %d\r\n\r\n{}" % (2 + missing))
    with upstream.accept() as server:
        server.read_head()
        server.send(response)
        if response:
            client.read_head()
        client.close()
        assert server.is_closed()


def test_pipelining_client_disconnect_cancels_the_upstream_request(client, upstream):
    client.send(build_http_message(POST, [HOST], b"{}") * 2)
    with upstream.accept() as server:
        server.read_message()
        client.close()
        assert server.is_closed()


def test_proxy_sends_100_continue(client, upstream):
    client.send(POST + b"\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
    assert client.read_head()[0] == b"HTTP/1.1 100 Continue"
    forwarded, returned = forward_request(
        client, upstream, b"{}", b"HTTP/1.1 100 Continue\r\n\r\n" + build_http_message(OK, [CLOSE], b"!")
    )
    assert (forwarded[2], returned[0], returned[2]) == (b"{}", OK, b"!")
    assert (b"expect", b"100-continue") in forwarded[1]


def test_early_error_response_is_forwarded(client, upstream):
    client.send(POST + b"\r\nHost: x\r\nContent-Length: 1000\r\n\r\n{")
    with upstream.accept() as server:
        server.read_head()
        server.send(build_http_message(b"HTTP/1.1 413 No", [], b"too large"))
        assert client.read_message()[2] == b"too large"
        assert server.is_closed()  # the rest of that body would otherwise start the next request


def test_truncated_stream_has_no_final_chunk(client, upstream):
    client.send(build_http_message(POST, [HOST], b"{}"))
    with upstream.accept() as server:
        server.read_message()
        server.send(STREAM + b"4\r\nhalf\r\n")
    client.read_head()
    assert client.file.read() == b"4\r\nhalf\r\n"


def test_malformed_chunk_closes_the_client_connection(client, upstream):
    client.send(build_http_message(POST, [HOST], b"{}"))
    with upstream.accept() as server:
        server.read_message()
        server.send(STREAM + b"4\r\nhalf\r\n")
        client.read_head()
        assert client.read_chunk() == b"half"
        server.send(b"not a size\r\n")
        assert client.file.read() == b""


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (b"HTTP/1.1 20", "closed the connection"),
        (b"SSH-2.0\r\n", "not valid HTTP"),
        (b"HTTP/1.1 999 X\r\n\r\n", "not valid HTTP"),
        (OK + b"\r\nx: " + b"x" * 140_000, "headers are too large"),
        (OK + (b"\r\nx: " + b"x" * 1400) * 100 + b"\r\n\r\n", "headers are too large"),
        (OK + b"\r\nx: \x01\r\n\r\n", "not valid HTTP"),
    ],
    ids=["cut", "other protocol", "status", "large header", "many headers", "control character"],
)
def test_invalid_upstream_response_gives_a_502_in_the_api_format(client, upstream, response, cause):
    line, headers, body = forward_request(client, upstream, build_http_message(POST, [HOST], b"{}"), response)[1]
    envelope = json.loads(body)
    assert (line.split()[1], envelope["type"], envelope["error"]["type"]) == (b"502", "error", "api_error")
    assert cause in envelope["error"]["message"]
    assert dict(headers)[b"request-id"].decode() == envelope["request_id"]


def test_unreachable_upstream_gives_a_502_and_an_unread_log_blocks_nothing(tmp_path):
    with (
        start_proxy(tmp_path, f"http://127.0.0.1:{find_free_port()}", stderr=subprocess.PIPE) as gateway,
        Peer.connect(gateway.url) as client,
    ):
        for _ in range(600):  # more lines than a pipe holds
            client.send(build_http_message(POST, [HOST], b'{"messages": []}'))
            line, _, body = client.read_message()
            assert (line.split()[1], b"cannot be reached" in body) == (b"502", True)
        assert gateway.sum_metric("responses_total", status="5xx") == 600
        assert json.loads(gateway.process.stderr.readline())["event"] == "upstream_failed"
        gateway.process.kill()


def create_tls_context(directory):
    """Return a server context with a self-signed certificate, which is written to `tls.pem` in `directory`."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.datetime.now(datetime.timezone.utc)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (directory / "tls.pem").write_bytes(certificate + private)
    context.load_cert_chain(directory / "tls.pem")
    return context


def test_https_upstream_is_verified_and_its_responses_are_complete(tmp_path):
    with RawUpstream(create_tls_context(tmp_path)) as upstream:
        with start_proxy(tmp_path, upstream.url) as gateway, Peer.connect(gateway.url) as client:
            client.send(build_http_message(POST, [HOST], b"secret"))
            with pytest.raises(OSError):
                upstream.accept()
            assert b"certificate is not trusted" in client.read_message()[2]
        trusting_proxy = start_proxy(tmp_path, upstream.url, env={"SSL_CERT_FILE": "tls.pem"})
        with trusting_proxy as gateway, Peer.connect(gateway.url) as client:
            for size in range(200, 3000, 50):  # the upstream closes at once, sometimes while reading is paused
                body = bytes(range(256)) * size
                response = build_http_message(OK, [CLOSE], body, 9000)
                forwarded, returned = forward_request(
                    client, upstream, build_http_message(POST, [HOST], body), response
                )
                assert forwarded[2] == returned[2] == body
            check_back_pressure(client, upstream)


def test_dashboard_is_inaccessible_to_clients_and_web_pages(gateway, client, upstream):
    forwarded, returned = forward_request(client, upstream, b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")
    assert (forwarded[0], returned[2]) == (b"GET /base/metrics HTTP/1.1", b"{}")
    assert gateway.url.startswith("http://127.0.0.1:") and gateway.monitoring.startswith("http://127.0.0.1:")
    for path in ("/", "/metrics"):
        assert send_request(gateway.monitoring, "GET", path, headers={"host": "rebound.test"}).status == 400
        response = send_request(gateway.monitoring, "GET", path, headers={"origin": "http://page.test"})
        assert not [name for name in response.headers if name.startswith("access-control")]
        assert response.headers["cross-origin-resource-policy"] == "same-origin"


@pytest.mark.parametrize(
    ("upstream", "cause"),
    [
        ("api.anthropic.com", "expected a base URL"),
        ("http://127.0.0.1:port", "expected a base URL"),
        ("http://me:swordfish@127.0.0.1", "no credentials"),
        ("http://localhost:{}", "own port"),
    ],
)
def test_invalid_upstream_url_gives_one_error_line(cli, upstream, cause):
    port = find_free_port()
    done = cli("proxy", "--port", port, "--upstream", upstream.format(port))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr and "swordfish" not in done.stderr


PASSWORD = "sword/fish@\xe9"
AUTHORIZATION = b"Basic " + b64encode(f"me:{PASSWORD}".encode())


def start_proxy_with_egress(home, upstream, egress_authority, encoded_password="sword%2Ffish%40%C3%A9"):
    egress_url = f"http://me:{encoded_password}@{egress_authority}"
    return start_proxy(home, upstream.url, "--upstream-proxy", egress_url, env={"SSL_CERT_FILE": "tls.pem"})


@pytest.fixture(params=["http", "https"])
def upstream_behind_egress(request, tmp_path):
    with RawUpstream(create_tls_context(tmp_path) if request.param == "https" else None) as upstream:
        yield upstream


def test_egress_proxy_carries_the_request_and_only_it_gets_the_credentials(tmp_path, upstream_behind_egress):
    upstream = upstream_behind_egress
    with (
        EgressProxy(upstream, AUTHORIZATION) as egress,
        start_proxy_with_egress(tmp_path, upstream, egress.authority) as gateway,
        Peer.connect(gateway.url) as client,
    ):
        request = build_http_message(b"POST /v1/a%2fb/../c?q=%7e HTTP/1.1", [HOST, (b"x-api-key", b"key")], b"body")
        forwarded, returned = forward_request(client, upstream, request)
        assert gateway.stop() == []
    headers = [(b"host", upstream.authority.encode()), (b"x-api-key", b"key"), (b"content-length", b"4")]
    assert forwarded == (b"POST /v1/a%2fb/../c?q=%7e HTTP/1.1", headers, b"body")
    assert returned[::2] == (OK, b"{}")
    is_tls = upstream.url.startswith("https")
    expected = f"CONNECT {upstream.authority}" if is_tls else f"POST {upstream.url}/v1/a%2fb/../c?q=%7e"
    assert egress.request_lines == [f"{expected} HTTP/1.1".encode()]


@pytest.mark.parametrize(
    ("is_running", "cause"), [(True, "egress proxy refused the request with status 407"), (False, "cannot be reached")]
)
def test_egress_proxy_failure_gives_a_502_without_credentials(tmp_path, upstream_behind_egress, is_running, cause):
    upstream = upstream_behind_egress
    with EgressProxy(upstream, AUTHORIZATION) as egress:
        authority = egress.authority if is_running else f"127.0.0.1:{find_free_port()}"
        with start_proxy_with_egress(tmp_path, upstream, authority, "swordfish") as gateway:
            response = send_request(gateway.url, "POST", "/v1/messages", b"{}")
            output = gateway.get_page() + gateway.get_metrics() + response.data.decode()
            [log_line] = gateway.stop()
    assert response.status == 502 and cause in response.data.decode()
    assert log_line["event"] == "upstream_failed" and cause in log_line["message"]
    for secret in ("swordfish", b64encode(b"me:swordfish").decode()):
        assert secret not in output + json.dumps(log_line)
    assert upstream.pending_connections.empty()


@pytest.mark.parametrize(
    ("egress_url", "cause"),
    [
        ("socks5://me:swordfish@127.0.0.1:1", "expected a URL"),
        ("http://me:swordfish/@127.0.0.1:1", "percent-encoded"),
        ("http://me:swordfish@localhost:{}", "own port"),
    ],
)
def test_invalid_egress_proxy_url_gives_one_error_line(cli, upstream, egress_url, cause):
    port = find_free_port()
    done = cli("proxy", "--port", port, "--upstream", upstream.url, "--upstream-proxy", egress_url.format(port))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "--upstream-proxy" in done.stderr and cause in done.stderr and "swordfish" not in done.stderr


def test_log_lines_are_dropped_and_counted_when_nobody_reads(tmp_path):
    request = build_http_message(b"GET / HTTP/1.1", [HOST], b"")
    with (
        start_proxy(tmp_path, f"http://127.0.0.1:{find_free_port()}", stderr=subprocess.PIPE) as gateway,
        Peer.connect(gateway.url) as client,
    ):
        for _ in range(110):  # 11,000 lines: more than the pipe and the queue hold
            client.send(request * 100)
            assert {client.read_message()[0] for _ in range(100)} == {b"HTTP/1.1 502 Bad Gateway"}
        assert 0 < gateway.sum_metric("dropped_log_lines_total") < 1000
        gateway.process.terminate()
        assert gateway.process.wait(60) == 0
