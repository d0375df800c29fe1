"""The keys under which an exchange is indexed. All are 64-bit hashes that are equal in every process."""

from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from thinkbind.analysis.records import AnalyzedExchange, HistoryPosition
from thinkbind.binding.history import Block, Message, MessageNode
from thinkbind.protocol.body import THINKING_TYPES

# A text with at least this many tokens identifies a reply on its own.
DISTINCTIVE_TOKEN_COUNT = 14


def compute_key(*parts: object) -> int:
    """Return the key for a sequence of strings, bytes and integers."""
    return xxh3_64_intdigest(repr(parts).encode())


def advance_position(position: HistoryPosition, message: Message) -> HistoryPosition:
    """Return the position of a history after `message` is appended to it."""
    content_hash = position.content_hash
    exact_hash = position.exact_hash
    for block in message.blocks:
        exact_hash = xxh3_64_intdigest(block.digest, exact_hash)
        if block.kind not in THINKING_TYPES:
            content_hash = xxh3_64_intdigest(block.digest, content_hash)
    return HistoryPosition(content_hash, exact_hash)


def is_reply_node(node: MessageNode) -> bool:
    """Return whether the message at `node` may be a reply."""
    return may_be_reply(node.message, not node.index)


def may_be_reply(message: Message, is_first: bool) -> bool:
    """Return whether `message` is an assistant message, or `is_first` in its history and starts with a compaction."""
    return message.role == "assistant" or bool(is_first and message.blocks and message.blocks[0].kind == "compaction")


def list_content_keys(node: MessageNode) -> list[int]:
    """Return the keys that identify the reply at `node` without its thinking, most reliable first.

    These are the ids of its tool calls. Without calls, they are the start of each text together with the block that
    the reply answers, and then each text that is long enough to be unique.
    """
    blocks = node.message.blocks
    if call_keys := [xxh3_64_intdigest(block.call_id.encode()) for block in blocks if block.kind == "tool_use"]:
        return call_keys
    question = node.parent.message.blocks
    return list_text_keys(blocks, question[-1].digest if question else b"")


def list_text_keys(blocks: Iterable[Block], question_digest: bytes) -> list[int]:
    """Return the content keys of a reply without calls. `question_digest` is of the block before it, if it has one."""
    texts = [block for block in blocks if block.kind == "text"]
    keys = [xxh3_64_intdigest(question_digest, text.text_prefix_hash) for text in texts] if question_digest else []
    return keys + [xxh3_64_intdigest(text.digest) for text in texts if text.token_count >= DISTINCTIVE_TOKEN_COUNT]


def list_reply_keys(analyzed: AnalyzedExchange, node: MessageNode) -> list[int]:
    """Return the keys under which `analyzed` is found when its reply at `node` comes back without a signature."""
    reply = analyzed.exchange.reply
    if reply is None:
        # Without responses, an equal text may be another request's reply that had no thinking. Call ids are unique.
        has_call = any(block.kind == "tool_use" for block in node.message.blocks)
        return list_content_keys(node) if has_call else [analyzed.position.content_hash]
    thread_keys = [compute_thread_key(reply.id)] if analyzed.exchange.is_threaded else []
    return [analyzed.position.content_hash, *list_content_keys(node), *thread_keys]


def compute_thread_key(reply_id: str) -> int:
    """Return the key of the exchange whose reply has `reply_id`, in a thread."""
    return compute_key("thread", reply_id)


def compute_unanswered_key(position: HistoryPosition) -> int:
    """Return the key of a request at `position` that has no recorded reply."""
    return compute_key("unanswered", position.exact_hash)
