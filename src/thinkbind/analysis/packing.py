"""Keeps memory linear when an early message changes in many requests.

Requests normally share the nodes of their history. After an early edit every later node is new, so keeping the nodes
of each such request would take quadratic memory. Those histories are stored as shared chunks of messages instead.
"""

from functools import lru_cache, reduce
from itertools import chain

from msgspec import Struct

from thinkbind.binding.history import EMPTY_HISTORY, Message, MessageNode
from thinkbind.cache import Cache

_CHUNK_LENGTH = 32
_NODES_PER_REQUEST = 32  # how many new nodes one request may keep alive, on average
_TRACKED_TAIL_LENGTH = 6  # moving `cache_control` markers change the last few messages
_MAX_TRACKED_NODES = 200_000  # each entry keeps its chain alive
_MAX_CHUNKS = 2000


class PackedHistory(Struct, frozen=True, eq=False):
    """A history without its nodes."""

    chunks: tuple[tuple[Message, ...], ...]


@lru_cache(maxsize=4)
def unpack_history(packed: PackedHistory) -> MessageNode:
    """Return the last node of a new chain with the messages of `packed`."""
    return reduce(MessageNode, chain.from_iterable(packed.chunks), EMPTY_HISTORY)


class HistoryPacker:
    """Packs the histories of a chain until enough requests have extended it to make its nodes worth keeping."""

    def __init__(self) -> None:
        self._excess_counts = Cache[MessageNode, int](_MAX_TRACKED_NODES, lambda count: _NODES_PER_REQUEST + count)
        self._chunks = Cache[tuple[Message, ...], tuple[Message, ...]](_MAX_CHUNKS)

    def pack(self, history: MessageNode) -> MessageNode | PackedHistory:
        """Return the form in which to keep `history`."""
        if history.index < _NODES_PER_REQUEST:
            return history
        node = history
        while (excess_count := self._excess_counts.get(node)) is None and node.index >= 0:
            node = node.parent
        excess_count = max(0, (excess_count or 0) + history.index - node.index - _NODES_PER_REQUEST)
        tail = history
        for _ in range(min(_TRACKED_TAIL_LENGTH, history.index - node.index)):
            self._excess_counts.put(tail, excess_count)
            tail = tail.parent
        if not excess_count:
            return history
        messages = [node.message for node in history.list_nodes()]
        chunks = (tuple(messages[start : start + _CHUNK_LENGTH]) for start in range(0, len(messages), _CHUNK_LENGTH))
        return PackedHistory(tuple(self._chunks.get(chunk) or self._chunks.put(chunk, chunk) for chunk in chunks))
