import asyncio
import copy
import json
import subprocess
import sys

import anthropic
import httpx2
import pytest
from anthropic.lib.tools import ToolError
from support import build_clean_environment, make_text_block, make_tool, make_user_message

from thinkbind import AsyncConversation, Conversation, ThinkbindError
from thinkbind.protocol import betas

PREFIX_MISMATCH = "prefix_binding_mismatch"
LONG_TEXT = "A long log. " * 20_000
on_every_platform = pytest.mark.parametrize("platform", ["anthropic", "bedrock", "mantle", "vertex"])


@anthropic.beta_tool
def search(query: str) -> str:
    """Search the timetable."""
    return "Three trains a day."


def list_roles(messages):
    return [message["role"] for message in messages]


def list_block_types(message):
    return [block["type"] for block in message["content"]]


def make_reply_mock(*content, stop_reason="end_turn"):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-fable-5-1", "content": content}
    usage = {"input_tokens": 1, "output_tokens": 1}
    return lambda body: httpx2.Response(200, json={**message, "stop_reason": stop_reason, "usage": usage})


def rewrite_system(body, headers):
    body["system"] = "A gateway's own prompt."


def test_conversation_resumes_from_its_journal(chat_factory, transport, journal_path):
    with chat_factory(tools=[make_tool("search")]) as chat:
        reply = chat.send("Plan a weekend.")
    first = transport.last_request
    Conversation.open(journal_path, client=transport.create_client()).send("And then?")
    assert isinstance(reply, anthropic.types.beta.BetaMessage)
    assistant_message = {"role": "assistant", "content": reply.to_dict()["content"]}
    assert transport.last_request == first | {
        "messages": [*first["messages"], assistant_message, make_user_message("And then?")]
    }
    assert first["thinking"] == {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
    assert transport.betas == [{betas.BINDING_CONTROLS}] * 2


def test_importing_the_package_does_not_load_the_sdk(tmp_path):
    code = "import sys, thinkbind; assert 'anthropic' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=build_clean_environment(tmp_path), check=True)


def test_directives_queued_during_a_tool_call_follow_its_result(chat_factory, transport):
    chat = chat_factory(tools=[search], cache_control=None)
    transport.shape = "thinking,tool_use"
    call = chat.send("Find a train.").content[-1]
    chat.instruct("Use yen.")
    chat.remind("Be brief.")
    chat.update_context("It is noon.")
    chat.remove_tool("search")
    chat.add_tool(make_tool("book"))
    chat.set_effort("low")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "At one."}
    chat.send([result])
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": make_tool("book")}},
    ]
    assert transport.last_request["messages"][2:] == [
        make_user_message(result, "It is noon."),
        {"role": "system", "content": [], "output_config": {"effort": "low"}},
        {"role": "system", "content": [*changes, make_text_block("Use yen.")]},
        {"role": "system", "content": [make_text_block("Be brief.")], "clear_at": "next_user_message"},
    ]
    assert transport.betas[-1] == {betas.BINDING_CONTROLS, betas.CLEAR_AT, betas.INLINE_TOOLS, betas.PER_MESSAGE_EFFORT}


def test_switching_to_an_older_model_and_back_keeps_thinking(chat_factory, transport):
    chat = chat_factory(tools=[make_tool("search"), make_tool("book")])
    chat.instruct("Use yen.")
    chat.remove_tool("search")
    chat.set_effort("low")
    signature = chat.send("Plan.").content[0].signature
    chat.switch_model("claude-sonnet-5")
    chat.remind("Be brief.")
    chat.send("Shorter.")
    assert transport.last_request["system"] == [
        make_text_block("You plan trips."),
        make_text_block("Use yen."),
        make_text_block("Be brief."),
    ]
    assert (transport.last_request["tools"], transport.last_request["output_config"]) == (
        [make_tool("book")],
        {"effort": "low"},
    )
    chat.send("Again.")
    assert transport.last_request["system"] == [make_text_block("You plan trips."), make_text_block("Use yen.")]
    chat.switch_model("claude-fable-5-1")
    assert chat.send("Go on.").input_transformations == []
    assert signature in transport.list_sent_signatures()
    assert chat.dropped == {"model_binding_mismatch": 1}


def test_mutating_inputs_or_replies_does_not_edit_the_history(chat_factory, transport):
    blocks = [make_text_block("Plan.")]
    tools = [make_tool("search")]
    chat = chat_factory(tools=tools)
    reply = chat.send(blocks)
    blocks[0]["text"] = tools[0]["description"] = reply.content[-1].text = "Edited."
    with pytest.raises(TypeError):
        chat.messages[0]["content"][0]["text"] = "Edited."
    copy.deepcopy(chat.messages[0])["role"] = "Edited."
    chat.send("And then?")
    assert "Edited." not in json.dumps([transport.last_request, chat.messages])


@pytest.mark.parametrize(
    ("misuse", "expected_message"),
    [
        (lambda chat: chat.send("Hi.", system="New."), "use `instruct`"),
        (lambda chat: chat.send("Hi.", extra_body={"tools": []}), "use `add_tool`"),
        (lambda chat: chat.configure(max_token=5), "`max_token` is not a parameter"),
        (lambda chat: chat.send(" "), "not blank"),
        (lambda chat: chat.send(), "nothing to send"),
        (lambda chat: chat.send([{"type": "tool_result", "tool_use_id": "x"}]), "no tool call with the id"),
        (lambda chat: chat.update_context([{"type": "image", "source": {"type": "url", "url": "x"}}]), "can change"),
        (lambda chat: chat.update_context([{"type": "text"}]), "Field required"),
        (lambda chat: chat.update_context([object()]), "object is not JSON"),
        (lambda chat: chat.add_tool({"name": "book"}), "input_schema: Field required"),
        (lambda chat: chat.remove_tool("book"), "there is no tool 'book'"),
        (lambda chat: chat.set_effort("great"), "one of: low"),
        (lambda chat: chat.attach("missing.pdf"), "No such file"),
        (lambda chat: chat.compact_at(10), "50,000"),
        (lambda chat: chat.rewind(2), r"rewind\(turns=2\) exceeds .* \(1\)"),
        (lambda chat: chat.forget("not there"), "nothing was removed"),
        (lambda chat: chat.forget("assistant"), "own structure"),
    ],
)
def test_invalid_use_raises_and_stores_nothing(chat_factory, journal_path, misuse, expected_message):
    chat = chat_factory()
    chat.send("Plan.")
    before = journal_path.read_bytes()
    with pytest.raises(ThinkbindError, match=expected_message):
        misuse(chat)
    assert journal_path.read_bytes() == before


def test_attachment_is_read_when_attached(chat_factory, transport, tmp_path):
    chat = chat_factory()
    for name, data in {"plan.md": "\ufeff京都".encode(), "map.PNG": b"\x89PNG"}.items():
        (tmp_path / name).write_bytes(data)
        chat.attach(tmp_path / name)
        (tmp_path / name).unlink()
    chat.send("Read these.")
    document, image, _ = transport.last_request["messages"][0]["content"]
    assert (document["title"], document["source"]["data"]) == ("plan.md", "京都")
    assert image["source"] == {"type": "base64", "media_type": "image/png", "data": "iVBORw=="}


@pytest.mark.parametrize(
    ("error", "content"), [(ToolError("Closed."), "Closed."), (KeyError("x"), "KeyError('x')")], ids=["own", "other"]
)
def test_tool_exception_becomes_an_error_result(chat_factory, transport, error, content):
    @anthropic.beta_tool
    def book(seat: str) -> str:
        transport.shape = "thinking,text"
        raise error

    transport.shape = "thinking,tool_use"
    assert chat_factory(tools=[book]).run("Book.").stop_reason == "end_turn"
    result = transport.last_request["messages"][-1]["content"][0]
    assert (result["content"], result["is_error"]) == (content, True)


def test_tool_runs_once_if_the_request_with_its_result_fails(chat_factory, transport, journal_path):
    runs = []

    @anthropic.beta_tool
    def book(seat: str) -> str:
        runs.append(seat)
        transport.mock_response = lambda body: httpx2.Response(529, json={})
        return "Booked."

    transport.shape = "thinking,tool_use"
    with chat_factory(tools=[book]) as chat, pytest.raises(anthropic.APIStatusError):
        chat.run("Book.")
    transport.mock_response = None
    transport.shape = "thinking,text"
    Conversation.open(journal_path, client=transport.create_client(), tools=[book]).run()
    assert (len(runs), transport.last_request["messages"][-1]["content"][0]["content"]) == (1, "Booked.")


def test_removed_tool_is_not_run(chat_factory, transport):
    chat = chat_factory(tools=[search])
    transport.shape = "thinking,tool_use"
    chat.send("Find a train.")
    chat.remove_tool("search")
    chat.run()
    assert transport.last_request["messages"][2]["content"][0]["content"] == "There is no tool named search."


def test_unknown_blocks_and_fields_are_resent_unchanged(chat_factory, transport):
    content = [{"type": "hologram", "depth": 1.5, "parts": [None]}, make_text_block("Look.", mood="calm")]
    chat = chat_factory()
    transport.mock_response = make_reply_mock(*content)
    chat.send("Show me.")
    transport.mock_response = None
    chat.send("And then?")
    assert transport.last_request["messages"][1]["content"] == content


def test_paused_turn_continues_unchanged_and_defers_directives(chat_factory, transport):
    chat = chat_factory()
    transport.mock_response = make_reply_mock(
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}, stop_reason="pause_turn"
    )
    chat.send("Search.")
    search_result = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    transport.mock_response = make_reply_mock(search_result, make_text_block("Nothing found."))
    chat.instruct("Use yen.")
    chat.send()
    transport.mock_response = None
    chat.send("And then?")
    assert list_roles(transport.last_request["messages"]) == ["user", "assistant", "assistant", "user", "system"]


def test_fallback_reply_is_resent_without_abandoned_thinking_and_calls(chat_factory, transport, journal_path):
    chat = chat_factory(tools=[search], fallbacks=[{"model": "claude-opus-4-8"}])
    transport.shape = "thinking,text,tool_use,refusal"
    abandoned = chat.send("Plan.").content[0]
    assert chat.send("And then?").stop_reason == "end_turn"
    assert list_block_types(transport.last_request["messages"][1]) == ["text", "fallback", "thinking", "text"]
    assert abandoned.signature in journal_path.read_text()


def test_refused_turn_is_not_added_to_the_history(chat_factory, transport):
    chat = chat_factory()
    chat.instruct("Use yen.")
    transport.shape = "thinking,text,refusal"
    assert chat.send("Something bad.").stop_reason == "refusal"
    chat.send("Something good.")
    assert transport.last_request["messages"] == [
        make_user_message("Something good."),
        {"role": "system", "content": [make_text_block("Use yen.")]},
    ]


def test_large_max_tokens_uses_streaming(chat_factory, transport):
    assert chat_factory(max_tokens=64_000).send("Write a book.").stop_reason == "end_turn"
    assert transport.last_request["stream"] is True


def test_truncated_stream_stores_only_the_user_message(chat_factory, transport):
    start_event = {"type": "message_start", "message": make_reply_mock(stop_reason=None)(None).json()}
    data = f"event: message_start\ndata: {json.dumps(start_event)}\n\n"
    transport.mock_response = lambda body: httpx2.Response(
        200, text=data, headers={"content-type": "text/event-stream"}
    )
    chat = chat_factory()
    with pytest.raises(ThinkbindError, match="ended early"), chat.stream("Plan."):
        pass
    assert list_roles(chat.messages) == ["user"]


def test_concurrent_request_raises(chat_factory):
    chat = chat_factory()
    with chat.stream("Plan."), pytest.raises(ThinkbindError, match="in progress"):
        chat.send("Meanwhile.")
    assert list_roles(chat.messages) == ["user", "assistant"]


def test_in_memory_conversation_imports_messages(chat_factory, transport, conversation):
    conversation.run_turns("thinking,tool_use", "thinking,text")
    conversation.messages.append({"role": "system", "content": "Use yen."})
    chat = chat_factory(path=None, tools=conversation.body["tools"], messages=conversation.messages)
    assert chat.send().input_transformations == []
    assert (len(transport.list_sent_signatures()), transport.last_request["messages"][-1]["content"]) == (
        2,
        [make_text_block("Use yen.")],
    )


def test_rewind_and_fork_keep_active_instructions(chat_factory, transport):
    chat = chat_factory()
    chat.send("One.")
    chat.instruct("Use yen.")
    chat.send("Two.")
    forked = chat.fork()
    forked.rewind()
    forked.send("Otherwise.")
    assert transport.last_request["messages"][2:] == [
        make_user_message("Otherwise."),
        {"role": "system", "content": [make_text_block("Use yen.")]},
    ]
    assert chat.messages[2]["content"][0]["text"] == "Two."


@on_every_platform
def test_compaction_keeps_a_tail_and_restates_instructions(chat_factory, transport, platform):
    chat = chat_factory(platform, cache_control=None)
    chat.instruct("Use yen.")
    assert not chat.compact()
    chat.send("One.")
    kept = chat.send("Two.").content[0].signature
    assert chat.compact(keep=1)
    assert chat.send("Three.").input_transformations == []
    signed = platform != "bedrock"
    assert list_block_types(transport.last_request["messages"][0]) == ["compaction" if signed else "text"]
    assert transport.list_sent_signatures() == [kept] * signed
    assert transport.last_request["messages"][1] == make_user_message("Two.")
    assert transport.last_request["messages"][3:] == [
        make_user_message("Three."),
        {"role": "system", "content": [make_text_block("Use yen.")]},
    ]


def test_compaction_does_not_split_a_tool_round(chat_factory, transport):
    chat = chat_factory(tools=[search])
    transport.shape = "thinking,tool_use"
    call = chat.run("Find trains.", max_rounds=2).content[-1]
    assert chat.compact()
    chat.run(max_rounds=0)
    assert [list_block_types(message) for message in transport.last_request["messages"]] == [
        ["compaction"],
        ["thinking", "tool_use"],
        ["tool_result"],
    ]
    assert transport.last_request["messages"][-1]["content"][0]["tool_use_id"] == call.id


def test_turns_made_during_a_background_compaction_keep_their_thinking(chat_factory, transport):
    chat = chat_factory()
    chat.send("One.")
    with transport.block_summaries():
        future = chat.compact_in_background()
        concurrent_signature = chat.send("Two.").content[0].signature
    future.result()
    assert chat.send("Three.").input_transformations == []
    assert (list_block_types(transport.last_request["messages"][0]), transport.list_sent_signatures()) == (
        ["compaction"],
        [concurrent_signature],
    )


def test_summary_of_rewound_turns_is_discarded(chat_factory, transport):
    chat = chat_factory()
    chat.send("One.")
    chat.compact_in_background().result()
    chat.rewind()
    chat.send("Otherwise.")
    assert transport.last_request["messages"] == [make_user_message("Otherwise.")]


def test_instructions_are_restated_after_threshold_compaction(chat_factory, transport):
    chat = chat_factory()
    chat.instruct("Use yen.")
    chat.compact_at(50_000)
    assert chat.send(LONG_TEXT).content[0].type == "compaction"
    chat.send("And then?")
    assert list_roles(transport.last_request["messages"]) == ["assistant", "user", "system"]


def test_instructions_are_restated_before_continuing_a_compaction_pause(chat_factory, transport):
    compact_edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 50_000}}
    chat = chat_factory(context_management={"edits": [compact_edit | {"pause_after_compaction": True}]})
    chat.instruct("Use yen.")
    assert chat.run(LONG_TEXT).stop_reason == "end_turn"
    assert [list_block_types(message) for message in transport.last_request["messages"]] == [
        ["compaction"],
        ["text"],
        ["text"],
    ]
    assert transport.last_request["messages"][-1] == {"role": "system", "content": [make_text_block("Use yen.")]}


@on_every_platform
@pytest.mark.parametrize("max_tokens", [2000, 64_000], ids=["whole", "streamed"])
def test_recovery_retries_once_reports_drops_and_persists_drop_block(
    chat_factory, transport, journal_path, caplog, platform, max_tokens
):
    reported_drops = []
    with chat_factory(platform, on_drop=reported_drops.extend, max_tokens=max_tokens) as chat:
        chat.send("One.")
        transport.edit_request = rewrite_system
        fresh = chat.send("Two.").content[0].signature
    assert [(drop.path, drop.reason) for drop in reported_drops] == [("messages.1.content.0", PREFIX_MISMATCH)]
    assert chat.dropped == {PREFIX_MISMATCH: 1}
    assert '"drop_block" from now on' in caplog.text
    Conversation.open(journal_path, client=transport.create_client(platform)).send("Three.")
    behaviours = [request["thinking"]["block_binding"]["prefix_mismatch_behavior"] for request in transport.requests]
    assert (behaviours, transport.statuses) == (["error", "error", "drop_block", "drop_block"], [200, 400, 200, 200])
    assert transport.list_sent_signatures() == [fresh]


@on_every_platform
def test_thinking_is_stripped_permanently_if_a_gateway_removes_the_beta(chat_factory, transport, platform):
    def remove_betas(body, headers):
        body.pop("anthropic_beta", None)
        headers.pop("anthropic-beta", None)

    def remove_betas_and_edit(body, headers):
        remove_betas(body, headers)
        body["messages"][2] = make_user_message("Edited.")

    chat = chat_factory(platform)
    transport.edit_request = remove_betas
    first = chat.send("One.").content[0].signature
    chat.send("Two.")
    transport.edit_request = remove_betas_and_edit
    third = chat.send("Three.").content[0].signature
    chat.send("Four.")
    assert (transport.statuses, transport.list_sent_signatures()) == ([400, 200, 200, 400, 200, 200], [first, third])
    assert chat.dropped == {PREFIX_MISMATCH: 1}


def test_thinking_is_stripped_if_thinking_is_disabled(chat_factory, transport):
    chat = chat_factory(model="claude-haiku-5-5")
    chat.send("One.")
    transport.edit_request = rewrite_system
    chat.send("Two.", thinking={"type": "disabled"})
    assert (transport.statuses, transport.list_sent_signatures()) == ([200, 400, 200], [])


def test_a_second_refusal_is_raised_and_the_next_request_strips(chat_factory, transport):
    def rewrite_system_and_remove_thinking(body, headers):
        rewrite_system(body, headers)
        del body["thinking"]

    chat = chat_factory()
    chat.send("One.")
    transport.edit_request = rewrite_system_and_remove_thinking
    with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
        chat.send("Two.")
    chat.send("Two.")
    assert transport.statuses == [200, 400, 400, 400, 200]


def test_on_drop_exception_does_not_lose_the_reply(chat_factory, transport):
    chat = chat_factory(on_drop=lambda drops: 1 / 0)
    chat.send("One.")
    transport.edit_request = rewrite_system
    chat.send("Two.")
    assert len(chat.messages) == 4


def test_async_conversation_runs_streams_compacts_and_recovers(url, journal_path, conversation):
    calls = []

    @anthropic.beta_async_tool
    async def book(seat: str) -> str:
        calls.append(seat)
        return "Booked."

    async def run_conversation(client):
        imported = conversation.run_turns("thinking,text").messages
        options = {"model": "claude-fable-5-1", "tools": [book, search], "messages": imported}
        async with AsyncConversation.create(journal_path, client=client, **options) as chat:
            await chat.run(max_rounds=1, extra_headers={"thinkbind-shape": "thinking,tool_use"})
            assert (len(calls), chat.dropped) == (1, {PREFIX_MISMATCH: 1})
            chat.remove_tool("book")
            await chat.run(max_rounds=1, extra_headers={"thinkbind-shape": "thinking,tool_use"})
            assert chat.messages[-2]["content"][0]["content"] == "Three trains a day."
            future = chat.compact_in_background()
            async with chat.stream("And then?") as stream:
                assert "Simulated" in "".join([text async for text in stream.text_stream])
            await future
            await chat.send("Go on.", max_tokens=64_000)
            assert list_block_types(chat.messages[0]) == ["compaction"]
            assert await chat.compact(keep=1)
        chat = AsyncConversation.open(journal_path, client=client)
        assert (await chat.send("Last.")).input_transformations == []
        await client.close()

    asyncio.run(run_conversation(anthropic.AsyncAnthropic(base_url=url, api_key="test-key")))


def test_sync_client_is_rejected_by_async_conversation(transport):
    with pytest.raises(ThinkbindError, match="AsyncAnthropic"):
        AsyncConversation.create(client=transport.create_client(), model="claude-fable-5-1")


@pytest.mark.parametrize("client_class", [anthropic.AsyncAnthropic, httpx2.Client, object])
def test_conversation_rejects_anything_but_a_sync_sdk_client(client_class):
    client = client_class(api_key="test-key") if client_class is anthropic.AsyncAnthropic else client_class()
    with pytest.raises(ThinkbindError, match="must be a sync SDK client"):
        Conversation.create(client=client, model="claude-fable-5-1")
