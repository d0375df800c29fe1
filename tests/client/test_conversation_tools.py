"""The tool loop: running each call once, approval, streaming, results, forks, and the tools passed to `open`."""

import asyncio
import datetime
import json
import os

import anthropic
import pytest
from support import make_text_block, make_tool

from thinkbind import AsyncConversation, ThinkbindError

ONE_CALL = "thinking,tool_use"
TWO_CALLS = "thinking,tool_use,tool_use"


def raise_disk_full(descriptor):
    raise OSError(28, "No space left on device")


def run_async_chat(url, scenario, tools):
    """Await `scenario` with an `AsyncConversation` whose every reply calls the first of `tools` twice."""

    async def run_scenario():
        headers = {"thinkbind-shape": TWO_CALLS}
        async with anthropic.AsyncAnthropic(base_url=url, api_key="test-key", default_headers=headers) as client:
            await scenario(AsyncConversation.create(client=client, model="claude-fable-5-1", tools=tools))

    asyncio.run(run_scenario())


@pytest.mark.parametrize("reopens", [False, True])
def test_tool_runs_once_if_the_disk_fills_while_it_runs(chat_factory, journal_opener, transport, reopens):
    runs = []

    def book(seat: str) -> str:
        runs.append(seat)
        patch.setattr(os, "fsync", raise_disk_full)
        return "Booked."

    transport.shape = ONE_CALL
    chat = chat_factory(tools=[anthropic.beta_tool(book)])
    with pytest.MonkeyPatch.context() as patch:
        with pytest.raises(ThinkbindError, match="No space left"):
            chat.run("Book.")
        if reopens:
            chat.close()
    transport.shape = "thinking,text"
    (journal_opener(tools=[book]) if reopens else chat).run()
    [result] = transport.list_sent_results()
    assert len(runs) == 1
    assert ("may or may not have run" if reopens else "Booked.") in result["content"]


def test_interrupted_tool_is_not_run_again(chat_factory, journal_opener, transport):
    runs = []

    def book(seat: str) -> str:
        runs.append(seat)
        if len(runs) == 1:
            raise KeyboardInterrupt
        return "Booked."

    transport.shape = TWO_CALLS
    with chat_factory(tools=[book]) as chat, pytest.raises(KeyboardInterrupt):
        chat.run("Book.")
    journal_opener(tools=[book]).run(max_rounds=0)
    assert len(runs) == 2
    assert [result.get("is_error") for result in transport.list_sent_results()] == [True, None]


@pytest.mark.parametrize(
    ("output", "expected_content"),
    [
        ({"city": "京都", "on": datetime.date(2027, 1, 2)}, '{"city": "京都", "on": "2027-01-02"}'),
        ([{"type": "file", "name": "a"}], '[{"type": "file", "name": "a"}]'),
        ([{"type": "text", "size": 1}], '[{"type": "text", "size": 1}]'),
        (["a", "b"], '["a", "b"]'),
        (3, "3"),
        (None, None),
        ([make_text_block("At one."), make_text_block("")], [make_text_block("At one.")]),
    ],
)
def test_plain_function_is_a_tool_and_may_return_data(chat_factory, transport, output, expected_content):
    def search(query: str):
        """Search the timetable."""
        return output

    transport.shape = ONE_CALL
    chat_factory(tools=[search]).run("Find a train.", max_rounds=1)
    [tool] = transport.last_request["tools"]
    assert (tool["description"], tool["input_schema"]["required"]) == ("Search the timetable.", ["query"])
    assert transport.list_sent_results()[0]["content"] == expected_content


def test_lambda_is_rejected_as_a_tool(chat_factory):
    with pytest.raises(ThinkbindError, match="pass a named function"):
        chat_factory(tools=[lambda: "Done."])


@pytest.mark.parametrize(
    ("decision", "expected_text"), [(True, "Booked."), (False, "did not approve"), ("Too dear.", "Reason: Too dear.")]
)
def test_streamed_loop_asks_for_approval(chat_factory, transport, decision, expected_text):
    runs = []
    texts = []
    events = []

    def book(seat: str) -> str:
        runs.append(seat)
        return "Booked."

    def approve_call(call):
        assert (call["name"], list(call["input"]), len(texts) > 0) == ("book", ["seat"], True)
        transport.shape = "thinking,text"
        return decision

    transport.shape = "thinking,text,tool_use"
    chat = chat_factory(tools=[book])
    reply = chat.run("Book.", approve=approve_call, on_text=texts.append, on_event=events.append)
    assert "".join(texts) == chat.messages[1]["content"][1]["text"] + reply.content[-1].text
    assert [event.type for event in events].count("message_stop") == 2
    assert len(runs) == (decision is True)
    assert expected_text in transport.list_sent_results()[0]["content"]


def test_async_approval_hook_is_rejected_by_the_sync_loop(chat_factory, transport):
    def book(seat: str) -> str:
        return "Booked."

    async def deny_call(call):
        return False

    transport.shape = ONE_CALL
    chat = chat_factory(tools=[book])
    with pytest.raises(ThinkbindError, match="AsyncConversation"):
        chat.run("Book.", approve=deny_call)
    assert len(chat.pending_calls) == 1


@pytest.mark.parametrize(("concurrent", "expected_steps"), [(True, "++--"), (False, "+-+-")])
def test_async_tools_run_concurrently_in_a_streamed_loop(url, concurrent, expected_steps):
    steps = []
    events = []

    async def book(seat: str) -> dict:
        steps.append("+")
        await asyncio.sleep(0)
        steps.append("-")
        return {"booked": True}

    async def approve_call(call):
        return True

    async def run_loop(chat):
        await chat.run("Book.", max_rounds=1, approve=approve_call, on_event=events.append, concurrent=concurrent)
        assert [block["content"] for block in chat.messages[2]["content"]] == ['{"booked": true}'] * 2

    run_async_chat(url, run_loop, [book])
    assert "".join(steps) == expected_steps
    assert [event.type for event in events].count("message_stop") == 2


def test_cancelled_async_tools_are_not_run_again(url):
    runs = []

    async def book(seat: str) -> str:
        runs.append(seat)
        await asyncio.Event().wait()

    async def cancel_and_resume(chat):
        await chat.send("Book.")
        task = asyncio.create_task(chat.run_tools())
        while len(runs) < 2:
            await asyncio.sleep(0)
        for operation in (chat.run_tools, chat.send):
            with pytest.raises(ThinkbindError, match="in progress"):
                await operation()
        task.cancel()
        await asyncio.wait([task])
        await chat.run(max_rounds=0)

    run_async_chat(url, cancel_and_resume, [book])
    assert len(runs) == 2


def test_fork_inside_a_tool_reports_no_interruption_and_reruns_nothing(chat_factory, transport):
    fork_results = []

    @anthropic.beta_tool
    def delegate(task: str) -> str:
        transport.shape = "thinking,text"
        forked = chat.fork()
        forked.run_tools()
        assert forked.send("Do the subtask.").input_transformations == []
        fork_results.append(transport.list_sent_results())
        return "Done."

    transport.shape = TWO_CALLS
    chat = chat_factory(tools=[delegate])
    chat.run("Delegate.")
    assert [[result["content"] == "Done." for result in results] for results in fork_results] == [
        [False, False],
        [True, False],
    ]
    assert not [word for word in ("interrupted", "is_error") if word in json.dumps(fork_results)]
    assert [result["content"] for result in transport.list_sent_results()] == ["Done."] * 2


def test_compaction_inside_one_turn_keeps_the_last_rounds_with_their_thinking(chat_factory, transport):
    def search(query: str) -> str:
        return "Three trains a day."

    transport.shape = ONE_CALL
    chat = chat_factory(tools=[search])
    chat.run("Find trains.", max_rounds=4)
    kept_signatures = [message["content"][0]["signature"] for message in chat.messages[-3::2]]
    assert not chat.compact(keep_rounds=5)
    assert chat.compact(keep_rounds=2)
    assert chat.run(max_rounds=0).input_transformations == []
    assert transport.last_request["messages"][0]["content"][0]["type"] == "compaction"
    assert transport.list_sent_signatures() == kept_signatures


@pytest.mark.parametrize("platform", ["anthropic", "bedrock"])
def test_loop_compacts_above_a_token_count(chat_factory, transport, platform):
    def read_log(service: str) -> str:
        return "A long log. " * 300

    transport.shape = "thinking,text,tool_use"
    chat = chat_factory(platform, tools=[read_log])
    chat.run("Read the logs.", max_rounds=12, compact_above=4000, keep_rounds=1)
    result_counts = [json.dumps(request).count('"tool_result"') for request in transport.requests]
    assert (set(transport.statuses), chat.dropped) == ({200}, {})
    assert 3 <= max(result_counts) <= 6
    assert 1 in result_counts[4:]


@pytest.mark.parametrize(
    ("mode", "expected_tools", "expected_change_count"),
    [
        ("append", ("search", "old", "new"), 2),
        ("replace", ("search", "book", "new"), 4),
        ("ignore", ("search", "old"), 0),
    ],
)
def test_open_applies_tool_changes(
    chat_factory, journal_opener, journal_path, transport, mode, expected_tools, expected_change_count
):
    with chat_factory(tools=[make_tool("search"), make_tool("old")]) as chat:
        chat.add_tool(make_tool("book"))
        chat.remove_tool("book")
        chat.update_context("hunter2")
        chat.forget("hunter2")  # the rewritten journal must remember the removal
        signature = chat.send("Plan.").content[0].signature
    tools = [make_tool("search", description="Version 2."), make_tool("book"), make_tool("new")]
    with journal_opener(tools=tools, **({} if mode == "append" else {"tool_changes": mode})) as chat:
        assert chat.send("Go on.").input_transformations == []
    changes = [block for message in transport.last_request["messages"][3:] for block in message["content"]]
    assert (chat.tools, len(changes)) == (expected_tools, expected_change_count)
    assert ("Version 2." in json.dumps(changes), transport.list_sent_signatures()) == (mode != "ignore", [signature])
    size_bytes = journal_path.stat().st_size
    journal_opener(tools=tools, tool_changes=mode).close()
    assert journal_path.stat().st_size == size_bytes


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"tool_changes": "all"}, "must be one of"), ({"tools": [{"type": "mcp_toolset"}]}, "without a name")],
)
def test_open_rejects_invalid_tool_changes_and_releases_the_journal(
    chat_factory, journal_opener, options, expected_message
):
    chat_factory().close()
    with pytest.raises(ThinkbindError, match=expected_message):
        journal_opener(**options)
    assert journal_opener().tools == ()
