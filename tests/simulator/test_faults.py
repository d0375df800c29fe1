"""Injected faults, as the official clients see them in each dialect."""

import json
import sys
from contextlib import ExitStack, closing

import anthropic
import boto3
import botocore.exceptions
import pytest
from botocore.config import Config
from support import ROOT, ScriptedConversation, start_server

from thinkbind.backends.faults import Fault
from thinkbind.backends.simulator import Simulator, SimulatorOptions
from thinkbind.binding.models import load_rules
from thinkbind.runner.simulator_session import SimulatorSession
from thinkbind.server.factory import ServerOptions

MODEL = "claude-fable-5-1"
CLIENT_FACTORIES = {
    "anthropic": lambda url: anthropic.Anthropic(base_url=url, api_key="dummy", max_retries=0),
    "bedrock": lambda url: anthropic.AnthropicBedrock(
        base_url=url, aws_access_key="dummy", aws_secret_key="dummy", aws_region="us-east-1", max_retries=0
    ),
    "vertex": lambda url: anthropic.AnthropicVertex(
        base_url=f"{url}/v1", region="global", project_id="trips", access_token="dummy", max_retries=0
    ),
}


@pytest.fixture
def serve_fault():
    """A function that returns the URL of a simulator whose first request gets the given fault."""
    with ExitStack() as stack:

        def start_simulator(fault):
            simulator = Simulator(SimulatorOptions(faults=[(Fault(fault), range(1, 2))]))
            return stack.enter_context(SimulatorSession(load_rules(), simulator, ServerOptions()).serve())

        yield start_simulator


def create_message(client, **fields):
    return client.messages.create(model=MODEL, max_tokens=500, messages=[{"role": "user", "content": "Hi"}], **fields)


@pytest.mark.parametrize("platform", CLIENT_FACTORIES)
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("fault", "status", "text"),
    [("overflow", 400, "prompt is too long"), ("429", 429, "rate limit"), ("529", 529, "Overloaded")],
)
def test_an_error_status_is_followed_by_an_ordinary_reply(serve_fault, platform, is_streamed, fault, status, text):
    with CLIENT_FACTORIES[platform](serve_fault(fault)) as client:
        with pytest.raises(anthropic.APIStatusError, match=text) as error_info:
            create_message(client, stream=is_streamed)
        assert create_message(client).stop_reason == "end_turn"
    assert error_info.value.status_code == (503 if (status, platform) == (529, "bedrock") else status)
    assert error_info.value.response.headers["thinkbind-fault"] == fault


@pytest.mark.parametrize("platform", CLIENT_FACTORIES)
@pytest.mark.parametrize(
    ("fault", "text"), [("cut_stream", "(?i)connection|closed"), ("error_event", "(?i)overloaded")]
)
def test_a_stream_fails_in_the_middle_of_a_text_block(serve_fault, platform, fault, text):
    events = []
    with CLIENT_FACTORIES[platform](serve_fault(fault)) as client, pytest.raises(Exception, match=text):
        for event in create_message(client, stream=True):
            events.append(event)
    assert events[-1].delta.type == "text_delta"


@pytest.mark.parametrize(
    ("fault", "error_type"),
    [("cut_stream", anthropic.APIConnectionError), ("error_event", anthropic.InternalServerError)],
)
def test_a_stream_fault_has_a_counterpart_without_streaming(serve_fault, fault, error_type):
    with CLIENT_FACTORIES["anthropic"](serve_fault(fault)) as client, pytest.raises(error_type):
        create_message(client)


@pytest.mark.parametrize("fault", ["max_tokens", "refusal"])
def test_an_unusual_stop_ends_in_text(serve_fault, fault):
    reply = ScriptedConversation(serve_fault(fault)).run_turn("")
    assert reply["stop_reason"] == fault
    assert [block["type"] for block in reply["content"]] == ["thinking", "text"]
    assert reply["content"][-1]["text"]


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("overflow", "ValidationException.*prompt is too long"),
        ("429", "ThrottlingException"),
        ("529", "ServiceUnavailableException"),
        ("error_event", "serviceUnavailableException"),
        ("cut_stream", "(?i)ended prematurely|incomplete"),
    ],
)
def test_converse_stream_has_each_fault_in_its_own_form(serve_fault, fault, text):
    credentials = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    config = Config(retries={"total_max_attempts": 1})
    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=serve_fault(fault), config=config, **credentials)
    error_type = Exception if fault == "cut_stream" else botocore.exceptions.ClientError
    messages = [{"role": "user", "content": [{"text": "Hi"}]}]
    with closing(client), pytest.raises(error_type, match=text):
        list(client.converse_stream(modelId=f"anthropic.{MODEL}", messages=messages)["stream"])


def test_serve_takes_faults_from_its_option_and_from_a_script(tmp_path):
    (tmp_path / "script.jsonl").write_text('{"fault": 429}\n{"fault": "max_tokens", "content": "Cut sho"}\n')
    with start_server(tmp_path, "serve", "--script", "script.jsonl", "--fault", "529@2-3") as server:
        conversation = ScriptedConversation(server.url)
        responses = [conversation.send_messages("") for _ in range(5)]
    assert [response.status for response in responses] == [429, 529, 529, 200, 200]
    assert (responses[3].json["stop_reason"], responses[3].json["content"][-1]["text"]) == ("max_tokens", "Cut sho")


def test_run_finds_the_edit_after_a_fault_and_does_not_report_the_fault(cli):
    command = (sys.executable, ROOT / "tests/probe/agents.py", "HalvesOnOverflow")
    options = ("--call", "*", "--fault", "overflow@6", "--fault", "429@99", "--keep-going", "--format", "json")
    report = json.loads(cli("run", *options, "--", *command, input="One.\nTwo.\n").stdout)
    assert [finding["cause"] for finding in report["findings"]] == ["turn_removed"]
    assert any(note.startswith("--fault 429@99: the last request was number") for note in report["notes"])


@pytest.mark.parametrize("value", ["overflow", "500@1", "429@0", "429@3-2", "429@x"])
def test_an_invalid_fault_is_a_usage_error(cli, value):
    process = cli("run", "--fault", value, "--", "true")
    assert process.returncode == 2
    assert process.stderr.startswith(f"thinkbind: --fault {value}: ")
