"""What a finding costs in tokens, from the `usage` of the replies."""

from collections.abc import Collection

from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.records import AnalyzedExchange
from thinkbind.analysis.report import TokenCount
from thinkbind.binding.history import Block
from thinkbind.protocol.body import THINKING_TYPES


def count_lost_thinking(block_ids: Collection[bytes], members: list[AnalyzedExchange]) -> TokenCount | None:
    """Return the tokens of the thinking blocks `block_ids`, or None if none of their replies has `usage`.

    The count is exact if each reply gives its `thinking_tokens` and loses all of its blocks. Otherwise a reply's
    thinking is estimated as its output tokens minus its visible content, and is divided equally among its blocks.
    """
    tokens = 0
    counted_block_count = 0
    is_estimate = False
    for analyzed in members:
        reply = analyzed.exchange.reply
        lost_count = sum([issued.block.digest in block_ids for issued in analyzed.issued])
        if not (lost_count and reply and reply.usage):
            continue
        reply_tokens = reply.usage.thinking_tokens
        is_estimate |= reply_tokens is None or lost_count < len(analyzed.issued)
        if reply_tokens is None:
            visible_tokens = sum(
                block.token_count for block in reply.message.blocks if block.kind not in THINKING_TYPES
            )
            reply_tokens = max(0, reply.usage.output_tokens - visible_tokens)
        tokens += reply_tokens * lost_count // len(analyzed.issued)
        counted_block_count += lost_count
    return TokenCount(tokens, is_estimate or counted_block_count < len(block_ids)) if counted_block_count else None


def count_rewritten_cache(previous: Exchange, exchange: Exchange) -> TokenCount | None:
    """Return the input tokens of `previous` that `exchange`, which continues it, wrote to the prompt cache again.

    If `usage` has no cache counts, estimate them as the share of `previous` from the first difference on.
    Returns None if either exchange has no `usage`.
    """
    previous_usage = previous.reply and previous.reply.usage
    usage = exchange.reply and exchange.reply.usage
    if not (previous_usage and usage):
        return None
    if usage.cache_write_tokens is not None:
        return TokenCount(max(0, min(usage.cache_write_tokens, previous_usage.input_tokens - usage.cache_read_tokens)))
    old_blocks = _list_prompt_blocks(previous)
    unchanged_tokens = 0
    if previous.tools.digest == exchange.tools.digest:
        unchanged_tokens = previous.tools.token_count
        for old_block, new_block in zip(old_blocks, _list_prompt_blocks(exchange), strict=False):
            if old_block.digest != new_block.digest:
                break
            unchanged_tokens += old_block.token_count
    total_tokens = previous.tools.token_count + sum([block.token_count for block in old_blocks])
    changed_share = 1 - unchanged_tokens / max(1, total_tokens)
    return TokenCount(min(usage.input_tokens, round(changed_share * previous_usage.input_tokens)), is_estimate=True)


def _list_prompt_blocks(exchange: Exchange) -> list[Block]:
    """Return the blocks of a request in the order in which the API caches them, after the tools."""
    blocks = list(exchange.system.blocks)
    for node in exchange.history.list_nodes():
        blocks += node.message.blocks
    return blocks
