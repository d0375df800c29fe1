"""Fingerprints, costs and merged reports."""

import random

import pytest
from logs import RULES, analyze_log, parse_line
from msgspec.structs import replace
from support import ScriptedConversation, make_tool, make_user_message

from thinkbind.analysis.analyzer import TrafficAnalyzer
from thinkbind.analysis.interceptors import build_exchange
from thinkbind.analysis.merging import merge_reports
from thinkbind.analysis.outcome import Note, NoteKind, ReportFacts
from thinkbind.analysis.report import ScenarioSummary, TokenCount

PROMPT = "You are the travel agent of a small company. Today is {date}. The user is {user}, in /home/{user}."


def record_system_change(url, before, after, turn_count=1, **fields):
    conversation = ScriptedConversation(url, system=before, **fields).run_turns(*["thinking,text"] * turn_count)
    conversation.run_turn(system=after, on_mismatch="drop_block")
    return conversation.log


def get_fingerprint(log, content=True):
    [finding] = analyze_log(log, content=content).findings
    return finding.fingerprint


@pytest.mark.parametrize(
    "template",
    [
        PROMPT,
        "Today is {date}. You plan trips for {user}.",
        "Session 3f{date}\nPlan.",
        "You are a travel agent helping {user} Smith with trips. Today is {date}.",
        "You are {user}'s travel agent. Today is {date}.",
    ],
)
def test_a_fingerprint_ignores_dates_users_indexes_and_stored_text(url, template):
    first = record_system_change(
        url, *(template.format(date=date, user="Ann") for date in ("9 May, Sunday", "10 May, Monday"))
    )
    second = record_system_change(
        url, *(template.format(date=date, user="Bo") for date in ("30 June, Friday", "1 July, Saturday")), turn_count=3
    )
    assert get_fingerprint(first) == get_fingerprint(second) == get_fingerprint(second, content=False)


def test_fingerprints_separate_agents_and_kinds_of_change(url):
    prompt = PROMPT.format(date=1, user="Ann")
    logs = [
        record_system_change(url, prompt, prompt.replace("1", "2")),
        record_system_change(url, prompt, f"{prompt} Memory: likes trains."),
        record_system_change(url, "You answer billing questions. 1", "You answer billing questions. 2"),
        record_system_change(url, "You are Ada. 1", "You are Ada. 2"),
        record_system_change(url, "You are Max. 1", "You are Max. 2"),
        record_system_change(url, "You help. 1", "You help. 2"),
        record_system_change(url, "You help. 1", "You help. 2", tools=[make_tool("refund")]),
    ]
    assert len(set(map(get_fingerprint, logs))) == len(logs)


def test_a_fingerprint_is_the_same_in_every_release(url):
    assert get_fingerprint(record_system_change(url, "You plan trips. 1", "You plan trips. 2")) == "bd348d39210b0528"


def test_costs_are_exact_if_usage_has_the_counts(url):
    log = record_system_change(url, "One", "Two", turn_count=2)
    for line, write_tokens in zip(log, (900, 100, 1200), strict=True):
        line["response"]["usage"] = {
            "input_tokens": 0,
            "output_tokens": 500,
            "output_tokens_details": {"thinking_tokens": 300},
            "cache_creation_input_tokens": write_tokens,
            "cache_read_input_tokens": 900 if write_tokens == 100 else 0,
        }
    [bug] = analyze_log(log).bugs
    assert (bug.thinking_lost, bug.cache_rewritten) == (TokenCount(600), TokenCount(1000))


def test_costs_are_estimates_if_usage_has_only_totals(url):
    log = record_system_change(url, "One", "Two", tools=[])
    for line in log:
        line["response"]["usage"] = {"input_tokens": 1000, "output_tokens": 500}
    [bug] = analyze_log(log).bugs
    assert bug.cache_rewritten == TokenCount(1000, is_estimate=True)
    assert bug.thinking_lost.is_estimate
    assert 400 < bug.thinking_lost.tokens < 500


@pytest.mark.parametrize("usage", [None, "many", {"input_tokens": -1}, {"output_tokens": 10**400}])
def test_malformed_usage_gives_no_cost(url, usage):
    log = record_system_change(url, "One", "Two")
    for line in log:
        line["response"]["usage"] = usage
    [bug] = analyze_log(log).bugs
    assert (bug.thinking_lost, bug.cache_rewritten) == (None, None)


@pytest.fixture
def disjoint_logs(url):
    """Logs with a repeated edit, lost thinking, an unrecorded response and an unchecked request."""
    lossy = ScriptedConversation(url, messages=[make_user_message("Hello")]).run_turns(
        "thinking,tool_use", "thinking,text"
    )
    lossy.drop_thinking(1)
    lossy.send_messages()
    del lossy.log[-1]["response"]
    thread = {"type": "continue", "previous_message_id": "msg_unknown"}
    return [
        *(record_system_change(url, f"Trip {number}", "Trip 99", 1 + number % 2) for number in range(4)),
        lossy.log,
        [{"request": ScriptedConversation(url, thread=thread).body}],
    ]


def test_merged_reports_equal_the_report_on_the_whole_log(disjoint_logs):
    expected = analyze_log([line for log in disjoint_logs for line in log])
    assert merge_reports(list(map(analyze_log, disjoint_logs))) == expected
    assert [bug.conversations for bug in expected.bugs] == [4, 1]


def test_partitions_of_an_interleaved_log_merge_by_request_index(disjoint_logs):
    first, second = disjoint_logs[0], disjoint_logs[1]
    whole = [second[0], first[0], second[1], first[1], second[2]]
    parts = [analyze_log(first, request_indexes=[1, 3]), analyze_log(second, request_indexes=[0, 2, 4])]
    merged = merge_reports(parts, request_indexes=[[1, 3], [0, 2, 4]])
    assert merged == analyze_log(whole)


def test_the_outcome_of_a_merged_report_follows_from_the_whole(url):
    clean = analyze_log(ScriptedConversation(url).run_turns("thinking,text", "thinking,text").log)
    assert merge_reports([]).outcome == "nothing_checked"
    merged = merge_reports([clean, analyze_log([])])
    assert (merged.outcome, merged.notes) == ("clean", [])
    stopped = merge_reports([clean], ReportFacts([Note(NoteKind.COMMAND_STOPPED, "stopped")]))
    assert merge_reports([clean, stopped]).outcome == "nothing_checked"


def test_a_scenario_keeps_its_own_request_numbers(disjoint_logs):
    parts = [
        replace(analyze_log(log), scenarios=[ScenarioSummary(name, "edit")])
        for name, log in zip(("baseline", "clock"), disjoint_logs, strict=False)
    ]
    finding = merge_reports(parts).findings[1]
    assert (finding.scenario, finding.request) == ("clock", 4)
    assert finding.title.startswith("request 3 changed")


def test_equal_replies_are_attributed_to_the_conversation_that_sends_them_back(url):
    other = ScriptedConversation(url).run_turns("thinking,text", "thinking,text")
    conversation = ScriptedConversation(url).run_turns("thinking,text", "thinking,tool_use")
    conversation.drop_thinking(1)
    conversation.send_messages()
    [finding] = analyze_log(other.log + conversation.log).findings
    assert (finding.cause, finding.origin) == ("thinking_lost", 2)


def test_a_reply_is_bound_to_its_own_mcp_listing():
    def make_reply(number):
        listing = {"type": "mcp_tool_listing", "mcp_server_name": "docs", "tools": [make_tool(f"tool_{number}")]}
        thinking = {"type": "thinking", "thinking": "", "signature": f"signature-{number}"}
        return {"role": "assistant", "content": [listing, thinking, {"type": "text", "text": f"Reply {number}"}]}

    messages = [make_user_message("Hello")]
    log = []
    for number in range(3):
        tools = [{"type": "mcp_toolset", "mcp_server_name": "docs"}]
        request = {"model": "claude-fable-5-1", "max_tokens": 9, "tools": tools, "messages": messages}
        log.append({"request": request, "status": 200, "response": make_reply(number)})
        messages = [*messages, make_reply(number), make_user_message("More")]
    assert analyze_log(log).outcome == "clean"


def make_assumed_log(system, reply_texts, first_messages=()):
    """Return a conversation whose signatures are derived from the replies' texts, as a reader's stand-ins are."""
    messages = [*first_messages, make_user_message(f"Hello, {system}")]
    log = []
    for text in reply_texts:
        reply = make_assumed_reply(text)
        request = {"model": "claude-fable-5-1", "max_tokens": 9, "system": system, "messages": messages}
        log.append({"request": request, "response": reply, "has_assumed_thinking": True})
        messages = [*messages, reply, make_user_message(f"More {len(log)}")]
    return log


def make_assumed_reply(text):
    thinking = {"type": "thinking", "thinking": "", "signature": f"stand-in {text}"}
    return {"role": "assistant", "content": [thinking, {"type": "text", "text": text}]}


@pytest.mark.parametrize("seed", range(20))
def test_shared_stand_in_signatures_give_no_false_edit_in_any_order(seed):
    example = [make_user_message("Example"), make_assumed_reply("Few-shot answer")]
    log = [
        line
        for name in ("one", "two")
        for line in make_assumed_log(name, ["Done.", f"A {name}", "Done.", f"B {name}"], example)
    ]
    generator = random.Random(seed)
    generator.shuffle(log)
    report = analyze_log([line | {"source": f"pod-{generator.randrange(2)}"} for line in log])
    assert (report.outcome, report.findings, report.conversations) == ("clean", [], 2)
    assert "thinking was assumed for 8 of the requests" in report.notes[0]


def test_a_refused_request_is_not_recovered_by_an_earlier_one_that_the_log_lists_later(url):
    conversation = ScriptedConversation(url).run_turns("thinking,text")
    conversation.send_messages(system="Changed")
    [finding] = analyze_log(conversation.log[::-1]).findings
    assert finding.recovered is False


def test_an_injected_error_is_no_finding(url):
    analyzer = TrafficAnalyzer(RULES)
    response = {"type": "error", "error": {"type": "invalid_request_error", "message": "prompt is too long"}}
    line = {"request": ScriptedConversation(url).body, "status": 400, "response": response}
    exchange = build_exchange(parse_line(line, analyzer), None)
    assert not analyzer.analyze(replace(exchange, is_injected_fault=True)).findings
    assert [finding.cause for finding in analyzer.analyze(exchange).findings] == ["request_refused"]


def test_assumed_thinking_is_never_lost():
    log = make_assumed_log("one", ["First", "Second", "Third"])
    messages = log[2]["request"]["messages"]
    messages[1] = {"role": "assistant", "content": messages[1]["content"][1:]}
    report = analyze_log(log)
    assert (report.findings, report.retention) == ([], None)
