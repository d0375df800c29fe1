"""`Thinkbind`: the object that the `thinkbind` fixture gives to a test."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
import pytest

from thinkbind.analysis.causes import parse_cause
from thinkbind.analysis.outcome import Note, NoteKind, ReportFacts
from thinkbind.analysis.report import Report
from thinkbind.backends.script import parse_scripted_reply
from thinkbind.backends.simulator import Simulator, SimulatorOptions
from thinkbind.binding.models import load_rules
from thinkbind.call_site import find_blocked_call_site
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Flow, Interceptor
from thinkbind.reports import text
from thinkbind.runner import environment
from thinkbind.runner.scenarios import get_scenario
from thinkbind.runner.simulator_session import SimulatorSession
from thinkbind.server.factory import ServerOptions

_API_KEYS = {"new": environment.DUMMY_KEY, "legacy": f"{environment.DUMMY_KEY}-legacy"}
_NO_REQUEST_NOTE = (
    "no request arrived: a client that is made before the fixture, or with a base URL of its own, "
    "goes elsewhere, perhaps to the real API"
)
_UNCHECKED_HINT = "if this test is not meant to send thinking back, call thinkbind.allow_unchecked()"


class CallSiteRecorder(Interceptor):
    """Records the line of the user's code that sent each request of a session."""

    def __init__(self, session: SimulatorSession) -> None:
        self.call_sites: dict[int, str | None] = {}  # by request index
        self._session = session

    def response(self, flow: Flow) -> None:
        """Record the call site of the request that the session has just analyzed. Its client is still blocked."""
        if flow.request:
            self.call_sites[self._session.analyzer.ledger.request_count - 1] = find_blocked_call_site()


class Thinkbind:
    """Configures one test's simulator, and reports on the traffic that it receives."""

    def __init__(self, session: SimulatorSession, url: str, monkeypatch: pytest.MonkeyPatch) -> None:
        self.url = url
        self.api_key = _API_KEYS["new"]
        self._session = session
        self._simulator_options = session.simulator.options
        self._monkeypatch = monkeypatch
        self._allowed_causes: set[str] = set()
        self._expected_causes: set[str] = set()
        self._requires_checked_thinking = True
        self._error_reported = False
        self._has_allowed_calls = False
        self._recorder = CallSiteRecorder(session)
        session.add_interceptor(self._recorder)

    def account(self, age: Literal["new", "legacy"]) -> None:
        """Select the account of clients that are created afterwards. The simulator lets a legacy one edit."""
        if age not in _API_KEYS:
            raise ThinkbindError(f"thinkbind.account({age!r}): expected 'new' or 'legacy'")
        for name, value in list(os.environ.items()):
            if self.api_key in value:
                self._monkeypatch.setenv(name, value.replace(self.api_key, _API_KEYS[age]))
        self.api_key = _API_KEYS[age]

    def call(self, name: str, arguments: dict[str, Any] | None = None, *, rounds: int | None = None) -> None:
        """Let the simulator call the tools that match the glob `name`, or one tool with fixed `arguments`."""
        if arguments is not None:
            self._simulator_options.arguments.setdefault(name, []).append(arguments)
        self._allow_tool(name)
        if rounds is not None or not self._has_allowed_calls:  # the first call replaces the initial rounds=0
            self._simulator_options.rounds = rounds
        self._has_allowed_calls = True

    def script(self, *replies: str | list[dict[str, Any]] | dict[str, Any]) -> None:
        """Queue `replies` as the next replies. Each is a text, a list of blocks, or an object with `content`."""
        for number, definition in enumerate(replies, 1):
            try:
                reply = parse_scripted_reply(definition)
            except msgspec.ValidationError as error:
                raise ThinkbindError(f"thinkbind.script(): reply {number}: {error}") from None
            tool_names = [block.name for block in reply.blocks if block.type == "tool_use"]
            for name in tool_names:
                self._allow_tool(glob.escape(name))
            if not isinstance(definition, dict):
                reply.without_tools = not tool_names
            self._simulator_options.script.append(reply)

    def scenario(self, name: str) -> list[str]:
        """Make the simulator follow a scenario of `thinkbind probe`, and return the prompts to give to the agent."""
        scenario_type = get_scenario(name)
        if scenario_type.needs_clock or scenario_type.needs_resume:
            raise ThinkbindError(f"thinkbind.scenario({name!r}): it controls a process, so it needs `thinkbind probe`")
        scenario = scenario_type(self._session.simulator)
        return scenario.prompts.issue_prompts(scenario.turn_count)

    def allow(self, *causes: str) -> None:
        """Do not fail the test for these causes."""
        self._allowed_causes.update(parse_cause(cause).value for cause in causes)

    def expect(self, *causes: str) -> None:
        """Fail the test unless these causes are found."""
        self._expected_causes.update(parse_cause(cause).value for cause in causes)

    def allow_unchecked(self) -> None:
        """Do not fail the test if no thinking was sent back to be checked."""
        self._requires_checked_thinking = False

    def report(self) -> Report:
        """Return the report on the traffic so far."""
        notes = [] if self._session.request_count else [Note(NoteKind.NOTHING_CHECKED, _NO_REQUEST_NOTE)]
        report = self._session.build_report(self._allowed_causes | self._expected_causes, ReportFacts(notes))
        for finding in report.findings:
            finding.caller = self._recorder.call_sites.get(finding.request)
        report.notes = [note.replace("--call", "thinkbind.call()") for note in report.notes]
        return report

    def build_failure_message(self) -> str | None:
        """Return the message with which the test must fail, or None if its traffic passes."""
        report = self.report()
        found_causes = {finding.cause for finding in report.findings}
        self._error_reported = report.exit_status == 1
        if report.exit_status == 1:
            return text.render_report(report)
        if missing := self._expected_causes - found_causes:
            return f"expected {', '.join(sorted(missing))}, which was not found\n{text.render_report(report)}"
        if report.outcome == "nothing_checked" and self._requires_checked_thinking and not self._expected_causes:
            return f"nothing was checked; {_UNCHECKED_HINT}\n{text.render_report(report)}"
        return None

    def build_teardown_failure_message(self) -> str | None:
        """Return the report's text if it has an error that `build_failure_message` has not reported, or else None.

        This covers requests that other fixtures sent in their teardown, or in a setup after which no test ran.
        """
        report = self.report()
        return text.render_report(report) if report.exit_status == 1 and not self._error_reported else None

    def list_warnings(self) -> list[str]:
        """Return the text of each finding whose cause the test neither allowed nor expected."""
        accepted_causes = self._allowed_causes | self._expected_causes
        return [
            "\n".join(text.format_finding(finding))
            for finding in self.report().findings
            if finding.cause not in accepted_causes
        ]

    def _allow_tool(self, pattern: str) -> None:
        self._simulator_options.allowed_tools += (pattern,)
        self._session.simulator.is_tool_allowed.cache_clear()


@contextmanager
def start_fixture(home: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Thinkbind]:
    """Serve a simulator with `home` as its `THINKBIND_HOME`, point the environment at it, and yield the fixture."""
    monkeypatch.setenv("THINKBIND_HOME", str(home))
    # With rounds=0 the only tool calls are scripted ones, until the test uses `call`.
    simulator = Simulator(SimulatorOptions(requires_allowlist=True, rounds=0))
    session = SimulatorSession(load_rules(), simulator, ServerOptions(home=home))
    with session.serve() as url:
        variables = environment.add_dummy_credentials(environment.build_simulator_environment(url, os.environ))
        for name in os.environ.keys() - variables.keys():
            monkeypatch.delenv(name)
        for name, value in variables.items() - os.environ.items():
            monkeypatch.setenv(name, value)
        yield Thinkbind(session, url, monkeypatch)
