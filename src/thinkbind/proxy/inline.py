"""Runs the interceptors that can replace or answer a proxied request."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from thinkbind.flow import Flow, FlowError, Interceptor, Response
from thinkbind.protocol import sse
from thinkbind.protocol.dialects import DIALECTS
from thinkbind.protocol.ids import generate_id
from thinkbind.proxy import flows
from thinkbind.server import http
from thinkbind.server.http import Headers
from thinkbind.server.messages.generation import InterceptorResponseError

T = TypeVar("T")


class InlineFlow:
    """Calls the hooks of `interceptor` for `flow`, whose whole `body` has been read.

    After `start_flow`, `headers` and `body` are the request to forward, and `local_response` has the status, headers
    and body to send instead if the hook answered. If the hook raises an exception, that is logged and the client's
    request is forwarded unchanged.
    """

    def __init__(self, interceptor: Interceptor, flow: Flow, headers: Headers, body: bytes) -> None:
        self.headers = self._client_headers = headers
        self.body = self._client_body = body
        self.local_response: tuple[int, Headers, bytes] | None = None
        self._interceptor = interceptor
        self._flow = flow
        self._decoded_client_body = flow.raw_body
        self._client_betas = flow.betas
        self._status: int | None = None
        self._response_headers: Headers = []
        self._response_body = bytearray()
        self._is_finished = False

    async def start_flow(self) -> None:
        """Call the `request` hook."""
        await self._call_hook(self._run_request_hook)

    async def prepare_retry(self, status: int, headers: Headers, body: bytes) -> bool:
        """Pass a refusal to the `retry` hook, and return whether `headers` and `body` are a request to send now."""

        def run_retry_hook(flow: Flow) -> bool:
            flows.set_response(flow, status, headers, body)
            is_retried = self._interceptor.retry(flow)
            flow.response = None
            flow.error = None
            self._update_request()
            return is_retried

        return not self._is_finished and bool(await self._call_hook(run_retry_hook))

    def add_headers(self, headers: Headers) -> Headers:
        """Return the response `headers` with those that the hooks added."""
        return http.merge_headers(headers, self._flow.added_headers) if self._flow.added_headers else headers

    def start_response(self, status: int, headers: Headers) -> None:
        """Store the status and the headers of the response."""
        self._status = status
        self._response_headers = headers

    def add_response_chunk(self, chunk: bytes) -> None:
        """Buffer part of the response body."""
        if not self._is_finished:
            self._response_body += chunk

    async def finish_flow(self) -> None:
        """Call the `response` hook with as much of the response as has arrived. Later calls have no effect."""
        if not self._is_finished:
            self._is_finished = True
            await self._call_hook(self._run_response_hook)

    async def _call_hook(self, run_hook: Callable[[Flow], T]) -> T | None:
        """Call `run_hook`. If it fails, report that to the `error` hook and call no more hooks for this flow."""
        try:
            if self._interceptor.may_block:
                # Without `shield`, a disconnect would cancel a hook that is still waiting for a thread.
                return await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, run_hook, self._flow))
            return run_hook(self._flow)
        except Exception as error:
            flows.log_interceptor_failure(error)
            self._is_finished = True
            self._flow.error = FlowError.INTERNAL_ERROR
            self._interceptor.error(self._flow)
            return None

    def _run_request_hook(self, flow: Flow) -> None:
        self._interceptor.request(flow)
        if flow.response:
            self.local_response = _encode_response(flow, flow.response)
        self._update_request()

    def _update_request(self) -> None:
        """Set `headers` and `body` to the client's, with the changes that the hooks made to the flow."""
        flow = self._flow
        headers = self._client_headers
        body = self._client_body
        if flow.betas != self._client_betas:
            headers = [header for header in headers if header[0] != b"anthropic-beta"]
            if flow.betas:
                headers.append((b"anthropic-beta", ",".join(sorted(flow.betas)).encode("latin-1")))
        if flow.raw_body != self._decoded_client_body:
            body = flow.raw_body
            headers = [header for header in headers if header[0] not in (b"content-encoding", b"transfer-encoding")]
            headers = http.merge_headers(headers, {b"content-length": b"%d" % len(body)})
        self.headers = headers
        self.body = body

    def _run_response_hook(self, flow: Flow) -> None:
        if not self.local_response:
            flows.set_response(flow, self._status, self._response_headers, bytes(self._response_body))
        self._interceptor.response(flow)
        if flow.error:
            self._interceptor.error(flow)


def _encode_response(flow: Flow, response: Response) -> tuple[int, Headers, bytes]:
    """Return the status, headers and body of a hook's `response` in the dialect of `flow`."""
    dialect = DIALECTS[flow.route.dialect]
    request_id = generate_id("req")
    extra_headers = {**dialect.build_headers(response.status or 500, request_id), **response.headers}
    if response.status != 200:
        error = InterceptorResponseError(response)
        headers, body = http.encode_json_response(dialect.encode_error(error, request_id), request_id)
        return dialect.convert_status(error.status), http.merge_headers(headers, extra_headers), body
    assert response.body, "a `request` hook set a response with status 200 and no body"
    if flow.is_stream_requested:
        headers = http.build_stream_headers(dialect.stream_content_type, request_id)
        body = dialect.encode_events(sse.build_events(response.body))
    else:
        headers, body = http.encode_json_response(dialect.encode_response(response.body, flow.route), request_id)
    return 200, http.merge_headers(headers, extra_headers), body
