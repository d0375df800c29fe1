"""Option defaults from `thinkbind.toml` and `pyproject.toml`."""

import json

import pytest
from support import ScriptedConversation, run_thinkbind


@pytest.fixture
def project(tmp_path, url):
    """A repository with a log that has one edit."""
    conversation = ScriptedConversation(url).run_turns("thinking,text")
    conversation.run_turn(system="Changed", on_mismatch="drop_block")
    (tmp_path / ".git").mkdir()
    (tmp_path / "agent.jsonl").write_text(conversation.format_capture())
    return tmp_path


def test_a_command_table_overrides_the_top_level_and_the_command_line_overrides_both(project):
    (project / "pyproject.toml").write_text(
        '[tool.thinkbind]\nformat = "junit"\nallow = "system_rerendered"\nno_content = true\n'
        '[tool.thinkbind.check]\nformat = "json"\n'
    )
    process = run_thinkbind(project, "check", "agent.jsonl")
    [finding] = json.loads(process.stdout)["findings"]
    assert (process.returncode, finding["severity"], finding["after"]) == (0, "warning", None)
    assert run_thinkbind(project, "check", "--format", "github", "agent.jsonl").stdout.startswith("::notice")
    assert run_thinkbind(project, "--no-project-config", "check", "agent.jsonl").returncode == 1


def test_paths_are_relative_to_the_file_and_prices_may_be_inline(project):
    run_thinkbind(project, "check", "--format", "json", "--output", "known.json", "agent.jsonl")
    (project / "thinkbind.toml").write_text(
        'baseline = "known.json"\nformat = "json"\noutput = "report.json"\n'
        '[prices."claude-*"]\noutput = 1e6\ncache_write = 0\ncache_read = 0\n'
    )
    (project / "src").mkdir()
    assert run_thinkbind(project, "check", "../agent.jsonl", cwd=project / "src").returncode == 0
    [bug] = json.loads((project / "report.json").read_text())["bugs"]
    assert bug["known"]
    assert bug["cost"] == bug["thinking_lost"]["tokens"] > 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("formt = 'json'", "formt: unknown key; did you mean format?"),
        ("[run]\ngroup-by = 'team'", "run.group-by: unknown key"),
        ("check = 1", "check: expected a table"),
        ("format = 'pdf'", "format: 'pdf' is not one of"),
        ("format = ['json']", "format: expected one value"),
        ("no-content = 'yes'", "no-content: expected true or false"),
        ("[check]\nallow = [{a = 1}]", "check.allow: expected a string"),
        ("[prices.claude]\noutput = -1", "prices: model 'claude': Expected `float` >= 0"),
        ("format =", "Invalid value"),
    ],
)
def test_an_invalid_setting_names_the_file_and_the_key(project, text, expected):
    (project / "thinkbind.toml").write_text(text)
    process = run_thinkbind(project, "check", "agent.jsonl")
    assert process.returncode == 2
    assert process.stderr.startswith(f"thinkbind: {project / 'thinkbind.toml'}: {expected}")


@pytest.mark.parametrize(
    "setting",
    [
        "upstream = 'http://127.0.0.1:9'",
        "record = 'traffic.jsonl'",
        "no-intercept = true",
        "call = ['search', '*']",
        "call = 'shell={}'",
        "output = '../report.json'",
        "output = '.git/config'",
    ],
)
def test_a_file_that_was_only_found_cannot_make_an_unsafe_setting(project, setting):
    (project / "thinkbind.toml").write_text(f"[run]\n{setting}")
    process = run_thinkbind(project, "run", "--", "touch", "started")
    assert process.returncode == 2
    assert f"run.{setting.split()[0]}: a project's file may set this only if you trust it" in process.stderr
    assert not (project / "started").exists()


def test_a_named_file_is_trusted(project):
    (project / "thinkbind.toml").write_text("[run]\nrecord = 'traffic.jsonl'")
    assert run_thinkbind(project, "check", "agent.jsonl").returncode == 1
    assert run_thinkbind(project, "--project-config", "thinkbind.toml", "run", "--", "true").returncode == 3
    assert (project / "traffic.jsonl").exists()


def test_the_search_ignores_unrelated_files_and_ends_at_the_repository_root(project):
    (project / "thinkbind.toml").write_text("unknown = 1")
    (project / "nested/.git").mkdir(parents=True)
    (project / "nested/pyproject.toml").write_text("not TOML")
    assert run_thinkbind(project, "check", "../agent.jsonl", cwd=project / "nested").returncode == 1


def test_a_configured_baseline_may_be_missing_only_for_the_command_that_writes_it(project):
    (project / "thinkbind.toml").write_text('baseline = "known.json"\n')
    assert run_thinkbind(project, "check", "agent.jsonl").returncode == 2
    assert run_thinkbind(project, "check", "--format", "json", "--output", "known.json", "agent.jsonl").returncode == 1
    assert run_thinkbind(project, "check", "agent.jsonl").returncode == 0
