"""Every report format gives the same verdict, honours `--no-content`, and escapes text from a log."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
import xmlschema
from hypothesis import given
from hypothesis import strategies as st
from logs import analyze_log, remove_verdicts
from msgspec.structs import replace
from support import ROOT, ScriptedConversation, make_tool, make_user_message

from thinkbind.analysis.report import Blocks, Coverage, Finding, Problem, Report
from thinkbind.reports import ReportFormat, render_report

SCHEMA_PATH = ROOT / "docs/report.schema.json"
JUNIT_SCHEMA = xmlschema.XMLSchema(Path(__file__).with_name("junit.xsd"))
FORMATS = [report_format.value for report_format in ReportFormat]
UNSAFE_TEXT = "<img src=x>]]>&\x1b[2J\x9b\x00\u202e\uffff\r\n::error::owned %0A ##[error]"
UNESCAPED_PATTERN = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e\uffff]|##\\[|^\\s*::error::", re.MULTILINE)


@pytest.fixture
def clean_conversation(conversation):
    return conversation.run_turns("thinking,tool_use", "thinking,text", "thinking,text")


@pytest.fixture
def edited_log(clean_conversation):
    clean_conversation.messages[2]["content"][0]["content"] = "[cleared]"
    clean_conversation.run_turn(on_mismatch="drop_block")
    clean_conversation.send_messages()
    return remove_verdicts(clean_conversation.log)


def test_text_report_of_an_edit(check, edited_log):
    result = check(edited_log)
    assert result.exit_code == 1
    assert result.stdout == (
        "error[tool_results_rewritten]: request 4 changed a tool result that request 2 had sent\n"
        "  --> messages.2.content.0.content  (search)  [agent.jsonl:4]\n"
        '   - "Three trains a day."\n'
        '   + "[cleared]"\n'
        "  the API drops the thinking at messages.3.content.0; 2 blocks fail over 2 requests\n"
        "  help: leave old results in place and let the server clear them: "
        "context_management, clear_tool_uses_20250919\n"
        "  repair: cannot fix this; the agent must change\n"
        "\n"
        "conversation 1: 2 of 5 responses had a mismatch, 2 of 4 thinking blocks lost, retention 100%\n"
        "for the fixed code: thinkbind explain tool_results_rewritten\n"
        "1 edit in 1 conversation; 5 requests, 4 thinking blocks checked, retention 100%\n"
    )


def test_clean_text_report_shows_coverage(check, clean_conversation):
    lines = check(clean_conversation.log).stdout.splitlines()
    assert "tool_success" in lines[0].partition("coverage: ")[2]
    assert "compaction" in lines[1].partition("coverage lacks: ")[2]
    assert lines[-1] == "no edit in 1 conversation; 3 requests, 2 thinking blocks checked, retention 100%"


def test_a_model_switch_drops_blocks_and_fails_nothing(check, clean_conversation):
    clean_conversation.run_turn(model="claude-opus-5")
    result = check(clean_conversation.log)
    assert result.exit_code == 0
    assert (
        "  the API drops the thinking at messages.1.content.0; 3 blocks are dropped over 1 request\n" in result.stdout
    )
    assert (
        check(clean_conversation.log, "--format", "github")
        .stdout.splitlines()[1]
        .startswith("::warning file=agent.jsonl,line=4")
    )
    assert "<failure" not in check(clean_conversation.log, "--format", "junit").stdout


def test_text_report_shows_a_repeated_bug_once(check, url):
    log = []
    for number in range(8):
        conversation = ScriptedConversation(url, system=f"Trip {number}").run_turns("thinking,text")
        conversation.send_messages(system="Changed")
        log += conversation.log
    text = check(log).stdout
    assert text.count("error[system_rerendered]") == 1
    assert "system_rerendered  8 (100%)" in text
    assert "and 7 more findings" in text
    assert text.splitlines()[-1].startswith("1 bug: 8 edits in 8 conversations;")


@pytest.mark.parametrize("report_format", FORMATS)
def test_retention_is_shown(check, clean_conversation, report_format):
    clean_conversation.drop_thinking(1)
    clean_conversation.send_messages()
    expected = '"retention": 0.83' if report_format == "json" else "retention 83%"
    assert expected in check(clean_conversation.log, "--format", report_format).stdout


@pytest.mark.parametrize("report_format", FORMATS)
def test_first_skipped_files_are_named(clean_conversation, report_format):
    report = replace(analyze_log(clean_conversation.log), skipped_files=[f"notes-{index}.txt" for index in range(7)])
    output = render_report(report, ReportFormat(report_format))
    assert len(set(re.findall(r"notes-\d\.txt", output))) == (7 if report_format == "json" else 5)
    assert report_format == "json" or "notes-4.txt and 2 more" in output


@pytest.mark.parametrize("report_format", ["text", "html"])
def test_lost_blocks_have_no_total_if_some_were_issued_before_the_log(check, clean_conversation, report_format):
    clean_conversation.run_turn(system="Changed", on_mismatch="drop_block")
    output = check(clean_conversation.log[2:], "--format", report_format).stdout
    assert "had a mismatch, 3 thinking blocks lost" in output


def test_the_published_schema_is_current():
    printed = subprocess.check_output([sys.executable, "-m", "thinkbind.reports.schema"], text=True)
    assert printed == SCHEMA_PATH.read_text(), "run: python -m thinkbind.reports.schema > docs/report.schema.json"


def test_json_follows_its_schema(check, edited_log):
    report = json.loads(check(["{oops", *edited_log], "--format", "json").stdout)
    schema = json.loads(SCHEMA_PATH.read_text())
    jsonschema.validate(report, schema)
    assert (report["outcome"], report["findings"][0]["request"], len(report["problems"])) == ("edit", 3, 1)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report | {"outcome": "fine"}, schema)


def test_junit_follows_its_schema(check, edited_log):
    xml = check([edited_log[0], "{oops", *edited_log[1:]], "--format", "junit").stdout
    JUNIT_SCHEMA.validate(xml)
    suites = ElementTree.fromstring(xml)
    assert suites.attrib == {"tests": "3", "failures": "2", "errors": "1"}
    assert '+ "[cleared]"' in suites.find(".//failure[@type='tool_results_rewritten']").text


def test_an_annotation_points_at_the_line_of_the_log(check, edited_log):
    verdict, finding = check(edited_log, "--format", "github", name="a,b:c%.jsonl").stdout.splitlines()
    assert verdict.startswith("::error title=thinkbind::1 edit in 1 conversation")
    assert finding.startswith(
        "::error file=a%2Cb%3Ac%25.jsonl,line=4,title=thinkbind%3A tool_results_rewritten::request 4 changed"
    )
    assert '%0A   + "[cleared]"%0A' in finding


@pytest.mark.parametrize(
    ("report_format", "pass_marker"),
    [
        ("text", "no edit"),
        ("json", '"outcome": "clean"'),
        ("junit", 'failures="0" errors="0"'),
        ("github", "::notice"),
        ("html", '<header class="clean">'),
    ],
)
def test_only_a_clean_report_has_the_pass_marker(check, clean_conversation, report_format, pass_marker):
    first, *rest = clean_conversation.log
    results = [
        check(log, "--format", report_format) for log in (clean_conversation.log, [first], [first, "{oops", *rest])
    ]
    assert [(result.exit_code, pass_marker in result.stdout) for result in results] == [
        (0, True),
        (3, False),
        (2, False),
    ]


def build_edited_log(word, url):
    """Return a log with one conversation for each field that holds user text, with `word` in it and an edit there."""
    edits = [
        lambda conversation: conversation.body.update(system=f"{word} 2"),
        lambda conversation: conversation.body["tools"].append(make_tool("canary_two")),
        lambda conversation: conversation.body["tools"][0]["input_schema"]["properties"].update({word: {}}),
        lambda conversation: conversation.messages[0]["content"][0].update(text=f"{word}!"),
        lambda conversation: conversation.messages[1]["content"][1]["input"].update({word: word}),
        lambda conversation: conversation.messages[2]["content"][0].update(content=word),
        lambda conversation: conversation.messages[2]["content"][0].update(tool_use_id="canary"),
        lambda conversation: conversation.messages[2]["content"].append({"type": "canary"}),
    ]
    log = []
    for edit in edits:
        conversation = ScriptedConversation(
            url, system=word, tools=[make_tool("canary")], messages=[make_user_message(word)]
        )
        edit(conversation.run_turns("thinking,tool_use", "thinking,text"))
        conversation.send_messages()
        log += conversation.log
    return log


@pytest.mark.parametrize("report_format", FORMATS)
def test_no_content_omits_user_text(check, url, report_format):
    log = build_edited_log("canary", url)
    log[1:1] = ['{"request": {"messages": [{"role": "canary", "content": 5}]}}', '{"request": canary']
    assert "canary" in check(log, "--format", report_format).stdout
    result = check(log, "--format", report_format, "--no-content")
    assert "tool_use_rewritten" in result.stdout
    assert not re.findall(".{0,80}canary.{0,80}", result.output)


@pytest.mark.parametrize("report_format", FORMATS)
def test_text_from_a_log_is_escaped(check, url, clean_conversation, report_format):
    for line in clean_conversation.log:
        line["request"]["model"] = line["response"]["model"] = line["headers"]["anthropic-beta"] = UNSAFE_TEXT
    for log in (build_edited_log(UNSAFE_TEXT, url), clean_conversation.log):
        output = check(log, "--format", report_format, name=UNSAFE_TEXT.replace("\x00", "\udcff") + ".jsonl").stdout
        assert output
        assert not UNESCAPED_PATTERN.search(output)
        assert report_format not in ("html", "junit") or "<img" not in output


@given(st.text(st.characters()))
def test_any_text_gives_a_well_formed_report(text):
    fields = dict.fromkeys(("source", "path", "label", "before", "after", "api_said", "caller"), text)
    finding = Finding(cause="tail_kept", severity="error", title="", help="", conversation=0, request=0, **fields)
    report = Report(
        outcome="edit",
        requests=0,
        conversations=0,
        blocks=Blocks(),
        coverage=Coverage(),
        findings=[finding],
        notes=[text],
        problems=[Problem(text, 1, text)],
        by_conversation=[],
        exchanges=[],
    )
    assert json.loads(render_report(report, ReportFormat.json))["notes"] == [text]
    JUNIT_SCHEMA.validate(render_report(report, ReportFormat.junit))
    assert len(render_report(report, ReportFormat.github).splitlines()) == 3


def test_run_writes_a_report_and_shows_the_text(cli, tmp_path):
    agent = ROOT / "tests/run/agents/clock_agent.py"
    result = cli("run", "--format", "html", "--output", "report.html", "--", sys.executable, agent)
    assert result.returncode == 1
    assert "error[system_rerendered]" in result.stdout
    assert '<path class="refused"' in (tmp_path / "report.html").read_text("utf-8")


def test_run_with_no_content_omits_user_text(cli):
    agent = f"""
import os, sys
sys.path.append({str(ROOT / "tests")!r})
from support import ScriptedConversation, make_tool
conversation = ScriptedConversation(os.environ["THINKBIND_URL"], system="canary", tools=[make_tool("canary")])
conversation.run_turns("thinking,tool_use")
conversation.send_messages(system="canary 2")
conversation.send_messages(messages=[dict(role="canary", content="canary")])
"""
    full_report, redacted_report = (
        cli("run", *options, "--", sys.executable, "-c", agent).stdout for options in ([], ["--no-content"])
    )
    assert "canary" in full_report
    assert "error[system_rerendered]" in redacted_report
    assert "canary" not in redacted_report
