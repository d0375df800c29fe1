"""Writes exchanges to a spool."""

from array import array
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import astuple

from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.links import HistoryKeys, LinkedMessage, LinkTable, link_message
from thinkbind.binding.history import Message, MessageNode, TextSpan
from thinkbind.binding.parser import TextStore, store_texts
from thinkbind.checker.spool.records import SETTING_FIELDS, Chunk, Record, ReplyRecord, Setup, encode_value
from thinkbind.flow import Flow, Interceptor

_CHUNK_LENGTH = 16
_MAX_PENDING_RECORDS = 100
_MAX_CACHED_ITEMS = 5000
_get_settings = attrgetter(*(field.name for field in SETTING_FIELDS))
_get_data = attrgetter("data")


class _StoredChunk(Struct, eq=False, gc=False):
    """A chunk that is in the spool at `span`, and the state of the link keys after it."""

    span: TextSpan | None
    keys: HistoryKeys


_NO_CHUNK = _StoredChunk(None, HistoryKeys())


def encode_linked_message(message: Message) -> LinkedMessage:
    """Return `message` encoded for a spool, with its link keys."""
    return link_message(message, encode_value(message))


class RecordIndex:
    """The position in the spool and the link keys of each of some consecutive exchanges."""

    def __init__(self) -> None:
        self.offsets = array("Q")
        self.sizes = array("Q")
        self.links = LinkTable()


class ExchangeWriter(Interceptor):
    """Writes the exchange of each flow to `spool`, and adds it to `index`. A `LogParser` must have parsed the flows.

    Call `flush` at the end, and before replacing `index`. With `batches_only`, it ignores the flows that are not
    requests of a message batch.
    """

    def __init__(self, spool: TextStore, include_content: bool, batches_only: bool = False) -> None:
        self.index = RecordIndex()
        self.include_content = include_content
        self._spool = spool
        self._batches_only = batches_only
        self._pending: list[Record] = []
        self._spans: dict[object, TextSpan] = {}  # by settings, by system prompt and by tool list
        self._chunks: dict[object, _StoredChunk] = {}  # by the previous chunk and the messages, and by the last node
        self._messages: dict[Message, LinkedMessage] = {}

    def response(self, flow: Flow) -> None:
        """Add the exchange of `flow`."""
        assert flow.response
        if self._batches_only and not flow.is_batch:
            return
        exchange = Exchange.from_flow(flow).with_response(flow.response, self._spool if self.include_content else None)
        reply = reply_message = None
        if exchange.reply:
            assert flow.response.message  # or else its digests would come from another hash
            message, *fields = astuple(exchange.reply)
            reply_message = self._get_linked_message(message)
            reply = ReplyRecord(reply_message.data, *fields)
        record = Record(
            self.write_setup(exchange),
            exchange.source,
            exchange.line,
            exchange.request_id,
            exchange.timestamp,
            exchange.owner,
            exchange.previous_message_id,
            reply,
            exchange.error,
            exchange.transformations,
        )
        self.add_record(record, exchange, reply_message, *self._write_history(exchange.history))

    def write_setup(self, exchange: Exchange) -> bytes:
        """Write the settings, the system prompt and the tools of `exchange` if they are new. Return their `Setup`."""
        spans = self._spans
        settings = _get_settings(exchange)
        setup = Setup(
            spans.get(settings) or self._write_shared(settings, settings),
            spans.get(exchange.system) or self._write_shared(exchange.system, (exchange.system, exchange.prompt_key)),
            spans.get(exchange.tools) or self._write_shared(exchange.tools, exchange.tools),
        )
        return encode_value(setup)

    def add_record(
        self,
        record: Record,
        exchange: Exchange,
        reply_message: LinkedMessage | None,
        messages: Sequence[LinkedMessage],
        chunk: _StoredChunk = _NO_CHUNK,
    ) -> None:
        """Add `record`, and set its history to `messages`, which follow `chunk`. `exchange` has its setup."""
        links = self.index.links
        if len(messages) >= _CHUNK_LENGTH:
            end = len(messages) - len(messages) % _CHUNK_LENGTH
            for start in range(0, end, _CHUNK_LENGTH):
                chunk = self._write_chunk(chunk, messages[start : start + _CHUNK_LENGTH])
            messages = messages[end:]
        history_keys = links.add_messages(chunk.keys, messages)
        links.add_exchange(exchange, history_keys, reply_message, record.reply.id if record.reply else "")
        record.previous_chunk = chunk.span
        record.messages = list(map(_get_data, messages))
        self._pending.append(record)
        if len(self._pending) == _MAX_PENDING_RECORDS:
            self.flush()

    def flush(self) -> None:
        """Write the records that were added."""
        for cache in (self._spans, self._chunks, self._messages):
            if len(cache) > _MAX_CACHED_ITEMS:
                cache.clear()
        for offset, size_bytes, _ in store_texts(self._spool, list(map(encode_value, self._pending)), repeat(b"")):
            self.index.offsets.append(offset)
            self.index.sizes.append(size_bytes)
        self._pending.clear()

    def _write_shared(self, item: object, value: object) -> TextSpan:
        """Write the `value` of `item`. The span has the key of the item's text, if it has any."""
        text_span = getattr(item, "text_span", None)
        span = self._spans[item] = self._spool.put(encode_value(value), text_span[2] if text_span else b"")
        return span

    def _write_history(self, node: MessageNode) -> tuple[list[LinkedMessage], _StoredChunk]:
        """Write the chunks of the history `node` that are new. Return the remaining messages, and the last chunk."""
        tail, node = self._list_messages(node, (node.index + 1) % _CHUNK_LENGTH)
        new_chunks = []
        while node.index >= 0 and node not in self._chunks:
            messages, previous_node = self._list_messages(node, _CHUNK_LENGTH)
            new_chunks.append((node, messages))
            node = previous_node
        chunk = self._chunks.get(node, _NO_CHUNK)
        for node, messages in reversed(new_chunks):
            chunk = self._write_chunk(chunk, messages)
            if chunk.keys.anchor_id:
                self._chunks[node] = chunk
        return tail, chunk

    def _write_chunk(self, previous: _StoredChunk, messages: Sequence[LinkedMessage]) -> _StoredChunk:
        """Return the chunk of `messages` after `previous`. Write it if it is new, and add the link keys it needs."""
        chunk = self._chunks.get(key := (previous, *messages))
        if chunk and chunk.keys.anchor_id:
            return chunk
        keys = self.index.links.add_chunk(previous.keys, messages)
        if chunk is None:
            span = self._spool.put(encode_value(Chunk(previous.span, list(map(_get_data, messages)))))
            chunk = self._chunks[key] = _StoredChunk(span, keys)
        return chunk

    def _get_linked_message(self, message: Message) -> LinkedMessage:
        return self._messages.get(message) or self._messages.setdefault(message, encode_linked_message(message))

    def _list_messages(self, node: MessageNode, message_count: int) -> tuple[list[LinkedMessage], MessageNode]:
        """Return the last `message_count` messages up to `node`, and the node before them."""
        messages = []
        for _ in range(message_count):
            messages.append(self._get_linked_message(node.message))
            node = node.parent
        messages.reverse()
        return messages, node
