"""Adds the user's text to findings. Reading and masking text is slow, so a large log quotes only some findings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from thinkbind.analysis.bugs import MAX_SAMPLES, group_findings
from thinkbind.analysis.records import ExchangeGroup, Quote
from thinkbind.analysis.report import Finding
from thinkbind.analysis.text_store import TextReader
from thinkbind.analysis.whole_messages import quote_messages
from thinkbind.credentials import mask_credentials

_MAX_QUOTED_FINDINGS = 100  # besides the samples of each bug

# By the request index and the cause of a finding.
Quotes: TypeAlias = Mapping[tuple[int, str], Quote]


def collect_quotes(findings: Sequence[Finding], conversations: Iterable[ExchangeGroup]) -> Quotes:
    """Return the quotes for those of the sorted `findings` that a report quotes, also after a merge with others."""
    return select_quotes(
        findings,
        {
            (accumulator.finding.request, accumulator.finding.cause): accumulator.quote
            for conversation in conversations
            for accumulator in list(conversation.accumulators.values())
            if accumulator.quote
        },
    )


def select_quotes(findings: Sequence[Finding], quotes: Quotes) -> Quotes:
    """Return the `quotes` of the first of the sorted `findings`, and of the samples of each bug."""
    keys = [
        (finding.request, finding.cause) for finding in (*findings[:_MAX_QUOTED_FINDINGS], *_list_samples(findings))
    ]
    return {key: quotes[key] for key in keys if key in quotes}


def add_excerpt(finding: Finding, quote: Quote, text_reader: TextReader) -> None:
    """Set the label and the excerpt of `finding`, and extend its path to the field that differs."""
    finding.label = quote.label and mask_credentials(quote.label)
    if quote.build_excerpt:
        excerpt = quote.build_excerpt(text_reader)
        finding.path = f"{finding.path}{excerpt.field}"
        finding.before = excerpt.before
        finding.after = excerpt.after
        finding.pattern = finding.pattern or excerpt.pattern


def add_whole_messages(findings: Sequence[Finding], quotes: Quotes, text_reader: TextReader) -> None:
    """Set `messages` on the samples of each bug in `findings`."""
    for finding in _list_samples(findings):
        if (quote := quotes.get((finding.request, finding.cause))) and quote.spans:
            finding.messages = quote_messages(text_reader, quote.spans)


def _list_samples(findings: Sequence[Finding]) -> list[Finding]:
    return [findings[index] for group in group_findings(findings) for index in group[:MAX_SAMPLES]]
