"""The outcomes, exit statuses and output of `thinkbind run`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import ROOT

TINY_AGENT = Path(__file__).with_name("agents") / "tiny.py"
CHANGING_SYSTEM_PROMPTS = ["Be brief.", "Be kind."]


@pytest.fixture
def run_agent(cli):
    """A function that runs tiny.py, and returns the completed process with `report`, `causes` and `notes` added."""

    def run_agent(*options, **plan):
        result = cli("run", "--format", "json", *options, "--", sys.executable, "-S", TINY_AGENT, json.dumps(plan))
        result.report = json.loads(result.stdout)
        result.causes = [finding["cause"] for finding in result.report["findings"]]
        result.notes = "\n".join(result.report["notes"])
        return result

    return run_agent


def test_a_clean_run_covers_every_shape_and_calls_only_what_is_allowed(run_agent):
    shapes = "interleaved_thinking parallel_calls redacted_thinking neighbouring_texts non-ascii-text floats"
    required = [f"--require={item}" for item in (*shapes.split(), "tool_success", "tool_failure", "user_turns")]
    beta = "interleaved-thinking-2025-05-14"
    result = run_agent("--call", "re*", *required, "--require", beta, headers={"anthropic-beta": beta})
    assert (result.returncode, result.report["outcome"], result.causes) == (0, "clean", [])
    assert set(result.stderr.splitlines()) == {"ran read"}
    assert "does not allow them: erase" in result.notes


@pytest.mark.parametrize(
    ("options", "plan", "tool"),
    [
        ((), {"body": {"model": "claude-opus-5", "tool_choice": {"type": "tool", "name": "erase"}}}, "erase"),
        ((), {"headers": {"thinkbind-shape": "thinking,tool_use"}}, "read"),
        (("--call", "read", "--rounds", 0, "--script", "script.jsonl"), {}, "erase"),
    ],
    ids=["tool_choice", "header", "script"],
)
def test_a_tool_that_is_not_allowed_is_withheld_and_named(run_agent, tmp_path, options, plan, tool):
    (tmp_path / "script.jsonl").write_text('[{"type": "tool_use", "name": "erase"}]')
    result = run_agent(*options, **plan)
    assert "ran " not in result.stderr
    assert f"withheld, since --call does not allow them: {tool}" in result.notes


@pytest.mark.parametrize(
    ("options", "plan", "reason"),
    [
        ((), {"systems": []}, "no request arrived"),
        ((), {"systems": ["One turn."]}, "a second turn or a tool round"),
        ((), {"path": "/v1/chat/completions"}, "POST /v1/chat/completions got a 404"),
        ((), {"body": {"model": "claude-opus-4-8"}}, "switch thinking on"),
        ((), {"body": {"max_tokens": "many"}, "retry": True}, "refused 5 times"),
        (("--call", "read", "--rounds", 9999, "--max-requests", 3), {}, "--max-requests 3"),
        (("--require", "compaction"), {}, "did not cover compaction"),
    ],
)
def test_nothing_checked_exits_3_with_the_reason(run_agent, options, plan, reason):
    result = run_agent(*options, **plan)
    assert (result.returncode, result.report["outcome"]) == (3, "nothing_checked")
    assert reason in result.notes


def test_finding_takes_precedence_over_the_command_status_and_a_limit(run_agent):
    assert run_agent(status=7).returncode == 7
    result = run_agent(systems=CHANGING_SYSTEM_PROMPTS, retry=True)
    assert (result.returncode, result.causes) == (1, ["system_rerendered"])
    assert "refused 5 times" in result.notes


def test_an_allowed_cause_is_a_warning(run_agent):
    result = run_agent("--allow", "system_rerendered", systems=CHANGING_SYSTEM_PROMPTS)
    assert (result.returncode, result.report["findings"][0]["severity"]) == (0, "warning")


def test_conversation_from_an_earlier_run_is_validated(run_agent):
    run_agent()
    unchanged = run_agent(resume=True, systems=["Be brief."])
    assert (unchanged.returncode, unchanged.report["blocks"]["untraced"]) == (0, 0)
    assert run_agent(resume=True, systems=["Be kind."]).causes == ["system_rerendered"]


@pytest.mark.parametrize(
    ("options", "plan", "outcome"),
    [
        ((), {"strip": True}, "thinking_lost"),
        (("--keep-going",), {"systems": [*CHANGING_SYSTEM_PROMPTS, "Be quick."]}, "edit"),
    ],
)
def test_check_gives_the_same_verdict_on_the_recording(run_agent, cli, options, plan, outcome):
    result = run_agent("--call", "read", "--record", "log.jsonl", *options, **plan)
    checked = cli("check", "--format", "json", "log.jsonl")
    assert (result.returncode, result.report["outcome"]) == (checked.returncode, outcome) == (1, outcome)
    assert {exchange["status"] for exchange in result.report["exchanges"]} == {200}
    errors = [finding["cause"] for finding in json.loads(checked.stdout)["findings"] if finding["severity"] == "error"]
    assert errors == result.causes


def test_unused_options_and_a_non_dummy_key_are_reported(run_agent, tmp_path):
    (tmp_path / "script.jsonl").write_text('"One."\n"Two."\n"Three."')
    result = run_agent(
        "--script", "script.jsonl", "--finish", "submit", "--inflate-at", 9, headers={"x-api-key": "own-key"}
    )
    assert all(option in result.notes for option in ("--script: 1 of", "--finish: submit", "--inflate-at 9"))
    assert "a key other than the dummy one" in result.stderr
    assert "own-key" not in result.stderr + result.stdout


DISCONNECTING_AGENT = """
import http.client, json, os, signal
body = {"model": "claude-fable-5-1", "max_tokens": 2000, "messages": [{"role": "user", "content": "Hi"}]}
os.kill(os.getppid(), signal.SIGSTOP)  # so that they all queue up, as behind a busy server
for _ in range(500):
    connection = http.client.HTTPConnection(os.environ["THINKBIND_URL"].removeprefix("http://"))
    connection.request("POST", "/v1/messages", json.dumps(body), {"x-api-key": "k", "anthropic-version": "2023-06-01"})
    connection.close()
os.kill(os.getppid(), signal.SIGCONT)
os._exit(0)
"""


def test_requests_are_analyzed_if_the_client_disconnects_early(cli):
    result = cli("run", "--format", "json", "--", sys.executable, "-c", DISCONNECTING_AGENT)
    assert json.loads(result.stdout)["requests"] == 500


@pytest.mark.parametrize("arguments", ["run -- true", "keys list", "--help"])
def test_closed_pipe_exits_141(cli, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    result = cli(*arguments.split(), capture_output=False, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


def test_an_argument_that_is_not_utf_8_reaches_the_report(cli):
    result = cli("run", "--format", "json", "--require", "caf\udce9-2026-01-01", "--", "true")
    assert "--require: the run did not cover caf?-2026-01-01" in json.loads(result.stdout)["notes"]


def test_machine_format_redirects_the_command_output_to_stderr(cli):
    result = cli("run", "--format", "junit", "--", "echo", "<hello")
    assert ElementTree.fromstring(result.stdout).tag.startswith("testsuite")
    assert result.stderr == "<hello\n"


def test_output_option_writes_the_report_and_keeps_the_command_output_on_stdout(cli, tmp_path):
    result = cli("run", "--format", "json", "--output", "report.json", "--", "echo", "hello")
    assert result.stdout.startswith("hello\n")
    assert json.loads((tmp_path / "report.json").read_text())["outcome"] == "nothing_checked"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give the command"),
        ("-- no-such-agent", "command not found"),
        ("--call read={path} -- true", "must be a JSON object"),
        ("--script missing.jsonl -- true", "missing.jsonl"),
        ("--script /dev/null -- true", "no replies"),
        ("--require luck -- true", "--require luck"),
        ("--timeout nan -- true", "not a number"),
        ("--rounds many -- true", "'--rounds'"),
        ("--format xml -- true", "'junit'"),
        ("--keepgoing -- true", "--keep-going"),
        ("--record missing/log.jsonl -- true", "cannot write"),
        ("--port PORT -- true", "cannot listen"),
    ],
)
def test_bad_input_is_a_one_line_error(cli, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = cli("run", *arguments.replace("PORT", str(listener.getsockname()[1])).split())
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


def test_failed_command_is_a_junit_error(cli):
    agent = f"{sys.executable} {ROOT / 'tests/run/agents/clock_agent_fixed.py'}; exit 7"
    result = cli("run", "--format", "junit", "--", "sh", "-c", agent)
    assert result.returncode == 7 and 'errors="1"' in result.stdout


@pytest.mark.parametrize("arguments", [("nope",), ("run", "--rounds", "x", "--", "true"), ("check",)])
def test_bad_usage_is_a_one_line_error(cli, arguments):
    result = cli(*arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
