"""What is and is not a finding: models, accounts, side calls, lost thinking, untraced blocks, recorded verdicts."""

import copy

from logs import analyze_log, list_causes, remove_responses, remove_verdicts
from support import BINDING_BETA, ScriptedConversation, make_user_message

TWO_TURNS = ("thinking,text", "thinking,tool_use")


def test_a_model_switch_is_no_edit(conversation):
    conversation.run_turns(*TWO_TURNS).run_turn(model="claude-opus-5")
    conversation.run_turn()
    report = analyze_log(remove_verdicts(conversation.log))
    assert (report.outcome, list_causes(report, "warning")) == ("clean", ["model_switched"])
    assert [failing.reason for failing in report.exchanges[2].failing] == ["model_binding_mismatch"] * 2


def test_another_account_is_known_from_the_apis_answer(url):
    conversation = ScriptedConversation(url, model="claude-sonnet-5-5").run_turns(*TWO_TURNS)
    conversation.key = "another-key"
    conversation.run_turn()
    report = analyze_log(conversation.log)
    assert (report.outcome, list_causes(report, "warning")) == ("clean", ["account_switched"])
    assert report.exchanges[2].failing == report.exchanges[2].recorded != []


def test_an_edit_on_a_model_without_the_check_is_an_error_until_the_conversation_meets_one(url):
    conversation = ScriptedConversation(url, model="claude-opus-5").run_turns(*TWO_TURNS)
    conversation.body["system"] = "Changed."
    conversation.run_turn()
    report = analyze_log(conversation.log)
    assert (report.outcome, report.findings[0].effect, report.exchanges[2].failing) == ("edit", "unchecked", [])
    conversation.run_turn(model="claude-fable-5-1")
    mixed = analyze_log(conversation.log)
    assert (mixed.outcome, list_causes(mixed, "warning")) == ("clean", ["system_rerendered"])


def test_an_edit_that_a_downgrade_hides_becomes_an_error_on_the_way_back(conversation):
    conversation.run_turns(*TWO_TURNS).body["system"] = "Changed."
    conversation.run_turn(model="claude-opus-5")
    assert analyze_log(conversation.log).outcome == "clean"
    conversation.send_messages()
    [finding] = [finding for finding in analyze_log(conversation.log).findings if finding.severity == "error"]
    assert (finding.cause, finding.request, finding.effect) == ("system_rerendered", 3, "refused")


def test_an_older_account_hides_nothing(url):
    conversation = ScriptedConversation(url, key="legacy-key", betas=()).run_turns(*TWO_TURNS)
    conversation.body["system"] = "Changed."
    conversation.run_turns(*TWO_TURNS)
    report = analyze_log(conversation.log)
    assert [(finding.effect, finding.blocks, finding.requests) for finding in report.findings] == [
        ("let_through", 2, 2)
    ]
    assert report.by_conversation[0].mismatched_requests == 2


def test_a_summary_call_that_resends_thinking_under_another_prompt_is_an_edit(conversation):
    conversation.run_turns(*TWO_TURNS).send_messages(system="You summarise.")
    assert list_causes(analyze_log(conversation.log)) == ["system_rerendered"]


def test_side_calls_lose_nothing(conversation):
    conversation.run_turn()
    conversation.send_messages(system="You write titles.", messages=[make_user_message("A title for: Kyoto")])
    transcript = copy.deepcopy(conversation)
    transcript.drop_thinking(1)
    conversation.send_messages(system="You write titles.", messages=transcript.messages)
    alone = analyze_log(conversation.log)
    assert (alone.outcome, alone.findings) == ("nothing_checked", [])
    conversation.run_turn()
    report = analyze_log(conversation.log)
    assert (report.outcome, report.findings) == ("clean", [])


def test_counting_tokens_without_thinking_loses_nothing(conversation, cli, tmp_path):
    conversation.run_turns("thinking,text").drop_thinking(1)
    conversation.send_messages(path="/v1/messages/count_tokens")
    conversation.log[1]["url"] = "/v1/messages/count_tokens"
    (tmp_path / "log.jsonl").write_text(conversation.format_capture())
    assert cli("check", "log.jsonl").returncode == 3


def test_a_side_call_to_a_model_with_the_check_excuses_no_edit(url):
    conversation = ScriptedConversation(url, model="claude-opus-5").run_turns("thinking,text")
    conversation.run_turn(system="Changed.")
    conversation.drop_thinking(1, 3)
    conversation.send_messages(model="claude-fable-5-1", system="You write titles.")
    assert list_causes(analyze_log(conversation.log)) == ["system_rerendered"]


def test_a_retry_at_the_start_of_a_late_log_loses_nothing(conversation):
    conversation.run_turns(*TWO_TURNS).send_messages()
    conversation.run_turns(*TWO_TURNS)
    assert analyze_log(conversation.log[2:]).findings == []


def test_an_unrelated_request_without_a_response_is_no_origin(url):
    late, title = (
        ScriptedConversation(url).run_turns(*TWO_TURNS),
        ScriptedConversation(url, system="Titles.", messages=[make_user_message("A title?")]),
    )
    title.send_messages()
    assert analyze_log([*remove_responses(title.log), late.log[1]]).findings == []


def test_without_responses_each_of_two_identical_conversations_is_followed(url):
    careful, careless = (
        ScriptedConversation(url).run_turns(*TWO_TURNS),
        ScriptedConversation(url).run_turns("thinking,text"),
    )
    careless.send_messages(system="Changed.")
    log = remove_responses([careful.log[0], careless.log[0], careful.log[1], careless.log[1]])
    assert [(finding.cause, finding.request) for finding in analyze_log(log).findings] == [("system_rerendered", 3)]


def test_changed_visible_text_is_a_warning(conversation):
    conversation.run_turn()
    conversation.messages[1]["content"][0]["thinking"] = "[cleared]"
    conversation.run_turn()
    assert list_causes(analyze_log(conversation.log), "warning") == ["thinking_text_changed"]


def test_a_changed_url_is_a_warning(conversation):
    def make_image(token):
        return {"type": "image", "source": {"type": "url", "url": f"{conversation.url}/healthz?token={token}"}}

    conversation.messages[0]["content"].append(make_image(1))
    conversation.run_turn()
    conversation.messages[0]["content"][1] = make_image(2)
    conversation.run_turn()
    report = analyze_log(conversation.log)
    assert (report.outcome, list_causes(report, "warning")) == ("clean", ["url_changed"])


def test_another_refusal_is_a_warning_with_the_apis_words(conversation):
    conversation.run_turns(*TWO_TURNS).send_messages(tool_choice={"type": "any"})
    [finding] = analyze_log(conversation.log).findings
    assert (finding.cause, finding.severity) == ("request_refused", "warning")
    assert "tool_choice" in finding.api_said
    assert analyze_log(conversation.log, content=False).findings[0].api_said is None


def test_a_log_that_starts_late_checks_only_what_it_can_trace(conversation):
    conversation.run_turns(*TWO_TURNS * 2)
    last = analyze_log(conversation.log[-1:])
    assert (last.outcome, last.blocks.untraced, last.blocks.sent_back) == ("nothing_checked", 3, 0)
    late = analyze_log(conversation.log[-2:])
    assert (late.outcome, late.blocks.untraced, late.blocks.sent_back) == ("clean", 2, 1)


def test_an_untraced_block_has_its_first_appearance_as_its_baseline(conversation):
    conversation.run_turns(*TWO_TURNS).send_messages()
    conversation.send_messages(system="Changed.")
    for log in (conversation.log[2:], remove_responses(conversation.log[2:])):
        assert list_causes(analyze_log(log)) == ["system_rerendered"]


def test_a_request_that_the_api_refused_is_no_baseline(conversation):
    conversation.run_turns(*TWO_TURNS).send_messages(system="Changed.")
    conversation.run_turn()
    report = analyze_log(conversation.log[2:])
    assert [(finding.cause, finding.request, finding.notes) for finding in report.findings] == [
        ("system_rerendered", 0, [])
    ]
    assert report.exchanges[1].failing == []


def test_a_drop_before_the_log_starts_is_reported_and_the_blocks_after_it_hold(conversation):
    conversation.run_turns(*TWO_TURNS).messages[2] = make_user_message("Reworded.")
    conversation.run_turn(on_mismatch="drop_block")
    conversation.drop_thinking(3)
    conversation.run_turn(on_mismatch="error")
    report = analyze_log([conversation.log[2], *remove_verdicts(conversation.log[3:])])
    assert (list_causes(report), report.exchanges[1].failing) == (["history_edited"], [])


def test_thinking_behind_an_unseen_compaction_is_untraced(url):
    conversation = ScriptedConversation(url, betas=[BINDING_BETA, "compact-2026-09-04"]).run_turns(
        *TWO_TURNS, "thinking,text"
    )
    summary = conversation.send_messages(messages=conversation.messages[:2], compaction={"type": "summarize"}).message
    del conversation.log[-1]
    conversation.messages[:2] = [{"role": "assistant", "content": summary["content"]}]
    conversation.run_turns(*TWO_TURNS)
    report = analyze_log(remove_verdicts(conversation.log))
    assert (report.outcome, report.findings) == ("clean", [])
    assert (report.blocks.untraced, report.blocks.sent_back) == (1, 3)


def test_where_the_verdicts_differ_the_api_is_right(conversation):
    conversation.run_turns(*TWO_TURNS).run_turn(on_mismatch="drop_block")
    accepted, failed = copy.deepcopy(conversation.log), copy.deepcopy(conversation.log)
    accepted[2]["request"]["system"] = "Changed."
    report = analyze_log(accepted)
    assert (report.outcome, list_causes(report, "warning")) == ("clean", ["verdict_differs"])

    entry = {"type": "thinking_dropped", "path": "messages.3.content.0", "reason": "prefix_binding_mismatch"}
    failed[2]["response"]["input_transformations"] = [entry, {"type": "new_kind", "path": "x", "reason": "new_reason"}]
    [finding] = analyze_log(failed).findings
    assert (finding.severity, finding.block, finding.effect) == ("error", "messages.3.content.0", "dropped")
    assert "bug" in finding.notes[0]


def test_a_thread_is_expanded_and_one_that_started_earlier_is_not_validated(url):
    conversation = ScriptedConversation(url, betas=[BINDING_BETA, "message-threads-2026-08-12"])
    reply = conversation.run_turn(thread={"type": "create"})
    going_on = {"type": "continue", "previous_message_id": reply["id"]}
    conversation.run_turn(thread=going_on, system=None, tools=None, messages=conversation.messages[-1:])
    conversation.messages[2] = make_user_message("Reworded.")
    conversation.send_messages()
    report = analyze_log(conversation.log)
    assert [(finding.cause, finding.block) for finding in report.findings] == [
        ("message_rewritten", "messages.3.content.0")
    ]
    late = analyze_log(conversation.log[1:2])
    assert late.outcome == "nothing_checked" and "thread" in late.exchanges[0].unchecked


def test_a_mocks_constant_signature_gives_no_finding(conversation):
    conversation.run_turns(*TWO_TURNS * 2)
    log = remove_verdicts(conversation.log)
    for line in log:
        for message in (*line["request"]["messages"], line["response"]):
            message["content"] = [b | {"signature": "mock"} if "signature" in b else b for b in message["content"]]
    for lines in (log, remove_responses(log)):
        assert list_causes(analyze_log(lines)) == []


def test_another_conversations_first_request_is_not_taken_for_an_origin(url):
    early, other = (
        ScriptedConversation(url).run_turns(*TWO_TURNS),
        ScriptedConversation(url, system="You sell tickets.").run_turns(*TWO_TURNS),
    )
    report = analyze_log(remove_responses([other.log[0], early.log[1], other.log[1]]))
    assert (report.outcome, report.blocks.untraced) == ("clean", 1)


def test_coverage_counts_what_came_back(conversation):
    conversation.run_turn("thinking,tool_use,thinking,tool_use")
    conversation.messages[-1]["content"][0]["is_error"] = True
    conversation.run_turns("thinking,text,text", "thinking,redacted_thinking,text")
    coverage = analyze_log(conversation.log).coverage
    assert (coverage.tool_success, coverage.tool_failure, coverage.user_turns) == (1, 1, 2)
    assert (
        coverage.has("interleaved_thinking") and coverage.has("parallel_calls") and coverage.has("neighbouring_texts")
    )
    assert not coverage.has("redacted_thinking") and not coverage.has("compaction")


def test_a_clients_own_summary_counts_as_compaction(conversation):
    conversation.run_turns(*TWO_TURNS)
    summary = conversation.send_messages(messages=[make_user_message("Summarise a trip to Kyoto.")]).message["content"][
        -1
    ]["text"]
    conversation.messages[:] = [make_user_message(f"So far: {summary}")]
    conversation.run_turn()
    report = analyze_log(conversation.log)
    assert (report.outcome, report.coverage.compaction) == ("clean", 1)


def test_a_block_that_records_no_prefix_is_not_counted_as_failing(url):
    conversation = ScriptedConversation(url, key="legacy-key").run_turns(*TWO_TURNS)
    conversation.run_turn(model="claude-opus-5")
    listed = conversation.send_messages(system="Changed.").message["input_transformations"]
    [finding] = [finding for finding in analyze_log(conversation.log).findings if finding.severity == "error"]
    assert finding.blocks == len(listed) == 2
