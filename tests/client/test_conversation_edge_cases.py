"""`Conversation` with unusual replies, invalid arguments, interruptions, and every model."""

import asyncio
import json

import anthropic
import httpx2
import pytest
from support import make_text_block, make_tool

from thinkbind import AsyncConversation, Conversation, ThinkbindError
from thinkbind.protocol import sse

MODELS = """opus-5-6 sonnet-5-6 fable-5-2 mythos-5-2 fable-5-1 mythos-5-1 opus-5-5 sonnet-5-5 haiku-5-5 fable-5 mythos-5
mythos-preview opus-5 sonnet-5 opus-4-8 opus-4-7 opus-4-6 sonnet-4-6 haiku-4-5 future-9"""
USAGE = {"input_tokens": 1, "output_tokens": 1}
MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-fable-5-1", "usage": USAGE}


def make_reply_mock(content):
    return lambda _: httpx2.Response(200, json={**MESSAGE, "content": content, "stop_reason": "end_turn"})


def make_stream_mock(*events):
    all_events = [
        {"type": "message_start", "message": {**MESSAGE, "content": []}},
        *events,
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": USAGE},
        {"type": "message_stop"},
    ]
    return lambda _: httpx2.Response(
        200, content=map(sse.encode_event, all_events), headers={"content-type": "text/event-stream"}
    )


def iter_block_events(index, block, arguments, **stop):
    yield {"type": "content_block_start", "index": index, "content_block": block}
    yield {"type": "content_block_delta", "index": index, "delta": {"type": "input_json_delta", **arguments}}
    yield {"type": "content_block_stop", "index": index, **stop}


def list_tool_changes(request):
    blocks = (block for message in request["messages"] for block in message["content"])
    changes = (block for block in blocks if block["type"] in ("tool_addition", "tool_removal"))
    return [(change["type"], change["tool"].get("definition", change["tool"])["name"]) for change in changes]


def test_mutating_a_streamed_reply_does_not_edit_the_history(chat_factory, transport):
    chat = chat_factory(tools=[make_tool("search")])
    transport.shape = "thinking,tool_use"
    with chat.stream("Find a train.") as stream:
        stream.get_final_message().content[-1].input.pop("query")
    assert "query" in chat.pending_calls[0]["input"]


@pytest.mark.parametrize("method", ["stream", "send"])
def test_streamed_block_of_an_unknown_type_is_stored_complete(chat_factory, transport, method):
    chat = chat_factory(max_tokens=64_000)
    block = {"type": "hologram", "id": "h1", "input": {}, "depth": None}
    call = {"type": "tool_use", "id": "cut", "name": "search", "input": {}}
    transport.mock_response = make_stream_mock(
        *iter_block_events(0, block, {"partial_json": '{"of": "Kyoto"}'}),
        *iter_block_events(1, call, {"partial_json": '{"query": "Ky'}, incomplete=True),
    )
    if method == "send":
        chat.send("Show me.")
    else:
        with chat.stream("Show me."):
            pass
    assert chat.messages[-1]["content"] == ({**block, "input": {"of": "Kyoto"}},)


def test_large_max_tokens_accepts_a_non_streamed_response(chat_factory, transport):
    transport.mock_response = make_reply_mock([make_text_block("Hello.")])
    assert chat_factory(max_tokens=64_000).send("Hello.").content[0].text == "Hello."


@pytest.mark.parametrize("content", [None, "Hello.", [None], [{"text": "Hello."}], [{"type": "tool_use"}]])
def test_malformed_reply_does_not_corrupt_the_journal(chat_factory, transport, journal_path, content):
    transport.mock_response = make_reply_mock(content)
    with chat_factory() as chat, pytest.raises(ThinkbindError, match="the reply"):
        chat.send("Hello.")
    transport.mock_response = None
    assert Conversation.open(journal_path, client=transport.create_client()).send("Hello.").stop_reason == "end_turn"


@pytest.mark.parametrize(
    "option",
    [
        {"thinking": "adaptive"},
        {"thinking": {"type": "adaptive", "block_binding": "error"}},
        {"betas": "one-beta"},
        {"betas": [1]},
        {"max_tokens": "500"},
        {"output_config": "low"},
        {"context_management": [{"type": "compact_20260112"}]},
        {"context_management": {"edits": ["compact"]}},
        {"extra_body": 5},
        {"extra_headers": "x"},
    ],
    ids=str,
)
def test_mistyped_parameter_raises_and_is_not_stored(chat_factory, option):
    chat = chat_factory()
    with pytest.raises(ThinkbindError, match=next(iter(option))):
        chat.configure(**option)
    assert chat.send("Hello.").stop_reason == "end_turn"


@pytest.mark.parametrize("header_source", ["extra_headers", "default_headers"])
def test_header_betas_are_merged_with_required_betas(transport, header_source):
    headers = {"Anthropic-Beta": "mine-1, mine-2"}
    client = (
        transport.create_client().with_options(default_headers=headers)
        if header_source == "default_headers"
        else transport.create_client()
    )
    chat = Conversation.create(client=client, model="claude-fable-5-1")
    chat.remind("Be brief.")
    chat.send("Hello.", extra_headers=headers if header_source == "extra_headers" else None)
    assert transport.statuses == [200]
    assert {"mine-1", "mine-2"} <= {beta.strip() for beta in transport.betas[-1]}


def test_summary_max_tokens_exceeds_the_thinking_budget(chat_factory, transport):
    chat = chat_factory(
        model="claude-haiku-4-5", max_tokens=32_000, thinking={"type": "enabled", "budget_tokens": 20_000}
    )
    chat.send("Hello.")
    assert chat.compact()
    assert transport.last_request["max_tokens"] > 20_000


@pytest.fixture
def compacted_chat(chat_factory):
    """A conversation whose tool changes exist only in a signed summary."""
    chat = chat_factory(tools=[make_tool("search"), make_tool("book")])
    chat.add_tool(make_tool("new"))
    chat.remove_tool("book")
    chat.send("The password is hunter2.")
    chat.compact()
    return chat


def test_forget_keeps_the_tool_changes_of_a_summary(compacted_chat, transport):
    compacted_chat.remove_tool("new")
    compacted_chat.send("Go on.")
    compacted_chat.forget("hunter2")
    compacted_chat.send("Go on.")
    assert set(transport.statuses) == {200}
    assert list_tool_changes(transport.last_request)[-1] == ("tool_removal", "new")
    assert ("tool_removal", "book") in list_tool_changes(transport.last_request)


def test_forget_directly_after_compaction_restates_tool_changes(compacted_chat, transport):
    compacted_chat.forget("hunter2")
    compacted_chat.send("Go on.")
    assert sorted(list_tool_changes(transport.last_request)) == [("tool_addition", "new"), ("tool_removal", "book")]


def test_removed_tool_stays_removed_on_a_platform_without_signed_summaries(compacted_chat, transport, journal_path):
    compacted_chat.close()
    chat = Conversation.open(journal_path, client=transport.create_client("bedrock"))
    for _ in range(2):
        chat.send("Go on.")
        assert transport.last_request["tools"] == [make_tool("search"), make_tool("new")]
        assert list_tool_changes(transport.last_request) == []
    assert set(transport.statuses) == {200}
    assert not chat.dropped


@pytest.mark.parametrize("model", MODELS.split())
def test_every_model_accepts_every_operation(chat_factory, transport, model):
    chat = chat_factory(path=None, tools=[make_tool("search"), make_tool("book")])
    chat.send("Hello.")
    chat.switch_model(f"claude-{model}")
    chat.instruct("Speak French.")
    chat.remind("Be brief.")
    chat.set_effort("low")
    chat.remove_tool("book")
    chat.add_tool(make_tool("new"))
    chat.compact_at(50_000)
    chat.send("Go on.")
    assert "Be brief." in json.dumps(transport.last_request)
    chat.compact(keep=1)
    chat.send("Go on.")
    assert "Speak French." in json.dumps(transport.last_request)
    chat.switch_model("claude-fable-5-1")
    chat.send("Go on.")
    assert set(transport.statuses) == {200}
    assert not chat.dropped["prefix_binding_mismatch"]


def test_missing_directory_error_names_the_path(chat_factory, tmp_path):
    with pytest.raises(ThinkbindError, match=r"nowhere/chat\.jsonl: No such file"):
        chat_factory(path=tmp_path / "nowhere/chat.jsonl")


def test_interrupt_after_a_write_leaves_a_valid_journal(chat_factory, transport, journal_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with chat_factory() as chat:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("thinkbind.journal.state.JournalState.apply_event", raise_interrupt)
            chat.send("One.")
        chat.send("Two.")
    assert Conversation.open(journal_path, client=transport.create_client()).messages == chat.messages


@pytest.mark.parametrize("platform", ["bedrock", "vertex"])
def test_cancelled_stream_on_an_async_platform_client_keeps_the_user_message(url, platform):
    async def read_and_cancel(chat):
        async with chat.stream("Never mind.") as stream:
            async for _ in stream:
                asyncio.current_task().cancel()
                await asyncio.sleep(0)

    async def run_conversation():
        if platform == "bedrock":
            client = anthropic.AsyncAnthropicBedrock(base_url=url, api_key="test-key", aws_region="us-east-1")
        else:
            client = anthropic.AsyncAnthropicVertex(base_url=f"{url}/v1", region="r", project_id="p", access_token="t")
        async with client, AsyncConversation.create(client=client, model="claude-fable-5-1") as chat:
            async with chat.stream("Hello."):
                pass
            with pytest.raises(asyncio.CancelledError):
                await asyncio.create_task(read_and_cancel(chat))
            await chat.send("Go on.", max_tokens=64_000)
            user_texts = [message["content"][0]["text"] for message in chat.messages if message["role"] == "user"]
            assert user_texts == ["Hello.", "Never mind.", "Go on."]
            assert await chat.compact(keep=1)
            assert not chat.dropped

    asyncio.run(run_conversation())
