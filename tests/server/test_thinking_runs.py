"""Runs of thinking blocks, and the errors for a run or a message that is incomplete."""

import pytest
from logs import analyze_log, list_causes
from support import ScriptedConversation, make_user_message

from thinkbind.protocol import betas

MODIFIED = "blocks in the latest assistant message cannot be modified"
FINAL_BLOCK = "The final block in an assistant message cannot be `thinking`."
RUN_SHAPE = "thinking,redacted_thinking,thinking,tool_use"
TWO_RUNS_SHAPE = "thinking,tool_use,thinking,tool_use"


@pytest.mark.parametrize("model", ["claude-fable-5-1", "claude-opus-5"])
@pytest.mark.parametrize(("removed_index", "reported_index"), [(0, 0), (1, 0), (2, 1)])
def test_partial_run_in_an_open_tool_round_is_rejected(
    chat_factory, server_url, streamed, model, removed_index, reported_index
):
    chat = chat_factory(server_url, stream=streamed)
    chat.add_turn(RUN_SHAPE, model=model)
    assert chat.get_transformations(model=model) == []
    del chat.messages[1]["content"][removed_index]
    for on_mismatch in (None, "error", "drop_block"):
        message = chat.expect_error(model=model, on_mismatch=on_mismatch)["message"]
        assert message.startswith(f"messages.1.content.{reported_index}: ")
        assert MODIFIED in message


def test_whole_run_may_be_omitted(chat):
    chat.add_turn(RUN_SHAPE)
    del chat.messages[1]["content"][:3]
    assert chat.get_transformations() == []


def test_run_may_span_adjacent_assistant_messages(chat):
    chat.add_turn(RUN_SHAPE)
    chat.messages[1:2] = [{"role": "assistant", "content": [block]} for block in chat.messages[1]["content"]]
    chat.add_system_message("Be brief.")
    assert chat.get_transformations() == []
    del chat.messages[1]
    assert MODIFIED in chat.expect_error()["message"]


@pytest.mark.parametrize("shapes", [["thinking,redacted_thinking,text"], [RUN_SHAPE, "thinking,tool_use"]])
def test_partial_run_outside_the_open_round_is_accepted(chat, shapes):
    for shape in shapes:
        chat.add_turn(shape)
    del chat.messages[1]["content"][0]
    assert chat.get_transformations() == []


def test_damaged_signature_in_a_run_is_reported_as_invalid(chat):
    chat.add_turn(RUN_SHAPE)
    chat.messages[1]["content"][1]["data"] = "AAAA"
    assert chat.expect_error()["message"] == "messages.1.content.1: Invalid `data` in `redacted_thinking` block"


@pytest.mark.parametrize(
    ("model", "error"), [("claude-opus-5", MODIFIED), ("claude-fable-5-1", "bound to a different conversation")]
)
def test_regrouped_runs_are_rejected_and_classified(server_url, model, error):
    conversation = ScriptedConversation(server_url, model=model).run_turns(TWO_RUNS_SHAPE)
    conversation.messages[1]["content"].sort(key=lambda block: block["type"])
    assert error in conversation.send_messages().error
    assert list_causes(analyze_log(conversation.log)) == ["reply_reordered"]


def test_rejected_partial_run_is_classified_as_split(server_url):
    conversation = ScriptedConversation(server_url).run_turns(RUN_SHAPE)
    del conversation.messages[1]["content"][1]
    assert MODIFIED in conversation.send_messages().error
    assert list_causes(analyze_log(conversation.log)) == ["thinking_run_split"]


def test_keep_going_accepts_a_partial_run(server_factory):
    with server_factory(keep_going=True) as url:
        conversation = ScriptedConversation(url).run_turns(RUN_SHAPE)
        del conversation.messages[1]["content"][2]
        assert conversation.send_messages().message["stop_reason"] == "end_turn"


def test_assistant_message_cannot_end_in_thinking(chat):
    fields = {"model": "claude-haiku-4-5", "thinking": {"type": "enabled", "budget_tokens": 1024}}
    chat.add_turn(**fields)
    chat.messages[1]["content"].pop()
    for messages in (chat.messages, chat.messages[:2]):
        assert chat.expect_error(messages=messages, **fields)["message"] == f"messages.1: {FINAL_BLOCK}"


def test_thread_continues_after_a_reply_that_ends_in_thinking(chat, backend):
    chat.betas.append(betas.THREADS)
    reply = chat.send("text,thinking", thread={"type": "create"})
    chat.fields = {"thread": {"type": "continue", "previous_message_id": reply.id}}
    assert chat.get_transformations(messages=[make_user_message("Go on.")]) == []
    assert backend.list_blocks("thinking") == []
