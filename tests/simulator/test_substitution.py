"""`--model`: the server answers as another model than the requested one."""

import json
import subprocess
import sys

import pytest
from support import ROOT, ScriptedConversation, send_request, start_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server that answers as Opus 5.6."""
    with start_server(tmp_path_factory.mktemp("home"), "serve", "--model", "claude-opus-5-6") as running_server:
        yield running_server


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"thinking": {"type": "disabled"}},
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"temperature": 0.2, "top_k": 5},
        {"tool_choice": {"type": "any"}},
    ],
)
def test_the_substitute_thinks_and_accepts_the_requested_models_parameters(server, fields):
    conversation = ScriptedConversation(server.url, model="claude-sonnet-4-6", **fields)
    reply = conversation.run_turn("thinking,tool_use")
    assert (reply["model"], reply["content"][0]["type"]) == ("claude-opus-5-6", "thinking")
    assert conversation.send_messages().status == 200
    assert "bound to a different conversation" in conversation.send_messages(system="Changed.").error


def test_a_parameter_that_both_models_refuse_is_refused(server):
    assert (
        "`temperature`"
        in ScriptedConversation(server.url, model="claude-opus-5", temperature=0.2).send_messages().error
    )


def test_a_model_in_the_path_is_substituted(server):
    body = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}], "inferenceConfig": {"temperature": 0.2}}
    response = send_request(server.url, "POST", "/model/us.anthropic.claude-sonnet-4-6-v1:0/converse", body)
    assert "reasoningContent" in response.message["output"]["message"]["content"][0]


def test_serve_warns_once(tmp_path):
    with start_server(tmp_path, "serve", "--model", "claude-opus-5-6", stderr=subprocess.PIPE) as running_server:
        ScriptedConversation(running_server.url, model="claude-sonnet-4-6", top_k=5).run_turns("thinking,text", "text")
        running_server.process.terminate()
        assert running_server.process.stderr.read().count("claude-opus-5-6 refuses the agent's `top_k`") == 1


def test_run_finds_the_edit_that_an_upgrade_would_expose_and_records_it(cli):
    command = ("--format", "json", "--", sys.executable, ROOT / "tests/probe/agents.py", "OldModelWithClock")
    assert cli("run", *command, input="One.\nTwo.\n").returncode == 3
    process = cli("run", "--model", "claude-sonnet-5-6", "--record", "run.jsonl", *command, input="One.\nTwo.\n")
    for report in map(json.loads, (process.stdout, cli("check", "--format", "json", "run.jsonl").stdout)):
        assert [(finding["cause"], finding["effect"]) for finding in report["findings"]] == [
            ("system_rerendered", "refused")
        ]
