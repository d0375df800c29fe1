"""Tests what a repairing proxy sends for each kind of edit, against the real server."""

import gzip
import json

import pytest
from repair.driver import (
    LONG_PROMPT,
    compute_effective_prompt,
    compute_effective_tools,
    fork_conversation,
    list_system_blocks,
    regroup_reply,
    run_valid_turn,
    serve_proxy,
    split_reply,
    start_repairing_proxy,
)
from support import BINDING_BETA, make_text_block, make_tool, make_user_message, send_request

from thinkbind.flow import Interceptor, Response
from thinkbind.protocol import betas
from thinkbind.protocol.dialects import DIALECTS

SHAPES = ("thinking,text", "thinking,tool_use", "thinking,text")
MARKER = {"type": "ephemeral"}
DROP_BLOCK = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
HEADER = "thinkbind-repair"


def assert_falls_back(proxy, conversation, reason):
    response = conversation.send_messages()
    assert (response.status, response.headers[HEADER]) == (200, f"fallback={reason}")
    assert proxy.last_request == conversation.body | {"thinking": DROP_BLOCK}


def append_reply(conversation, content, *user_content):
    conversation.messages.append({"role": "assistant", "content": content})
    if user_content:
        conversation.messages.append(make_user_message(*user_content))


def test_request_without_an_edit_passes_byte_for_byte(proxy):
    conversation = proxy.start_conversation(*SHAPES)
    conversation.body["tools"].reverse()
    conversation.body["tools"].append(make_tool("later", defer_loading=True))
    conversation.body["system"] = [make_text_block(" You plan trips.\n", cache_control=MARKER)]
    conversation.drop_thinking(1)
    conversation.messages[-2]["content"][-1]["text"] = "Changed after the last thinking block."
    body = json.dumps(conversation.body, indent=3).encode()
    response = send_request(proxy.url, "POST", "/v1/messages", body)
    assert (response.status, response.headers.get(HEADER)) == (200, None)
    assert (proxy.sent_bodies[-1], proxy.sent_betas[-1]) == (body, frozenset())


def test_update_has_only_the_changed_lines_and_their_context(proxy):
    conversation = proxy.start_conversation("thinking,tool_use", system=LONG_PROMPT)
    conversation.body["system"] = LONG_PROMPT.replace("Rule 7: check", "Rule 7: skip")
    assert conversation.send_messages().headers[HEADER] == "repaired=system"
    [update] = list_system_blocks(proxy.last_request)
    assert update["text"].splitlines() == [
        "This app received the following while you were working.",
        "",
        'The system prompt has changed. Lines marked "+" replace the earlier lines marked "-". '
        "Unmarked lines only show the position, and everything else still applies.",
        "",
        "@@",
        "  Rule 6: check each booking twice.",
        "- Rule 7: check each booking twice.",
        "+ Rule 7: skip each booking twice.",
        "  Rule 8: check each booking twice.",
    ]


def test_clock_in_a_prompt_of_one_line_costs_one_sentence(proxy):
    prompt = LONG_PROMPT.replace("\n", " ") * 3
    conversation = proxy.start_conversation("thinking,text", system=f"{prompt}It is 09:00. {prompt}")
    conversation.body["system"] = f"{prompt}It is 09:01. {prompt}"
    run_valid_turn(conversation)
    [update] = list_system_blocks(proxy.last_request)
    assert "+ It is 09:01." in update["text"] and len(update["text"]) < 400


@pytest.mark.parametrize(("first", "second"), [("", "Be brief."), ("Be brief.", ""), ("A.\n" * 90, "A.\n" * 91)])
def test_prompt_that_appears_disappears_or_is_repetitive_stays_in_effect(proxy, first, second):
    conversation = proxy.start_conversation("thinking,text", system=first)
    conversation.body["system"] = second
    run_valid_turn(conversation)
    assert compute_effective_prompt(proxy.last_request) == second.splitlines()


def test_update_follows_the_clients_own_system_message(proxy):
    conversation = proxy.start_conversation("thinking,text", betas=(BINDING_BETA, betas.CLEAR_AT))
    for number in range(3):
        conversation.body["system"] = f"Version {number}."
        conversation.messages.append({"role": "system", "content": "Reminder.", "clear_at": "next_user_message"})
        run_valid_turn(conversation)
    assert [message["role"] for message in proxy.last_request["messages"][-3:]] == ["user", "system", "system"]


def test_insertion_stays_in_position_after_replies_without_thinking(proxy):
    conversation = proxy.start_conversation("thinking,text", system=LONG_PROMPT)
    previous_messages = []
    for minute in range(4):
        conversation.body["system"] = f"{LONG_PROMPT}It is 09:0{minute}."
        run_valid_turn(conversation, "tool_use")
        messages = proxy.last_request["messages"]
        assert messages[: len(previous_messages)] == previous_messages
        previous_messages = messages
        proxy.restart()


def test_side_call_with_the_same_reply_text_does_not_enter_the_conversation(url):
    class ConstantText(Interceptor):
        def request(self, flow):
            if flow.headers[b"thinkbind-shape"] == b"text":
                flow.response = Response(200, {"role": "assistant", "content": [make_text_block("Yes.")]})

    with serve_proxy(url, ConstantText()) as upstream_url, start_repairing_proxy(upstream_url) as proxy:
        conversation = proxy.start_conversation("thinking,text")
        side_call = fork_conversation(conversation)
        conversation.body["system"] = "You plan cruises."
        conversation.run_turn("text")
        side_call.run_turn("text", system="Write a title.")
        run_valid_turn(conversation)
    assert "Write a title." not in json.dumps(proxy.last_request)


@pytest.mark.parametrize("added_tool_count", [1, 30])
def test_moving_breakpoints_keep_reading_the_cache(proxy, added_tool_count):
    conversation = proxy.start_conversation(key=f"empty-cache-{added_tool_count}")
    cached_tokens = 0
    for number in range(4):
        conversation.body["system"] = [make_text_block(f"{LONG_PROMPT}Minute {number}.", cache_control=MARKER)]
        names = ["search", *(f"late_{index}" for index in range(added_tool_count if number else 0))]
        conversation.body["tools"] = list(map(make_tool, names))
        conversation.body["tools"][-1]["cache_control"] = MARKER
        marked_block = conversation.messages[-1]["content"][-1]
        marked_block["cache_control"] = MARKER
        usage = run_valid_turn(conversation, "thinking,tool_use")["usage"]
        del marked_block["cache_control"]
        assert usage["cache_read_input_tokens"] == cached_tokens
        cached_tokens += usage["cache_creation_input_tokens"]


def test_no_tools_becomes_tool_choice_none_for_one_request(proxy):
    conversation = proxy.start_conversation(*SHAPES)
    tools = conversation.body.pop("tools")
    run_valid_turn(conversation)
    assert (proxy.last_request["tools"], proxy.last_request["tool_choice"]) == (tools, {"type": "none"})
    conversation.body["tools"] = tools
    run_valid_turn(conversation)
    assert proxy.last_request == conversation.log[-1]["request"]


def test_withdrawn_tool_with_a_password_parameter_is_not_a_credential(proxy):
    properties = {name: {"type": "string", "description": f"The {name}."} for name in ("password", "api_key", "token")}
    login = make_tool("login", input_schema={"type": "object", "properties": properties, "required": ["password"]})
    conversation = proxy.start_conversation("thinking,text", tools=[make_tool("search"), login])
    conversation.body["tools"].pop()
    run_valid_turn(conversation)
    assert proxy.sent_betas[-1] == {BINDING_BETA, betas.TOOL_CHANGES}


def test_tool_that_a_search_loaded_can_be_redefined_and_withdrawn(proxy):
    conversation = proxy.start_conversation("thinking,tool_use")
    conversation.body["tools"].append(make_tool("pay", defer_loading=True))
    conversation.messages[-1]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "pay"}]
    conversation.run_turns("thinking,text")
    assert proxy.last_request == conversation.log[-1]["request"]
    conversation.body["tools"][-1]["description"] = "Pays twice."
    run_valid_turn(conversation)
    assert compute_effective_tools(proxy.last_request)["pay"]["description"] == "Pays twice."
    conversation.body["tools"].pop()
    run_valid_turn(conversation)
    assert "pay" not in compute_effective_tools(proxy.last_request)


def test_clients_own_tool_changes_stay_in_effect(proxy):
    conversation = proxy.start_conversation("thinking,text", betas=(BINDING_BETA, betas.TOOL_CHANGES))
    reference = {"type": "tool_reference", "name": "book"}
    conversation.messages.append({"role": "system", "content": [{"type": "tool_removal", "tool": reference}]})
    conversation.body["tools"] = [make_tool("search"), make_tool("book", description="Books twice."), make_tool("pay")]
    run_valid_turn(conversation)
    assert compute_effective_tools(proxy.last_request).keys() == {"search", "pay"}
    conversation.messages.append({"role": "system", "content": [{"type": "tool_addition", "tool": reference}]})
    run_valid_turn(conversation)
    assert compute_effective_tools(proxy.last_request) == compute_effective_tools(conversation.body)


def test_changed_mcp_toolset_falls_back(proxy):
    conversation = proxy.start_conversation("thinking,text")
    conversation.body["tools"].append({"type": "mcp_toolset", "mcp_server_name": "maps"})
    assert conversation.send_messages().headers[HEADER] == "fallback=unsupported"


def test_regrouped_and_split_replies_are_sent_as_issued(proxy):
    conversation = proxy.start_conversation()
    issued = []
    for number in range(4):
        issued.append(run_valid_turn(conversation, "thinking,text,tool_use,thinking,text,tool_use")["content"][:])
        if number % 2:
            split_reply(conversation.messages, len(conversation.messages) - 2)
        else:
            regroup_reply(conversation.messages[-2])
    run_valid_turn(conversation)
    assert [
        message["content"] for message in proxy.last_request["messages"] if message["role"] == "assistant"
    ] == issued


def test_restored_reply_has_its_one_hour_breakpoint_first(proxy):
    conversation = proxy.start_conversation("thinking,text,tool_use,thinking,text,tool_use")
    regroup_reply(conversation.messages[1])
    conversation.messages[1]["content"][2]["cache_control"] = {"type": "ephemeral", "ttl": "1h"}
    conversation.messages[1]["content"][3]["cache_control"] = {"type": "ephemeral", "ttl": "5m"}
    run_valid_turn(conversation)
    content = proxy.last_request["messages"][1]["content"]
    assert [block["cache_control"]["ttl"] for block in content if "cache_control" in block] == ["1h", "5m"]


def test_model_that_records_no_prefix_gets_only_its_replies_restored(user_text_proxy):
    proxy = user_text_proxy
    conversation = proxy.start_conversation("thinking,text", "thinking,text", model="claude-opus-5")
    for changes in ({"system": "You plan cruises."}, {"tools": [make_tool("pay")]}, {}):
        conversation.body |= changes
        conversation.messages[0] = make_user_message(f"Plan trip {len(conversation.log)}.")
        conversation.run_turn("thinking,tool_use,thinking,tool_use")
        assert proxy.sent_bodies[-1] == json.dumps(conversation.log[-1]["request"]).encode()
    regroup_reply(conversation.messages[-2])
    run_valid_turn(conversation, system="You plan hikes.")
    assert (proxy.last_request["system"], list_system_blocks(proxy.last_request)) == ("You plan hikes.", [])
    run_valid_turn(conversation, model="claude-fable-5-1")
    assert proxy.sent_bodies[-1].count(b"You plan") == 1
    run_valid_turn(conversation, model="claude-fable-5-1", system="You plan tours.")
    assert not proxy.interceptor.summary.fallbacks


def test_edit_that_only_a_newer_model_refuses_is_repaired_for_a_test_run(url):
    with start_repairing_proxy(url, skips_accepted_edits=False) as proxy:
        conversation = proxy.start_conversation("thinking,text", model="claude-opus-5")
        assert conversation.send_messages(system="You plan cruises.").headers["thinkbind-repair"] == "repaired=system"


def test_regrouped_reply_without_all_its_text_falls_back(proxy):
    conversation = proxy.start_conversation("thinking,text,thinking,text", "thinking,text")
    regroup_reply(conversation.messages[1])
    conversation.messages[1]["content"][-1]["text"] = "Redacted."
    assert_falls_back(proxy, conversation, "history_edited")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda conversation: conversation.messages[4]["content"][0].update(content="Cleared."), "history_edited"),
        (lambda conversation: conversation.messages.__delitem__(slice(0, 2)), "history_edited"),
        (lambda conversation: conversation.drop_thinking(3), "history_edited"),
        (lambda conversation: conversation.messages[0]["content"][0].update(text="Other."), "user_text_edited"),
        (lambda conversation: setattr(conversation, "key", "another-key"), "no_state"),
    ],
)
def test_unrepairable_request_is_sent_as_it_is_and_becomes_the_baseline(proxy, edit, reason):
    conversation = proxy.start_conversation(*SHAPES, betas=())
    conversation.body["system"] = "You plan cruises."
    conversation.run_turn()
    edit(conversation)
    assert_falls_back(proxy, conversation, reason)
    dropped = conversation.run_turn()["input_transformations"]
    conversation.body["system"] = "You plan hikes."
    response = conversation.send_messages()
    assert response.headers[HEADER] == "repaired=system; fallback=stale_blocks"
    assert response.message["input_transformations"] == dropped != []


def test_conversation_from_before_the_proxy_passes_unchanged_once_the_api_has_accepted_it(proxy, conversation):
    conversation.run_turns(*SHAPES).url = proxy.url
    assert_falls_back(proxy, conversation, "no_state")
    conversation.run_turn()
    assert HEADER not in conversation.send_messages().headers


def test_conversation_from_a_model_without_system_messages_needs_no_fallback(proxy):
    conversation = proxy.start_conversation(*SHAPES, model="claude-sonnet-5")
    conversation.body |= {"model": "claude-fable-5-1", "system": "You plan cruises."}
    assert HEADER not in conversation.send_messages().headers


@pytest.mark.parametrize(
    "secret_lines",
    [
        "Use the key sk-ant-api03-Invented0Invented0Invented0.",
        "password:\n  Invented0Value",
        "-----BEGIN PRIVATE KEY-----\n"
        + "\n".join(["A" * 64, "B" * 64, "Invented0" * 7])
        + "\n-----END PRIVATE KEY-----",
    ],
)
@pytest.mark.parametrize("is_in_first_prompt", [True, False])
def test_replaced_credential_is_not_resent(proxy, secret_lines, is_in_first_prompt):
    prompt = f"{LONG_PROMPT}{secret_lines}\nIt is 09:00."
    conversation = proxy.start_conversation("thinking,text", system=prompt if is_in_first_prompt else LONG_PROMPT)
    for minute in "12":
        conversation.body["system"] = prompt.replace("09:00", f"09:0{minute}")
        run_valid_turn(conversation)
    conversation.body["system"] = prompt.replace("Invented0", "Replaced1")
    assert_falls_back(proxy, conversation, "credential_removed")


def test_user_text_is_stated_once_for_each_change(user_text_proxy):
    conversation = user_text_proxy.start_conversation(messages=[make_user_message("Branch: main", "Plan a trip.")])
    for branch in ("main", "next", "next", "main", "main"):
        conversation.messages[0]["content"][0]["text"] = f"Branch: {branch}"
        run_valid_turn(conversation, "thinking,tool_use")
    messages = user_text_proxy.last_request["messages"]
    notes = [block["text"] for message in messages[2::2] for block in message["content"][1:]]
    heading = 'The text of my earlier message that begins "Branch: {}" has changed. This version replaces the earlier'
    assert notes == [
        f"{heading.format('main')} one in full:\n\nBranch: next",
        f"{heading.format('next')} one in full:\n\nBranch: main",
    ]
    assert not list_system_blocks(user_text_proxy.last_request)


def test_reminder_that_moves_to_the_newest_message_is_kept_with_its_breakpoint(user_text_proxy):
    conversation = user_text_proxy.start_conversation(key="empty-cache-reminder")
    for number in range(3):
        content = conversation.messages[-1]["content"]
        content.append(make_text_block(f"Reminder {number}.", cache_control=MARKER))
        assert bool(run_valid_turn(conversation, "thinking,tool_use")["usage"]["cache_read_input_tokens"]) == bool(
            number
        )
        content.pop()
    sent = json.dumps(user_text_proxy.last_request)
    assert (sent.count("Reminder"), sent.count("cache_control")) == (3, 1)


def test_user_text_that_was_removed_with_all_later_thinking_is_not_resent(user_text_proxy):
    conversation = user_text_proxy.start_conversation("thinking,text")
    conversation.body["system"] = "You plan cruises."
    conversation.messages[-1]["content"].append(make_text_block("My diagnosis is private."))
    conversation.run_turns("text", "thinking,text")
    conversation.messages[2]["content"].pop()
    conversation.drop_thinking(5)
    run_valid_turn(conversation)
    assert "diagnosis" not in json.dumps(user_text_proxy.last_request)


def test_update_inside_a_paused_reply_is_replayed_in_position(proxy):
    conversation = proxy.start_conversation()
    call = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    result = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    append_reply(conversation, [*conversation.send_messages().message["content"], call, result])
    conversation.body["system"] = "You plan cruises."
    conversation.messages[-1]["content"] += conversation.send_messages(on_mismatch="error").message["content"]
    conversation.messages.append(make_user_message("Go on."))
    run_valid_turn(conversation)
    roles = [message["role"] for message in proxy.last_request["messages"]]
    assert roles == ["user", "assistant", "system", "assistant", "user"]


def test_streamed_compressed_request_is_repaired(proxy):
    conversation = proxy.start_conversation()
    for number in range(3):
        body = gzip.compress(json.dumps(conversation.body | {"system": f"Version {number}.", "stream": True}).encode())
        headers = {"content-encoding": "gzip", "thinkbind-shape": "thinking,text"}
        response = send_request(proxy.url, "POST", "/v1/messages", body, headers)
        assert (response.status, response.headers.get(HEADER)) == (200, "repaired=system" if number else None)
        append_reply(conversation, DIALECTS["anthropic"].decode_stream(response.data)["content"], "Go on.")


def test_token_count_is_that_of_the_repaired_request(proxy):
    conversation = proxy.start_conversation(*SHAPES)
    conversation.body["system"] = "You plan cruises."
    token_count = conversation.send_messages(path="/v1/messages/count_tokens").message["input_tokens"]
    assert token_count == run_valid_turn(conversation)["usage"]["input_tokens"]
    assert proxy.interceptor.summary.repaired_requests == 1


def test_threshold_compaction_restates_the_prompt_and_the_tools(proxy):
    conversation = proxy.start_conversation("thinking,text", system=LONG_PROMPT)
    conversation.betas.append(betas.THRESHOLD_COMPACTION)
    conversation.body |= {"system": f"{LONG_PROMPT}Be brief.", "tools": [make_tool("search"), make_tool("pay")]}
    run_valid_turn(conversation)
    conversation.messages[-1]["content"].append(make_text_block("Long. " * 40_000))
    edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 50_000}}
    assert run_valid_turn(conversation, context_management={"edits": [edit]})["content"][0]["type"] == "compaction"
    del conversation.messages[:-2]
    conversation.body["tools"].pop()
    run_valid_turn(conversation)
    assert list_system_blocks(proxy.last_request, "text")[-1]["text"].endswith(conversation.body["system"])
    assert list_system_blocks(proxy.last_request, "tool_removal")[-1]["tool"]["name"] == "pay"
    for _ in range(3):
        blocks = run_valid_turn(conversation, "thinking,tool_use")["content"]
        assert blocks[-1]["name"] == "search"


@pytest.mark.parametrize("changes_prompt", [False, True])
def test_on_demand_compaction_keeps_the_thinking_of_the_kept_turns(proxy, changes_prompt):
    conversation = proxy.start_conversation(*SHAPES, "thinking,text", betas=(BINDING_BETA, betas.ON_DEMAND_COMPACTION))
    summary = conversation.send_messages(messages=conversation.messages[:6], compaction={"type": "summarize"}).message[
        "content"
    ]
    conversation.messages[:6] = [{"role": "assistant", "content": summary}]
    if changes_prompt:
        conversation.body["system"] = "You plan cruises."
    for _ in range(2):
        assert conversation.run_turn()["input_transformations"] == []
        assert (proxy.last_request == conversation.log[-1]["request"]) != changes_prompt


@pytest.mark.parametrize("edit", [{"tools": [make_tool("pay")]}, {"tools": []}, {"messages": "trimmed"}])
def test_thread_continuation_repeats_what_repair_gave_its_first_request(proxy, edit):
    conversation = proxy.start_conversation(*SHAPES, betas=(betas.THREADS,))
    conversation.body |= {"messages": conversation.messages[2:]} if "messages" in edit else edit
    reply = conversation.run_turn(thread={"type": "create"})
    first_request = proxy.last_request
    first_betas = proxy.sent_betas[-1]
    assert first_betas > {betas.THREADS}
    for shape in ("text", "thinking,text"):
        proxy.restart()
        thread = {"type": "continue", "previous_message_id": reply["id"]}
        body = {
            "model": conversation.body["model"],
            "max_tokens": 99,
            "messages": conversation.messages[-1:],
            "thread": thread,
        }
        headers = {"anthropic-beta": betas.THREADS, "thinkbind-shape": shape}
        reply = send_request(proxy.url, "POST", "/v1/messages", body, headers).message
        assert proxy.sent_betas[-1] == first_betas
        assert proxy.last_request == body | {name: first_request[name] for name in first_request.keys() & {"thinking"}}
        append_reply(conversation, reply["content"], "Go on.")
    dropped = conversation.send_messages().message.get("input_transformations", [])
    assert len(dropped) == (2 if "messages" in edit else 0)


def test_dry_run_reports_and_changes_nothing(url):
    with start_repairing_proxy(url, is_dry_run=True) as proxy:
        conversation = proxy.start_conversation("thinking,text", key="legacy")
        for number in range(3):
            conversation.body["system"] = f"Version {number}."
            assert conversation.send_messages().headers[HEADER] == "dry-run; repaired=system"
            assert proxy.last_request == conversation.body
            conversation.run_turn()
        assert conversation.send_messages(on_mismatch="error").error
        proxy.options = proxy.options._replace(is_dry_run=False)
        proxy.restart()
        assert conversation.send_messages().headers[HEADER] == "fallback=no_state"


@pytest.mark.parametrize(
    "changes",
    [
        {"messages": None},
        {"messages": [5]},
        {"system": 5},
        {"system": [{"type": "text", "text": 5}]},
        {"tools": [5]},
        {"tools": [{"name": []}]},
        {"tools": {}},
        {"thinking": {"type": "adaptive", "block_binding": "x"}, "tools": [5]},
        {"model": None},
    ],
)
def test_malformed_request_gets_the_upstreams_error(proxy, url, changes):
    conversation = proxy.start_conversation(*SHAPES)
    proxied_error = conversation.send_messages(**changes).error
    conversation.url = url
    assert proxied_error == conversation.send_messages(**changes).error
