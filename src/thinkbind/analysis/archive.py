"""`ConversationArchive`: keeps idle conversations compressed, in about a fifth of their size as objects."""

import pickle
import sys
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from thinkbind.analysis.records import ExchangeGroup
from thinkbind.binding.history import EMPTY_HISTORY, Message, MessageNode, Toolset

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ENTRY_BYTES = 500  # the bookkeeping for one archived conversation
_KEY_BYTES = 110  # one key in the index
TOOL_BYTES = 400
_MAX_DICTIONARY_BYTES = 2**15

_encode_message = msgspec.msgpack.Encoder().encode


class _ArchiveEntry(NamedTuple):
    data: bytes
    keys: "array[int]"
    toolsets: tuple[Toolset, ...]


class ConversationArchive:
    """Stores conversations under integer keys. Toolsets are large and mostly equal, so conversations share them."""

    def __init__(self) -> None:
        self.shared_bytes = 0
        self._dictionary: zstd.ZstdDict | None = None
        self._compressor: zstd.ZstdCompressor | None = None
        self._entries: dict[int, _ArchiveEntry] = {}
        self._conversation_ids: dict[int, int] = {}
        self._toolsets: dict[bytes, Toolset] = {}
        self._toolset_references: Counter[Toolset] = Counter()

    def __contains__(self, conversation_id: int) -> bool:
        return conversation_id in self._entries

    def find(self, key: int) -> int | None:
        """Return the id of the conversation that was stored last under `key`."""
        return self._conversation_ids.get(hash(key))

    def store(self, conversation: ExchangeGroup, keys: Iterable[int]) -> int:
        """Archive `conversation`, and return the bytes that it takes here."""
        histories = _HistoryTable()
        toolsets: dict[Toolset, int] = {}
        exchanges = {}
        for index, analyzed in conversation.exchanges.items():
            exchange = analyzed.exchange
            toolset_index = toolsets.setdefault(exchange.tools, len(toolsets))
            stored = exchange.stored_history
            reference = histories.add(stored) if isinstance(stored, MessageNode) else stored
            packed = replace(exchange, stored_history=reference, tools=toolset_index)
            exchanges[index] = replace(analyzed, exchange=packed)
        state = (replace(conversation, exchanges=exchanges), histories.messages, histories.links)
        data = self._compress(pickle.dumps(state, pickle.HIGHEST_PROTOCOL))
        entry = _ArchiveEntry(data, array("q", map(hash, keys)), tuple(map(self._acquire_toolset, toolsets)))
        self._entries[conversation.id] = entry
        self._conversation_ids.update(dict.fromkeys(entry.keys, conversation.id))
        return _ENTRY_BYTES + len(data) + _KEY_BYTES * len(entry.keys)

    def restore(self, conversation_id: int) -> ExchangeGroup:
        """Remove a conversation from the archive and return it."""
        entry = self._entries[conversation_id]
        self.discard(conversation_id)
        # The bytes never leave this process.
        state: tuple[ExchangeGroup, list[Message], dict[tuple[int, int], int]] = pickle.loads(
            zstd.decompress(entry.data, self._dictionary)
        )
        conversation, messages, links = state
        nodes = [EMPTY_HISTORY]
        for parent_index, message_index in links:
            nodes.append(MessageNode(nodes[parent_index], messages[message_index]))
        for analyzed in conversation.exchanges.values():
            packed: Any = analyzed.exchange
            stored = nodes[packed.stored_history] if isinstance(packed.stored_history, int) else packed.stored_history
            analyzed.exchange = replace(packed, stored_history=stored, tools=entry.toolsets[packed.tools])
        return conversation

    def discard(self, conversation_id: int) -> None:
        """Remove a conversation from the archive."""
        entry = self._entries.pop(conversation_id)
        for key in entry.keys:
            if self._conversation_ids.get(key) == conversation_id:
                del self._conversation_ids[key]
        for toolset in entry.toolsets:
            self._toolset_references[toolset] -= 1
            if not self._toolset_references[toolset]:
                del self._toolset_references[toolset], self._toolsets[_compute_toolset_key(toolset)]
                self.shared_bytes -= TOOL_BYTES * (len(toolset.tools) + 1)

    def _compress(self, data: bytes) -> bytes:
        """Compress with the first conversation as a dictionary, which holds the class names and the structure."""
        if self._compressor is None:
            self._dictionary = zstd.ZstdDict(data[:_MAX_DICTIONARY_BYTES], is_raw=True)
            self._compressor = zstd.ZstdCompressor(zstd_dict=self._dictionary)
        return self._compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)

    def _acquire_toolset(self, toolset: Toolset) -> Toolset:
        if toolset not in self._toolset_references:
            toolset = self._toolsets.setdefault(_compute_toolset_key(toolset), toolset)
        if toolset not in self._toolset_references:
            self.shared_bytes += TOOL_BYTES * (len(toolset.tools) + 1)
        self._toolset_references[toolset] += 1
        return toolset


def _compute_toolset_key(toolset: Toolset) -> bytes:
    return b"".join([tool.digest for tool in toolset.tools.values()])


class _HistoryTable:
    """The distinct messages and nodes of several histories. Node 0 is the empty history."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.links: dict[tuple[int, int], int] = {}  # from a parent's index and a message's index to a node's index
        self._message_indexes: dict[bytes, int] = {}
        self._node_indexes = {EMPTY_HISTORY: 0}

    def add(self, history: MessageNode) -> int:
        """Add the nodes of `history`, and return the index of the last."""
        new_nodes = []
        while history not in self._node_indexes:
            new_nodes.append(history)
            history = history.parent
        node_index = self._node_indexes[history]
        for node in reversed(new_nodes):
            message_index = self._message_indexes.setdefault(_encode_message(node.message), len(self.messages))
            if message_index == len(self.messages):
                self.messages.append(node.message)
            node_index = self.links.setdefault((node_index, message_index), len(self.links) + 1)
            self._node_indexes[node] = node_index
        return node_index
