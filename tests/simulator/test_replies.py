"""Tests for the simulator's replies and scripts."""

import json
from contextlib import ExitStack

import jsonschema
import pytest
from support import ScriptedConversation, make_tool, make_user_message

from thinkbind.backends.script import load_script
from thinkbind.backends.simulator import Simulator, SimulatorOptions
from thinkbind.binding.models import load_rules
from thinkbind.errors import ThinkbindError
from thinkbind.runner.simulator_session import SimulatorSession
from thinkbind.server.factory import ServerOptions

NO_SHAPE = ""


@pytest.fixture
def conversation_factory():
    """A function that starts a simulator with the given options and returns a conversation with it."""
    with ExitStack() as stack:

        def start_conversation(**options):
            session = SimulatorSession(load_rules(), Simulator(SimulatorOptions(**options)), ServerOptions())
            return ScriptedConversation(stack.enter_context(session.serve()))

        yield start_conversation


@pytest.fixture
def script_loader(tmp_path):
    """A function that writes its text to a script file and loads it."""

    def load_text(text):
        (tmp_path / "script.jsonl").write_bytes(text.encode())
        return load_script(tmp_path / "script.jsonl")

    return load_text


def run_turn(conversation, **fields):
    """Send requests until a reply has no tool calls, and return all replies."""
    replies = [conversation.run_turn(NO_SHAPE, **fields)]
    while replies[-1]["stop_reason"] == "tool_use":
        assert len(replies) < 20
        replies.append(conversation.run_turn(NO_SHAPE, **fields))
    return replies


def list_blocks(replies, block_type):
    return [block for reply in replies for block in reply["content"] if block["type"] == block_type]


def list_tool_calls(replies):
    return [(block["name"], block["input"]) for block in list_blocks(replies, "tool_use")]


def format_shape(reply):
    return ",".join(block["type"] for block in reply["content"])


def test_replies_are_deterministic_for_a_seed(conversation_factory):
    def collect_output(seed):
        replies = run_turn(conversation_factory(allowed_tools=("*",), seed=seed))
        return [format_shape(reply) for reply in replies], list_tool_calls(replies), list_blocks(replies, "text")

    assert collect_output(1) == collect_output(1) != collect_output(2)


def test_first_turn_has_every_shape_and_later_turns_have_two_rounds(conversation_factory):
    conversation = conversation_factory(allowed_tools=("*",))
    first = run_turn(conversation)
    shapes = " ".join(map(format_shape, first))
    assert len(first) == 5
    assert all(
        pattern in shapes for pattern in ("tool_use,thinking", "tool_use,tool_use", "redacted_thinking", "text,text")
    )
    assert not list_blocks(first, "text")[0]["text"].isascii()
    assert len(run_turn(conversation)) == 3


def test_turn_ends_when_client_trims_history(conversation_factory):
    conversation = conversation_factory(allowed_tools=("*",), rounds=3)
    for _ in range(3):
        assert conversation.run_turn(NO_SHAPE, "drop_block")["stop_reason"] == "tool_use"
        del conversation.messages[1:-2]
    assert conversation.run_turn(NO_SHAPE, "drop_block")["stop_reason"] == "end_turn"


def test_tools_and_fixed_arguments_rotate(conversation_factory):
    fixed = [{"query": "a"}, {"query": "b"}]
    tool_calls = list_tool_calls(run_turn(conversation_factory(arguments={"search": fixed, "book": fixed})))
    assert tool_calls[:4] == [("search", fixed[0]), ("book", fixed[0]), ("search", fixed[1]), ("book", fixed[1])]


def test_finish_tool_is_called_once_and_last(conversation_factory):
    tool_calls = list_tool_calls(
        run_turn(conversation_factory(allowed_tools=("*",), rounds=2, finish=("book", {"query": "done"})))
    )
    assert [name for name, _ in tool_calls] == ["search", "search", "search", "book"]
    assert tool_calls[-1][1] == {"query": "done"}


def test_finish_call_follows_script_longer_than_round_limit(conversation_factory, script_loader):
    lines = script_loader('[{"type": "tool_use", "name": "search"}]\n' * 2)
    tool_calls = list_tool_calls(run_turn(conversation_factory(script=lines, finish=("book", {}))))
    assert [name for name, _ in tool_calls] == ["search", "search", "book"]


def test_inflate_at_affects_one_reply(conversation_factory):
    replies = run_turn(conversation_factory(allowed_tools=("*",), rounds=2, inflate_at=2))
    assert [reply["usage"]["input_tokens"] >= 200_000 for reply in replies] == [False, True, False]


def test_tool_choice_is_applied(conversation_factory):
    conversation = conversation_factory(allowed_tools=("*",))
    assert not list_tool_calls([conversation.send_messages(NO_SHAPE, tool_choice={"type": "none"}).message])
    forced = conversation.send_messages(
        NO_SHAPE, model="claude-opus-5", tool_choice={"type": "tool", "name": "book"}
    ).message
    assert [name for name, _ in list_tool_calls([forced])] == ["book"]
    single = run_turn(conversation, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [len(list_tool_calls([reply])) for reply in single] == [1, 1, 1, 1, 0]


def test_shape_header_selects_blocks(conversation):
    expected_shape = "thinking,text,redacted_thinking,tool_use"
    assert format_shape(conversation.send_messages(expected_shape).message) == expected_shape
    assert conversation.send_messages("thinking,refusal").message["stop_reason"] == "refusal"
    assert "thinkbind-shape" in conversation.send_messages("poem").error


def test_no_thinking_block_when_thinking_is_disabled(conversation):
    assert format_shape(conversation.send_messages(NO_SHAPE, model="claude-opus-4-8").message) == "text"


def test_max_tokens_truncates_reply_without_empty_text(conversation):
    for limit in range(1, 22):
        reply = conversation.send_messages("thinking,text,tool_use", max_tokens=limit).message
        assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", limit)
        assert all(block["text"] for block in list_blocks([reply], "text"))


def test_earliest_stop_sequence_ends_reply(conversation):
    reply = conversation.send_messages("text,text", stop_sequences=["café", " reply"]).message
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", " reply")
    assert [block["text"] for block in reply["content"]] == ["Simulated"]
    assert format_shape(conversation.send_messages(stop_sequences=["Simulated"]).message) == "thinking"


def test_structured_output_satisfies_schema(conversation):
    schema = make_tool("any")["input_schema"]
    reply = conversation.send_messages(
        NO_SHAPE, output_config={"format": {"type": "json_schema", "schema": schema}}
    ).message
    (text_block,) = list_blocks([reply], "text")
    jsonschema.validate(json.loads(text_block["text"]), schema)


def test_side_call_consumes_scripted_reply_only_with_without_tools(conversation_factory, script_loader):
    conversation = conversation_factory(
        script=script_loader('\ufeff"First."\r\n\r\n{"content": "Title", "without_tools": true}\r\n')
    )
    side_call = {"tools": [], "messages": [make_user_message("Name this chat.")]}
    replies = [conversation.send_messages(NO_SHAPE, **fields).message for fields in (side_call, {}, side_call)]
    assert [block["text"][:9] for block in list_blocks(replies, "text")] == ["Simulated", "First.", "Title"]
    assert format_shape(replies[1]) == "thinking,text"


@pytest.mark.parametrize("line", ["{", "7", '[{"type": "tool_use"}]', '[{"type": "poem"}]'])
def test_invalid_script_line_error_has_line_number(script_loader, line):
    with pytest.raises(ThinkbindError, match=r"script\.jsonl:2: "):
        script_loader(f'"Fine."\n{line}')
