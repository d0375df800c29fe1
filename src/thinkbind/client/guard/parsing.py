"""Parses a request from the SDK's Python objects, without serializing its whole history as JSON a second time.

A history that was seen before is found by the digest of its MessagePack encoding, which needs no escaping and so is
fast to produce. Most requests start with all of the previous one. If `cache_control` markers have moved among the
last few messages, an earlier checkpoint still matches.
"""

import json
import secrets
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from thinkbind.binding.history import EMPTY_HISTORY, MessageNode, ParsedRequest
from thinkbind.binding.parser import RequestParser
from thinkbind.cache import Cache
from thinkbind.protocol.body import Json

_CHECKPOINT_INTERVAL = 64  # messages from one checkpoint to the next
_SEED = secrets.randbits(64)
_CheckpointKey = tuple[int, bytes]  # a message count, and the digest of that many messages


def _convert_to_builtins(value: object) -> Any:
    """Convert a value that the SDK can send and msgspec cannot encode, such as a subclass of `str`."""
    return json.loads(json.dumps(value))


encode_json = msgspec.json.Encoder(enc_hook=_convert_to_builtins).encode
_encode_msgpack = msgspec.msgpack.Encoder(enc_hook=_convert_to_builtins).encode


class SdkBodyParser:
    """Parses request bodies incrementally. Its checkpoints keep about `max_cache_bytes` alive. Not thread-safe."""

    def __init__(self, parser: RequestParser, max_cache_bytes: int) -> None:
        self._parser = parser
        self._checkpoints = Cache[bytes, MessageNode](max_cache_bytes, lambda history: history.size_bytes)
        self._last_envelope: tuple[bytes, ParsedRequest] | None = None  # the last request without its messages

    def parse_body(self, body: Json) -> ParsedRequest:
        """Return the parsed form of `body`. Only the messages after the latest matching checkpoint are parsed."""
        envelope = encode_json({**body, "messages": []})
        if self._last_envelope is None or self._last_envelope[0] != envelope:
            self._last_envelope = envelope, self._parser.parse(envelope)
        parsed = self._last_envelope[1]
        return ParsedRequest(parsed.body, parsed.system, parsed.tools, self._parse_history(body["messages"]))

    def _parse_history(self, messages: list[Json]) -> MessageNode:
        try:
            keys = _compute_checkpoint_keys(messages)
        except OverflowError:  # MessagePack has no integer past 64 bits
            return self._parser.parse_messages(EMPTY_HISTORY, map(encode_json, messages))
        history = EMPTY_HISTORY
        for _, key in reversed(keys):
            if cached := self._checkpoints.get(key):
                history = cached
                break
        for end, key in keys:
            if end > history.index + 1:
                added = map(encode_json, messages[history.index + 1 : end])
                history = self._checkpoints.put(key, self._parser.parse_messages(history, added))
        return history


def _compute_checkpoint_keys(messages: list[Json]) -> list[_CheckpointKey]:
    """Return the keys at the last two interval boundaries, at the last reply and at the end of `messages`."""
    reply_index = max(0, len(messages) - 1)  # the previous request ended at the last reply
    while reply_index and messages[reply_index].get("role") != "assistant":
        reply_index -= 1
    previous = last = (0, b"")
    for end in range(
        _CHECKPOINT_INTERVAL, reply_index + 1, _CHECKPOINT_INTERVAL
    ):  # in chunks, which fit in the CPU cache
        previous = last
        last = _extend_key(last, messages, end)
    return [previous, last, _extend_key(last, messages, reply_index), _extend_key(last, messages, len(messages))]


def _extend_key(earlier: _CheckpointKey, messages: list[Json], end: int) -> _CheckpointKey:
    """Return the key of `messages[:end]`, given the key of a shorter prefix."""
    return end, xxh3_128_digest(_encode_msgpack([earlier[1], messages[earlier[0] : end]]), _SEED)
