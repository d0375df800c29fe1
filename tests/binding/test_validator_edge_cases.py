"""Edge cases of validation: interacting rules, unknown bindings, and caching between requests."""

import gc
import json

import pytest
from msgspec.structs import replace
from support import make_text_block, make_tool, make_user_message

from thinkbind.binding.models import load_rules
from thinkbind.binding.parser import RequestParser
from thinkbind.binding.records import LookupFailure
from thinkbind.binding.state import Account, MismatchKind, ValidationContext
from thinkbind.binding.validator import BindingValidator, MismatchAction, build_input_transformations, choose_action
from thinkbind.protocol.errors import ApiError

SUMMARY = {"type": "compaction", "content": "So far."}


def encode_json(body):
    return json.dumps(body).encode()


def validate_with_lookup(conversation, lookup, account=None):
    request = conversation.parser.parse(encode_json(conversation.body))
    context = ValidationContext(
        conversation.rules.get_model("claude-fable-5-2"), account, True, request.system.digest, request.tools
    )
    return BindingValidator(conversation.rules, lookup).validate(request.history, context)


def test_a_model_without_the_check_accepts_an_edit_with_any_behavior(conversation):
    assert (
        choose_action(conversation.rules.get_model("claude-fable-5"), "error", legacy_account=False)
        is MismatchAction.ALLOW
    )
    conversation.add_turn().body["system"] = "Another."
    conversation.rules = conversation.rules.merge_models(
        [{"ids": ["lenient"], "like": "claude-fable-5-1", "prefix_check": "none"}], ""
    )
    assert conversation.validate_request(model="lenient", behavior="error")[:2] == (None, [])


@pytest.mark.parametrize("legacy", [True, False])
def test_an_unreadable_block_is_dropped_on_any_account_and_never_refused(conversation, legacy):
    result = conversation.add_turn().validate_request(model="claude-opus-5-5", account=Account("ann", legacy))
    assert (result.error, [change["type"] for change in result.transformations]) == (None, ["thinking_dropped"])


def test_a_threshold_compaction_restarts_the_prefix_with_its_own_block(conversation):
    conversation.add_turns(2).add_turn(SUMMARY, "thinking", make_text_block("Go on."))
    conversation.messages[0] = make_user_message("Edited.")
    result = conversation.validate_request()
    assert (
        result[:2] == (None, [])
        and not result.state.compaction_unknown
        and result.state.build_thinking_binding().compaction_id == b""
    )
    del conversation.messages[1:5]
    assert conversation.validate_request()[:2] == (None, [])
    conversation.messages[1]["content"][0] = SUMMARY | {"content": "Another."}
    assert conversation.validate_request().error.endswith(
        "differs from when it was created, first at `messages.1.content.0`."
    )


def test_thinking_is_bound_to_a_compaction_block_that_does_not_resume(conversation):
    conversation.add_turns(2).compact_messages(4).body["system"] = "Another."
    conversation.add_turn().messages[0]["content"][0]["content"] = "Edited."
    assert [mismatch.kind for mismatch in conversation.validate_request().state.mismatches] == [MismatchKind.PREFIX]


def test_a_reply_directly_after_a_compacted_assistant_turn_is_valid(conversation):
    del conversation.add_turn().compact_messages(2).messages[1:]
    conversation.add_turn("thinking", "thinking", make_text_block("Go on."))
    assert conversation.validate_request()[:2] == (None, [])


def test_kept_thinking_that_would_merge_into_the_summarised_turn_fails(conversation):
    conversation.add_turn(make_text_block("First,")).messages.pop()
    assert conversation.add_turn("thinking").compact_messages(2).validate_request().reasons == ["prefix"]


def test_the_other_fields_of_a_url_block_are_bound(conversation):
    document = {"type": "document", "title": "One", "source": {"type": "url", "url": "u"}}
    conversation.messages[0]["content"].append(document)
    conversation.add_turn()
    document["title"] = "Two"
    assert conversation.validate_request().reasons == ["prefix"]
    conversation.messages[0]["content"].pop()
    assert conversation.validate_request().error.endswith("starting at `messages.0.content.1`.")


def test_a_file_id_does_not_resolve_to_a_tool(conversation):
    conversation.messages[0]["content"].append({"type": "document", "source": {"type": "file", "file_id": "pay"}})
    conversation.add_turn().body["tools"].append(make_tool("pay", defer_loading=True))
    assert conversation.validate_request().transformations == []


def test_a_change_to_a_loaded_tool_is_no_change_to_the_messages_that_name_it(conversation):
    conversation.messages[0]["content"].append({"type": "tool_reference", "tool_name": "book"})
    conversation.add_turn().body["tools"][1]["description"] = "Another."
    assert conversation.validate_request().error.endswith(
        "The `tools` list differs from the one this block was created with."
    )


def test_an_edit_is_located_in_a_history_longer_than_the_recent_blocks(conversation):
    blocks = conversation.messages[0]["content"] = [make_text_block(f"Part {number}.") for number in range(30)]
    conversation.add_turn()
    blocks[25] = make_text_block("Edited.")
    assert conversation.validate_request().error.endswith(
        "differs from when it was created, first at `messages.0.content.25`."
    )
    del blocks[25]
    assert conversation.validate_request().error.endswith(
        "missing from this request, starting at `messages.0.content.25`."
    )
    del blocks[5:]
    assert conversation.validate_request().error.endswith('to "drop_block".')


def test_an_invalid_signature_does_not_fail_later_blocks(conversation):
    conversation.add_turns(3)
    damaged = conversation.messages[3]["content"][0]["signature"]
    state = validate_with_lookup(
        conversation,
        lambda block: (
            LookupFailure.INVALID if block.signature == damaged else conversation.sealer.lookup_binding(block)
        ),
    )
    assert [(item.path, item.reaches_model) for item in state.mismatches] == [("messages.3.content.0", False)]


def test_a_corrupt_compaction_signature_is_invalid(conversation):
    conversation.add_turn().compact_messages(2).messages[0]["content"][0]["signature"] = "AAAA"
    [block] = conversation.parser.parse(encode_json(conversation.body)).history.first_message.blocks
    assert conversation.sealer.lookup_binding(block) is LookupFailure.INVALID


def test_thinking_issued_after_an_unseen_compaction_is_validated(conversation):
    conversation.add_turn().compact_messages(2).body["system"] = "Another."
    conversation.add_turn().messages[1] = make_user_message("Edited.")
    state = validate_with_lookup(
        conversation,
        lambda block: LookupFailure.UNSEEN if block.kind == "compaction" else conversation.sealer.lookup_binding(block),
    )
    assert [item.kind for item in state.mismatches] == [MismatchKind.PREFIX]


def test_an_untraced_blocks_baseline_catches_a_later_edit(conversation):
    [untraced] = validate_with_lookup(conversation.add_turn(), lambda block: LookupFailure.UNSEEN).untraced
    conversation.body["system"] = "Another."
    [change] = build_input_transformations(
        validate_with_lookup(conversation, lambda block: untraced.baseline).mismatches
    )
    assert change["reason"] == "prefix_binding_mismatch"


def test_an_unknown_account_causes_no_account_mismatch(conversation):
    state = validate_with_lookup(conversation.add_turn(model="claude-fable-5-2"), conversation.sealer.lookup_binding)
    assert state.mismatches == [] and state.build_thinking_binding().account is None
    anonymous = validate_with_lookup(
        conversation, lambda block: replace(conversation.sealer.lookup_binding(block), account=None), Account("bob")
    )
    assert anonymous.mismatches == []


def test_a_model_may_opt_out_of_reading_earlier_ones():
    rules = load_rules().merge_models([{"ids": ["own"], "reads_earlier": False}], "test")
    assert not rules.get_model("own").can_read(rules.get_model("claude-opus-4-8"))


def test_models_may_succeed_each_other():
    rules = load_rules().merge_models([{"ids": ["a"], "succeeds": ["b"]}, {"ids": ["b"], "succeeds": ["a"]}], "test")
    assert rules.get_model("a").reads == {"a", "b"}


class ListTextStore:
    def __init__(self):
        self.texts = []

    def put(self, raw, key):
        self.texts.append(bytes(raw))
        return len(self.texts) - 1, 0, key


def test_digested_json_is_written_to_the_text_store():
    text_store = ListTextStore()
    request = RequestParser(text_store=text_store).parse(encode_json({"messages": [make_user_message("Hi.")]}))
    assert json.loads(text_store.texts[request.history.message.text_span[0]]) == make_user_message("Hi.")


def test_a_document_may_hold_no_request():
    parser = RequestParser()
    messages = [make_user_message(f"{number}" * 500) for number in range(20)]
    parser.parse(encode_json({"messages": messages}))
    document = {"messages": messages, "other": 1}
    assert parser.parse_embedded(encode_json(document), json.loads, lambda _: None) == (document, None)


def test_a_growing_history_is_never_parsed_whole_again():
    parser = RequestParser()
    messages = []
    parsed = []
    for number in range(60):
        messages.append(make_user_message(f"{number} " * 1000))
        request = parser.parse(encode_json({"model": "m" * 2000, "messages": messages}))
        parsed.append(len(request.body.messages))
        assert request.history.index == number
    assert max(parsed) <= 7


def test_the_limit_on_messages_counts_those_before_a_checkpoint():
    parser = RequestParser()
    messages = [make_user_message("Hi.")] * 99_999
    parser.parse(encode_json({"messages": messages}))
    with pytest.raises(ApiError, match="at most 100000 messages"):
        parser.parse(encode_json({"messages": messages + messages[:2]}))


def test_the_limit_on_nesting_covers_context_management():
    with pytest.raises(ApiError, match="nested too deeply"):
        RequestParser().parse(b'{"messages": [], "context_management": {"edits": %b}}' % (b"[" * 200 + b"]" * 200))


def test_a_checkpoint_is_never_taken_in_another_array_of_the_same_name():
    parser = RequestParser()
    first, second = ([make_user_message(f"{letter}{number} " * 300) for number in range(12)] for letter in "ab")
    parser.parse(b'{"messages": %b, "messages": %b}' % (encode_json(first), encode_json(second)))
    warm, cold = (item.parse(encode_json({"messages": first})).history for item in (parser, RequestParser()))
    assert warm.first_message.blocks == cold.first_message.blocks


def test_an_edit_just_before_the_recent_blocks_reports_an_older_message(conversation):
    blocks = conversation.messages[0]["content"] = [make_text_block(f"Part {number}.") for number in range(17)]
    conversation.add_turn()
    blocks[0] = make_text_block("Edited.")
    assert "A message older than" in conversation.validate_request().error


def test_a_threshold_compaction_resets_compaction_unknown(conversation):
    conversation.add_turn().compact_messages(2).add_turn(SUMMARY, "thinking")
    state = validate_with_lookup(
        conversation,
        lambda block: LookupFailure.UNSEEN if block.kind == "compaction" else conversation.sealer.lookup_binding(block),
    )
    assert not state.compaction_unknown


def test_an_empty_tool_description_equals_an_absent_one(conversation):
    del conversation.body["tools"][0]["description"]
    conversation.add_turn().body["tools"][0]["description"] = ""
    assert conversation.validate_request().transformations == []


def test_outside_a_batch_an_edit_is_refused_by_default(conversation):
    assert (
        choose_action(conversation.rules.get_model("claude-fable-5-1"), None, legacy_account=False)
        is MismatchAction.REFUSE
    )


def test_an_unknown_model_gets_the_default_properties():
    rules = load_rules()
    model = rules.get_model("claude-new-9")
    assert model.records_prefix and model.compaction and not model.prefill and not model.forced_tool_choice
    assert rules.settings.effort_applies_at_once


def test_an_edit_of_a_kept_turn_is_located_after_the_compaction(conversation):
    conversation.add_turns(2).compact_messages(2).messages[1] = make_user_message("Edited.")
    assert conversation.validate_request().error.endswith(
        "differs from when it was created, first at `messages.1.content.0`."
    )


@pytest.mark.parametrize(
    ("original", "edited"),
    [
        (
            make_text_block("So.", citations=[{"cited_text": "a"}]),
            make_text_block("So.", citations=[{"cited_text": "b"}]),
        ),
        (make_text_block("So.", citations=[{"cited_text": "a"}]), make_text_block("So.")),
        (make_text_block("So.", score=1.25), make_text_block("So.", score=1.75)),
    ],
)
def test_citations_and_unknown_fields_of_a_text_block_are_bound(conversation, original, edited):
    conversation.add_turn(original, "thinking", make_text_block("Done.")).messages[1]["content"][0] = edited
    assert conversation.validate_request().failing_paths == ["messages.1.content.1"]


def test_a_plain_text_message_is_checked_like_any_other(conversation):
    conversation.messages[0] = {"role": "user", "content": "Hi all", "clear_at": "next_user_message"}
    with pytest.raises(ApiError, match="clear_at is only permitted"):
        conversation.validate_request()
    conversation.messages[0] = {"role": "robot", "content": "Hi all"}
    with pytest.raises(ApiError, match="Input should be 'user'"):
        conversation.validate_request()


def test_a_non_serving_parser_retains_no_text():
    parser = RequestParser()
    parser.parse(encode_json({"model": "m", "system": "SECRET", "messages": [make_user_message("SECRET")]}))
    reachable = {}
    pending = [vars(parser)]
    while pending:
        if id(item := pending.pop()) not in reachable and not callable(item):
            reachable[id(item)] = item
            pending += gc.get_referents(item)
    assert not [item for item in reachable.values() if isinstance(item, bytes | str) and "SECRET" in str(item)]


def test_a_resent_history_needs_no_lookups_until_the_cache_is_cleared(conversation):
    looked_up = []
    conversation.add_turns(20).validator = BindingValidator(
        conversation.rules, lambda block: looked_up.append(block) or conversation.sealer.lookup_binding(block)
    )

    def count_lookups():
        looked_up.clear()
        conversation.validate_request()
        return len(looked_up)

    assert (count_lookups(), count_lookups()) == (20, 0)
    conversation.validator.clear_cache()
    assert count_lookups() == 20


def test_a_corrupt_compaction_signature_before_kept_turns_is_invalid(conversation):
    conversation.add_turns(2).compact_messages(3).messages[0]["content"][0]["signature"] = "AAAA"
    [block] = conversation.parser.parse(encode_json(conversation.body)).history.first_message.blocks
    assert conversation.sealer.lookup_binding(block) is LookupFailure.INVALID
