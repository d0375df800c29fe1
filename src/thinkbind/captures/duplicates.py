"""Selects one span for each call, when a file has several."""

from collections import OrderedDict
from collections.abc import Hashable

from thinkbind.binding.canonical import compute_digest
from thinkbind.captures import limitations
from thinkbind.captures.detection import serialize_value
from thinkbind.captures.records import HttpRecord, get_field

_WINDOW_SIZE = 256  # the spans of one call end at almost the same time, so they are close to each other in a file


class SpanWindow:
    """Holds the latest span records of one stream, so that a more complete record of a call can replace another."""

    def __init__(self) -> None:
        self._records: OrderedDict[Hashable, HttpRecord] = OrderedDict()
        self._provisional_keys: dict[bytes, list[Hashable]] = {}  # by the digest of the request

    def add_record(self, record: HttpRecord) -> list[HttpRecord]:
        """Store `record`, and return the record that leaves the window, if there is one."""
        reply_id = get_field(record.response, "id")
        key: Hashable = (
            (reply_id, len(record.request["messages"])) if reply_id and isinstance(reply_id, str) else object()
        )
        if record.is_provisional:
            self._provisional_keys.setdefault(_compute_request_digest(record), []).append(key)
        elif self._provisional_keys:
            self._remove_provisional_record(record)
        earlier = self._records.get(key)
        if earlier and earlier.signature_scope == record.signature_scope and earlier.request != record.request:
            key = object()  # a mock repeats its reply id
        elif earlier:
            best = min(earlier, record, key=_rank_record)
            record = best._replace(request_id=earlier.request_id or record.request_id)
        self._records[key] = record
        if len(self._records) <= _WINDOW_SIZE:
            return []
        oldest = self._records.popitem(last=False)[1]
        if oldest.is_provisional:
            self._remove_provisional_record(oldest)
        return [oldest]

    def pop_records(self) -> list[HttpRecord]:
        """Remove and return all records."""
        records = list(self._records.values())
        self._records.clear()
        self._provisional_keys.clear()
        return records

    def _remove_provisional_record(self, record: HttpRecord) -> None:
        """Remove the oldest provisional record that has the request of `record`."""
        if keys := self._provisional_keys.get(digest := _compute_request_digest(record)):
            self._records.pop(keys.pop(0), None)
            if not keys:
                del self._provisional_keys[digest]


def _compute_request_digest(record: HttpRecord) -> bytes:
    return compute_digest(serialize_value(record.request))


def _rank_record(record: HttpRecord) -> tuple[bool, int, str]:
    """Return a sort key that puts the most complete record first, and prefers the same library for every call."""
    return (
        limitations.TOOLS in record.limitations,
        len(record.limitations - {limitations.SIGNATURES}),
        record.signature_scope,
    )
