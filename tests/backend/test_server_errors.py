"""Tests for model server failures, disconnects, keep-alives and credential isolation."""

import json
import socket
import threading
import time
from urllib.parse import urlsplit

import anthropic
import pytest
from model_server import build_reasoning_reply, encode_delta, encode_event, encode_stream_end, encode_tool_call
from support import make_user_message

from thinkbind.backends.openai import backend
from thinkbind.backends.openai.catalog import HostedModels, HostedRules
from thinkbind.backends.openai.config import ModelConfig
from thinkbind.protocol import sse
from thinkbind.protocol.betas import ON_DEMAND_COMPACTION
from thinkbind.server import hosting
from thinkbind.server.factory import ServerOptions, build_app

PARTIAL_REPLY = [encode_delta(reasoning="SECRET"), encode_delta(content="So"), lambda _: time.sleep(0.05)]


def build_error_body(message, **extra_fields):
    return [json.dumps({"error": {"message": f"{message}: SECRET", **extra_fields}}).encode()]


def close_connection(connection):
    connection.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("reply", "status", "expected_text"),
    [
        ((503, build_error_body("Loading model")), 529, "overloaded"),
        ((429, build_error_body("Slow down")), 429, "rate"),
        ((401, build_error_body("Bad key")), 500, "key"),
        ((500, build_error_body("Failed to parse input")), 500, "failed"),
        ((400, build_error_body("Template error")), 400, "refused"),
        ((400, build_error_body("Too long", type="exceed_context_size_error")), 400, "prompt is too long"),
        (
            (400, build_error_body("The input (9000 tokens) is longer than the model's context length (8192 tokens).")),
            400,
            "prompt is too long",
        ),
        ((500, build_error_body("image input is not supported")), 400, "images"),
        ([encode_delta(content="SECRET"), close_connection], 500, "incomplete reply"),
        ([encode_delta(content="SECRET"), b"data: [DONE]\n\n"], 500, "incomplete reply"),
        ([encode_delta(content="SECRET"), encode_stream_end("abort")], 500, "incomplete reply"),
        ([b"data: {SECRET\n\n"], 500, "not a chat completion chunk"),
        ([encode_event({"error": {"code": 503, "message": "SECRET"}})], 529, "overloaded"),
        ([encode_tool_call(0, name="book", arguments="{SECRET"), encode_stream_end()], 500, "malformed arguments"),
        ([encode_tool_call(0, name="book", arguments="[1]"), encode_stream_end()], 500, "malformed arguments"),
        ([encode_tool_call(0, name="SECRET"), encode_stream_end()], 500, "not available"),
    ],
)
def test_model_server_failure_maps_to_api_error_without_quoting_it(
    conversation, model_server, reply, status, expected_text
):
    model_server.enqueue_replies(reply)
    response = conversation.send_messages()
    assert (response.status, b"SECRET" in response.data) == (status, False)
    assert expected_text in response.json["error"]["message"]
    assert conversation.send_messages().status == 200


def test_incomplete_compaction_summary_returns_error_status_when_streaming(conversation, model_server):
    conversation.betas.append(ON_DEMAND_COMPACTION)
    model_server.enqueue_replies([encode_delta(content="SECRET"), close_connection])
    assert conversation.send_messages(compaction={"type": "summarize"}, stream=True).status == 500


def test_unreachable_server_and_timeout_return_errors(conversation, model_server):
    assert "cannot be reached" in conversation.send_messages(model="dead").json["error"]["message"]
    model_server.enqueue_replies([lambda connection: connection.recv(1)])
    response = conversation.send_messages(model="hasty", stream=True)
    assert (response.status, response.json["error"]["type"]) == (504, "timeout_error")


def test_malformed_http_chunk_does_not_hang(conversation, model_server):
    model_server.enqueue_replies(
        [*PARTIAL_REPLY, lambda connection: connection.sendall(b"SECRET\r\n"), close_connection]
    )
    response = conversation.send_messages(model="hasty")
    assert response.status in (500, 504) and b"SECRET" not in response.data


def test_interrupted_stream_ends_with_error_event(conversation, sdk_client, model_server):
    model_server.enqueue_replies([*PARTIAL_REPLY, close_connection], [*PARTIAL_REPLY, close_connection])
    events = list(sse.decode_events(conversation.send_messages(stream=True).data))
    assert events[-1]["error"]["type"] == "api_error" and "message_stop" not in str(events)
    with pytest.raises(anthropic.APIStatusError, match="incomplete reply"):
        list(sdk_client.messages.create(model="main", max_tokens=9, messages=[make_user_message("Hi")], stream=True))


@pytest.mark.parametrize("stream", [False, True])
def test_client_disconnect_cancels_generation(conversation, model_server, stream):
    started = threading.Event()
    cancelled = threading.Event()
    model_server.enqueue_replies(
        [*PARTIAL_REPLY, lambda _: started.set(), lambda connection: connection.recv(1), lambda _: cancelled.set()]
    )
    body = json.dumps({**conversation.body, "stream": stream}).encode()
    with socket.create_connection(("127.0.0.1", urlsplit(conversation.url).port)) as client:
        request_head = (
            b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\nx-api-key: test-key\r\ncontent-length: %d\r\n\r\n"
        )
        client.sendall(request_head % len(body) + body)
        assert started.wait(30) and not cancelled.is_set()
    assert cancelled.wait(30)


def test_non_streaming_completion_is_parsed(conversation, model_server):
    calls = [{"function": {"name": "book", "arguments": "{}"}}] * 2
    message = {"reasoning_content": "SECRET", "content": "Both.", "tool_calls": calls}
    data = json.dumps({"choices": [{"message": message, "finish_reason": "tool_calls"}]}).encode()
    model_server.enqueue_replies(
        (200, [data[:9], data[9:] + b"\n\n"], [("content-type", "application/json; charset=utf-8")])
    )
    reply = conversation.run_turn()
    assert [block["type"] for block in reply["content"]] == ["thinking", "text", "tool_use", "tool_use"]
    assert (
        "SECRET" not in str(reply)
        and conversation.send_messages().status == 200
        and "SECRET" in str(model_server.last_request)
    )


def test_reply_ends_at_done_event_while_connection_stays_open(conversation, model_server):
    model_server.enqueue_replies([*build_reasoning_reply("SECRET"), lambda connection: connection.recv(1)])
    assert conversation.send_messages(model="hasty").status == 200


def test_stream_starts_while_leading_text_is_buffered(sdk_client, model_server):
    started = threading.Event()
    model_server.enqueue_replies(
        [encode_delta(content="SECRET"), lambda _: started.wait(60), encode_stream_end("length")]
    )
    with sdk_client.messages.create(
        model="main", max_tokens=9, messages=[make_user_message("Hi")], stream=True, timeout=30
    ) as events:
        assert next(events).type == "message_start"
        started.set()


def test_client_and_backend_keys_are_not_forwarded(conversation, model_server, deployment):
    model_server.enqueue_replies((200, build_reasoning_reply("A"), [("x-key", "SECRET"), ("set-cookie", "a=SECRET")]))
    assert "SECRET" not in str(conversation.send_messages())
    assert model_server.requests[0][0]["authorization"] == "Bearer SECRET-of-the-backend"
    assert "test-key" not in str(model_server.requests)
    conversation.send_messages(model="other")
    assert "SECRET" not in str(deployment.other_server.requests)


def test_redirect_is_not_followed(conversation, model_server, deployment):
    model_server.enqueue_replies((307, [], [("location", f"{deployment.other_server.url}/chat/completions")]))
    assert conversation.send_messages().status == 500 and not deployment.other_server.requests


COMPACTION_OPTIONS = {
    "extra_body": {"compaction": {"type": "summarize"}},
    "extra_headers": {"anthropic-beta": ON_DEMAND_COMPACTION},
}


@pytest.mark.parametrize(
    ("show", "field", "slow_index", "extra_fields"),
    [
        ("nothing", "content", 0, {}),
        ("nothing", "reasoning", 0, {}),
        ("summary", "reasoning", 0, {}),
        ("summary", "reasoning", 1, {}),
        ("nothing", "content", 0, COMPACTION_OPTIONS),
    ],
)
def test_pings_keep_stream_alive_during_hidden_reasoning(
    model_server, monkeypatch, show, field, slow_index, extra_fields
):
    """The completion at `slow_index` continues until the client has received five pings."""
    monkeypatch.setattr(backend, "PING_INTERVAL_SECONDS", 0)
    pinged = threading.Event()

    def generate_hidden_reasoning():
        for _ in range(200):
            yield encode_delta(**{field: "SECRET"})
            if pinged.wait(0.02):
                yield encode_stream_end("length")
                return

    model_server.enqueue_replies(
        *slow_index * [[b"".join(build_reasoning_reply("SECRET"))]], generate_hidden_reasoning()
    )
    hosted = HostedModels({"main": ModelConfig(url=model_server.url, show=show)})
    app = build_app(HostedRules(hosted, "config"), backend.OpenAIBackend(hosted), ServerOptions())
    fields = {
        "model": "main",
        "max_tokens": 9,
        "thinking": {"type": "adaptive", "display": "summarized"},
        **extra_fields,
    }
    event_types = []
    with (
        hosting.serve_in_background(app, hosting.create_listener("127.0.0.1", 0)) as url,
        anthropic.Anthropic(base_url=url, api_key="test-key", max_retries=0) as sdk_client,
        sdk_client.messages.with_streaming_response.create(
            **fields, messages=[make_user_message("Hi")], stream=True
        ) as response,
    ):
        for line in response.iter_lines():
            if line.startswith("event: "):
                event_types.append(line.removeprefix("event: "))
            if event_types.count("ping") == 5:
                pinged.set()
    assert pinged.is_set() and (event_types[0], event_types[-1]) == ("message_start", "message_stop")
