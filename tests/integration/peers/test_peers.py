"""Runs the documented examples that need third-party programs. Run `tests/integration/peers/run`."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from manual import (
    apply_replacements,
    find_example,
    list_code_blocks,
    list_commands,
    list_exit_statuses,
    parametrize_example,
    run_script,
)
from services import find_free_port
from support import ROOT, build_clean_environment

pytestmark = [pytest.mark.integration, pytest.mark.peers]

AGENTS = "docs/agents.md"
AUDIT = "docs/audit.md"


@pytest.fixture
def peers_directory():
    """The directory in which the `run` script installed the third-party programs."""
    if "PEERS" not in os.environ:
        pytest.fail("start this suite with tests/integration/peers/run")
    return Path(os.environ["PEERS"])


@pytest.fixture
def shell(peers_directory, tmp_path):
    """A function that runs a script with `peer`'s programs on PATH, or else with offline pip and npm caches."""
    offline = {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(peers_directory / "wheels"),
        "npm_config_offline": "true",
        "npm_config_cache": str(peers_directory / "typescript/cache"),
        "npm_config_registry": os.environ["npm_config_registry"],  # noqa: SIM112 (the cache is keyed by it)
        "npm_config_update_notifier": "false",
    }

    def run_in_shell(script, peer=None):
        path = build_clean_environment(tmp_path)["PATH"]
        env = {"PATH": f"{peers_directory / peer / 'bin'}:{path}"} if peer else offline
        return run_script(script, tmp_path, LITELLM_TELEMETRY_DISABLED="true", **env)

    return run_in_shell


def read_page(page):
    """Return the text of the documentation page at `page`."""
    return (ROOT / page).read_text("utf-8")


def parse_verdict(result):
    """Return the exit status of `result` and the set of error causes in its output."""
    return result.status, set(re.findall(r"^error\[(\w+)\]", result.output, re.MULTILINE))


def parse_documented_verdict(script):
    """Return the exit status and the causes that the page states directly after `script`."""
    cause = re.match(r"```\s+Verdict: (?:clean|`(\w+)`)", read_page(AGENTS).partition(script)[2])[1]
    return (1, {cause}) if cause else (0, set())


@pytest.mark.parametrize(
    ("peer", "page"), [("frameworks", AGENTS), ("mini", AGENTS), ("opencode", AGENTS), ("litellm", AUDIT)]
)
def test_the_pages_name_the_installed_versions(peer, page, peers_directory):
    for package in (peers_directory / peer / "installed").read_text().split():
        assert re.split("==|@", package)[1] in read_page(page)


def list_probe_rows():
    """Return the cells of each row in the table of `probe` results, as parameters named after the agent."""
    section = read_page(AGENTS).partition("## Results of `probe`")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("| ")]
    return [pytest.param(*cells, id=re.sub(r"\W+", "_", agent).strip("_")) for agent, _, *cells in rows[1:]]


def prepare_agent(command):
    """Return the peer that has the programs for `command`, or None, and the shell commands that must precede it."""
    if "opencode" in command:
        return "opencode", list_commands(find_example(AGENTS, "OPENCODE_CONFIG_CONTENT"))[:-1]
    if "mini" in command or "smolagents" in command:
        return "mini", list_commands(find_example(AGENTS, "-- mini "))[:-1]
    if "node" in command:
        return None, ["cp examples/typescript/package.json .", "npm install --no-package-lock"]
    return (None if "examples" in command or "conversation" in command else "frameworks"), []


def run_probe(shell, directory, arguments):
    """Probe an agent in `directory` with `arguments`. Return the exit status, the report and the errors in it."""
    shutil.copytree(Path(__file__).with_name("agents"), directory, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", directory / "examples", ignore=shutil.ignore_patterns("node_modules"))
    peer, setup = prepare_agent(arguments)
    result = shell("\n".join([*setup, f"thinkbind probe --format json --output report.json {arguments}"]), peer)[-1]
    report = json.loads((directory / "report.json").read_text())
    return result.status, report, [finding for finding in report["findings"] if finding["severity"] == "error"]


@pytest.mark.parametrize(("command", "findings", "functions"), list_probe_rows())
def test_probe_gives_the_documented_result(command, findings, functions, shell, tmp_path):
    """An agent with findings gets the scenarios that its row names. One without gets them all."""
    groups = [re.findall(r"`(\w+)`", group) for group in findings.split(";") if findings != "none"]
    expected = {(scenario, cause) for scenario, *causes in groups for cause in causes}
    options = "".join(f"--scenario {scenario} " for scenario, *_ in groups)
    status, report, errors = run_probe(shell, tmp_path, options + command.strip("`"))
    assert not any("no sandbox" in line for line in report["preface"])
    assert status == int(bool(expected))
    assert expected <= {(error["scenario"], error["cause"]) for error in errors}
    assert {cause for _, cause in expected} == {error["cause"] for error in errors}
    named_functions = {location["function"] for error in errors for location in error["locations"][:1]}
    assert set(re.findall(r"`(\w+)`", functions)) <= named_functions


@pytest.mark.parametrize(
    ("name", "cause"), re.findall(r"^\| \[(\w+)\].*?\| `(\w+)` \|", read_page("examples/README.md"), re.MULTILINE)
)
def test_probe_fails_each_broken_example(name, cause, shell, tmp_path):
    command = f"python examples/{name}/broken.py"
    options = f"--resume '{command}' " * (name == "resume")
    status, _, errors = run_probe(shell, tmp_path, f"--scenario baseline {options}-- {command}")
    assert (status, {error["cause"] for error in errors}) == (1, {cause})


@parametrize_example(AGENTS, "npm install")
def test_the_typescript_agents_get_the_expected_verdicts(script, shell, tmp_path):
    directory = tmp_path / "examples/typescript"
    shutil.copytree(ROOT / "examples/typescript", directory, ignore=shutil.ignore_patterns("node_modules"))
    clean = (0, set())
    expected = [clean, clean, (1, {"system_rerendered"}), clean, (1, {"tool_set_changed"})]
    assert [parse_verdict(result) for result in shell(script)] == expected
    for package in ("@anthropic-ai/sdk", "ai", "@ai-sdk/anthropic"):
        assert json.loads((directory / "node_modules" / package / "package.json").read_text())["version"] in read_page(
            AGENTS
        )


@parametrize_example(AGENTS, "npm ci")
def test_the_ci_recipe_passes_only_with_the_required_coverage(script, shell, tmp_path):
    shutil.copytree(ROOT, tmp_path / "tools/thinkbind", ignore=shutil.ignore_patterns(".*", "node_modules"))
    shutil.copy(ROOT / "examples/typescript/package.json", tmp_path)
    assert list_exit_statuses(shell("npm install --package-lock-only")) == [0]
    script = apply_replacements(script, {"/tmp/thinkbind": tmp_path / "venv"})
    agent = (ROOT / "examples/typescript/sdk-agent.ts").read_text()

    (tmp_path / "agent.ts").write_text(apply_replacements(agent, {'name: "forecast"': 'name: "read_forecast"'}))
    assert list_exit_statuses(shell(script)) == [0, 0, 0]
    assert json.loads((tmp_path / "thinkbind.json").read_text())["findings"] == []

    (tmp_path / "agent.ts").write_text(agent)  # no tool matches `read_*`, so the run covers less
    [result] = shell(list_commands(script)[-1])
    assert result.status == 3
    assert "did not cover interleaved_thinking" in result.output


@parametrize_example(AGENTS, "-- mini ")
def test_mini_swe_agent_gets_the_documented_verdict(script, shell):
    assert parse_verdict(shell(script, "mini")[-1]) == parse_documented_verdict(script)
    one_round = apply_replacements(script, {"thinkbind run": "thinkbind run --rounds 1"})
    assert parse_verdict(shell(one_round, "mini")[-1]) == (0, set())


@pytest.mark.parametrize(
    "script",
    [find_example(AGENTS, substring) for substring in ("OPENCODE_CONFIG_CONTENT", "webfetch")],
    ids=["clean", "late_tool"],
)
def test_opencode_gets_the_documented_verdict(script, shell):
    *settings, _ = list_commands(find_example(AGENTS, "OPENCODE_CONFIG_CONTENT"))
    lines = ["mkdir empty && cd empty", *settings, list_commands(script)[-1]]
    assert parse_verdict(shell("\n".join(lines), "opencode")[-1]) == parse_documented_verdict(script)


def assert_repair_keeps_all_thinking(result, kinds):
    """Assert that the output of `thinkbind run --repair` shows repairs of `kinds`, no finding and full retention."""
    assert parse_verdict(result) == (0, set())
    assert re.findall(r"(\w+): \d+", re.search(r"repair changed .*?\((.*?)\)", result.output)[1]) == kinds
    assert "retention 100%" in result.output and "could not be repaired" not in result.output


def test_repair_keeps_the_thinking_of_the_vercel_sdk_with_active_tools(shell, tmp_path):
    directory = tmp_path / "examples/typescript"
    shutil.copytree(ROOT / "examples/typescript", directory, ignore=shutil.ignore_patterns("node_modules"))
    install = list_commands(find_example(AGENTS, "npm install"))[0]
    results = shell(f"{install}\nthinkbind run --repair --call '*' -- npx tsx vercel-agent.ts --edit")
    assert_repair_keeps_all_thinking(results[-1], ["tools"])


def test_repair_keeps_the_thinking_of_mini_swe_agent(shell):
    script = apply_replacements(find_example(AGENTS, "-- mini "), {"thinkbind run": "thinkbind run --repair"})
    assert_repair_keeps_all_thinking(shell(script, "mini")[-1], ["reply"])


def test_repair_keeps_the_thinking_of_opencode_resumed_with_new_instructions_and_a_late_tool(shell):
    *settings, _ = list_commands(find_example(AGENTS, "OPENCODE_CONFIG_CONTENT"))
    replacements = {
        "thinkbind run": "thinkbind run --repair",
        "&& opencode run --continue": '&& echo "Use tabs." >> AGENTS.md && opencode run --continue',
    }
    command = apply_replacements(find_example(AGENTS, "webfetch"), replacements)
    results = shell("\n".join(["mkdir empty && cd empty", *settings, command]), "opencode")
    assert_repair_keeps_all_thinking(results[-1], ["system", "tools"])


@parametrize_example(AUDIT, "litellm --config")
def test_the_litellm_audit_prints_the_documented_output(script, shell, tmp_path):
    gateway_port = find_free_port()
    upstream_port = find_free_port()
    [config] = list_code_blocks(AUDIT, "yaml")
    [documented_output] = re.findall(r"^pass .*?not tested$", read_page(AUDIT), re.S | re.M)
    (tmp_path / "litellm.yaml").write_text(apply_replacements(config, {":8787": f":{upstream_port}"}))
    health = f"http://127.0.0.1:{gateway_port}/health/liveliness"
    replacements = {
        "http://127.0.0.1:4000": f"--port {upstream_port} http://127.0.0.1:{gateway_port}",
        "127.0.0.1 --port 4000": f"127.0.0.1 --port {gateway_port}",
        "http://127.0.0.1:8787": f"http://127.0.0.1:{upstream_port}",
        "# once it is listening:": f"until curl -sf {health} || ! kill -0 $!; do sleep 1; done",
    }
    *_, messages_route, pass_through = shell(apply_replacements(script, replacements), "litellm")
    assert list_exit_statuses([messages_route, pass_through]) == [1, 0]
    assert documented_output in messages_route.output
