"""Bedrock's Converse dialect, which is converted to and from the Messages format."""

import re

from thinkbind.protocol import eventstream
from thinkbind.protocol.body import Json, decode_json
from thinkbind.protocol.dialects import converse_decoding as decoding
from thinkbind.protocol.dialects.anthropic import ResponseEncoder
from thinkbind.protocol.dialects.bedrock import BedrockDialect
from thinkbind.protocol.dialects.converse_assembly import assemble_response
from thinkbind.protocol.dialects.converse_encoding import ConverseEncoder, parse_response_field_paths
from thinkbind.protocol.routes import Route

_BLOCK_KEYS = frozenset({"text", "reasoningContent", "toolUse", "toolResult", "image", "document", "guardContent"})
_PATH = re.compile(r"/model/(.+)/converse(-stream)?$")


class ConverseDialect(BedrockDialect):
    """The codec of `/converse` and `/converse-stream`."""

    has_messages_body = False

    def match_path(self, path: str) -> Route | None:
        """Return the route of a Converse path."""
        match = _PATH.search(path)
        return Route("converse", "converse", model=match[1], stream=bool(match[2])) if match else None

    def match_request(self, body: Json, route: Route) -> Route | None:
        """Return a Converse route if the first content block has no `type`, and one key that names a Converse block."""
        try:
            first_block = body["messages"][0]["content"][0]
        except (LookupError, TypeError):
            return None
        if isinstance(first_block, dict) and len(first_block) == 1 and first_block.keys() <= _BLOCK_KEYS:
            return route._replace(platform="converse", dialect="converse")
        return None

    def is_own_response(self, body: Json) -> bool:
        """Return whether `body` has the `output` field of a Converse response, or was converted by thinkbind 0.1."""
        return "output" in body or decoding.is_partly_converted_response(body)

    def is_own_stream(self, stream: bytes) -> bool:
        """Return whether the first frame of `stream` is a `messageStart` event."""
        event_type, _ = next(eventstream.iter_frames(stream), ("", None))
        return event_type == "messageStart"

    def convert_request(self, body: Json) -> Json:
        """Return the Messages body for a recorded request. The server records a request after it has converted it."""
        return body if decoding.is_converted_request(body) else decoding.convert_request(body)

    def convert_response(self, body: Json) -> Json:
        """Return the message in a Converse response."""
        return decoding.convert_response(body)

    def decode_request(self, raw_body: bytes, route: Route) -> bytes:
        """Return the Messages body that is equivalent to the Converse `raw_body`."""
        return decoding.encode_messages_request(decode_json(raw_body, Json))

    def create_encoder(self, raw_body: bytes) -> ResponseEncoder:
        """Return an encoder that measures the latency from now, and returns the fields that `raw_body` asks for."""
        return ConverseEncoder(parse_response_field_paths(raw_body))

    def encode_response(self, body: Json, route: Route) -> Json:
        """Return the Converse response for a message."""
        return ConverseEncoder().encode_response(body, route)

    def encode_events(self, events: list[Json]) -> bytes:
        """Return the ConverseStream frames for the `events` of a whole message."""
        return ConverseEncoder().encode_events(events)

    def decode_stream(self, stream: bytes) -> Json | None:
        """Return the message in a ConverseStream response."""
        return self.convert_response(assemble_response(eventstream.iter_frames(stream)))
