"""Builds the report of `thinkbind probe` from the executions of its scenarios."""

import shlex
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from thinkbind.analysis.completion import list_typed_notes
from thinkbind.analysis.merging import merge_reports
from thinkbind.analysis.outcome import Note, NoteKind, ReportFacts
from thinkbind.analysis.report import Report, ScenarioSummary
from thinkbind.credentials import mask_credentials
from thinkbind.repair.summary import RepairSummary
from thinkbind.runner.execution import Execution, ExecutionOptions
from thinkbind.runner.scenarios.baseline import BaselineScenario

_VERDICT_RESULTS = ("edit", "thinking_lost", "clean")


def summarize_execution(execution: Execution) -> ScenarioSummary:
    """Return the row of the table for `execution`."""
    report = execution.report
    scenario = execution.scenario
    summary = ScenarioSummary(scenario.name, "not_triggered", requests=report.requests)
    if report.outcome in ("edit", "thinking_lost"):
        causes = dict.fromkeys(finding.cause for finding in report.findings if finding.severity == "error")
        return replace(summary, result=report.outcome, reason=", ".join(causes))
    result = scenario.get_result()
    if execution.failure and not scenario.provokes_failure:
        return replace(summary, reason=execution.failure)
    if result.kind != "clean":
        return replace(summary, result=result.kind, reason=result.reason)
    if not report.blocks.sent_back:
        return replace(summary, reason="no thinking came back to be checked")
    if NoteKind.UNCHECKED_THINKING in report.note_kinds:
        return replace(summary, reason="some requests with thinking were refused as malformed")
    if scenario.needs_one_conversation and not scenario.turns.keeps_history:
        return replace(summary, result="skipped", reason="the agent began a new conversation for each prompt")
    if isinstance(scenario, BaselineScenario) and report.outcome != "clean":
        return replace(summary, reason="not everything was checked")
    return replace(summary, result="clean", reason=result.reason)


def build_probe_report(
    executions: Sequence[Execution],
    summaries: list[ScenarioSummary],
    preface: list[str],
    required_scenarios: Sequence[str],
    required_coverage: Sequence[str],
    repeat_arguments: Sequence[str],
    options: ExecutionOptions,
    is_interrupted: bool,
) -> Report:
    """Return one report on `executions`, with a row for each of `summaries`.

    Only the first scenario and the required ones must reach a verdict. In the others, only findings affect the outcome.
    """
    parts = [_build_part(execution, must_pass=execution is executions[0]) for execution in executions]
    notes = [
        Note(NoteKind.MISSING_COVERAGE, f"--require: {summary.name} reached no verdict")
        for summary in summaries
        if summary.name in required_scenarios and summary.result not in _VERDICT_RESULTS
    ]
    if is_interrupted:
        notes.append(Note(NoteKind.COMMAND_STOPPED, "the probe was interrupted"))
    elif not executions:
        notes.append(Note(NoteKind.NOTHING_CHECKED, "every selected scenario was skipped"))
    notes += _iter_tool_notes(executions, options)
    repair_summary = RepairSummary()
    for execution in executions:
        repair_summary.add_counts(execution.repair_summary)
    notes += [Note(NoteKind.HINT, line) for line in repair_summary.format_lines()]
    report = merge_reports(parts, ReportFacts(notes, required_coverage=required_coverage))
    report.scenarios = summaries
    report.preface = [*preface, *_iter_substitution_lines(executions, options)]
    for finding in report.findings:
        arguments = ["--scenario", str(finding.scenario), *repeat_arguments, "--", *options.driver.command]
        finding.command = shlex.join(["thinkbind", "probe", *map(mask_credentials, arguments)])
    return report


def _build_part(execution: Execution, must_pass: bool) -> Report:
    """Return the report of `execution` for merging. Unless `must_pass`, its notes cannot prevent a pass."""
    report = replace(execution.report, scenarios=[summarize_execution(execution)])
    notes = list_typed_notes(report)
    if not must_pass or (execution.scenario.provokes_failure and report.blocks.sent_back):
        notes = [note for note in notes if note.kind in (NoteKind.HINT, NoteKind.UNCHECKED_THINKING)]
    if not must_pass:
        notes = [note._replace(kind=NoteKind.HINT) for note in notes]
    return replace(report, notes=[note.text for note in notes], note_kinds=[note.kind for note in notes])


def _iter_tool_notes(executions: Sequence[Execution], options: ExecutionOptions) -> Iterator[Note]:
    offered = {name for execution in executions for name in execution.offered_tools}
    if (
        not options.is_sandboxed
        and offered
        and not any(execution.scenario.tools.call_counts for execution in executions)
    ):
        names = f": {', '.join(sorted(offered)[:8])}" if options.include_content else ""
        yield Note(
            NoteKind.HINT, f"no tool was called; allow the safe ones with --call. {len(offered)} on offer{names}"
        )
    if executions and options.simulator.finish and options.simulator.finish[0] not in offered:
        name = options.simulator.finish[0] if options.include_content else "that tool"
        yield Note(NoteKind.HINT, f"--finish: no request offered {name}")


def _iter_substitution_lines(executions: Sequence[Execution], options: ExecutionOptions) -> Iterator[str]:
    pairs = {pair for execution in executions for pair in execution.substitute_ids.items()}
    if pairs:
        text = ", and ".join(f"as {substitute} in place of {requested}" for requested, substitute in sorted(pairs))
        yield f"{'thinking was off, so ' if options.upgrades_model else ''}the simulator answered {text}"
