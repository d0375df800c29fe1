"""Each server feature through the official SDK, and its effect on the model's transcript."""

import anthropic
import pytest
from support import make_text_block, make_tool, make_user_message

from thinkbind.protocol import betas

TOOL_USE_SHAPE = "thinking,tool_use"
SUMMARIZE = {"type": "summarize"}


def make_tool_change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


def make_tool_definition(name):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": make_tool(name)}}


def list_block_types(reply):
    return [block.type for block in reply.content]


def test_prefix_edit_is_rejected_or_drops_thinking(platform_chat, backend):
    platform_chat.add_turn("thinking,text,redacted_thinking,tool_use")
    assert platform_chat.get_transformations() == []
    assert [bool(block["thinking"]) for block in backend.list_blocks("thinking")] == [True, True]
    assert "The `system` prompt differs" in platform_chat.expect_error(system="New.")["message"]
    assert len(platform_chat.get_transformations(system="New.", on_mismatch="drop_block")) == 2
    assert backend.list_blocks("thinking") == []


def test_turn_scoped_system_message_is_cleared_after_its_turn(platform_chat, backend):
    platform_chat.betas.append(betas.CLEAR_AT)
    platform_chat.add_system_message("Read only.")
    platform_chat.add_system_message("Hurry.", clear_at="next_user_message")
    platform_chat.add_turn(TOOL_USE_SHAPE)
    assert backend.transcript.messages[1] == {
        "role": "system",
        "content": [make_text_block("Read only."), make_text_block("Hurry.")],
    }
    assert platform_chat.get_transformations() == []
    assert backend.transcript.messages[1] == {"role": "system", "content": [make_text_block("Read only.")]}


def test_tool_changes_and_effort_reach_the_backend(chat_factory, server_url, streamed, backend):
    chat = chat_factory(server_url, stream=streamed)
    chat.betas += [betas.INLINE_TOOLS, betas.PER_MESSAGE_EFFORT]
    chat.add_turn()
    chat.fields["tools"].append(make_tool("pay", defer_loading=True))
    chat.add_turn(output_config={"effort": "high"})
    assert (list(backend.generation_request.tools), backend.generation_request.effort) == (["search", "book"], "high")
    chat.add_system_message(
        [make_tool_change("removal", "search"), make_tool_change("addition", "pay"), make_tool_definition("rate")]
    )
    chat.add_system_message([], output_config={"effort": "low"})
    assert chat.add_turn(TOOL_USE_SHAPE, output_config={"effort": "high"}).content[1].name == "book"
    assert (list(backend.generation_request.tools), backend.generation_request.effort) == (
        ["book", "pay", "rate"],
        "low",
    )
    assert chat.get_transformations() == []


SYSTEM_MESSAGE = {"role": "system", "content": "Note."}
USER_MESSAGE = make_user_message("Hello.")
ASSISTANT_MESSAGE = {"role": "assistant", "content": "Hi."}
IMAGE = {"type": "image", "source": {"type": "file", "file_id": "file_none"}}
TOOL_USES = [{"type": "tool_use", "id": f"t{index}", "name": "book", "input": {}} for index in range(2001)]


@pytest.mark.parametrize(
    ("messages", "request_betas", "expected"),
    [
        ([SYSTEM_MESSAGE, USER_MESSAGE], [], "messages.0: use the top-level 'system' parameter"),
        (
            [USER_MESSAGE, ASSISTANT_MESSAGE, SYSTEM_MESSAGE],
            [],
            "messages.2: role 'system' must follow a 'user' message",
        ),
        (
            [USER_MESSAGE, SYSTEM_MESSAGE, USER_MESSAGE],
            [],
            "messages.1: role 'system' must precede an 'assistant' message",
        ),
        (
            [USER_MESSAGE, SYSTEM_MESSAGE | {"content": []}],
            [],
            "messages.1: system content must contain at least one block",
        ),
        (
            [USER_MESSAGE, SYSTEM_MESSAGE | {"content": [IMAGE]}],
            [],
            "supports text, tool_addition, and tool_removal blocks only",
        ),
        (
            [USER_MESSAGE, SYSTEM_MESSAGE | {"clear_at": "next_user_message"}],
            [],
            "messages.1.clear_at: Extra inputs",
        ),
        (
            [USER_MESSAGE, SYSTEM_MESSAGE | {"output_config": {"effort": "low"}}],
            [],
            "messages.1.output_config: Extra inputs",
        ),
        ([USER_MESSAGE | {"clear_at": "next_user_message"}], [betas.CLEAR_AT], "only permitted on role 'system'"),
        ([USER_MESSAGE, SYSTEM_MESSAGE | {"content": [make_tool_change("removal", "book")]}], [], betas.TOOL_CHANGES),
        (
            [USER_MESSAGE, SYSTEM_MESSAGE | {"content": [make_tool_definition("pay")]}],
            [betas.TOOL_CHANGES],
            betas.INLINE_TOOLS,
        ),
        (
            [USER_MESSAGE, SYSTEM_MESSAGE | {"content": [make_tool_change("addition", "pay")]}],
            [betas.TOOL_CHANGES],
            "unknown tool 'pay'",
        ),
        ([USER_MESSAGE, ASSISTANT_MESSAGE], [], "does not support assistant message prefill"),
        (
            [USER_MESSAGE, ASSISTANT_MESSAGE | {"content": TOOL_USES[:1]}, USER_MESSAGE],
            [],
            "messages.1: `tool_use` ids were found without",
        ),
        ([USER_MESSAGE, ASSISTANT_MESSAGE | {"content": TOOL_USES}, USER_MESSAGE], [], "at most 2000 tool calls"),
        ([make_user_message(IMAGE)], [], "File not found"),
    ],
)
def test_invalid_history_is_rejected(chat, messages, request_betas, expected):
    assert expected in chat.expect_error(messages=messages, betas=chat.betas + request_betas)["message"]


def test_context_editing_clears_blocks_and_reports_tokens(platform_chat, backend):
    platform_chat.betas.append(betas.CONTEXT_MANAGEMENT)
    platform_chat.add_turn()
    platform_chat.add_turns(2, TOOL_USE_SHAPE, "timetable " * 200)
    uses = {"type": "tool_uses", "value": 1}
    edits = [{"type": "clear_thinking_20251015"}, {"type": "clear_tool_uses_20250919", "trigger": uses, "keep": uses}]
    unedited = platform_chat.send()
    edited = platform_chat.send(context_management={"edits": edits})
    thinking, tools = edited.context_management.applied_edits
    assert (thinking.cleared_thinking_turns, tools.cleared_tool_uses, edited.input_transformations) == (1, 1, [])
    cleared_tokens = thinking.cleared_input_tokens + tools.cleared_input_tokens
    assert unedited.usage.input_tokens - edited.usage.input_tokens == cleared_tokens > 0
    assert ["timetable" in block["content"] for block in backend.list_blocks("tool_result")] == [False, True]
    assert len(backend.list_blocks("thinking")) == 2


@pytest.mark.parametrize(
    ("options", "result_count", "input_count"),
    [
        ({}, 3, 4),
        ({"trigger": {"type": "input_tokens", "value": 100_000}}, 4, 4),
        ({"keep": {"type": "tool_uses", "value": 0}}, 0, 4),
        ({"clear_at_least": {"type": "input_tokens", "value": 9000}}, 4, 4),
        ({"exclude_tools": ["search"]}, 4, 4),
        ({"clear_tool_inputs": True}, 3, 3),
        ({"clear_tool_inputs": ["search"]}, 3, 3),
        ({"clear_tool_inputs": ["book"]}, 3, 4),
    ],
)
def test_clear_tool_uses_honours_its_options(chat, backend, options, result_count, input_count):
    chat.add_turns(4, TOOL_USE_SHAPE, "timetable " * 200)
    edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "input_tokens", "value": 100}, **options}
    chat.send(context_management={"edits": [edit]}, betas=[betas.CONTEXT_MANAGEMENT])
    assert sum("timetable" in block["content"] for block in backend.list_blocks("tool_result")) == result_count
    assert sum(bool(block["input"]) for block in backend.list_blocks("tool_use")) == input_count


@pytest.mark.parametrize(
    ("keep", "expected_count"), [("all", 3), ({"type": "all"}, 3), ({"type": "thinking_turns", "value": 2}, 2)]
)
def test_clear_thinking_honours_keep(chat, backend, keep, expected_count):
    chat.add_turns(3)
    edit = {"type": "clear_thinking_20251015", "keep": keep}
    chat.send(context_management={"edits": [edit]}, betas=[betas.CONTEXT_MANAGEMENT])
    assert len(backend.list_blocks("thinking")) == expected_count


@pytest.mark.parametrize("pause", [False, True])
def test_threshold_compaction_replaces_the_history(platform_chat, backend, pause):
    trigger = {"type": "input_tokens", "value": 50_000}
    edit = {"type": "compact_20260112", "trigger": trigger, "pause_after_compaction": pause}
    platform_chat.betas.append(betas.THRESHOLD_COMPACTION)
    platform_chat.fields["context_management"] = {"edits": [edit]}
    platform_chat.add_turn(TOOL_USE_SHAPE, "timetable " * 30_000)
    reply = platform_chat.add_turn()
    assert list_block_types(reply) == (["compaction"] if pause else ["compaction", "thinking", "text"])
    assert reply.stop_reason == ("compaction" if pause else "end_turn")
    assert reply.usage.iterations[0].input_tokens > 50_000 > reply.usage.input_tokens
    assert (
        platform_chat.get_transformations()
        == platform_chat.get_transformations(messages=platform_chat.messages[3:])
        == []
    )
    assert reply.content[0].content in backend.list_blocks("text")[0]["text"]
    assert backend.list_blocks("tool_result") == []


def test_repeated_on_demand_compaction_keeps_later_thinking(platform_chat, backend):
    platform_chat.betas.append(betas.ON_DEMAND_COMPACTION)
    if platform_chat.platform == "bedrock":
        assert (
            platform_chat.expect_error(compaction=SUMMARIZE)["message"] == "compaction: Extra inputs are not permitted"
        )
        return
    for _ in range(2):
        platform_chat.add_turn()
        summarised_count = len(platform_chat.messages)
        summary = platform_chat.send(compaction=SUMMARIZE | {"instructions": "Keep the prices."})
        assert (list_block_types(summary), summary.stop_reason, summary.usage.input_tokens) == (
            ["compaction"],
            "compaction",
            0,
        )
        assert backend.generation_request.summary_instructions == "Keep the prices."
        platform_chat.add_turns(2)  # the conversation continues while the summary is generated
        platform_chat.messages[:summarised_count] = [platform_chat.to_assistant_message(summary)]
        assert platform_chat.get_transformations() == []
        assert len(backend.list_blocks("thinking")) == 2
    assert len(platform_chat.get_transformations(system="New.", on_mismatch="drop_block")) == 2


def test_compaction_block_carries_tool_changes_and_reports_error_codes(chat, backend):
    def get_error_code(messages, **fields):
        return chat.expect_error(messages=messages, **fields)["details"]["error_code"]

    def make_history(*blocks):
        return [{"role": "assistant", "content": list(blocks)}, USER_MESSAGE]

    chat.betas += [betas.ON_DEMAND_COMPACTION, betas.INLINE_TOOLS]
    chat.add_system_message([make_tool_change("removal", "search"), make_tool_definition("pay")])
    chat.add_turn(TOOL_USE_SHAPE)
    [block] = chat.to_assistant_message(chat.send(compaction=SUMMARIZE))["content"]
    chat.send(messages=make_history(block))
    assert list(backend.generation_request.tools) == ["book", "pay"]
    assert get_error_code(make_history(block | {"content": "Other."})) == "compaction_content_mismatch"
    assert get_error_code(make_history(block | {"signature": "AAAA"})) == "compaction_signature_invalid"
    assert (
        get_error_code(make_history(block | {"tool_changes": block["tool_changes"][:1]}))
        == "compaction_tool_changes_mismatch"
    )
    assert get_error_code(make_history(block, block)) == "compaction_block_ambiguous"
    assert get_error_code([USER_MESSAGE, *make_history(block)]) == "compaction_block_misplaced"
    assert get_error_code(chat.messages[:-1], compaction=SUMMARIZE) == "compaction_incomplete_turn"
    assert get_error_code([], compaction=SUMMARIZE) == "compaction_nothing_to_summarize"
    assert "stop_sequences" in chat.expect_error(compaction=SUMMARIZE, stop_sequences=["."])["message"]
    assert betas.ON_DEMAND_COMPACTION in chat.expect_error(compaction=SUMMARIZE, betas=chat.betas[:1])["message"]


@pytest.mark.parametrize("shape", ["refusal,thinking,text", "thinking,text,refusal,thinking,text"])
def test_fallback_model_continues_after_a_refusal(platform_chat, backend, shape):
    platform_chat.betas.append(betas.FALLBACK)
    fallbacks = [{"model": platform_chat.format_model_id("claude-opus-5")}]
    if platform_chat.platform != "anthropic":
        assert platform_chat.expect_error(fallbacks=fallbacks)["message"] == "fallbacks: Extra inputs are not permitted"
        return
    platform_chat.add_turn()
    assert platform_chat.send(shape).stop_reason == "refusal"
    reply = platform_chat.add_turn(shape, fallbacks=fallbacks)
    assert (reply.model, reply.stop_reason) == (fallbacks[0]["model"], "end_turn")
    assert list_block_types(reply).index("fallback") == shape.split(",").index("refusal")
    assert [entry.reason for entry in reply.input_transformations] == ["model_binding_mismatch"]
    assert backend.list_blocks("thinking") == []
    assert backend.transcript.messages[-1]["role"] == ("user" if shape.startswith("refusal") else "assistant")
    assert platform_chat.get_transformations() == []
    assert (backend.list_blocks("fallback"), len(backend.list_blocks("thinking"))) == ([], 2)


def test_prefix_edit_invalidates_the_prompt_cache(platform_chat):
    platform_chat.fields |= {
        "cache_control": {"type": "ephemeral"},
        "system": f"For {platform_chat.platform} {platform_chat.stream}.",
    }
    first, second = (reply.usage for reply in platform_chat.add_turns(2))
    assert second.cache_read_input_tokens == first.cache_creation_input_tokens > first.cache_read_input_tokens == 0
    edited = platform_chat.send(system=platform_chat.fields["system"] + "!", on_mismatch="drop_block")
    assert edited.usage.cache_read_input_tokens == 0


def test_token_count_equals_usage(chat_factory, server_url, platform):
    chat = chat_factory(server_url, platform)
    chat.add_turn()
    fields = {"model": chat.format_model_id("claude-fable-5-1"), "messages": chat.messages, **chat.fields}
    assert chat.client.messages.count_tokens(**fields).input_tokens == chat.send().usage.input_tokens


def test_thread_can_be_continued_once(chat_factory, server_url, streamed, backend):
    chat = chat_factory(server_url, stream=streamed)
    chat.betas.append(betas.THREADS)
    thread = {"type": "continue", "previous_message_id": chat.send(thread={"type": "create"}).id}
    assert "cannot be sent" in chat.expect_error(thread=thread)["message"]
    chat.fields = {}
    chat.messages = [USER_MESSAGE]
    assert chat.get_transformations(thread=thread) == []
    assert (backend.transcript.system, len(backend.transcript.messages)) == ([make_text_block("You plan trips.")], 3)
    assert chat.expect_error(thread=thread)["details"]["error_code"] == "thread_already_continued"
    assert (
        chat.expect_error(thread=thread | {"previous_message_id": "msg_0"})["details"]["error_code"]
        == "thread_not_found"
    )


def test_sdk_tool_runner_uses_a_thread(chat_factory, server_url, streamed, backend):
    @anthropic.beta_tool
    def search(query: str) -> str:
        """Finds trains."""
        return "Three trains a day."

    runner = chat_factory(server_url).client.beta.messages.tool_runner(
        model="claude-fable-5-1",
        max_tokens=2000,
        messages=[USER_MESSAGE],
        tools=[search],
        stream=streamed,
        max_iterations=3,
        extra_headers={"thinkbind-shape": TOOL_USE_SHAPE},
    )
    runner.until_done()
    assert backend.generation_request.body.thread.type == "continue"
    assert len(backend.list_blocks("thinking")) == len(backend.list_blocks("tool_result")) == 2
