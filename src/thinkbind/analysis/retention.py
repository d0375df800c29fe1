"""Retention: the share of its earlier thinking that the model gets back. The API does not report a loss of it."""

from collections.abc import Collection

from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.records import AnalyzedExchange, ExchangeGroup, Omission, RetentionSample, TrimState
from thinkbind.analysis.report import Severity
from thinkbind.analysis.results import Replay
from thinkbind.binding.history import SystemPrompt
from thinkbind.protocol.platforms import PLATFORMS

ERROR_THRESHOLD = 0.5
_LONG_PROMPT_TOKENS = 50
_NOT_TRIMMED = TrimState()


def has_similar_setup(first: Exchange, second: Exchange) -> bool:
    """Return whether two requests seem to come from one agent, judging by their system prompts and tools."""
    return _are_similar_prompts(first.system, second.system) and (
        first.tools.digest == second.tools.digest or _are_similar_sets(first.tools.tools, second.tools.tools)
    )


def _are_similar_prompts(first: SystemPrompt, second: SystemPrompt) -> bool:
    """Return whether two prompts are equal, start alike at a similar length, or are long and of the same length."""
    if first.digest == second.digest:
        return True
    shorter, longer = sorted((first.token_count, second.token_count))
    if shorter and first.blocks[0].text_prefix_hash == second.blocks[0].text_prefix_hash:
        return 2 * shorter >= longer
    return shorter >= _LONG_PROMPT_TOKENS and shorter >= 0.98 * longer


def _are_similar_sets(first: Collection[str], second: Collection[str]) -> bool:
    return 2 * len(set(first) & set(second)) >= len(set(first) | set(second))


def compute_trim_state(exchange: Exchange, replay: Replay, parent: AnalyzedExchange | None) -> TrimState:
    """Return whether a request cuts or rewrites earlier messages, and which thinking it may therefore leave out.

    `parent` is the exchange whose reply it continues. Removing thinking together with such a change is the vendor's
    advice. The exemption does not apply if the previous request or the previous user turn did the same.
    """
    if parent is None:
        return _NOT_TRIMMED
    inherited = parent.trim_state
    is_trimmed = replay.new_replies[-1].has_changed_prefix or _has_inexpressible_change(parent.exchange, exchange)
    if not is_trimmed and inherited == _NOT_TRIMMED:
        return _NOT_TRIMMED
    in_previous_turn = inherited.in_turn if replay.starts_turn else inherited.in_previous_turn
    in_turn = is_trimmed or (inherited.in_turn and not replay.starts_turn)
    excused_keys = inherited.excused_reply_keys
    if is_trimmed and not (in_previous_turn or inherited.in_request):
        excused_keys = frozenset(omission.reply_key for omission in replay.omissions)
    return TrimState(is_trimmed, in_turn, in_previous_turn, excused_keys)


def _has_inexpressible_change(before: Exchange, after: Exchange) -> bool:
    """Return whether the tools or the system prompt changed on a platform where that change cannot be appended."""
    platform = PLATFORMS[after.route.platform]
    return (before.tools.digest != after.tools.digest and not platform.inline_tools) or (
        before.system.digest != after.system.digest and not platform.system_messages
    )


def sample_retention(
    analyzed: AnalyzedExchange, replay: Replay, parent: AnalyzedExchange | None, conversation: ExchangeGroup
) -> RetentionSample:
    """Return how much earlier thinking a request holds, without the thinking that a client should remove."""
    exchange = analyzed.exchange
    if exchange.route.counts_tokens or parent is None:
        return RetentionSample()
    is_turn = has_similar_setup(parent.exchange, exchange)
    if not replay.omissions:
        return RetentionSample(replay.expected_count, replay.expected_count, (), is_turn)
    omissions = tuple(
        omission
        for omission in replay.omissions
        if omission.reply_key not in analyzed.trim_state.excused_reply_keys
        and omission.block.digest not in conversation.failed_block_ids
        and not _precedes_binding_error(omission, conversation)
    )
    sent_count = replay.expected_count - len(replay.omissions)
    return RetentionSample(sent_count + len(omissions), sent_count, omissions, is_turn)


def _precedes_binding_error(omission: Omission, conversation: ExchangeGroup) -> bool:
    """Return whether the API refused a request for its thinking after the omitted block was issued."""
    origin = conversation.exchanges.get(omission.origin_index)
    return (origin.sequence_number if origin else 0) <= conversation.last_binding_error


def compute_retention(sent_count: int, expected_count: int) -> float | None:
    """Return the retention from 0 to 1, or None if no reply with thinking was sent back."""
    return sent_count / expected_count if expected_count else None


def rate_loss(conversation: ExchangeGroup) -> Severity | None:
    """Return the severity of a conversation's lost thinking, or None if it lost none."""
    if conversation.sent_count == conversation.expected_count:
        return None
    return "error" if conversation.sent_count < ERROR_THRESHOLD * conversation.expected_count else "warning"
