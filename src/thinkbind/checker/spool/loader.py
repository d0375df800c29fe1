"""Loads exchanges from spools."""

import sys
from collections.abc import Callable, Iterable
from itertools import chain, filterfalse
from typing import Any

from msgspec.structs import replace

from thinkbind.analysis.exchange import Exchange, Reply
from thinkbind.analysis.packing import HistoryPacker, PackedHistory
from thinkbind.analysis.prompt_keys import PromptKey
from thinkbind.analysis.text_store import TextReader
from thinkbind.binding.history import EMPTY_HISTORY, Message, MessageNode, NodeTable, SystemPrompt, TextSpan, Toolset
from thinkbind.checker.spool.records import (
    SETTING_FIELDS,
    Chunk,
    Record,
    Value,
    decode_chunk,
    decode_message,
    decode_record,
    decode_settings,
    decode_setup,
    decode_system,
    decode_tools,
    decode_value,
)

_MAX_SHARED_NODES = 50_000
_SETTING_NAMES = [field.name for field in SETTING_FIELDS]


class ExchangeLoader:
    """Loads `exchange_count` exchanges, such that equal system prompts, tools and histories are the same object.

    The analysis caches by identity. What is shared here depends only on the order and the content of the exchanges,
    and not on which spools hold them, so neither does the report.
    """

    def __init__(self, reader: TextReader, exchange_count: int) -> None:
        self._read_bytes = reader.read_bytes
        self._max_node_count = _MAX_SHARED_NODES + 4 * exchange_count
        self._setups: dict[bytes, Exchange] = {}
        self._settings: dict[object, tuple[Any, ...]] = {}
        self._systems: dict[object, tuple[SystemPrompt, PromptKey]] = {}
        self._toolsets: dict[object, Toolset] = {}
        self._messages: dict[bytes, Message] = {}  # by their encoded form
        self._messages_by_key: dict[bytes, Message] = {}
        self._node_table = NodeTable()
        self._chunk_ends: dict[TextSpan, MessageNode] = {}
        self._packer = HistoryPacker()

    def load_exchanges(self, spans: Iterable[TextSpan], line_offsets: Iterable[int]) -> list[Exchange]:
        """Return the exchange at each of `spans`, with its item of `line_offsets` added to its line number."""
        records = [decode_value(data, decode_record) for data in map(self._read_bytes, spans)]
        self._load_messages(chain.from_iterable([record.messages for record in records]))
        self._load_messages([record.reply.message for record in records if record.reply])
        histories = list(map(self._load_history, records))
        return list(map(self._build_exchange, records, histories, line_offsets))

    def _build_exchange(self, record: Record, history: MessageNode | PackedHistory, line_offset: int) -> Exchange:
        reply = None
        if stored := record.reply:
            message = self._messages[stored.message]
            reply = Reply(message, stored.id, stored.model, stored.shapes, stored.text_sample, stored.usage)
        return replace(
            self._setups.get(record.setup) or self._load_setup(record.setup),
            stored_history=history,
            source=sys.intern(record.source),  # the report keeps it for each request
            line=record.line and record.line + line_offset,
            request_id=record.request_id,
            timestamp=record.timestamp,
            owner=sys.intern(record.owner),
            previous_message_id=record.previous_message_id,
            reply=reply,
            error=record.error,
            transformations=record.transformations,
        )

    def _load_setup(self, data: bytes) -> Exchange:
        """Return an exchange that has only the values of the encoded `Setup` in `data`."""
        setup = decode_setup(data)
        system, prompt_key = self._load_shared(setup.system, decode_system, self._systems)
        tools = self._load_shared(setup.tools, decode_tools, self._toolsets)
        values = self._load_shared(setup.settings, decode_settings, self._settings)
        settings = dict(zip(_SETTING_NAMES, values, strict=True))
        exchange = Exchange(system=system, prompt_key=prompt_key, tools=tools, stored_history=EMPTY_HISTORY, **settings)
        return self._setups.setdefault(data, exchange)

    def _load_shared(self, span: TextSpan, decode: Callable[[bytes], Value], loaded: dict[object, Value]) -> Value:
        """Return the value at `span`, or an earlier one with the same key."""
        key = span[2] or span[0]
        return loaded.get(key) or loaded.setdefault(key, decode_value(self._read_bytes(span), decode))

    def _load_history(self, record: Record) -> MessageNode | PackedHistory:
        # An edit in every request gives a quadratic number of nodes.
        if len(self._node_table.nodes) > self._max_node_count:
            self._node_table.nodes.clear()
            self._chunk_ends.clear()
        if record.previous_chunk is None:
            return self._node_table.append_messages(EMPTY_HISTORY, map(self._messages.__getitem__, record.messages))
        chunk = Chunk(record.previous_chunk, record.messages)
        later_chunks = []
        while chunk.previous and chunk.previous not in self._chunk_ends:
            later_chunks.append(chunk)
            chunk = decode_value(self._read_bytes(chunk.previous), decode_chunk)
        node = self._append_chunk(self._chunk_ends[chunk.previous] if chunk.previous else EMPTY_HISTORY, chunk)
        for chunk in reversed(later_chunks):
            assert chunk.previous
            self._chunk_ends[chunk.previous] = node
            node = self._append_chunk(node, chunk)
        return self._packer.pack(node)

    def _append_chunk(self, node: MessageNode, chunk: Chunk) -> MessageNode:
        self._load_messages(chunk.messages)
        return self._node_table.append_messages(node, map(self._messages.__getitem__, chunk.messages))

    def _load_messages(self, encoded_messages: Iterable[bytes]) -> None:
        """Decode those that are new. Equal texts give the same object, also if several spools hold them."""
        for data in filterfalse(self._messages.__contains__, encoded_messages):
            message = decode_value(data, decode_message)
            assert message.text_span
            self._messages[data] = self._messages_by_key.setdefault(message.text_span[2], message)
