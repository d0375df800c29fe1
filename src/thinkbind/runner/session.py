"""`BaseSession`: a loopback endpoint whose traffic is analyzed as it passes. `run` and the fixture are built on it."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from thinkbind.analysis.analyzer import TrafficAnalyzer
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.outcome import Note, NoteKind, ReportFacts
from thinkbind.analysis.records import ExchangeGroup
from thinkbind.analysis.report import Problem, Report
from thinkbind.analysis.summary import build_report
from thinkbind.analysis.text_store import SpooledTextStore
from thinkbind.binding.models import Rules
from thinkbind.captures.writer import CaptureWriter
from thinkbind.flow import Interceptor, may_hold_thinking
from thinkbind.repair.options import RepairOptions
from thinkbind.repair.summary import RepairSummary
from thinkbind.runner.middleware import SessionMiddleware
from thinkbind.server import hosting

if TYPE_CHECKING:
    from thinkbind.repair.interceptor import RepairInterceptor

MAX_REPEATED_REFUSALS = 5
_MAX_PATH_LENGTH = 200
_NO_FACTS = ReportFacts()


class BaseSession(Interceptor, ABC):
    """The request limits, the recording and the report that the simulator and the proxy have in common."""

    app: hosting.Application
    analyzer: TrafficAnalyzer
    _request_limit_advice = ""

    def __init__(
        self,
        rules: Rules,
        record_path: Path | None,
        include_content: bool,
        max_requests: int | None,
        repair: RepairOptions | None,
    ) -> None:
        self.request_count = 0
        self.has_foreign_key = False  # a request came with a key other than the dummy one that the session provides
        self.first_http_error: str | None = None  # describes the first POST that got an error status
        self.stop_reason: str | None = None  # the limit that was reached
        self.exchange_listeners: list[Callable[[Exchange], None]] = []  # called after each exchange is analyzed
        self.problems: list[Problem] = []
        self._max_requests = max_requests
        self._admitted_count = 0
        self._thinking_batch_count = 0
        self._batch_item_count = 0
        self._refusal_counts: Counter[Hashable] = Counter()
        self._text_store = SpooledTextStore() if include_content else None
        self._writer = CaptureWriter(record_path, truncate=True) if record_path else None
        self._repair = _create_repair_interceptor(rules, repair) if repair else None
        self._lock = threading.Lock()  # a report may be built while requests arrive

    @property
    def repair_summary(self) -> RepairSummary:
        """The counts of what repair has done. They stay zero without repair."""
        return self._repair.summary if self._repair else RepairSummary()

    @abstractmethod
    def build_environment(self, url: str, variables: Mapping[str, str]) -> dict[str, str]:
        """Return `variables`, changed so that a command sends its requests to `url`."""

    @abstractmethod
    def iter_notes(self) -> Iterator[Note]:
        """Yield the session's notes for the report."""

    def iter_unused_options(self) -> Iterator[str]:
        """Yield a sentence for each option that had no effect, since what it was meant to test stays untested."""
        yield from ()

    @contextmanager
    def serve(self, port: int = 0) -> Iterator[str]:
        """Serve on a loopback `port` in a background thread, and yield the URL."""
        if self._repair:
            self.analyzer.ignore_repair_insertions(self._repair.omitted_insertions)
        try:
            self._listener = hosting.create_listener("127.0.0.1", port)
            middleware = SessionMiddleware(self.app, self._admit_request, self._record_error_status, self._record_batch)
            with hosting.serve_in_background(middleware, self._listener) as url:
                yield url
        finally:
            if self._writer:
                self._writer.close()

    def list_conversations(self) -> list[ExchangeGroup]:
        """Return the conversations so far, in the order in which the report numbers them."""
        with self._lock:
            return self.analyzer.ledger.list_conversations()

    def build_report(self, allowed_causes: Collection[str] = (), facts: ReportFacts = _NO_FACTS) -> Report:
        """Return the report on the traffic so far, with the session's notes before those in `facts`."""
        with self._lock:
            notes = list(self.iter_notes())
            if self.first_http_error and not self.request_count:
                text = f"no Messages request arrived, but {self.first_http_error}"
                notes.insert(0, Note(NoteKind.NOTHING_CHECKED, text))
            facts = facts._replace(
                notes=[*notes, *facts.notes], problems=[*dict.fromkeys(self.problems), *facts.problems]
            )
            return build_report(self.analyzer, self.analyzer.ledger.list_conversations(), allowed_causes, facts)

    def _analyze(self, exchange: Exchange) -> None:
        with self._lock:
            self.analyzer.analyze(exchange)
        for notify_listener in self.exchange_listeners:
            notify_listener(exchange)

    def _iter_exchanges(self) -> Iterator[Exchange]:
        for conversation in self.analyzer.ledger.list_conversations():
            yield from (analyzed.exchange for analyzed in conversation.exchanges.values())

    def _admit_request(self) -> str | None:
        """Return the reason to refuse the next request, if a limit has been reached."""
        if self._max_requests:
            self._admitted_count += 1
            if max(self._admitted_count, self.request_count) > self._max_requests and not self.stop_reason:
                self.stop_reason = f"it went past --max-requests {self._max_requests}{self._request_limit_advice}"
        return self.stop_reason

    def _record_error_status(self, path: str, status: int) -> None:
        if not self.first_http_error:
            self.first_http_error = f"POST {path[:_MAX_PATH_LENGTH]} got a {status}; see what the agent printed"

    def _record_batch(self, raw_body: bytes) -> None:
        """Note the creation of a message batch, which passes no interceptor."""
        if may_hold_thinking(raw_body):
            self._thinking_batch_count += 1
        self._batch_item_count += raw_body.count(b'"custom_id"')

    def _count_request(self, refusal_key: Hashable | None) -> None:
        """Count a request. `refusal_key` is None unless it was refused, and is equal for equal requests."""
        self.request_count += 1
        if refusal_key and self._max_requests:
            self._refusal_counts[refusal_key] += 1
            if self._refusal_counts[refusal_key] >= MAX_REPEATED_REFUSALS:
                self.stop_reason = f"the same request was refused {MAX_REPEATED_REFUSALS} times"


def _create_repair_interceptor(rules: Rules, options: RepairOptions) -> "RepairInterceptor":
    """Return an interceptor with its state in memory. It logs nothing, because the report has its summary."""
    from thinkbind.repair.interceptor import RepairInterceptor

    logging.getLogger("thinkbind.repair").setLevel(logging.ERROR)
    return RepairInterceptor(rules, options._replace(ignores_bearer_token=True))
