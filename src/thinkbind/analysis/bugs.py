"""Groups findings into bugs, and conversations by owner."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from thinkbind.analysis.report import Bug, ConversationSummary, Finding, OwnerSummary, TokenCount

MAX_SAMPLES = 3
_DIGITS = re.compile(r"\d+")


def group_findings(findings: Sequence[Finding]) -> list[list[int]]:
    """Return the indexes of the findings of each bug: errors first, and otherwise in the order of `findings`."""
    groups = defaultdict(list)
    for index in sorted(range(len(findings)), key=lambda index: findings[index].severity):
        finding = findings[index]
        groups[finding.fingerprint, finding.cause, finding.owner].append(index)
    return list(groups.values())


def list_bugs(findings: Sequence[Finding], conversations: Sequence[ConversationSummary]) -> list[Bug]:
    """Return one bug for each fingerprint and owner: errors first, then those that affect the most conversations."""
    totals = Counter(conversation.owner for conversation in conversations)
    bugs = [_build_bug(findings, indexes, totals) for indexes in group_findings(findings)]
    return sorted(bugs, key=lambda bug: (bug.severity, -bug.conversations, _compute_sort_key(bug.owner)))


def list_owners(bugs: Sequence[Bug], conversations: Sequence[ConversationSummary]) -> list[OwnerSummary]:
    """Return the totals of each owner, or an empty list if no conversation has one."""
    owners: dict[str | None, OwnerSummary] = {}
    for conversation in conversations:
        owner = owners.get(conversation.owner) or owners.setdefault(
            conversation.owner, OwnerSummary(conversation.owner)
        )
        owner.conversations += 1
        owner.requests += conversation.requests
        owner.blocks_checked += conversation.blocks_checked
        owner.unchecked_requests += conversation.unchecked_requests
    if not any(owners):
        return []
    for bug in bugs:
        owners[bug.owner].bugs += bug.severity == "error" or bug.known
    for owner in owners.values():
        is_checked = owner.blocks_checked and not owner.unchecked_requests
        owner.result = "affected" if owner.bugs else "clean" if is_checked else "not_checked"
    return sorted(owners.values(), key=lambda owner: _compute_sort_key(owner.name))


def add_token_counts(counts: Iterable[TokenCount | None]) -> TokenCount | None:
    """Return the sum of `counts`, which is an estimate if one of them is. Returns None if all are None."""
    known = [count for count in counts if count]
    if not known:
        return None
    return TokenCount(sum(count.tokens for count in known), any(count.is_estimate for count in known))


def _build_bug(findings: Sequence[Finding], indexes: list[int], totals: Counter[str | None]) -> Bug:
    members = [findings[index] for index in indexes]
    first = members[0]
    conversation_count = len({finding.conversation for finding in members})
    costs = [finding.cost for finding in members if finding.cost is not None]
    return Bug(
        fingerprint=first.fingerprint,
        cause=first.cause,
        severity=first.severity,
        known=first.known,
        owner=first.owner,
        conversations=conversation_count,
        share=conversation_count / max(conversation_count, totals[first.owner]),
        requests=sum(finding.requests for finding in members),
        blocks=sum(finding.blocks for finding in members),
        first_seen=min((finding.first_seen for finding in members if finding.first_seen), default=None),
        last_seen=max((finding.last_seen for finding in members if finding.last_seen), default=None),
        samples=indexes[:MAX_SAMPLES],
        request_ids=[finding.request_id for finding in members if finding.request_id][:MAX_SAMPLES],
        thinking_lost=add_token_counts(finding.thinking_lost for finding in members),
        cache_rewritten=add_token_counts(finding.cache_rewritten for finding in members),
        cost=math.fsum(costs) if costs else None,
    )


def _compute_sort_key(owner: str | None) -> tuple[str, str]:
    """Return a key that sorts numbers by value, so that `team-2` precedes `team-10`."""
    return _DIGITS.sub(lambda match: match[0].zfill(20), owner or ""), owner or ""
