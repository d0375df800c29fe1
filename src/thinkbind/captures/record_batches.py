"""Groups consecutive JSON records, so that each step of reading runs on many records before the next step starts.

The code of one step fits in the processor's caches, and that of all steps does not. That matters for records of a few
KB.
"""

from collections.abc import Iterable, Iterator

from thinkbind.captures.chunks import CHUNK_BYTES
from thinkbind.captures.records import DecodedRecord, JsonRecord, Record, UnreadableRecordError

_MAX_RECORD_COUNT = 100


def iter_record_batches(records: Iterable[Record]) -> Iterator[list[JsonRecord] | DecodedRecord]:
    """Yield `records` in order: each `JsonRecord` in a list, and any other alone.

    An exception of `records` is raised after the records before it have been yielded.
    """
    batch: list[JsonRecord] = []
    size_bytes = 0
    try:
        for record in records:
            if isinstance(record, JsonRecord):
                batch.append(record)
                size_bytes += len(record.text)
                if size_bytes < CHUNK_BYTES and len(batch) < _MAX_RECORD_COUNT:
                    continue
            if batch:
                yield batch
                batch = []
                size_bytes = 0
            if not isinstance(record, JsonRecord):
                yield record
    except (UnreadableRecordError, MemoryError):
        yield batch
        raise
    yield batch
