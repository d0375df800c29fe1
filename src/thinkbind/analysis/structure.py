"""The *structure* of connected exchanges: everything about them that their analysis depends on.

The analysis compares digests and ids with each other, and never looks at their values. So the structure replaces each
with the position of its first occurrence. Two conversations of one agent then have equal structures if they have the
same kinds of block in the same order, and the same edits.

Each field of an exchange, a reply, a message or a block is part of the structure unchanged, unless it is named here.
Of a system prompt and a tool list, the structure has only what `compute_structure` selects.
"""

from collections.abc import Callable, Sequence
from itertools import chain, count
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Struct

from thinkbind.analysis.assumed_thinking import ASSUMED_DIGEST, REPLACED_DIGEST
from thinkbind.analysis.exchange import Exchange, Reply
from thinkbind.analysis.keys import DISTINCTIVE_TOKEN_COUNT
from thinkbind.analysis.recorded import read_recorded_verdict
from thinkbind.analysis.report import INVALID_SIGNATURE
from thinkbind.binding.digests import EMPTY_TEXT_DIGEST
from thinkbind.binding.history import EMPTY_HISTORY, Block, Message, MessageNode

_MAX_REQUEST_COUNT = 8  # the structure of a longer conversation hardly ever repeats
_MAX_MESSAGE_COUNT = 3 * _MAX_REQUEST_COUNT
# The values that the analysis does tell from all others.
_CONSTANTS = ("", b"", EMPTY_TEXT_DIGEST, ASSUMED_DIGEST, REPLACED_DIGEST)
_CONSTANT_NUMBERS: dict[object, int] = {value: number for number, value in enumerate(_CONSTANTS)}
_BLOCK_ID_FIELDS = ("digest", "call_id", "visible_text_digest", "text_prefix_hash")
# A report reads these from each exchange itself. The timestamps have decided the order already.
_REPORTED_FIELDS = ("source", "line", "request_id", "timestamp", "owner")


def _build_getter(struct_type: type[Struct], *omitted_fields: str) -> Callable[[Any], Any]:
    """Return a function that returns the fields of a `struct_type`, except `omitted_fields`."""
    return attrgetter(*(name for name in struct_type.__struct_fields__ if name not in omitted_fields))


_get_exchange_values = _build_getter(
    Exchange, "system", "stored_history", "prompt_key", "reply", "tools", *_REPORTED_FIELDS
)
_get_reply_values = _build_getter(Reply, "id", "message", "text_sample", "usage")
_get_message_values = _build_getter(Message, "blocks", "size_bytes", "text_span")
_get_block_values = _build_getter(Block, "token_count", *_BLOCK_ID_FIELDS)
_get_blocks = attrgetter("blocks")
_BLOCK_ID_GETTERS = list(map(attrgetter, _BLOCK_ID_FIELDS))
_get_system = attrgetter("system")
_get_tools = attrgetter("tools")
_get_prompt_key = attrgetter("prompt_key")
_get_template_hash = attrgetter("template_hash")
_encode_msgpack = msgspec.msgpack.Encoder().encode


class Structure(Struct, frozen=True):
    """The structure of some exchanges, and their distinct messages, system prompts and tool lists."""

    key: bytes  # equal exactly for equal structures
    parts: list[Any]  # in the same order for equal structures; each has a `text_span`


def compute_structure(exchanges: Sequence[Exchange]) -> Structure | None:
    """Return the structure of `exchanges`, which are in the order of analysis, or None if it is not worth caching.

    Equal messages, system prompts and tool lists must be the same object, and have a `text_span` with a key.
    """
    if len(exchanges) > _MAX_REQUEST_COUNT:
        return None
    values: list[object] = []
    node_numbers = {EMPTY_HISTORY: 0}
    messages = []
    previous_values = None
    for exchange in exchanges:
        history = exchange.stored_history
        if type(history) is not MessageNode or history.index >= _MAX_MESSAGE_COUNT or exchange.is_threaded:
            return None
        node = history
        while node not in node_numbers:
            node_numbers[node] = len(node_numbers)
            messages.append(node.message)
            node = node.parent
        exchange_values = _get_exchange_values(exchange)
        values += (
            exchange_values != previous_values and exchange_values,  # they are slow to encode, and mostly equal
            exchange.timestamp is None,
            history.index,
            node_numbers[history],
            node_numbers[node],
        )
        previous_values = exchange_values
        if reply := exchange.reply:
            values.append(_get_reply_values(reply))
            messages.append(reply.message)
    systems = list(map(_get_system, exchanges))
    toolsets = list(map(_get_tools, exchanges))
    distinct_messages = dict.fromkeys(messages)
    distinct_systems = dict(zip(systems, map(_get_prompt_key, exchanges), strict=True))
    block_lists = list(map(_get_blocks, (*distinct_messages, *distinct_systems)))
    blocks = list(chain.from_iterable(block_lists))
    ids = [*messages, *systems, *map(_get_template_hash, distinct_systems.values())]
    for get_id in _BLOCK_ID_GETTERS:
        ids += map(get_id, blocks)
    sections = (
        values,
        [tools.text_span and tools.text_span[2] for tools in toolsets],
        [(system.token_count, prompt_key.opening) for system, prompt_key in distinct_systems.items()],
        list(map(_get_message_values, distinct_messages)),
        list(map(len, block_lists)),
        list(map(_get_block_values, blocks)),
        [block.token_count >= DISTINCTIVE_TOKEN_COUNT for block in blocks if block.kind == "text"],
        list(map(_CONSTANT_NUMBERS.copy().setdefault, ids, count(len(_CONSTANTS)))),
    )
    try:
        return Structure(_encode_msgpack(sections), [*distinct_messages, *distinct_systems, *toolsets])
    except (UnicodeEncodeError, OverflowError):  # MessagePack has no lone surrogates and no integers beyond 64 bits
        return None


def depends_on_more_than_structure(exchanges: Sequence[Exchange]) -> bool:
    """Return whether the analysis of `exchanges` may use a value that their structure omits.

    The answer itself depends only on the structure.
    """
    replies = [exchange.reply.message for exchange in exchanges if exchange.reply]
    signed_ids = [block.digest for reply in replies for block in reply.blocks if block.status == "signed"]
    if len(set(signed_ids)) < len(signed_ids):
        return True  # a repeated signature identifies a block only within its `source`
    verdicts = filter(None, map(read_recorded_verdict, exchanges))
    if any(failing.reason == INVALID_SIGNATURE for verdict in verdicts for failing in verdict.failing):
        return True  # a rejected signature is described by its length
    histories = (node.message for exchange in exchanges for node in exchange.history.iter_backward())
    return any(message.abandoned_blocks for message in chain(replies, histories))  # their ids are not numbered
