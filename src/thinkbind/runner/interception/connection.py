"""Serves one client connection: sends each request to the session or to its own host, or opens a tunnel."""

import hmac
import re
import ssl
from base64 import b64encode
from contextlib import suppress
from urllib.parse import urlsplit

import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.ids import generate_id
from thinkbind.runner.environment import DUMMY_KEY
from thinkbind.runner.interception.channel import (
    CONNECTION_ERRORS,
    HttpChannel,
    Origin,
    PrefixedStream,
    relay_bytes,
    relay_exchange,
)
from thinkbind.runner.interception.context import ProxyContext
from thinkbind.runner.interception.egress import EgressConnector, build_proxy_headers
from thinkbind.runner.interception.hosts import HostKind, is_loopback_host, normalize_host
from thinkbind.runner.interception.user_proxy import is_socks_url
from thinkbind.server.http import Headers, build_too_large_error, encode_json_response
from thinkbind.urls import get_address, is_same_endpoint

_MAX_BODY_BYTES = 2**29  # the largest body that the API takes is a file of 500 MB
_TLS_HANDSHAKE_RECORD = b"\x16"
_ABSOLUTE_TARGET = re.compile(r"(https?)://([^/?]*)/?(.*)", re.IGNORECASE)
_HOST = re.compile(r"[a-z0-9_.:-]{1,253}")
_PROXY_HEADERS = (b"proxy-authorization", b"proxy-connection")
# A gateway's credential can be in any header, so the simulator gets only the headers that it reads.
_SIMULATOR_HEADER = re.compile(
    rb"accept|content-(type|length|encoding)|transfer-encoding|user-agent|anthropic-(beta|version|user-profile-id)"
    rb"|thinkbind-.*|x-stainless-.*|x-amzn-bedrock-accept"
)


class ClientConnection:
    """The handler of one connection to the proxy port or to the TLS port."""

    def __init__(self, context: ProxyContext, connector: EgressConnector) -> None:
        self._context = context
        self._connector = connector
        self._session_origin = Origin("http", *get_address(context.target_url))
        self._origin: Origin | None = None  # set by a CONNECT request
        self._server_name: str | None = None  # the host of the certificate that the client was offered
        self._is_proxy_client = False
        self._is_authorized = False

    async def serve_proxy(self, stream: ByteStream) -> None:
        """Serve a connection to the proxy port."""
        self._is_proxy_client = True
        await self._serve_requests(stream)

    async def serve_tls(self, stream: ByteStream) -> None:
        """Terminate TLS with a certificate for the intercepted host, and serve the requests inside."""
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls_context.sni_callback = self._select_certificate
        try:
            stream = await TLSStream.wrap(stream, server_side=True, ssl_context=tls_context, standard_compatible=False)
        except CONNECTION_ERRORS:
            if self._server_name:
                self._context.log.failed_handshake_hosts.add(self._server_name)
            return
        await self._serve_requests(stream)

    def _select_certificate(self, connection: ssl.SSLObject, server_name: str | None, _: object) -> int | None:
        """Set the certificate of `connection`, or return a TLS alert if its host is not intercepted."""
        host = self._origin.host if self._origin else (server_name or "").lower().removesuffix(".")
        if not _HOST.fullmatch(host) or not self._context.hosts.classify_host(host):
            return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
        self._server_name = host
        connection.context = self._context.authority.get_server_context(host)
        return None

    async def _serve_requests(self, stream: ByteStream) -> None:
        client = HttpChannel(stream, h11.SERVER)
        try:
            while isinstance(request := await client.receive_event(), h11.Request):
                await self._handle_request(client, request)
                if client.state.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                    return
                client.state.start_next_cycle()
        except h11.RemoteProtocolError:  # its text may quote a header
            await _send_error(client, ApiError("the request is not valid HTTP/1.1"))
        except ApiError as error:
            await _send_error(client, error)

    async def _handle_request(self, client: HttpChannel, request: h11.Request) -> None:
        target = request.target.decode()
        if self._origin:
            await self._route_request(client, request, self._origin, target)
        elif self._server_name:  # on the TLS port, only the Host header has the port that the client asked for
            port = _parse_origin("https", dict(request.headers).get(b"host", b"").decode("latin-1")).port
            await self._route_request(client, request, Origin("https", self._server_name, port), target)
        else:
            self._is_authorized = self._has_proxy_credentials(request)
            if request.method == b"CONNECT":
                await self._open_tunnel(client, _parse_origin("https", target))
            elif match := _ABSOLUTE_TARGET.fullmatch(target):
                await self._route_request(client, request, _parse_origin(match[1].lower(), match[2]), f"/{match[3]}")
            else:
                raise ApiError("expected a CONNECT request or an absolute URL")

    def _has_proxy_credentials(self, request: h11.Request) -> bool:
        if not (credentials := self._context.proxy_credentials):
            return True
        actual = dict(request.headers).get(b"proxy-authorization", b"").rpartition(b" ")[2]
        return hmac.compare_digest(actual, b64encode(credentials.encode()))

    async def _open_tunnel(self, client: HttpChannel, origin: Origin) -> None:
        """Answer a CONNECT request. The tunnel is read only if `origin` is intercepted."""
        await _read_body(client)
        established = h11.Response(status_code=200, headers=[], reason="Connection established")
        if not self._classify_origin(origin):
            # Some clients also tunnel plain HTTP.
            proxy_url = self._select_route(origin._replace(scheme="http") if origin.port == 80 else origin)
            async with self._connector.open_stream(origin, proxy_url) as server_stream:
                await client.send_events(established)
                await relay_bytes(client.detach_stream(), server_stream)
            return
        await client.send_events(established)
        stream = client.detach_stream()
        first_bytes = await stream.receive()
        if first_bytes.startswith(_TLS_HANDSHAKE_RECORD):
            self._origin = origin
            await self.serve_tls(PrefixedStream(first_bytes, stream))
        else:
            self._origin = origin._replace(scheme="http")
            await self._serve_requests(PrefixedStream(first_bytes, stream))

    def _classify_origin(self, origin: Origin) -> HostKind | None:
        """Return the kind of an intercepted `origin`. Any other origin is logged, unless it is on loopback."""
        kind = self._context.hosts.classify_host(origin.host, origin.port)
        if not kind and not is_loopback_host(origin.host):
            self._context.log.other_hosts.add(origin.host)
        return kind

    async def _route_request(self, client: HttpChannel, request: h11.Request, origin: Origin, target: str) -> None:
        """Relay one request, with `target` as its path and query, to the session or to `origin`."""
        headers = [header for header in request.headers.raw_items() if header[0].lower() not in _PROXY_HEADERS]
        body = b""
        if kind := self._classify_origin(origin):
            body = await _read_body(client)
            headers = [header for header in headers if header[0].lower() != b"expect"]
        is_body_read = bool(kind)
        proxy_url = None
        if kind and (session_target := self._context.hosts.find_session_target(kind, target, body)):
            origin = self._session_origin
            target = session_target
            headers = _build_session_headers(headers, kind, origin)
        else:
            if kind:
                self._context.log.other_vendor_hosts.add(origin.host)
            proxy_url = self._select_route(origin)
        if b"host" not in dict(request.headers) and origin is not self._session_origin:  # HTTP/1.0
            headers.append((b"Host", origin.authority.encode()))
        use_tls = origin.scheme == "https"
        async with self._connector.open_stream(origin, proxy_url, use_tls, use_tunnel=use_tls) as stream:
            if proxy_url and not use_tls and not is_socks_url(proxy_url):
                target = f"http://{origin.authority.removesuffix(':80')}{target}"
                headers += build_proxy_headers(proxy_url)
            events: list[h11.Event] = [h11.Request(method=request.method, target=target, headers=headers)]
            if is_body_read:
                events += [h11.Data(body)] if body else []
                events.append(h11.EndOfMessage())
            await relay_exchange(client, HttpChannel(stream, h11.CLIENT), events)
        if client.state.our_state is h11.SEND_RESPONSE:
            raise ApiError(f"{origin.authority} sent no valid response", 502)

    def _select_route(self, origin: Origin) -> str | None:
        """Return the user's proxy for `origin`, or None to connect directly. Raises `ApiError` if it is refused."""
        if is_same_endpoint(origin[1:], self._session_origin[1:]):  # the client ignores NO_PROXY
            return None
        if not self._context.allow_tunnels:
            raise ApiError(f"the sandbox allows no request to {origin.authority}", 403)
        if not self._is_proxy_client:  # it would have connected directly
            return None
        if not self._is_authorized:
            raise ApiError("the credentials in the proxy URL are required", 407)
        return self._context.user_proxy.select_url(*origin)


def _parse_origin(scheme: str, authority: str) -> Origin:
    """Return the origin with `authority`, which is `host` or `host:port`. Raises `ApiError`."""
    with suppress(ValueError):
        host, port = get_address(urlsplit(f"{scheme}://{authority}"))
        if _HOST.fullmatch(host := normalize_host(host)):
            return Origin(scheme, host, port)
    raise ApiError("the request's host or port is invalid")


def _build_session_headers(headers: Headers, kind: HostKind, session_origin: Origin) -> Headers:
    """Return the headers of an intercepted request for the session. Only an upstream gets the client's credentials."""
    if kind is HostKind.UPSTREAM:
        kept = [header for header in headers if header[0].lower() != b"host"]
    else:
        kept = [header for header in headers if _SIMULATOR_HEADER.fullmatch(header[0].lower())]
        kept.append((b"x-api-key", DUMMY_KEY.encode()))
    return [(b"host", session_origin.authority.encode()), *kept]


async def _read_body(client: HttpChannel) -> bytes:
    """Return the whole body of the current request."""
    if client.state.they_are_waiting_for_100_continue:
        await client.send_events(h11.InformationalResponse(status_code=100, headers=[]))
    body = bytearray()
    while isinstance(event := await client.receive_event(), h11.Data):
        body += event.data
        if len(body) > _MAX_BODY_BYTES:
            raise build_too_large_error(_MAX_BODY_BYTES)
    return bytes(body)


async def _send_error(client: HttpChannel, error: ApiError) -> None:
    """Send `error` in the Claude API's format, unless a response has started. The connection then has to be closed."""
    if client.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        return
    request_id = generate_id("req")
    envelope = ApiError(f"thinkbind: {error}", error.status).build_envelope(request_id)
    headers, body = encode_json_response(envelope, request_id)
    headers.append((b"connection", b"close"))
    if error.status == 407:
        headers.append((b"proxy-authenticate", b'Basic realm="thinkbind"'))
    await client.send_events(h11.Response(status_code=error.status, headers=headers))
    await client.send_events(h11.Data(body), h11.EndOfMessage())
    while client.state.their_state is h11.SEND_BODY:  # closing with unread input would reset the connection
        await client.receive_event()
