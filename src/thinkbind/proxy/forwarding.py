"""The proxy's ASGI application. It streams requests and responses, and changes only hop-by-hop headers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from thinkbind.captures.requests import parse_url_route
from thinkbind.flow import Interceptor, InterceptorChain
from thinkbind.protocol.body import MAX_REQUEST_BYTES
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.routes import Route
from thinkbind.proxy.flows import has_final_event
from thinkbind.proxy.inline import InlineFlow
from thinkbind.proxy.upstream import Upstream, UpstreamError, UpstreamResponse
from thinkbind.proxy.worker import AnalysisWorker, FlowBuffer
from thinkbind.server import http
from thinkbind.server.http import ClientDisconnectedError, Headers, Receive, Scope, Send

_HOP_BY_HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer upgrade".split()
)
_FRAMING_HEADERS = frozenset({b"content-length", b"transfer-encoding"})
_OMITTED_REQUEST_HEADERS = _HOP_BY_HOP_HEADERS | {b"host"}
_OMITTED_RESPONSE_HEADERS = _HOP_BY_HOP_HEADERS | {b"transfer-encoding"}  # uvicorn frames the body again
_REFUSAL_STATUSES = (400, 422)  # gateways built on FastAPI refuse an unknown role or field with 422
_MAX_REFUSAL_BYTES = 2**22  # such an error may quote the request
_RESPONSE_TAIL_BYTES = 16
_log = logging.getLogger("thinkbind")


class Proxy:
    """An ASGI application that forwards every request to `upstream`, and passes Messages traffic to `worker`.

    With `inline_interceptors`, the body of a Messages request is read whole, and their `request` hooks can replace or
    answer it. `worker` then gets the replaced request. Their `response` hooks run before the client has the end of
    the response. Their hooks run on the event loop, unless one of them sets `may_block`.
    """

    def __init__(
        self, upstream: Upstream, worker: AnalysisWorker, inline_interceptors: Sequence[Interceptor] = ()
    ) -> None:
        self._upstream = upstream
        self._worker = worker
        self._inline_interceptor = InterceptorChain(inline_interceptors) if inline_interceptors else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one request, or the lifespan."""
        if scope["type"] == "lifespan":
            await http.run_lifespan(self._manage_resources(), receive, send)
            return
        request = _ProxiedRequest(scope, receive, send, self._worker)
        try:
            with http.cancel_on_disconnect(scope):
                await request.read_request(self._inline_interceptor)
                await request.send_response(self._upstream)
        except ApiError as error:
            await request.send_error(error)
        except UpstreamError as error:
            _log.warning("%s", error, extra={"fields": {"event": "upstream_failed"}})
            await request.send_error(ApiError(f"thinkbind proxy: {error}", error.status))
        except ClientDisconnectedError:
            pass
        finally:
            await request.finish_flows()

    @asynccontextmanager
    async def _manage_resources(self) -> AsyncIterator[None]:
        """Start the worker on entry. Close the upstream's connections and stop the worker on exit."""
        self._worker.start()
        yield
        await self._upstream.close()
        await asyncio.to_thread(self._worker.stop)


class _ProxiedRequest:
    """One request and its response. Both can be in progress at once, since an upstream may respond early."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, worker: AnalysisWorker) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._worker = worker
        self._route: Route | None = None
        self._headers: Headers = scope["headers"]
        self._first_chunk: tuple[bytes, bool] | None = None  # read but not yet forwarded; and whether more follow
        self._inline_flow: InlineFlow | None = None
        self._flow_buffer: FlowBuffer | None = None
        self._response_tail = b""  # the last event's name may be split between two chunks
        self._is_response_started = False

    async def read_request(self, inline_interceptor: Interceptor | None) -> None:
        """Read the first chunk of the body, or all of it for `inline_interceptor`, before using a connection."""
        if not self._scope["raw_path"].startswith(b"/"):
            raise ApiError("thinkbind proxy: the request's path must start with a slash")
        path = self._scope["path"]
        route = self._route = parse_url_route(path) if self._scope["method"] == "POST" else None
        if route and inline_interceptor:
            body = await http.read_body(self._receive, dict(self._headers), MAX_REQUEST_BYTES)
            flow = self._worker.build_flow(route, path, self._headers, body)
            self._inline_flow = InlineFlow(inline_interceptor, flow, self._headers, body)
            await self._inline_flow.start_flow()
            self._start_inline_attempt(self._inline_flow)
        else:
            self._start_flow_buffer()
            self._first_chunk = await self._read_chunk()

    async def send_response(self, upstream: Upstream) -> None:
        """Send an inline interceptor's response, or forward the request and stream the upstream's response."""
        if self._inline_flow and self._inline_flow.local_response:
            status, headers, body = self._inline_flow.local_response
            await self._start_response(status, headers)
            await self._send_chunk(body, is_last=True)
            return
        scope = self._scope
        is_retried = True
        while is_retried:
            headers = _filter_headers(self._headers, _OMITTED_REQUEST_HEADERS)
            read_chunk = None if _FRAMING_HEADERS.isdisjoint(dict(headers)) else self._read_chunk
            response = await upstream.send_request(
                scope["method"], scope["raw_path"], scope["query_string"], headers, read_chunk
            )
            try:
                is_retried = await self._forward_response(response)
            finally:
                response.close()

    async def send_error(self, error: ApiError) -> None:
        """Send `error`. If the response has started, close the connection, so that the client sees it truncated."""
        if self._is_response_started:
            await self.finish_flows()
            await http.close_connection(self._scope)
        else:
            for flow in self._list_flows():
                flow.start_response(error.status, [])
            await http.send_error(self._send, error)

    async def finish_flows(self) -> None:
        """Pass the response to the interceptors, if that has not happened yet."""
        if self._flow_buffer:
            self._flow_buffer.finish_flow()
        if self._inline_flow:
            await self._inline_flow.finish_flow()

    def _list_flows(self) -> list[InlineFlow | FlowBuffer]:
        """Return the objects that get a copy of the response."""
        return [flow for flow in (self._inline_flow, self._flow_buffer) if flow]

    def _start_flow_buffer(self) -> None:
        if self._route:
            self._flow_buffer = FlowBuffer(self._worker, self._route, self._scope["path"], self._headers)

    def _start_inline_attempt(self, inline_flow: InlineFlow) -> None:
        """Make the current request of `inline_flow` the one to forward and to analyze."""
        self._headers = inline_flow.headers
        self._first_chunk = (inline_flow.body, False)
        self._start_flow_buffer()
        assert self._flow_buffer
        self._flow_buffer.add_request_chunk(inline_flow.body, is_last=True)

    async def _forward_response(self, response: UpstreamResponse) -> bool:
        """Stream `response` to the client. Return True, and send nothing, if a `retry` hook replaced the request."""
        chunk = b""
        is_last = False
        if (inline_flow := self._inline_flow) and response.status in _REFUSAL_STATUSES:
            while not is_last and len(chunk) < _MAX_REFUSAL_BYTES:
                part, is_last = await response.read_chunk()
                chunk += part
            if is_last and await inline_flow.prepare_retry(response.status, response.headers, chunk):
                assert self._flow_buffer
                self._flow_buffer.start_response(response.status, response.headers)
                self._flow_buffer.add_response_chunk(chunk)
                self._flow_buffer.finish_flow()
                self._start_inline_attempt(inline_flow)
                return True
        await self._start_response(response.status, response.headers)
        if chunk or is_last:
            await self._send_chunk(chunk, is_last)
        while not is_last:
            chunk, is_last = await response.read_chunk()
            await self._send_chunk(chunk, is_last)
        return False

    async def _read_chunk(self) -> tuple[bytes, bool]:
        if first_chunk := self._first_chunk:
            self._first_chunk = None
            return first_chunk
        chunk, has_more = await http.read_chunk(self._receive)
        if self._flow_buffer:
            self._flow_buffer.add_request_chunk(chunk, is_last=not has_more)
        return chunk, has_more

    async def _start_response(self, status: int, headers: Headers) -> None:
        self._is_response_started = True
        for flow in self._list_flows():
            flow.start_response(status, headers)
        omitted = _OMITTED_RESPONSE_HEADERS | _FRAMING_HEADERS if status in (204, 304) else _OMITTED_RESPONSE_HEADERS
        headers = _filter_headers(headers, omitted)
        await http.start_response(
            self._send, status, self._inline_flow.add_headers(headers) if self._inline_flow else headers
        )

    async def _send_chunk(self, chunk: bytes, is_last: bool) -> None:
        if self._flow_buffer:
            self._flow_buffer.add_response_chunk(chunk)
            if self._inline_flow:
                self._inline_flow.add_response_chunk(chunk)
            recent_bytes = self._response_tail + chunk
            self._response_tail = recent_bytes[-_RESPONSE_TAIL_BYTES:]
            if is_last or has_final_event(recent_bytes):
                await self.finish_flows()
        await http.send_chunk(self._send, chunk, is_last)


def _filter_headers(headers: Headers, omitted_names: frozenset[bytes]) -> Headers:
    """Return `headers` without `omitted_names`, and without the headers that `Connection` lists."""
    for name, value in headers:
        if name == b"connection" and value.lower() != b"keep-alive":
            # Without its framing header, a body would be parsed as the next message.
            omitted_names |= {token.strip() for token in value.lower().split(b",")} - _FRAMING_HEADERS
    return [header for header in headers if header[0] not in omitted_names]
