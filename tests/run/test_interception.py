"""Interception. Only reserved host names are connected to; the real ones are only matched against the host table."""

import json
import os
import select
import shutil
import socket
import ssl
import sys
import threading
from base64 import b64encode
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime, timedelta, timezone
from http.client import HTTPConnection, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from thinkbind.runner.interception import start_interception
from thinkbind.runner.interception.certificates import CertificateAuthority
from thinkbind.runner.interception.hosts import HostKind, HostTable

AGENT = Path(__file__).with_name("agents") / "fixed_url.py"
API_HOST = "api.example.test"
OTHER_HOST = "other.example.test"
USER_PROXY_AUTHORIZATION = f"Basic {b64encode(b'user:p@ssword').decode()}"
CLAUDE_REQUEST = {"model": "claude-fable-5-1", "max_tokens": 2000, "messages": [{"role": "user", "content": "Hi"}]}


def relay_sockets(first, second):
    """Copy bytes between two sockets until one closes."""
    with suppress(OSError):
        while data := (source := select.select([first, second], [], [])[0][0]).recv(65536):
            (second if source is first else first).sendall(data)


class EchoHandler(BaseHTTPRequestHandler):
    """An origin server that describes each request, and a proxy whose tunnels all end at `server.tunnel_port`."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.targets.append(self.path)
        data = json.dumps({"server": self.server.name, "target": self.path, "headers": headers, "body": body}).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        """Accept an upgrade and echo one line, or else send one chunk and wait for the client to disconnect."""
        self.close_connection = True
        if self.headers["upgrade"]:
            self.wfile.write(b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n")
            self.wfile.write(self.rfile.readline())
            return
        self.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n5\r\nfirst\r\n")
        if self.path != "/cut":
            self.rfile.read()
            self.server.disconnected.set()

    def do_CONNECT(self):
        self.server.targets.append(self.path)
        self.close_connection = True
        if self.headers["proxy-authorization"] != USER_PROXY_AUTHORIZATION:
            self.send_error(407)
            return
        with socket.create_connection(("127.0.0.1", self.server.tunnel_port)) as origin:
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            relay_sockets(self.connection, origin)

    def log_message(self, *arguments):
        pass


@contextmanager
def start_echo_server(name, tls_context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoHandler) as server:
        server.name = name
        server.targets = []
        server.disconnected = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def _no_proxy_variables(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def session():
    with start_echo_server("session") as server:
        yield server


@pytest.fixture
def user_proxy(tmp_path, monkeypatch):
    """The user's authenticated proxy, in front of a TLS server that only the user's SSL_CERT_FILE vouches for."""
    authority = CertificateAuthority()
    (tmp_path / "roots.pem").write_bytes(authority.certificate_pem)
    with (
        start_echo_server("origin", authority.get_server_context("*.example.test")) as origin,
        start_echo_server("user_proxy") as proxy,
    ):
        proxy.tunnel_port = origin.server_port
        proxy_url = f"http://user:p%40ssword@127.0.0.1:{proxy.server_port}"
        proxy.variables = {"HTTPS_PROXY": proxy_url, "http_proxy": proxy_url, "SSL_CERT_FILE": f"{tmp_path}/roots.pem"}
        for name, value in proxy.variables.items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def intercept(session):
    """A function that starts an interception of `API_HOST` in front of `session`."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(start_interception(session.url, [API_HOST], **options))


def create_tls_context(interception):
    context = ssl.create_default_context(cafile=interception.build_environment({})["SSL_CERT_FILE"])
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


def open_connection(interception, host=API_HOST, headers=None):
    """Return an HTTPS connection to `host` through the proxy."""
    connection = HTTPSConnection("127.0.0.1", interception.proxy_port, context=create_tls_context(interception))
    connection.set_tunnel(host, 443, build_proxy_headers(interception) if headers is None else headers)
    return closing(connection)


def build_proxy_headers(interception):
    userinfo = urlsplit(interception.build_environment({})["HTTPS_PROXY"]).netloc.rpartition("@")[0]
    return {"Proxy-Authorization": f"Basic {b64encode(userinfo.encode()).decode()}"} if userinfo else {}


def post_json(connection, target="/v1/messages", body=CLAUDE_REQUEST, headers=None):
    connection.request("POST", target, json.dumps(body), headers or {})
    response = connection.getresponse()
    return json.load(response) | {"status": response.status}


def post_plain_request(interception, url, headers=None):
    with closing(HTTPConnection("127.0.0.1", interception.proxy_port)) as connection:
        return post_json(connection, url, headers=build_proxy_headers(interception) if headers is None else headers)


@pytest.mark.parametrize(
    ("scheme", "clients"),
    [
        ("https", ["urllib", "httpx", "requests", "aiohttp", "boto3"]),
        ("http", ["urllib"]),
        ("https", ["curl"]),
        ("https", ["node_fetch", "node_https"]),
    ],
)
def test_agent_with_its_own_url_gets_a_verdict(cli, tmp_path, scheme, clients):
    if clients[0] != "urllib" and not shutil.which(program := clients[0].partition("_")[0]):
        pytest.skip(f"{program} is not installed")
    options = ["--intercept", API_HOST, "--keep-going", "--format", "json", "--record", "log.jsonl"]
    command = [sys.executable, AGENT, f"{scheme}://{API_HOST}", *clients]
    result = cli("run", *options, "--", *command, env={"NO_PROXY": ".example.test", "no_proxy": "*"})
    report = json.loads(result.stdout)
    assert (result.returncode, report["requests"]) == (1, 2 * len(clients)), result.stderr
    assert [finding["cause"] for finding in report["findings"]] == ["system_rerendered"] * len(clients)
    assert "own-secret-key" not in result.stdout + result.stderr + (tmp_path / "log.jsonl").read_text()


def test_upstream_host_is_intercepted_and_reached_through_the_user_proxy(cli, user_proxy):
    script = f"""
import json, urllib.request
for host in {API_HOST!r}, {OTHER_HOST!r}:
    request = urllib.request.Request(f"https://{{host}}/base/v1/messages", {json.dumps(CLAUDE_REQUEST).encode()})
    request.add_header("x-api-key", "own-key")
    reply = json.load(urllib.request.urlopen(request))
    print(reply["server"], reply["headers"]["host"], reply["target"], reply["headers"]["x-api-key"])
"""
    options = ["--upstream", f"https://{API_HOST}/base", "--format", "json"]
    result = cli("run", *options, "--", sys.executable, "-c", script, env=user_proxy.variables)
    assert json.loads(result.stdout)["requests"] == 1
    assert result.stderr.splitlines() == [f"origin {host} /base/v1/messages own-key" for host in (API_HOST, OTHER_HOST)]
    assert user_proxy.targets == [f"{API_HOST}:443", f"{OTHER_HOST}:443"]


def test_no_intercept_sets_no_proxy_or_certificate_variable(cli):
    command = ["--", "sh", "-c", 'echo "<$HTTPS_PROXY$SSL_CERT_FILE$NODE_OPTIONS>"']
    assert cli("run", "--no-intercept", *command).stdout.startswith("<>\n")
    assert cli("run", *command).stdout.startswith("<http://127.0.0.1:")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--intercept https://user:secret@api.example.test", "expected HOST"),
        ("--intercept api.example.test:99999", "expected HOST"),
        ("--intercept localhost:4000", "--port"),
        ("--intercept api.example.test --no-intercept", "--no-intercept"),
        ("--intercept api.example.test --upstream https://api.example.test", "--upstream"),
    ],
)
def test_invalid_option_is_a_one_line_error(cli, arguments, cause):
    result = cli("run", *arguments.split(), "--", "true")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr and "secret" not in result.stderr


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("raise SystemExit(1)", "no request arrived before the command failed; see what it printed"),
        (f"urlopen('https://{OTHER_HOST}')", f"it asked for {OTHER_HOST}: if its model is there"),
        (f"urlopen('https://{API_HOST}', context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))", "TLS handshake for api."),
    ],
)
def test_notes_on_a_run_without_requests_state_what_was_observed(cli, statement, expected):
    script = f"import ssl\nfrom urllib.request import urlopen\n{statement}"
    result = cli("run", "--intercept", API_HOST, "--", sys.executable, "-c", script)
    assert expected in " ".join(result.stdout.split())
    assert "BASE_URL" not in result.stdout


@pytest.mark.parametrize(
    ("host", "kind"),
    [
        ("api.anthropic.com", HostKind.VENDOR),
        ("aws-external-anthropic.us-east-1.api.aws", HostKind.VENDOR),
        ("claude.googleapis.com", HostKind.VENDOR),
        ("bedrock-runtime.eu-west-1.amazonaws.com", HostKind.CLOUD),
        ("bedrock-runtime-fips.us-gov-west-1.amazonaws.com", HostKind.CLOUD),
        ("vpce-01-ab.bedrock-runtime.us-east-1.vpce.amazonaws.com", HostKind.CLOUD),
        ("bedrock-mantle.us-east-1.api.aws", HostKind.CLOUD),
        ("aiplatform.googleapis.com", HostKind.CLOUD),
        ("us-east5-aiplatform.googleapis.com", HostKind.CLOUD),
        ("aiplatform.eu.rep.googleapis.com", HostKind.CLOUD),
        ("resource.services.ai.azure.com", HostKind.CLOUD),
        ("docs.anthropic.com", None),
        ("api.anthropic.com.example.test", None),
        ("sts.us-east-1.amazonaws.com", None),
        ("bedrock-runtime-logs.s3.us-east-1.amazonaws.com", None),
        ("oauth2.googleapis.com", None),
    ],
)
def test_default_hosts_are_the_model_endpoints(host, kind):
    assert HostTable().classify_host(host, 443) is kind
    assert HostTable(upstream_url=f"https://{API_HOST}").classify_host(host, 443) is None


def test_extra_host_may_have_a_wildcard_or_a_port():
    table = HostTable(["*.Example.test", "gateway.test:8443"])
    assert table.classify_host(API_HOST, 80) is table.classify_host("gateway.test", 8443) is HostKind.GATEWAY
    assert table.classify_host("gateway.test", 443) is None
    assert {"api.anthropic.com", "gateway.test"} <= set(table.list_literal_names())
    assert "*" not in "".join(table.list_literal_names())


@pytest.mark.parametrize(
    ("kind", "target", "model", "is_for_session"),
    [
        (HostKind.VENDOR, "/v1/models", "", True),
        (HostKind.CLOUD, "/model/us.anthropic.claude-opus-5/converse-stream", "", True),
        (HostKind.CLOUD, "/model/arn%3Aaws%3Abedrock%3A%3A1%3Aapplication-inference-profile%2Fa1/invoke", "", True),
        (HostKind.CLOUD, "/model/amazon.titan-embed-text-v2%3A0/invoke", "", False),
        (HostKind.CLOUD, "/v1/projects/p/locations/l/publishers/anthropic/models/claude-opus-5:rawPredict", "", True),
        (HostKind.CLOUD, "/v1/projects/claude/locations/l/publishers/google/models/gemini:generateContent", "", False),
        (HostKind.CLOUD, "/v1/projects/p/locations/l/datasets", "", False),
        (HostKind.CLOUD, "/anthropic/v1/messages", "my-deployment", True),
        (HostKind.CLOUD, "/openai/deployments/embedder/embeddings?api-version=1", "", False),
        (HostKind.CLOUD, "/v1/chat/completions", "openai.gpt-oss-120b", False),
        (HostKind.GATEWAY, "/v1/messages?beta=true", "team-alias", True),
        (HostKind.GATEWAY, "/v1/messages", "gpt-5", False),
        (HostKind.GATEWAY, "/v1/chat/completions", "anthropic/claude-opus-5", True),
        (HostKind.GATEWAY, "/v1/embeddings", "text-embedding-3-small", False),
        (HostKind.GATEWAY, "/v1/files", "", True),
    ],
)
def test_only_requests_for_claude_go_to_the_session(kind, target, model, is_for_session):
    body = json.dumps({"model": model}).encode() if model else b""
    assert HostTable().find_session_target(kind, target, body) == (target if is_for_session else None)


def test_requests_on_one_connection_are_routed_separately(user_proxy, intercept):
    headers = {"authorization": "Bearer secret", "x-gateway-token": "secret", "anthropic-beta": "a-beta"}
    with open_connection(intercept()) as connection:
        claude, other, claude_again = (
            post_json(connection, body={"model": model}, headers=headers) for model in ("claude-x", "gpt-5", "claude-x")
        )
    assert [reply["server"] for reply in (claude, other, claude_again)] == ["session", "origin", "session"]
    assert "secret" not in json.dumps(claude) and claude["headers"]["anthropic-beta"] == "a-beta"
    assert (headers | {"host": API_HOST}).items() <= other["headers"].items()
    assert other["body"] == '{"model": "gpt-5"}'


def test_other_hosts_are_tunnelled_unread_through_the_user_proxy(user_proxy, intercept, tmp_path):
    interception = intercept()
    with open_connection(interception, OTHER_HOST) as connection:
        assert post_json(connection)["server"] == "origin"
        assert connection.sock.getpeercert()["subjectAltName"] == (("DNS", "*.example.test"),)
    reply = post_plain_request(interception, f"http://{OTHER_HOST}/path?query")
    assert (reply["server"], reply["target"]) == ("user_proxy", f"http://{OTHER_HOST}/path?query")
    assert reply["headers"]["proxy-authorization"] == USER_PROXY_AUTHORIZATION


def test_user_proxy_is_unreachable_without_the_credentials_of_the_run(user_proxy, intercept):
    interception = intercept()
    with open_connection(interception, OTHER_HOST, {}) as connection, pytest.raises(OSError, match="407"):
        connection.connect()
    with open_connection(interception, API_HOST, {}) as connection:
        assert post_json(connection, body={"model": "gpt-5"})["status"] == 407
    assert post_plain_request(interception, f"http://{OTHER_HOST}/", {})["status"] == 407
    assert user_proxy.targets == []


@pytest.mark.parametrize("no_proxy", [OTHER_HOST, "a.test, .example.test", "*.example.test", f"{OTHER_HOST}:80", "*"])
def test_no_proxy_applies_to_other_hosts(user_proxy, intercept, monkeypatch, no_proxy):
    monkeypatch.setenv("NO_PROXY", no_proxy)
    reply = post_plain_request(intercept(), f"http://{OTHER_HOST}/")
    assert (reply["status"], user_proxy.targets) == (502, [])  # the reserved name does not resolve


def test_socks_proxy_of_the_user_is_used(intercept, monkeypatch):
    def serve_socks4a():
        with listener.accept()[0] as client, socket.create_connection(origin.server_address) as server:
            requests.append(client.recv(1024))
            client.sendall(b"\0\x5a" + bytes(6))
            relay_sockets(client, server)

    requests = []
    with socket.create_server(("127.0.0.1", 0)) as listener, start_echo_server("origin") as origin:
        threading.Thread(target=serve_socks4a, daemon=True).start()
        monkeypatch.setenv("ALL_PROXY", f"socks4a://127.0.0.1:{listener.getsockname()[1]}")
        reply = post_plain_request(intercept(), f"http://{OTHER_HOST}/path")
    assert (reply["server"], reply["target"]) == ("origin", "/path")
    assert OTHER_HOST.encode() in requests[0]


def test_nothing_leaves_without_allow_tunnels(user_proxy, intercept, session):
    interception = intercept(allow_tunnels=False)
    with open_connection(interception, OTHER_HOST) as connection, pytest.raises(OSError, match="403"):
        connection.connect()
    with open_connection(interception) as connection:
        assert post_json(connection)["server"] == "session"
        assert post_json(connection, body={"model": "gpt-5"})["status"] == 403
    assert post_plain_request(interception, f"{user_proxy.url}/")["status"] == 403
    assert post_plain_request(interception, f"{session.url}/")["server"] == "session"
    assert user_proxy.targets == []


def test_tls_port_serves_only_intercepted_names_with_a_long_lived_certificate(intercept):
    interception = intercept(allow_tunnels=False)
    context = create_tls_context(interception)
    address = ("127.0.0.1", interception.tls_port)
    with closing(HTTPConnection(API_HOST, 443)) as connection:
        connection.sock = context.wrap_socket(socket.create_connection(address), server_hostname=API_HOST)
        certificate = x509.load_der_x509_certificate(connection.sock.getpeercert(binary_form=True))
        assert post_json(connection)["server"] == "session"
    with pytest.raises(ssl.SSLEOFError):
        context.wrap_socket(socket.create_connection(address), server_hostname=OTHER_HOST)
    roots = Path(interception.build_environment({})["NODE_EXTRA_CA_CERTS"]).read_bytes()
    policy = PolicyBuilder().store(Store(x509.load_pem_x509_certificates(roots)[:1]))
    verifier = policy.time(datetime.now(timezone.utc) + timedelta(days=400)).build_server_verifier(
        x509.DNSName(API_HOST)
    )
    assert len(verifier.verify(certificate, [])) == 2


def test_response_is_streamed_and_disconnects_are_passed_on(intercept, session):
    interception = intercept()
    with open_connection(interception) as connection:
        connection.request("GET", "/cut")
        with pytest.raises(Exception, match="IncompleteRead"):
            connection.getresponse().read()
    with open_connection(interception) as connection:
        connection.request("GET", "/endless")
        assert connection.getresponse().read(5) == b"first"
    assert session.disconnected.wait(10)


def test_upgraded_connection_is_relayed(intercept):
    with (
        start_echo_server("origin") as origin,
        socket.create_connection(("127.0.0.1", intercept().proxy_port)) as client,
    ):
        client.sendall(
            f"GET {origin.url}/ HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n".encode()
        )
        assert client.recv(1024).startswith(b"HTTP/1.1 101 ")
        client.sendall(b"ping\n")
        assert client.recv(1024) == b"ping\n"


@pytest.mark.parametrize(
    "line", [b"nonsense", b"GET / HTTP/1.1", b"CONNECT a.test:port HTTP/1.1", b"GET http:// HTTP/1.1"]
)
def test_invalid_request_gets_a_400(intercept, line):
    with socket.create_connection(("127.0.0.1", intercept().proxy_port)) as client:
        client.sendall(line + b"\r\nhost: a.test\r\n\r\n")
        assert client.recv(1024).startswith(b"HTTP/1.1 400 ")


def test_bundles_keep_existing_roots_and_no_key_is_written(session, tmp_path, monkeypatch):
    roots = {name: CertificateAuthority().certificate_pem for name in ("REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")}
    for name, pem in roots.items():
        (tmp_path / name).write_bytes(b"-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n" + pem)
        monkeypatch.setenv(name, str(tmp_path / name))
    with start_interception(session.url, [API_HOST]) as interception:
        with open_connection(interception) as connection:
            assert post_json(connection)["server"] == "session"
        variables = interception.build_environment({"NODE_OPTIONS": "--no-warnings"})
        assert all(pem in Path(variables[name]).read_bytes() for name, pem in roots.items())
        assert len(create_tls_context(interception).get_ca_certs()) > 50
        assert variables["NODE_OPTIONS"].startswith("--no-warnings ")
        assert not any(b"PRIVATE KEY" in path.read_bytes() for path in interception.directory.iterdir())
    assert not interception.directory.exists()
    for port in (interception.proxy_port, interception.tls_port):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
