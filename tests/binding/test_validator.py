"""Validation of the thinking chain, the three mismatch reasons, enforcement and compaction."""

import pytest
from support import make_text_block, make_tool, make_user_message

from thinkbind.binding.records import LookupFailure
from thinkbind.binding.state import Account, MismatchKind

LEGACY_ACCOUNT = Account("ann", legacy=True)
DROP = {"behavior": "drop_block"}


def format_paths(*messages):
    return [f"messages.{index}.content.0" for index in messages]


@pytest.mark.parametrize(
    ("removed_indexes", "failing"),
    [([1], []), ([1, 3], []), ([7], []), ([1, 7], []), ([1, 3, 5, 7], []), ([3], [5, 7])],
)
def test_only_the_oldest_or_newest_blocks_may_be_removed(conversation, removed_indexes, failing):
    conversation.add_turns(4)
    for index in removed_indexes:
        conversation.pop_thinking(index)
    assert conversation.validate_request(**DROP).failing_paths == format_paths(*failing)


def test_a_reinserted_block_fails_blocks_issued_without_it(conversation):
    first = conversation.add_turns(2).pop_thinking(1)
    conversation.add_turn().messages[1]["content"].insert(0, first)
    assert conversation.validate_request(**DROP).failing_paths == format_paths(5)


def test_reordered_blocks_fail(conversation):
    content = conversation.add_turn("thinking", "thinking", make_text_block("Yes.")).messages[1]["content"]
    content[:2] = content[1], content[0]
    assert conversation.validate_request(**DROP).failing_paths == ["messages.1.content.1"]


def test_undoing_an_edit_revalidates_old_blocks_and_fails_new_ones(conversation):
    conversation.add_turns(2).body["system"] = "Another."
    assert conversation.add_turn().validate_request(**DROP).failing_paths == format_paths(1, 3)
    conversation.body["system"] = "You plan trips."
    assert conversation.validate_request(**DROP).failing_paths == format_paths(5)


def test_a_block_whose_predecessor_failed_fails(conversation):
    conversation.add_turn().body["system"] = "Another."
    conversation.add_turn(account=LEGACY_ACCOUNT, behavior=None)
    assert conversation.validate_request(account=LEGACY_ACCOUNT).failing_paths == format_paths(1)
    # Enforcement also fails the block that was issued without it.
    assert conversation.validate_request(**DROP).failing_paths == format_paths(1, 3)


def test_trimming_can_revalidate_a_failing_block_and_fail_later_ones(conversation):
    conversation.add_turns(3).pop_thinking(3)
    assert conversation.add_turn().validate_request(**DROP).failing_paths == format_paths(5)
    conversation.pop_thinking(1)
    assert conversation.validate_request(**DROP).failing_paths == format_paths(7)


def test_a_block_that_records_no_prefix_hides_a_gap_before_it(conversation):
    conversation.add_turns(2).add_turn(model="claude-opus-5").add_turn().pop_thinking(3)
    assert conversation.validate_request(**DROP).failing_paths == []


def test_switching_to_an_older_model_and_back_keeps_all_thinking(conversation):
    assert conversation.add_turn().add_turn(model="claude-opus-4-8").validate_request(
        model="claude-opus-4-8"
    ).reasons == ["model"]
    assert conversation.add_turn().validate_request().transformations == []


@pytest.mark.parametrize(
    ("account", "model", "reason"),
    [
        (Account("bob"), "claude-opus-5", "organization"),
        (Account("bob", linked=frozenset({"ann"})), "claude-opus-5", "model"),
        (Account("ann"), "claude-opus-5", "model"),
        (Account("ann"), "claude-opus-5-5", "prefix"),
    ],
)
def test_reason_precedence_is_account_then_model_then_prefix(conversation, account, model, reason):
    conversation.add_turn(model="claude-sonnet-5-5").body["system"] = "Another."
    result = conversation.validate_request(account=account, model=model)
    assert result.reasons == [reason]
    assert bool(result.error) == (reason == "prefix")


def test_only_some_models_bind_to_the_account(conversation):
    assert conversation.add_turn().validate_request(account=Account("bob")).transformations == []


@pytest.mark.parametrize(
    ("options", "alone", "in_a_batch"),
    [
        ({"behavior": "error", "account": LEGACY_ACCOUNT}, "refused", "refused"),
        ({"behavior": "drop_block", "account": LEGACY_ACCOUNT}, "thinking_dropped", "thinking_dropped"),
        ({}, "refused", "thinking_dropped"),
        ({"account": LEGACY_ACCOUNT}, "thinking_mismatch_allowed", "thinking_mismatch_allowed"),
        ({"account": LEGACY_ACCOUNT, "model": "claude-mythos-5-1"}, "refused", "thinking_dropped"),
        ({"account": LEGACY_ACCOUNT, "model": "claude-next"}, "refused", "thinking_dropped"),
        ({"behavior": "error", "model": "claude-opus-5"}, None, None),
    ],
)
def test_the_action_depends_on_behavior_account_model_and_batch(conversation, options, alone, in_a_batch):
    conversation.add_turn(**options).body["system"] = "Another."
    for batch, expected in ((False, alone), (True, in_a_batch)):
        result = conversation.validate_request(batch=batch, **options)
        assert (
            "refused" if result.error else next((item["type"] for item in result.transformations), None)
        ) == expected


@pytest.mark.parametrize(("kind", "field"), [("thinking", "signature"), ("redacted_thinking", "data")])
def test_an_invalid_signature_is_rejected_with_any_behavior(conversation, kind, field):
    conversation.add_turn(kind).messages[1]["content"][0][field] += "AAAA"
    assert conversation.validate_request(**DROP).error == f"messages.1.content.0: Invalid `{field}` in `{kind}` block"


def test_a_deferred_tool_is_bound_from_its_first_reference_on(conversation):
    conversation.body["tools"].append(make_tool("pay", defer_loading=True))
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "pay"}}
    conversation.add_turn().messages.append({"role": "system", "content": [addition]})
    conversation.add_turn().body["tools"][-1]["description"] = "Pays twice."
    assert conversation.validate_request(**DROP).failing_paths == format_paths(4)


def test_the_bytes_at_a_url_are_bound_but_not_the_url(conversation):
    source = {"type": "url", "url": "https://example.com/1"}
    conversation.messages[0] = make_user_message({"type": "image", "source": source})
    conversation.add_turn(url_digests=[(source["url"], b"cat")])
    source["url"] = "https://example.com/2"
    assert conversation.validate_request(url_digests=[(source["url"], b"cat")]).failing_paths == []
    assert conversation.validate_request(url_digests=[(source["url"], b"dog")]).failing_paths == format_paths(1)


@pytest.mark.parametrize(
    ("change", "failing"),
    [
        ({"clear_at": "never"}, []),
        ({"output_config": {"effort": "low", "format": None}}, []),
        ({"output_config": {"effort": "high"}}, [2]),
        ({"output_config": None}, [2]),
        ({"output_config": None, "role": "user"}, [2]),
    ],
)
def test_the_settings_of_a_system_message_are_bound(conversation, change, failing):
    conversation.messages.append({"role": "system", "content": "Be brief.", "output_config": {"effort": "low"}})
    conversation.add_turn().messages[1] |= change
    assert conversation.validate_request().failing_paths == format_paths(*failing)


@pytest.mark.parametrize("change", [{"clear_at": "next_user_message"}, {"role": "user"}])
def test_role_and_clear_at_are_bound(conversation, change):
    conversation.messages.append({"role": "system", "content": "Be brief."})
    conversation.add_turn().messages[1] |= change
    assert conversation.validate_request().failing_paths == format_paths(2)


def test_thinking_and_tool_calls_before_a_fallback_block_are_ignored(conversation):
    content = conversation.add_turn(make_text_block("Well"), "thinking").messages[1]["content"]
    abandoned = {"type": "thinking", "thinking": "", "signature": "of the model that refused"}
    content[1:1] = [abandoned, {"type": "tool_use", "id": "t", "name": "book", "input": {}}, {"type": "fallback"}]
    assert conversation.validate_request().state.mismatches == []
    del content[3]
    assert conversation.validate_request().error


def test_content_before_a_threshold_compaction_is_not_bound(conversation):
    conversation.add_turns(2).add_turn({"type": "compaction", "content": "So far."}, "thinking").add_turn()
    conversation.messages[:5] = [make_user_message("Anything.")]
    assert conversation.validate_request().failing_paths == []
    conversation.messages[1]["content"][0]["content"] = None
    assert len(conversation.validate_request().failing_paths) == 2


def test_kept_thinking_survives_repeated_compactions(conversation):
    assert conversation.add_turns(4).compact_messages(3).add_turn().validate_request().failing_paths == []
    assert conversation.compact_messages(3).add_turn().compact_messages(1).validate_request().failing_paths == []


@pytest.mark.parametrize("flaw", ["model", "system", "turn skipped", "system message"])
def test_kept_thinking_fails_unless_the_prefix_resumes_but_new_thinking_is_valid(conversation, flaw):
    conversation.add_turns(3).compact_messages(3, model="claude-opus-5" if flaw == "model" else "claude-fable-5-1")
    if flaw == "system":
        conversation.body["system"] = "Another."
    elif flaw == "turn skipped":
        del conversation.messages[1:3]
    elif flaw == "system message":
        conversation.messages.insert(1, {"role": "system", "content": "Be brief."})
    kept = conversation.list_thinking_paths()
    assert conversation.add_turn().validate_request(**DROP).failing_paths == kept


def test_a_kept_turn_of_the_last_summarised_role_does_not_resume_the_prefix(conversation):
    conversation.add_turn().messages.append(make_user_message("Also this."))
    assert conversation.add_turn().compact_messages(3).validate_request().failing_paths == format_paths(2)


def test_thinking_issued_after_a_compaction_is_bound_to_it(conversation):
    summarised = conversation.add_turns(2).messages[:3]
    conversation.compact_messages(3).add_turn().messages[:1] = summarised
    assert conversation.validate_request(**DROP).failing_paths == format_paths(5)


def test_thinking_issued_after_a_threshold_compaction_survives_an_on_demand_one(conversation):
    conversation.add_turn({"type": "compaction", "content": "Earlier."}, "thinking").add_turn()
    assert conversation.compact_messages(3).validate_request().state.mismatches == []


def test_thinking_issued_after_a_non_resuming_compaction_fails_after_another(conversation):
    summarised = conversation.add_turn().messages[:]
    conversation.compact_messages(3).body["system"] = "Another."
    conversation.messages.append(make_user_message("Go on."))
    conversation.add_turn()
    assert conversation.validate_request().state.build_thinking_binding().compaction_id
    conversation.messages[:1] = summarised
    assert conversation.compact_messages(3).validate_request().failing_paths == format_paths(2)


def test_a_model_without_the_check_records_the_mismatch_and_reads_the_block(conversation):
    conversation.add_turn(model="claude-opus-5").body["system"] = "Another."
    [mismatch] = conversation.validate_request().state.mismatches
    assert (mismatch.kind, mismatch.reason, mismatch.reaches_model) == (MismatchKind.PREFIX, None, True)


def test_a_block_that_records_no_prefix_is_not_bound_to_a_compaction(conversation):
    conversation.add_turns(2, model="claude-opus-5").compact_messages(3, model="claude-opus-5")
    assert conversation.validate_request().state.mismatches == []


def test_an_unseen_block_is_untraced_until_its_binding_is_known(conversation):
    conversation.add_turn().add_turn(make_text_block("No thinking.")).body["system"] = "Another."
    seen = False
    conversation.validator.lookup = lambda block: (
        conversation.sealer.lookup_binding(block) if seen else LookupFailure.UNSEEN
    )
    conversation.validator.clear_cache()
    state = conversation.validate_request().state
    assert (state.mismatches, len(state.untraced), state.depth) == ([], 1, 1)
    seen = True
    assert conversation.validate_request().failing_paths == format_paths(1)


def test_thinking_kept_after_an_unseen_compaction_is_untraced(conversation):
    conversation.add_turns(2).compact_messages(3)
    conversation.validator.lookup = lambda block: (
        LookupFailure.UNSEEN if block.kind == "compaction" else conversation.sealer.lookup_binding(block)
    )
    conversation.validator.clear_cache()
    state = conversation.validate_request().state
    assert (state.mismatches, len(state.untraced)) == ([], 1)


def test_a_reference_to_a_tool_that_is_gone_fails_the_later_blocks(conversation):
    conversation.body["tools"].append(make_tool("pay", defer_loading=True))
    found = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "tool_reference", "tool_name": "pay"}]}
    conversation.add_turn(next_content=[found]).add_turn().body["tools"].pop()
    assert conversation.validate_request().failing_paths == format_paths(3)
