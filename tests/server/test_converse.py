"""Converse, ConverseStream, CountTokens and AWS's error types, through boto3."""

import json
import sys
from base64 import b64encode
from contextlib import closing
from itertools import groupby

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError, EventStreamError
from botocore.validate import validate_parameters
from support import BINDING_BETA, run_thinkbind, send_request, start_server

from thinkbind.backends.base import BlockDelta
from thinkbind.protocol.errors import ApiError

MODEL = "global.anthropic.claude-fable-5-1"
PATH = f"/model/{MODEL}/converse"
CACHE_POINT = {"cachePoint": {"type": "default"}}
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
TOOL = {"toolSpec": {"name": "search", "description": "Searches.", "inputSchema": {"json": SCHEMA}}}
EVERY_BLOCK_SHAPE = "thinking,redacted_thinking,text,tool_use"


def assemble_block(events):
    """Return the content block for the `(name, payload)` events of one block index."""
    assert events[-1][0] == "contentBlockStop"
    deltas = [payload["delta"] for name, payload in events if name == "contentBlockDelta"]
    if events[0][0] == "contentBlockStart":
        arguments = json.loads("".join(delta["toolUse"]["input"] for delta in deltas))
        return {"toolUse": events[0][1]["start"]["toolUse"] | {"input": arguments}}
    if "text" in deltas[0]:
        return {"text": "".join(delta["text"] for delta in deltas)}
    if "redactedContent" in deltas[0]["reasoningContent"]:
        return deltas[0]
    fields = {key: "".join(delta["reasoningContent"].get(key, "") for delta in deltas) for key in ("text", "signature")}
    return {"reasoningContent": {"reasoningText": fields}}


class ConverseChat:
    """A conversation through boto3. Each response is validated against botocore's service model."""

    def __init__(self, url, stream=False):
        self.client = boto3.client(
            "bedrock-runtime",
            "us-east-1",
            endpoint_url=url,
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
            config=Config(retries={"total_max_attempts": 1}),
        )
        self.client.meta.events.register("before-send", self._add_shape_header)
        self.stream = stream
        self.shape = "thinking,text"
        self.messages = [{"role": "user", "content": [{"text": "Plan a weekend in Kyoto."}]}]
        self.fields = {"modelId": MODEL, "system": [{"text": "You plan trips."}], "toolConfig": {"tools": [TOOL]}}

    def _add_shape_header(self, request, **_):
        request.headers["thinkbind-shape"] = self.shape

    def close(self):
        self.client.close()

    def send(self, **fields):
        """Send the conversation, and return the response in the form of `converse`."""
        fields = {"messages": self.messages, **self.fields, **fields}
        response = (self.client.converse_stream if self.stream else self.client.converse)(**fields)
        assert response.pop("ResponseMetadata")["RequestId"].startswith("req_")
        if self.stream:
            response = self._assemble_response(list(response["stream"]))
        validate_parameters(response, self.client.meta.service_model.shape_for("ConverseResponse"))
        return response

    def _assemble_response(self, events):
        start, *block_events, stop, metadata = events
        pairs = [pair for event in block_events for pair in event.items()]
        content = [
            assemble_block(list(group)) for _, group in groupby(pairs, lambda pair: pair[1]["contentBlockIndex"])
        ]
        message = start["messageStart"] | {"content": content}
        return {"output": {"message": message}, **stop["messageStop"], **metadata["metadata"]}

    def add_turn(self, **fields):
        """Send the conversation, append the reply and the next user message, and return the response."""
        response = self.send(**fields)
        reply = response["output"]["message"]
        call_ids = [block["toolUse"]["toolUseId"] for block in reply["content"] if "toolUse" in block]
        results = [{"toolResult": {"toolUseId": call_id, "content": [{"json": {"trains": 3}}]}} for call_id in call_ids]
        self.messages += [reply, {"role": "user", "content": results or [{"text": "And then?"}]}]
        return response

    def expect_error(self, **fields):
        """Send the conversation, and return the message of its `ValidationException`."""
        with pytest.raises(self.client.exceptions.ValidationException) as error_info:
            self.send(**fields)
        assert error_info.value.response["ResponseMetadata"]["RequestId"].startswith("req_")
        return error_info.value.response["Error"]["Message"]


@pytest.fixture
def chat(server_url, streamed):
    with closing(ConverseChat(server_url, streamed)) as chat:
        yield chat


def test_unchanged_replies_validate(chat, backend):
    chat.shape = EVERY_BLOCK_SHAPE
    responses = [chat.add_turn() for _ in range(3)]
    thinking, redacted, text, call = responses[-1]["output"]["message"]["content"]
    assert thinking["reasoningContent"]["reasoningText"]["signature"]
    assert redacted["reasoningContent"]["redactedContent"].isascii()  # clients decode it as text
    assert text["text"]
    assert (call["toolUse"]["name"], responses[-1]["stopReason"]) == ("search", "tool_use")
    assert [block["content"][0]["text"] for block in backend.list_blocks("tool_result")] == ['{"trains":3}'] * 2
    usage = responses[-1]["usage"]
    assert usage["totalTokens"] == usage["inputTokens"] + usage["outputTokens"] > usage["inputTokens"] > 0


def test_edit_is_rejected_with_a_messages_path(chat):
    chat.add_turn()
    assert "The `system` prompt differs" in chat.expect_error(system=[{"text": "New."}])
    chat.messages[0]["content"] = [CACHE_POINT, {"text": "Plan a week in Osaka."}]
    message = chat.expect_error()
    assert message.startswith("messages.1.content.0: Invalid `signature` in `thinking` block.")
    assert message.endswith("first at `messages.0.content.0`.")


def test_model_that_is_unchecked_on_bedrock_accepts_an_edit(chat):
    chat.fields["modelId"] = "global.anthropic.claude-mythos-5-1"
    assert "reasoningContent" in chat.add_turn()["output"]["message"]["content"][0]
    assert chat.send(system=[{"text": "New."}])["stopReason"] == "end_turn"


def test_dropped_blocks_are_reported(chat):
    chat.add_turn()
    thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    extra_fields = {"thinking": thinking, "anthropic_beta": [BINDING_BETA]}
    response = chat.send(system=[{"text": "New."}], additionalModelRequestFields=extra_fields)
    assert response["additionalModelResponseFields"]["input_transformations"] == [
        {"type": "thinking_dropped", "path": "messages.1.content.0", "reason": "prefix_binding_mismatch"}
    ]
    assert "Extra inputs are not permitted" in chat.expect_error(additionalModelRequestFields={"thinking": thinking})


def test_cache_point_caches_and_is_not_an_edit(chat):
    tool = {"toolSpec": TOOL["toolSpec"] | {"description": f"Not cached yet. Streamed: {chat.stream}"}}
    chat.fields["toolConfig"] = {"tools": [tool]}
    chat.messages[0]["content"].append(CACHE_POINT)
    written_tokens = chat.add_turn()["usage"]["cacheWriteInputTokens"]
    chat.messages[-1]["content"].append(chat.messages[0]["content"].pop())
    usage = chat.send(toolConfig={"tools": [tool, CACHE_POINT]})["usage"]
    assert usage["cacheReadInputTokens"] == written_tokens > 0


def test_media_reach_the_model_and_are_bound(chat, backend):
    image = {"format": "png", "source": {"bytes": b"\x89PNG"}}
    chat.messages[0]["content"] += [
        {"image": image},
        {"document": {"format": "md", "name": "notes", "source": {"bytes": "# 京都".encode()}}},
        {"document": {"format": "pdf", "name": "map", "source": {"bytes": b"%PDF"}}},
    ]
    chat.add_turn()
    chat.send()
    assert [block["source"] for kind in ("image", "document") for block in backend.list_blocks(kind)] == [
        {"type": "base64", "media_type": "image/png", "data": "iVBORw=="},
        {"type": "text", "media_type": "text/plain", "data": "# 京都"},
        {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="},
    ]
    image["source"]["bytes"] += b"!"
    assert "first at `messages.0.content.1`" in chat.expect_error()


def test_parameters_reach_the_model(chat, backend):
    chat.send(
        inferenceConfig={"maxTokens": 900, "topP": 0.99, "stopSequences": ["END"]},
        toolConfig={"tools": [TOOL], "toolChoice": {"auto": {}}},
        outputConfig={"effort": "low"},
        modelId="us.anthropic.claude-opus-4-5-v1:0",
    )
    body = backend.generation_request.body
    assert (body.max_tokens, body.top_p, body.stop_sequences) == (900, 0.99, ["END"])
    assert (body.tool_choice.type, body.output_config.effort) == ("auto", "low")
    forced = {"tools": [TOOL], "toolChoice": {"tool": {"name": "search"}}}
    assert chat.expect_error(toolConfig=forced).startswith('tool_choice: type "tool" and "any" are not supported')


def test_stop_reasons_and_requested_fields(chat):
    chat.shape = "text"
    assert chat.send()["stopReason"] == "end_turn"
    assert chat.send(inferenceConfig={"maxTokens": 1})["stopReason"] == "max_tokens"
    response = chat.send(
        inferenceConfig={"stopSequences": [" "]}, additionalModelResponseFieldPaths=["/stop_sequence", "/absent/field"]
    )
    assert (response["stopReason"], response["additionalModelResponseFields"]) == (
        "stop_sequence",
        {"stop_sequence": " "},
    )
    chat.shape = "text,refusal"
    assert chat.send()["stopReason"] == "content_filtered"


def test_count_tokens_accepts_a_converse_input(chat):
    chat.add_turn()
    converse_input = {"messages": chat.messages, "system": chat.fields["system"], "toolConfig": {"tools": [TOOL]}}
    count = chat.client.count_tokens(modelId=MODEL, input={"converse": converse_input})
    assert count["inputTokens"] == chat.send()["usage"]["inputTokens"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"messages": None}, "messages: Field required"),
        ({"messages": [{"role": "user", "content": "Hi."}]}, "messages.0: not a valid"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi."}]}]}, "messages.0: not a valid"),
        ({"messages": [{"role": "user", "content": [{"toolResult": {}}]}]}, "the field `toolUseId` is missing"),
        ({"system": "Be brief."}, "system: not a valid"),
        ({"toolConfig": {"tools": [{"toolSpec": {"name": "search"}}]}}, "the field `inputSchema` is missing"),
        ({"inferenceConfig": {"maxTokens": "many"}}, "max_tokens: "),
        ({"additionalModelRequestFields": [1]}, "additionalModelRequestFields: not a valid"),
        ({"additionalModelResponseFieldPaths": ["stop_sequence"]}, "additionalModelResponseFieldPaths.0: "),
        (
            {"additionalModelRequestFields": {"context_management": {"edits": [{"type": "compact_20260112"}]}}},
            "compaction is not supported by the Converse API",
        ),
    ],
)
def test_malformed_request_names_the_field(server_url, fields, expected):
    response = send_request(
        server_url, "POST", PATH, {"messages": [{"role": "user", "content": [{"text": "Hi."}]}]} | fields
    )
    assert (response.status, response.headers["x-amzn-errortype"]) == (400, "ValidationException")
    assert expected in response.json["message"]


def test_other_vendors_model_is_not_found(chat):
    with pytest.raises(chat.client.exceptions.ResourceNotFoundException, match="not a Claude model"):
        chat.send(modelId="amazon.nova-pro-v1:0")


@pytest.mark.parametrize("is_mid_stream", [False, True])
@pytest.mark.parametrize("operation", ["converse_stream", "invoke_model_with_response_stream"])
@pytest.mark.parametrize(
    ("status", "aws_status", "name"),
    [
        (400, 400, "ValidationException"),
        (429, 429, "ThrottlingException"),
        (500, 500, "InternalServerException"),
        (529, 503, "ServiceUnavailableException"),
    ],
)
def test_errors_have_aws_types(server_url, backend, monkeypatch, is_mid_stream, operation, status, aws_status, name):
    async def fail_generation(generation_request, emit):
        if is_mid_stream:
            await emit([BlockDelta("text", "Partial")])
        raise ApiError("Failed.", status, headers={b"retry-after": b"7"})

    monkeypatch.setattr(backend, "generate_reply", fail_generation)
    with closing(ConverseChat(server_url)) as chat:
        body = json.dumps({"max_tokens": 99, "messages": [{"role": "user", "content": "Hi."}]})
        fields, key = ({"messages": chat.messages}, "stream") if "converse" in operation else ({"body": body}, "body")
        with pytest.raises(EventStreamError if is_mid_stream else ClientError) as error_info:
            list(getattr(chat.client, operation)(modelId=MODEL, **fields)[key])
    response = error_info.value.response
    expected_code = name[0].lower() + name[1:] if is_mid_stream else name
    assert (response["Error"]["Code"], response["Error"]["Message"]) == (expected_code, "Failed.")
    if not is_mid_stream:
        metadata = response["ResponseMetadata"]
        assert (metadata["HTTPStatusCode"], metadata["HTTPHeaders"]["retry-after"]) == (aws_status, "7")


def check_capture(directory, name):
    """Return the exit status of `thinkbind check` for the capture `name`, and the causes of its findings."""
    result = run_thinkbind(directory, "check", "--format", "json", name)
    return result.returncode, [finding["cause"] for finding in json.loads(result.stdout)["findings"]]


def test_recordings_of_server_and_proxy_give_the_same_verdict(tmp_path):
    with (
        start_server(tmp_path, "serve", "--record", "server.jsonl") as server,
        start_server(tmp_path, "proxy", "--upstream", server.url, "--record", "proxy.jsonl") as proxy,
        closing(ConverseChat(proxy.url)) as chat,
    ):
        chat.shape = EVERY_BLOCK_SHAPE
        for chat.stream in (False, True, False):
            chat.add_turn()
        chat.client.count_tokens(modelId=MODEL, input={"converse": {"messages": chat.messages[:1]}})
        assert check_capture(tmp_path, "server.jsonl") == (0, [])
        chat.expect_error(system=[{"text": "New."}])
    for name in ("server.jsonl", "proxy.jsonl"):
        assert check_capture(tmp_path, name) == (1, ["system_rerendered"])


def test_redacted_block_in_a_version_0_1_recording_is_traced(tmp_path):
    blob = b64encode(b64encode(bytes(range(200)))).decode()
    question = {"role": "user", "content": [{"text": "Hi."}]}
    reply = {"role": "assistant", "content": [{"reasoningContent": {"redactedContent": blob}}, {"text": "Hello."}]}
    content = [{"type": "redacted_thinking", "data": blob}, {"type": "text", "text": "Hello."}]
    records = [
        {"request": {"messages": [question]}, "response": {"role": "assistant", "content": content}},
        {"request": {"messages": [question, reply, question], "system": [{"text": "New."}]}},
    ]
    (tmp_path / "old.jsonl").write_text("".join(json.dumps(record | {"url": PATH}) + "\n" for record in records))
    assert check_capture(tmp_path, "old.jsonl") == (1, ["system_rerendered"])


AGENT = f"""
import sys, boto3
client = boto3.client("bedrock-runtime")
messages = []
for system in sys.argv[1:]:
    messages.append({{"role": "user", "content": [{{"text": "Go on."}}]}})
    response = client.converse(modelId="{MODEL}", system=[{{"text": system}}], messages=messages)
    messages.append(response["output"]["message"])
"""


@pytest.mark.parametrize(("second_prompt", "exit_status"), [("Monday", 0), ("Tuesday", 1)])
def test_run_gives_a_verdict_for_a_boto3_agent(tmp_path, second_prompt, exit_status):
    command = [sys.executable, "-c", AGENT, "Monday", second_prompt]
    result = run_thinkbind(tmp_path, "run", "--", *command, env={"AWS_EC2_METADATA_DISABLED": "true"})
    assert result.returncode == exit_status, result.stderr
    assert ("system_rerendered" in result.stdout + result.stderr) == bool(exit_status)
