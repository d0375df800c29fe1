"""Parses a line of thinkbind's capture format, or a bare request body, without decoding a resent history again."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeAlias

import msgspec

from thinkbind.binding.history import EMPTY_HISTORY, ParsedRequest
from thinkbind.captures import fields, requests
from thinkbind.captures.bodies import has_unsigned_thinking, is_plain_message
from thinkbind.captures.log_parser import LogParser
from thinkbind.captures.records import HttpRecord, JsonRecord
from thinkbind.captures.writer import is_newer_version
from thinkbind.flow import Flow
from thinkbind.protocol.body import DECODE_ERRORS, THINKING_TYPES, RequestBody
from thinkbind.protocol.dialects import DIALECTS
from thinkbind.protocol.errors import ApiError

# The flow of a request, its recorded status and its recorded response.
ParsedLine: TypeAlias = tuple[Flow, int | None, Any]

_ENVELOPE_FIELDS = ("metadata", "headers", "url", "status", "response")


class _LabeledBody(RequestBody, kw_only=True, omit_defaults=True, gc=False):
    metadata: Any = None


class _CaptureLine(_LabeledBody, kw_only=True):
    request: _LabeledBody | None = None
    headers: Any = None
    status: int | None = None
    response: Any = None
    url: str | None = None
    version: Any = None


class PlainLine(_CaptureLine, kw_only=True):
    """The static type of a line that `decode_plain_line` returns. It has no instances."""

    request: _LabeledBody


class CaptureLineParser:
    """The fast path for JSON records. It decodes only the envelope fields that are needed to find `group_by`."""

    def __init__(self, parser: LogParser, group_by: str | None) -> None:
        label_keys = ["url", "headers"]
        if group_by:
            parts = group_by.split(".")
            label_keys += [*fields.LABEL_CONTAINERS, *(".".join(parts[: count + 1]) for count in range(len(parts)))]
        # An arbitrary key is not a valid attribute name, so each gets a generated one.
        keys = dict.fromkeys([*fields.TIMESTAMP_FIELDS, *fields.REQUEST_ID_FIELDS, *label_keys])
        new_names = {
            key: f"field_{index}"
            for index, key in enumerate(keys)
            if key not in _CaptureLine.__struct_fields__ and key.isprintable() and not set(key) & set('"\\')
        }
        line_type = msgspec.defstruct(
            "_Line",
            [(name, Any, None) for name in new_names.values()],
            bases=(_CaptureLine,),
            rename={name: key for key, name in new_names.items()},
            kw_only=True,
        )
        names = new_names | {key: key for key in _ENVELOPE_FIELDS}
        self._decode_line: Callable[[bytes], Any] = msgspec.json.Decoder(line_type).decode
        self._label_keys = [key for key in dict.fromkeys(label_keys) if key in names]
        self._get_labels = attrgetter(*map(names.__getitem__, self._label_keys))
        self._get_timestamps = attrgetter(*map(names.__getitem__, fields.TIMESTAMP_FIELDS))
        self._get_request_ids = attrgetter(*map(names.__getitem__, fields.REQUEST_ID_FIELDS))
        self._parser = parser
        self._group_by = group_by

    def parse_line(self, record: JsonRecord) -> ParsedLine | None:
        """Return the exchange in `record`, or None if it needs the general path."""
        try:
            line, request = self._parser.parse_embedded(record.text, self._decode_line, _get_messages_body)
        except ApiError:
            return None
        if request is None or not (line.url or _is_claude_request(request, line.response)):
            return None
        if line.response is None and (b"stop_reason" in record.text or b'"run_type"' in record.text):
            return None  # the reply is in another field
        flow = self._build_flow(line, request)
        flow.line = record.line
        flow.timestamp, flow.request_id = self.find_time_and_id(line, record)
        return flow, line.status, line.response

    def decode_plain_line(self, text: bytes) -> PlainLine | None:
        """Return the decoded `text` if it has a `request`, and a complete message as its `response`, or None."""
        try:
            line: PlainLine = self._decode_line(text)
        except DECODE_ERRORS:
            return None
        is_plain = (
            line.request and line.request.messages and line.status in (None, 200) and is_plain_message(line.response)
        )
        return line if is_plain and not has_unsigned_thinking(line.response["content"]) else None

    def encode_settings(self, line: PlainLine) -> bytes:
        """Return all of `line` that `parse_settings` depends on. Its `request` must have no `messages`."""
        return msgspec.json.encode((self._get_labels(line), line.version, line.request))

    def parse_settings(self, line: PlainLine) -> Flow | None:
        """Return the flow of `line` without its messages, time and id, or None if it needs the general path.

        Raises `ApiError` if its system prompt or its tools are malformed.
        """
        body = _get_messages_body(line)
        return None if body is None else self._build_flow(line, self._parser.build_request(body, EMPTY_HISTORY))

    def find_time_and_id(self, line: _CaptureLine, record: JsonRecord) -> tuple[float | None, str]:
        """Return the Unix time and the request id in `line`, which is the decoded `record`."""
        timestamp = next(filter(None, self._get_timestamps(line)), record.timestamp)
        request_id = next(filter(None, self._get_request_ids(line)), None)
        return fields.parse_time_and_id(timestamp, request_id)

    def _build_flow(self, line: _CaptureLine, request: ParsedRequest) -> Flow:
        body = line.request or line
        labels = {"model": body.model, "metadata": body.metadata}
        envelope = dict(zip(self._label_keys, self._get_labels(line), strict=True), request=labels)
        envelope["version"] = line.version if line.request else None
        route = requests.parse_url_route(line.url)
        assert route
        record = HttpRecord(0, labels, url=line.url, headers=line.headers, envelopes=(envelope,))
        return requests.build_flow(route, record, request, self._group_by)


def _get_messages_body(line: _CaptureLine) -> RequestBody | None:
    """Return the request body of `line` if it is in the Messages format and in no other envelope, or None."""
    response = line.response
    if isinstance(response, dict) and not (line.request and requests.is_response_body(response)):
        return None
    if line.request and is_newer_version(line.version):
        return None
    route = requests.parse_url_route(line.url)
    return (line.request or line) if route and DIALECTS[route.dialect].has_messages_body else None


def _is_claude_request(request: ParsedRequest, response: Any) -> bool:
    """Return whether a request without a URL is certainly for Claude. Other APIs also have a `messages` field."""
    if isinstance(response, dict) and response.get("type") == "message":
        return True
    if any(block.kind in THINKING_TYPES for node in request.history.iter_backward() for block in node.message.blocks):
        return True
    body = request.body
    is_thinking_request = "claude" in body.model and body.thinking and request.history.first_message.role == "user"
    return bool(is_thinking_request) and not isinstance(response, dict)
