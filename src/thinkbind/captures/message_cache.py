"""`MessageCache`: digests each distinct message of a log about once."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw
from xxhash import xxh3_128_digest

from thinkbind.binding import canonical
from thinkbind.binding.digests import digest_message
from thinkbind.binding.history import Message
from thinkbind.binding.parser import TextStore, store_texts
from thinkbind.protocol.body import DECODE_ERRORS, build_decode_error

Value = TypeVar("Value")

_MAX_CACHE_BYTES = 24 * 2**20


class MessageCache(Generic[Value]):
    """Maps the JSON of a message to `convert` of its digested form, and adds each new text to `text_store`.

    Its keys and block digests are a 128-bit hash that is several times faster than the default, and that does not
    resist crafted collisions. That hash is also the key of each `text_span`. `on_clear` is called when the cache was
    full and has been emptied.
    """

    def __init__(
        self, text_store: TextStore, convert: Callable[[Message], Value], on_clear: Callable[[], None] = lambda: None
    ) -> None:
        self._text_store = text_store
        self._convert = convert
        self._on_clear = on_clear
        # A log is mostly in time order, so emptying this costs little, and less than tracking its use.
        self._values: dict[bytes, Value] = {}
        self._size_bytes = 0

    def get_messages(self, texts: Sequence[Raw | bytes], path: str) -> list[Value]:
        """Return the value for each of `texts`. Raises `ApiError` with `path` if any is malformed.

        Each step runs on all texts before the next starts, which keeps its code in the processor's caches.
        """
        self._limit_size()
        known = self._values
        keys = list(map(xxh3_128_digest, texts))
        if new_texts := {key: text for key, text in zip(keys, texts, strict=True) if key not in known}:
            texts = list(new_texts.values())
            try:
                values = self._add_messages(canonical.decode_canonical_list(texts), texts, path)
            except DECODE_ERRORS as error:
                raise build_decode_error(error, path) from None
            known.update(zip(new_texts, values, strict=True))
        return list(map(known.__getitem__, keys))

    def get_replies(self, contents: Sequence[list[Any]]) -> list[Value]:
        """Do what `get_messages` does for the assistant messages with `contents`, which `msgspec.json` has decoded."""
        self._limit_size()
        try:
            decoded = canonical.normalize_numbers([{"role": "assistant", "content": content} for content in contents])
            return self._add_messages(decoded, [b""] * len(decoded), "response")
        except DECODE_ERRORS as error:
            raise build_decode_error(error, "response") from None

    def _limit_size(self) -> None:
        if self._size_bytes > _MAX_CACHE_BYTES:
            self._values.clear()
            self._size_bytes = 0
            self._on_clear()

    def _add_messages(self, decoded: list[Any], texts: Sequence[Raw | bytes], path: str) -> list[Value]:
        """Return the value for each of the `decoded` messages. `texts` is ignored for assistant messages."""
        known = self._values
        texts = [  # a reply and its resent copy may differ in spaces and escapes
            msgspec.json.encode(value) if type(value) is dict and value.get("role") == "assistant" else text
            for value, text in zip(decoded, texts, strict=True)
        ]
        keys = list(map(xxh3_128_digest, texts))
        indexes = {key: index for index, key in enumerate(keys) if key not in known}
        messages = [digest_message(decoded[index], path, False, xxh3_128_digest) for index in indexes.values()]
        spans = store_texts(self._text_store, [texts[index] for index in indexes.values()], indexes)
        for message, span in zip(messages, spans, strict=True):
            message.text_span = span
            self._size_bytes += message.size_bytes
        known.update(zip(indexes, map(self._convert, messages), strict=True))
        return list(map(known.__getitem__, keys))
