"""The `request` and `response` hooks of the server, through a real socket."""

import json

import anthropic
import pytest
from support import BINDING_BETA, make_text_block, make_user_message, send_request

from thinkbind.flow import Interceptor, Response
from thinkbind.protocol import betas

REQUEST = {"model": "claude-fable-5-1", "max_tokens": 99, "messages": [make_user_message("Hello.")]}
MESSAGE = {
    "id": "msg_hook",
    "type": "message",
    "role": "assistant",
    "model": "claude-fable-5-1",
    "content": [
        make_text_block("From the hook."),
        {"type": "tool_use", "id": "toolu_hook", "name": "search", "input": {"query": "trains"}},
    ],
    "stop_reason": "tool_use",
    "stop_sequence": None,
    "usage": {"input_tokens": 3, "output_tokens": 5},
}
ERROR = {"type": "error", "error": {"type": "custom_error", "message": "Try again later."}}


class ScriptedInterceptor(Interceptor):
    """Assigns `flow_fields` to each flow in its `request` hook, and collects the flows in its `response` hook."""

    def __init__(self):
        self.flow_fields = {}
        self.completed_flows = []

    def request(self, flow):
        for name, value in self.flow_fields.items():
            setattr(flow, name, value)

    def response(self, flow):
        self.completed_flows.append(flow)


@pytest.fixture
def interceptor():
    return ScriptedInterceptor()


@pytest.fixture
def server_url(server_factory, interceptor):
    with server_factory(interceptors=[interceptor]) as url:
        yield url


def test_request_hook_replaces_the_body(platform_chat, interceptor, backend):
    body = REQUEST | {"system": "Replaced.", "stream": platform_chat.stream}
    interceptor.flow_fields = {"raw_body": json.dumps(body).encode()}
    assert platform_chat.send().stop_reason == "end_turn"
    assert backend.transcript.system == [make_text_block("Replaced.")]
    assert [flow.response.status for flow in interceptor.completed_flows] == [200]


def test_request_hook_replaces_the_betas(server_url, interceptor):
    assert "input_transformations" not in send_request(server_url, "POST", "/v1/messages", REQUEST).message
    interceptor.flow_fields = {"betas": frozenset([BINDING_BETA])}
    assert send_request(server_url, "POST", "/v1/messages", REQUEST).message["input_transformations"] == []


def test_replaced_body_is_validated(chat, interceptor):
    chat.add_turn()
    edited_body = REQUEST | chat.fields | {"messages": chat.messages, "system": "Replaced."}
    interceptor.flow_fields = {"raw_body": json.dumps(edited_body).encode()}
    assert "The `system` prompt differs" in chat.expect_error()["message"]


def test_request_hook_answers_with_a_message(platform_chat, interceptor, backend):
    backend.transcript = None
    interceptor.flow_fields = {"response": Response(200, MESSAGE)}
    reply = platform_chat.send()
    assert (reply.id, reply.stop_reason, reply.usage.output_tokens) == ("msg_hook", "tool_use", 5)
    assert platform_chat.to_assistant_message(reply)["content"] == MESSAGE["content"]
    assert backend.transcript is None
    [flow] = interceptor.completed_flows
    assert flow.response.body == MESSAGE
    assert flow.request.body.max_tokens == 2000


@pytest.mark.parametrize("status", [402, 429, 529])
def test_request_hook_answers_with_an_error(platform_chat, interceptor, status):
    interceptor.flow_fields = {"response": Response(status, ERROR)}
    with pytest.raises(anthropic.APIStatusError) as error_info:
        platform_chat.send()
    body = error_info.value.body
    expected_status = 503 if (platform_chat.platform, status) == ("bedrock", 529) else status
    assert (error_info.value.status_code, body.get("error", body)["message"]) == (expected_status, "Try again later.")
    assert [flow.response.status for flow in interceptor.completed_flows] == [status]


@pytest.mark.parametrize(("status", "body"), [(429, ERROR), (200, MESSAGE)])
@pytest.mark.parametrize(
    "path", ["/v1/messages", "/model/anthropic.claude-fable-5-1/invoke", "/model/anthropic.claude-fable-5-1/converse"]
)
def test_response_headers_are_sent(server_url, interceptor, path, status, body):
    interceptor.flow_fields = {"response": Response(status, body, {b"retry-after": b"7"})}
    response = send_request(server_url, "POST", path, REQUEST)
    assert (response.status, response.headers["retry-after"]) == (status, "7")


def test_response_headers_are_sent_at_the_start_of_a_stream(server_url, interceptor):
    interceptor.flow_fields = {"response": Response(200, MESSAGE, {b"retry-after": b"7"})}
    headers = send_request(server_url, "POST", "/v1/messages", REQUEST | {"stream": True}).headers
    assert (headers["content-type"], headers["retry-after"]) == ("text/event-stream; charset=utf-8", "7")


def test_error_body_is_unchanged_apart_from_the_request_id(server_url, interceptor):
    interceptor.flow_fields = {"response": Response(429, ERROR)}
    response = send_request(server_url, "POST", "/v1/messages", REQUEST)
    assert response.json == ERROR | {"request_id": response.headers["request-id"]}


def test_error_without_a_body_gets_the_standard_body(server_url, interceptor):
    interceptor.flow_fields = {"response": Response(529)}
    response = send_request(server_url, "POST", "/v1/messages", REQUEST)
    assert (response.status, response.json["error"]["type"]) == (529, "overloaded_error")


def test_request_hook_answers_a_malformed_request(server_url, interceptor):
    interceptor.flow_fields = {"response": Response(200, MESSAGE)}
    assert send_request(server_url, "POST", "/v1/messages", b"{").message == MESSAGE
    assert [flow.request for flow in interceptor.completed_flows] == [None]


def test_message_is_streamed_even_if_the_thread_is_unknown(chat_factory, server_url, interceptor):
    interceptor.flow_fields = {"response": Response(200, MESSAGE)}
    chat = chat_factory(server_url, stream=True)
    chat.fields = {"thread": {"type": "continue", "previous_message_id": "msg_0"}, "betas": [betas.THREADS]}
    assert chat.send().id == "msg_hook"


def test_token_count_is_never_streamed(server_url, interceptor):
    interceptor.flow_fields = {"response": Response(200, {"input_tokens": 7})}
    response = send_request(server_url, "POST", "/v1/messages/count_tokens", REQUEST | {"stream": True})
    assert response.message == {"input_tokens": 7}


def test_batch_item_answered_with_a_503_is_not_retried(chat, interceptor):
    error = {"type": "error", "error": {"type": "api_error", "message": "Unavailable."}}
    interceptor.flow_fields = {"response": Response(503, error)}
    [result] = chat.batches.wait_for_results(chat.batches.create_batch({}))
    assert (result.type, result.error.error.message) == ("errored", "Unavailable.")
