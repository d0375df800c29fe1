"""Reads a byte range of an uncompressed JSON Lines file, so that several processes can share one large file."""

from collections.abc import Iterator
from contextlib import suppress

from thinkbind.captures import formats
from thinkbind.captures.chunks import CHUNK_BYTES
from thinkbind.captures.containers import convert_read_errors, open_input
from thinkbind.captures.detection import is_source_or_documentation
from thinkbind.captures.records import UnreadableRecordError
from thinkbind.captures.sources import InputFile, InputKind


def can_read_ranges(file: InputFile) -> bool:
    """Return whether `file` is seekable JSON Lines, judging by its start."""
    if file.size_bytes and file.kind is not InputKind.EXCLUDED:
        with suppress(UnreadableRecordError), convert_read_errors(), open_input(file) as source:
            head = source.read(formats.HEAD_BYTES)
            is_text = head.startswith(b"{") and b"\0" not in head  # a tar archive starts with a file name
            is_log = is_text and not is_source_or_documentation(file.name, head)
            return is_log and formats.detect_parser(head) is formats.lines.parse_records
    return False


class LineRange:
    """The whole lines of `file` that start in `byte_range`. The last range of a file includes later additions."""

    def __init__(self, file: InputFile, byte_range: range) -> None:
        self.trailing_break_count = 0  # the line breaks after the last line that is not blank
        self.is_last = byte_range.stop == file.size_bytes
        self._file = file
        self._byte_range = byte_range

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the lines in chunks. Raises `UnreadableRecordError`."""
        start, stop = self._byte_range.start, self._byte_range.stop
        # A line starts in the range if the line break before it is at an offset from `start - 1` to `stop - 2`.
        offset = max(0, start - 1)
        is_inside = not start
        with convert_read_errors(), open_input(self._file) as source:
            source.seek(offset)
            while chunk := source.read(CHUNK_BYTES):
                end = 0 if self.is_last else chunk.find(b"\n", max(0, stop - 1 - offset)) + 1
                offset += len(chunk)
                chunk = chunk[:end] if end else chunk
                if not is_inside:
                    _, line_break, chunk = chunk.partition(b"\n")
                    is_inside = bool(line_break)
                self._count_trailing_breaks(chunk)
                yield chunk
                if end:
                    return

    def _count_trailing_breaks(self, chunk: bytes) -> None:
        if content_length := len(chunk.rstrip()):
            self.trailing_break_count = 0
        self.trailing_break_count += chunk.count(b"\n", content_length)
