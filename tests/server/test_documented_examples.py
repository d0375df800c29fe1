"""The behaviour that the vendor's guide of September 2026 documents, under `--rules 2026-09`."""

import anthropic
import pytest
from support import BINDING_BETA, make_tool, make_user_message

from thinkbind.protocol import betas

TOOL_USE_SHAPE = "thinking,tool_use"
BINDING_ERROR = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


@pytest.fixture(scope="module")
def server_url(server_factory):
    with server_factory("2026-09") as url:
        yield url


def build_dropped_entries(*indexes, reason="prefix"):
    return [("thinking_dropped", f"messages.{index}.content.0", f"{reason}_binding_mismatch") for index in indexes]


def remove_thinking(chat, *indexes):
    for index in indexes:
        del chat.messages[index]["content"][0]


def test_added_system_prompt_invalidates_earlier_thinking(platform_chat):
    platform_chat.fields = {}
    for reply in platform_chat.add_turns(2, on_mismatch="drop_block"):
        assert (reply.content[0].thinking, reply.input_transformations) == ("", [])
    assert platform_chat.get_transformations(system="Be brief.", on_mismatch="drop_block") == build_dropped_entries(
        1, 3
    )
    message = platform_chat.expect_error(system="Be brief.", on_mismatch="error")["message"]
    assert message.startswith(f"messages.1.content.0: {BINDING_ERROR}")
    assert message.endswith("The `system` prompt differs from the one this block was created with.")


def test_older_model_drops_newer_thinking(chat):
    chat.add_turn(model="claude-opus-5")
    assert chat.add_turn().input_transformations == []
    assert chat.get_transformations(model="claude-opus-5", on_mismatch="error") == build_dropped_entries(
        3, reason="model"
    )
    assert chat.send(model="claude-opus-5").usage.input_tokens < chat.send().usage.input_tokens
    assert chat.send(model="claude-opus-5", betas=anthropic.omit).input_transformations is None
    assert (
        chat.get_transformations() == chat.get_transformations(model="claude-mythos-5-1", system="Not checked.") == []
    )


def test_account_bound_thinking_is_dropped_for_another_account(chat, chat_factory, server_url):
    chat.add_turn(model="claude-sonnet-5-5")
    other = chat_factory(server_url, key="other")
    assert other.get_transformations(messages=chat.messages, model="claude-sonnet-5-5") == build_dropped_entries(
        1, reason="organization"
    )


def test_enforcement_depends_on_account_age(chat, chat_factory, server_url):
    legacy_chat = chat_factory(server_url, key="legacy")
    for account_chat in (chat, legacy_chat):
        account_chat.add_turn()
        account_chat.fields["system"] = "Changed."
    assert BINDING_BETA in chat.expect_error(betas=anthropic.omit)["message"]
    assert legacy_chat.send(betas=anthropic.omit).stop_reason == "end_turn"
    assert legacy_chat.get_transformations() == [
        ("thinking_mismatch_allowed", "messages.1.content.0", "prefix_binding_mismatch")
    ]
    assert BINDING_ERROR in legacy_chat.expect_error(on_mismatch="error")["message"]
    assert BINDING_ERROR in legacy_chat.expect_error(model="claude-opus-5-5")["message"]  # a future model
    assert (
        "block_binding: Extra inputs" in legacy_chat.expect_error(on_mismatch="error", betas=anthropic.omit)["message"]
    )


def test_token_counting_and_batches_validate_bindings(chat):
    chat.add_turn()
    with pytest.raises(anthropic.BadRequestError, match="different conversation"):
        chat.client.messages.count_tokens(model="claude-fable-5-1", messages=chat.messages)
    [result] = chat.batches.wait_for_results(chat.batches.create_batch({"system": "Changed."}))
    assert [entry.type for entry in result.message.input_transformations] == ["thinking_dropped"]


@pytest.mark.parametrize(("removed", "failing"), [([1], []), ([5], []), ([1, 3, 5], []), ([3], [5])])
def test_removing_a_middle_block_invalidates_later_blocks(chat, removed, failing):
    chat.add_turns(3)
    remove_thinking(chat, *removed)
    assert chat.get_transformations(on_mismatch="drop_block") == build_dropped_entries(*failing)


def test_restoring_a_removed_block_invalidates_later_blocks(chat):
    block = chat.to_assistant_message(chat.add_turns(2)[1])["content"][0]
    remove_thinking(chat, 3)
    chat.add_turn()
    chat.messages[3]["content"].insert(0, block)
    assert chat.get_transformations(on_mismatch="drop_block") == build_dropped_entries(5)


def test_damaged_signature_is_rejected_even_with_drop_block(chat):
    chat.add_turn()
    block = chat.messages[1]["content"][0]
    block["signature"] = block["signature"][:-8]
    message = chat.expect_error(on_mismatch="drop_block")["message"]
    assert message == "messages.1.content.0: Invalid `signature` in `thinking` block"


def test_append_only_changes_keep_thinking(chat, backend):
    chat.betas += [betas.CLEAR_AT, betas.TOOL_CHANGES, betas.PER_MESSAGE_EFFORT]
    chat.fields["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
    for _ in range(2):
        chat.add_turn(TOOL_USE_SHAPE)
        chat.add_system_message("Read in parallel.", clear_at="next_user_message")
    chat.add_turn(output_config={"effort": "high"}, tool_choice={"type": "none"}, cache_control={"type": "ephemeral"})
    assert backend.text.count("Read in parallel.") == 1
    chat.messages[-1] = make_user_message("The branch is now release-2.", "Test again.")
    chat.fields["tools"].append(make_tool("deploy", defer_loading=True))
    chat.add_system_message("The workspace is read-only.")
    for kind, name in (("tool_removal", "book"), ("tool_addition", "deploy")):
        chat.add_system_message([{"type": kind, "tool": {"type": "tool_reference", "name": name}}])
    chat.add_system_message([], output_config={"effort": "low"})
    chat.add_turn()
    assert (list(backend.generation_request.tools), backend.generation_request.effort) == (["search", "deploy"], None)
    assert (chat.get_transformations(), backend.generation_request.effort) == ([], "low")
    assert "`tools` list differs" in chat.expect_error(tools=[*chat.fields["tools"], make_tool("late")])["message"]


def test_client_side_summary_invalidates_kept_thinking(chat):
    chat.add_turns(4)
    assert chat.get_transformations(messages=[make_user_message("The story so far. Go on.")]) == []
    assert chat.get_transformations(
        messages=chat.messages[:3] + chat.messages[5:], on_mismatch="drop_block"
    ) == build_dropped_entries(3, 5)
    chat.messages[:4] = [make_user_message("The story so far.")]
    assert chat.get_transformations(on_mismatch="drop_block") == build_dropped_entries(2, 4)
    chat.add_turn(on_mismatch="drop_block")
    assert chat.get_transformations(on_mismatch="drop_block") == build_dropped_entries(2, 4)
    remove_thinking(chat, 2, 4)
    assert chat.get_transformations() == []


def test_on_demand_compaction_keeps_later_thinking(chat_factory, server_url, platform):
    chat = chat_factory(server_url, platform)
    request = {"compaction": {"type": "summarize"}}
    chat.betas.append(betas.ON_DEMAND_COMPACTION)
    chat.add_turns(3)
    if platform in ("bedrock", "vertex"):
        assert "compaction: Extra inputs" in chat.expect_error(**request)["message"]
        return
    summary = chat.to_assistant_message(chat.send(messages=chat.messages[:4], **request))
    tail = chat.messages[4:]
    assert chat.get_transformations(messages=[summary, *tail]) == []
    note = {"role": "system", "content": "Stay brief."}
    assert chat.get_transformations(messages=[summary, *tail, note]) == []
    assert chat.get_transformations(
        messages=[summary, tail[0], note, *tail[1:]], on_mismatch="drop_block"
    ) == build_dropped_entries(3)
