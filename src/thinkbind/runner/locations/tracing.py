"""Repeats a scenario under a tracer, and tells which lines of Python first ran before each request."""

import os
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.report import CodeLocation, Finding, Report
from thinkbind.runner.execution import ExecutionOptions, execute_scenario
from thinkbind.runner.scenarios.base import Scenario
from thinkbind.runner.simulator_session import SimulatorSession

_SLOWDOWN_FACTOR = 3
_EXTRA_REQUESTS = 15  # a repetition may take a few more requests to reach the same edit


class Trace:
    """The report of a traced execution, and the lines that first ran before each of its requests."""

    def __init__(self) -> None:
        self.report: Report | None = None
        self._lines_by_request: list[list[CodeLocation]] = []
        self._seen_records: set[bytes] = set()  # a resumed agent repeats those of its earlier processes
        self._file: IO[bytes] | None = None

    def list_lines(self) -> list[CodeLocation]:
        """Return every line that ran, the one that first ran last at the start."""
        return [line for lines in self._lines_by_request for line in lines][::-1]

    def list_files(self) -> list[Path]:
        """Return every file in which a line ran."""
        paths = {line.file for line in self.list_lines()}
        return [Path(path) for path in sorted(paths)]

    def list_new_lines(self, finding: Finding) -> list[CodeLocation]:
        """Return the lines that first ran between the edit of `finding` and its conversation's previous request."""
        assert self.report
        candidates = [other for other in self.report.findings if other.cause == finding.cause]
        repeated = min(candidates, key=lambda other: other.fingerprint != finding.fingerprint, default=None)
        if not repeated:
            return []
        earlier = (
            index
            for index in reversed(range(repeated.request))
            if self.report.exchanges[index].conversation == repeated.conversation
        )
        start = next(earlier, max(repeated.request - 1, 0)) + 1
        return [line for lines in self._lines_by_request[start : repeated.request + 1] for line in lines]

    def record_execution(
        self, scenario: type[Scenario], request_count: int, options: ExecutionOptions, cancellation: threading.Event
    ) -> None:
        """Execute `scenario` for a little more than `request_count` requests, or for one if the agent is not Python."""
        traced_options = replace(
            options,
            driver=replace(options.driver, idle_timeout=options.driver.idle_timeout * _SLOWDOWN_FACTOR),
            max_requests=request_count + _EXTRA_REQUESTS,
            is_verbose=False,
            recorder=None,
        )
        try:
            self.report = execute_scenario(scenario, traced_options, cancellation, self._install_tracer).report
        finally:
            if self._file:
                self._file.close()

    def _install_tracer(
        self, session: SimulatorSession, directory: Path, variables: Mapping[str, str]
    ) -> dict[str, str]:
        tracer_directory = directory / "tracer"
        tracer_directory.mkdir()
        shutil.copy(Path(__file__).with_name("sitecustomize.py"), tracer_directory)
        (tracer_directory / "trace").touch(0o600)
        trace_file = self._file = (tracer_directory / "trace").open("rb")

        def read_new_lines(exchange: Exchange) -> None:
            self._lines_by_request.append(self._parse_records(trace_file.readlines()))
            if not self._seen_records:
                session.stop_reason = "it runs no Python"

        session.exchange_listeners.append(read_new_lines)
        python_path = os.pathsep.join(filter(None, (str(tracer_directory), variables.get("PYTHONPATH"))))
        return {**variables, "PYTHONPATH": python_path}

    def _parse_records(self, records: list[bytes]) -> list[CodeLocation]:
        lines = []
        for record in records:
            fields = os.fsdecode(record).removesuffix("\n").split("\t", 2)
            if record not in self._seen_records and len(fields) == 3 and fields[0].isdecimal():
                self._seen_records.add(record)
                lines.append(CodeLocation(fields[2], int(fields[0]), fields[1]))
        return lines
