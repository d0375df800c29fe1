"""URL sources and the public-address check. Every connection goes to this module's own server."""

import asyncio
import socket
import threading
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest
from aiohttp.abc import AbstractResolver
from support import make_user_message

from thinkbind.protocol.errors import ApiError
from thinkbind.server.messages import fetching


class SourceHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        path, _, query = self.path.partition("?")
        if path == "/stall":
            self.rfile.read()
            return
        self.send_response({"/to": 302, "/loop": 302, "/gone": 404}.get(path, 200))
        self.send_header("location", unquote(query) or path)
        self.send_header("content-type", "image/png")
        self.end_headers()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


class LoopbackResolver(AbstractResolver):
    async def resolve(self, host, port=0, family=0):
        return [{"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    async def close(self):
        pass


@pytest.fixture
def source_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), SourceHandler) as server:
        server.requested_paths = []
        server.content = b"picture"
        server.build_url = lambda host, path="/": f"http://{host}:{server.server_port}{path}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetch_contents(*urls):
    async def fetch_and_close():
        fetcher = fetching.UrlFetcher(["Allowed.test"], LoopbackResolver())
        try:
            return [source.data for source in await fetcher.fetch_urls(list(urls))]
        finally:
            await fetcher.close()

    return asyncio.run(fetch_and_close())


def test_only_global_unicast_addresses_are_public():
    private = "127.0.0.1 10.0.0.1 192.168.0.1 169.254.0.9 100.64.0.1 0.0.0.0 224.0.0.1 240.0.0.1 ::1 :: fe80::1 fc00::1"
    embedded_private = "::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::10.0.0.1"
    assert [address for address in f"{private} {embedded_private}".split() if fetching.is_public_address(address)] == []
    assert all(map(fetching.is_public_address, ["8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8"]))


@pytest.mark.parametrize("name", ["other.test", "127.0.0.1", "[::ffff:127.0.0.1]", "2130706433", "127.1"])
def test_private_host_is_rejected_directly_and_after_a_redirect(source_server, name):
    with pytest.raises(ApiError, match="Unable to download"):
        fetch_contents(source_server.build_url(name, "/secret"))
    with pytest.raises(ApiError, match="Unable to download"):
        fetch_contents(
            source_server.build_url("allowed.test", "/to?" + quote(source_server.build_url(name, "/secret")))
        )
    assert [path.partition("?")[0] for path in source_server.requested_paths] == ["/to"]


def test_redirect_count_size_and_time_limits_are_enforced(source_server, monkeypatch):
    def get_error_message(*paths):
        with pytest.raises(ApiError) as error_info:
            fetch_contents(*(source_server.build_url("allowed.test", path) for path in paths))
        return error_info.value.message

    assert fetch_contents(source_server.build_url("allowed.test", "/to?/picture")) == [b"picture"]
    assert "TooManyRedirects" in get_error_message("/loop")
    assert "returned status 404" in get_error_message("/gone")
    assert "at most 600" in get_error_message(*["/"] * 601)
    monkeypatch.setattr(fetching, "MAX_TOTAL_BYTES", 10)
    assert "MB in total" in get_error_message("/a", "/b")
    monkeypatch.setattr(fetching, "MAX_SOURCE_BYTES", 5)
    assert "MB per source" in get_error_message("/")
    monkeypatch.setattr(fetching, "TIMEOUT_SECONDS", 0.05)
    assert "timed out after" in get_error_message("/stall")


def test_thinking_is_bound_to_the_content_and_not_the_url(platform_chat, source_server, backend):
    source = {"type": "url", "url": source_server.build_url("127.0.0.1", "/latest")}
    platform_chat.messages = [make_user_message({"type": "image", "source": source}, "Where is this?")]
    platform_chat.add_turn()
    source["url"] += "?token=2"
    assert platform_chat.get_transformations() == []
    assert b64decode(backend.list_blocks("image")[0]["source"]["data"]) == b"picture"
    source_server.content = b"another"
    assert "bound to a different conversation" in platform_chat.expect_error()["message"]
