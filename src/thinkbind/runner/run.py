"""Runs the user's command against a session, and builds the report."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

from msgspec import Struct

from thinkbind.analysis.completion import complete_report
from thinkbind.analysis.outcome import Note, NoteKind, ReportFacts
from thinkbind.analysis.report import Report
from thinkbind.runner import environment
from thinkbind.runner.interception import ConnectionLog, start_interception
from thinkbind.runner.notes import describe_missing_requests, iter_connection_notes
from thinkbind.runner.process import run_command
from thinkbind.runner.scenarios.long_loop import LongLoopScenario
from thinkbind.runner.scenarios.many_turns import ManyTurnsScenario
from thinkbind.runner.session import BaseSession

_NO_REQUEST_WARNING_SECONDS = 15
_PASS_NOTE = (
    "this covers only what this execution did: nothing provoked {}; "
    "`thinkbind probe` runs the command through all of these"
)


class RunOptions(Struct, kw_only=True):
    """The options of `thinkbind run` that concern the command and the verdict."""

    port: int = 0
    fresh_home: bool = False
    intercept: bool = True
    intercept_hosts: tuple[str, ...] = ()
    upstream_url: str | None = None  # if set, only its host is intercepted
    timeout: float | None = None
    allowed: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    redirects_stdout: bool = False


def run_agent(command: Sequence[str], session: BaseSession, options: RunOptions) -> Report:
    """Run `command` against `session` until it exits or reaches a limit, and return the report."""
    printed_warnings: set[str] = set()

    def warn_once(text: str) -> None:
        if text not in printed_warnings:
            printed_warnings.add(text)
            print(f"thinkbind: warning: {text}", file=sys.stderr, flush=True)

    def get_stop_reason(elapsed_seconds: float) -> str | None:
        if session.has_foreign_key:
            warn_once("a request came with a key other than the dummy one, so the agent has credentials of its own")
        if elapsed_seconds > _NO_REQUEST_WARNING_SECONDS and not session.request_count:
            warn_once(f"no request in {_NO_REQUEST_WARNING_SECONDS} seconds; the command is still running")
        if options.timeout is not None and elapsed_seconds > options.timeout:
            return session.stop_reason or f"it ran past --timeout {options.timeout:g}"
        return session.stop_reason

    connection_log = ConnectionLog()
    with ExitStack() as stack:
        url = stack.enter_context(session.serve(options.port))
        variables: Mapping[str, str] = os.environ
        if options.fresh_home:
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="thinkbind-", ignore_cleanup_errors=True))
            variables = environment.replace_home_directory(home, variables)
        variables = session.build_environment(url, variables)
        if options.intercept:
            interception = stack.enter_context(
                start_interception(url, options.intercept_hosts, upstream_url=options.upstream_url)
            )
            variables = interception.build_environment(variables)
            connection_log = interception.log
        result = run_command(command, variables, get_stop_reason, options.redirects_stdout)
    # The command may have exited by itself just after it reached a limit, or before a warning was due.
    stop_reason = result.stop_reason or get_stop_reason(0)
    failure_status = None if stop_reason else result.status or None
    notes = list(_iter_notes(session, options, connection_log, stop_reason, failure_status))
    facts = ReportFacts(notes, required_coverage=options.required, command_status=failure_status)
    report = session.build_report(options.allowed, facts)
    if report.outcome != "clean":
        return report
    note = Note(NoteKind.HINT, _PASS_NOTE.format(", ".join(_iter_unprovoked_situations(report))))
    return complete_report(report, ReportFacts([note]))


def _iter_unprovoked_situations(report: Report) -> Iterator[str]:
    """Yield the situations of the probe's scenarios that the traffic of `report` does not show."""
    if report.coverage.user_turns < ManyTurnsScenario.turn_count:
        yield f"{ManyTurnsScenario.turn_count} turns"
    if max(summary.requests for summary in report.by_conversation) < LongLoopScenario.round_count:
        yield "a long tool loop"
    if not report.coverage.compaction:
        yield "a full context window"
    if all(exchange.status == 200 for exchange in report.exchanges):
        yield "an API error"
    yield "a change of date or a resumed session"


def _iter_notes(
    session: BaseSession,
    options: RunOptions,
    connection_log: ConnectionLog,
    stop_reason: str | None,
    failure_status: int | None,
) -> Iterator[Note]:
    if session.request_count:
        yield from (Note(NoteKind.HINT, text) for text in session.iter_unused_options())
    elif not session.first_http_error:
        host_option = "--upstream" if options.upstream_url else "--intercept"
        text = describe_missing_requests(connection_log, bool(failure_status), options.intercept, host_option)
        yield Note(NoteKind.NOTHING_CHECKED, text)
    yield from (Note(NoteKind.HINT, line) for line in session.repair_summary.format_lines())
    yield from iter_connection_notes(connection_log)
    if stop_reason:
        yield Note(NoteKind.COMMAND_STOPPED, f"the command was stopped: {stop_reason}")
    if failure_status:
        yield Note(NoteKind.HINT, f"the command failed with status {failure_status}")
