import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ScriptedConversation, make_text_block, make_user_message

from thinkbind.binding.models import load_rules
from thinkbind.protocol.errors import RejectedBlock
from thinkbind.rewrite import recovery
from thinkbind.rewrite.thinking import find_thinking_blocks, strip_thinking

RULES = load_rules()
DROP = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}


def list_signatures(messages):
    return list(find_thinking_blocks(messages).values())


def test_binding_error_is_parsed_from_both_envelopes(conversation):
    conversation.run_turns("thinking,text", "thinking,text")
    conversation.messages[2] = make_user_message("Something else.")
    response = conversation.send_messages()
    for body in (response.json, {"message": response.error}):
        assert recovery.parse_binding_error(body) == RejectedBlock(3, 0, is_prefix_mismatch=True)
        assert not recovery.is_controls_refusal(body)


def test_invalid_signature_is_not_a_binding_error(conversation):
    conversation.run_turn()
    conversation.messages[1]["content"][0]["signature"] += "x"
    response = conversation.send_messages()
    assert "Invalid `signature`" in response.error
    assert recovery.parse_binding_error(response.json) is None


@pytest.mark.parametrize("body", [None, "<html>", [], {"error": None}, {"message": 3}])
def test_other_bodies_are_neither_error(body):
    assert recovery.parse_binding_error(body) is None
    assert not recovery.is_controls_refusal(body)


def test_binding_error_that_names_the_beta_is_not_a_controls_refusal(url):
    conversation = ScriptedConversation(url, betas=()).run_turns("thinking,text")
    assert not recovery.is_controls_refusal(conversation.send_messages(system="Another.").json)
    assert recovery.is_controls_refusal(conversation.send_messages(on_mismatch="drop_block").json)
    assert recovery.is_controls_refusal({"message": "invalid beta flag"})


@pytest.mark.parametrize(
    ("model", "thinking", "expected"),
    [
        ("claude-fable-5-1", None, {"type": "adaptive", **DROP}),
        ("claude-opus-4-8", None, None),
        ("claude-haiku-5-5", {"type": "disabled"}, None),
        ("claude-sonnet-5-5", {"type": "between_tools"}, None),
        (
            "claude-opus-4-6",
            {"type": "enabled", "budget_tokens": 1024},
            {"type": "enabled", "budget_tokens": 1024, **DROP},
        ),
    ],
)
def test_mismatch_behavior_is_set_only_if_thinking_is_enabled(model, thinking, expected):
    assert recovery.build_thinking_config("drop_block", thinking, RULES.get_model(model)) == expected


def test_stripping_starts_at_the_rejected_block(conversation):
    conversation.run_turns("thinking,text", "thinking,text", "redacted_thinking,text")
    assert (
        recovery.select_signatures_to_strip(conversation.messages, RejectedBlock(3, 0, True))
        == list_signatures(conversation.messages)[1:]
    )


@pytest.mark.parametrize(
    "last", [make_user_message("More."), {"role": "system", "content": [make_text_block("Be brief.")]}]
)
def test_all_thinking_is_stripped_if_messages_merge(conversation, last):
    messages = [*conversation.run_turns("thinking,text", "thinking,text").messages, last]
    assert recovery.select_signatures_to_strip(messages, RejectedBlock(3, 0, True)) == list_signatures(messages)


def test_message_with_only_thinking_is_omitted():
    messages = [
        make_user_message("One."),
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]},
    ]
    assert strip_thinking(messages, find_thinking_blocks(messages)) == [make_user_message("One.")]
    assert len(messages[1]["content"]) == 1


@given(
    shapes=st.lists(st.sampled_from(["thinking,text", "thinking,redacted_thinking,tool_use"]), min_size=1, max_size=3),
    edited=st.integers(0, 2),
    split=st.booleans(),
)
def test_stripped_request_is_always_accepted(url, shapes, edited, split):
    conversation = ScriptedConversation(
        url, messages=[make_user_message("One."), make_user_message("Two.")] if split else [make_user_message("One.")]
    ).run_turns(*shapes)
    conversation.messages[split + 2 * (edited % len(shapes))]["content"].append(make_text_block("Inserted."))
    error = recovery.parse_binding_error(conversation.send_messages().json)
    selected = recovery.select_signatures_to_strip(conversation.messages, error)
    positions = {
        position for position, signature in find_thinking_blocks(conversation.messages).items() if signature in selected
    }
    stripped = strip_thinking(conversation.messages, positions)
    assert conversation.send_messages(messages=stripped).message["input_transformations"] == []


def test_dropped_blocks_are_read_from_the_reply(conversation):
    reply = conversation.run_turns("thinking,text").send_messages(on_mismatch="drop_block", system="Another.").message
    reply["input_transformations"] += [{"type": "thinking_mismatch_allowed", "path": "messages.3.content.0"}, {}]
    assert recovery.list_dropped_blocks(reply) == [(1, 0, "prefix_binding_mismatch")]
    assert recovery.list_dropped_blocks({"input_transformations": None}) == []
