"""Retention, and the recognition of replies that come back without their thinking."""

import copy

import pytest
from logs import analyze_log, list_causes
from support import ScriptedConversation, make_text_block, make_user_message


def list_reply_indexes(conversation):
    return [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]


def run_turns(conversation, turn_count, select_stripped, shape="thinking,text"):
    """Take turns, and after each remove the thinking of the replies that `select_stripped` returns."""
    for _ in range(turn_count):
        conversation.run_turn(shape)
        conversation.drop_thinking(*select_stripped(list_reply_indexes(conversation)))
    return conversation


@pytest.mark.parametrize(
    ("select_stripped", "turn_count", "retention", "outcome", "severities"),
    [
        (lambda replies: [], 6, 1, "clean", []),
        (lambda replies: replies, 6, 0, "thinking_lost", ["error"]),
        (lambda replies: replies[:-1], 6, 5 / 15, "thinking_lost", ["error"]),
        (lambda replies: replies[:-1], 4, 3 / 6, "clean", ["warning"]),
        (lambda replies: replies[1:], 6, 5 / 15, "thinking_lost", ["error"]),
        (lambda replies: replies[:-1][:1], 6, 11 / 15, "clean", ["warning"]),
    ],
    ids=["all kept", "none kept", "newest kept", "exactly half", "first kept", "oldest removed"],
)
def test_retention_is_the_share_of_blocks_sent(
    conversation, select_stripped, turn_count, retention, outcome, severities
):
    report = analyze_log(run_turns(conversation, turn_count, select_stripped).log)
    assert (report.retention, report.by_conversation[0].retention) == (pytest.approx(retention),) * 2
    assert (report.outcome, [finding.severity for finding in report.findings]) == (outcome, severities)


def test_thinking_is_lost_behind_a_changing_prompt(conversation):
    for minute in range(4):
        conversation.run_turn("thinking,tool_use", system=f"It is 10:0{minute}.")
        conversation.drop_thinking(-2)
    report = analyze_log(conversation.log)
    assert (report.outcome, report.conversations, report.blocks.lost) == ("thinking_lost", 1, 2)


def test_a_clean_conversation_does_not_excuse_one_that_loses_its_thinking(url):
    clean = run_turns(ScriptedConversation(url), 5, lambda replies: [])
    lossy = run_turns(ScriptedConversation(url), 2, lambda replies: replies)
    for log in (clean.log + lossy.log, lossy.log + clean.log, [*lossy.log[:1], *clean.log, *lossy.log[1:]]):
        report = analyze_log(log)
        assert (report.outcome, report.conversations) == ("thinking_lost", 2)
        assert sorted(summary.retention for summary in report.by_conversation) == [0, 1]


def test_an_identical_reply_without_thinking_loses_nothing(url):
    thinking, plain = (
        ScriptedConversation(url).run_turns("thinking,text"),
        ScriptedConversation(url).run_turns("thinking,text"),
    )
    plain.drop_thinking(1)
    plain.log[0]["response"]["content"] = plain.messages[1]["content"]
    plain.run_turn()
    assert analyze_log(thinking.log + plain.log).findings == analyze_log(plain.log + thinking.log).findings == []


@pytest.mark.parametrize("shape", ["thinking,text,text", "thinking,tool_use"])
def test_a_rewritten_reply_is_recognized_by_its_position(conversation, shape):
    for index in range(3):
        conversation.run_turn(shape)
        conversation.messages[-2]["content"] = [make_text_block(f"Calling tools: step {index}")]
        conversation.messages[-1] = make_user_message("Observation: done.")
    report = analyze_log(conversation.log)
    assert (report.outcome, report.conversations, report.retention) == ("thinking_lost", 1, 0)


def test_removing_thinking_with_a_cut_is_excused_unless_the_previous_turn_cut_too(conversation):
    def cut_and_strip():
        del conversation.messages[:2]
        conversation.drop_thinking(*list_reply_indexes(conversation))
        conversation.run_turn()

    conversation.run_turns(*["thinking,text"] * 4)
    cut_and_strip()
    conversation.run_turns("thinking,text", "thinking,text")
    report = analyze_log(conversation.log)
    assert (report.retention, report.findings) == (1, [])
    for _ in range(8):
        cut_and_strip()
    assert analyze_log(conversation.log).outcome == "thinking_lost"


def test_removing_thinking_after_the_binding_error_is_excused(conversation):
    conversation.run_turns("thinking,text", "thinking,text").body["system"] = "You plan trips. It is 10:00."
    conversation.send_messages()
    conversation.drop_thinking(1, 3)
    conversation.run_turns("thinking,text", "thinking,text")
    report = analyze_log(conversation.log)
    assert ([finding.cause for finding in report.findings], report.retention) == (["system_rerendered"], 1)


def test_a_side_call_does_not_count_but_a_retry_does(conversation):
    conversation.run_turns("thinking,text", "thinking,text")
    stripped = copy.deepcopy(conversation)
    stripped.drop_thinking(1, 3)
    conversation.send_messages(system="You write titles.", tools=[], messages=stripped.messages)
    assert analyze_log(conversation.log).retention == 1
    conversation.send_messages(messages=stripped.messages)
    assert analyze_log(conversation.log).retention == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("is_removed", "pattern"),
    [
        (lambda block: block.get("thinking") == "", "every block with empty text is left out"),
        (lambda block: block["type"] == "redacted_thinking", "every `redacted_thinking` block is left out"),
    ],
)
def test_the_pattern_of_the_lost_blocks_is_named(conversation, is_removed, pattern):
    conversation.run_turn(thinking={"type": "adaptive", "display": "summarized"})
    for shape in ("thinking,text", "redacted_thinking,text"):
        branch = copy.deepcopy(conversation)
        branch.run_turn(shape)
        content = branch.messages[-2]["content"]
        if is_removed(content[0]):
            del content[0]
            branch.send_messages()
            assert [finding.pattern for finding in analyze_log(branch.log).findings] == [pattern]
            return
    pytest.fail("no reply had a block to remove")


@pytest.mark.parametrize("removed_index", [0, 1, 2])
def test_a_split_run_is_one_error(conversation, removed_index):
    conversation.run_turn("thinking,redacted_thinking,thinking,text")
    del conversation.messages[1]["content"][removed_index]
    conversation.run_turn(on_mismatch="drop_block")
    assert list_causes(analyze_log(conversation.log)) == ["thinking_run_split"]


def test_a_signature_that_the_logger_emptied_is_unknown(conversation):
    conversation.run_turns("thinking,text", "thinking,redacted_thinking,text", "thinking,text")
    log = copy.deepcopy(conversation.log)
    log[1]["response"]["content"][0]["signature"] = ""
    report = analyze_log(log)
    assert (report.outcome, report.findings, report.blocks.untraced) == ("clean", [], 1)


def test_omitted_redacted_blocks_are_one_finding(url):
    conversation = ScriptedConversation(url).run_turns("thinking,text", "thinking,redacted_thinking,text")
    del conversation.messages[3]["content"][1]
    conversation.run_turn(on_mismatch="drop_block")
    assert list_causes(analyze_log(conversation.log)) == ["thinking_run_split"]


def test_inserted_user_text_is_repairable(url):
    conversation = ScriptedConversation(url).run_turns("thinking,text", "thinking,text")
    conversation.messages[2]["content"].append(make_text_block("A reminder."))
    conversation.run_turn(on_mismatch="drop_block")
    [finding] = analyze_log(conversation.log).findings
    assert (finding.cause, finding.repair) == ("block_inserted", "--repair-user-text")
