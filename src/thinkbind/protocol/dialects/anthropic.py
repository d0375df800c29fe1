"""The Claude API's dialect. It is the Messages format itself, so it is the base class of the other dialects."""

import re
from typing import Any, Protocol

from thinkbind.protocol import sse
from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.routes import Route

_PATH = re.compile(r"(/anthropic)?(?:/v1)?/messages(/count_tokens)?/?$")
_STREAM_START = re.compile(rb"\s*(event|data|id|retry|):")


class ResponseEncoder(Protocol):
    """Encodes the response to one request. It may keep state between the calls for one stream."""

    def encode_response(self, body: Json, route: Route) -> Json:
        """Return the response body for a message or a token count."""

    def encode_events(self, events: list[Json]) -> bytes:
        """Return the bytes of a streamed response for the next Messages `events`."""


class Dialect:
    """Converts between one HTTP format and the Messages format."""

    stream_content_type = b"text/event-stream; charset=utf-8"
    has_messages_body = True  # False if `convert_request` has to translate a request body

    def match_path(self, path: str) -> Route | None:
        """Return the route of `path` if it is an endpoint of this dialect."""
        if match := _PATH.search(path):
            return Route("mantle" if match[1] else "anthropic", counts_tokens=bool(match[2]))
        return None

    def match_request(self, body: Json, route: Route) -> Route | None:
        """Return `route` with this dialect and its platform, if the shape of `body` alone identifies the dialect."""
        return None

    def is_own_response(self, body: Json) -> bool:
        """Return whether the shape of the response `body` alone identifies this dialect."""
        return False

    def is_own_stream(self, stream: bytes) -> bool:
        """Return whether `stream` starts with this dialect's framing."""
        return bool(_STREAM_START.match(stream))

    def unwrap_request(self, body: Any, route: Route) -> Any:
        """Return the request inside the envelope `body`, as JSON bytes or parsed, or `body` if there is no envelope.

        Raises one of `SHAPE_ERRORS` if the envelope is malformed.
        """
        return body

    def convert_request(self, body: Json) -> Json:
        """Return a parsed request `body` in the Messages format. Raises `ApiError` if it is not in this dialect."""
        return body

    def convert_response(self, body: Json) -> Json:
        """Return a parsed response `body` in the Messages format. Raises one of `SHAPE_ERRORS` if it is malformed."""
        return body

    def decode_request(self, raw_body: bytes, route: Route) -> bytes:
        """Return a request body in the Messages format. Raises `ApiError` if `raw_body` is not in this dialect."""
        return raw_body

    def create_encoder(self, raw_body: bytes) -> ResponseEncoder:
        """Return the encoder of the response to the request `raw_body`. Raises `ApiError` if that is malformed."""
        return self

    def encode_response(self, body: Json, route: Route) -> Json:
        """Return the response body for a message or a token count."""
        return body

    def encode_error(self, error: ApiError, request_id: str) -> Json:
        """Return the response body for `error`."""
        return error.build_envelope(request_id)

    def convert_status(self, status: int) -> int:
        """Return the HTTP status that this dialect has for the Claude API's `status`."""
        return status

    def build_headers(self, status: int, request_id: str) -> dict[bytes, bytes]:
        """Return the headers that this dialect adds to a response. `status` is the Claude API's."""
        return {}

    def encode_events(self, events: list[Json]) -> bytes:
        """Return the bytes of a streamed response for Messages `events`."""
        return b"".join(map(sse.encode_event, events))

    def decode_stream(self, stream: bytes) -> Json | None:
        """Return the message or error in a streamed response. A truncated stream gives its complete blocks."""
        return sse.assemble_message(sse.decode_events(stream))
