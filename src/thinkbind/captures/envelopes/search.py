"""Finds the exchanges in a JSON value: in a known envelope at any depth, at the user's fields, or by content."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from thinkbind.captures import fields, requests
from thinkbind.captures.bodies import expand_json
from thinkbind.captures.detection import has_traffic
from thinkbind.captures.envelopes import ENVELOPES
from thinkbind.captures.messages.building import convert_sdk_arguments
from thinkbind.captures.options import ReaderOptions
from thinkbind.captures.payloads import parse_payload
from thinkbind.captures.records import (
    UNKNOWN_FORM_MESSAGE,
    DecodedRecord,
    HttpRecord,
    Location,
    UnreadableRecordError,
    get_field,
    get_list,
)
from thinkbind.protocol.body import SHAPE_ERRORS, Json

_MAX_DEPTH = 8
# Without one of these, an object with `messages` is a program's state, and not a request.
_REQUEST_FIELDS = ("model", "max_tokens", "anthropic_version", "modelId", "inferenceConfig", "toolConfig")
_COLUMN_FIELDS = ("messages", "system", "tools", "thinking")
_URL_FIELDS = ("url", "uri", "path")
_STATUS_FIELDS = ("status_code", "statusCode", "http_status", "response_status", "status")
_HEADER_FIELDS = ("request_headers", "requestHeaders", "headers")
_RESPONSE_START = re.compile(r'\{.*?"(assistant"|msg_)', re.DOTALL)
_STREAM_STARTS = ("event:", "data:")
_TEXT_MARKERS = ("messages", "content", "BodyS3Path", '"error"')


class _Match(NamedTuple):
    value: Any
    path: str
    parents: tuple[Json, ...]  # innermost first


def find_records(value: Json, location: Location, options: ReaderOptions) -> list[DecodedRecord] | None:
    """Return the exchanges in `value`, or None if it has no known envelope and no request.

    Raises `UnreadableRecordError` if the request or the response is ambiguous.
    """
    search = _Search(location, options)
    if options.request_field:
        request = expand_json(fields.find_path(value, options.request_field))
        if request is None and has_traffic(value):
            raise UnreadableRecordError(
                f"--request-field {options.request_field}: the record has no such field", is_traffic=True
            )
        if request is None:
            return None
        parent = expand_json(fields.find_path(value, options.request_field.rpartition(".")[0]))
        search.requests.append(_Match(request, options.request_field, (parent, value) if parent else (value,)))
    return search.search_record(value, (), 0)


class _Search:
    """Collects the requests, the responses and the decoded envelopes in one record."""

    def __init__(self, location: Location, options: ReaderOptions) -> None:
        self.requests: list[_Match] = []
        self._responses: list[_Match] = []
        self._corrupt_response: str | None = None
        self._records: list[DecodedRecord] | None = None
        self._location = location
        self._options = options

    def search_record(self, value: Any, parents: tuple[Json, ...], depth: int) -> list[DecodedRecord] | None:
        """Return the exchanges in the record `value`, which is inside `parents`."""
        self._visit_value(value, "", parents, depth)
        if not self.requests:
            return self._records
        if field := self._options.response_field:
            response = fields.find_path(value, field)
            self._responses = [match for match in self._responses if match.path == field] or [
                _Match(response, field, ())
            ]
        request = _select_match(self.requests, "--request-field")
        # An unrecognized `response` is passed on, so that any thinking in it is reported as unreadable.
        unrecognized = _Match(
            self._corrupt_response or _find_nearest(request.parents or (request.value,), ("response",)), "", ()
        )
        response = _select_match(self._responses or [unrecognized], "--response-field")
        return [*(self._records or ()), _build_record(self._location.line, request, response)]

    def _visit_value(self, value: Any, path: str, parents: tuple[Json, ...], depth: int) -> None:
        if isinstance(value, str):
            value = _parse_text(value)
            if isinstance(value, str) and _RESPONSE_START.match(value) and '"messages"' not in value:
                self._corrupt_response = value
        if _is_response(value):
            self._responses.append(_Match(value, path, parents))
        elif depth > _MAX_DEPTH:
            return
        elif isinstance(value, dict):
            self._visit_object(value, path, parents, depth)
        elif isinstance(value, list):
            self._visit_array(value, path, parents, depth)

    def _visit_object(self, value: Json, path: str, parents: tuple[Json, ...], depth: int) -> None:
        is_request_given = bool(self._options.request_field)
        if not is_request_given and (envelope := next((item for item in ENVELOPES if item.can_decode(value)), None)):
            self._add_records(_decode_envelope(envelope.decode_records(value, self._location), (value, *parents)))
            return
        names = list(value)
        if _is_request(value):
            if not is_request_given:
                self.requests.append(_Match(value, path, parents))
            names = [name for name in names if name not in ("messages", "system", "tools")]
        for name in names:
            if isinstance(value[name], str | dict | list):
                self._visit_value(value[name], f"{path}.{name}" if path else name, (value, *parents), depth + 1)

    def _visit_array(self, items: list[Any], path: str, parents: tuple[Json, ...], depth: int) -> None:
        """Search each item as a record of its own, as in a log shipper's batch. A single item is part of this one."""
        if len(items) == 1:
            self._visit_value(items[0], f"{path}.0", parents, depth + 1)
        elif not self._options.request_field:
            results = [_Search(self._location, self._options).search_record(item, parents, depth + 1) for item in items]
            if all(records is None for records in results):
                return
            for item, records in zip(items, results, strict=True):
                if records is None and has_traffic(item):
                    records = [UnreadableRecordError(UNKNOWN_FORM_MESSAGE, is_traffic=True)]
                self._add_records(records or ())

    def _add_records(self, records: Iterable[DecodedRecord]) -> None:
        self._records = self._records or []
        self._records += records


def _decode_envelope(records: Iterator[DecodedRecord], envelopes: tuple[Json, ...]) -> Iterator[DecodedRecord]:
    """Yield `records` with the objects around them, and then the error that ends them, if there is one."""
    try:
        for record in records:
            yield record._replace(envelopes=record.envelopes + envelopes) if isinstance(record, HttpRecord) else record
    except UnreadableRecordError as error:
        yield error
    except SHAPE_ERRORS:
        yield UnreadableRecordError(
            "the record's envelope or messages are malformed", is_traffic=has_traffic(envelopes[0])
        )


def _parse_text(text: str) -> Any:
    """Return the value that `text` holds as JSON or after a log prefix, or else `text`."""
    if text.startswith(_STREAM_STARTS) or not any(marker in text for marker in _TEXT_MARKERS):
        return text
    value = expand_json(text)
    return (parse_payload(text) or text) if value is text else value


def _is_request(value: Json) -> bool:
    messages = expand_json(value.get("messages"))
    return bool(get_list(messages) and get_field(messages[0], "role") and get_field(value, *_REQUEST_FIELDS))


def _is_response(value: Any) -> bool:
    """Return whether `value` is a message, an error, a Converse or chat response, or a stream as text or as a list."""
    if isinstance(value, str):
        return value.startswith(_STREAM_STARTS) and "message_start" in value
    if isinstance(value, list):
        return any(get_field(event, "type") == "message_start" for event in value[:2])
    if not isinstance(value, dict) or "messages" in value or "request" in value:
        return False
    if isinstance(value.get("content"), list):
        return value.get("type") == "message" or value.get("role") == "assistant" or "stop_reason" in value
    is_error = value.get("type") == "error" and isinstance(value.get("error"), dict)
    return is_error or "choices" in value or ("stopReason" in value and "output" in value)


def _select_match(matches: list[_Match], option_name: str) -> _Match:
    """Return the only distinct value among `matches`. A stream is ignored if its assembled message is there too."""
    matches = [match for match in matches if isinstance(match.value, dict)] or matches
    if other := next((match for match in matches if match.value != matches[0].value), None):
        paths = " and ".join(f"`{fields.format_label(match.path) or '.'}`" for match in (matches[0], other))
        raise UnreadableRecordError(
            f"the record has different bodies at {paths}; choose one with {option_name}", is_traffic=True
        )
    return matches[0]


def _build_record(line: int, request: _Match, response: _Match) -> HttpRecord:
    """Return the record for `request` and `response`, with the HTTP details from the objects around them."""
    body = request.value
    headers = _find_nearest(request.parents or (body,), _HEADER_FIELDS)
    if isinstance(body, dict):
        # In a table, the request's own fields may be columns of JSON text.
        body, sdk_headers = convert_sdk_arguments(
            body
            | {
                name: _expand_column(body[name])
                for name in _COLUMN_FIELDS
                if name in body and isinstance(body.get("messages"), str)
            }
        )
        headers = expand_json(headers) or sdk_headers
        body["model"] = (
            body.get("model") or _find_nearest((body, *request.parents), ("model", "modelId", "model_id")) or ""
        )
    # An outer URL may be the log shipper's own, so it counts only if it has a Messages path.
    urls = [get_field(parent, *_URL_FIELDS) for parent in request.parents or (request.value,)]
    url = next(
        filter(requests.is_messages_api_url, urls), get_field((*request.parents, request.value)[0], "url", "uri")
    )
    statuses = (
        get_field(parent, name)
        for parent in (*response.parents, *request.parents, request.value)
        for name in _STATUS_FIELDS
    )
    return HttpRecord(
        line,
        body,
        response.value,
        next((status for status in statuses if str(status).isdecimal()), None),
        url,
        headers,
        get_field((*request.parents, request.value)[0], "method"),
        request_id=fields.find_request_id(_find_nearest(response.parents, ("response_headers", "headers"))),
        envelopes=request.parents,
    )


def _expand_column(value: Any) -> Any:
    """Return the objects in the JSON text `value`. A system prompt that is other JSON stays text."""
    expanded = expand_json(value)
    items = expanded if isinstance(expanded, list) else [expanded]
    return expanded if all(get_field(item, "role", "text", "input_schema", "type") for item in items) else value


def _find_nearest(parents: tuple[Json, ...], names: tuple[str, ...]) -> Any:
    return next((member for parent in parents if (member := get_field(parent, *names)) is not None), None)
