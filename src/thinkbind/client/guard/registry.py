"""What `Guard` remembers of its recoveries.

A *refusal* is stored under the context key of the block that the API refused, so only a request that would be refused
in the same way finds it. A reply to a recovered request passes its `RecoveryMode` on to the requests that send the
reply back. A side call's reply is never sent back, so its mode reaches no other request.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Set
from enum import Flag, auto
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from thinkbind.analysis.keys import compute_key, compute_thread_key
from thinkbind.client.guard.prediction import BlockId, compute_block_id
from thinkbind.protocol.body import Json
from thinkbind.rewrite.thinking import get_signature

V = TypeVar("V")

_MAX_LOOKUP_IDS = 16  # how many of a request's newest thinking blocks are looked up


class RecoveryMode(Flag):
    """The recoveries that a conversation has used. They apply only to a request with a block that may fail."""

    NONE = 0
    DROP_BLOCK = auto()
    STRIP = auto()
    CONTROLS_REFUSED = auto()  # the endpoint refuses `block_binding` or its beta


class Refusal(NamedTuple):
    """How a refused request was recovered."""

    mode: RecoveryMode
    stripped_ids: tuple[BlockId, ...] = ()  # the stripped blocks that the ledger cannot show to be stale


class _GenerationalMap(Generic[V]):
    """Keeps the most recently used entries, up to a total size between `capacity` and twice that.

    `Cache` calls `malloc` for each entry. Such long-lived entries fragment the heap between the ledger's archived
    conversations, which costs about 20 MB at 10,000 conversations.
    """

    def __init__(self, capacity: int, get_size: Callable[[V], int] = lambda _: 1) -> None:
        self._capacity = capacity
        self._get_size = get_size
        self._recent: dict[int, V] = {}
        self._recent_size = 0
        self._older: dict[int, V] = {}

    def get(self, key: int) -> V | None:
        if key not in self._recent and key in self._older:
            self.put(key, self._older.pop(key))
        return self._recent.get(key)

    def put(self, key: int, value: V) -> None:
        if self._recent_size >= self._capacity:
            self._older = self._recent
            self._recent = {}
            self._recent_size = 0
        self._recent[key] = value
        self._recent_size += self._get_size(value)


class RecoveryRegistry:
    """Stores refusals, modes and stripped blocks, the newest `capacity` of each. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        # By reply. The blocks of a recovered request have `NONE`, which says only that a refusal may apply.
        self._modes = _GenerationalMap[RecoveryMode](capacity)
        self._refusals = _GenerationalMap[Refusal](capacity, lambda refusal: 1 + len(refusal.stripped_ids))
        self._stripped_ids = _GenerationalMap[bool](capacity)
        self._is_empty = True
        self._lock = threading.Lock()

    def find_mode(self, body: Json) -> RecoveryMode | None:
        """Return the mode that the request `body` inherits, or None if no recovery involved its newest blocks."""
        if self._is_empty:
            return None
        if previous_message_id := get_previous_message_id(body):
            keys = [compute_thread_key(previous_message_id)]
        else:
            keys = list(islice(iter_newest_block_ids(body["messages"]), _MAX_LOOKUP_IDS))
            if keys:
                last_reply = next(message for message in reversed(body["messages"]) if message["role"] == "assistant")
                keys.append(_compute_reply_key(keys[0], last_reply))
        with self._lock:
            modes = [mode for key in keys if (mode := self._modes.get(key)) is not None]
        return combine_modes(modes) if modes else None

    def find_refusals(self, context_keys: dict[BlockId, int]) -> dict[BlockId, Refusal]:
        """Return the refusal of each block that the API has refused with the same context key."""
        with self._lock:
            return {block_id: refusal for block_id, key in context_keys.items() if (refusal := self._refusals.get(key))}

    def filter_stripped(self, block_ids: Set[BlockId]) -> set[BlockId]:
        """Return those of `block_ids` that a recovery has stripped."""
        with self._lock:
            return set(filter(self._stripped_ids.get, block_ids))

    def add_blocks(self, block_ids: Iterable[BlockId]) -> None:
        """Make `find_mode` return a mode for requests that end in any of `block_ids`, those of a recovered request."""
        with self._lock:
            self._is_empty = False
            for block_id in block_ids:
                if self._modes.get(block_id) is None:
                    self._modes.put(block_id, RecoveryMode.NONE)

    def add_refusal(self, context_key: int, refusal: Refusal, stripped_ids: Iterable[BlockId]) -> None:
        """Store `refusal` under `context_key`, and note that its recovery removed `stripped_ids`."""
        with self._lock:
            self._refusals.put(context_key, refusal)
            for block_id in stripped_ids:
                self._stripped_ids.put(block_id, True)

    def add_reply(self, body: Json, reply: Json, mode: RecoveryMode) -> None:
        """Pass `mode` on to the requests that send back `reply`, the reply to the request `body`."""
        keys = list(iter_newest_block_ids([{**reply, "role": "assistant"}]))
        if not keys and (newest_id := next(iter_newest_block_ids(body["messages"]), None)):
            keys.append(_compute_reply_key(newest_id, reply))
        self._put_modes(keys, mode)

    def add_thread(self, reply_id: str, mode: RecoveryMode) -> None:
        """Pass `mode` on to the request that continues a thread from the reply `reply_id`."""
        self._put_modes([compute_thread_key(reply_id)], mode)

    def _put_modes(self, keys: list[int], mode: RecoveryMode) -> None:
        with self._lock:
            self._is_empty = False
            for key in keys:
                self._modes.put(key, mode)


def combine_modes(modes: Iterable[RecoveryMode]) -> RecoveryMode:
    """Return the union of `modes`."""
    combined = RecoveryMode.NONE
    for mode in modes:
        combined |= mode
    return combined


def get_previous_message_id(body: Json) -> str | None:
    """Return the id of the reply whose thread the request `body` continues, if it continues one."""
    previous_message_id: str | None = (body.get("thread") or {}).get("previous_message_id")
    return previous_message_id


def iter_newest_blocks(messages: list[Json]) -> Iterator[tuple[str, str]]:
    """Yield the type and the signature of each signed thinking block in `messages`, newest first."""
    for message in reversed(messages):
        if message["role"] == "assistant" and not isinstance(message["content"], str):
            for block in reversed(message["content"]):
                if signature := get_signature(block):
                    yield block["type"], signature


def iter_newest_block_ids(messages: list[Json]) -> Iterator[BlockId]:
    """Yield the id of each signed thinking block in `messages`, newest first."""
    return (compute_block_id(signature) for _, signature in iter_newest_blocks(messages))


def _compute_reply_key(newest_id: BlockId, reply: Json) -> int:
    """Return the key of a `reply` without thinking: its first text or call id, and the last thinking block before."""
    content = reply["content"]
    first_block = {"text": content} if isinstance(content, str) else next(iter(content), {})
    return compute_key(newest_id, str(first_block.get("id") or first_block.get("text")).strip())
