"""The ledger and the seals are two sources for one judge, so the checker must say what the server said."""

import copy

from hypothesis import given
from hypothesis import strategies as st
from logs import analyze_log, list_causes, remove_responses, remove_verdicts
from support import BINDING_BETA, ScriptedConversation, make_text_block, make_tool, make_user_message

SHAPES = [
    "thinking,text",
    "thinking,tool_use",
    "text,thinking,redacted_thinking,text",
    "thinking,tool_use,thinking,tool_use",
]
MODELS = ["claude-fable-5-1", "claude-fable-5-1", "claude-opus-5-5", "claude-opus-5"]


def list_replies(conversation):
    return [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]


def select_option(options, number):
    return options[number % len(options)]


def rewind(conversation, number):
    del conversation.messages[select_option(list_replies(conversation), number) or len(conversation.messages) :]


def add_cache_marker(conversation, number):
    conversation.messages[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}


def strip_oldest(conversation, number):
    conversation.drop_thinking(*list_replies(conversation)[: number % 3])


def compact(conversation, number):
    upto = select_option(list_replies(conversation), number)
    if upto:
        summary = conversation.send_messages(
            on_mismatch="drop_block", messages=conversation.messages[:upto], compaction={"type": "summarize"}
        )
        conversation.messages[:upto] = [{"role": "assistant", "content": summary.message["content"]}]


HARMLESS = [
    lambda conversation, number: None,
    lambda conversation, number: conversation.body["tools"].reverse(),
    lambda conversation, number: conversation.body.update(model=select_option(MODELS[:3], number)),
    rewind,
    add_cache_marker,
    strip_oldest,
    compact,
]
HARMFUL = [
    lambda conversation, number: conversation.body.update(system=f"Prompt {number % 3}."),
    lambda conversation, number: conversation.body.update(tools=[make_tool("search"), make_tool(f"other{number % 2}")]),
    lambda conversation, number: conversation.body.update(model=select_option(MODELS, number)),
    lambda conversation, number: select_option([m for m in conversation.messages if m["role"] == "user"], number)[
        "content"
    ].append(make_text_block("Inserted.")),
    lambda conversation, number: conversation.drop_thinking(select_option(list_replies(conversation), number)),
    lambda conversation, number: conversation.messages.__setitem__(
        slice(0, select_option(list_replies(conversation), number)),
        [make_user_message("A summary.")] * bool(select_option(list_replies(conversation), number)),
    ),
    lambda conversation, number: conversation.body.update(
        copy.deepcopy({key: select_option(conversation.log, number)["request"][key] for key in ("system", "messages")})
    ),
]


def build_step_strategy(steps):
    return st.lists(
        st.tuples(st.sampled_from(steps), st.integers(0, 50), st.sampled_from(SHAPES)), min_size=2, max_size=9
    )


def apply_steps(url, steps, key="test-key", on_mismatch="drop_block"):
    conversation = ScriptedConversation(url, key=key, betas=[BINDING_BETA, "compact-2026-09-04"])
    conversation.run_turn(on_mismatch=on_mismatch)
    for move, number, shape in steps:
        move(conversation, number)
        conversation.run_turn(shape, on_mismatch)
    return conversation.log


def list_server_verdicts(log):
    return [[(each["path"], each["reason"]) for each in line["response"]["input_transformations"]] for line in log]


def list_failing_blocks(report):
    return [[(each.path, each.reason) for each in exchange.failing] for exchange in report.exchanges]


@given(build_step_strategy(HARMLESS + HARMFUL), st.booleans(), st.randoms())
def test_the_checker_fails_what_the_server_failed_in_any_line_order(url, steps, enforced, random):
    log = apply_steps(url, steps) if enforced else apply_steps(url, steps, "legacy-key", None)
    edited = any(reason == "prefix_binding_mismatch" for verdict in list_server_verdicts(log) for _, reason in verdict)
    for lines in (log, random.sample(log, len(log))):
        report = analyze_log(remove_verdicts(lines))
        assert list_failing_blocks(report) == list_server_verdicts(lines)
        edits = [each for each in report.findings if each.severity == "error" and each.cause != "thinking_lost"]
        errors = {finding.effect for finding in edits}
        assert bool(errors - {"unchecked"}) == edited  # a rewind may start a conversation that never meets the check
    assert "verdict_differs" not in list_causes(analyze_log(log), "warning")


@given(build_step_strategy(HARMLESS), st.integers(0, 6), st.randoms())
def test_no_part_of_a_clean_log_gives_a_finding(url, steps, start, random):
    log = remove_verdicts(apply_steps(url, steps))
    some = [line for line in log if random.random() < 0.7]
    for lines in (log, log[start:], some, remove_responses(log), remove_responses(log[start:])):
        assert analyze_log(lines).outcome != "edit"
