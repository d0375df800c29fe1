"""A CSV export of a table, with a header row and JSON text in its cells."""

import csv
import io
import json
import re
from collections.abc import Iterator

from thinkbind.captures.chunks import open_chunks
from thinkbind.captures.records import MAX_RECORD_BYTES, JsonRecord, Record, UnreadableRecordError

_HEADER = re.compile(rb'[\w. @",;\t-]+\r?\n')  # a column may have no name, as a data frame's index has
_DELIMITER = re.compile(r"[,;\t]")


def can_read(head: bytes) -> bool:
    """Return whether `head` starts with column names, and has a message's JSON in a quoted cell."""
    return bool(_HEADER.match(head)) and b'""role""' in head


def parse_records(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield each row as an object. Raises `UnreadableRecordError` for malformed CSV."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    file = io.TextIOWrapper(open_chunks(chunks), "utf-8-sig", newline="")
    line = 1
    try:
        header = next(text for text in file if text.strip())
        delimiter = match[0] if (match := _DELIMITER.search(header)) else ","
        rows = csv.DictReader(file, next(csv.reader([header], delimiter=delimiter)), delimiter=delimiter, strict=True)
        for row in rows:
            is_blank = not any(str(cell or "").strip() for cell in row.values())
            if not is_blank and (None in row or None in row.values()):
                yield UnreadableRecordError("the row and the header differ in their number of cells", line + 1)
            elif not is_blank:
                yield JsonRecord(line + 1, json.dumps({name: cell for name, cell in row.items() if cell}).encode())
            line = rows.line_num + 1
    except (csv.Error, UnicodeDecodeError):
        raise UnreadableRecordError(
            "not valid CSV in UTF-8; the rest was not read", line + 1, is_traffic=True
        ) from None
