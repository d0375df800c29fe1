"""Recognizes the records of message batches, and joins each batch request with its result."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from thinkbind.captures.bodies import decompress_body, parse_json
from thinkbind.captures.records import HttpRecord, UnreadableRecordError, get_field, get_list
from thinkbind.flow import Flow

_BATCH_URL = re.compile(r"/messages/batches(?:/([^/?]+)/results)?/?(?:\?|$)")


class BatchRequest(NamedTuple):
    """An item of a batch creation request."""

    batch_id: str | None  # None if the record does not show it
    custom_id: str
    body: Any


class BatchResult(NamedTuple):
    """A line of a batch's results."""

    batch_id: str | None
    custom_id: str
    response: Any  # a message or an error; None if the request was canceled or expired


def is_batch_record(record: HttpRecord) -> bool:
    """Return whether `record` has the URL or the items of a batch."""
    if isinstance(record.url, str) and _BATCH_URL.search(record.url):
        return True
    return any(map(_is_batch_item, get_list(get_field(record.request, "requests")) or [record.request]))


def extract_batch_items(record: HttpRecord) -> list[BatchRequest | BatchResult] | None:
    """Return the batch requests or results in `record`, or None if it has none. Raises `UnreadableRecordError`."""
    if not record.url:
        items = get_field(record.request, "requests")
        items = items if isinstance(items, list) else [record.request]
        if not any(map(_is_batch_item, items)):
            return None
        return [_parse_item(item, get_field(record.response, "id")) for item in items]
    if not (match := _BATCH_URL.search(record.url)):
        return None
    if match[1]:
        is_failure = record.status and not str(record.status).startswith("2")
        return None if is_failure else [_parse_item(item, match[1]) for item in _parse_result_lines(record.response)]
    if str(record.method or ("POST" if record.request else "GET")).upper() != "POST":
        return None
    if not isinstance(items := get_field(parse_json(record.request), "requests"), list):
        raise UnreadableRecordError("the batch has no `requests` list")
    batch_id = get_field(parse_json(decompress_body(record.response) or None), "id")
    return [_parse_item(item, batch_id) for item in items]


def _is_batch_item(item: Any) -> bool:
    has_body = get_field(get_field(item, "params"), "messages") or get_field(get_field(item, "result"), "type")
    return bool(has_body and get_field(item, "custom_id"))


def _parse_result_lines(response: Any) -> list[Any]:
    if isinstance(response, str | bytes):
        return [parse_json(line) for line in decompress_body(response).splitlines() if line.strip()]
    return response if isinstance(response, list) else [response] if response else []


def _parse_item(item: Any, batch_id: Any) -> BatchRequest | BatchResult:
    if not _is_batch_item(item):
        raise UnreadableRecordError("a batch item needs `custom_id`, and `params.messages` or `result.type`")
    batch_id = batch_id if isinstance(batch_id, str) else None
    if "params" in item:
        return BatchRequest(batch_id, str(item["custom_id"]), item["params"])
    return BatchResult(batch_id, str(item["custom_id"]), get_field(item["result"], "message", "error"))


class BatchIndex:
    """Holds batch requests and results until all files are read, because they may be in any order."""

    def __init__(self) -> None:
        self._flows: defaultdict[str, list[tuple[str | None, Flow]]] = defaultdict(list)
        self._results: defaultdict[str, list[tuple[BatchResult, str]]] = defaultdict(list)

    def add_request(self, request: BatchRequest, flow: Flow) -> None:
        """Store the `flow` of a parsed batch request."""
        self._flows[request.custom_id].append((request.batch_id, flow))

    def add_result(self, result: BatchResult, location: str) -> None:
        """Store `result`, unless it was downloaded before."""
        results = self._results[result.custom_id]
        if not (result.response and any(other.response == result.response for other, _ in results)):
            results.append((result, location))

    def pop_exchanges(self) -> Iterator[tuple[Flow, Any]]:
        """Yield the flow of each request with its response, or with None if no result is certain to be its own.

        A `custom_id` is unique only within a batch. Without both batch ids, it must occur once on each side.
        """
        for custom_id, flows in self._flows.items():
            results = self._results[custom_id]
            is_unique = len(flows) == len(results) == 1
            for batch_id, flow in flows:
                for index, (result, _) in enumerate(results):
                    if batch_id == result.batch_id if batch_id and result.batch_id else is_unique:
                        del results[index]
                        yield flow, result.response
                        break
                else:
                    yield flow, None
        self._flows.clear()

    def list_unmatched_locations(self) -> list[str]:
        """Return the location of each result with a response that `pop_exchanges` has not yielded."""
        return [location for results in self._results.values() for result, location in results if result.response]
