"""Tests for the translation between the Messages API and chat completions, in both directions."""

import json

import pytest
from model_server import build_reasoning_reply, encode_delta, encode_stream_end, encode_tool_call
from support import make_text_block, make_tool, make_user_message

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
FORMAT = {"format": {"type": "json_schema", "schema": {"type": "object"}}}


def make_document(kind, media_type, data, **fields):
    return {"type": "document", "source": {"type": kind, "media_type": media_type, "data": data}, **fields}


def list_sent_tools(model_server):
    return [tool["function"]["name"] for tool in model_server.last_request.get("tools", ())]


@pytest.mark.parametrize("streamed", [False, True])
def test_sdk_tool_loop_is_translated(sdk_client, model_server, streamed):
    def create_message():
        fields = {"model": "main", "max_tokens": 99, "system": "Be brief.", "tools": [make_tool("search")]}
        if not streamed:
            return sdk_client.messages.create(**fields, messages=messages)
        with sdk_client.messages.stream(**fields, messages=messages) as stream:
            return stream.get_final_message()

    messages = [make_user_message("What is this?", IMAGE)]
    calls = [
        encode_tool_call(0, "a", name="search", arguments='{"query":'),
        encode_tool_call(0, arguments='"é"}'),
        encode_tool_call(1, "b", name="search"),
    ]
    model_server.enqueue_replies(
        [
            encode_delta(reasoning="SECRET"),
            encode_delta(content="Looking."),
            *calls,
            encode_stream_end("tool_calls", 70, 9),
        ]
    )
    reply = create_message()
    assert (reply.stop_reason, reply.usage.input_tokens, reply.usage.output_tokens) == ("tool_use", 70, 9)
    first, second = (block.id for block in reply.content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": first, "content": [make_text_block("A cat."), IMAGE]},
        {"type": "tool_result", "tool_use_id": second, "is_error": True},
    ]
    messages += [{"role": "assistant", "content": reply.content}, make_user_message(*results, "Well?")]
    assert create_message().stop_reason == "end_turn"
    assert model_server.last_request["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [make_text_block("What is this?"), IMAGE_PART]},
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "SECRET",
            "reasoning": "SECRET",
            "tool_calls": [
                {"id": first, "type": "function", "function": {"name": "search", "arguments": '{"query":"é"}'}},
                {"id": second, "type": "function", "function": {"name": "search", "arguments": "{}"}},
            ],
        },
        {"role": "tool", "tool_call_id": first, "content": "A cat."},
        {"role": "tool", "tool_call_id": second, "content": "The call failed."},
        {
            "role": "user",
            "content": [make_text_block(f"From the result of the call {first}:"), IMAGE_PART, make_text_block("Well?")],
        },
    ]
    assert model_server.last_request["tools"][0]["function"]["parameters"] == make_tool("search")["input_schema"]


@pytest.mark.parametrize(
    "deltas",
    [
        pytest.param(
            [(0, "a", "search", '{"n"'), (1, "b", "book", '{"n"'), (0, None, None, ":1}"), (1, None, None, ":2}")],
            id="interleaved",
        ),
        pytest.param([(0, None, "search", '{"n":1}'), (1, None, "book", '{"n":2}')], id="no ids"),
        pytest.param([(0, "a", "search", '{"n":1}'), (0, "b", "book", '{"n":2}')], id="one index"),
        pytest.param([(0, "a", "search", '{"n":1}'), (1, "a", "book", '{"n":2}')], id="one id"),
        pytest.param(
            [(None, None, "search", '{"n":1}'), (None, None, "book", "{"), (None, None, None, '"n":2}')], id="neither"
        ),
        pytest.param([(0, "a", "search", '{"n"'), (0, "a", "search", ":1}"), (1, "b", "book", {"n": 2})], id="repeats"),
    ],
)
def test_parallel_tool_call_chunks_are_merged(conversation, model_server, deltas):
    model_server.enqueue_replies(
        [
            *(encode_tool_call(index, id, name=name, arguments=text) for index, id, name, text in deltas),
            encode_stream_end("stop"),
        ]
    )
    reply = conversation.run_turn()
    assert [(block["name"], block["input"]) for block in reply["content"]] == [("search", {"n": 1}), ("book", {"n": 2})]
    assert reply["stop_reason"] == "tool_use" and len({block["id"] for block in reply["content"]}) == 2


def test_tool_choice_is_translated_and_enforced(conversation, model_server):
    model_server.enqueue_replies(
        [encode_tool_call(0, name="book"), encode_tool_call(1, name="book"), encode_stream_end()]
    )
    reply = conversation.send_messages(
        tool_choice={"type": "tool", "name": "book", "disable_parallel_tool_use": True}
    ).message
    assert (
        list_sent_tools(model_server),
        model_server.last_request["tool_choice"],
        model_server.last_request["parallel_tool_calls"],
    ) == (
        ["book"],
        "required",
        False,
    )
    assert len(reply["content"]) == 1
    assert "ignored `tool_choice`" in conversation.send_messages(tool_choice={"type": "any"}).error
    assert (
        conversation.send_messages(tool_choice={"type": "none"}).status == 200 and list_sent_tools(model_server) == []
    )


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ([encode_stream_end("length")], "max_tokens"),
        ([encode_tool_call(0, name="book", arguments='{"que'), encode_stream_end("length")], "max_tokens"),
        ([encode_stream_end("length", completion_tokens=5)], "model_context_window_exceeded"),
        ([encode_stream_end("content_filter")], "refusal"),
        ([encode_delta(refusal="No."), encode_stream_end()], "refusal"),
        ([encode_delta("tool_calls")], "end_turn"),
    ],
)
def test_finish_reason_maps_to_stop_reason(conversation, model_server, parts, reason):
    model_server.enqueue_replies([encode_delta(reasoning="SECRET"), *parts])
    assert conversation.send_messages().message["stop_reason"] == reason


def test_request_parameters_are_translated(conversation, model_server):
    conversation.send_messages(
        temperature=0, top_k=5, output_config={"effort": "max"}, metadata={"user_id": "someone"}, tools=[]
    )
    assert {name: value for name, value in model_server.last_request.items() if name != "messages"} == {
        "model": "org/main-7b",
        "max_tokens": 2000,
        "temperature": 0,
        "top_k": 5,
        "reasoning_effort": "high",
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    conversation.send_messages(model="tagged", thinking={"type": "disabled"})
    assert model_server.last_request["chat_template_kwargs"] == {"style": "brief", "enable_thinking": False}
    assert model_server.last_request["min_p"] == 0.1
    assert conversation.send_messages(max_tokens=0).message["content"] == [] and len(model_server.requests) == 2


def test_structured_output_is_validated_on_the_answer(conversation, model_server):
    model_server.enqueue_replies(
        [encode_delta(content='{"SECRET":1}</think>{"a":1}'), encode_stream_end()],
        [encode_delta(content='{"a":2}'), encode_stream_end()],
    )
    for expected in ({"a": 1}, {"a": 2}):
        assert (
            json.loads(conversation.send_messages(model="opened", output_config=FORMAT).message["content"][-1]["text"])
            == expected
        )
    assert model_server.last_request["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert "ignored `output_config.format`" in conversation.send_messages(output_config=FORMAT).error


def test_system_messages_and_tool_changes_are_translated(conversation, model_server):
    conversation.betas += ["mid-conversation-system-clear-at-2026-08-21", "mid-conversation-tool-changes-2026-07-01"]
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "book"}}
    conversation.messages.append({"role": "system", "content": "Hurry.", "clear_at": "next_user_message"})
    model_server.enqueue_replies([encode_tool_call(0, name="book"), encode_stream_end()])
    conversation.run_turn()
    assert model_server.last_request["messages"][-1]["content"].endswith(
        "Kyoto.\n\n<system-message>\nHurry.\n</system-message>"
    )
    conversation.messages.append({"role": "system", "content": [make_text_block("No booking."), removal]})
    conversation.send_messages()
    assert [message["role"] for message in model_server.last_request["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
    ]
    assert "No booking." in model_server.last_request["messages"][-1]["content"] and "Hurry" not in str(
        model_server.last_request
    )
    assert list_sent_tools(model_server) == ["search"]
    conversation.send_messages(model="tagged")
    assert model_server.last_request["messages"][-1] == {"role": "system", "content": "No booking."}


def test_context_editing_and_threshold_compaction_are_applied(conversation, model_server):
    conversation.betas += ["context-management-2025-06-27", "compact-2026-01-12"]
    model_server.enqueue_replies(build_reasoning_reply("SECRET one"), build_reasoning_reply("SECRET two"))
    conversation.run_turn()
    conversation.run_turn()
    clear = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    conversation.send_messages(context_management={"edits": [clear]})
    assert "SECRET one" not in str(model_server.last_request) and "SECRET two" in str(model_server.last_request)

    conversation.messages[-1] = make_user_message("word " * 60_000)
    model_server.enqueue_replies(build_reasoning_reply("SECRET", "A trip."))
    compact = {"edits": [{"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 50_000}}]}
    assert [block["type"] for block in conversation.run_turn(context_management=compact)["content"]] == [
        "compaction",
        "thinking",
        "text",
    ]
    assert len(model_server.last_request["messages"]) == 2 and model_server.last_request["messages"][1][
        "content"
    ].endswith("A trip.")


def test_text_documents_are_sent_as_text(conversation, model_server):
    conversation.send_messages(
        messages=[
            make_user_message(
                make_document("text", "text/plain", "One.", title="T"), make_document("base64", "text/plain", "VHdv")
            )
        ]
    )
    assert model_server.last_request["messages"][1]["content"] == "T\n\nOne.\n\nTwo"


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        (
            {"messages": [make_user_message(make_document("base64", "application/pdf", "AAAA"))]},
            "other than plain text",
        ),
        (
            {"messages": [make_user_message(make_document("text", "text/plain", "A", citations={"enabled": True}))]},
            "citations",
        ),
        ({"messages": [make_user_message(make_document("base64", "text/plain", "/w=="))]}, "UTF-8"),
        ({"messages": [make_user_message({"type": "search_result"})]}, "search_result"),
        ({"messages": [make_user_message({"type": "image", "source": {}})]}, "malformed"),
        ({"messages": [make_user_message(IMAGE)], "model": "tagged"}, "An image"),
        (
            {"messages": [make_user_message("A"), {"role": "assistant", "content": [IMAGE]}, make_user_message("B")]},
            "in an assistant message",
        ),
        ({"messages": [make_user_message("A"), {"role": "assistant", "content": "</think>"}]}, "prefill"),
        ({"messages": [make_user_message(" ")]}, "content"),
        ({"system": [IMAGE]}, "system"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"mcp_servers": [{"type": "url", "name": "a"}]}, "mcp_servers"),
        ({"container": "c"}, "container"),
        ({"tool_choice": {"type": "tool", "name": "fly"}}, "tool_choice"),
        ({"output_config": {"format": {"type": "xml"}}}, "output_config.format"),
        ({"output_config": {"effort": "some"}}, "effort"),
        ({"stop_sequences": [""]}, "stop_sequences"),
    ],
)
def test_unsupported_input_is_rejected_before_generation(conversation, model_server, fields, expected_text):
    assert expected_text in conversation.send_messages(**fields).error
    assert not model_server.requests
