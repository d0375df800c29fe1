"""Writes the commonest records to a spool in batches: short capture lines with a complete reply.

For a line of a few KB, building its flow, its history and its exchange costs more than decoding and digesting it. But
the lines of an agent mostly differ only in their messages, times and ids. So a flow and an exchange are built once for
all lines with equal settings, and every other field goes straight into the record.
"""

from collections.abc import Sequence
from itertools import chain, compress, islice, repeat
from typing import TypeAlias

from xxhash import xxh3_128_digest

from thinkbind.analysis.exchange import Exchange, read_reply_fields, read_transformations
from thinkbind.analysis.links import LinkedMessage
from thinkbind.captures import fields
from thinkbind.captures.capture_lines import CaptureLineParser, PlainLine
from thinkbind.captures.log_parser import LogParser
from thinkbind.captures.message_cache import MessageCache
from thinkbind.captures.records import JsonRecord
from thinkbind.checker.spool.records import Record, ReplyRecord
from thinkbind.checker.spool.writer import ExchangeWriter, encode_linked_message
from thinkbind.flow import Response
from thinkbind.protocol.errors import ApiError

_MAX_LINE_BYTES = 2**15  # in a longer line, skipping the resent history saves more
_MAX_TEMPLATES = 5000
_LINES_PER_SKIPPED_BATCH = 4

# What the lines with equal settings share: an exchange without messages and reply, and its encoded `Setup`.
_Template: TypeAlias = tuple[Exchange, bytes]
# The arguments of `ExchangeWriter.add_record`.
_ParsedLine: TypeAlias = tuple[Record, Exchange, LinkedMessage, list[LinkedMessage]]


class PlainLineWriter:
    """The `LineShortcut` that adds lines to `writer`. `parser` must be that of the reader."""

    def __init__(self, parser: LogParser, writer: ExchangeWriter, group_by: str | None) -> None:
        self._line_parser = CaptureLineParser(parser, group_by)
        self._writer = writer
        self._messages = MessageCache(parser.text_store, encode_linked_message)
        self._templates: dict[bytes, _Template] = {}
        # By source. Any other line is decoded twice, so some batches are skipped after one without a plain line.
        self._skip_counts: dict[str, int] = {}

    def parse_lines(self, records: Sequence[JsonRecord], source: str) -> list[_ParsedLine | None]:
        """Return each of `records` parsed for `add_lines`, or None. If a plain line is malformed, all are None."""
        if self._skip_counts.get(source):
            self._skip_counts[source] -= 1
            return [None] * len(records)
        decode = self._line_parser.decode_plain_line
        lines = [decode(record.text) if len(record.text) <= _MAX_LINE_BYTES else None for record in records]
        if not any(lines):
            self._skip_counts[source] = len(records) // _LINES_PER_SKIPPED_BATCH
            return [None] * len(records)
        try:
            parsed_lines = iter(
                self._parse_plain_lines(list(compress(records, lines)), list(filter(None, lines)), source)
            )
        except (ApiError, RecursionError):  # the reader reports it with its location
            return [None] * len(records)
        return [next(parsed_lines) if line else None for line in lines]

    def add_lines(self, parsed_lines: Sequence[_ParsedLine]) -> None:
        """Add consecutive results of `parse_lines` to the writer."""
        for parsed_line in parsed_lines:
            self._writer.add_record(*parsed_line)

    def _parse_plain_lines(
        self, records: list[JsonRecord], lines: list[PlainLine], source: str
    ) -> list[_ParsedLine | None]:
        histories = [line.request.messages or [] for line in lines]
        responses = [line.response for line in lines]
        templates = list(map(self._get_template, lines))
        replies = self._messages.get_replies([response["content"] for response in responses])
        messages = iter(self._messages.get_messages(list(chain.from_iterable(histories)), "messages"))
        columns = zip(
            records,
            templates,
            responses,
            replies,
            [list(islice(messages, len(history))) for history in histories],
            list(map(read_reply_fields, responses, repeat(self._writer.include_content))),
            list(map(self._line_parser.find_time_and_id, lines, records)),
            strict=True,
        )
        parsed_lines: list[_ParsedLine | None] = []
        for json_record, template, response, reply, history, reply_fields, (timestamp, request_id) in columns:
            if template is None:
                parsed_lines.append(None)
                continue
            exchange, setup = template
            record = Record(
                setup,
                source,
                json_record.line,
                request_id or fields.find_reply_id(response),
                timestamp,
                exchange.owner,
                exchange.previous_message_id,
                ReplyRecord(reply.data, *reply_fields),
                "",
                read_transformations(response),
            )
            parsed_lines.append((record, exchange, reply, history))
        return parsed_lines

    def _get_template(self, line: PlainLine) -> _Template | None:
        """Return the template of `line`, or None if it needs the general path. This removes its messages."""
        line.request.messages = None
        key = xxh3_128_digest(self._line_parser.encode_settings(line))
        if template := self._templates.get(key):
            return template
        if (flow := self._line_parser.parse_settings(line)) is None:
            return None
        if len(self._templates) > _MAX_TEMPLATES:
            self._templates.clear()
        exchange = Exchange.from_flow(flow).with_response(Response(200))
        template = self._templates[key] = exchange, self._writer.write_setup(exchange)
        return template
