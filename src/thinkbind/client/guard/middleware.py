"""`Guard`: sends each SDK request as a flow, and retries it if the API refuses its thinking."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from anthropic import APIRequest, APIResponse, AsyncAPIResponse, AsyncCallNext, CallNext, Middleware

from thinkbind.analysis.analyzer import TrafficAnalyzer
from thinkbind.analysis.ledger import LedgerLimits
from thinkbind.analysis.report import Finding
from thinkbind.binding.models import CURRENT, load_rules
from thinkbind.client.guard.analysis import GuardInterceptor
from thinkbind.client.guard.flows import SdkFlow, create_flow, find_route, get_body
from thinkbind.client.guard.registry import iter_newest_blocks
from thinkbind.client.guard.repair import SdkRepairCall, create_repair_interceptor
from thinkbind.client.guard.reporting import Counts, GuardReporter, Recovery
from thinkbind.client.guard.retries import RetryHandler, RetryState
from thinkbind.client.guard.streams import OpenResponses
from thinkbind.client.replies import decode_response_body
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Flow, Response
from thinkbind.protocol.routes import Route
from thinkbind.repair.interceptor import RepairInterceptor
from thinkbind.repair.options import RepairOptions
from thinkbind.repair.summary import RepairSummary

_BYTES_PER_BLOCK = 350  # of the ledger, for each block of `capacity`
_MIN_LEDGER_BYTES = 32 * 2**20


@dataclass(slots=True)
class _Call:
    """One SDK call. `state` starts from the repaired request."""

    state: RetryState
    repair: SdkRepairCall | None


class Guard(Middleware):
    """SDK middleware that reports edits and recovers from the binding 400: `Anthropic(middleware=[Guard()])`.

    One instance may serve many clients, threads and tasks.

    With `strict`, it raises `BrokenThinkingError` instead of sending an edited history, and never retries.
    `on_edit` is called with each new `Finding`, and `on_recovery` before each retry. `capacity` is the maximum number
    of thinking blocks that it tracks. `rules` is the name or the path of a model table.

    With `repair`, it converts edits to appended messages before it analyzes a request, which changes what the model
    reads. `repair_user_text` also restores edited user messages. Repair keeps its state in memory, or else in the
    SQLite file `state`, encrypted with the key ring.
    """

    def __init__(
        self,
        *,
        strict: bool = False,
        on_edit: Callable[[Finding], object] | None = None,
        on_recovery: Callable[[Recovery], object] | None = None,
        capacity: int = 200_000,
        rules: str | Path = CURRENT,
        repair: bool = False,
        repair_user_text: bool = False,
        state: str | Path | None = None,
    ) -> None:
        if capacity < 2:
            raise ThinkbindError(f"Guard: `capacity` must be at least 2, not {capacity}")
        if state is not None and not (repair or repair_user_text):
            raise ThinkbindError("Guard: `state` has no effect without `repair=True`")
        analyzer = TrafficAnalyzer(
            load_rules(rules), limits=LedgerLimits(max(_MIN_LEDGER_BYTES, capacity * _BYTES_PER_BLOCK), capacity)
        )
        self._strict = strict
        self._reporter = GuardReporter(on_edit, on_recovery)
        self._interceptor = GuardInterceptor(analyzer, self._reporter, strict)
        self._retries = RetryHandler(analyzer.rules, self._interceptor, self._reporter, capacity)
        self._open_responses = OpenResponses()
        self._repair: RepairInterceptor | None = None
        if repair or repair_user_text:
            # Strict mode does not raise for a request that sets "drop_block".
            options = RepairOptions(
                restores_user_text=repair_user_text, sets_drop_block=not strict, skips_accepted_edits=not strict
            )
            self._repair = create_repair_interceptor(analyzer.rules, options, state)
            analyzer.ignore_repair_insertions(self._repair.omitted_insertions)

    @property
    def repairs(self) -> RepairSummary:
        """The counts of what repair has done. They stay zero without `repair`."""
        return self._repair.summary if self._repair else RepairSummary()

    @property
    def counts(self) -> Counts:
        """The counters, which are updated in place. Assign a new `Counts` to reset them."""
        return self._reporter.counts

    @counts.setter
    def counts(self, counts: Counts) -> None:
        self._reporter.counts = counts

    def __deepcopy__(self, memo: object) -> "Guard":
        """Return this instance: frameworks deep-copy their models, and the copies continue the same conversations."""
        return self

    def handle(self, request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
        """Analyze and send `request` for a synchronous client, and return the response to the last attempt."""
        if not (route := self._find_route(request)):
            return call_next(request)
        call = self._start_call(request, route)
        while True:
            flow = create_flow(call.state.request, route)
            try:
                self._interceptor.request(flow)
                response = call_next(call.state.request)
                if _is_bad_request(response):
                    response.http_response.read()
            except BaseException:  # a request that failed or was cancelled must not become a baseline
                self._complete_flow(flow, Response(None))
                raise
            if not self._handle_response(call, flow, response):
                return response

    async def handle_async(self, request: APIRequest, call_next: AsyncCallNext) -> AsyncAPIResponse[Any]:
        """Do what `handle` does, for an asynchronous client."""
        if not (route := self._find_route(request)):
            return await call_next(request)
        call = self._start_call(request, route)
        while True:
            flow = create_flow(call.state.request, route)
            try:
                self._interceptor.request(flow)
                response = await call_next(call.state.request)
                if _is_bad_request(response):
                    await response.http_response.aread()
            except BaseException:
                self._complete_flow(flow, Response(None))
                raise
            if not self._handle_response(call, flow, response):
                return response

    def _find_route(self, request: APIRequest) -> Route | None:
        with self._reporter.suppress_faults("identify a request"):
            return find_route(request)
        return None

    def _start_call(self, request: APIRequest, route: Route) -> _Call:
        """Record the partly read replies that `request` may send back, repair it, and return its call."""
        with self._reporter.suppress_faults("read a partial reply"):
            self._open_responses.record_closed()
            if self._open_responses:
                newest_block = next(iter_newest_blocks(get_body(request)["messages"]), None)
                if newest_block and not self._interceptor.has_block(*newest_block):
                    self._open_responses.record_issuer(newest_block[1])
        repair = None
        if self._repair:
            with self._reporter.suppress_faults("repair a request"):
                repair = SdkRepairCall(self._repair, request, route)
        return _Call(self._retries.start_call(repair.request if repair else request, route), repair)

    def _handle_response(self, call: _Call, flow: SdkFlow, response: object) -> bool:
        """Complete `flow`, now or when the caller has read the body. Return whether to send `call.state.request`."""
        with self._reporter.suppress_faults("read a response"):
            if (http := getattr(response, "http_response", None)) is None:
                return False
            if call.repair:
                call.repair.add_headers(http)
            if http.is_success:
                self._open_responses.add_response(http, partial(self._handle_reply, call, flow, http.status_code))
                return False
            error = Response(http.status_code, decode_response_body(http.content) if http.status_code == 400 else None)
            self._complete_flow(flow, error)
            if error.status == 400 and not self._strict and self._prepare_retry(call, flow, http.headers):
                return True
            if call.repair:
                call.repair.record_response(error)
        return False

    def _prepare_retry(self, call: _Call, flow: SdkFlow, headers: Mapping[str, str]) -> bool:
        """Set `call.state.request` to the retry for the 400 in `flow`, and return whether there is one."""
        assert flow.response
        if not call.state.rejected_block and call.repair and call.repair.prepare_retry(flow.response):
            call.state = self._retries.start_call(call.repair.request, call.state.route)
            return True
        return self._retries.prepare_retry(call.state, flow, headers.get("request-id"))

    def _handle_reply(self, call: _Call, flow: Flow, status: int, data: bytes) -> None:
        with self._reporter.suppress_faults("read a reply"):
            reply = decode_response_body(data) or {}
            self._complete_flow(flow, Response(status, reply))
            self._retries.record_reply(call.state, reply)
            if call.repair:
                call.repair.record_response(Response(status, reply))

    def _complete_flow(self, flow: Flow, response: Response) -> None:
        flow.response = response
        with self._reporter.suppress_faults("read a response"):
            self._interceptor.response(flow)


def _is_bad_request(response: object) -> bool:
    """Return whether `response` is a 400. Inner middleware may return an object that is not a response."""
    return isinstance(response, APIResponse | AsyncAPIResponse) and response.status_code == 400
