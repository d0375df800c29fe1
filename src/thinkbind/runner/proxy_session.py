"""`ProxySession`: the session of `thinkbind run --upstream`, which forwards with the user's own credentials."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from thinkbind.analysis.analyzer import TrafficAnalyzer
from thinkbind.analysis.interceptors import build_exchange, parse_flow
from thinkbind.analysis.outcome import Note, NoteKind
from thinkbind.binding.models import Rules
from thinkbind.flow import Flow, FlowError
from thinkbind.proxy.forwarding import Proxy
from thinkbind.proxy.upstream import Upstream
from thinkbind.proxy.worker import AnalysisWorker
from thinkbind.repair.options import RepairOptions
from thinkbind.runner import environment
from thinkbind.runner.session import BaseSession


class ProxySession(BaseSession):
    """Forwards requests to `upstream`, and takes its verdicts from the ledger."""

    def __init__(
        self,
        rules: Rules,
        upstream: Upstream,
        record_path: Path | None,
        include_content: bool,
        max_requests: int | None,
        repair: RepairOptions | None = None,
    ) -> None:
        super().__init__(rules, record_path, include_content, max_requests, repair)
        self.analyzer = TrafficAnalyzer(rules, self._text_store)
        self.app = Proxy(upstream, AnalysisWorker(self, math.inf, self._writer), [self._repair] if self._repair else [])
        self._upstream = upstream
        self._errors: list[FlowError] = []
        self._errors_with_thinking: set[FlowError] = set()

    def request(self, flow: Flow) -> None:
        """Parse a request. All credentials count as one tenant, since they belong to one user's processes."""
        flow.source = "run"
        flow.tenant_id = ""
        parse_flow(flow, self.analyzer.parser)
        if flow.error and flow.may_hold_thinking:
            self._errors_with_thinking.add(flow.error)

    def response(self, flow: Flow) -> None:
        """Analyze a request that the upstream has answered."""
        refusal_key = None
        if flow.request:
            exchange = build_exchange(flow, self._text_store)
            self._analyze(exchange)
            if exchange.status == 400:
                refusal_key = exchange.history, exchange.system.digest, exchange.tools.digest
        self._count_request(refusal_key)

    def error(self, flow: Flow) -> None:
        """Count a request that was not fully checked."""
        assert flow.error
        self._errors.append(flow.error)
        if flow.error in (FlowError.INTERNAL_ERROR, FlowError.INVALID_RESPONSE):
            self._errors_with_thinking.add(flow.error)

    def build_environment(self, url: str, variables: Mapping[str, str]) -> dict[str, str]:
        """Return `variables` with the base URLs of the upstream set to `url`."""
        self._upstream.check_no_loop(self._listener)
        return environment.build_proxy_environment(url, self._upstream.url, variables)

    def iter_notes(self) -> Iterator[Note]:
        """Yield notes on unchecked requests, and on unusual statuses."""
        if self._thinking_batch_count:
            text = f"{self._thinking_batch_count} of the message batches held thinking, and were not checked"
            yield Note(NoteKind.UNCHECKED_THINKING, text)
        for error, count in Counter(self._errors).items():
            kind = NoteKind.UNCHECKED_THINKING if error in self._errors_with_thinking else NoteKind.HINT
            yield Note(kind, f"{count} of the requests were not checked: {error.description}")
        for status, count in Counter(exchange.status for exchange in self._iter_exchanges()).items():
            if status not in (None, 200, 400):
                yield Note(NoteKind.HINT, f"{count} of the requests got a {status}")
