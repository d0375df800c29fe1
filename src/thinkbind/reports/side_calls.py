"""Assigns side calls to the conversations in whose grids they are drawn."""

from collections import defaultdict
from collections.abc import Sequence

from thinkbind.analysis.records import AnalyzedExchange, ExchangeGroup
from thinkbind.analysis.report import Report
from thinkbind.analysis.retention import has_similar_setup

# With more conversations than this in one file, the position of a request says little about its conversation.
_MAX_CANDIDATES = 20
# The search needs the exchanges of every conversation, which a check of a larger log does not keep.
MAX_SEARCHED_CONVERSATIONS = 1000


def assign_side_calls(report: Report, conversations: Sequence[ExchangeGroup]) -> dict[int, int]:
    """Return the index of a conversation for each single-request conversation that is a side call of it.

    A side call has no finding, and has another system prompt or other tools than its conversation. Nothing in it
    names that conversation, so it is assigned only if its position among the requests of the same source leaves one.
    """
    if report.conversations > MAX_SEARCHED_CONVERSATIONS:
        return {}
    with_findings = {finding.conversation for finding in report.findings}
    single_requests = []
    candidates = defaultdict(list)
    for index, (summary, conversation) in enumerate(zip(report.by_conversation, conversations, strict=False)):
        first = conversation.exchanges[min(conversation.exchanges)]
        scope = (summary.scenario, summary.owner, conversation.tenant_id, first.exchange.source)
        if summary.requests > 1:
            candidates[scope].append((index, first, max(conversation.exchanges)))
        elif index not in with_findings and not first.exchange.history.list_thinking_blocks():
            single_requests.append((index, scope, first))
    assignments = {}
    for index, scope, analyzed in single_requests:
        if (parent_index := _find_parent(analyzed, candidates[scope])) is not None:
            assignments[index] = parent_index
    return assignments


def _find_parent(side_call: AnalyzedExchange, candidates: list[tuple[int, AnalyzedExchange, int]]) -> int | None:
    """Return the only candidate that is in progress at `side_call`, or the nearest one if none is.

    Each candidate is a conversation's index, its first exchange, and the index of its last request.
    """
    if not 0 < len(candidates) <= _MAX_CANDIDATES:
        return None
    if any(has_similar_setup(first.exchange, side_call.exchange) for _, first, _ in candidates):
        return None  # it is a short conversation of one of these agents
    distances = [
        (max(0, first.index - side_call.index, side_call.index - last_index), index)
        for index, first, last_index in candidates
    ]
    return min(distances)[1] if sum(not distance for distance, _ in distances) <= 1 else None
