"""Each mistake, made against the real server, is named once and at the right path."""

import pytest
from logs import analyze_log, list_causes, remove_responses, remove_verdicts
from support import BINDING_BETA, ScriptedConversation, make_text_block, make_tool, make_user_message

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGVsbG8="}}
BETAS = (BINDING_BETA, "mid-conversation-tool-changes-2026-07-01", "compact-2026-09-04")


@pytest.fixture
def trip(url):
    """0 user, 1 reply, 2 user with a reminder and an image, 3 system, 4 call, 5 result, 6 reply, 7 user, 8 reply, 9."""
    trip = ScriptedConversation(url, betas=BETAS).run_turns("thinking,text")
    trip.messages[2] = make_user_message("Find a hotel.", "Reminder: be brief.", IMAGE)
    trip.messages.append({"role": "system", "content": "Prices are in yen."})
    return trip.run_turns("thinking,text,tool_use", "thinking,text", "thinking,text")


def set_item(target, key, value):
    target[key] = value


def hoist_system_message(conversation):
    conversation.body["system"] += " " + conversation.messages.pop(3)["content"]


def reserialize(conversation):
    conversation.messages[0]["content"][0]["text"] += "!"
    conversation.messages[1]["content"][1]["text"] += "!"
    conversation.messages[4]["content"][2]["input"]["extra"] = None
    conversation.messages[5]["content"][0]["content"] += "!"


def swap_thinking(conversation):
    conversation.run_turn("thinking,thinking,text")
    conversation.messages[-2]["content"][:2] = conversation.messages[-2]["content"][1::-1]


def swap_turns_thinking(conversation):
    first, second = conversation.messages[6]["content"], conversation.messages[8]["content"]
    first[0], second[0] = second[0], first[0]


def rename_call(conversation):
    conversation.messages[4]["content"][2]["id"] = conversation.messages[5]["content"][0]["tool_use_id"] = "call_1"


def reorder_reply(conversation):
    conversation.run_turn("thinking,text,thinking,text")
    conversation.messages[-2]["content"].sort(key=lambda block: block["type"], reverse=True)


def split_reply(conversation):
    conversation.run_turn("thinking,tool_use,thinking,tool_use")
    blocks, results = (message["content"] for message in conversation.messages[-2:])
    conversation.messages[-2:] = [
        {"role": "assistant", "content": blocks[:2]},
        make_user_message(results[0]),
        {"role": "assistant", "content": blocks[2:]},
        make_user_message(results[1]),
    ]


def reinsert_thinking(conversation):
    kept = list(conversation.messages[8]["content"])
    conversation.drop_thinking(8)
    conversation.run_turn()
    conversation.messages[8]["content"] = kept


def replay_summary(conversation):
    summary = conversation.send_messages(
        system="You summarise.", tools=[], messages=[make_user_message("Summarise: a trip to Kyoto.")]
    ).message
    conversation.messages[:] = [
        make_user_message("What did we do?"),
        {"role": "assistant", "content": summary["content"]},
        make_user_message("Go on."),
    ]


def compact_on_an_older_model(conversation):
    summary = conversation.send_messages(
        model="claude-opus-5", messages=conversation.messages[:2], compaction={"type": "summarize"}
    ).message
    conversation.messages[:2] = [{"role": "assistant", "content": summary["content"]}]


def redefine_deferred(conversation):
    conversation.body["tools"].append(make_tool("pay", defer_loading=True))
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "pay"}}
    conversation.messages.append({"role": "system", "content": [addition]})
    conversation.run_turn()
    conversation.body["tools"][2]["description"] = "Pays."


EDITS = [
    (
        "system_rerendered",
        "system",
        1,
        lambda conversation: set_item(conversation.body, "system", "You plan trips. Be kind."),
    ),
    ("system_message_hoisted", "messages.3.content.0", 1, hoist_system_message),
    ("tool_set_changed", "tools.2", 1, lambda conversation: conversation.body["tools"].append(make_tool("pay"))),
    ("tool_set_changed", "tools", 1, lambda conversation: conversation.body.pop("tools")),
    (
        "tool_schema_changed",
        "tools.1.description",
        1,
        lambda conversation: set_item(conversation.body["tools"][1], "description", "Books."),
    ),
    ("tool_schema_changed", "tools.2.description", 11, redefine_deferred),
    (
        "first_message_rewritten",
        "messages.0.content.0",
        1,
        lambda conversation: set_item(conversation.messages, 0, make_user_message("Plan a week.")),
    ),
    (
        "message_rewritten",
        "messages.7.content.0",
        8,
        lambda conversation: set_item(conversation.messages, 7, make_user_message("Reworded.")),
    ),
    (
        "rolling_truncation",
        "messages.0.content.0",
        1,
        lambda conversation: set_item(conversation.messages, slice(0, 7), []),
    ),
    (
        "tail_kept",
        "messages.0.content.0",
        1,
        lambda conversation: set_item(conversation.messages, slice(0, 4), [make_user_message("So far: Kyoto.")]),
    ),
    ("turn_removed", "messages.4.content.1", 4, lambda conversation: set_item(conversation.messages, slice(4, 6), [])),
    ("reply_split", "messages.11.content.0", 12, split_reply),
    ("tail_kept", "messages.1.content.1", 1, lambda conversation: set_item(conversation.messages, slice(1, 4), [])),
    (
        "tool_results_rewritten",
        "messages.5.content.0.content",
        6,
        lambda conversation: set_item(conversation.messages[5]["content"][0], "content", "[cleared]"),
    ),
    (
        "tool_use_rewritten",
        "messages.4.content.2.input.query",
        6,
        lambda conversation: set_item(conversation.messages[4]["content"][2]["input"], "query", "hotels"),
    ),
    ("reserialized", "messages.0.content.0", 1, reserialize),
    ("reminder_stripped", "messages.2.content.1", 4, lambda conversation: conversation.messages[2]["content"].pop(1)),
    (
        "history_block_stripped",
        "messages.4.content.1",
        6,
        lambda conversation: conversation.messages[4]["content"].pop(1),
    ),
    (
        "block_inserted",
        "messages.7.content.1",
        8,
        lambda conversation: conversation.messages[7]["content"].append(make_text_block("Also this.")),
    ),
    (
        "system_block_rerendered",
        "messages.3.content.0",
        4,
        lambda conversation: set_item(conversation.messages[3], "content", "In euros."),
    ),
    ("system_blocks_stripped", "messages.3.content.0", 3, lambda conversation: conversation.messages.pop(3)),
    ("media_stripped", "messages.2.content.2", 4, lambda conversation: conversation.messages[2]["content"].pop()),
    (
        "media_stripped",
        "messages.2.content.2",
        4,
        lambda conversation: set_item(conversation.messages[2]["content"], 2, make_text_block("[image]")),
    ),
    ("predecessor_missing", "messages.6.content.0", 6, lambda conversation: conversation.drop_thinking(4)),
    ("predecessor_reordered", "messages.10.content.0", 10, swap_thinking),
    ("predecessor_reordered", "messages.6.content.0", 6, swap_turns_thinking),
    ("tool_use_rewritten", "messages.4.content.2.id", 6, rename_call),
    (
        "tail_kept",
        "messages.0.content.0",
        1,
        lambda conversation: set_item(conversation.messages, slice(0, 8), [make_user_message("So far: Kyoto.")]),
    ),
    ("reply_reordered", "messages.10.content.1", 10, reorder_reply),
    ("thinking_put_back", "messages.10.content.0", 10, reinsert_thinking),
    ("side_call_replayed", "messages.1.content.0", 1, replay_summary),
    ("compaction_mismatch", "messages.3.content.0", 3, compact_on_an_older_model),
]


@pytest.mark.parametrize(("cause", "path", "message", "edit"), EDITS, ids=[edit[0] for edit in EDITS])
def test_an_edit_is_one_finding_however_often_it_is_sent(trip, cause, path, message, edit):
    edit(trip)
    first = len(trip.log)
    assert "bound to a different conversation" in trip.send_messages(on_mismatch="error").error
    trip.run_turn(on_mismatch="drop_block")
    trip.run_turn(on_mismatch="drop_block")

    for log in (trip.log, remove_verdicts(trip.log)):
        report = analyze_log(log)
        assert (report.outcome, list_causes(report)) == ("edit", [cause])
        finding = next(each for each in report.findings if each.severity == "error")
        assert (finding.request, finding.path, finding.requests, finding.effect) == (first, path, 3, "refused")
        assert finding.block.startswith(f"messages.{message}.")
    assert list_causes(analyze_log(trip.log, content=False)) == [cause]


def test_two_mistakes_are_two_findings(trip):
    trip.body["system"] = "You plan short trips."
    trip.run_turn(on_mismatch="drop_block")
    trip.messages[5]["content"][0]["content"] = "[cleared]"
    trip.run_turn(on_mismatch="drop_block")
    report = analyze_log(trip.log)
    assert [(f.cause, f.request) for f in report.findings] == [("system_rerendered", 4), ("tool_results_rewritten", 5)]
    assert analyze_log(trip.log, allowed=["system_rerendered"]).outcome == "edit"
    assert analyze_log(trip.log, allowed=list_causes(report)).outcome == "clean"


@pytest.mark.parametrize(
    ("before", "after", "pattern"),
    [
        ("It is 10:41.", "It is 10:42.", "a timestamp that changes"),
        ("Budget: 900 tokens.", "Budget: 85 tokens.", "a number that changes"),
        ("Be kind.", "Be kind. Be brief.", "a text that grows"),
        ("Be kind. Be brief.", "Be kind.", "a text that is cut short"),
        ("Be  kind.", "Be kind.", "only whitespace differs"),
        ("Be kind.", "Hurry.", None),
    ],
)
def test_a_plain_pattern_is_named(url, before, after, pattern):
    conversation = ScriptedConversation(url, system="Context. " * 30 + before).run_turns("thinking,text")
    conversation.send_messages(system="Context. " * 30 + after)
    [finding] = analyze_log(conversation.log).findings
    assert finding.pattern == pattern
    assert finding.before.endswith(f'{before}"') and finding.after.endswith(f'{after}"') and len(finding.before) < 80


def test_a_reminder_that_was_sent_once_is_caught_without_responses(conversation):
    conversation.messages[0]["content"].append(make_text_block("Reminder: be brief."))
    conversation.run_turn()
    conversation.messages[0]["content"].pop()
    conversation.send_messages()
    report = analyze_log(remove_responses(conversation.log))
    assert list_causes(report) == ["reminder_stripped"]
    assert report.findings[0].effect == "refused_on_new_accounts"
    assert "no recorded response" in report.notes[0]


def test_a_damaged_signature_is_known_only_from_the_400(trip):
    trip.messages[8]["content"][0]["signature"] = trip.messages[8]["content"][0]["signature"][:-8]
    trip.send_messages()
    assert list_causes(analyze_log(trip.log)) == ["signature_damaged"]
    unanswered = analyze_log([*trip.log[:-1], {"request": trip.log[-1]["request"]}])
    assert (list_causes(unanswered), unanswered.blocks.untraced) == ([], 1)


@pytest.mark.parametrize(
    ("damage", "expected_note"),
    [
        (lambda blocks: blocks[0].update(signature=blocks[0]["signature"][:-8]), "shorter"),
        (lambda blocks: blocks[0].update(signature=""), "empty"),
        (lambda blocks: blocks[0].update(signature=blocks[0]["signature"].swapcase()), "differs"),
        (
            lambda blocks: set_item(blocks, 0, {"type": "redacted_thinking", "data": blocks[0]["signature"]}),
            "sent back as",
        ),
        (lambda blocks: blocks.insert(0, {"type": "thinking", "thinking": "Hm.", "signature": "made-up"}), "never had"),
    ],
)
def test_the_kind_of_damage_to_a_signature_is_named(conversation, damage, expected_note):
    conversation.run_turn()
    damage(conversation.messages[1]["content"])
    conversation.send_messages()
    report = analyze_log(conversation.log)
    [finding] = report.findings
    assert (finding.cause, finding.recovered) == ("signature_damaged", False)
    assert expected_note in finding.notes[0]
    assert (report.by_conversation[0].blocks_issued, report.by_conversation[0].blocks_lost) == (1, 1)


def test_a_finding_says_whether_the_agent_recovered(conversation):
    conversation.run_turn()
    conversation.send_messages(system="Changed.")
    assert analyze_log(conversation.log).findings[0].recovered is False
    conversation.drop_thinking(1)
    conversation.run_turn(system="Changed.")
    [finding] = analyze_log(conversation.log).findings
    assert finding.recovered is True


def test_a_block_back_at_the_very_front_is_called_uncertain(conversation):
    conversation.run_turns("thinking,text", "thinking,text")
    first = list(conversation.messages[1]["content"])
    conversation.drop_thinking(1)
    conversation.run_turn()
    conversation.messages[1]["content"] = first
    conversation.send_messages()
    [finding] = [finding for finding in analyze_log(conversation.log).findings if finding.severity == "error"]
    assert finding.cause == "thinking_put_back" and "uncertain" in finding.notes[0]


def test_an_edit_in_a_kept_turn_is_named_behind_a_compaction_block(trip):
    summary = trip.send_messages(messages=trip.messages[:6], compaction={"type": "summarize"}).message
    trip.messages[:6] = [{"role": "assistant", "content": summary["content"]}]
    trip.run_turn()
    clean = analyze_log(trip.log)
    assert (clean.outcome, clean.coverage.compaction, clean.blocks.untraced) == ("clean", 1, 0)
    trip.messages[2] = make_user_message("Reworded.")
    trip.send_messages()
    [finding] = analyze_log(trip.log).findings
    assert (finding.cause, finding.path, finding.block) == (
        "message_rewritten",
        "messages.2.content.0",
        "messages.3.content.0",
    )


def test_two_edits_at_once_are_no_side_call(url):
    other, conversation = (
        ScriptedConversation(url).run_turns("thinking,text"),
        ScriptedConversation(url).run_turns("thinking,text"),
    )
    conversation.messages[0] = make_user_message("Plan a week.")
    conversation.send_messages(tools=[make_tool("search")])
    assert list_causes(analyze_log(other.log + conversation.log)) == ["tool_set_changed", "first_message_rewritten"]
