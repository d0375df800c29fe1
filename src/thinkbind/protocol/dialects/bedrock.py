"""Bedrock's InvokeModel dialect: Messages bodies, AWS errors and AWS event-stream framing."""

import re
from base64 import b64decode
from typing import Any

import msgspec

from thinkbind.protocol import eventstream, sse
from thinkbind.protocol.body import SHAPE_ERRORS, Json
from thinkbind.protocol.dialects.anthropic import Dialect
from thinkbind.protocol.dialects.converse_decoding import encode_messages_request
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.routes import Route

_PATH = re.compile(r"/model/(.+)/(invoke|invoke-with-response-stream|count-tokens)$")
# The value of `x-amzn-ErrorType`, from which AWS clients select the exception class and decide whether to retry.
_ERROR_TYPES = {
    401: b"AccessDeniedException",
    403: b"AccessDeniedException",
    404: b"ResourceNotFoundException",
    429: b"ThrottlingException",
    503: b"ServiceUnavailableException",
    504: b"ModelTimeoutException",
    529: b"ServiceUnavailableException",
}


class BedrockDialect(Dialect):
    """The codec of `/invoke`, `/invoke-with-response-stream` and `/count-tokens`."""

    stream_content_type = eventstream.CONTENT_TYPE.encode()

    def match_path(self, path: str) -> Route | None:
        """Return the route of an InvokeModel path."""
        if match := _PATH.search(path):
            return Route("bedrock", "bedrock", match[2] == "count-tokens", match[1], match[2].endswith("stream"))
        return None

    def is_own_stream(self, stream: bytes) -> bool:
        """Return whether `stream` starts with an AWS event-stream frame."""
        return eventstream.is_framed(stream)

    def unwrap_request(self, body: Any, route: Route) -> Any:
        """Return the Converse or InvokeModel request that a request to count tokens wraps."""
        if not route.counts_tokens:
            return body
        return body["input"].get("converse") or _extract_invoke_body(body, validate=False)

    def decode_request(self, raw_body: bytes, route: Route) -> bytes:
        """Return the Messages body, which a request to count tokens wraps in base64 or gives as a Converse request."""
        if not route.counts_tokens:
            return raw_body
        try:
            envelope = msgspec.json.decode(raw_body)
            if "converse" in envelope["input"]:
                return encode_messages_request(envelope["input"]["converse"])
            return _extract_invoke_body(envelope, validate=True)
        except SHAPE_ERRORS:
            raise ApiError(
                "input.invokeModel.body: a request body in base64 is required, or else input.converse"
            ) from None

    def encode_response(self, body: Json, route: Route) -> Json:
        """Return a message unchanged, and a token count under Bedrock's key."""
        return {"inputTokens": body["input_tokens"]} if route.counts_tokens else body

    def encode_error(self, error: ApiError, request_id: str) -> Json:
        """Return an AWS error body."""
        return {"message": error.message}

    def convert_status(self, status: int) -> int:
        """Return 503 for 529, which AWS clients would not retry, and any other `status` unchanged."""
        return 503 if status == 529 else status

    def build_headers(self, status: int, request_id: str) -> dict[bytes, bytes]:
        """Return AWS's request id header and, for an error `status`, its error type header."""
        headers = {b"x-amzn-requestid": request_id.encode()}
        if status >= 400:
            default_type = b"InternalServerException" if status >= 500 else b"ValidationException"
            headers[b"x-amzn-errortype"] = _ERROR_TYPES.get(status, default_type)
        return headers

    def encode_events(self, events: list[Json]) -> bytes:
        """Return one event-stream frame for each event."""
        return b"".join(map(eventstream.encode_event, events))

    def decode_stream(self, stream: bytes) -> Json | None:
        """Return the message or error in event-stream frames."""
        return sse.assemble_message(eventstream.decode_events(stream))


def _extract_invoke_body(envelope: Json, validate: bool) -> bytes:
    """Return the InvokeModel body of a request to count tokens. `validate` is passed to `b64decode`."""
    return b64decode(envelope["input"]["invokeModel"]["body"], validate=validate)
