"""`LogParser`: the request parser for logs, which has one thread and reads the user's own files."""

from collections.abc import Iterable
from typing import Any

from msgspec import Raw
from xxhash import xxh3_128_digest

from thinkbind.binding.digests import encode_reply
from thinkbind.binding.history import Message, MessageNode, NodeTable, TextSpan
from thinkbind.binding.parser import RequestParser, TextStore
from thinkbind.captures.message_cache import MessageCache
from thinkbind.protocol.errors import ApiError

_MAX_NODE_COUNT = 30_000


class _KeyOnlyTextStore:
    """A `TextStore` that discards the text. Its spans still have the keys by which equal messages are recognized."""

    def put(self, text: Raw | bytes, key: bytes = b"") -> TextSpan:
        """Return an empty span with `key`."""
        return 0, 0, key


class LogParser(RequestParser):
    """A `RequestParser` that digests a reply once for its response and for the requests that send it back.

    Its cache keys and the digests of its system prompts use the hash of `MessageCache` too.
    """

    _hash_bytes = staticmethod(xxh3_128_digest)
    _min_checkpoint_bytes = 2**14

    def __init__(self, text_store: TextStore | None = None) -> None:
        self.text_store = text_store or _KeyOnlyTextStore()
        super().__init__(text_store=self.text_store)
        self._node_table = NodeTable()  # its nodes keep their messages alive
        self._known_messages = MessageCache[Message](
            self.text_store, lambda message: message, self._node_table.nodes.clear
        )

    def parse_messages(self, history: MessageNode, messages: Iterable[Raw | bytes]) -> MessageNode:
        """Return `history` extended by `messages`, each of which is the JSON of one message."""
        if len(self._node_table.nodes) > _MAX_NODE_COUNT:
            self._node_table.nodes.clear()
        texts = list(messages)
        try:
            return self._node_table.append_messages(history, self._known_messages.get_messages(texts, "messages"))
        except ApiError:  # repeat them one by one, so that the error has the index
            for index, text in enumerate(texts, history.index + 1):
                self._known_messages.get_messages([text], f"messages.{index}")
            raise

    def parse_reply(self, content: list[Any]) -> Message:
        """Return the assistant message with `content`. Raises `ApiError` if it is malformed."""
        return self._known_messages.get_messages([encode_reply(content)], "response")[0]
