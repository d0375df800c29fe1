"""Real clients under `thinkbind run`. They are slow to import, so several share a process."""

import json
import sys
from pathlib import Path

import pytest

AGENT_DIRECTORY = Path(__file__).with_name("agents")
SDK_CLIENTS = ("plain", "streamed", "runner", "bedrock", "mantle", "vertex", "aws", "foundry", "google")
CURRENT_FRAMEWORKS = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="their last releases for 3.10 break on this SDK"
)


@pytest.fixture
def run_agent(cli):
    def run_agent(agent, *arguments, **options):
        command = (sys.executable, AGENT_DIRECTORY / agent, *arguments)
        result = cli(
            "run", "--format", "json", "--call", "forecast", "--record", "log.jsonl", "--", *command, **options
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert "thinkbind: warning: a request came" not in result.stderr
        return result.returncode, json.loads(result.stdout)

    return run_agent


def list_causes(report):
    return [(finding["conversation"], finding["cause"]) for finding in report["findings"]]


def test_sdk_clients_pass(run_agent):
    status, report = run_agent("sdk.py", *SDK_CLIENTS)
    assert (status, list_causes(report)) == (0, [])
    assert [summary["requests"] for summary in report["by_conversation"]] == [8] * len(SDK_CLIENTS)
    assert {summary["status"] for summary in report["exchanges"]} == {200}
    assert report["coverage"]["threads"]


def test_edits_of_sdk_clients_with_an_aws_identity_are_reported(run_agent, cli):
    identity = {"AWS_ACCESS_KEY_ID": "AKIAMADEUP", "AWS_SECRET_ACCESS_KEY": "made-up", "AWS_REGION": "eu-west-1"}
    status, report = run_agent("sdk.py", "edit", *SDK_CLIENTS, env=identity)
    assert (status, list_causes(report)) == (1, [(number, "system_rerendered") for number in range(len(SDK_CLIENTS))])
    assert list_causes(json.loads(cli("check", "--format", "json", "log.jsonl").stdout)) == list_causes(report)


@CURRENT_FRAMEWORKS
def test_pydantic_ai_and_langchain_pass(run_agent):
    status, report = run_agent("frameworks.py")
    assert (status, list_causes(report)) == (0, [])
    assert [summary["requests"] for summary in report["by_conversation"]] == [8, 8]
    assert {summary["status"] for summary in report["exchanges"]} == {200}


@CURRENT_FRAMEWORKS
def test_edits_of_pydantic_ai_and_langchain_are_reported(run_agent):
    status, report = run_agent("frameworks.py", "edit")
    assert (status, list_causes(report)) == (1, [(0, "system_rerendered"), (1, "tool_results_rewritten")])
