"""Opens connections to other hosts, directly or through the user's own proxy."""

import ssl
from base64 import b64encode
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import cached_property
from pathlib import Path
from urllib.parse import SplitResult, unquote, unquote_to_bytes, urlsplit

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from thinkbind.errors import ThinkbindError
from thinkbind.protocol.errors import ApiError
from thinkbind.runner.interception.channel import CONNECTION_ERRORS, HttpChannel, Origin
from thinkbind.runner.interception.user_proxy import is_socks_url
from thinkbind.server.http import Headers
from thinkbind.urls import get_address, parse_proxy_url

_CONNECT_TIMEOUT_SECONDS = 30
_DEFAULT_SOCKS_PORT = 1080


class EgressConnector:
    """Opens outgoing connections, and verifies TLS servers with the roots in `bundle_path`."""

    def __init__(self, bundle_path: Path) -> None:
        self._bundle_path = bundle_path

    @asynccontextmanager
    async def open_stream(
        self, origin: Origin, proxy_url: str | None, use_tls: bool = False, use_tunnel: bool = True
    ) -> AsyncIterator[ByteStream]:
        """Yield a connection to `origin`, through `proxy_url` if it is set. Raises `ApiError` (502).

        Without `use_tunnel`, the connection to an HTTP proxy ends at the proxy, which takes plain HTTP requests.
        """
        async with AsyncExitStack() as stack:
            stream: ByteStream
            with _convert_errors(origin, proxy_url), anyio.fail_after(_CONNECT_TIMEOUT_SECONDS):
                if not proxy_url:
                    stream = await stack.enter_async_context(await anyio.connect_tcp(origin.host, origin.port))
                elif is_socks_url(proxy_url):
                    stream = await stack.enter_async_context(await _connect_socks(origin, urlsplit(proxy_url)))
                else:
                    proxy = parse_proxy_url(proxy_url, "your proxy variable")
                    host, port = get_address(proxy)
                    stream = await stack.enter_async_context(await anyio.connect_tcp(host, port))
                    if proxy.scheme == "https":
                        stream = await self._start_tls(stream, host)
                    if use_tunnel:
                        stream = await _request_tunnel(stream, origin, build_proxy_headers(proxy_url))
                if use_tls:
                    stream = await self._start_tls(stream, origin.host)
            yield stream

    async def _start_tls(self, stream: ByteStream, host: str) -> ByteStream:
        return await TLSStream.wrap(stream, hostname=host, ssl_context=self._tls_context, standard_compatible=False)

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.load_verify_locations(self._bundle_path)
        return context


def build_proxy_headers(proxy_url: str) -> Headers:
    """Return the `Proxy-Authorization` header for the credentials in `proxy_url`, if it has any."""
    proxy = urlsplit(proxy_url)
    if proxy.username is None:
        return []
    credentials = unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
    return [(b"proxy-authorization", b"Basic " + b64encode(credentials))]


async def _request_tunnel(stream: ByteStream, origin: Origin, proxy_headers: Headers) -> ByteStream:
    channel = HttpChannel(stream, h11.CLIENT)
    headers = [(b"Host", origin.authority.encode()), *proxy_headers]
    await channel.send_events(
        h11.Request(method="CONNECT", target=origin.authority, headers=headers), h11.EndOfMessage()
    )
    while not isinstance(response := await channel.receive_event(), h11.Response):
        pass
    if channel.state.their_state is not h11.SWITCHED_PROTOCOL:
        raise ApiError(f"your proxy refused {origin.authority} with status {response.status_code}", 502)
    return channel.detach_stream()


async def _connect_socks(origin: Origin, proxy: SplitResult) -> ByteStream:
    from python_socks import ProxyError, ProxyType
    from python_socks.async_.anyio.v2 import Proxy

    client = Proxy(
        ProxyType.SOCKS4 if proxy.scheme.startswith("socks4") else ProxyType.SOCKS5,
        proxy.hostname or "",
        proxy.port or _DEFAULT_SOCKS_PORT,
        username=unquote(proxy.username or "") or None,
        password=unquote(proxy.password or "") or None,
        rdns=proxy.scheme != "socks4",
    )
    try:
        stream: ByteStream = (await client.connect(origin.host, origin.port)).anyio_stream
    except ProxyError:
        raise ApiError(f"your SOCKS proxy refused {origin.authority}", 502) from None
    return stream


@contextmanager
def _convert_errors(origin: Origin, proxy_url: str | None) -> Iterator[None]:
    """Convert connection failures to `ApiError`. Their own text is dropped, since it may quote `proxy_url`."""
    try:
        yield
    except ThinkbindError as error:
        raise ApiError(str(error), 502) from None
    except (*CONNECTION_ERRORS, ValueError) as error:
        route = " through your proxy" if proxy_url else ""
        raise ApiError(f"cannot connect to {origin.authority}{route} ({type(error).__name__})", 502) from None
