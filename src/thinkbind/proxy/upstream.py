"""The HTTP client for the upstream: aiohttp, configured to send and receive messages without changing them."""

import asyncio
import re
import socket
import ssl
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterable
from functools import cached_property
from typing import Any, TypeAlias, cast
from urllib.parse import unquote_to_bytes
from weakref import WeakSet

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.connector import Connection
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong
from yarl import URL

from thinkbind.errors import ThinkbindError
from thinkbind.server.http import Headers
from thinkbind.urls import get_address, get_authority, is_same_endpoint, parse_base_url, parse_proxy_url

CONNECT_TIMEOUT_SECONDS = 10
IDLE_TIMEOUT_SECONDS = 4  # below the 5 seconds of uvicorn and Node, so that a request seldom races with their close
MAX_HEADER_BYTES = 2**17
_MAX_HEADER_COUNT = 1000
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_INVALID_RESPONSE = "the upstream's response is not valid HTTP"
_HEADERS_TOO_LARGE = "the upstream's headers are too large"
_CLOSED_EARLY = "the upstream closed the connection before its response was complete"

# Returns the next bytes of a request body, and whether more follow.
BodyReader: TypeAlias = Callable[[], Awaitable[tuple[bytes, bool]]]


class UpstreamError(Exception):
    """A request to the upstream failed. Clients read the message, so it holds no address, credential or quotation."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


class Upstream:
    """The server at `url` that gets every request, optionally through the egress proxy at `proxy_url`."""

    def __init__(self, url: str, proxy_url: str | None = None) -> None:
        self._base_url = parse_base_url(url, "--upstream", "https://api.anthropic.com")
        self.url = self._base_url.geturl()
        self._authority = get_authority(self._base_url)
        self._is_tls = self._base_url.scheme == "https"
        self._addresses = {f"--upstream {self.url}": get_address(self._base_url)}
        self._proxy_url: URL | None = None  # without credentials, so that aiohttp cannot put them in an exception
        self._proxy_headers: dict[str, str] = {}
        if proxy_url is not None:
            proxy = parse_proxy_url(proxy_url, "--upstream-proxy")
            self._addresses["--upstream-proxy"] = get_address(proxy)
            self._proxy_url = URL.build(scheme=proxy.scheme, authority=get_authority(proxy), encoded=True)
            if proxy.username is not None:
                credentials = unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
                self._proxy_headers["proxy-authorization"] = f"Basic {b64encode(credentials).decode()}"

    def check_no_loop(self, *listeners: socket.socket) -> None:
        """Raise `ThinkbindError` if requests would be forwarded to one of the proxy's own `listeners`."""
        for option, address in self._addresses.items():
            if any(is_same_endpoint(address, listener.getsockname()[:2]) for listener in listeners):
                raise ThinkbindError(f"{option}: that is the proxy's own port")

    async def send_request(
        self, method: str, path: bytes, query: bytes, headers: Headers, read_body_chunk: BodyReader | None
    ) -> "UpstreamResponse":
        """Send a request, and return the response once its headers arrive. Raises `UpstreamError`.

        `path` and `query` are percent-encoded. `headers` holds the body's framing, and no `host`. The upload
        continues in the background if the upstream responds early.
        """
        url = URL.build(
            scheme=self._base_url.scheme,
            authority=self._authority,
            path=self._base_url.path + path.decode("latin-1"),
            query_string=query.decode("latin-1"),
            encoded=True,
        )
        text_headers = [("host", self._authority)]
        text_headers += [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]
        if not self._is_tls:  # with TLS they go in the CONNECT request, which the upstream does not see
            text_headers += self._proxy_headers.items()
        response = await self._session.request(
            method,
            url,
            headers=text_headers,
            data=_StreamedBody(read_body_chunk) if read_body_chunk else None,
            allow_redirects=False,
            proxy=self._proxy_url,
            proxy_headers=self._proxy_headers if self._is_tls else None,
        )
        try:
            if response.status == 407 and self._proxy_url and not self._is_tls:
                raise _build_egress_proxy_error(response.status)
            return UpstreamResponse(response)
        except UpstreamError:
            response.close()
            raise

    async def close(self) -> None:
        """Close the pooled connections."""
        if session := vars(self).pop("_session", None):
            await session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        connector = _Connector(
            limit=0,
            keepalive_timeout=IDLE_TIMEOUT_SECONDS,
            ssl=ssl.create_default_context() if self._is_tls else True,
            socket_factory=_create_keepalive_socket,
        )
        return aiohttp.ClientSession(
            connector=connector,
            request_class=_VerbatimRequest,
            middlewares=[_send_without_retry],
            skip_auto_headers=["accept", "accept-encoding", "content-type", "user-agent"],
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_SECONDS),
            max_field_size=MAX_HEADER_BYTES,
            max_headers=_MAX_HEADER_COUNT,
        )


class UpstreamResponse:
    """A response whose headers have arrived. The constructor raises `UpstreamError` if they cannot be forwarded."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status = response.status
        self.headers: Headers = [(name.lower(), value) for name, value in response.raw_headers]
        header_bytes = b"".join(map(b"".join, self.headers))
        if len(header_bytes) > MAX_HEADER_BYTES:
            raise UpstreamError(_HEADERS_TOO_LARGE)
        if not 200 <= self.status < 600 or _CONTROL_CHARACTER.search(header_bytes):
            raise UpstreamError(_INVALID_RESPONSE)
        protocol = response.connection.protocol if response.connection else None  # None if the body is complete
        self._connection_closed = None if protocol is None else protocol.closed
        if self._connection_closed:
            self._connection_closed.add_done_callback(self._fail_incomplete_body)

    async def read_chunk(self) -> tuple[bytes, bool]:
        """Return the next bytes of the body, and whether they are the last. Raises `UpstreamError` on truncation."""
        content = self._response.content
        try:
            return await content.readany(), content.at_eof()
        except (aiohttp.ClientError, HttpProcessingError, OSError):
            raise UpstreamError(_CLOSED_EARLY) from None

    def close(self) -> None:
        """Close the connection if the response is incomplete. Otherwise it is already back in the pool."""
        if self._connection_closed:
            self._connection_closed.remove_done_callback(self._fail_incomplete_body)
        self._response.close()

    def _fail_incomplete_body(self, _: object) -> None:
        """Wake the reader. After a malformed chunk, aiohttp closes the connection and would leave it waiting."""
        if not self._response.content.is_eof():
            self._response.content.set_exception(UpstreamError(_CLOSED_EARLY))


class _StreamedBody(aiohttp.Payload):
    """A request body that holds no chunk once it is sent, since a response can take many minutes."""

    def __init__(self, read_chunk: BodyReader) -> None:
        super().__init__(None)
        self._read_chunk = read_chunk

    async def write(self, writer: AbstractStreamWriter) -> None:
        has_more = True
        while has_more:
            chunk, has_more = await self._read_chunk()
            await writer.write(chunk)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("a streamed request body cannot be decoded")


class _VerbatimRequest(aiohttp.ClientRequest):
    """A request whose headers are sent exactly as given, with each character as its Latin-1 byte."""

    GET_METHODS = aiohttp.ClientRequest.ALL_METHODS  # so that no `Content-Length: 0` is added

    def update_transfer_encoding(self) -> None:
        """Keep the client's `Transfer-Encoding` header."""

    def update_expect_continue(self, expect: bool = False) -> None:
        """Forward `Expect` without waiting for a 100 response, since the client has already sent body bytes."""

    async def send(self, conn: Connection) -> aiohttp.ClientResponse:
        if not "".join([self.url.raw_query_string, *self.headers.values()]).isascii():
            assert conn.protocol is not None
            conn.protocol.transport = cast(asyncio.Transport, _Latin1HeaderTransport(conn.protocol))
        return await super().send(conn)


class _Latin1HeaderTransport:
    """Replaces the transport of `protocol` for one write, and converts the request head in it to Latin-1.

    aiohttp always encodes headers as UTF-8, so it cannot otherwise send a value such as `caf\\xe9`.
    """

    def __init__(self, protocol: Any) -> None:
        self._protocol = protocol
        self._transport = protocol.transport

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._protocol.transport = self._transport
        head, separator, body = data.partition(b"\r\n\r\n")
        self._transport.write(head.decode().encode("latin-1") + separator + body)

    def writelines(self, chunks: Iterable[bytes]) -> None:
        self.write(b"".join(chunks))


class _Connector(aiohttp.TCPConnector):
    """A connection pool that never gives one client a response that arrived while the connection was idle."""

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        while True:
            connection = await super().connect(*args, **kwargs)
            protocol = connection.protocol
            assert protocol is not None
            if protocol not in self._used_protocols:
                self._used_protocols.add(protocol)
                if protocol.closed:  # retrieve the connection's error, which asyncio would otherwise log
                    protocol.closed.add_done_callback(lambda closed: closed.cancelled() or closed.exception())
                return connection
            if not protocol.should_close:
                return connection
            connection.close()

    @cached_property
    def _used_protocols(self) -> WeakSet[object]:
        return WeakSet()


def _create_keepalive_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    """Return a socket with TCP keepalive. Responses have no timeout, so nothing else detects a dead upstream."""
    upstream_socket = socket.socket(*address_info[:3])
    upstream_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return upstream_socket


async def _send_without_retry(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Send `request`, and convert aiohttp's exceptions to `UpstreamError`.

    Their text holds addresses and headers, and aiohttp would resend an idempotent request if it saw one of them.
    """
    try:
        return await send(request)
    except aiohttp.ConnectionTimeoutError:
        message = f"the upstream did not accept a connection in {CONNECT_TIMEOUT_SECONDS} seconds"
        raise UpstreamError(message, 504) from None
    except aiohttp.ClientConnectorCertificateError:
        raise UpstreamError("the upstream's certificate is not trusted") from None
    except aiohttp.ClientConnectorError as error:
        peer = "egress proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else "upstream"
        raise UpstreamError(f"the {peer} cannot be reached ({type(error.os_error).__name__})") from None
    except aiohttp.ClientHttpProxyError as error:
        raise _build_egress_proxy_error(error.status) from None
    except (aiohttp.ClientResponseError, HttpProcessingError) as error:
        is_too_large = error.__cause__ and isinstance(error.__cause__.__cause__, LineTooLong)
        raise UpstreamError(_HEADERS_TOO_LARGE if is_too_large else _INVALID_RESPONSE) from None
    except (aiohttp.ClientError, OSError):
        raise UpstreamError(_CLOSED_EARLY) from None


def _build_egress_proxy_error(status: int) -> UpstreamError:
    return UpstreamError(f"the egress proxy refused the request with status {status}")
