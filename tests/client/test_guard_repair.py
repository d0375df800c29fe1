"""Tests `Guard(repair=True)` against the real server."""

import asyncio

import anthropic
import pytest
from client.guard_driver import MODEL, ChatDriver, list_thinking_blocks, remove_betas
from support import make_tool

from thinkbind import BrokenThinkingError, Guard
from thinkbind.errors import ThinkbindError
from thinkbind.rewrite.fallback import FallbackReason


def assert_no_loss(guard):
    counts = guard.counts
    assert (counts.edits, counts.recoveries, counts.dropped_blocks, counts.faults) == (0, 0, 0, 0)
    assert not guard.repairs.fallbacks


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("platform", ["anthropic", "bedrock", "vertex"])
def test_edits_are_repaired_on_each_platform(url, platform, streamed):
    guard = Guard(repair=True)
    chat = ChatDriver(url, guard, platform=platform, streamed=streamed, tools=[make_tool("search")])
    chat.fields["extra_headers"] = {"thinkbind-shape": "thinking,text"}
    chat.send_turn().send_turn(system="You plan cruises.")
    chat.send_turn(**{"system": "You plan hikes."} if platform == "bedrock" else {"tools": [make_tool("pay")]})
    assert chat.recorder.statuses == [200] * 3
    assert chat.recorder.bodies[-1]["system"][0]["text"] == "You plan trips."
    assert (guard.repairs.repaired_requests, guard.repairs.kept_blocks) == (2, 3)
    assert_no_loss(guard)


def test_async_client_gets_the_header(url):
    async def run_conversation():
        messages = []
        async with anthropic.AsyncAnthropic(base_url=url, api_key="key", middleware=[Guard(repair=True)]) as client:
            for hour in (9, 10):
                messages.append({"role": "user", "content": "Go on."})
                create = client.messages.with_raw_response.create
                response = await create(model=MODEL, max_tokens=999, system=f"It is {hour}.", messages=messages)
                messages.append({"role": "assistant", "content": (await response.parse()).content})
        return response.headers["thinkbind-repair"]

    assert asyncio.run(run_conversation()) == "repaired=system"


def test_state_file_survives_a_restart_and_is_encrypted(url, tmp_path):
    chat = None
    for hour in (9, 10, 11):
        guard = Guard(repair=True, state=tmp_path / "state.db")
        previous = chat
        chat = ChatDriver(url, guard, system=f"The launch is at {hour}.")
        chat.copy_history(previous or chat).send_turn()
        assert chat.recorder.statuses == [200]
        assert_no_loss(guard)
    assert not any(b"launch" in path.read_bytes() for path in tmp_path.glob("state.db*"))


def test_state_is_private_to_an_api_key(url):
    guard = Guard(repair=True)
    chat = ChatDriver(url, guard, system="The launch is on Friday.").send_turn()
    other = ChatDriver(url, guard, key="other-key").copy_history(chat).send_turn()
    assert "Friday" not in str(other.recorder.bodies)


def test_unrepairable_edit_is_reported_and_needs_no_retry(url):
    findings = []
    guard = Guard(repair=True, on_edit=findings.append)
    chat = ChatDriver(url, guard).send_turn("First.").send_turn()
    chat.messages[0] = {"role": "user", "content": "Changed."}
    chat.send_turn()
    assert (chat.recorder.statuses, [finding.cause for finding in findings]) == ([200] * 3, ["first_message_rewritten"])
    assert guard.repairs.fallbacks == {FallbackReason.USER_TEXT_EDITED: 1}


def test_strict_mode_raises_only_for_what_repair_cannot_fix(url):
    chat = ChatDriver(url, Guard(repair_user_text=True, strict=True)).send_turn("First.").send_turn(system="Other.")
    chat.messages[0] = {"role": "user", "content": "Changed."}
    chat.send_turn()
    del chat.messages[:2]
    with pytest.raises(BrokenThinkingError):
        chat.send_turn()


def test_gateway_without_betas_ends_in_stripped_thinking(url):
    guard = Guard(repair=True)
    chat = ChatDriver(url, guard, remove_betas, extra_headers={"thinkbind-shape": "thinking,text"})
    chat.send_turn().send_turn(tools=[make_tool("pay")])
    assert not list_thinking_blocks(chat.recorder.bodies[-1])
    request_count = len(chat.recorder.statuses)
    chat.send_turn()
    assert (chat.recorder.statuses[request_count:], guard.counts.faults) == ([200], 0)


def test_stream_that_the_caller_abandons_still_has_state(url):
    guard = Guard(repair=True)
    chat = ChatDriver(url, guard, extra_headers={"thinkbind-shape": "thinking,text"})
    chat.messages = [{"role": "user", "content": "Hello."}]
    with chat.client.messages.stream(messages=chat.messages, **chat.fields) as stream:
        block = next(event.content_block for event in stream if event.type == "content_block_stop")
    chat.messages.append({"role": "assistant", "content": [block.to_dict(), {"type": "text", "text": "Stopped."}]})
    chat.send_turn(system="You plan cruises.")
    assert_no_loss(guard)


def test_invalid_state_options_are_errors(tmp_path):
    with pytest.raises(ThinkbindError, match="no effect without"):
        Guard(state=tmp_path / "state.db")
    with pytest.raises(ThinkbindError, match="existing directory"):
        Guard(repair=True, state=tmp_path / "missing/state.db")
