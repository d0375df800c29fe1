"""The interceptor that passes the flows of `Guard` to the analyzer."""

import threading
from collections.abc import Set

from msgspec.structs import replace

from thinkbind.analysis.analyzer import TrafficAnalyzer
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.report import Finding
from thinkbind.binding.digests import compute_thinking_id
from thinkbind.binding.models import Model
from thinkbind.client.guard.flows import SdkFlow
from thinkbind.client.guard.parsing import SdkBodyParser
from thinkbind.client.guard.prediction import BlockId, InspectedRequest, Prediction
from thinkbind.client.guard.reporting import GuardReporter, find_caller, format_findings
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Flow, Interceptor
from thinkbind.protocol.body import Json
from thinkbind.rewrite.recovery import list_dropped_blocks

_MAX_CHECKPOINT_BYTES = 4 * 2**20


class BrokenThinkingError(ThinkbindError):
    """Raised in strict mode instead of sending a request whose thinking an edit has invalidated."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(findings)
        self.findings = findings

    def __str__(self) -> str:
        return format_findings(self.findings)


class GuardInterceptor(Interceptor):
    """Analyzes each `SdkFlow` before it is sent, and records its response. Thread-safe."""

    def __init__(self, analyzer: TrafficAnalyzer, reporter: GuardReporter, strict: bool) -> None:
        self._analyzer = analyzer
        self._parser = SdkBodyParser(analyzer.parser, _MAX_CHECKPOINT_BYTES)
        self._reporter = reporter
        self._strict = strict
        self._lock = threading.Lock()  # protects the analyzer and the parser

    def request(self, flow: Flow) -> None:
        """Analyze the request and report its new findings. In strict mode, raise `BrokenThinkingError` for an edit."""
        assert isinstance(flow, SdkFlow)
        blocking_edits: list[Finding] = []
        with self._reporter.suppress_faults("analyze a request"):
            blocking_edits = self._analyze_request(flow)
        if blocking_edits:
            raise BrokenThinkingError(blocking_edits)

    def response(self, flow: Flow) -> None:
        """Record the response, so that the next request is validated against it, and report dropped blocks."""
        assert isinstance(flow, SdkFlow)
        assert flow.response
        if flow.analyzed is not None:
            with self._reporter.suppress_faults("record a response"), self._lock:
                self._analyzer.add_response(flow.analyzed, flow.response)
        self._reporter.report_forgotten_blocks(self._analyzer.ledger.forgotten_block_count)
        if not flow.has_reported_drops and (dropped := list_dropped_blocks(flow.response.body or {})):
            flow.has_reported_drops = True
            self._reporter.report_dropped_blocks(dropped)

    def has_block(self, block_type: str, signature: str) -> bool:
        """Return whether the ledger has the thinking block with `signature`."""
        with self._lock:
            return self._analyzer.ledger.get_block(compute_thinking_id(block_type, signature)) is not None

    def inspect_request(self, body: Json, model: Model) -> InspectedRequest:
        """Parse the request `body` without recording it."""
        with self._lock:
            parsed = self._parser.parse_body(body)
        return InspectedRequest(body, parsed, model)

    def predict_failures(self, request: InspectedRequest, removed_ids: Set[BlockId]) -> Prediction:
        """Return the blocks of `request` that may fail once the blocks `removed_ids` are stripped."""
        with self._lock:
            return request.predict(self._analyzer.ledger, self._analyzer.rules, removed_ids)

    def _analyze_request(self, flow: SdkFlow) -> list[Finding]:
        """Return the edits that must block the request, including those reported earlier."""
        with self._lock:
            flow.request = self._parser.parse_body(flow.body)
            result = self._analyzer.analyze(Exchange.from_flow(flow), pending=True)
            flow.analyzed = result.analyzed
            edits = result.list_edits()
        self._reporter.report_request(list(result.findings), edits)
        if result.lost_thinking:
            self._reporter.report_lost_thinking(result.conversation.id, result.lost_thinking)
        if not self._strict or flow.request.body.mismatch_behavior == "drop_block":
            return []
        return [replace(edit, caller=find_caller()) for edit in edits]
