"""`thinkbind run --upstream`, with `thinkbind serve` as the upstream."""

import json
import sys
from pathlib import Path

import pytest
from services import find_free_port
from support import ROOT

TINY_AGENT = Path(__file__).with_name("agents") / "tiny.py"
KEY = "legacy-key-of-the-user"


@pytest.fixture
def run_agent(cli, url):
    def run_agent(*options, upstream=url, key=KEY, **plan):
        command = ["--", sys.executable, "-S", TINY_AGENT, json.dumps(plan)]
        result = cli(
            "run", "--upstream", upstream, "--format", "json", *options, *command, env={"ANTHROPIC_API_KEY": key}
        )
        report = json.loads(result.stdout)
        return (
            result.returncode,
            report,
            [finding["cause"] for finding in report["findings"]],
            " ".join(report["notes"]),
        )

    return run_agent


def test_a_clean_run_passes_and_is_recorded(run_agent, cli, tmp_path):
    status, report, causes, notes = run_agent("--record", "run.jsonl", "--require", "user_turns")
    assert (status, report["outcome"], causes, len(report["notes"])) == (0, "clean", [], 1)
    assert notes.startswith("this covers only what this execution did")
    assert json.loads(cli("check", "--format", "json", "run.jsonl").stdout)["blocks"] == report["blocks"]
    assert KEY not in (tmp_path / "run.jsonl").read_text()


def test_the_users_own_key_is_used_and_the_edit_is_quoted(run_agent):
    status, report, causes, _ = run_agent(systems=["Be brief.", "Be kind."])
    (finding,) = report["findings"]
    assert (status, causes, finding["effect"]) == (1, ["system_rerendered"], "let_through")  # a legacy account
    assert "brief" in finding["before"] and "kind" in finding["after"]


def test_repeatedly_refused_request_stops_the_command(run_agent):
    status, _, causes, notes = run_agent(key="new", systems=["Be brief.", "Be kind."], retry=True)
    assert (status, causes) == (1, ["system_rerendered"])
    assert "refused 5 times" in notes


def test_no_request_past_the_limit_reaches_the_upstream(run_agent, tmp_path):
    status, report, _, notes = run_agent("--max-requests", 3, "--record", "run.jsonl", systems=["Be brief."] * 6)
    assert (status, report["requests"], (tmp_path / "run.jsonl").read_text().count("\n")) == (3, 3, 3)
    assert "--max-requests 3" in notes


def test_unreachable_upstream_exits_3(run_agent):
    status, _, _, notes = run_agent(upstream=f"http://127.0.0.1:{find_free_port()}")
    assert status == 3 and "got a 502" in notes


def test_credentials_are_kept_and_only_the_upstream_platform_is_redirected(cli, url):
    kept = {"ANTHROPIC_AUTH_TOKEN": "mine", "ANTHROPIC_BEDROCK_BASE_URL": url + "0"}
    variables = {**kept, "ANTHROPIC_VERTEX_BASE_URL": url + "/v1"}
    lines = cli("run", "--upstream", url + "/", "--", "env", env=variables).stdout.splitlines()
    actual = dict(line.split("=", 1) for line in lines if "=" in line)
    assert kept.items() <= actual.items()
    assert url != actual["ANTHROPIC_BASE_URL"] == actual["ANTHROPIC_VERTEX_BASE_URL"].removesuffix("/v1")
    assert not {"ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"} & actual.keys()


@pytest.mark.parametrize("option", ["--call=read", "--keep-going", "--seed=0"])
def test_the_simulators_options_are_refused(cli, url, option):
    result = cli("run", "--upstream", url, option, "--", "true")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"{option.partition('=')[0]} configures the simulator" in result.stderr


def test_a_batch_with_thinking_rules_out_a_pass(cli, url):
    script = f"""
import os, sys
sys.path.append({str(ROOT / "tests")!r})
from support import ScriptedConversation, send_request
conversation = ScriptedConversation(os.environ["THINKBIND_URL"]).run_turns("thinking,text", "thinking,text")
items = [dict(custom_id="edited", params=conversation.body | dict(system="Changed."))]
assert send_request(conversation.url, "POST", "/v1/messages/batches", dict(requests=items)).status == 200
"""
    result = cli("run", "--upstream", url, "--", sys.executable, "-c", script)
    assert result.returncode == 3
    assert "message batches held thinking" in result.stdout
