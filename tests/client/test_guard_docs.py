"""The examples in docs/guard.md, run as typed. Two of them put Guard under pydantic-ai and LangChain."""

import re
import subprocess
import sys

import pytest
from client.in_process import run_script
from support import ROOT, build_clean_environment

PAGE = (ROOT / "docs/guard.md").read_text("utf-8")
EXAMPLES = dict(re.findall(r"(?ms)^#+ ([^\n]+)\n(?:(?!^#).)*?^```python\n(.*?)^```", PAGE))


@pytest.fixture
def example_runner(url, tmp_path):
    def run_example(heading):
        (tmp_path / "agent.py").write_text(EXAMPLES[heading])
        environment = build_clean_environment(tmp_path, ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="test-key")
        process = subprocess.run(
            [sys.executable, "agent.py"], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process

    return run_example


def test_every_example_is_run():
    assert list(EXAMPLES) == ["Guard", "Repair", "Strict mode", "pydantic-ai", "LangChain"]
    assert PAGE.count("```python") == len(EXAMPLES)


@pytest.mark.parametrize("heading", ["Guard", "pydantic-ai", "LangChain"])
def test_example_reports_the_edit_and_recovers(example_runner, heading):
    process = example_runner(heading)
    assert process.stdout.endswith(
        "Counts(requests=4, edits=1, recoveries=1, dropped_blocks=4, faults=0, forgotten_blocks=0)\n"
    )
    assert "error[system_rerendered]" in process.stderr
    assert re.search(r"sent by: agent\.py:\d+", process.stderr)
    assert heading != "Guard" or process.stderr in PAGE


def test_repair_example_keeps_the_thinking(example_runner):
    process = example_runner("Repair")
    assert process.stdout == "2 0\n"
    assert process.stderr == "repair sends the first system prompt, and its changes as system messages\n"


def test_strict_example_prints_the_cause(url, tmp_path, capsys):
    (tmp_path / "agent.py").write_text(EXAMPLES["Strict mode"])
    run_script(
        "agent.py", tmp_path, build_clean_environment(tmp_path, ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="test-key")
    )
    assert capsys.readouterr().out == "system_rerendered\n"
