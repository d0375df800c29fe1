"""Builds a `Finding` from a cause's manual page."""

from typing import Any

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.fingerprints import compute_fingerprint
from thinkbind.analysis.records import AnalyzedExchange, ExchangeGroup
from thinkbind.analysis.report import Finding, Severity


def build_finding(
    cause: Cause,
    severity: Severity,
    analyzed: AnalyzedExchange,
    conversation: ExchangeGroup,
    origin_index: int | None = None,
    variant: str = "",
    **fields: Any,
) -> Finding:
    """Return a finding about the request `analyzed`.

    `variant` separates the bugs of one agent that have the same cause. `fields` are further fields of `Finding`.
    """
    finding = Finding(
        cause=cause.value,
        severity=severity,
        title="",
        help=cause.page.help,
        conversation=0,
        request=0,
        fingerprint=compute_fingerprint(cause, variant, analyzed.exchange, conversation),
        **fields,
    )
    locate_finding(finding, analyzed.exchange, analyzed.index, origin_index)
    return finding


def locate_finding(finding: Finding, exchange: Exchange, request_index: int, origin_index: int | None) -> None:
    """Set the fields of `finding` that name its request, which is `exchange`, and the origin of its block."""
    finding.title = Cause(finding.cause).format_title(request_index, origin_index)
    finding.request = request_index
    finding.origin = origin_index
    finding.source = exchange.source
    finding.line = exchange.line
    finding.request_id = exchange.request_id or (exchange.reply and exchange.reply.id) or None
