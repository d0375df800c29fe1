"""Runs the shell examples in the documentation. Python examples are tested with the code that they describe."""

import hashlib
import re
import runpy
import shlex
import shutil
import sys

import pytest
from manual import PAGES, list_code_blocks, list_commands, list_exit_statuses, parametrize_example, run_script
from support import ROOT, ScriptedConversation

from thinkbind.cli import app

SHELL_EXAMPLES = [
    pytest.param(block, id=f"{page.name}-{index}")
    for page in PAGES
    for index, block in enumerate(list_code_blocks(page, "sh"))
]
SUITES = [__file__, ROOT / "tests/test_manual_servers.py", ROOT / "tests/integration/peers/test_peers.py"]
STANDALONE_COMMAND = re.compile(r"(gzip .*\| )?thinkbind (check|explain|(run|probe) .*-- (sh -c ')?(python|curl))\b")
DEVELOPMENT_COMMAND = re.compile(
    r"python3 dev\.py (test|lint)|tests\S+/run|\.venv/bin/python (-m benchmarks|tests/soak\.py)|sudo apt-get install"
)


def is_standalone(script):
    """Return whether `script` needs neither a server nor a third-party program."""
    return "://" not in script and all(STANDALONE_COMMAND.match(command) for command in list_commands(script))


def test_every_shell_example_is_covered():
    tests = [test for suite in SUITES for name, test in runpy.run_path(str(suite)).items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", []) if mark.args[:1] == ("script",)]
    covered = [script for mark in marks for script in mark.args[1]]
    uncovered = [
        script
        for page in PAGES
        for script in list_code_blocks(page, "sh")
        if script not in covered and not is_standalone(script)
    ]
    assert [
        command for script in uncovered for command in list_commands(script) if not DEVELOPMENT_COMMAND.match(command)
    ] == []


@pytest.mark.parametrize("block", [example for example in SHELL_EXAMPLES if is_standalone(example.values[0])])
def test_a_standalone_example_exits_with_the_expected_status(block, tmp_path, url):
    conversation = ScriptedConversation(url).run_turns("thinking,text", "thinking,text")
    (tmp_path / "tests/cassettes").mkdir(parents=True)
    for name in ("agent.jsonl", "tests/cassettes/agent.jsonl"):
        (tmp_path / name).write_text(conversation.format_capture())
    (tmp_path / "traceback.txt").write_text(conversation.send_messages(system="Changed.").error)
    agent_source = (ROOT / "tests/run/agents/clock_agent_fixed.py").read_text()
    if "thinkbind probe" in block:  # a probe starts the agent many times, and the SDK is slow to import
        agent_source = f"import runpy\nrunpy.run_path({str(ROOT / 'tests/probe/agents.py')!r})['AppendOnly']().run()"
    (tmp_path / "agent.py").write_text(agent_source)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    expected = [1 if "broken.py" in command else 3 if "curl" in command else 0 for command in list_commands(block)]
    assert list_exit_statuses(run_script(block, tmp_path)) == expected


@parametrize_example("README.md", "dev.py probe")
def test_the_readme_quick_start_runs(script, tmp_path):
    for name in ("dev.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "src").symlink_to(ROOT / "src")
    # A .venv with a current stamp file, so that dev.py installs nothing.
    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    (tmp_path / ".venv/installed").write_text(hashlib.sha256((tmp_path / "pyproject.toml").read_bytes()).hexdigest())
    [command] = [command for command in list_commands(script) if not DEVELOPMENT_COMMAND.match(command)]
    [result] = run_script(command, tmp_path, PIP_NO_INDEX="1")
    assert result.status == 1
    assert "window_agent.py:15 in trim_history" in result.output


@pytest.mark.parametrize("block", SHELL_EXAMPLES)
def test_a_shell_example_uses_only_existing_options(block):
    for name, arguments in re.findall(
        r"(?:thinkbind|dev\.py) (probe|run|check|serve|proxy|wrap|audit) (.*)", block.replace("\\\n", "")
    ):
        known = {option for parameter in app.commands[name].params for option in parameter.opts}
        used = {word for word in shlex.split(arguments.partition("-- ")[0], comments=True) if word.startswith("--")}
        assert used <= known


def test_the_readme_matches_the_demo_output(cli):
    def remove_variable_text(text):
        return re.sub(r"Probe \d+|(?m:^no sandbox.*\n\n)", "", text)

    [documented] = list_code_blocks(PAGES[0], "console")
    process = cli("demo")
    assert process.returncode == 0
    assert remove_variable_text(process.stdout).startswith(
        remove_variable_text(documented.removeprefix("$ thinkbind demo\n"))
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
