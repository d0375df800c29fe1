"""Converts the token counts of bugs to money, with prices that the user supplies."""

import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from thinkbind.analysis.completion import complete_report
from thinkbind.analysis.outcome import Note, ReportFacts
from thinkbind.analysis.report import Finding, NoteKind, Report

_TOKENS_PER_PRICE = 1_000_000
_Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


class Price(Struct, frozen=True, forbid_unknown_fields=True):
    """The prices of one model for a million tokens, in any one currency."""

    output: _Amount
    cache_write: _Amount
    cache_read: _Amount


def parse_prices(table: object) -> dict[str, Price]:
    """Return the prices in `table`, by model. Raises `ValueError` with the name of the model that is invalid."""
    prices = {}
    for model, value in msgspec.convert(table, dict[str, Any]).items():
        try:
            prices[model] = msgspec.convert(value, Price)
        except msgspec.ValidationError as error:
            raise ValueError(f"model {model!r}: {error}") from None
    return prices


def apply_prices(report: Report, prices: Mapping[str, Price] | None) -> Report:
    """Return `report` with the cost of each finding and bug. The keys of `prices` are model ids or glob patterns."""
    if not prices:
        return report
    unpriced_models = set()

    @cache
    def find_price(model: str) -> Price | None:
        matches = (price for pattern, price in prices.items() if fnmatchcase(model, pattern))
        return prices.get(model) or next(matches, None)

    def add_cost(finding: Finding) -> Finding:
        if not (finding.thinking_lost or finding.cache_rewritten):
            return finding
        model = report.by_conversation[finding.conversation].model
        if (price := find_price(model)) is None:
            unpriced_models.add(model)
            return finding
        cost = finding.thinking_lost.tokens * price.output if finding.thinking_lost else 0.0
        if finding.cache_rewritten:
            cost += finding.cache_rewritten.tokens * max(0.0, price.cache_write - price.cache_read)
        return replace(finding, cost=cost / _TOKENS_PER_PRICE)

    findings = list(map(add_cost, report.findings))
    text = f"the cost omits the models that have no price: {', '.join(sorted(unpriced_models))}"
    facts = ReportFacts([Note(NoteKind.HINT, text)] if unpriced_models else [])
    return complete_report(replace(report, findings=findings), facts)
