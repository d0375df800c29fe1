"""How `probe` drives agents of different kinds, and how it ends when they misbehave."""

import json
import signal
import subprocess
import time
import uuid

import psutil
import pytest
from support import THINKBIND, build_clean_environment


@pytest.mark.parametrize(
    "agent_name", ["ForcesFinalAnswer", "ForcesUnusualTool", "RemindsOfFinalTool", "EndsOnCommand"]
)
def test_an_agent_that_stops_only_on_a_tool_ends_its_turns(probe, agent_name):
    report = probe(agent_name, scenarios=["baseline", "many_turns", "long_loop"])
    assert (report["status"], set(report["results"].values())) == (0, {"clean"})
    assert report["requests"] < 300


def test_an_agent_that_parses_actions_from_text_gets_a_final_answer_in_its_format(probe):
    report = probe("ParsesActionsFromText", "--turns", "5", scenarios=["many_turns"])
    assert (report["status"], report["reasons"], report["requests"]) == (0, {"many_turns": "5 turns"}, 6)


@pytest.mark.parametrize("agent_name", ["NeedsTerminal", "DiscardsEarlyInput"])
def test_an_agent_that_cannot_use_piped_prompts_gets_a_terminal(probe, agent_name):
    report = probe(agent_name, "--turns", "4", scenarios=["baseline", "many_turns"])
    assert (report["status"], report["reasons"]) == (0, {"baseline": "2 turns", "many_turns": "4 turns"})
    assert "only from a terminal" in report["stderr"]


def test_calls_that_come_back_as_text_end_the_turn_and_lose_the_thinking(probe):
    report = probe("CallsAsText", scenarios=["baseline"])
    assert (report["status"], report["outcome"], report["requests"]) == (1, "thinking_lost", 8)


def test_sub_agents_and_title_calls_do_not_count_as_turns(probe):
    report = probe("UsesSubAgent", "--turns", "5", scenarios=["baseline", "many_turns", "long_loop"])
    assert report["status"] == 0
    assert report["reasons"] == {"baseline": "2 turns", "many_turns": "5 turns", "long_loop": "40 rounds"}


@pytest.mark.parametrize(
    ("agent_name", "result", "reason"),
    [
        ("OneTurnHalvesOnOverflow", "skipped", "--resume"),
        ("ReadsInputAsOnePrompt", "skipped", "--resume"),
        ("ForgetsBetweenTurns", "skipped", "a new conversation for each prompt"),
        ("HasOwnPrompts", "not_triggered", "3 of 30 turns"),
        ("FailsAtEndOfInput", "clean", "30 turns"),
    ],
)
def test_many_turns_says_how_far_the_agent_went(probe, agent_name, result, reason):
    report = probe(agent_name, scenarios=["baseline", "many_turns"])
    assert (report["status"], report["results"]) == (0, {"baseline": "clean", "many_turns": result})
    assert reason in report["reasons"]["many_turns"]


def test_require_demands_a_verdict_of_a_scenario(probe):
    report = probe("AppendOnly", "--require", "overflow", scenarios=["baseline"])
    assert (report["status"], report["results"]) == (3, {"baseline": "clean", "overflow": "not_triggered"})


@pytest.mark.parametrize("agent_name", ["OneToolFails", "OneToolHangs"])
def test_a_tool_that_fails_or_hangs_is_avoided_and_named(probe, agent_name):
    report = probe(agent_name, "--idle-timeout", "3", scenarios=["baseline"])
    assert (report["status"], report["results"]) == (0, {"baseline": "clean"})
    assert any("after a call of read_log" in note for note in report["notes"])


def test_an_agent_whose_every_tool_fails_does_not_pass(probe):
    report = probe("EveryToolFails", scenarios=["baseline"])
    assert (report["status"], report["results"]) == (3, {"baseline": "not_triggered"})


def test_a_looping_agent_is_stopped(probe):
    report = probe("Loops", "--max-requests", "40", scenarios=["baseline"])
    assert report["status"] == 3
    assert "--max-requests 40" in report["reasons"]["baseline"]


def test_the_output_of_a_failing_command_is_shown_with_credentials_masked(cli):
    program = "echo 'no module; sk-ant-api03-AbCdEfGhIjKlMnOpQrStUvWxYz0123456789' >&2; exit 1"
    process = cli("probe", "--", "sh", "-c", program)
    assert process.returncode == 3
    assert "  | no module; [masked]" in process.stderr
    assert "no request arrived before the command failed" in process.stdout
    assert "AbCdEf" not in process.stdout + process.stderr


def test_a_silent_command_is_stopped(cli):
    process = cli("probe", "--idle-timeout", "0.2", "--", "sleep", "600")
    assert process.returncode == 3
    assert "it sent no request for 0.6 seconds" in process.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give the command to run"),
        (("--", "no-such-program"), "cannot run no-such-program: command not found"),
        (("--scenario", "clocks", "--", "true"), "unknown scenario 'clocks'; expected one of: baseline"),
        (("--require", "nothing", "--", "true"), "--require nothing: expected a beta or one of: baseline"),
        (("--model", "gpt-5", "--", "true"), "--model gpt-5: not in the model table"),
        (("--resume", " ", "--", "true"), "--resume: the command is empty"),
        (("--turns", "1", "--", "true"), "--turns"),
    ],
)
def test_bad_usage_gives_status_2_and_one_line(cli, arguments, message):
    process = cli("probe", *arguments)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr.splitlines()[-1]


def test_the_sandbox_calls_every_tool_and_changes_no_file(probe, tmp_path):
    report = probe("WritesFile", scenarios=["each_tool"])
    assert report["reasons"] == {"each_tool": "2 tools called"}
    assert list(tmp_path.glob("*.called")) == []


@pytest.mark.parametrize("is_bubblewrap_missing", [False, True])
def test_without_a_sandbox_only_allowed_tools_are_called(cli, tmp_path, agent_command, is_bubblewrap_missing):
    options = () if is_bubblewrap_missing else ("--no-sandbox",)
    environment = {"PATH": str(tmp_path)} if is_bubblewrap_missing else {}
    options += ("--scenario", "baseline", "--scenario", "each_tool")
    process = cli("probe", *options, "--call", "read_*", "--", *agent_command, "WritesFile", env=environment)
    assert process.returncode == 0
    assert [path.name for path in tmp_path.glob("*.called")] == ["read_log.called"]
    first_line = process.stdout.splitlines()[0]
    assert "no sandbox" in first_line
    assert ("apt-get install bubblewrap" in first_line) == is_bubblewrap_missing


def test_without_a_sandbox_a_forced_tool_is_withheld(cli, agent_command):
    options = ("--no-sandbox", "--scenario", "baseline", "--max-requests", "10")
    process = cli("probe", *options, "--", *agent_command, "ForcesFinalAnswer")
    assert process.returncode == 3
    assert "may need a call of final_answer" in process.stdout


def list_marked_processes(marker):
    return [process for process in psutil.process_iter(["cmdline"]) if marker in (process.info["cmdline"] or ())]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("options", [(), ("--no-sandbox", "--call", "*")])
def test_a_signal_ends_the_probe_with_a_report_and_leaves_nothing(
    tmp_path, sandbox, agent_command, signal_number, options
):
    marker = uuid.uuid4().hex
    (tmp_path / "tmp").mkdir()
    command = [*THINKBIND, "probe", "--format", "json", "--jobs", "1", *options, "--", *agent_command]
    with subprocess.Popen(
        [*command, "HangsInLongConversation", marker],
        env=build_clean_environment(tmp_path, TMPDIR=str(tmp_path / "tmp")),
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        deadline = time.monotonic() + 60
        while not any("-c" in other.info["cmdline"] for other in list_marked_processes(marker)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        process.send_signal(signal_number)
        report = json.loads(process.communicate(timeout=30)[0])
    assert (process.returncode, report["outcome"]) == (128 + signal_number, "nothing_checked")
    assert [scenario["result"] for scenario in report["scenarios"]] == ["clean"] + ["skipped"] * 8
    assert list_marked_processes(marker) == []
    assert list((tmp_path / "tmp").iterdir()) == []


def test_verbose_prints_the_block_types_of_each_request(probe):
    lines = probe("AppendOnly", "--verbose", scenarios=["baseline"])["stderr"].splitlines()
    assert "baseline: request 1: user[text] -> [thinking,tool_use]" in lines
    assert (
        "baseline: request 2: (1 message as before) assistant[thinking,tool_use] user[tool_result] "
        "-> [thinking,tool_use,thinking,tool_use]"
    ) in lines


def test_a_pass_of_run_points_to_probe(cli, agent_command):
    process = cli("run", "--", *agent_command, "Window", input="One.\nTwo.\n")
    assert process.returncode == 0
    assert "nothing provoked 30 turns, a long tool loop" in process.stdout
    assert "`thinkbind probe`" in process.stdout


def test_run_ends_the_turn_of_an_agent_that_turns_calls_into_text(cli, agent_command):
    process = cli("run", "--call", "*", "--format", "json", "--", *agent_command, "CallsAsText", input="One.\n")
    report = json.loads(process.stdout)
    assert (process.returncode, report["outcome"], report["requests"]) == (1, "thinking_lost", 3)
