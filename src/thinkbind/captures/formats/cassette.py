"""YAML cassettes: VCR.py and its variants, Ruby's and R's VCR, go-vcr, and httpmock."""

import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from thinkbind.captures.fields import find_request_id
from thinkbind.captures.records import HttpRecord, Record, UnreadableRecordError, get_field, join_chunks

_LIST_KEYS = ("http_interactions", "interactions")
_START_PATTERN = re.compile(rb"^(http_interactions|interactions|when):", re.MULTILINE)


def can_read(head: bytes) -> bool:
    """Return whether `head` has a top-level YAML key of a known cassette format."""
    return not head.startswith(b"{") and bool(_START_PATTERN.search(head))


def parse_records(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield each interaction as a record, in the order of `recorded_at`, and then any YAML error."""
    from thinkbind.captures.formats.yaml_data import iter_items

    interactions: list[tuple[int, Any]] = []
    errors = []
    try:
        for key, line, value in iter_items(bytes(join_chunks(chunks))):
            if key in _LIST_KEYS or (key is None and get_field(value, "request", "when", "then") is not None):
                interactions.append((line, value))
    except UnreadableRecordError as error:
        errors.append(error)
    with suppress(KeyError, TypeError, msgspec.ValidationError):  # keep file order unless all have a timestamp
        interactions = sorted(interactions, key=lambda item: msgspec.convert(item[1]["recorded_at"], datetime))
    for line, interaction in interactions:
        request = get_field(interaction, "request", "when")
        if isinstance(request, dict):
            yield build_record(line, request, get_field(interaction, "response", "then"), interaction)
        else:
            yield UnreadableRecordError("the interaction has no `request`", line)
    yield from errors


def build_record(line: int, request: Any, response: Any, interaction: Any = None) -> Record:
    """Return the record for a cassette's `request` and `response` mappings, which `interaction` holds."""
    status = get_field(response, "code", "status_code", "status")
    try:
        return HttpRecord(
            line,
            _extract_body(request),
            _extract_body(response),
            get_field(status, "code", "status_code") or status,
            get_field(request, "uri", "url", "path"),
            get_field(request, "headers", "header"),
            get_field(request, "method"),
            find_request_id(get_field(response, "headers", "header")),
            get_field(interaction, "recorded_at"),
            (interaction,),
        )
    except (ValueError, TypeError):
        return UnreadableRecordError("a body is not valid base64", line)


def _extract_body(http_message: Any) -> Any:
    """Return the body of a recorded request or response, from whichever field its recorder uses."""
    if (parsed := get_field(http_message, "parsed_body", "json_body")) is not None:
        return parsed
    body = get_field(http_message, "body", "content")
    if encoded := get_field(http_message, "body_base64") or get_field(body, "base64_string"):
        return b64decode(encoded)
    return get_field(body, "string", "content") if isinstance(body, dict) else body
