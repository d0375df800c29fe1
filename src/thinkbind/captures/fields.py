"""Finds a record's fields by key or dotted path: its owner, timestamp, request id and headers."""

import re
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

import msgspec

from thinkbind.binding.canonical import compute_digest
from thinkbind.captures.bodies import expand_json
from thinkbind.captures.records import HttpRecord, get_field

TIMESTAMP_FIELDS = ("timestamp", "ts", "time", "@timestamp", "start_time", "startTime", "created_at", "logged_at")
REQUEST_ID_FIELDS = ("request_id", "requestId")
# The members of an envelope in which loggers store the user's own labels.
LABEL_CONTAINERS = (
    "metadata",
    "attributes",
    "tags",
    "labels",
    "resource",
    "extra",
    "attrs",
    "requestMetadata",
    "requester_metadata",
    "spend_logs_metadata",
    "requester_custom_headers",
    "request_tags",
)
_SCALAR_TYPES = (str, int, float)
_MAX_CONTAINER_DEPTH = 2
_MAX_LABEL_LENGTH = 200
_MAX_UNIX_SECONDS = 1e11  # a larger number is in milliseconds, microseconds or nanoseconds
_CREDENTIAL_FIELD = re.compile(r"(authorization|api[-_]?key|cookie|token|secret|password)$", re.IGNORECASE)
_TAG_SEPARATOR = re.compile(r"\s*[:=]\s*")
_UTC_SUFFIX = re.compile(r" ?UTC$| (?=[+-]\d)")


def find_path(value: Any, path: str) -> Any:
    """Return the member of `value` at the dotted `path`, or None. Keys may contain dots, and JSON text is parsed."""
    value = expand_json(value)
    if isinstance(value, list):
        value = dict(_list_item_pairs(value))
    if not isinstance(value, dict):
        return None
    if (member := value.get(path)) is not None:
        return member
    for separator in re.finditer(r"\.", path):
        if (key := path[: separator.start()]) in value:
            member = find_path(value[key], path[separator.end() :])
            if member is not None:
                return member
    return None


def _list_item_pairs(items: list[Any]) -> list[tuple[str, Any]]:
    """Return each item by its index, and also each tag of the form `key:value` or `key=value` by its key."""
    tags = (_TAG_SEPARATOR.split(item, 1) for item in items if isinstance(item, str))
    return [(str(index), item) for index, item in enumerate(items)] + [(tag[0], tag[1]) for tag in tags if tag[1:]]


def find_owner(record: HttpRecord, field: str) -> str:
    """Return the value of `field` in the envelopes, the request or the headers of `record`, or an empty string."""
    for container in (*record.envelopes, record.request):
        if owner := _find_label(container, field, _MAX_CONTAINER_DEPTH):
            break
    else:
        owner = format_label(next(iter(list_header_values(record.headers, field.lower())), None))
    return compute_digest(owner.encode()).hex()[:12] if owner and _CREDENTIAL_FIELD.search(field) else owner


def _find_label(container: Any, field: str, depth: int) -> str:
    container = expand_json(container)
    if label := format_label(get_field(container, field) or find_path(container, field)):
        return label
    if depth and isinstance(container, dict):
        for name in LABEL_CONTAINERS:
            if container.get(name) and (label := _find_label(container[name], field, depth - 1)):
                return label
    return ""


def format_label(value: Any) -> str:
    """Return a scalar `value` as valid UTF-8 text of bounded length, and any other value as an empty string."""
    text = str(value)[:_MAX_LABEL_LENGTH] if isinstance(value, _SCALAR_TYPES) else ""
    return text if text.isascii() else text.encode(errors="replace").decode()


def parse_timestamp(value: Any) -> float | None:
    """Return the Unix seconds of an ISO 8601 time or a Unix time, or None. A time without a zone is taken as UTC."""
    if isinstance(value, str):
        try:
            value = msgspec.convert(value, datetime) if "-" in value else float(value)
        except (ValueError, msgspec.ValidationError):
            with suppress(ValueError, msgspec.ValidationError):
                value = msgspec.convert(_UTC_SUFFIX.sub("", value).replace(",", "."), datetime)
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=timezone.utc)).timestamp()
    if type(value) not in (int, float) or not 0 < value < _MAX_UNIX_SECONDS * 1e9:
        return None
    while value >= _MAX_UNIX_SECONDS:
        value /= 1000
    return float(value)


def find_time_and_id(record: HttpRecord) -> tuple[float | None, str]:
    """Return the Unix time and the request id of `record`, from its own fields or else from its envelopes."""
    timestamp = record.timestamp
    request_id = record.request_id
    for envelope in record.envelopes:
        timestamp = timestamp or get_field(envelope, *TIMESTAMP_FIELDS)
        request_id = request_id or get_field(envelope, *REQUEST_ID_FIELDS)
    return parse_time_and_id(timestamp, request_id)


def parse_time_and_id(timestamp: Any, request_id: Any) -> tuple[float | None, str]:
    """Return the Unix time of a recorded `timestamp` and the text of a recorded `request_id`. Either may be missing."""
    return parse_timestamp(timestamp) if timestamp else None, format_label(request_id) if request_id else ""


def find_reply_id(response_body: Any) -> str:
    """Return the id that stands for a request in its decoded `response_body`, or an empty string."""
    return format_label(get_field(response_body, "request_id", "id"))


def find_request_id(response_headers: Any) -> str | None:
    """Return the request id in `response_headers`, or None."""
    names = ("request-id", "llm_provider-request-id", "x-amzn-requestid", "x-request-id")
    return next((value for name in names for value in list_header_values(response_headers, name)), None)


def list_header_values(headers: Any, header_name: str) -> list[str]:
    """Return the ASCII values of the header with the lowercase `header_name`. See `HttpRecord.headers`."""
    if not headers:
        return []
    if isinstance(headers, list):
        pairs = [(get_field(header, "name"), get_field(header, "value")) for header in headers]
    else:
        pairs = list(headers.items()) if isinstance(headers, dict) else []
    matching = (value for name, value in pairs if isinstance(name, str) and name.lower() == header_name)
    values = (item for value in matching for item in (value if isinstance(value, list) else [value]))
    texts = (value.decode("latin-1") if isinstance(value, bytes) else value for value in values)
    return [text for text in texts if isinstance(text, str) and text.isascii()]
