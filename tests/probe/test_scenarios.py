"""Each scenario finds the edit that only it provokes, names the code, and passes a correct agent."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from support import build_clean_environment


def test_a_correct_agent_passes_every_scenario(probe):
    report = probe("AppendOnly")
    assert (report["status"], report["outcome"], report["findings"], report["preface"]) == (0, "clean", [], [])
    assert report["results"] == {
        **dict.fromkeys(("baseline", "many_turns", "long_loop", "clock", "each_tool", "api_errors"), "clean"),
        **dict.fromkeys(("overflow", "full_context"), "not_triggered"),
        "resume": "skipped",
    }
    assert "--resume" in report["reasons"]["resume"]
    assert report["reasons"]["api_errors"] == "the agent went on after 6 kinds of fault"
    assert all(report["coverage"][item] for item in ("interleaved_thinking", "redacted_thinking", "parallel_calls"))


@pytest.mark.parametrize(
    ("agent_name", "scenario", "cause", "function", "source_text"),
    [
        ("Window", "many_turns", "rolling_truncation", "run_turn", "starts[-3]"),
        ("ElidesResults", "long_loop", "tool_results_rewritten", "prepare_request", "(output elided)"),
        ("HalvesOnOverflow", "overflow", "turn_removed", "make_room", "[3:7]"),
        ("OneTurnHalvesOnOverflow", "overflow", "turn_removed", "make_room", "[3:7]"),
        ("CompactsBetweenTurns", "full_context", "tail_kept", "replace_by_summary", "history[:-1]"),
        ("SlicesEveryTurn", "many_turns", "rolling_truncation", "run_turn", "history[-24:]"),
        ("SendsRecentTurns", "many_turns", "rolling_truncation", "select_recent", "log[index:]"),
        ("RemindsToSummarize", "long_loop", "tool_results_rewritten", "prepare_request", "(output elided)"),
        ("TruncatesLongResults", "overflow", "tool_results_rewritten", "make_room", "[:10_000]"),
        ("CountsTokensItself", "full_context", "tail_kept", "replace_by_summary", "history[:-1]"),
        ("DiscardsFirstReply", "full_context", "tail_kept", "replace_by_summary", "history[:-1]"),
        ("MonthInSystem", "clock", "system_rerendered", "prepare_request", "release train"),
        ("LoadsPlugin", "each_tool", "tool_set_changed", "execute_tool", "plugin_deploy"),
        ("FallsBackAfterOutage", "api_errors", "system_rerendered", "recover", "Degraded mode"),
    ],
)
def test_a_scenario_finds_and_locates_its_edit(probe, agent_name, scenario, cause, function, source_text):
    report = probe(agent_name, scenarios=["baseline", scenario])
    assert (report["status"], report["results"]) == (1, {"baseline": "clean", scenario: "edit"})
    finding = report["findings"][0]
    assert (finding["cause"], finding["scenario"]) == (cause, scenario)
    location = finding["locations"][0]
    assert location["function"] == function
    assert source_text in Path(location["file"]).read_text().splitlines()[location["line"] - 1]


def test_clock_changes_the_year_and_the_weekend_between_turns(probe):
    report = probe("CalendarInPrompt", scenarios=["clock"])
    assert {finding["cause"] for finding in report["findings"]} == {"system_rerendered", "tool_schema_changed"}


def test_full_context_continues_after_a_small_reduction(probe):
    assert probe("CompactsInTwoStages", scenarios=["full_context"])["reasons"] == {"full_context": "tail_kept"}


def test_api_errors_waits_for_the_switch_back_to_the_first_model(probe):
    assert probe("ReturnsFromFallback", scenarios=["api_errors"])["reasons"] == {"api_errors": "system_rerendered"}


def test_prompts_in_requests_without_tools_count_as_received(probe, tmp_path):
    report = probe("DropsAllTools", "--timeout", "20", "--no-sandbox", "--call", "read_log", scenarios=["baseline"])
    assert report["reasons"] == {"baseline": "tool_set_changed"}
    assert not (tmp_path / "terminal").exists()


def test_the_repeat_command_omits_credentials_and_with_no_content_tool_names(cli, agent_command):
    options = ("--scenario", "baseline", "--no-content", "--call", "read_log", "--finish", "submit_fix")
    process = cli("probe", *options, "--", *agent_command, "CallsAsText", "API_TOKEN=abcd1234efgh5678ijkl")
    assert "--call ... --finish ..." in process.stdout
    assert not any(text in process.stdout + process.stderr for text in ("read_log", "submit_fix", "abcd1234"))


def test_a_complete_scenario_stops_the_agent_before_its_remaining_prompts(probe):
    report = probe("SlicesEveryTurn", scenarios=["each_tool"])
    assert (report["status"], report["results"], report["requests"]) == (0, {"each_tool": "clean"}, 6)


def test_trimming_with_the_thinking_removed_is_clean(probe):
    report = probe("SafeWindow", scenarios=["many_turns"])
    assert (report["status"], report["results"], report["findings"]) == (0, {"many_turns": "clean"}, [])


def test_the_turns_option_sets_the_length_of_many_turns(probe):
    report = probe("Window", "--turns", "12", scenarios=["many_turns"])
    assert (report["status"], report["reasons"], report["requests"]) == (0, {"many_turns": "12 turns"}, 36)


@pytest.mark.parametrize(("agent_name", "result"), [("RebuildsSession", "edit"), ("KeepsSession", "clean")])
def test_resume_changes_the_instruction_files_only_in_the_sandbox(probe, tmp_path, agent_name, result):
    report = probe(agent_name, scenarios=["baseline", "resume"], resumes=True)
    assert report["results"] == {"baseline": "clean", "resume": result}
    assert not any((tmp_path / name).exists() for name in ("CLAUDE.md", "session.json"))


def test_an_agent_that_gives_up_is_restarted_for_the_remaining_faults(probe):
    report = probe("GivesUp", scenarios=["baseline", "api_errors"])
    assert report["status"] == 0
    assert report["reasons"]["api_errors"].endswith("ended at 429, 529, cut_stream, error_event")


def test_the_repeat_command_finds_the_same_bug(probe, tmp_path):
    [finding] = probe("Window", "--turns", "25", "--jobs", "1", scenarios=["many_turns"])["findings"]
    command = shlex.split(finding["command"])
    assert command[:6] == ["thinkbind", "probe", "--scenario", "many_turns", "--turns", "25"]
    process = subprocess.run(
        command, env=build_clean_environment(tmp_path), cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 1
    assert "error[rolling_truncation]" in process.stdout


def test_the_text_report_shows_a_bug_of_many_scenarios_once(cli, sandbox, agent_command):
    process = cli("probe", "--scenario", "baseline", "--scenario", "long_loop", "--", *agent_command, "CallsAsText")
    assert process.returncode == 1
    assert process.stdout.count("error[thinking_lost]") == 1
    assert "[2/2]" in process.stderr


def test_an_agent_without_thinking_is_answered_as_the_newest_model_of_its_family(probe):
    report = probe("OldModelWithClock", scenarios=["baseline"])
    assert (report["status"], report["findings"][0]["cause"]) == (1, "system_rerendered")
    assert "as claude-sonnet-5-6 in place of claude-sonnet-4-6" in report["preface"][0]
    assert sum("`temperature`" in note for note in report["notes"]) == 1


def test_a_recording_of_all_scenarios_gives_the_same_verdict(probe, cli):
    report = probe("Window", "--record", "probe.jsonl", scenarios=["baseline", "many_turns"])
    process = cli("check", "probe.jsonl")
    assert process.returncode == report["status"] == 1
    assert f"{report['requests']} requests" in process.stdout


@pytest.mark.parametrize("report_format", ["text", "json", "html", "junit", "github", "sarif"])
def test_every_format_names_the_location(cli, sandbox, agent_command, report_format):
    arguments = ("--scenario", "overflow", "--format", report_format)
    process = cli("probe", *arguments, "--", *agent_command, "HalvesOnOverflow")
    assert process.returncode == 1
    assert "agents.py" in process.stdout
    assert "make_room" in process.stdout


@pytest.mark.parametrize(
    ("agent_name", "scenario", "status"),
    [("MonthInSystem", "clock", 0), ("LoadsPlugin", "each_tool", 0), ("Window", "many_turns", 1)],
)
def test_repair_shows_whether_it_is_enough(probe, agent_name, scenario, status):
    report = probe(agent_name, "--repair", scenarios=[scenario])
    assert (report["status"], len(report["findings"])) == (status, status)
    assert any("repair" in note for note in report["notes"])


def test_run_with_repair_passes_an_agent_that_changes_its_system_prompt(cli, agent_command):
    command = ("--model", "claude-sonnet-5-6", "--", *agent_command, "OldModelWithClock")
    assert cli("run", *command, input="One.\nTwo.\nThree.\n").returncode == 1
    process = cli("run", "--repair", *command, input="One.\nTwo.\nThree.\n")
    assert (process.returncode, process.stderr) == (0, "")


def test_a_known_bug_does_not_fail_the_probe(probe, tmp_path):
    (tmp_path / "known.json").write_text(json.dumps(probe("MonthInSystem", scenarios=["clock"])))
    assert probe("MonthInSystem", "--baseline", "known.json", scenarios=["clock"])["status"] == 0
    assert probe("Window", "--baseline", "known.json", scenarios=["many_turns"])["status"] == 1


def test_the_repairs_of_all_scenarios_are_one_note(probe):
    report = probe("OldModelWithClock", "--repair", "--model", "claude-sonnet-5-6", scenarios=["baseline", "clock"])
    [note] = [note for note in report["notes"] if note.startswith("repair changed")]
    assert note.startswith(f"repair changed {report['requests'] - 2} of the requests")
