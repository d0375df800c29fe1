"""Random sequences of every `Conversation` operation, against the real server with "error" set."""

import itertools
import os
import tempfile
from pathlib import Path

import anthropic
import httpx2
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from thinkbind import Conversation, ThinkbindError

EXAMPLES = int(os.environ.get("SEQUENCES", "30"))
PREFIX_CHECKING_MODELS = ["claude-fable-5-1", "claude-fable-5-2", "claude-opus-5-5", "claude-sonnet-5-5"]
OLDER_MODELS = ["claude-opus-4-8", "claude-sonnet-5", "claude-haiku-4-5"]
models = st.sampled_from(PREFIX_CHECKING_MODELS * 2 + OLDER_MODELS)
names = st.sampled_from(["search", "book", "later", "new", "newer"])
shapes = st.sampled_from(
    [
        "thinking,text",
        "thinking,tool_use",
        "thinking,redacted_thinking,text,tool_use,thinking,tool_use",
        "thinking,text,thinking,text",
        "thinking",
        "thinking,text,thinking",
        "refusal",
        "thinking,text,tool_use,refusal",
    ]
)
numbers = itertools.count()


def make_runnable_tool(name, version):
    return anthropic.beta_tool(
        lambda **_: "Done.", name=name, description=f"Version {version}.", input_schema={"type": "object"}
    )


def compute_active_directives(request):
    """Return the instructions, tools and effort in effect, computed independently from `request` alone."""
    declared = {tool["name"]: tool for tool in request.get("tools", [])}
    offered = {name: tool["description"] for name, tool in declared.items() if not tool.get("defer_loading")}
    texts = [block["text"] for block in request["system"]]
    effort = request.get("output_config", {}).get("effort")
    for index, message in enumerate(request["messages"]):
        effort = message.get("output_config", {}).get("effort", effort)
        for block in message["content"]:
            assert block["type"] != "compaction" or index == 0
            if message["role"] == "system" and block["type"] == "text":
                texts.append(block["text"])
            for change in block.get("tool_changes") or [block]:
                if change["type"] == "tool_removal":
                    offered.pop(change["tool"]["name"], None)
                elif change["type"] == "tool_addition":
                    added = change["tool"].get("definition") or declared[change["tool"]["name"]]
                    declared[added["name"]] = added
                    offered[added["name"]] = added["description"]
    return texts, offered, effort


class ConversationMachine(RuleBasedStateMachine):
    def __init__(self, transport):
        super().__init__()
        self.transport = transport
        self.directory = tempfile.TemporaryDirectory()
        self.chat = None
        self.instructions = []
        self.reminders = []
        self.secrets = []
        self.effort = None
        self.tools = {name: make_runnable_tool(name, 0) for name in ("search", "book")}
        self.removed = {}

    def teardown(self):
        if self.chat:
            self.chat.close()
        self.transport.close()
        self.directory.cleanup()

    def make_journal_path(self):
        return Path(self.directory.name, f"{next(numbers)}.jsonl")

    @initialize(platform=st.sampled_from(["anthropic", "anthropic", "bedrock", "mantle", "vertex"]), model=models)
    def create_conversation(self, platform, model):
        self.client = self.transport.create_client(platform)
        tools = [*self.tools.values(), make_runnable_tool("later", 0).to_dict() | {"defer_loading": True}]
        self.chat = Conversation.create(
            self.make_journal_path(), client=self.client, model=model, system="Plan.", tools=tools
        )

    def check_reply(self, reply):
        assert all(change.reason != "prefix_binding_mismatch" for change in reply.input_transformations)
        request = self.transport.last_request
        if self.chat.model in PREFIX_CHECKING_MODELS:
            assert request["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "error"}
        texts, offered, effort = compute_active_directives(request)
        last_index_by_text = {text: index for index, text in enumerate(texts)}
        order = [last_index_by_text[instruction] for instruction in self.instructions]
        assert order == sorted(order)
        assert set(self.reminders) <= set(texts)
        if "later" not in self.tools and "later" not in self.removed:
            offered.pop("later", None)  # it is loaded when it is the only tool left
        assert offered == {name: tool.description for name, tool in self.tools.items()}
        is_capped = self.effort == "max" and self.chat.model == "claude-opus-4-8"  # its thinking is off by default
        assert effort == ("high" if is_capped else self.effort) or self.chat.model == "claude-haiku-4-5"
        if reply.stop_reason != "refusal" and any(block.type != "thinking" for block in reply.content):
            self.reminders = []

    @rule(shape=shapes, use_tools=st.booleans(), fall_back=st.booleans(), max_tokens=st.sampled_from([2000, 2000, 20]))
    def send_message(self, shape, use_tools, fall_back, max_tokens):
        self.transport.shape = shape
        fallbacks = [{"model": self.chat.model}] if fall_back else None
        self.check_reply(self.chat.send("And then?", use_tools=use_tools, fallbacks=fallbacks, max_tokens=max_tokens))

    @rule(shape=shapes)
    def stream_message(self, shape):
        self.transport.shape = shape
        with self.chat.stream("Tell me more.") as stream:
            reply = stream.get_final_message()
        self.check_reply(reply)

    @rule(rounds=st.integers(0, 2), run_tools=st.booleans())
    def run_tool_loop(self, rounds, run_tools):
        self.transport.shape = "thinking,tool_use"
        first = len(self.transport.requests)
        reply = self.chat.run("Look it up.", max_rounds=rounds)
        assert set(self.reminders) <= set(compute_active_directives(self.transport.requests[first])[0])
        self.reminders = []  # they were for the first reply alone
        self.check_reply(reply)
        if run_tools:
            self.chat.run_tools()

    @rule(shape=shapes)
    def answer_pending_calls(self, shape):
        if self.chat.pending_calls:
            self.transport.shape = shape
            self.check_reply(self.chat.run(max_rounds=0))

    @rule()
    def fail_request(self):
        self.transport.mock_response = lambda body: httpx2.Response(529, json={})
        with pytest.raises(anthropic.APIStatusError):
            self.chat.send("Are you there?")
        self.transport.mock_response = None

    @rule()
    def interrupt_stream(self):
        with pytest.raises(KeyboardInterrupt), self.chat.stream("Never mind.") as stream:
            next(stream)
            raise KeyboardInterrupt

    @rule()
    def add_instruction(self):
        self.instructions.append(f"Rule {next(numbers)}.")
        self.chat.instruct(self.instructions[-1])

    @rule()
    def add_reminder(self):
        self.reminders.append(f"Reminder {next(numbers)}.")
        self.chat.remind(self.reminders[-1])

    @rule()
    def add_secret(self):
        self.secrets.append(f"password-{next(numbers)}-end")
        self.chat.update_context(f"Log in with {self.secrets[-1]}.")

    @rule()
    def attach_file(self):
        self.chat.attach(Path(__file__).with_name("conftest.py"))

    @rule(name=names, version=st.integers(0, 1))
    def add_tool(self, name, version):
        self.tools[name] = make_runnable_tool(name, version)
        self.chat.add_tool(self.tools[name])

    @rule(name=names)
    def remove_tool(self, name):
        if name in self.chat.tools:
            self.chat.remove_tool(name)
            self.removed[name] = self.tools.pop(name, None)

    @rule(effort=st.sampled_from(["low", "high", "max"]))
    def set_effort(self, effort):
        self.effort = effort
        self.chat.set_effort(effort)

    @rule(model=models)
    def switch_model(self, model):
        self.chat.switch_model(model)

    @rule()
    def edit_context(self):
        clearing = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 1}}
        self.chat.configure(context_management={"edits": [clearing]})

    @rule(shape=shapes)
    def exceed_compaction_threshold(self, shape):
        if self.chat.model != "claude-haiku-4-5":
            self.chat.compact_at(50_000)
            self.transport.shape = shape
            self.check_reply(self.chat.send("A long log. " * 20_000))

    @rule(keep=st.integers(0, 2), keep_rounds=st.integers(0, 2), simple=st.booleans())
    def compact_history(self, keep, keep_rounds, simple):
        self.transport.shape = "thinking,text"
        self.chat.compact(keep, keep_rounds=keep_rounds, simple=simple)

    @rule(keep=st.integers(0, 2), simple=st.booleans(), concurrent_shapes=st.lists(shapes, max_size=2))
    def compact_in_background(self, keep, simple, concurrent_shapes):
        self.transport.shape = "thinking,text"
        with self.transport.block_summaries():
            future = self.chat.compact_in_background(keep, simple=simple)
            for shape in concurrent_shapes:
                self.stream_message(shape)
        if future:
            future.result()

    @rule(turns=st.integers(0, 2))
    def rewind_turns(self, turns):
        try:
            self.chat.rewind(turns)
        except ThinkbindError as error:
            assert "exceeds the number of turns" in str(error)
        else:
            self.reminders = []

    @rule()
    def forget_secret(self):
        if self.secrets and (secret := self.secrets.pop()) in self.chat.path.read_text():
            self.chat.forget(secret)
            assert secret not in self.chat.path.read_text()

    @rule()
    def fork_conversation(self):
        with self.chat as original:
            self.chat = original.fork(self.make_journal_path())

    @rule()
    def reopen_journal(self):
        self.chat.close()
        before = self.chat.messages
        tools = [*filter(None, self.removed.values()), *self.tools.values()]
        self.chat = Conversation.open(self.chat.path, client=self.client, tools=tools)
        assert self.chat.messages == before

    @invariant()
    def check_nothing_is_refused_or_dropped(self):
        assert set(self.transport.statuses) <= {200, 529}
        assert not self.chat.dropped["prefix_binding_mismatch"]


def test_no_operation_sequence_invalidates_thinking_or_loses_directives(transport_factory):
    run_state_machine_as_test(
        lambda: ConversationMachine(transport_factory()),
        settings=settings(max_examples=EXAMPLES, stateful_step_count=40),
    )
