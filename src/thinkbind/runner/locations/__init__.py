"""Finds hints to the code that made an edit: the lines that first ran just before it, and the text that it changed."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from thinkbind.analysis.report import CodeLocation, Finding, Report
from thinkbind.runner.execution import ExecutionOptions
from thinkbind.runner.locations.literals import find_literal_locations
from thinkbind.runner.locations.patterns import find_typical_statements, find_window_slices, iter_matching_lines
from thinkbind.runner.locations.ranking import is_dependency, rank_new_lines
from thinkbind.runner.locations.sources import CODE_SUFFIXES, SourceFile, list_project_files
from thinkbind.runner.locations.tracing import Trace
from thinkbind.runner.scenarios import SCENARIOS

_MAX_LOCATIONS = 3


def add_locations(
    report: Report,
    options: ExecutionOptions,
    job_count: int,
    cancellation: threading.Event,
    print_progress: Callable[[str], None],
) -> None:
    """Set the `locations` of each error in `report`. This repeats the first scenario that showed each of them."""
    samples = [report.findings[bug.samples[0]] for bug in report.bugs if bug.severity == "error"]
    if not samples:
        return
    print_progress("looking for the code that made the edit")
    # A finding's request number counts over all scenarios.
    request_counts: dict[str, int] = {}
    for finding in samples:
        name = str(finding.scenario)
        first_request = min(summary.first_request for summary in report.by_conversation if summary.scenario == name)
        request_counts[name] = max(request_counts.get(name, 0), finding.request - first_request + 1)
    traces = {name: Trace() for name in request_counts}
    with ThreadPoolExecutor(job_count, "thinkbind-trace") as executor:
        futures = [
            executor.submit(trace.record_execution, SCENARIOS[name], request_counts[name], options, cancellation)
            for name, trace in traces.items()
        ]
    for future in futures:
        future.result()

    read_source = cache(SourceFile)
    project_paths = [
        *(Path(argument).absolute() for argument in options.driver.command),
        *list_project_files(Path.cwd()),
    ]
    locations_by_fingerprint = {
        finding.fingerprint: _find_locations(finding, traces[str(finding.scenario)], project_paths, read_source)
        for finding in samples
    }
    for finding in report.findings:
        finding.locations = locations_by_fingerprint.get(finding.fingerprint, [])


def _find_locations(
    finding: Finding, trace: Trace, project_paths: list[Path], read_source: Callable[[Path], SourceFile]
) -> list[CodeLocation]:
    """Return the best hints for `finding`, one for each function."""
    new_lines = trace.list_new_lines(finding)
    traced = rank_new_lines(finding, new_lines, read_source)
    traced = traced or find_window_slices(finding, trace.list_lines(), read_source)
    # Only code that ran can have made the edit, so its files are searched first.
    literal = find_literal_locations(finding, list(map(read_source, trace.list_files())))
    literal = literal or find_literal_locations(finding, list(map(read_source, dict.fromkeys(project_paths))))
    new_functions = {(location.file, location.function) for location in new_lines}
    confirmed = [location for location in literal if (location.file, location.function) in new_functions]
    typical = find_typical_statements(finding, new_lines, read_source)
    # Text in the messages may come from a tool or a user, so there it is weaker evidence than the trace.
    is_in_messages = (finding.path or "messages").startswith("messages")
    if is_in_messages:
        ordered = [*confirmed, *traced[:2], *typical[:1], *literal, *traced[2:]]
    else:
        project_traced = [line for line in traced if not is_dependency(line.file)]
        ordered = [*confirmed, *typical, *literal[:2], *(project_traced if literal else traced), *literal[2:]]
    if not (confirmed or typical or any(is_dependency(line.file) for line in ordered[:1])):
        code_files = (read_source(path) for path in dict.fromkeys(project_paths) if path.suffix in CODE_SUFFIXES)
        candidates = trace.list_lines() or list(iter_matching_lines(finding, code_files))
        ordered += find_typical_statements(finding, candidates, read_source)
    if not traced:
        ordered += [line for line in new_lines if not is_dependency(line.file) and not line.function.startswith("<")]
    by_function: dict[tuple[str, str], CodeLocation] = {}
    for location in ordered:
        by_function.setdefault((location.file, location.function), location)
    return list(map(_make_relative, by_function.values()))[:_MAX_LOCATIONS]


def _make_relative(location: CodeLocation) -> CodeLocation:
    """Return `location` with a path relative to the working directory, if it is inside that."""
    path = Path(location.file)
    if not path.is_relative_to(Path.cwd()):
        return location
    return CodeLocation(path.relative_to(Path.cwd()).as_posix(), location.line, location.function)
