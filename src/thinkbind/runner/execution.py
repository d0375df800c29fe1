"""Executes one scenario: a session, a workspace and a driver of its own, and the report on its traffic."""

import copy
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, TypeAlias

from msgspec import Struct, field

from thinkbind.analysis.outcome import Note, NoteKind, ReportFacts
from thinkbind.analysis.records import ExchangeGroup
from thinkbind.analysis.report import Report
from thinkbind.backends.simulator import Simulator, SimulatorOptions
from thinkbind.binding.models import Rules
from thinkbind.credentials import mask_credentials
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Interceptor
from thinkbind.repair.options import RepairOptions
from thinkbind.repair.summary import RepairSummary
from thinkbind.runner import environment
from thinkbind.runner.clock import Clock
from thinkbind.runner.driver import AgentDriver, DriverOptions
from thinkbind.runner.interception import ConnectionLog, start_interception
from thinkbind.runner.notes import describe_missing_requests, iter_connection_notes
from thinkbind.runner.request_log import RequestLog
from thinkbind.runner.sandbox import open_sandbox
from thinkbind.runner.scenarios.base import Scenario
from thinkbind.runner.scenarios.many_turns import ManyTurnsScenario
from thinkbind.runner.simulator_session import SimulatorSession
from thinkbind.runner.workspace import Workspace, open_host_workspace
from thinkbind.server.factory import ServerOptions
from thinkbind.server.messages.substitution import ModelSubstitution

_HTTPS_PORT = 443
_OUTPUT_TAIL_BYTES = 16_384
_OUTPUT_TAIL_LINES = 20
_SAMPLE_NAME = "thinkbind-sample.txt"
_SAMPLE_LINE = "Line {} of a simulated file, which makes a tool result long.\n"

# Prepares a session and a directory that the agent can write, and returns the agent's environment variables.
Instrumenter: TypeAlias = Callable[[SimulatorSession, Path, Mapping[str, str]], Mapping[str, str]]


class ExecutionOptions(Struct, kw_only=True):
    """The settings that all scenarios of a probe share."""

    driver: DriverOptions
    rules: Rules
    simulator: SimulatorOptions
    server: ServerOptions
    is_sandboxed: bool = True
    has_clock: bool = True
    turn_count: int | None = None  # of `many_turns`
    model_id: str | None = None
    upgrades_model: bool = False  # answer as the newest model of each requested family
    repair: RepairOptions | None = None
    intercept: bool = True
    intercept_hosts: tuple[str, ...] = ()
    port: int = 0
    fresh_home: bool = False
    max_requests: int = 1000
    include_content: bool = True
    allowed_causes: tuple[str, ...] = ()
    is_verbose: bool = False
    recorder: Interceptor | None = None
    hanging_tools: set[str] = field(default_factory=set)


class Execution(Struct, kw_only=True):
    """What one scenario showed."""

    scenario: Scenario
    report: Report
    conversations: list[ExchangeGroup]
    request_count: int  # including malformed requests
    failure: str | None  # how the agent's last process failed
    has_exited: bool  # that process ended by itself
    output_tail: str  # the end of what the agent printed, with credentials masked
    offered_tools: set[str]
    repair_summary: RepairSummary
    substitute_ids: Mapping[str, str]  # by the id of the requested model


def execute_scenario(
    scenario_type: type[Scenario],
    options: ExecutionOptions,
    cancellation: threading.Event,
    instrument: Instrumenter | None = None,
) -> Execution:
    """Run the agent through a scenario until that ends or `cancellation` is set."""
    simulator_options = copy.deepcopy(options.simulator)
    simulator_options.requires_allowlist = True
    if options.is_sandboxed:
        simulator_options.allowed_tools += ("*",)
    simulator = Simulator(simulator_options)
    scenario = scenario_type(simulator, options.hanging_tools)
    if options.turn_count and scenario_type is ManyTurnsScenario:
        scenario.turn_count = options.turn_count
    is_substituted = options.model_id is not None or options.upgrades_model
    substitution = ModelSubstitution(options.rules, options.model_id) if is_substituted else None
    session = SimulatorSession(
        options.rules,
        simulator,
        options.server,
        None,
        options.include_content,
        options.max_requests,
        substitution,
        options.repair,
    )
    if options.recorder:
        session.add_interceptor(options.recorder)
    if options.is_verbose:
        session.exchange_listeners.append(RequestLog(f"{scenario.name}: ").print_exchange)

    with tempfile.TemporaryFile("a+b") as output:
        with ExitStack() as stack:
            workspace, variables, directory, connection_log = _open_workspace(stack, session, options)
            simulator_options.sample_path = _create_sample_file(workspace, scenario.sample_line_count)
            clock = None
            if options.has_clock and (scenario.needs_clock or scenario.needs_resume):
                clock = Clock(directory)
                variables = clock.build_environment(variables)
            if instrument:
                variables = instrument(session, directory, variables)
            driver = AgentDriver(options.driver, scenario, session, workspace, variables, clock, output, cancellation)
            if options.is_sandboxed:  # elsewhere, stopping a process could damage the files that it is writing
                session.exchange_listeners.append(lambda exchange: driver.stop_if_complete())
            scenario.drive_agent(driver)
        output_tail = _read_tail(output)

    offered_tools = session.list_offered_tools()
    notes = list(_iter_notes(session, scenario, driver, connection_log, options))
    return Execution(
        scenario=scenario,
        report=session.build_report(options.allowed_causes, ReportFacts(notes)),
        conversations=session.list_conversations(),
        request_count=session.request_count,
        failure=driver.failure,
        has_exited=driver.has_exited,
        output_tail=output_tail,
        offered_tools=offered_tools,
        repair_summary=session.repair_summary,
        substitute_ids=substitution.substitute_ids if substitution else {},
    )


def _open_workspace(
    stack: ExitStack, session: SimulatorSession, options: ExecutionOptions
) -> tuple[Workspace, Mapping[str, str], Path, ConnectionLog]:
    """Serve `session` until `stack` closes. Return the workspace, its variables, its shared directory and its log."""
    host_url = stack.enter_context(session.serve(0 if options.is_sandboxed else options.port))
    host_port = int(host_url.rpartition(":")[2])
    forwarded_ports = {options.port or host_port: host_port}
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="thinkbind-", ignore_cleanup_errors=True)))
    shared_directories = [directory]
    variables: Mapping[str, str] = os.environ
    if options.fresh_home:
        (directory / "home").mkdir()
        variables = environment.replace_home_directory(str(directory / "home"), variables)
    variables = session.build_environment(f"http://127.0.0.1:{options.port or host_port}", variables)
    connection_log = ConnectionLog()
    host_names: Sequence[str] = ()
    if options.intercept:
        interception = stack.enter_context(
            start_interception(host_url, options.intercept_hosts, allow_tunnels=not options.is_sandboxed)
        )
        variables = interception.build_environment(variables)
        forwarded_ports |= {interception.proxy_port: interception.proxy_port, _HTTPS_PORT: interception.tls_port}
        shared_directories.append(interception.directory)
        connection_log = interception.log
        host_names = interception.host_names
    if options.is_sandboxed:
        workspace = stack.enter_context(open_sandbox(forwarded_ports, host_names, shared_directories))
    else:
        workspace = stack.enter_context(open_host_workspace())
    return workspace, variables, directory, connection_log


def _create_sample_file(workspace: Workspace, line_count: int) -> Path | None:
    """Return the path of a new text file in the sandbox, or None if there is no sandbox or it cannot be written."""
    with suppress(ThinkbindError):
        if workspace.append_to_file(_SAMPLE_NAME, "".join(map(_SAMPLE_LINE.format, range(line_count)))):
            return Path.cwd() / _SAMPLE_NAME
    return None


def _iter_notes(
    session: SimulatorSession,
    scenario: Scenario,
    driver: AgentDriver,
    connection_log: ConnectionLog,
    options: ExecutionOptions,
) -> Iterator[Note]:
    if not session.request_count and not session.first_http_error:
        text = describe_missing_requests(connection_log, bool(driver.failure), options.intercept)
        yield Note(NoteKind.NOTHING_CHECKED, text)
    yield from iter_connection_notes(connection_log)
    if driver.failure:
        yield Note(NoteKind.COMMAND_STOPPED, driver.failure)
    if withheld_tools := session.simulator.withheld_tools:
        names = session.format_names(withheld_tools)
        yield Note(NoteKind.HINT, f"the agent may need a call of {names} to end its turn; allow that with --finish")
    tools = scenario.tools
    if avoided_tools := tools.failed_tools | tools.hanging_tools.intersection(tools.call_counts):
        # If no call ever returned, the tool loop is untested, and a pass would mislead.
        yield Note(
            NoteKind.HINT if tools.returned_tools else NoteKind.MISSING_COVERAGE,
            f"the agent failed or hung after a call of {session.format_names(avoided_tools)}; "
            "if the generated arguments are the cause, give others with --call 'NAME={json}'",
        )


def _read_tail(output: IO[bytes]) -> str:
    start = max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES)
    output.seek(start)
    text = mask_credentials(output.read().decode(errors="replace"))
    lines = text.splitlines()[start > 0 :]  # the first line may start in the middle of a credential
    return "\n".join(lines[-_OUTPUT_TAIL_LINES:]).strip()
