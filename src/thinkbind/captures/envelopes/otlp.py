"""OpenTelemetry spans and log records: OTLP JSON, and the console exporter's output. `spans` interprets each."""

from collections.abc import Iterator
from typing import Any

from thinkbind.captures.envelopes.spans import Span, decode_span
from thinkbind.captures.records import HttpRecord, Location, UnreadableRecordError, get_dict, get_field, get_list
from thinkbind.protocol.body import SHAPE_ERRORS, Json

# The key of the resources, of their scopes, and of a scope's items.
_SIGNALS = (("resourceSpans", "scopeSpans", "spans"), ("resourceLogs", "scopeLogs", "logRecords"))
_CONVENTION_PREFIXES = ("gen_ai.", "openinference.", "langfuse.observation.")
_SPAN_ID_FIELDS = ("context", "span_id", "spanId")
_ERROR_STATUSES = (2, "STATUS_CODE_ERROR", "ERROR")


def can_decode(value: Json) -> bool:
    """Return whether `value` is an OTLP export request, or one span with a mapping of attributes."""
    if "resourceSpans" in value or "resourceLogs" in value:
        return True
    if "request" in value or value.keys().isdisjoint(_SPAN_ID_FIELDS):
        return False
    return any(name.startswith(_CONVENTION_PREFIXES) for name in get_dict(value.get("attributes")))


def decode_records(value: Json, location: Location) -> Iterator[HttpRecord | UnreadableRecordError]:
    """Yield the exchange of each span of a Claude call, or an error for that span."""
    for item, scope_name, resource in _iter_items(value):
        span = _build_span(item, scope_name, location.line)
        try:
            if record := decode_span(span):
                timestamp = get_field(item, "startTimeUnixNano", "timeUnixNano", "start_time", "timestamp")
                envelopes = (*record.envelopes, span.attributes, {"name": item.get("name"), "resource": resource})
                span_id = None if get_field(record.response, "id") else get_field(item, "spanId", "span_id")
                yield record._replace(request_id=record.request_id or span_id, timestamp=timestamp, envelopes=envelopes)
        except UnreadableRecordError as error:
            yield UnreadableRecordError(error.message, is_traffic=True)
        except SHAPE_ERRORS:
            yield UnreadableRecordError("the span's messages are malformed", is_traffic=True)


def _iter_items(value: Json) -> Iterator[tuple[Json, str, Json]]:
    """Yield each span or log record, with the name of its scope and the attributes of its resource."""
    if "attributes" in value:
        yield value, "", _decode_attributes(value.get("resource"))
    for resources_key, scopes_key, items_key in _SIGNALS:
        for resource in get_list(value.get(resources_key)):
            attributes = _decode_attributes(resource.get("resource"))
            for scope in get_list(resource.get(scopes_key)):
                for item in get_list(scope.get(items_key)):
                    yield item, get_field(scope.get("scope"), "name") or "", attributes


def _build_span(item: Json, scope_name: str, line: int) -> Span:
    attributes: Json = {}
    for holder in (*get_list(item.get("events")), item):
        attributes |= _decode_attributes(holder)
    if body := item.get("body"):
        attributes["body"] = _decode_value(body) if isinstance(body, dict) else body
    status = item.get("status")
    error = None
    if get_field(status, "code", "status_code") in _ERROR_STATUSES:
        error = attributes.get("exception.message") or get_field(status, "message", "description") or "error"
    return Span(line, scope_name, attributes, error)


def _decode_attributes(holder: Any) -> Json:
    attributes = get_field(holder, "attributes")
    return attributes if isinstance(attributes, dict) else _decode_pairs(attributes)


def _decode_pairs(pairs: Any) -> Json:
    return {pair.get("key", ""): _decode_value(pair.get("value")) for pair in get_list(pairs)}


def _decode_value(value: Any) -> Any:
    """Return the plain form of an OTLP `AnyValue`."""
    for kind, member in get_dict(value).items():
        if kind == "arrayValue":
            return [*map(_decode_value, get_list(member.get("values")))]
        if kind == "kvlistValue":
            return _decode_pairs(member.get("values"))
        return int(member) if kind == "intValue" else member
    return None
