"""`Monitor`: turns the proxy's traffic into log lines, metrics and a page. None of them holds any of its text."""

import logging
import math
import time
from collections import OrderedDict

from thinkbind.analysis.analyzer import AnalysisResult, TrafficAnalyzer
from thinkbind.analysis.interceptors import build_exchange, parse_flow
from thinkbind.analysis.ledger import LedgerLimits
from thinkbind.analysis.outcome import Note, NoteKind, ReportFacts
from thinkbind.analysis.records import ExchangeGroup
from thinkbind.analysis.report import Finding
from thinkbind.analysis.summary import build_report
from thinkbind.binding.models import Rules
from thinkbind.flow import Flow, FlowError, Interceptor
from thinkbind.proxy.metrics import OTHER_MODEL, ProxyMetrics
from thinkbind.reports import ReportFormat, render_report

_PAGE_CONVERSATION_COUNT = 20  # with a finding, and as many of any kind
_EVICTION_LOG_INTERVAL_SECONDS = 60
_log = logging.getLogger("thinkbind")


class Monitor(Interceptor):
    """Analyzes flows in a ledger of at most `max_bytes`. Only `error` may be called from more than one thread."""

    def __init__(self, rules: Rules, max_bytes: int, has_owners: bool = False) -> None:
        self.metrics = ProxyMetrics(rules.models, has_owners)
        self._has_owners = has_owners
        self.analyzer = TrafficAnalyzer(rules, limits=LedgerLimits(max_bytes))
        self._recent: OrderedDict[int, ExchangeGroup] = OrderedDict()
        self._recent_with_findings: OrderedDict[int, ExchangeGroup] = OrderedDict()
        self._logged_forgotten_count = 0
        self._eviction_logged_at = -math.inf
        ledger = self.analyzer.ledger
        add_reading = self.metrics.add_reading
        add_reading("callers", "Callers that have a conversation in the ledger.", lambda: ledger.tenant_count)
        add_reading("ledger_bytes", "The estimated size of the ledger.", lambda: ledger.size_bytes)
        add_reading("forgotten_ledgers_total", "Conversations evicted.", lambda: ledger.forgotten_conversation_count)
        add_reading("forgotten_blocks_total", "Thinking blocks evicted.", lambda: ledger.forgotten_block_count)

    def request(self, flow: Flow) -> None:
        """Parse the request, so that its body need not be kept until the response arrives."""
        parse_flow(flow, self.analyzer.parser)

    def response(self, flow: Flow) -> None:
        """Analyze the exchange, and log and count what it shows."""
        if not flow.request:
            return
        exchange = build_exchange(flow, None)
        result = self.analyzer.analyze(exchange)
        self._log_evictions()
        if result.analyzed.exchange.unchecked_reason:
            flow.error = FlowError.UNKNOWN_THREAD
            return
        model = self._get_model_label(exchange.model)
        findings = [*result.findings, *filter(None, [result.lost_thinking])]
        owner_label = (flow.owner,) if self._has_owners else ()
        for finding in findings:
            self.metrics.findings.labels(model, finding.cause, finding.severity, *owner_label).inc()
            _log_finding(finding, result, flow, model)
        if findings or result.conversation.id in self._recent_with_findings:
            _mark_recent(self._recent_with_findings, result.conversation)
        _mark_recent(self._recent, result.conversation)
        self._count_request(result, model, owner_label)

    def error(self, flow: Flow) -> None:
        """Count a request that was not fully checked."""
        assert flow.error
        self.metrics.unchecked_requests.labels(flow.error.value).inc()

    def render_page(self) -> str:
        """Return the HTML report on the most recent conversations."""
        conversations = [group for _, group in sorted((self._recent_with_findings | self._recent).items())]
        request_count = self.analyzer.ledger.request_count
        texts = [f"these are the most recent conversations of {request_count:,} requests since the start"]
        for error in FlowError:
            if count := self.metrics.get_unchecked_count(error):
                texts.append(f"{count:,} of the requests were not checked: {error.description}")
        if count := self.analyzer.ledger.forgotten_block_count:
            texts.append(f"{count:,} thinking blocks were forgotten to stay within --memory")
        facts = ReportFacts([Note(NoteKind.HINT, text) for text in texts])
        report = build_report(self.analyzer, conversations, facts=facts)
        for summary in report.by_conversation:
            summary.model = self._get_model_label(summary.model)
        return render_report(report, ReportFormat.html, conversations)

    def _get_model_label(self, name: str) -> str:
        model = self.analyzer.rules.get_model(name)
        return model.id if model.known else OTHER_MODEL

    def _count_request(self, result: AnalysisResult, model: str, owner_label: tuple[str, ...]) -> None:
        metrics = self.metrics
        analyzed = result.analyzed
        for reason in {failing.reason for failing in result.failing}:
            metrics.mismatched_requests.labels(model, reason, *owner_label).inc()
        for reason in {failing.reason for failing in analyzed.recorded or ()}:
            metrics.api_verdicts.labels(model, reason).inc()
        if analyzed.first_seen:
            metrics.untraced_blocks.inc(len(analyzed.first_seen))
        status = analyzed.exchange.status
        metrics.responses.labels(f"{status // 100}xx" if status else "none").inc()
        metrics.requests.labels(model, *owner_label).inc()

    def _log_evictions(self) -> None:
        block_count = self.analyzer.ledger.forgotten_block_count - self._logged_forgotten_count
        if block_count and time.monotonic() - self._eviction_logged_at >= _EVICTION_LOG_INTERVAL_SECONDS:
            self._logged_forgotten_count += block_count
            self._eviction_logged_at = time.monotonic()
            message = "the ledger is full and forgot %d thinking blocks; edits before them are missed; raise --memory"
            _log.warning(message, block_count, extra={"fields": {"event": "blocks_forgotten", "blocks": block_count}})


def _mark_recent(conversations: OrderedDict[int, ExchangeGroup], conversation: ExchangeGroup) -> None:
    conversations[conversation.id] = conversation
    conversations.move_to_end(conversation.id)
    if len(conversations) > _PAGE_CONVERSATION_COUNT:
        conversations.popitem(last=False)


def _log_finding(finding: Finding, result: AnalysisResult, flow: Flow, model: str) -> None:
    fields = {
        "event": "finding",
        "cause": finding.cause,
        "model": model,
        "path": finding.path,
        "block": finding.block,
        "effect": finding.effect,
        "retention": finding.retention,
        "caller": flow.tenant_id,
        "conversation": result.conversation.id + 1,
        "request": result.analyzed.index + 1,
        "request_id": flow.request_id or None,
        "fingerprint": finding.fingerprint,
        "repair": finding.repair,
        "owner": flow.owner or None,
    }
    level = logging.ERROR if finding.severity == "error" else logging.WARNING
    _log.log(level, "%s", finding.title, extra={"fields": fields})
