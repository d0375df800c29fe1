"""uvicorn's httptools protocol, with the limits and the connection handling that it lacks.

uvicorn builds each request's scope, frames each response and does the flow control. This module adds timeouts and a
header size limit, serves clients that half-close or offer an upgrade, and reports invalid HTTP in the API's format.
"""

import asyncio
import socket
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.ids import generate_id
from thinkbind.server.http import TRANSPORT_STATE_KEY, encode_json_response

IDLE_TIMEOUT_SECONDS = 75.0  # longer than the timeouts of clients and nginx, so that they close first
HEADER_TIMEOUT_SECONDS = 60.0
BODY_TIMEOUT_SECONDS = 600.0
TIMEOUT_CHECK_INTERVAL_SECONDS = 5.0
MAX_HEADER_BYTES = 2**20
_MAX_PIPELINED_REQUESTS = 8
_MAX_COALESCED_BYTES = 2**16
_RESET_CHECK_INTERVAL_SECONDS = 0.05


class ClientTransport:
    """Wraps a client's transport for uvicorn. It coalesces writes, and can defer the close until an upload ends."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self.is_receiving_body = False
        self.is_lingering = False  # only the write side is closed, and input is discarded
        self.pending_request_count = 0  # requests whose headers have arrived and whose response is incomplete
        self.response_head: bytes | None = None  # the status line and headers of the response in progress
        self._buffer: list[bytes] = []
        self._buffered_bytes = 0
        self._written_bytes = 0
        self._skip_bytes = 0  # at the start of the next write, because `send_probe` has sent them

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    @property
    def sent_bytes(self) -> int:
        """The number of bytes that the operating system has accepted."""
        return self._written_bytes - self._transport.get_write_buffer_size()

    def write(self, data: bytes) -> None:
        """Send `data` in the next iteration of the event loop, so that headers and body take one system call."""
        if self.response_head is None and not data.startswith(b"HTTP/1.1 100 "):
            self.response_head = data
        self._append(data[self._skip_bytes :])
        self._skip_bytes = 0

    def send_probe(self) -> None:
        """Send one byte that does not change the pending response.

        It is the first byte of the status line, or a leading zero of the next chunk size. A body with a
        Content-Length has no such byte, so its next write is the probe.
        """
        if self.response_head is None:
            self._append(b"H")
            self._skip_bytes = 1
        elif b"\r\ntransfer-encoding: chunked\r\n" in self.response_head:
            self._append(b"0")

    def resume_reading(self) -> None:
        """Resume reading, unless too many pipelined requests are queued."""
        if self.pending_request_count <= _MAX_PIPELINED_REQUESTS and not self._transport.is_closing():
            self._transport.resume_reading()

    def is_closing(self) -> bool:
        """Return whether writing has ended."""
        return self.is_lingering or self._transport.is_closing()

    def close(self) -> None:
        """Close the connection, or only its write side while a request body is arriving.

        Closing with unread input sends a TCP reset, which can destroy the response (RFC 9112, section 9.6).
        """
        self._flush()
        if not self.is_receiving_body:
            self._transport.close()
        elif not self.is_closing():
            self.is_lingering = True
            self._transport.write_eof()
            self._transport.resume_reading()

    def close_without_lingering(self) -> None:
        """Close the connection once the written data has been sent."""
        self.is_receiving_body = False
        self.close()

    def _append(self, data: bytes) -> None:
        if not self._buffer:
            self._loop.call_soon(self._flush)
        self._buffer.append(data)
        self._buffered_bytes += len(data)
        if self._buffered_bytes > _MAX_COALESCED_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._buffer and not self.is_closing():
            self._written_bytes += self._buffered_bytes
            self._transport.write(b"".join(self._buffer))
        self._buffer = []
        self._buffered_bytes = 0


class HttpProtocol(HttpToolsProtocol):
    """The protocol of one client connection."""

    _request_count = 0
    _header_bytes = 0  # received since the last complete headers or body chunk, so trailers count too
    _is_receiving_headers = True
    _is_input_ended = False  # after EOF or invalid HTTP
    _is_probe_sent = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Wrap `transport`, publish it in the state of each request's scope, and start the timeout checks."""
        self.access_log = False  # the option of the same name would reconfigure a logger of the whole process
        self._client = ClientTransport(transport)
        self.app_state = {**self.app_state, TRANSPORT_STATE_KEY: self._client}
        super().connection_made(cast(asyncio.Transport, self._client))
        self._check_timeout(None, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        """Stop the timeout checks, and resolve `ClientTransport.closed`."""
        self._timeout_timer.cancel()
        self._client.is_receiving_body = False
        self._client.closed.set_result(None)
        super().connection_lost(exc)

    def shutdown(self) -> None:
        """Close the connection if no response is pending, and otherwise after the response."""
        super().shutdown()
        if self._client.is_lingering:
            self._client.close_without_lingering()

    # Parsing.

    def data_received(self, data: bytes | memoryview) -> None:
        """Parse `data`. Unlike the base method, this keeps the body of a request that offers an upgrade."""
        if self._is_input_ended or self._client.is_lingering:
            return
        self._header_bytes += len(data)
        try:
            while data:
                data = self._parse_until_upgrade(data)
        except httptools.HttpParserError as error:
            # For an exception in a callback, such as an invalid URL or Host header, the context has the cause.
            cause = error.__context__ if isinstance(error.__context__, httptools.HttpParserError) else error
            self._reject_request(f"The request is not valid HTTP: {cause}")
        else:
            if self._header_bytes > MAX_HEADER_BYTES:
                self._reject_request(f"The request's headers are larger than {MAX_HEADER_BYTES >> 20} MB")

    def on_message_begin(self) -> None:
        """Start the header timeout."""
        self._is_receiving_headers = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        """Store a header. Trailers are ignored."""
        if self._is_receiving_headers:
            super().on_header(name, value.rstrip(b" \t"))  # uvicorn 0.54, the last for Python 3.10, does not strip

    def on_headers_complete(self) -> None:
        """Start or queue the request, unless it offers an upgrade and has to be parsed again."""
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._request_count += 1
            self._header_bytes = 0
            self._is_receiving_headers = False
            self._client.is_receiving_body = True
            self._client.pending_request_count += 1
            if self._client.pending_request_count > _MAX_PIPELINED_REQUESTS:
                self._client.pause_reading()

    def on_body(self, body: bytes) -> None:
        """Pass `body` to the request."""
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        """End the request's body."""
        if self._client.is_receiving_body:
            self._client.is_receiving_body = False
            super().on_message_complete()

    def on_response_complete(self) -> None:
        """Start the next pipelined request, or close the connection if none can arrive."""
        self._client.pending_request_count -= 1
        self._client.response_head = None
        if self._is_input_ended and not self._has_unanswered_request():
            self._client.close_without_lingering()
        elif self._client.pending_request_count == _MAX_PIPELINED_REQUESTS:
            self._client.resume_reading()
        super().on_response_complete()

    def timeout_keep_alive_handler(self) -> None:
        """Do nothing, because `_check_timeout` closes idle connections."""

    def _parse_until_upgrade(self, data: bytes | memoryview) -> bytes | memoryview:
        """Parse `data`, and return what follows the headers of a request that offers an upgrade.

        Java's client offers HTTP/2 by default. llhttp does not parse the body of such a request, so a new parser gets
        the same headers without `Upgrade`.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            body_offset = upgrade.args[0]
        else:
            return b""
        method = self.parser.get_method()
        if method == b"CONNECT":
            raise httptools.HttpParserError("CONNECT is not supported")
        lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([*lines, b"\r\n"]))
        return memoryview(data)[body_offset:]

    def _reject_request(self, message: str) -> None:
        """Send a 400 and close the connection. If earlier requests are unanswered, close after their responses."""
        self._is_input_ended = True
        if self._has_unanswered_request():
            return
        was_answered_early = self._client.is_receiving_body and not self._client.pending_request_count
        if self._client.response_head is None and not was_answered_early:
            request_id = generate_id("req")
            headers, body = encode_json_response(ApiError(message).build_envelope(request_id), request_id)
            lines = [b"HTTP/1.1 400 Bad Request", *map(b": ".join, headers), b"connection: close", b"", body]
            self._client.write(b"\r\n".join(lines))
        self._client.close_without_lingering()

    def _has_unanswered_request(self) -> bool:
        """Return whether a completely received request still needs its response."""
        return self._client.pending_request_count > int(self._client.is_receiving_body)

    # Half-closed connections.

    def eof_received(self) -> bool:  # type: ignore[override]
        """Keep the connection open if a response is pending, and find out whether the client is still reading.

        A half-close and a full close both arrive as a FIN, but only a closed socket answers data with a TCP reset.
        """
        self._is_input_ended = True
        if self._client.is_lingering or not self._has_unanswered_request():
            self._client.close_without_lingering()
        elif not self._is_probe_sent:  # uvloop reports EOF again whenever reading is resumed
            self._is_probe_sent = True
            self._client.send_probe()
            self.loop.call_later(_RESET_CHECK_INTERVAL_SECONDS, self._abort_if_reset)
        return True

    def _abort_if_reset(self) -> None:
        """Poll the socket's error, since the event loop does not watch a socket after its end of input."""
        if self._client.is_closing():
            return
        if self._client.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._client.abort()
        else:
            self.loop.call_later(_RESET_CHECK_INTERVAL_SECONDS, self._abort_if_reset)

    # Timeouts. One periodic timer for each connection costs less than several timers for each request.

    def _get_timeout(self) -> float | None:
        """Return the timeout in seconds for the current state (headers, body, idle), or None while the handler runs."""
        if self._client.is_receiving_body or self._client.get_write_buffer_size():
            return BODY_TIMEOUT_SECONDS
        if self._client.pending_request_count:
            return None
        return HEADER_TIMEOUT_SECONDS if self._is_receiving_headers else IDLE_TIMEOUT_SECONDS

    def _check_timeout(self, previous_state: object, elapsed_seconds: float) -> None:
        """Abort the connection if its state has not changed for longer than its timeout."""
        timeout = self._get_timeout()
        state = (self._request_count, timeout, self._client.sent_bytes)
        elapsed_seconds = elapsed_seconds + TIMEOUT_CHECK_INTERVAL_SECONDS if state == previous_state else 0
        self._timeout_timer = self.loop.call_later(
            TIMEOUT_CHECK_INTERVAL_SECONDS, self._check_timeout, state, elapsed_seconds
        )
        if timeout is not None and elapsed_seconds >= timeout:
            self._client.abort()
