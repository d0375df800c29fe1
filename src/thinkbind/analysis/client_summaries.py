"""Detects a client's own compaction: its history shrinks and then quotes a reply that was never sent back."""

from collections import defaultdict, deque
from collections.abc import Sequence

from thinkbind.analysis.records import AnalyzedExchange
from thinkbind.analysis.text_store import TextReader

_MAX_CANDIDATES = 8
_SUMMARY_MESSAGE_COUNT = 3  # a summary is looked for in this many messages at the start


def count_client_summaries(exchanges: Sequence[AnalyzedExchange], text_reader: TextReader) -> int:
    """Return how often a client replaced its history with a summary. `exchanges` are in log order."""
    if not any(analyzed.exchange.reply and analyzed.exchange.reply.text_sample for analyzed in exchanges):
        return 0
    summary_count = 0
    longest: dict[tuple[str, bytes], int] = {}  # the most messages that each agent has sent, in each file
    candidates: defaultdict[str, deque[AnalyzedExchange]] = defaultdict(lambda: deque(maxlen=_MAX_CANDIDATES))
    for analyzed in exchanges:
        exchange = analyzed.exchange
        agent_key = exchange.source, exchange.tools.digest if exchange.tools.tools else exchange.system.digest
        if exchange.history.index > longest.get(agent_key, 0):
            longest[agent_key] = exchange.history.index
        elif analyzed.starts_history and agent_key in longest:
            summary = _find_quoted_reply(analyzed, candidates[exchange.source], text_reader)
            if summary:
                summary_count += 1
                candidates[exchange.source].remove(summary)
        if exchange.reply and exchange.reply.text_sample and not analyzed.is_reply_resent:
            candidates[exchange.source].append(analyzed)
    return summary_count


def _find_quoted_reply(
    analyzed: AnalyzedExchange, candidates: deque[AnalyzedExchange], text_reader: TextReader
) -> AnalyzedExchange | None:
    if not candidates:
        return None
    messages = [node.message for node in analyzed.exchange.history.list_nodes()]
    # An assistant message with thinking is a reply, and no summary.
    opening = (m for m in messages[:_SUMMARY_MESSAGE_COUNT] if all(block.status != "signed" for block in m.blocks))
    text = b"".join(text_reader.read_bytes(message.text_span) for message in opening if message.text_span)
    for candidate in candidates:
        reply, question = candidate.exchange.reply, candidate.exchange.history.message
        if reply and reply.text_sample in text and all(message.blocks != question.blocks for message in messages):
            return candidate
    return None
