"""Builds a `Flow` from the bytes of a proxied request and its response."""

import json
import logging
import re
import traceback
from contextlib import suppress

from thinkbind.captures import bodies
from thinkbind.captures.compression import ZLIB_MAGIC_NUMBERS, decode_content_encoding
from thinkbind.captures.records import UnreadableRecordError
from thinkbind.flow import Flow, FlowError, Response
from thinkbind.protocol.routes import Route
from thinkbind.proxy.tenant_id import compute_tenant_id
from thinkbind.server.http import Headers, index_headers, parse_beta_header

_REQUEST_ID = re.compile(rb"[\w-]{1,80}")
_log = logging.getLogger("thinkbind")


def build_flow(route: Route, path: str, header_list: Headers, body: bytes) -> Flow:
    """Return the flow of a request. A `body` that is compressed with gzip or deflate is decompressed."""
    if body.startswith(ZLIB_MAGIC_NUMBERS):
        with suppress(UnreadableRecordError):
            body = json.dumps(bodies.parse_json(body)).encode()
    headers = index_headers(header_list)
    return Flow(
        route=route,
        raw_body=body,
        betas=parse_beta_header(headers),
        path=path,
        headers=headers,
        tenant_id=compute_tenant_id(headers),
    )


def set_response(flow: Flow, status: int | None, headers: Headers, body: bytes) -> None:
    """Set `flow.response` from the bytes of a response, and `flow.error` if `body` cannot be decoded."""
    response = flow.response = Response(status, None, dict(headers))
    request_id = response.headers.get(b"request-id") or response.headers.get(b"x-amzn-requestid", b"")
    flow.request_id = request_id.decode() if _REQUEST_ID.fullmatch(request_id) else ""
    try:
        encoding = response.headers.get(b"content-encoding", b"")
        response.body = bodies.decode_response(decode_content_encoding(body, encoding))
    except UnreadableRecordError:
        if status in (200, 400):  # with another status, the body may be a gateway's error page
            flow.error = flow.error or FlowError.INVALID_RESPONSE


def has_final_event(chunk: bytes) -> bool:
    """Return whether `chunk` holds a stream's last event. A client may send its next request as soon as it has that."""
    return b"message_stop\n" in chunk or b"message_stop\r" in chunk


def log_interceptor_failure(error: Exception) -> None:
    """Log the type and the source location of `error`. Its message is omitted, since it may quote a prompt."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    extra = {"fields": {"event": "analysis_failed"}}
    _log.error("%s in %s, line %s", type(error).__name__, frame.filename, frame.lineno, extra=extra)
