"""The refusals that depend on the model, the platform or the thread, the context window, and the mismatch header."""

import base64
import sqlite3
from contextlib import closing

import anthropic
import pytest
from support import BINDING_BETA, ScriptedConversation, make_text_block, make_tool, make_user_message

from thinkbind.protocol import betas

ALL_BETAS = [BINDING_BETA, betas.INLINE_TOOLS, betas.PER_MESSAGE_EFFORT, betas.CLEAR_AT, betas.ON_DEMAND_COMPACTION]
HEADER = "anthropic-thinking-prefix-mismatch"
USER = make_user_message("Hello.")
CACHED = {"cache_control": {"type": "ephemeral"}}
THINKING_OFF = {"model": "claude-opus-5", "thinking": {"type": "disabled"}}
LOW_EFFORT = {"role": "system", "content": [], "output_config": {"effort": "low"}}
REMOVAL = {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "book"}}]}
SERVER_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
SERVER_RESULT = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
PAUSED_TURN = {"role": "assistant", "content": [SERVER_CALL, SERVER_RESULT]}
OPEN_TURN = {
    "role": "assistant",
    "content": [SERVER_CALL, {"type": "tool_use", "id": "t", "name": "book", "input": {}}],
}
RESULT = {"type": "tool_result", "tool_use_id": "t"}
DEFERRED_ONLY = {"tools": [make_tool("book", defer_loading=True)]}


def make_inline_tools(*definitions):
    blocks = [{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": d}} for d in definitions]
    return {"role": "system", "content": blocks}


@pytest.fixture
def conversation(server_url):
    return ScriptedConversation(server_url, betas=ALL_BETAS)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"temperature": 0}, "`temperature` is not supported"),
        ({"model": "claude-opus-4-7", "top_p": 1}, "`top_p` is not supported"),
        ({"top_k": 0}, "`top_k` is not supported"),
        (THINKING_OFF | {"output_config": {"effort": "xhigh"}}, "when thinking is off"),
        (
            {"model": "claude-sonnet-5-5", "thinking": {"type": "between_tools"}, "output_config": {"effort": "max"}},
            "when thinking is off",
        ),
        (THINKING_OFF | {"messages": [USER, LOW_EFFORT]}, "per-message change of effort"),
        (
            {"model": "claude-opus-4-6", "thinking": {"type": "enabled"}, "tool_choice": {"type": "any"}},
            "Thinking may not be enabled when tool_choice forces tool use.",
        ),
        (DEFERRED_ONLY, "All tools cannot be deferred."),
        (
            DEFERRED_ONLY | {"messages": [USER, make_inline_tools(make_tool("pay", defer_loading=True))]},
            "All tools cannot be deferred.",
        ),
        ({"tools": [make_tool("a"), make_tool("b", defer_loading=True, **CACHED)]}, "Tool 'b' cannot have both"),
        (
            {
                "messages": [
                    USER,
                    {"role": "system", "clear_at": "next_user_message", "content": [make_text_block("A.", **CACHED)]},
                ]
            },
            "messages.1.content.0: cache_control is not permitted on a turn-scoped system message",
        ),
        ({"messages": [USER, PAUSED_TURN, REMOVAL]}, "may not directly follow a paused"),
        ({"messages": [USER, OPEN_TURN, make_user_message(RESULT, "Also this.")]}, "only `tool_result` blocks"),
        (
            {"messages": [USER, make_inline_tools({"type": "computer_20251124", "name": "computer"})]},
            "cannot be defined inline",
        ),
        (
            {"messages": [USER, make_inline_tools(make_tool("a", description="a" * 5 * 2**20))]},
            "may total at most 4194304 bytes",
        ),
    ],
)
def test_unsupported_request_is_rejected(conversation, fields, error):
    assert error in conversation.send_messages(**fields).error


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1},
        {"model": "claude-opus-4-6", "temperature": 0, "top_k": 5, "output_config": {"effort": "max"}},
        THINKING_OFF | {"output_config": {"effort": "low"}, "messages": [USER, LOW_EFFORT]},
        DEFERRED_ONLY | {"messages": [USER, make_inline_tools(make_tool("pay"))]},
        {"messages": [USER, PAUSED_TURN, {"role": "system", "content": "Be brief."}]},
        {"messages": [USER, PAUSED_TURN, USER]},
        {"messages": [USER, OPEN_TURN, make_user_message(RESULT)]},
    ],
)
def test_supported_request_is_accepted(conversation, fields):
    assert conversation.send_messages(**fields).message["stop_reason"] == "end_turn"


def test_number_of_inline_tools_is_limited(conversation, monkeypatch):
    monkeypatch.setattr("thinkbind.server.messages.conversation_state.MAX_INLINE_TOOLS", 3)
    tools = [make_tool(f"tool_{index}") for index in range(6)]
    assert conversation.send_messages(messages=[USER, make_inline_tools(*tools[:3])]).status == 200
    assert "at most 3 tools" in conversation.send_messages(messages=[USER, make_inline_tools(*tools)]).error


@pytest.mark.parametrize(
    ("path", "model", "expected"),
    [
        ("/anthropic/v1/messages", "claude-mythos-5", [200, 200, 200]),
        ("/anthropic/v1/messages", "anthropic.claude-mythos-5", [200, 200, 400]),
        ("/v1/projects/p/locations/l/publishers/anthropic/models/claude-mythos-5:rawPredict", "", [200, 200, 400]),
        ("/model/anthropic.claude-fable-5/invoke", "", [200, 400, 400]),
        ("/model/anthropic.claude-mythos-5/invoke", "", [400, 400, 400]),
    ],
)
def test_platform_rejects_the_directives_that_it_lacks(conversation, path, model, expected):
    directives = [{"role": "system", "content": "Be brief."}, REMOVAL, make_inline_tools(make_tool("pay"))]
    statuses = [
        conversation.send_messages(path=path, model=model, messages=[USER, message]).status for message in directives
    ]
    assert statuses == expected


def test_mythos_is_checked_on_foundry_but_not_on_mantle(conversation):
    conversation.run_turn(model="claude-mythos-5-1")
    edited = {"path": "/anthropic/v1/messages", "system": "New."}
    assert "bound to a different conversation" in conversation.send_messages(model="claude-mythos-5-1", **edited).error
    assert conversation.send_messages(model="anthropic.claude-mythos-5-1", **edited).status == 200


def test_bedrock_rejects_a_signed_compaction_block(conversation):
    summary = {
        "role": "assistant",
        "content": conversation.send_messages(compaction={"type": "summarize"}).message["content"],
    }
    response = conversation.send_messages(path="/model/anthropic.claude-fable-5-1/invoke", messages=[summary, USER])
    assert "a signed `compaction` block is not supported on this platform" in response.json["message"]


def test_fallback_depends_on_the_beta_and_the_model(server_url):
    conversation = ScriptedConversation(server_url, betas=[betas.FALLBACK_LIST], fallbacks=[{"model": "claude-opus-5"}])
    assert conversation.send_messages("refusal").message["model"] == "claude-opus-5"
    assert conversation.send_messages(fallbacks="default").error == "fallbacks: Extra inputs are not permitted"
    conversation.betas = [betas.FALLBACK]
    between_tools = {"model": "claude-sonnet-5-5", "thinking": {"type": "between_tools"}}
    assert conversation.send_messages("refusal", **between_tools).message["model"] == "claude-opus-5"
    assert conversation.send_messages(model="claude-haiku-5-5").error == "fallbacks: not supported on this model"
    assert (
        conversation.send_messages("refusal", model="claude-haiku-5-5", fallbacks="default").message["stop_reason"]
        == "refusal"
    )


@pytest.mark.parametrize(
    ("model", "stop_reason"),
    [("claude-haiku-4-5", "model_context_window_exceeded"), ("claude-opus-4-1", "max_tokens")],
)
def test_context_window_limits_the_input_and_the_reply(conversation, model, stop_reason):
    def send_padded(token_count, **fields):
        return conversation.send_messages(model=model, messages=[make_user_message("word" * token_count)], **fields)

    overhead = send_padded(1000).message["usage"]["input_tokens"] - 1000
    assert send_padded(200_001 - overhead).error == "prompt is too long: 200001 tokens > 200000 maximum"
    assert send_padded(200_001 - overhead, path="/v1/messages/count_tokens").json == {"input_tokens": 200_001}
    reply = send_padded(199_995 - overhead).message
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == (stop_reason, 5)
    assert send_padded(199_995 - overhead, max_tokens=2).message["stop_reason"] == "max_tokens"
    assert send_padded(199_900 - overhead).message["stop_reason"] == "end_turn"


def test_pdf_is_not_counted_as_base64_text(conversation):
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(bytes(10**6)).decode()}
    messages = [make_user_message({"type": "document", "source": source})]
    assert (
        conversation.send_messages(model="claude-haiku-4-5", messages=messages).message["usage"]["input_tokens"]
        < 40_000
    )


@pytest.mark.parametrize("stream", [False, True])
def test_mismatch_header_names_the_first_failing_block(conversation, stream):
    conversation.run_turns("text", "thinking,text", "thinking,text")
    conversation.body["stream"] = stream
    assert HEADER not in conversation.send_messages().headers
    assert HEADER not in conversation.send_messages(model="claude-opus-5").headers  # dropped, but for the model
    conversation.body["system"] = "New."
    for on_mismatch, status in (("error", 400), ("drop_block", 200)):
        response = conversation.send_messages(on_mismatch=on_mismatch)
        assert (response.status, response.headers[HEADER]) == (status, "block=messages.3.content.0")
    conversation.key = "legacy"
    assert HEADER not in conversation.send_messages().headers


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("model", {"model": "claude-opus-5-6"}),
        ("thinking", {"thinking": anthropic.omit}),
        ("tool_choice", {"tool_choice": {"type": "none"}}),
        ("output_config", {"output_config": {"effort": "low"}}),
        ("context_management", {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}),
        ("anthropic-beta", {"betas": [betas.THREADS]}),
    ],
)
def test_thread_fixes_its_parameters(chat, field, change):
    chat.betas += [betas.THREADS, betas.CONTEXT_MANAGEMENT]
    chat.fields = {"thinking": {"type": "adaptive"}}
    chat.fields["thread"] = {"type": "continue", "previous_message_id": chat.send(thread={"type": "create"}).id}
    error = chat.expect_error(**change)
    assert error["details"]["error_code"] == "thread_fingerprint_mismatch"
    assert error["message"].endswith(f": {field}")
    equivalent = {"betas": chat.betas[::-1], "thinking": {"display": None, "type": "adaptive"}, "max_tokens": 999}
    assert chat.get_transformations(**equivalent) == []


def test_thread_stored_without_a_fingerprint_accepts_any_parameters(server_factory, tmp_path):
    database_path = tmp_path / "state.db"
    with server_factory(database=f"sqlite:///{database_path}") as url:
        conversation = ScriptedConversation(url, betas=[betas.THREADS], system=None, tools=None)
        reply = conversation.send_messages(thread={"type": "create"}).message
        with closing(sqlite3.connect(database_path)) as database, database:
            database.execute("UPDATE threads SET head = ?", [b'{"system":null,"tools":null}'])
        thread = {"type": "continue", "previous_message_id": reply["id"]}
        assert conversation.send_messages(thread=thread, model="claude-opus-5").status == 200


@pytest.mark.parametrize(
    "fields", [{"compaction": {"type": "summarize"}}, {"context_management": {"edits": [{"type": "compact_20260112"}]}}]
)
def test_thread_rejects_compaction(chat, fields):
    chat.betas += [betas.THREADS, betas.ON_DEMAND_COMPACTION, betas.THRESHOLD_COMPACTION]
    error = chat.expect_error(thread={"type": "create"}, **fields)
    assert error["details"]["error_code"] == "thread_unsupported_request"
