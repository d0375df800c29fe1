"""Cases in which two rules interact."""

import pytest
from logs import analyze_log, list_causes
from support import BINDING_BETA, ScriptedConversation, make_tool, make_user_message

from thinkbind.protocol import betas

FALLBACK = {"type": "fallback", "from": {"model": "claude-opus-5"}, "to": {"model": "claude-opus-5"}}


@pytest.fixture
def conversation(url):
    return ScriptedConversation(
        url, betas=[BINDING_BETA, betas.FALLBACK, betas.ON_DEMAND_COMPACTION, betas.INLINE_TOOLS]
    )


def compact_history(conversation, end_index):
    summary = conversation.send_messages(
        messages=conversation.messages[:end_index], compaction={"type": "summarize"}
    ).message
    conversation.messages[:end_index] = [{"role": "assistant", "content": summary["content"]}]


def test_fallback_block_between_thinking_blocks_is_required(conversation):
    conversation.run_turn("thinking,refusal", fallbacks=[{"model": "claude-opus-5"}])
    assert conversation.send_messages(on_mismatch="error").message["input_transformations"] == []
    assert conversation.messages[1]["content"].pop(1)["type"] == "fallback"
    assert "`fallback` block must stay" in conversation.send_messages(on_mismatch="drop_block").error
    assert list_causes(analyze_log(conversation.log)) == ["reply_reordered"]


def test_fallback_block_after_text_is_optional(conversation):
    conversation.run_turn("text,refusal", fallbacks=[{"model": "claude-opus-5"}])
    assert conversation.messages[1]["content"].pop(1)["type"] == "fallback"
    assert conversation.messages[1]["content"][1]["type"] == "thinking"
    assert conversation.send_messages(on_mismatch="error").message["input_transformations"] == []


def test_fallback_block_inside_a_thinking_run_is_rejected(conversation):
    conversation.run_turn("thinking,thinking,text")
    conversation.messages[1]["content"].insert(1, FALLBACK)
    assert "`fallback` block must stay" in conversation.send_messages().error


def test_missing_text_is_reported_after_its_thinking_block(conversation):
    conversation.run_turns("thinking,text,thinking,text").messages[1]["content"].pop(1)
    assert conversation.send_messages().error.endswith("starting at `messages.1.content.1`.")


def test_system_message_directly_after_a_summary_only_drops_thinking(conversation):
    conversation.messages.append({"role": "system", "content": "Be brief."})
    conversation.run_turn()
    compact_history(conversation, 1)
    dropped = conversation.send_messages(on_mismatch="drop_block").message["input_transformations"]
    assert [entry["path"] for entry in dropped] == ["messages.2.content.0"]


def test_empty_compaction_signature_is_invalid(conversation):
    compact_history(conversation.run_turns("thinking,text"), 2)
    conversation.messages[0]["content"][0]["signature"] = ""
    assert conversation.send_messages().json["error"]["details"]["error_code"] == "compaction_signature_invalid"


def test_empty_string_equals_an_empty_text_block(conversation):
    assert (
        conversation.send_messages(messages=[{"role": "user", "content": ""}]).error
        == conversation.send_messages(messages=[make_user_message("")]).error
    )


def test_inline_tool_definition_is_counted_once_and_cached(conversation):
    def get_usage():
        return conversation.send_messages(cache_control={"type": "ephemeral"}).message["usage"]

    late = {"type": "tool_definition", "definition": make_tool("late", description="Word. " * 1000)}
    conversation.messages.append({"role": "system", "content": [{"type": "tool_addition", "tool": late}]})
    first = get_usage()
    second = get_usage()
    assert 1500 < first["cache_creation_input_tokens"] + first["cache_read_input_tokens"] < 2000
    assert (second["input_tokens"], second["cache_creation_input_tokens"]) == (0, 0)
