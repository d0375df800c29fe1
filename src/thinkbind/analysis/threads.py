"""Rebuilds the full request behind one that continues a thread."""

from functools import reduce

from msgspec.structs import replace

from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.keys import compute_thread_key
from thinkbind.analysis.ledger import Ledger
from thinkbind.binding.history import EMPTY_HISTORY
from thinkbind.binding.parser import RequestParser


def expand_thread(exchange: Exchange, ledger: Ledger, parser: RequestParser) -> Exchange:
    """Return `exchange` with the system prompt, tools and history of its thread, or marked as unchecked."""
    if not exchange.previous_message_id:
        return exchange
    candidates = ledger.find_exchanges(compute_thread_key(exchange.previous_message_id))
    previous = candidates[-1].exchange if candidates else None
    if previous is None or previous.reply is None:
        reason = "it continues a thread whose start was not seen"
        # The API does not know the thread either if it answers 404, and the client then sends the history in full.
        return replace(exchange, unchecked_reason=reason, has_unchecked_thinking=exchange.status != 404)
    reply = previous.reply.message
    messages = [node.message for node in exchange.history.list_nodes()]
    history = previous.history
    if reply.sent_block_count:
        messages.insert(0, reply)
        history = EMPTY_HISTORY if previous.is_compaction else history
    history = reduce(parser.append_message, messages, history)
    return replace(
        exchange,
        system=previous.system,
        prompt_key=previous.prompt_key,
        tools=previous.tools,
        stored_history=history,
        previous_message_id=None,
    )
