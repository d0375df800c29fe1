"""`SimulatorSession`: a session in which the simulator answers."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from thinkbind.analysis.analyzer import TrafficAnalyzer
from thinkbind.analysis.interceptors import build_exchange
from thinkbind.analysis.outcome import Note, NoteKind
from thinkbind.analysis.report import Problem
from thinkbind.backends.faults import FAULT_HEADER
from thinkbind.backends.simulator import Simulator
from thinkbind.binding.canonical import compute_digest
from thinkbind.binding.models import Rules
from thinkbind.flow import Flow, Interceptor
from thinkbind.protocol.errors import get_error_message
from thinkbind.protocol.platforms import PLATFORMS
from thinkbind.repair.options import RepairOptions
from thinkbind.runner import environment
from thinkbind.runner.session import BaseSession
from thinkbind.server.accounts import derive_account
from thinkbind.server.app import ServerApp
from thinkbind.server.factory import ServerOptions, build_app
from thinkbind.server.messages.substitution import ModelSubstitution

_MAX_LISTED_NAMES = 8


class SimulatorSession(BaseSession):
    """Serves the simulator, and takes its verdicts from the server's own signatures."""

    _request_limit_advice = "; if it waits for a tool call, try --finish"

    def __init__(
        self,
        rules: Rules,
        simulator: Simulator,
        options: ServerOptions,
        record_path: Path | None = None,
        include_content: bool = True,
        max_requests: int | None = None,
        substitution: ModelSubstitution | None = None,
        repair: RepairOptions | None = None,
    ) -> None:
        super().__init__(rules, record_path, include_content, max_requests, repair)
        self.simulator = simulator
        self._malformed_errors: list[str] = []
        self._has_malformed_thinking = False
        self._dummy_account_id = derive_account(environment.DUMMY_KEY.encode()).id
        self._substitution = substitution
        interceptors = [interceptor for interceptor in (substitution, self._repair, self, self._writer) if interceptor]
        self.app: ServerApp = build_app(
            rules, simulator, options, interceptors=interceptors, text_store=self._text_store
        )
        self.analyzer = TrafficAnalyzer(rules, self._text_store, self.app.service.validator.sealer.lookup_binding)

    def response(self, flow: Flow) -> None:
        """Analyze a request that the server has answered."""
        assert flow.account and flow.response
        flow.source = "run"
        status = flow.response.status
        if not PLATFORMS[flow.route.platform].uses_aws_identity:  # the command keeps its own AWS identity
            self.has_foreign_key |= flow.account.id != self._dummy_account_id
        is_injected = FAULT_HEADER in flow.response.headers
        if flow.request:
            exchange = build_exchange(flow, self._text_store)
            self._analyze(replace(exchange, is_injected_fault=True) if is_injected else exchange)
        elif status != 404:  # that is an unknown thread, which the SDK sends again in full
            self._malformed_errors.append(get_error_message(flow.response.body))
            self._has_malformed_thinking |= flow.may_hold_thinking
        self._count_request(None if status == 200 or is_injected else compute_digest(flow.raw_body))

    def error(self, flow: Flow) -> None:
        """Note a request for which the server itself failed, so that the report cannot be clean."""
        assert flow.error
        self.problems.append(Problem("run", None, f"a request was not checked: {flow.error.description}"))

    def add_interceptor(self, interceptor: Interceptor) -> None:
        """Call the hooks of `interceptor` after those of the session."""
        self.app.service.interceptors.interceptors.append(interceptor)

    def list_offered_tools(self) -> set[str]:
        """Return the names of the tools in any request so far."""
        return {name for exchange in self._iter_exchanges() for name in exchange.tools.tools}

    def build_environment(self, url: str, variables: Mapping[str, str]) -> dict[str, str]:
        """Return `variables` with every base URL set to `url`, and with dummy credentials."""
        return environment.add_dummy_credentials(environment.build_simulator_environment(url, variables))

    def iter_notes(self) -> Iterator[Note]:
        """Yield notes on malformed requests, and on tools that were not called."""
        if self._malformed_errors:
            detail = f"; the first: {self._malformed_errors[0]}" if self._text_store else ""
            kind = NoteKind.UNCHECKED_THINKING if self._has_malformed_thinking else NoteKind.HINT
            yield Note(kind, f"{len(self._malformed_errors)} of the requests were refused as malformed{detail}")
        analyzed_item_count = sum(exchange.is_batch for exchange in self._iter_exchanges())
        if self._thinking_batch_count and analyzed_item_count < self._batch_item_count:
            yield Note(
                NoteKind.UNCHECKED_THINKING, "a message batch held thinking, and not all of its requests were checked"
            )
        if self._substitution and (warning := self._substitution.format_warning()):
            yield Note(NoteKind.HINT, warning)
        if self.simulator.planner is None:  # a scenario calls only some tools, on purpose
            yield from self._iter_tool_notes()

    def _iter_tool_notes(self) -> Iterator[Note]:
        simulator = self.simulator
        if simulator.withheld_tools:
            names = self.format_names(simulator.withheld_tools)
            yield Note(NoteKind.HINT, f"withheld, since --call does not allow them: {names}")
        offered = self.list_offered_tools()
        not_called = offered.difference(simulator.withheld_tools, simulator.called_tools)
        if offered and not simulator.called_tools:
            names = self.format_names(offered)
            yield Note(NoteKind.HINT, f"no tool was called; allow the safe ones with --call. On offer: {names}")
        elif not_allowed := {name for name in not_called if not simulator.is_tool_allowed(name)}:
            names = self.format_names(not_allowed)
            yield Note(NoteKind.HINT, f"not called, since --call does not allow them: {names}")

    def iter_unused_options(self) -> Iterator[str]:
        """Yield a sentence for each of `--script`, `--finish`, `--inflate-at` and `--fault` that had no effect."""
        simulator = self.simulator
        options = simulator.options
        if options.script:
            yield (
                f"--script: {len(options.script)} of its replies were not given; "
                'a request that offers no tools takes only a line with "without_tools": true'
            )
        if options.finish and options.finish[0] not in simulator.called_tools:
            yield f"--finish: {options.finish[0]} was never called; no request offered it at the end of a turn"
        if options.inflate_at and options.inflate_at > simulator.reply_count:
            yield f"--inflate-at {options.inflate_at}: the last reply was number {simulator.reply_count}"
        for fault, request_numbers in options.faults:
            if request_numbers.start > simulator.request_count:
                last_number = simulator.request_count
                yield f"--fault {fault.value}@{request_numbers.start}: the last request was number {last_number}"

    def format_names(self, names: Collection[str]) -> str:
        """Return the first few of the tool `names`, or only their count if the report omits content."""
        if not self._text_store:
            return f"{len(names)} in all"
        suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
        return ", ".join(sorted(names)[:_MAX_LISTED_NAMES]) + suffix
