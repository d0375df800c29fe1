import asyncio
import gc
import gzip
import logging
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import pytest
from client.guard_driver import CLIENTS, MODEL, ChatDriver, list_thinking_blocks, remove_betas
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BINDING_BETA, make_tool

from thinkbind import ThinkbindError
from thinkbind.analysis.ledger import AnalyzedExchange
from thinkbind.client.guard import BrokenThinkingError, Guard


@pytest.fixture
def edits():
    return []


@pytest.fixture
def recoveries():
    return []


@pytest.fixture
def guard(edits, recoveries):
    guard = Guard(on_edit=edits.append, on_recovery=recoveries.append)
    yield guard
    assert guard.counts.faults == 0


def test_append_only_conversation_is_sent_unchanged_and_logs_nothing(url, guard, caplog):
    caplog.set_level(logging.INFO, "thinkbind")
    chat = ChatDriver(url, guard).send_turn().send_turn().send_turn()
    assert (guard.counts.requests, guard.counts.edits, caplog.text) == (3, 0, "")
    assert chat.recorder.betas == [None] * 3
    assert set(chat.recorder.bodies[-1]) == {"model", "max_tokens", "system", "messages"}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("platform", CLIENTS)
def test_edit_is_reported_and_recovered_once(url, guard, edits, recoveries, platform, streamed):
    chat = (
        ChatDriver(url, guard, platform=platform, streamed=streamed)
        .send_turn()
        .send_turn(system="You plan meals.")
        .send_turn()
        .send_turn()
    )
    assert chat.recorder.statuses == [200, 400, 200, 200, 200]
    assert [(edit.cause, edit.origin) for edit in edits] == [("system_rerendered", 0)]
    assert [recovery[:3] for recovery in recoveries] == [("drop_block", "messages.1.content.0", "system_rerendered")]
    assert (guard.counts.edits, guard.counts.recoveries, guard.counts.dropped_blocks) == (1, 1, 3)


@pytest.mark.parametrize("streamed", [False, True])
def test_async_client_reports_and_recovers(url, guard, edits, streamed):
    async def run_conversation(client, name):
        messages = []
        for system in ("One.", "Two.", "Two."):
            messages.append({"role": "user", "content": f"I am {name}."})
            fields = {"model": MODEL, "max_tokens": 2000, "system": system, "messages": messages}
            if streamed:
                async with client.messages.stream(**fields) as stream:
                    reply = await stream.get_final_message()
            else:
                reply = await client.messages.create(**fields)
            messages.append({"role": "assistant", "content": reply.content})

    async def run_conversations():
        async with anthropic.AsyncAnthropic(base_url=url, api_key="test-key", middleware=[guard]) as client:
            await asyncio.gather(*(run_conversation(client, name) for name in "abc"))

    asyncio.run(run_conversations())
    assert [(edit.cause, edit.caller.split()[-1]) for edit in edits] == [("system_rerendered", "run_conversation")] * 3
    assert (guard.counts.requests, guard.counts.recoveries, guard.counts.dropped_blocks) == (12, 3, 6)


def test_log_has_the_call_site_and_no_conversation_text(url, guard, caplog):
    caplog.set_level(logging.DEBUG, "thinkbind")
    ChatDriver(url, guard, system="SECRET one").send_turn("SECRET words").send_turn(system="SECRET two")
    edit, recovery = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert edit.startswith("error[system_rerendered]")
    assert '"drop_block"' in recovery
    assert all("guard_driver.py:" in line and " in send_turn" in line for line in (edit, recovery))
    assert "SECRET" not in caplog.text
    assert "test-key" not in caplog.text


def test_edit_is_reported_on_a_legacy_account_without_a_400(url, guard, edits):
    chat = ChatDriver(url, guard, key="legacy-key").send_turn().send_turn(system="Another.").send_turn()
    assert chat.recorder.statuses == [200] * 3
    assert [edit.effect for edit in edits] == ["refused_on_new_accounts"]


def test_only_the_refused_conversation_is_patched(url, guard, edits):
    first = ChatDriver(url, guard).send_turn()
    second = ChatDriver(url, guard).send_turn()
    first.send_turn(system="Another.")
    assert "thinking" not in second.send_turn().recorder.bodies[-1]
    assert second.send_turn(system="Another.").recorder.statuses == [200, 200, 400, 200]
    assert len(edits) == 2  # although both start with the same message


def test_drop_block_persists_after_the_refused_block_is_trimmed(url, guard):
    chat = ChatDriver(url, guard).send_turn()
    for number in range(4):
        chat.send_turn(f"Number {number}.", system=f"It is {number} o'clock.")
        chat.messages = chat.messages[-2:]
    assert chat.recorder.statuses.count(400) == 1


def test_recovery_keeps_the_users_betas_and_thinking_settings(url, guard):
    thinking = {"type": "adaptive", "display": "summarized", "block_binding": {"prefix_mismatch_behavior": "error"}}
    headers = {"Anthropic-Beta": f"zeta, {BINDING_BETA}"}
    chat = ChatDriver(url, guard, thinking=thinking, extra_headers=headers).send_turn().send_turn(system="Another.")
    assert chat.recorder.betas[-1] == f"{BINDING_BETA},zeta"
    assert chat.recorder.bodies[-1]["thinking"] == thinking | {
        "block_binding": {"prefix_mismatch_behavior": "drop_block"}
    }
    assert thinking["block_binding"] == {"prefix_mismatch_behavior": "error"}


def test_thinking_is_stripped_permanently_if_thinking_is_disabled(url, guard, recoveries):
    chat = ChatDriver(url, guard, model="claude-haiku-5-5").send_turn().send_turn()
    chat.messages[2] = {"role": "user", "content": "Rewritten."}
    chat.send_turn(thinking={"type": "disabled"}).send_turn(thinking={"type": "adaptive"}).send_turn()
    assert chat.recorder.statuses == [200, 200, 400, 200, 200, 200]
    assert [recovery.method for recovery in recoveries] == ["strip"]
    first, second = (chat.messages[index]["content"][0].signature for index in (1, 3))
    sent = [block.get("signature") for block in list_thinking_blocks(chat.recorder.bodies[-1])]
    assert first in sent
    assert second not in sent


def test_thinking_is_stripped_behind_a_gateway_that_lacks_the_beta(url, guard, recoveries):
    chat = (
        ChatDriver(url, guard, remove_betas).send_turn().send_turn(system="Two.").send_turn().send_turn(system="Three.")
    )
    assert chat.recorder.statuses == [200, 400, 400, 200, 200, 400, 200]
    assert [recovery.method for recovery in recoveries] == ["drop_block", "strip", "strip"]


def test_invalid_signature_error_reaches_the_caller(url, guard):
    chat = ChatDriver(url, guard).send_turn()
    chat.messages[1]["content"][0].signature += "x"
    with pytest.raises(anthropic.BadRequestError, match="Invalid `signature`"):
        chat.send_turn()
    assert chat.recorder.statuses == [200, 400]


def test_second_binding_error_reaches_the_caller(url, guard):
    def remove_thinking_parameter(request, call_next):
        body = {field: value for field, value in request.json.items() if field != "thinking"}
        return call_next(request.copy(body=body))

    chat = ChatDriver(url, guard, remove_thinking_parameter).send_turn()
    with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
        chat.send_turn(system="Another.")
    assert chat.recorder.statuses == [200, 400, 400]


def test_count_tokens_recovers(url, guard):
    chat = ChatDriver(url, guard).send_turn()
    messages = [*chat.messages, {"role": "user", "content": "More."}]
    assert chat.client.messages.count_tokens(model=MODEL, system="Another.", messages=messages).input_tokens
    assert chat.recorder.statuses == [200, 400, 200]


def test_thread_continuation_keeps_drop_block(url, guard, edits):
    @anthropic.beta_tool
    def search(query: str) -> str:
        """Searches."""
        return "Nothing."

    chat = ChatDriver(url, guard).send_turn()
    messages = [*chat.messages, {"role": "user", "content": "Search."}]
    chat.client.beta.messages.tool_runner(
        **chat.fields,
        tools=[search],
        messages=messages,
        max_iterations=3,
        extra_headers={"thinkbind-shape": "thinking,tool_use"},
    ).until_done()
    assert [body["thread"]["type"] for body in chat.recorder.bodies[1:]] == ["create", "create", "continue", "continue"]
    assert chat.recorder.statuses == [200, 400, 200, 200, 200]
    assert [edit.cause for edit in edits] == ["tool_set_changed"]
    assert guard.counts.dropped_blocks == 3


def test_strict_raises_on_every_repeat_and_sends_nothing(url):
    chat = ChatDriver(url, Guard(strict=True)).send_turn()
    for _ in range(3):
        with pytest.raises(
            BrokenThinkingError, match=r"(?s)error\[tool_set_changed\].*guard_driver.py:\d+ in send_turn"
        ):
            chat.send_turn(tools=[make_tool("search")])
    assert chat.send_turn(tools=[]).recorder.statuses == [200, 200]


@pytest.mark.parametrize(("before", "after"), [(1, True), (2**70, 2**70 + 1)])
def test_in_place_edit_of_an_early_tool_input_is_detected(url, before, after):
    chat = ChatDriver(url, Guard(strict=True))
    arguments = {"limit": before}
    chat.messages = [
        {"role": "user", "content": "Search."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call", "name": "search", "input": arguments}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call"}]},
    ]
    for number in range(20):
        chat.send_turn(f"Number {number}.")
    arguments["limit"] = after
    with pytest.raises(BrokenThinkingError, match=r"messages\.1\.content\.0"):
        chat.send_turn()


def test_strict_passes_on_the_400_for_untraced_blocks(url):
    chat = ChatDriver(url, Guard(strict=True)).copy_history(ChatDriver(url).send_turn())
    with pytest.raises(anthropic.BadRequestError):
        chat.send_turn(system="Wrong.")
    assert chat.send_turn(system="You plan trips.").send_turn().recorder.statuses == [400, 200, 200]


def test_strict_allows_a_request_that_sets_drop_block(url):
    guard = Guard(strict=True)
    thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    ChatDriver(url, guard, thinking=thinking, extra_headers={"anthropic-beta": BINDING_BETA}).send_turn().send_turn(
        system="Another."
    )
    assert (guard.counts.edits, guard.counts.dropped_blocks) == (1, 1)


def test_switching_to_an_older_model_and_back_is_not_an_edit(url):
    guard = Guard(strict=True)
    chat = ChatDriver(url, guard).send_turn().send_turn(model="claude-opus-4-8", system="Folded in.")
    assert chat.send_turn(model=MODEL, system="You plan trips.").recorder.statuses == [200] * 3
    assert guard.counts.edits == 0


def test_resumed_conversation_is_not_confused_with_another(url, guard, edits):
    ChatDriver(url, guard, system="Somebody else's.").send_turn("Hello.")
    resumed = ChatDriver(url, guard).copy_history(ChatDriver(url).send_turn("Saved last week.")).send_turn().send_turn()
    assert not edits
    resumed.send_turn(system="Another.")
    assert [edit.cause for edit in edits] == ["system_rerendered"]


def test_conversation_edited_before_a_restart_recovers(url, guard, edits, recoveries):
    chat = (
        ChatDriver(url, guard)
        .copy_history(ChatDriver(url).send_turn())
        .send_turn(system="Another.")
        .send_turn()
        .send_turn()
    )
    assert chat.recorder.statuses == [400, 200, 200, 200]
    assert ([recovery.cause for recovery in recoveries], edits) == (["system_rerendered"], [])


def test_reply_is_recorded_at_message_stop(url, guard, edits):
    chat = ChatDriver(url, guard).send_turn()
    with chat.client.messages.stream(messages=[{"role": "user", "content": "Hello."}], **chat.fields) as stream:
        reply = next(event.message for event in stream if event.type == "message_stop")
    chat.messages = [{"role": "user", "content": "Rewritten."}, {"role": "assistant", "content": reply.content}]
    chat.send_turn()
    assert [edit.cause for edit in edits] == ["first_message_rewritten"]


def test_gzip_stream_in_one_byte_chunks_is_recorded(url, guard, edits):
    def compress_response(request):
        response = httpx2.HTTPTransport().handle_request(request)
        data = gzip.compress(response.read())
        headers = {"content-type": response.headers["content-type"], "content-encoding": "gzip"}
        return httpx2.Response(response.status_code, headers=headers, content=(bytes([byte]) for byte in data))

    chat = ChatDriver(url, guard, streamed=True)
    chat.client = chat.client.with_options(http_client=httpx2.Client(transport=httpx2.MockTransport(compress_response)))
    assert chat.send_turn().send_turn(system="Another.").recorder.statuses == [200, 400, 200]
    assert len(edits) == 1


def test_raw_responses_are_analyzed_and_other_routes_ignored(url, guard):
    client = ChatDriver(url, guard).client
    fields = {"model": MODEL, "max_tokens": 2000}
    messages = [{"role": "user", "content": type("Text", (str,), {})("Hello.")}]
    with client.messages.with_streaming_response.create(messages=messages, **fields) as response:
        messages += [{"role": "assistant", "content": response.parse().content}, {"role": "user", "content": "More."}]
    assert client.messages.with_raw_response.create(messages=messages, system="New.", **fields).status_code == 200
    assert client.models.list().data
    assert (guard.counts.requests, guard.counts.edits) == (3, 1)


def test_client_copies_and_parse_are_analyzed(url, guard):
    client = ChatDriver(url, guard).client.with_options(timeout=30)
    fields = {"model": MODEL, "max_tokens": 2000}
    messages = [{"role": "user", "content": "Hello."}]
    reply = client.messages.parse(messages=messages, **fields)
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "More."}]
    client.beta.messages.parse(messages=messages, **fields)
    assert guard.counts.edits == 0
    assert client.messages.parse(messages=messages, system="New.", **fields).stop_reason == "end_turn"
    assert (guard.counts.requests, guard.counts.edits, guard.counts.recoveries, guard.counts.faults) == (4, 1, 1, 0)


@pytest.mark.parametrize("index", [0, 63, 64, 127, 128, 130, 132])
def test_in_place_edit_is_detected_on_both_sides_of_each_checkpoint(url, index):
    chat = ChatDriver(url, Guard(strict=True))
    for number in range(67):
        chat.send_turn(f"Number {number}.")
    content = chat.messages[index]["content"]
    chat.messages[index]["content"] = "Changed." if isinstance(content, str) else content[:1]
    with pytest.raises(BrokenThinkingError):
        chat.send_turn()


def test_moving_cache_control_is_not_an_edit_and_hides_none(url):
    chat = ChatDriver(url, Guard(strict=True))
    for number in range(70):
        marked = {"type": "text", "text": f"Number {number}.", "cache_control": {"type": "ephemeral"}}
        chat.send_turn([marked])
        del marked["cache_control"]
    chat.messages[4]["content"][0]["text"] = "Changed."
    with pytest.raises(BrokenThinkingError, match=r"messages\.4\.content\.0"):
        chat.send_turn()


def test_extra_body_is_analyzed_and_patched(url, guard):
    chat = ChatDriver(url, guard).send_turn(extra_body={"system": "One.", "thinking": {"type": "adaptive"}})
    chat.send_turn(extra_body={"system": "Two.", "thinking": {"type": "adaptive"}}).send_turn()
    assert chat.recorder.statuses == [200, 400, 200, 200]
    assert (guard.counts.edits, guard.counts.faults) == (1, 0)


def test_streamed_response_has_no_reference_cycle(url, guard):
    client = ChatDriver(url, guard).client
    messages = [{"role": "user", "content": "Hello."}]
    with client.messages.stream(model=MODEL, max_tokens=2000, messages=messages) as stream:
        stream.until_done()
        assert not {"iter_bytes", "aiter_bytes"} & vars(stream.response).keys()


def test_threads_share_one_guard(url, guard, edits):
    def run_conversation(number):
        chat = ChatDriver(url, guard, streamed=number % 3 == 0).send_turn().send_turn()
        return (
            chat.send_turn(system="Another." if number % 2 else "You plan trips.")
            .send_turn()
            .recorder.statuses.count(400)
        )

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run_conversation, range(16))) == [0, 1] * 8
    assert (len(edits), guard.counts.recoveries, guard.counts.requests) == (8, 8, 72)


def test_callback_exception_does_not_fail_the_request(url, caplog):
    def raise_error(_):
        raise ValueError("SECRET")

    guard = Guard(on_edit=raise_error, on_recovery=raise_error)
    assert ChatDriver(url, guard).send_turn().send_turn(system="Another.").recorder.statuses == [200, 400, 200]
    assert guard.counts.faults == 2
    assert "could not run a callback (ValueError)" in caplog.text
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize(("method", "faults"), [("analyze", 4), ("add_response", 4)])
def test_analyzer_fault_does_not_fail_the_request_or_stop_recovery(url, monkeypatch, method, faults):
    monkeypatch.setattr(f"thinkbind.analysis.analyzer.TrafficAnalyzer.{method}", None)
    guard = Guard()
    assert ChatDriver(url, guard).send_turn().send_turn(system="Another.").send_turn().recorder.statuses == [
        200,
        400,
        200,
        200,
    ]
    assert guard.counts.faults == faults


@pytest.mark.parametrize("messages", [None, "Hello.", [3], [{"role": "assistant"}]])
def test_malformed_request_gets_the_api_error(url, messages):
    with pytest.raises(anthropic.BadRequestError, match="messages"):
        ChatDriver(url, Guard(strict=True)).client.messages.create(model=MODEL, max_tokens=10, messages=messages)


def test_eviction_causes_no_false_finding(url):
    def count_analyzed_exchanges():
        gc.collect()
        return sum(type(instance) is AnalyzedExchange for instance in gc.get_objects())

    guard = Guard(strict=True, capacity=8)
    before = count_analyzed_exchanges()
    old = ChatDriver(url, guard).send_turn().send_turn()
    chat = ChatDriver(url, guard)
    for number in range(60):
        chat.messages = []
        chat.send_turn(f"Number {number}.").send_turn()
    assert count_analyzed_exchanges() - before < 40
    assert old.send_turn().send_turn().recorder.statuses == [200] * 4


def test_capacity_below_two_is_rejected():
    with pytest.raises(ThinkbindError, match="capacity"):
        Guard(capacity=0)


EDITS = {
    "none": lambda chat: None,
    "system": lambda chat: chat.fields.update(system=chat.fields["system"] + "!"),
    "trim": lambda chat: chat.messages.__delitem__(slice(2)),
    "rewind": lambda chat: chat.messages.__delitem__(slice(-2, None)),
    "older model": lambda chat: chat.fields.update(model="claude-opus-5"),
    "newer model": lambda chat: chat.fields.update(model=MODEL),
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(EDITS)), max_size=6))
def test_every_recovery_is_preceded_by_a_reported_edit(url, names):
    events = []
    guard = Guard(on_edit=events.append, on_recovery=lambda _: events.append("recovery"))
    chat = ChatDriver(url, guard).send_turn()
    for number, name in enumerate(names):
        EDITS[name](chat)
        chat.send_turn(f"Number {number}.")
    assert guard.counts.faults == 0
    assert events[:1] != ["recovery"]
    assert not events or {"system", "trim"} & set(names)


def test_lost_thinking_is_logged_once_for_each_conversation(url, guard, caplog):
    for _ in range(2):
        chat = ChatDriver(url, guard, extra_headers={"thinkbind-shape": "thinking,text"}).send_turn().send_turn()
        for _ in range(8):  # retention falls below 100%, and later below 50%
            chat.messages[-1]["content"] = chat.messages[-1]["content"][1:]
            chat.send_turn()
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2
    assert all("[thinking_lost]" in record.message and " in send_turn" in record.message for record in caplog.records)
    assert guard.counts.edits == 0


def test_forgotten_blocks_are_counted_and_logged_once(url, caplog):
    guard = Guard(capacity=4)
    chat = ChatDriver(url, guard, extra_headers={"thinkbind-shape": "thinking,text"})
    for number in range(10):
        chat.messages = []
        chat.send_turn(f"Number {number}.").send_turn()
    assert guard.counts.forgotten_blocks == 16
    assert caplog.messages == [
        "Guard is full and has forgotten 2 thinking blocks; it misses edits before them; raise `capacity`"
    ]
