"""LangChain's YAML cassettes, in which the lists `requests` and `responses` correspond by index."""

import re
from collections.abc import Iterator

from thinkbind.captures.formats.cassette import build_record
from thinkbind.captures.records import Record, UnreadableRecordError, join_chunks

_START_PATTERN = re.compile(rb"^(requests|responses):\s*-", re.MULTILINE)


def can_read(head: bytes) -> bool:
    """Return whether `head` has a top-level YAML list named `requests` or `responses`."""
    return not head.startswith(b"{") and bool(_START_PATTERN.search(head))


def parse_records(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield a record for each request. Raises `UnreadableRecordError` if the lists differ in length."""
    from thinkbind.captures.formats.yaml_data import iter_items

    items = list(iter_items(bytes(join_chunks(chunks))))
    requests = [item for item in items if item.key == "requests"]
    responses = [item for item in items if item.key == "responses"]
    if len(requests) != len(responses):
        raise UnreadableRecordError(f"the cassette has {len(requests)} requests but {len(responses)} responses")
    for request, response in zip(requests, responses, strict=True):
        yield build_record(request.line, request.value, response.value)
