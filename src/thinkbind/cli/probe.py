"""The `thinkbind probe` command."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import IntRange, option
from click.core import ParameterSource

from thinkbind.cli import options
from thinkbind.cli.interception_options import intercept_options
from thinkbind.cli.output import check_writable, write_report
from thinkbind.cli.repair_options import repair_options
from thinkbind.cli.report_options import baseline_option
from thinkbind.errors import ThinkbindError
from thinkbind.repair.options import RepairOptions
from thinkbind.reports import ReportFormat

if TYPE_CHECKING:
    from thinkbind.analysis.baseline import Baseline

# These select scenarios or shape the output, so the command that repeats a finding omits them.
_UNREPEATED_PARAMETERS = (
    "scenario_names",
    "jobs",
    "require",
    "record",
    "report_format",
    "output",
    "baseline",
    "verbose",
)
_CONTENT_PARAMETERS = ("call", "finish")  # with `--no-content`, that command omits their values


def _complete_scenario(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    from thinkbind.runner.scenarios import SCENARIOS

    return [name for name in SCENARIOS if name.startswith(prefix)]


@click.command("probe", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="-- COMMAND...", shell_complete=options.PATH.shell_complete)
@option(
    "--scenario",
    "scenario_names",
    multiple=True,
    metavar="NAME",
    shell_complete=_complete_scenario,
    help="Run only this scenario.",
)
@option("--resume", metavar="'SHELL COMMAND'", help="For a one-shot agent: the command that runs each further turn.")
@option("--turns", default=30, type=IntRange(2, 10_000), metavar="N", help="The number of turns in many_turns.")
@option("--jobs", type=IntRange(1, 256), metavar="N", help="Scenarios to run at once; by default one for each core.")
@option("--no-sandbox", is_flag=True, help="Run on this machine's real files, and call only the --call tools.")
@options.model
@options.tool_calls
@options.script
@options.seed
@option("--require", multiple=True, metavar="NAME", help="Exit 3 unless this scenario, coverage item or beta was seen.")
@option(
    "--max-requests",
    type=IntRange(1),
    metavar="N",
    help="Stop a scenario after N requests; by default 1000, or 10 for each of --turns.",
)
@option("--timeout", type=options.SecondsRange(0), metavar="SECONDS", help="Stop a scenario after this many seconds.")
@option(
    "--idle-timeout",
    default=30,
    type=options.SecondsRange(0, min_open=True),
    metavar="SECONDS",
    help="Stop a process that sends no request for this long, or for three times as long at its start.",
)
@options.agent_environment
@intercept_options
@options.verbose
@options.record
@options.report
@baseline_option
@options.fetch_host
@options.rules
@repair_options
def probe_agent(
    command: tuple[str, ...],
    scenario_names: tuple[str, ...],
    resume: str | None,
    turns: int,
    jobs: int | None,
    no_sandbox: bool,
    model: str | None,
    require: tuple[str, ...],
    max_requests: int | None,
    timeout: float | None,
    idle_timeout: float,
    port: int,
    fresh_home: bool,
    intercept_hosts: tuple[str, ...],
    no_intercept: bool,
    verbose: bool,
    baseline: "Baseline | None",
    repair: RepairOptions | None,
    record: Path | None,
    report_format: ReportFormat,
    output: Path | None,
    no_content: bool,
    allow: tuple[str, ...],
    fetch_hosts: tuple[str, ...],
    rules: str,
    **simulator_arguments: Any,
) -> None:
    """Provoke an agent's edits in a sandbox, and report where they are."""
    from thinkbind.analysis.baseline import apply_baseline
    from thinkbind.binding.models import load_rules
    from thinkbind.captures.writer import CaptureWriter
    from thinkbind.runner.driver import DriverOptions
    from thinkbind.runner.execution import ExecutionOptions
    from thinkbind.runner.probe import ProbeOptions, run_probe
    from thinkbind.runner.scenarios import SCENARIOS, get_scenario
    from thinkbind.server.factory import ServerOptions
    from thinkbind.server.messages.substitution import check_model_id

    if not command or not command[0]:
        raise ThinkbindError("give the command to run, as in: thinkbind probe -- python agent.py")
    if resume is not None and not resume.strip():
        raise ThinkbindError("--resume: the command is empty")
    required = [options.parse_coverage_item(name, SCENARIOS) for name in require]
    selected_names = {get_scenario(name).name for name in scenario_names or SCENARIOS}.union(required)
    check_writable(output, [simulator_arguments["script"], record])
    check_writable(record, [simulator_arguments["script"]])
    execution_options = ExecutionOptions(
        driver=DriverOptions(command=command, resume_command=resume, timeout=timeout, idle_timeout=idle_timeout),
        rules=load_rules(rules),
        simulator=options.build_simulator_options(**simulator_arguments),
        server=ServerOptions(fetch_hosts=fetch_hosts, keep_going=True),
        is_sandboxed=not no_sandbox,
        turn_count=turns,
        model_id=model,
        repair=repair,
        intercept=not no_intercept,
        intercept_hosts=intercept_hosts,
        port=port,
        fresh_home=fresh_home,
        max_requests=max_requests or max(1000, 10 * turns),
        include_content=not no_content,
        allowed_causes=options.parse_cause_names(allow),
        is_verbose=verbose,
    )
    check_model_id(execution_options.rules, model)
    probe_options = ProbeOptions(
        execution=execution_options,
        scenarios=[scenario for name, scenario in SCENARIOS.items() if name in selected_names],
        job_count=jobs or (len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1),
        required_scenarios=tuple(name for name in required if name in SCENARIOS),
        required_coverage=tuple(name for name in required if name not in SCENARIOS),
        repeat_arguments=list(_iter_repeat_arguments()),
    )
    with ExitStack() as stack:
        if record:
            execution_options.recorder = stack.enter_context(closing(CaptureWriter(record, truncate=True)))
        result = run_probe(probe_options, print_progress)
    if result.failure_output and not no_content:
        print_progress("the agent's output ended with:")
        for line in result.failure_output.split("\n"):
            print_progress(line, prefix="  | ")
    report = apply_baseline(result.report, baseline)
    write_report(report, report_format, output, result.conversations)
    sys.exit(128 + result.signal_number if result.signal_number else report.exit_status)


def print_progress(text: str, prefix: str = "thinkbind: ") -> None:
    """Print one line on standard error."""
    from thinkbind.reports.wording import escape_control_characters

    sys.stderr.write(f"{prefix}{escape_control_characters(text)}\n")
    sys.stderr.flush()


def _iter_repeat_arguments() -> Iterator[str]:
    """Yield the options of the command line that affect the traffic of a scenario."""
    context = click.get_current_context()
    for parameter in context.command.params:
        name = parameter.name or ""
        is_explicit = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if isinstance(parameter, click.Option) and is_explicit and name not in _UNREPEATED_PARAMETERS:
            for value in context.params[name] if parameter.multiple else [context.params[name]]:
                text = "..." if context.params["no_content"] and name in _CONTENT_PARAMETERS else str(value)
                yield from [parameter.opts[0]] if parameter.is_flag else [parameter.opts[0], text]
