"""Reads capture files into flows, and accounts for every file and record that gives none."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain, groupby, takewhile
from typing import Any, Protocol

from thinkbind.analysis.report import Problem
from thinkbind.captures.chunks import peek_chunks
from thinkbind.captures.containers import Stream, iter_streams
from thinkbind.captures.detection import TrafficScanner, has_capture_name, is_source_or_documentation
from thinkbind.captures.duplicates import SpanWindow
from thinkbind.captures.flows import FlowProducer
from thinkbind.captures.formats import lines, read_records
from thinkbind.captures.log_parser import LogParser
from thinkbind.captures.options import ReaderOptions
from thinkbind.captures.ranges import LineRange
from thinkbind.captures.record_batches import iter_record_batches
from thinkbind.captures.records import (
    TOO_LARGE_MESSAGE,
    UNKNOWN_FORM_MESSAGE,
    HttpRecord,
    JsonRecord,
    Record,
    UnreadableRecordError,
)
from thinkbind.captures.sources import InputFile, InputKind
from thinkbind.captures.summary import ReadSummary
from thinkbind.captures.threads import ThreadExpander
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Interceptor

_HEAD_BYTES = 64
_MAX_PROBLEMS = 1000  # in one file
_MAX_PAUSED_BYTES = 4 * 2**20  # a paused reader keeps its last records in memory
_QUOTED_VALUE = re.compile(r"(?<=Invalid )(enum )?value .*", re.DOTALL)


class LineShortcut(Protocol):
    """Consumes some JSON records in batches, with the same effect as if the interceptor had received their flows."""

    def parse_lines(self, records: Sequence[JsonRecord], source: str) -> Sequence[Any]:
        """Return each of the `records` of the file `source` parsed for `add_lines`, or None if it needs a flow."""

    def add_lines(self, parsed_lines: Sequence[Any]) -> None:
        """Add consecutive results of `parse_lines`."""


class CaptureReader:
    """Passes each recorded exchange to `interceptor.response`, unless `shortcut` takes it.

    `on_progress` is called with the size in bytes of each chunk that is read. `summary` accounts for the rest.
    """

    def __init__(
        self,
        parser: LogParser,
        interceptor: Interceptor,
        on_progress: Callable[[int], object] = lambda size: None,
        options: ReaderOptions | None = None,
        shortcut: LineShortcut | None = None,
    ) -> None:
        self._shortcut = shortcut
        self._options = options or ReaderOptions()
        self._producer = FlowProducer(parser, interceptor, self._options)
        self._on_progress = on_progress
        self.summary = self._producer.summary

    def read_file(self, file: InputFile) -> bool:
        """Read all records of `file`, and return whether it holds Messages traffic, readable or not.

        Raises `ThinkbindError` if it is a capture of a newer version.
        """
        batch_sizes = self.iter_file_batches(file)
        while True:
            try:
                next(batch_sizes)
            except StopIteration as stop:
                return bool(stop.value)

    def iter_file_batches(self, file: InputFile) -> Generator[int, None, bool]:
        """Do what `read_file` does, and yield the size of each batch of records after which the caller may pause."""
        has_traffic = False
        problem_count = len(self.summary.problems)
        skipped_names = []
        for stream in () if file.kind is InputKind.EXCLUDED else iter_streams(file, self._on_progress):
            reader = _StreamReader(
                stream, self._producer, self._shortcut, file.kind is InputKind.CAPTURE and stream.name == file.name
            )
            errors = yield from reader.read_stream()
            self.summary.problems += [_build_problem(stream.name, error) for error in errors]
            self.summary.skipped_record_count += reader.skipped_record_count
            has_traffic |= reader.has_traffic
            if not (errors or reader.has_traffic):
                skipped_names.append(stream.name)
        # An archive that is skipped entirely is listed once, and not by its members.
        self.summary.skipped_files += (
            skipped_names if has_traffic or len(self.summary.problems) > problem_count else [file.name]
        )
        return has_traffic

    def iter_range_batches(self, file: InputFile, byte_range: range) -> Iterator[int]:
        """Read the lines that start in `byte_range` of a file for which `can_read_ranges` is true, with pauses.

        Line numbers are relative to the range. The result is valid only if `can_combine_ranges` says so.
        """
        summary = self.summary
        line_range = LineRange(file, byte_range)
        reader = _StreamReader(
            Stream(file.name, line_range.iter_chunks()), self._producer, self._shortcut, is_capture=True
        )
        try:
            errors = yield from reader.read_independent_lines()
        except ThinkbindError:  # its line number would be wrong
            errors = None
        summary.problems += [_build_problem(file.name, error) for error in errors or ()]
        summary.skipped_record_count += reader.skipped_record_count
        summary.line_count = reader.last_line - 1 + line_range.trailing_break_count
        final_messages = (
            (TOO_LARGE_MESSAGE,) if line_range.is_last else (TOO_LARGE_MESSAGE, lines.TRUNCATED_LINE_MESSAGE)
        )
        summary.needs_whole_file = errors is None or any(error.message.startswith(final_messages) for error in errors)

    def flush_batches(self) -> None:
        """Pass on the batch requests with their results. Call it after all files that hold either."""
        for flow, error in self._producer.flush_batches():
            error.line = flow.line
            self.summary.problems.append(_build_problem(flow.source, error))


def can_combine_ranges(summaries: Sequence[ReadSummary]) -> bool:
    """Return whether reading the ranges of a file, with these `summaries`, was equivalent to reading it whole."""
    if sum(len(summary.problems) for summary in summaries) >= _MAX_PROBLEMS:
        return False
    return not any(
        summary.needs_whole_file or summary.has_batches or summary.omitted_locations for summary in summaries
    )


class _StreamReader:
    """Reads one stream. Unless `is_capture`, its parse errors count only if it holds Messages traffic."""

    def __init__(self, stream: Stream, producer: FlowProducer, shortcut: LineShortcut | None, is_capture: bool) -> None:
        self.skipped_record_count = 0
        self.last_line = 0  # of the last record
        self._name = stream.name
        self._producer = producer
        self._shortcut = shortcut
        self._is_capture = is_capture
        self._initial_traffic_count = producer.traffic_count
        self._has_unreadable_traffic = False
        self._has_context = False  # some record is read together with its neighbours
        self._skips_context = False  # whether such a record is left to a reader of the whole file
        self._spans = SpanWindow()
        self._threads = ThreadExpander()
        self._scanner = TrafficScanner()
        self._errors: list[UnreadableRecordError] = []
        self._error_count = 0  # excludes warnings
        self._input_error: UnreadableRecordError | None = None
        head, rest = peek_chunks(self._iter_chunks(stream.chunks), _HEAD_BYTES)
        self._chunks = chain([head], rest)
        self._has_examples = not is_capture and is_source_or_documentation(stream.name, head)

    @property
    def has_traffic(self) -> bool:
        """Whether Messages traffic was found so far, readable or not."""
        return self._has_unreadable_traffic or self._producer.traffic_count > self._initial_traffic_count

    def read_stream(self) -> Generator[int, None, list[UnreadableRecordError]]:
        """Pass the records to the producer, and return the errors and warnings to report."""
        yield from self._read_records(lambda: read_records(self._chunks, may_start_with_text=not self._has_examples))
        if not (self.has_traffic or self._has_examples) and (self._errors or not self.skipped_record_count):
            self._search_unparsed_content()
        is_corrupt_capture = has_capture_name(self._name) and not self.skipped_record_count
        errors = self._errors if self.has_traffic or self._is_capture or is_corrupt_capture else []
        if not self._input_error:
            return errors
        if not self.has_traffic:  # the part that is missing may be all of the traffic
            self._input_error.severity = "error"
        return [self._input_error, *errors]

    def read_independent_lines(self) -> Generator[int, None, list[UnreadableRecordError] | None]:
        """Read the stream as JSON Lines. Return its errors, or None if the rest of its file may change the result."""
        self._skips_context = True
        yield from self._read_records(
            lambda: takewhile(lambda _: not self._has_context, lines.parse_records(self._chunks))
        )
        return None if self._has_context or self._input_error or not self.has_traffic else self._errors

    def _iter_chunks(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield `chunks`. An error ends the iteration, so that the records before it are still read."""
        try:
            for chunk in chunks:
                if not self.has_traffic:
                    self._scanner.add_chunk(chunk)
                yield chunk
        except UnreadableRecordError as error:
            self._input_error = error

    def _read_records(self, parse_records: Callable[[], Iterable[Record]]) -> Iterator[int]:
        self._producer.source = self._name
        self._producer.has_examples = self._has_examples
        try:
            for batch in iter_record_batches(parse_records()):
                if not isinstance(batch, list):
                    self._add_top_level_record(batch)
                    continue
                self._add_batch(batch)
                if (size_bytes := sum([len(record.text) for record in batch])) < _MAX_PAUSED_BYTES:
                    yield size_bytes
        except UnreadableRecordError as error:
            self._add_error(error)
        except MemoryError:
            self._input_error = UnreadableRecordError("a record does not fit in memory; the rest was not read")
        for span_record in self._spans.pop_records():
            self._add_exchange(span_record)

    def _add_batch(self, records: list[JsonRecord]) -> None:
        """Add `records` in order. Each run that the shortcut has parsed goes to it in one call."""
        parsed_lines = self._shortcut.parse_lines(records, self._name) if self._shortcut else [None] * len(records)
        start = 0
        for is_parsed, group in groupby(parsed_lines, bool):
            run = list(group)
            end = start + len(run)
            if self._shortcut and is_parsed:
                self._shortcut.add_lines(run)
                self._producer.traffic_count += len(run)
                self.last_line = records[end - 1].line
            else:
                for record in records[start:end]:
                    self._add_top_level_record(record)
            start = end

    def _add_top_level_record(self, record: Record) -> None:
        self.last_line = record.line or 0
        try:
            is_added = isinstance(record, JsonRecord) and self._producer.try_add_line(record)
        except UnreadableRecordError as error:
            error.line = record.line
            self._add_error(error)
            is_added = True
        if not is_added:
            self._add_record(record)
        if self._error_count >= _MAX_PROBLEMS:
            message = f"{_MAX_PROBLEMS} records were unreadable; the rest was not read"
            raise UnreadableRecordError(message, record.line)

    def _add_record(self, record: Record) -> None:
        if isinstance(record, UnreadableRecordError):
            self._add_error(record)
        elif isinstance(record, JsonRecord) or not (record.is_span or record.is_thread_omitted):
            self._add_exchange(record)
        else:
            self._has_context = True
            if not self._skips_context:
                for completed_record in self._spans.add_record(record) if record.is_span else [record]:
                    self._add_exchange(completed_record)

    def _add_exchange(self, record: JsonRecord | HttpRecord) -> None:
        if isinstance(record, HttpRecord) and record.is_thread_omitted:
            record = self._threads.expand_record(record)
        traffic_count = self._producer.traffic_count
        try:
            nested_records = self._producer.add_record(record)
        except UnreadableRecordError as error:
            nested_records = [error]
        self.skipped_record_count += not nested_records and self._producer.traffic_count == traffic_count
        for nested_record in nested_records:
            if isinstance(nested_record, UnreadableRecordError):
                nested_record.line = record.line
            self._add_record(nested_record)

    def _add_error(self, error: UnreadableRecordError) -> None:
        """Store a copy of `error`. Its traceback would keep the whole record in memory."""
        self._errors.append(UnreadableRecordError(error.message, error.line, error.severity))
        self._error_count += error.severity == "error"
        self._has_unreadable_traffic |= error.is_traffic and not self._has_examples

    def _search_unparsed_content(self) -> None:
        """Search the whole stream for Messages traffic, and make sure that any is reported with a line number."""
        for _ in self._chunks:
            pass
        if (line := self._scanner.find_traffic_line()) is None:
            return
        self._has_unreadable_traffic = True
        if not self._errors:
            self._errors.append(UnreadableRecordError(UNKNOWN_FORM_MESSAGE, line))
        elif self._errors[0].line is None or len(self._errors) > 1:  # such as one for each line of a text log
            details = dict.fromkeys(error.message for error in (self._errors[0], self._errors[-1]))
            self._errors = [UnreadableRecordError(f"{UNKNOWN_FORM_MESSAGE} ({'; '.join(details)})", line)]


def _build_problem(source: str, error: UnreadableRecordError) -> Problem:
    """Return the problem for `error`, without any value that its message quotes from the file."""
    return Problem(source, error.line, _QUOTED_VALUE.sub("value", error.message), error.severity)
