"""Runs the scenarios of `thinkbind probe`, in parallel where there is a sandbox, and collects what they show."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.analysis.records import ExchangeGroup
from thinkbind.analysis.report import Report, ScenarioSummary
from thinkbind.runner.clock import find_clock_problem
from thinkbind.runner.execution import Execution, ExecutionOptions, execute_scenario
from thinkbind.runner.locations import add_locations
from thinkbind.runner.probe_report import build_probe_report, summarize_execution
from thinkbind.runner.sandbox import find_sandbox_problem
from thinkbind.runner.scenarios.api_errors import ApiErrorsScenario
from thinkbind.runner.scenarios.base import Scenario
from thinkbind.runner.scenarios.baseline import BaselineScenario
from thinkbind.runner.signals import handle_signals

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


class ProbeOptions(Struct, kw_only=True):
    """The options of `thinkbind probe` that concern the probe as a whole."""

    execution: ExecutionOptions
    scenarios: Sequence[type[Scenario]]
    job_count: int = 1
    required_scenarios: tuple[str, ...] = ()
    required_coverage: tuple[str, ...] = ()
    repeat_arguments: Sequence[str] = ()  # the command line's options that a repetition of one scenario needs


class ProbeResult(Struct):
    """The report of a probe, and what the command shows besides."""

    report: Report
    conversations: list[ExchangeGroup]
    failure_output: str  # the end of the agent's output, if it failed in the first scenario
    signal_number: int | None  # of the signal that interrupted the probe


def run_probe(options: ProbeOptions, print_progress: Callable[[str], None]) -> ProbeResult:
    """Run the scenarios, and return their merged report. A signal ends them early."""
    probe = _Probe(options, print_progress)
    with handle_signals(_STOP_SIGNALS, probe.interrupt):
        return probe.run_scenarios()


class _Probe:
    """The state of one probe."""

    def __init__(self, options: ProbeOptions, print_progress: Callable[[str], None]) -> None:
        self._options = options
        self._execution_options = options.execution
        self._print_progress = print_progress
        self._preface: list[str] = []
        self._skip_reasons: dict[str, str] = {}
        self._executions: dict[str, Execution] = {}
        self._cancellation = threading.Event()
        self._signal_number: int | None = None

    def interrupt(self, signal_number: int) -> None:
        """Stop the running scenarios, and start no others."""
        self._signal_number = signal_number
        self._cancellation.set()

    def run_scenarios(self) -> ProbeResult:
        """Run the scenarios that this machine and the options allow."""
        self._check_prerequisites()
        runnable = [scenario for scenario in self._options.scenarios if scenario.name not in self._skip_reasons]
        is_sandboxed = self._execution_options.is_sandboxed
        job_count = min(self._options.job_count, max(len(runnable), 1)) if is_sandboxed else 1
        manner = f"in a sandbox, {job_count} at a time" if is_sandboxed else "without a sandbox, in sequence"
        self._print_progress(f"running {len(runnable)} of {len(self._options.scenarios)} scenarios {manner}")
        self._execute_all(runnable, job_count)
        first = self._executions.get(runnable[0].name) if runnable else None
        if self._execution_options.driver.uses_terminal and not self._signal_number:
            self._print_progress("the agent takes its turns only from a terminal; starting again with one")
            self._execute_all(runnable, job_count)
            first = self._executions.get(runnable[0].name)
        if first and self._needs_upgrade(first):
            self._print_progress("no reply had thinking; starting again with the newest model of the same family")
            self._execution_options = replace(self._execution_options, upgrades_model=True)
            self._execute_all(runnable, job_count)
            first = self._executions.get(runnable[0].name)
        executions = [self._executions[scenario.name] for scenario in runnable if scenario.name in self._executions]
        report = build_probe_report(
            executions,
            [self._summarize_scenario(scenario.name, first) for scenario in self._options.scenarios],
            self._preface,
            self._options.required_scenarios,
            self._options.required_coverage,
            self._options.repeat_arguments,
            self._execution_options,
            is_interrupted=self._signal_number is not None,
        )
        if not self._signal_number:
            self._cancellation.clear()
            add_locations(report, self._execution_options, job_count, self._cancellation, self._print_progress)
        conversations = [conversation for execution in executions for conversation in execution.conversations]
        has_failed = first and ((first.failure and not first.scenario.provokes_failure) or not first.request_count)
        return ProbeResult(
            report, conversations, first.output_tail if first and has_failed else "", self._signal_number
        )

    def _check_prerequisites(self) -> None:
        """Find out whether the sandbox and the clock work, and which scenarios cannot run."""
        options = self._execution_options
        scenarios = self._options.scenarios
        sandbox_problem = find_sandbox_problem() if options.is_sandboxed else "--no-sandbox was given"
        if sandbox_problem:
            self._preface.append(f"no sandbox, so only tools that --call allows were called: {sandbox_problem}")
        for scenario in scenarios:
            if scenario.needs_resume and not options.driver.resume_command:
                self._skip_reasons[scenario.name] = "give --resume with the command that continues a session"
        needs_clock = any(scenario.needs_clock or scenario.needs_resume for scenario in scenarios)
        if clock_problem := find_clock_problem() if needs_clock else None:
            self._skip_reasons |= {scenario.name: clock_problem for scenario in scenarios if scenario.needs_clock}
        self._execution_options = replace(options, is_sandboxed=not sandbox_problem, has_clock=not clock_problem)

    def _execute_all(self, scenarios: list[type[Scenario]], job_count: int) -> None:
        """Execute `scenarios`. The others are cancelled if the first shows that they would check nothing."""
        self._executions = {}
        self._cancellation.clear()
        # `api_errors` restarts the agent most often, so it starts early.
        ordered = scenarios[:1] + sorted(scenarios[1:], key=lambda scenario: scenario is not ApiErrorsScenario)
        with ThreadPoolExecutor(job_count, "thinkbind-scenario") as executor:
            futures: list[Future[Execution | None]] = []
            try:
                futures += [executor.submit(self._execute_one, scenario, scenarios[0]) for scenario in ordered]
                for future in as_completed(futures):
                    if execution := future.result():
                        self._executions[execution.scenario.name] = execution
                        summary = summarize_execution(execution)
                        self._print_progress(
                            f"[{len(self._executions)}/{len(ordered)}] {summary.name}: {summary.result}"
                        )
            except BaseException:
                self._cancellation.set()
                raise

    def _execute_one(self, scenario: type[Scenario], first_scenario: type[Scenario]) -> Execution | None:
        """Return the execution of `scenario`, or None if it was cancelled before it showed an error."""
        if self._cancellation.is_set() or self._signal_number:
            return None
        execution = execute_scenario(scenario, self._execution_options, self._cancellation)
        if self._cancellation.is_set():
            return execution if execution.report.exit_status == 1 else None
        if scenario is first_scenario and (
            self._try_terminal(execution) or self._needs_upgrade(execution) or _has_baseline_without_thinking(execution)
        ):
            self._cancellation.set()
        return execution

    def _try_terminal(self, execution: Execution) -> bool:
        """Switch to a terminal if the agent takes more prompts there than in `execution`. Return whether it does."""
        options = self._execution_options
        prompt_number = execution.scenario.turns.received_prompt_number
        has_ended_early = execution.has_exited and (prompt_number == 1 or not execution.request_count)
        if not has_ended_early or options.driver.uses_terminal or options.driver.resume_command or os.name == "nt":
            return False
        options = replace(options, driver=replace(options.driver, uses_terminal=True))
        trial = execute_scenario(
            BaselineScenario, replace(options, is_verbose=False, recorder=None), self._cancellation
        )
        # A restart issues further prompts, so the turns are compared and not the numbers of the prompts.
        is_better = trial.scenario.turns.max_turn_count > execution.scenario.turns.max_turn_count
        if is_better:
            self._execution_options = options
        return is_better

    def _needs_upgrade(self, execution: Execution) -> bool:
        """Return whether `execution` had no thinking, and no substitute model has been tried."""
        options = self._execution_options
        is_thinking_off = not execution.report.blocks.issued and execution.scenario.turns.max_turn_count > 0
        return is_thinking_off and options.model_id is None and not options.upgrades_model and not self._signal_number

    def _summarize_scenario(self, name: str, first: Execution | None) -> ScenarioSummary:
        if execution := self._executions.get(name):
            return summarize_execution(execution)
        if name in self._skip_reasons:
            return ScenarioSummary(name, "skipped", self._skip_reasons[name])
        if self._signal_number or not first:
            return ScenarioSummary(name, "skipped", "the probe was interrupted")
        return ScenarioSummary(name, "skipped", f"{first.scenario.name} got no reply with thinking")


def _has_baseline_without_thinking(execution: Execution) -> bool:
    """Return whether `execution` shows that the agent gets no thinking in any scenario."""
    return isinstance(execution.scenario, BaselineScenario) and not execution.report.blocks.issued
