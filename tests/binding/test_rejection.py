"""The text of the 400 for a failing block."""

import pytest
from support import make_text_block, make_tool, make_user_message

from thinkbind.protocol.errors import parse_rejected_block

BOUND = (
    ": Invalid `signature` in `thinking` block. The block is bound to a different conversation. Remove the block, or "
    'set `thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
)
SINCE = "differ from when this block was created."


@pytest.mark.parametrize(
    ("changed", "sentence"),
    [
        ("system", "The `system` prompt differs from the one this block was created with."),
        ("tools", "The `tools` list differs from the one this block was created with."),
        ("system tools", f"The `system` prompt and the `tools` list both {SINCE}"),
        ("tools messages", f"The `tools` list and the earlier `messages` both {SINCE}"),
        ("system messages", f"The `system` prompt and the earlier `messages` both {SINCE}"),
        ("system tools messages", f"The `system` prompt, the `tools` list and the earlier `messages` all {SINCE}"),
    ],
)
def test_the_sections_that_differ_are_named(conversation, changed, sentence):
    other = {
        "system": "Another.",
        "tools": [make_tool("pay")],
        "messages": [make_user_message("Hi."), *conversation.add_turn().messages[1:]],
    }
    conversation.body |= {section: other[section] for section in changed.split()}
    assert conversation.validate_request().error == f"messages.1.content.0{BOUND} {sentence}"


@pytest.mark.parametrize(
    ("edited_texts", "sentence", "block_index"),
    [
        ("aXc", "Content before this block differs from when it was created, first at", 1),
        ("aXYc", "Content before this block was rewritten since it was created, first at", 1),
        ("ac", "Content that preceded this block when it was created is missing from this request, starting at", 1),
        ("ab", "Content that preceded this block when it was created is missing from this request, starting at", 2),
        ("Xabc", "This request has content before this block that was not present when it was created, first at", 0),
        ("abcX", "This request has content before this block that was not present when it was created, first at", 3),
    ],
)
def test_a_content_edit_is_located(conversation, edited_texts, sentence, block_index):
    conversation.add_turn(next_content="abc").add_turn().messages[2] = make_user_message(*edited_texts)
    assert (
        conversation.validate_request().error
        == f"messages.3.content.0{BOUND} {sentence} `messages.2.content.{block_index}`."
    )


@pytest.mark.parametrize(
    ("edited_texts", "phrase"),
    [
        ("bcX", "is missing"),
        ("XaYZe", "was not present"),
        ("XY", "was rewritten"),
        ("bXYZ", "differs from"),
        ("XaYZ", "differs from"),
        ("bXYZW", "was rewritten"),
        ("XYa", "was rewritten"),
    ],
)
def test_the_first_of_several_edits_gives_the_sentence(conversation, edited_texts, phrase):
    conversation.add_turn(next_content="abcd").add_turn().messages[2] = make_user_message(*edited_texts)
    error = conversation.validate_request().error
    assert phrase in error and error.endswith("at `messages.2.content.0`.")


def test_an_edit_within_the_same_reply_is_located(conversation):
    conversation.add_turn(
        make_text_block("One."), make_text_block("Two."), "thinking", make_text_block("Three.")
    ).messages[1]["content"][1] = make_text_block("2.")
    assert conversation.validate_request().error.endswith(
        "differs from when it was created, first at `messages.1.content.1`."
    )


def test_a_reinserted_block_gets_no_closing_sentence(conversation):
    first = conversation.add_turns(2).pop_thinking(1)
    conversation.add_turn().messages[1]["content"].insert(0, first)
    assert conversation.validate_request().error == f"messages.5.content.0{BOUND}"


def test_a_gap_reports_the_missing_predecessor(conversation):
    conversation.add_turns(3).pop_thinking(3)
    sentence = "The `thinking` block that preceded this one when it was created is missing from this request."
    assert conversation.validate_request().error == f"messages.5.content.0{BOUND} {sentence}"


def test_an_edit_before_the_recent_blocks_reports_an_older_message(conversation):
    for number in range(15):
        conversation.add_turn(make_text_block(f"No thinking, {number}."))
    conversation.add_turn().messages[0] = make_user_message("Hi.")
    sentence = "A message older than `messages.16.content.0` differs from when this block was created."
    assert conversation.validate_request().error == f"messages.31.content.0{BOUND} {sentence}"


def test_without_the_beta_the_error_names_it(conversation):
    conversation.add_turn().body["tools"] = []
    hint = "That setting requires the `thinking-binding-controls-2026-08-01` value in the `anthropic-beta` header."
    assert conversation.validate_request(has_beta=False).error.startswith(
        f"messages.1.content.0{BOUND} {hint} The `tools`"
    )


def test_errors_use_merged_paths_and_transformations_use_sent_paths(conversation):
    conversation.messages.extend([make_user_message("More."), {"role": "system", "content": "Be brief."}])
    conversation.add_turn().messages[2]["content"] = "Be long."
    result = conversation.validate_request()
    assert parse_rejected_block(result.error) == (1, 0, True)
    assert result.error.endswith("first at `messages.0.content.2`.")
    assert result.failing_paths == ["messages.3.content.0"]


def test_a_block_removed_after_thinking_is_located_after_it(conversation):
    conversation.add_turn(
        make_text_block("One."), "thinking", make_text_block("Two."), make_text_block("Three.")
    ).add_turn()
    del conversation.messages[1]["content"][2]
    assert conversation.validate_request().error.endswith(
        "is missing from this request, starting at `messages.1.content.2`."
    )


def test_a_block_removed_from_the_next_message_is_located_in_that_message(conversation):
    conversation.add_turn(make_text_block("One."), "thinking", next_content="ab").add_turn().messages[2] = (
        make_user_message("b")
    )
    assert conversation.validate_request().error.endswith(
        "is missing from this request, starting at `messages.2.content.0`."
    )


def test_an_edit_in_or_after_string_content_is_located(conversation):
    conversation.messages[:] = [{"role": "user", "content": "Hi."}, make_user_message("More.")]
    conversation.add_turn().messages[1] = make_user_message("Less.")
    assert conversation.validate_request().error.endswith("first at `messages.0.content.1`.")
    conversation.messages[:2] = [{"role": "user", "content": "Ho."}, make_user_message("More.")]
    assert conversation.validate_request().error.endswith("first at `messages.0.content.0`.")


def test_thinking_before_a_compaction_does_not_affect_the_location(conversation):
    conversation.add_turn(make_text_block("One."), "thinking", make_text_block("Two."))
    conversation.add_turn(
        {"type": "compaction", "content": "So far."}, make_text_block("Three."), make_text_block("Four.")
    ).add_turn()
    del conversation.messages[3]["content"][2]
    assert conversation.validate_request().error.endswith("starting at `messages.3.content.2`.")
