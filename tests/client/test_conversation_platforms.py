"""`Conversation` sends nothing that a platform or a model refuses."""

import json

import httpx2
import pytest
from support import make_text_block, make_tool

from thinkbind import Conversation, ThinkbindError
from thinkbind.captures.formats import journal
from thinkbind.protocol import betas

SERVER_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}


def assert_journal_gives_sent_requests(chat, transport):
    """Assert that no request was refused, and that the reader of `thinkbind check` rebuilds each one."""
    records = journal.parse_records(iter([chat.path.read_bytes()]))
    rebuilt = [json.loads(record.text)["request"] for record in records]
    for field in ("system", "tools", "messages"):
        assert [request.get(field) for request in rebuilt] == [request.get(field) for request in transport.requests]
    assert set(transport.statuses) == {200}


def send_mocked_reply(chat, transport, content, stop_reason, prompt="Search."):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": chat.model, "content": content}
    transport.mock_response = lambda body: httpx2.Response(200, json={**message, "stop_reason": stop_reason})
    chat.send(prompt)
    transport.mock_response = None


@pytest.mark.parametrize(
    ("platform", "tool"),
    [
        ("vertex", make_tool("book", cache_control={"type": "ephemeral"})),
        ("mantle", make_tool("book")),
        ("anthropic", {"type": "computer_20251124", "name": "computer", "display_width_px": 8, "display_height_px": 8}),
    ],
)
def test_tool_that_cannot_be_inline_is_declared_deferred_and_referenced(chat_factory, transport, platform, tool):
    chat = chat_factory(platform, tools=[make_tool("search")], cache_control=None)
    signatures = [chat.send("One.").content[0].signature]
    chat.add_tool(tool)
    signatures.append(chat.send("Two.").content[0].signature)
    chat.send("Three.")
    request = transport.last_request
    assert [declared.get("defer_loading") for declared in request["tools"]] == [None, True]
    assert [message["content"] for message in request["messages"] if message["role"] == "system"] == [
        [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": tool["name"]}}]
    ]
    assert transport.list_sent_signatures() == signatures
    assert (betas.INLINE_TOOLS in transport.betas[-1]) == (platform == "anthropic")
    assert_journal_gives_sent_requests(chat, transport)


@pytest.mark.parametrize(
    ("platform", "initial_names", "added_tool"),
    [
        ("bedrock", ["search"], make_tool("book")),
        ("vertex", ["search"], make_tool("search", description="Version 2.")),
        ("mantle", [], make_tool("book")),
    ],
)
def test_inexpressible_tool_change_edits_tools_and_removes_earlier_thinking(
    chat_factory, transport, journal_path, caplog, platform, initial_names, added_tool
):
    with chat_factory(platform, tools=map(make_tool, initial_names), cache_control=None) as chat:
        chat.send("One.")
        chat.add_tool(added_tool)
        signature = chat.send("Two.").content[0].signature
    assert chat.dropped == {"unsupported_change": 1}
    assert "cannot express this tool change" in caplog.text
    Conversation.open(journal_path, client=transport.create_client(platform)).send("Three.")
    assert (transport.last_request["tools"][-1], transport.list_sent_signatures()) == (added_tool, [signature])
    assert "tool_addition" not in json.dumps(transport.requests)
    assert_journal_gives_sent_requests(chat, transport)


def test_thinking_before_a_tools_edit_is_kept_until_a_model_checks_it(chat_factory, transport):
    chat = chat_factory("bedrock", model="claude-mythos-5-1", tools=[make_tool("search"), make_tool("book")])
    signature = chat.send("One.").content[0].signature
    chat.remove_tool("book")
    chat.send("Two.")
    assert (transport.last_request["tools"], transport.list_sent_signatures()) == ([make_tool("search")], [signature])
    forked = chat.fork()
    forked.switch_model("claude-fable-5-1")
    forked.send("Three.")
    assert (transport.list_sent_signatures(), set(transport.statuses)) == ([], {200})


def test_instructions_join_system_for_mythos_5_on_bedrock(chat_factory, transport):
    chat = chat_factory("bedrock", model="claude-mythos-5")
    chat.instruct("Use yen.")
    chat.send("Plan.")
    assert (transport.last_request["system"][-1], len(transport.last_request["messages"])) == (
        make_text_block("Use yen."),
        1,
    )


def test_thinking_at_the_end_of_a_reply_is_not_sent(chat_factory, transport):
    chat = chat_factory()
    transport.shape = "thinking,text,thinking,redacted_thinking"
    signatures = [chat.send(text).content[0].signature for text in ("One.", "Two.", "Three.")]
    assert transport.list_sent_signatures() == signatures[:2]
    assert all("thinking" not in message["content"][-1]["type"] for message in transport.last_request["messages"])
    assert_journal_gives_sent_requests(chat, transport)


def test_effort_is_a_parameter_while_thinking_is_off(chat_factory, transport):
    chat = chat_factory(model="claude-haiku-5-5", cache_control=None)
    chat.set_effort("max")
    signature = chat.send("One.").content[0].signature
    chat.send("Two.", thinking={"type": "disabled"})
    assert transport.last_request["output_config"] == {"effort": "high"}
    assert "output_config" not in json.dumps(transport.last_request["messages"])
    chat.send("Three.")
    assert transport.list_sent_signatures() == [signature]
    assert_journal_gives_sent_requests(chat, transport)


def test_unsupported_parameters_are_omitted_for_that_model_only(chat_factory, transport):
    chat = chat_factory(model="claude-haiku-5-5", extra_body={"top_k": 5}, fallbacks=[{"model": "claude-opus-4-8"}])
    chat.send("One.")
    chat.switch_model("claude-opus-4-6")
    chat.send("Two.")
    assert [request.keys() & {"top_k", "fallbacks"} for request in transport.requests] == [
        set(),
        {"top_k", "fallbacks"},
    ]


def test_forced_tool_choice_raises_before_the_request(chat_factory, transport):
    with pytest.raises(ThinkbindError, match="refuses a forced `tool_choice`"):
        chat_factory(tools=[make_tool("search")]).send("Plan.", tool_choice={"type": "any"})
    assert transport.requests == []


def test_cache_control_is_removed_where_the_api_refuses_it(chat_factory, transport):
    marker = {"cache_control": {"type": "ephemeral"}}
    reminder = {"role": "system", "content": [make_text_block("Be brief.", **marker)], "clear_at": "next_user_message"}
    messages = [{"role": "user", "content": "Plan."}, reminder, {"role": "assistant", "content": "Kyoto."}]
    tools = [make_tool("search"), make_tool("later", defer_loading=True, **marker)]
    chat_factory(tools=tools, messages=messages, cache_control=None).send("And then?")
    assert "cache_control" not in json.dumps(transport.last_request)


def test_only_tool_results_follow_an_open_server_tool_call(chat_factory, transport):
    chat = chat_factory(tools=[make_tool("book")])
    client_call = {"type": "tool_use", "id": "toolu_1", "name": "book", "input": {}}
    send_mocked_reply(chat, transport, [SERVER_CALL, client_call], "tool_use")
    chat.update_context("It is noon.")
    with pytest.raises(ThinkbindError, match="server tool call has no result"):
        chat.send("Never mind.")
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "Booked."}
    chat.send([result])
    assert transport.last_request["messages"][-1]["content"] == [result]
    chat.send("And then?")
    assert transport.last_request["messages"][-1]["content"][0]["text"] == "It is noon."


def test_tool_change_waits_for_the_end_of_a_paused_turn(chat_factory, transport):
    chat = chat_factory("bedrock", tools=[make_tool("search")])
    send_mocked_reply(chat, transport, [SERVER_CALL], "pause_turn")
    chat.add_tool(make_tool("book"))
    search_result = {"type": "web_search_tool_result", "tool_use_id": SERVER_CALL["id"], "content": []}
    send_mocked_reply(chat, transport, [search_result, make_text_block("Nothing found.")], "end_turn", prompt=None)
    chat.send("And then?")
    assert [len(request["tools"]) for request in transport.requests] == [1, 1, 2]
