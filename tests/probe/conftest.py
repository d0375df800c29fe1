"""Fixtures that run `thinkbind probe` on the agents of this directory."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from thinkbind.runner.clock import find_clock_problem
from thinkbind.runner.sandbox import find_sandbox_problem

AGENTS_PATH = Path(__file__).with_name("agents.py")


@pytest.fixture(scope="session")
def sandbox():
    """Skips the test if the sandbox or the clock does not work, except in CI."""
    if problem := find_sandbox_problem() or find_clock_problem():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)


@pytest.fixture
def agent_command():
    """The command that runs an agent, without the name of its class."""
    return [sys.executable, str(AGENTS_PATH)]


@pytest.fixture
def probe(cli, sandbox, agent_command):
    """A function that probes an agent, and returns the JSON report with the exit status and the standard error."""

    def run_probe(agent_name, *options, scenarios=(), resumes=False):
        command = [*agent_command, agent_name]
        options += tuple(f"--scenario={name}" for name in scenarios)
        options += ("--resume", shlex.join([*command, "--continue"])) * resumes
        process = cli("probe", "--format", "json", *options, "--", *command)
        assert "bug in thinkbind" not in process.stderr
        report = json.loads(process.stdout)
        results = {scenario["name"]: scenario["result"] for scenario in report["scenarios"]}
        reasons = {scenario["name"]: scenario["reason"] for scenario in report["scenarios"]}
        return report | {"status": process.returncode, "stderr": process.stderr, "results": results, "reasons": reasons}

    return run_probe
