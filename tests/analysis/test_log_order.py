"""The order of a log's lines, and how they are spread over files, does not change the verdict."""

import copy
import itertools

from hypothesis import given
from hypothesis import strategies as st
from logs import analyze_log, list_causes, remove_responses, remove_verdicts
from support import ScriptedConversation, make_tool, make_user_message


def strip_all_thinking(conversation):
    conversation.drop_thinking(*range(1, len(conversation.messages), 2))


def strip_older_thinking(conversation):
    conversation.drop_thinking(*range(1, len(conversation.messages) - 2, 2))


def rewrite_first_message(conversation):
    conversation.messages[0] = make_user_message(f"Plan trip number {len(conversation.log)}.")


def keep_last_turn(conversation):
    conversation.messages[:-2] = [make_user_message("A summary.")]


BEHAVIORS = [
    lambda conversation: None,
    lambda conversation: conversation.body.update(system=f"You plan trips. Turn {len(conversation.log)}."),
    lambda conversation: conversation.body.update(tools=[make_tool("search"), make_tool("pay")]),
    strip_all_thinking,
    strip_older_thinking,
    rewrite_first_message,
    keep_last_turn,
]
PLANS = st.tuples(
    st.sampled_from(BEHAVIORS),
    st.integers(0, 3),
    st.lists(st.sampled_from(["thinking,text", "thinking,tool_use"]), min_size=2, max_size=6),
)


def record_conversation(url, behavior, first_turn, shapes):
    conversation = ScriptedConversation(url, key="legacy-key", betas=())
    for turn, shape in enumerate(shapes):
        conversation.run_turn(shape)
        if turn >= first_turn:
            behavior(conversation)
    return conversation.log


def scatter_lines(log, random):
    lines = [{**line, "source": f"{random.randrange(3)}.jsonl"} for line in log]
    return sorted(random.sample(lines, len(lines)), key=lambda line: line["source"])


@given(st.lists(PLANS, min_size=1, max_size=3), st.randoms())
def test_shuffling_splitting_and_duplicating_keep_the_outcome(url, plans, random):
    log = [line for plan in plans for line in record_conversation(url, *plan)]
    twins = [line for plan in plans for line in record_conversation(url, *plan)]
    for prepare_log in (remove_verdicts, remove_responses):
        expected = analyze_log(prepare_log(log)).outcome
        for lines in (log, log + copy.deepcopy(log), log + twins):
            assert analyze_log(scatter_lines(prepare_log(lines), random)).outcome == expected


def test_a_scrubbed_signature_identifies_a_block_within_its_own_file(url):
    def record_scrubbed(source, system, second_system):
        conversation = ScriptedConversation(url, key="legacy-key", betas=(), system=system).run_turns("thinking,text")
        conversation.send_messages(system=second_system)
        first, second = conversation.log
        first["response"]["content"][0]["signature"] = "scrubbed"
        second["request"]["messages"][1]["content"][0]["signature"] = "scrubbed"
        return [{**line, "source": source} for line in conversation.log]

    clean = record_scrubbed("a.yaml", "A.", "A.") + record_scrubbed("b.yaml", "B.", "B.")
    assert (analyze_log(clean).outcome, analyze_log(clean).blocks.sent_back) == ("clean", 2)
    assert list_causes(analyze_log(clean + record_scrubbed("c.yaml", "C.", "Changed."))) == ["system_rerendered"]


def list_verdicts_in_every_order(log):
    reports = map(analyze_log, itertools.permutations(log))
    return {(report.outcome, *sorted(finding.cause for finding in report.findings)) for report in reports}


def test_a_signature_that_repeats_within_a_file_is_no_edit_in_any_order(url):
    log = remove_verdicts(record_conversation(url, lambda conversation: None, 0, ["thinking,text"] * 4))
    for line in log:
        for message in (*line["request"]["messages"][1::2], line["response"]):
            message["content"][0]["signature"] = "scrubbed"
    assert list_verdicts_in_every_order(log) == {("nothing_checked",)}


def test_thinking_removed_after_a_refusal_is_not_lost_in_any_order(url):
    conversation = ScriptedConversation(url).run_turns("thinking,text", "thinking,text")
    conversation.body["system"] = "Changed."
    conversation.send_messages()
    strip_all_thinking(conversation)
    conversation.send_messages()
    assert list_verdicts_in_every_order(conversation.log) == {("edit", "system_rerendered")}


def test_a_log_without_responses_shows_thinking_that_is_sent_only_once(url):
    log = record_conversation(url, strip_older_thinking, 0, ["thinking,text"] * 6)
    report = analyze_log(remove_responses(log))
    assert (report.outcome, report.retention) == ("thinking_lost", analyze_log(log).retention)


def test_an_unrecorded_reply_is_not_taken_for_the_rewritten_reply_of_an_identical_request(url):
    other = ScriptedConversation(url).run_turns("thinking,text").log
    conversation = ScriptedConversation(url).run_turns("text")
    conversation.messages[1]["content"] = "Another answer."
    log = conversation.run_turns("thinking,text", "thinking,text").log
    assert list_verdicts_in_every_order(other + remove_responses(log[:1]) + log[1:]) == {("clean",)}


def test_a_removed_turn_is_no_inserted_block_in_a_log_without_responses(url):
    conversation = ScriptedConversation(url, key="legacy-key", betas=())
    for turn, shape in enumerate(["thinking,tool_use"] * 3 + ["tool_use"] * 2 + ["thinking,tool_use"] * 2):
        if turn in (4, 6):
            del conversation.messages[1:3]
        conversation.run_turn(shape)
    assert list_causes(analyze_log(remove_responses(conversation.log))) == list_causes(analyze_log(conversation.log))
