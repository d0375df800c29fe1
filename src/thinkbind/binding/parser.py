"""Parses request bytes into a `ParsedRequest`, and skips the messages that an earlier request already sent.

A client resends its whole history on every turn. The parser stores a *checkpoint* a few messages before the end of each
long request: the number of bytes of the `messages` array up to that point, their digest and their parsed history. If a
later request starts with the same bytes, only the remainder is decoded. The remaining messages are looked up in a cache
one by one.
"""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Raw

from thinkbind.binding import canonical
from thinkbind.binding.canonical import compute_digest
from thinkbind.binding.digests import digest_message, digest_system, digest_tools
from thinkbind.binding.history import (
    EMPTY_HISTORY,
    Message,
    MessageNode,
    ParsedRequest,
    SystemPrompt,
    TextSpan,
    Toolset,
)
from thinkbind.cache import Cache
from thinkbind.protocol.body import DECODE_ERRORS, MAX_MESSAGES, RequestBody, build_decode_error, check_nesting
from thinkbind.protocol.errors import ApiError

T = TypeVar("T")
Digested = TypeVar("Digested", Message, SystemPrompt, Toolset)

# Clients move `cache_control` within the last few messages, so a checkpoint stays this many messages before the end.
CHECKPOINT_LAG = 4
_STRIDE_BYTES = 2048
_CHECKPOINT_SHARING = 8  # about this many cached checkpoints of a conversation share its earlier messages
_MAX_HASHES = 3  # candidate checkpoints that are verified for one request
_SHORT_JSON_BYTES = 640
_ENTRY_BYTES = 1000  # the approximate overhead of one cache entry
_ARRAY_START = re.compile(rb'"messages"\s*:\s*\[')
_SEPARATOR = re.compile(rb"\s*,?\s*")
# Replaces the messages before a checkpoint. If it is decoded as `messages[0]`, the splice was in the right array.
_PLACEHOLDER = b'"%b"' % os.urandom(16).hex().encode()
_decode_body = msgspec.json.Decoder(RequestBody).decode


class TextStore(Protocol):
    """Stores the JSON that digests were computed from, so that reports can quote it."""

    def put(self, text: Raw | bytes, key: bytes = b"") -> TextSpan:
        """Store `text`, which has the digest `key`, and return its span."""


def store_texts(text_store: TextStore, texts: Sequence[Raw | bytes], keys: Iterable[bytes]) -> Iterator[TextSpan]:
    """Store `texts`, which have `keys`, in one call. Return their spans."""
    offset, stored_bytes, _ = text_store.put(b"".join(texts))
    sizes = list(map(len, texts)) if stored_bytes else [0] * len(texts)  # a store may discard the text
    return zip(accumulate(sizes, initial=offset), sizes, keys, strict=False)


class _Checkpoint(NamedTuple):
    """The parsed `history` of the first `size` bytes of a `messages` array, and the `digest` of those bytes."""

    size: int
    digest: bytes
    history: MessageNode
    retained_bytes: int = 0  # the memory that it is charged for in the cache


_NO_CHECKPOINT = _Checkpoint(0, b"", EMPTY_HISTORY)


class RequestParser:
    """An incremental parser of Messages requests.

    With `serving=True`, it rejects what the API rejects and retains signatures and definitions. `text_store` receives
    the JSON of each newly digested message, system prompt and tool list, and needs `serving=False`.
    `max_cache_bytes` is the approximate bound of each cache.
    """

    _hash_bytes = staticmethod(compute_digest)
    _min_checkpoint_bytes = 2 * _STRIDE_BYTES

    def __init__(
        self,
        *,
        serving: bool = False,
        text_store: TextStore | None = None,
        max_cache_bytes: int = 32 * 2**20,
    ) -> None:
        self._serving = serving
        self._text_store = text_store
        self._compute_key = _compute_cache_key if serving else self._hash_bytes  # analysis must retain no text
        self._messages = Cache[Hashable, Message](
            max_cache_bytes, lambda message: message.size_bytes + _SHORT_JSON_BYTES // 2 * serving
        )
        self._histories = Cache[tuple[MessageNode, Message], MessageNode](
            2 * max_cache_bytes, lambda node: _ENTRY_BYTES + node.message.size_bytes
        )
        self._systems = Cache[Hashable, SystemPrompt](
            max_cache_bytes // 4, lambda system: _ENTRY_BYTES + 250 * len(system.blocks)
        )
        self._toolsets = Cache[Hashable, Toolset](
            max_cache_bytes, lambda tools: 40 * tools.token_count + _ENTRY_BYTES * (len(tools.tools) + 1)
        )
        self._checkpoints = Cache[tuple[int, bytes], _Checkpoint](max_cache_bytes, attrgetter("retained_bytes"))

    def parse(self, data: bytes) -> ParsedRequest:
        """Parse the request body `data`. Raises `ApiError` if it is not a Messages request."""
        _, request = self.parse_embedded(data, _decode_body, _get_same_body)
        if request is None:
            raise ApiError("messages: Field required")
        return request

    def parse_embedded(
        self, data: bytes, decode: Callable[[bytes], T], get_body: Callable[[T], RequestBody | None]
    ) -> tuple[T, ParsedRequest | None]:
        """Parse a JSON document that contains a request body, such as a line of a capture.

        `decode` decodes the document, and `get_body` returns the body in it. Returns the document and the request,
        which is None if there is no body with `messages`. Raises `ApiError` for malformed input.
        """
        start = 0
        checkpoint = _NO_CHECKPOINT
        document = None
        try:
            match = _ARRAY_START.search(data) if len(data) > self._min_checkpoint_bytes else None
            if match and len(data) - match.end() > self._min_checkpoint_bytes:
                start = match.end()
                checkpoint = self._find_checkpoint(data, start)
            if checkpoint is not _NO_CHECKPOINT:
                document = _decode_spliced(
                    data[:start] + _PLACEHOLDER + data[start + checkpoint.size :], decode, get_body
                )
            if document is None:
                checkpoint = _NO_CHECKPOINT
                document = decode(data)
        except DECODE_ERRORS as error:
            raise build_decode_error(error) from None
        body = get_body(document)
        if body is None or body.messages is None:
            return document, None
        if checkpoint.history.index + len(body.messages) >= MAX_MESSAGES:
            raise ApiError(f"messages: at most {MAX_MESSAGES} messages are allowed")
        history = self.parse_messages(checkpoint.history, body.messages)
        if start and len(body.messages) > CHECKPOINT_LAG:
            self._advance_checkpoint(data, start, checkpoint, body.messages[:-CHECKPOINT_LAG], history)
        return document, self.build_request(body, history)

    def build_request(self, body: RequestBody, history: MessageNode) -> ParsedRequest:
        """Return the request for `body`, whose messages end at `history`. Raises `ApiError` if it is malformed."""
        if body.output_config or body.context_management:
            _check_settings_nesting(body)
        system = self._systems.get(key := self._compute_key(body.system)) or self._systems.put(
            key, self._digest_json(key, body.system, "system", partial(digest_system, hash_bytes=self._hash_bytes))
        )
        tools = self._toolsets.get(key := self._compute_key(body.tools)) or self._toolsets.put(
            key, self._digest_json(key, body.tools, "tools", digest_tools)
        )
        return ParsedRequest(body, system, tools, history)

    def parse_messages(self, history: MessageNode, messages: Iterable[Raw | bytes]) -> MessageNode:
        """Return `history` extended by `messages`, each of which is the JSON of one message."""
        for raw in messages:
            message = self._messages.get(key := self._compute_key(raw)) or self._messages.put(
                key, self._digest_json(key, raw, f"messages.{history.index + 1}", digest_message)
            )
            history = self.append_message(history, message)
        return history

    def append_message(self, history: MessageNode, message: Message) -> MessageNode:
        """Return `history` extended by `message`. Equal arguments give the same node while it is cached."""
        key = (history, message)
        return self._histories.get(key) or self._histories.put(key, MessageNode(history, message))

    def _digest_json(
        self, key: Any, raw: Raw | bytes, path: str, digest_value: Callable[[Any, str, bool], Digested]
    ) -> Digested:
        """Decode `raw`, digest it with `digest_value`, and add it to the text store if there is one."""
        try:
            digested = digest_value(canonical.decode_canonical_json(raw), path, self._serving)
        except DECODE_ERRORS as error:
            raise build_decode_error(error, path) from None
        if self._text_store is not None:
            digested.text_span = self._text_store.put(raw, key)
        return digested

    def _find_checkpoint(self, data: bytes, start: int) -> _Checkpoint:
        """Return the longest checkpoint that matches `data` from offset `start`, or `_NO_CHECKPOINT`."""
        hash_count = 0
        for stride_count in range((len(data) - start) // _STRIDE_BYTES, 0, -1):
            checkpoint = self._checkpoints.get(_compute_sample_key(data, start, stride_count))
            if checkpoint and start + checkpoint.size < len(data):
                if self._hash_bytes(memoryview(data)[start : start + checkpoint.size]) == checkpoint.digest:
                    return checkpoint
                if (hash_count := hash_count + 1) == _MAX_HASHES:
                    break
        return _NO_CHECKPOINT

    def _advance_checkpoint(
        self, data: bytes, start: int, checkpoint: _Checkpoint, stable_messages: list[Raw], node: MessageNode
    ) -> None:
        """Store a checkpoint after `stable_messages`, which follow `checkpoint`. `node` ends the whole history."""
        end = start + checkpoint.size
        for raw in stable_messages:
            separator = _SEPARATOR.match(data, end)
            if not separator or not data.startswith(raw, separator.end()):
                return  # `start` is in another array named "messages"
            end = separator.end() + len(raw)
        # A new checkpoint costs a second hash of the whole prefix, so create one only after enough growth.
        size = end - start
        if size - checkpoint.size >= max(_STRIDE_BYTES, checkpoint.size // 64):
            for _ in range(CHECKPOINT_LAG):
                node = node.parent
            shared_bytes = checkpoint.history.size_bytes
            retained_bytes = node.size_bytes - shared_bytes + shared_bytes // _CHECKPOINT_SHARING
            new_checkpoint = _Checkpoint(size, self._hash_bytes(memoryview(data)[start:end]), node, retained_bytes)
            self._checkpoints.put(_compute_sample_key(data, start, size // _STRIDE_BYTES), new_checkpoint)


def _compute_cache_key(raw: Raw | bytes) -> Hashable:
    """Return the cache key of `raw`: the bytes themselves if they are short, which is faster, or else their digest."""
    return bytes(raw) if len(raw) < _SHORT_JSON_BYTES else (compute_digest(raw),)


def _compute_sample_key(data: bytes, start: int, stride_count: int) -> tuple[int, bytes]:
    """Return a cheap key for the checkpoint just after `stride_count` strides. A match must be verified by digest."""
    return stride_count, data[start : start + stride_count * _STRIDE_BYTES : stride_count * 31]


def _decode_spliced(
    spliced: bytes, decode: Callable[[bytes], T], get_body: Callable[[T], RequestBody | None]
) -> T | None:
    """Decode a document that contains `_PLACEHOLDER`, and remove it. Return None if it is not `messages[0]`."""
    try:
        document = decode(spliced)
    except DECODE_ERRORS:
        return None  # the caller decodes the original bytes, so that the error has the right location
    body = get_body(document)
    return document if body and body.messages and bytes(body.messages.pop(0)) == _PLACEHOLDER else None


def _check_settings_nesting(body: RequestBody) -> None:
    """Raise `ApiError` if the output format or `context_management` is nested too deeply."""
    try:
        check_nesting(body.output_config and body.output_config.format, body.context_management)
    except RecursionError as error:
        raise build_decode_error(error) from None


def _get_same_body(body: RequestBody) -> RequestBody:
    """Return `body`: the `get_body` callback for a document that is itself the request body."""
    return body
