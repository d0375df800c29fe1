"""A conversation as a grid that shows what became of each thinking block in each request."""

from collections.abc import Sequence
from heapq import merge
from itertools import chain, repeat
from typing import NamedTuple

from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.records import AnalyzedExchange, ExchangeGroup
from thinkbind.binding.state import PREFIX_MISMATCH, Mismatch

ISSUED = "+"
KEPT = "k"
UNTRACED = "?"
DROPPED = "d"
REFUSED = "x"
LET_THROUGH = "l"
LEFT_OUT = "-"
SIDE_CALL = "s"
_LATENT = "~"  # stale on a model without the prefix check


class Timeline(NamedTuple):
    """The grid of one conversation."""

    request_indexes: list[int]
    block_count: int
    rows: list[str]  # for each request, one state for each block that has been issued so far


def get_block_state(mismatch: Mismatch, exchange: Exchange) -> str:
    """Return the state of a block that has a mismatch in `exchange`."""
    if mismatch.reaches_model:
        return LET_THROUGH if mismatch.reason else _LATENT
    is_refused = mismatch.reason in (None, PREFIX_MISMATCH) and exchange.mismatch_behavior != "drop_block"
    return REFUSED if is_refused and not exchange.reply else DROPPED


def build_timeline(conversation: ExchangeGroup, side_call_indexes: Sequence[int] = ()) -> Timeline:
    """Return the grid of `conversation`, with a full-width row for each request in `side_call_indexes`."""
    # The order of analysis follows the conversation, also where the log scatters it over files.
    exchanges = list(conversation.exchanges.values())
    untraced_ids = {
        issued.block.digest for analyzed in exchanges for issued in analyzed.first_seen if not issued.is_traced
    }
    columns: dict[bytes, None] = {}
    rows = {}
    for analyzed in exchanges:
        states = _list_sent_states(analyzed, untraced_ids)
        states.update((issued.block.digest, ISSUED) for issued in analyzed.issued)
        columns.update(dict.fromkeys(states))
        row = "".join(states.get(block_id, LEFT_OUT) for block_id in columns)
        rows[analyzed.index] = row.replace(_LATENT, KEPT if conversation.reaches_prefix_check else LET_THROUGH)
    request_indexes = list(merge(list(rows), sorted(side_call_indexes)))
    rows.update(dict.fromkeys(side_call_indexes, SIDE_CALL * len(columns)))
    return Timeline(request_indexes, len(columns), [rows[index] for index in request_indexes])


def _list_sent_states(analyzed: AnalyzedExchange, untraced_ids: set[bytes]) -> dict[bytes, str]:
    states = chain(*(repeat(state, count) for state, count in analyzed.block_states), repeat(KEPT))
    return {
        block.digest: UNTRACED if state == KEPT and block.digest in untraced_ids else state
        for (_, block), state in zip(analyzed.exchange.history.list_thinking_blocks(), states, strict=False)
    }
