"""Runs every example under `thinkbind run`. The table in examples/README.md gives the expected causes."""

import json
import re

import pytest
from client.in_process import run_in_process
from support import ROOT

EXAMPLES = ROOT / "examples"
CAUSES = dict(re.findall(r"(?m)^\| \[(\w+)\][^|]*\|[^|]*\| `(\w+)`", (EXAMPLES / "README.md").read_text("utf-8")))


@pytest.fixture
def example_runner(tmp_path):
    """A function that runs an example, and returns the process, the causes of its errors and the JSON report."""

    def run_example(name, agent):
        scripts = [EXAMPLES / name / agent] * (2 if name == "resume" else 1)
        process = run_in_process(tmp_path, scripts, "--format", "json", "--call", "read_log")
        report = json.loads(process.stdout)
        errors = [finding["cause"] for finding in report["findings"] if finding["severity"] == "error"]
        return process, errors, report

    return run_example


def test_the_readme_lists_every_example():
    assert set(CAUSES) == {path.parent.name for path in EXAMPLES.glob("*/broken.py")}
    assert len(CAUSES) == 6


@pytest.mark.parametrize("name", CAUSES)
def test_the_broken_agent_reports_the_documented_cause(example_runner, name):
    process, errors, _ = example_runner(name, "broken.py")
    assert (process.returncode, errors) == (1, [CAUSES[name]]), process.stderr


@pytest.mark.parametrize("name", CAUSES)
def test_the_fixed_agent_has_no_errors(example_runner, name):
    process, errors, report = example_runner(name, "fixed.py")
    assert (process.returncode, errors) == (0, []), process.stderr
    assert {exchange["status"] for exchange in report["exchanges"]} == {200}
    assert name != "trimming" or report["coverage"]["compaction"]
