"""The `thinkbind demo` command."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from thinkbind.cli.output import write_report
from thinkbind.errors import ThinkbindError

# The script, the description and the expected outcome of each agent.
_AGENTS = (
    ("window_agent.py", "An agent that passes a short test, and drops its oldest turns later", "edit"),
    ("fixed_agent.py", "The same agent, which now removes the thinking from the turns that it keeps", "clean"),
)
_SCENARIO_NAMES = ("baseline", "many_turns")


@click.command("demo")
def run_demo() -> None:
    """Probe one agent that breaks its thinking, and one that preserves it."""
    from thinkbind.backends.simulator import SimulatorOptions
    from thinkbind.binding.models import load_rules
    from thinkbind.runner.driver import DriverOptions
    from thinkbind.runner.execution import ExecutionOptions
    from thinkbind.runner.probe import ProbeOptions, run_probe
    from thinkbind.runner.scenarios import SCENARIOS
    from thinkbind.server.factory import ServerOptions

    agent_directory = Path(__file__).parent.with_name("demo")
    scenario_arguments = " ".join(f"--scenario {name}" for name in _SCENARIO_NAMES)
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(os.chdir, Path.cwd())
        os.chdir(agent_directory)  # so that the report shows short paths
        for name, description, expected in _AGENTS:
            print(f"# {description}\n$ thinkbind probe {scenario_arguments} -- python {name}", flush=True)
            execution_options = ExecutionOptions(
                driver=DriverOptions(command=[sys.executable, name]),
                rules=load_rules(),
                simulator=SimulatorOptions(),
                server=ServerOptions(home=Path(home), keep_going=True),
            )
            scenarios = [SCENARIOS[scenario_name] for scenario_name in _SCENARIO_NAMES]
            probe_options = ProbeOptions(execution=execution_options, scenarios=scenarios, job_count=len(scenarios))
            result = run_probe(probe_options, print_progress=lambda text: None)
            if result.signal_number:
                sys.exit(128 + result.signal_number)
            for finding in result.report.findings:
                finding.command = f"thinkbind probe --scenario {finding.scenario} -- python {name}"
            write_report(result.report)
            if result.report.outcome != expected:
                raise ThinkbindError(f"the demo expected the outcome {expected}, and got {result.report.outcome}")
            print()
    print(f"Both agents are in {agent_directory}")
