"""Stateful property tests of repair, against the real server."""

import json
import re
from itertools import count

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from repair.driver import (
    LONG_PROMPT,
    compute_effective_prompt,
    compute_effective_tools,
    fork_conversation,
    regroup_reply,
    split_reply,
)
from support import make_text_block, make_tool, make_user_message

from thinkbind.rewrite.fallback import FallbackReason

SHAPES = st.sampled_from(
    [
        "thinking,text",
        "text",
        "tool_use",
        "thinking,tool_use",
        "redacted_thinking,text",
        "thinking,text,thinking,text",
        "thinking,tool_use,thinking,tool_use",
        "thinking,text,tool_use,thinking,text,tool_use",
    ]
)
MODELS = st.sampled_from(
    ["claude-fable-5-1", "claude-opus-5-5", "claude-fable-5-2", "claude-opus-5", "claude-sonnet-5"]
)
TOOL_NAMES = st.sampled_from(["search", "book", "pay", "cancel"])
INDEXES = st.integers(0, 60)
MARKER = {"type": "ephemeral"}
SETTINGS = settings(max_examples=40, stateful_step_count=30, phases=[Phase.generate])  # shrinking would take minutes


def list_content_blocks(request):
    """Return the blocks of all messages in `request`."""
    return [block for message in request["messages"] for block in message["content"]]


def has_regrouped_open_round(messages):
    """Return whether the last reply has adjacent thinking, which a model that repair skips would refuse."""
    replies = [message for message in messages if message["role"] == "assistant"]
    return bool(replies) and [block["type"] for block in replies[-1]["content"][:2]] == ["thinking", "thinking"]


def remove_cache_control(value):
    """Return a copy of the JSON `value` without any `cache_control`."""
    return json.loads(json.dumps(value), object_hook=lambda item: {k: item[k] for k in item if k != "cache_control"})


class EditingAgent(RuleBasedStateMachine):
    """A client that makes repairable edits. Each edit is followed by a request, which `check_request` inspects."""

    behavior = "error"

    def __init__(self, proxy):
        super().__init__()
        self.proxy = proxy
        proxy.restart()
        self.branches = []
        self.serial_numbers = count()

    @initialize(has_tools=st.booleans(), has_prompt=st.booleans())
    def start_conversation(self, has_tools, has_prompt):
        self.conversation = self.proxy.start_conversation(system=LONG_PROMPT * has_prompt)
        if not has_tools:
            del self.conversation.body["tools"]
        self.send_turn("thinking,text")

    @rule(shape=SHAPES)
    def send_turn(self, shape):
        if not compute_effective_tools(self.conversation.body):
            shape = shape.replace("tool_use", "text")
        if self.conversation.body["model"] == "claude-sonnet-5" and has_regrouped_open_round(
            self.conversation.messages
        ):
            self.conversation.body["model"] = "claude-fable-5-1"
        request = json.loads(json.dumps(self.conversation.body))
        self.check_request(request, self.conversation.run_turn(shape, self.behavior))
        for block in self.conversation.messages[-1]["content"]:
            if block["type"] == "tool_result":
                block["content"] = f"result-{next(self.serial_numbers)}-end"

    def check_request(self, request, reply):
        sent = self.proxy.last_request
        assert {entry["reason"] for entry in reply["input_transformations"]} <= {"model_binding_mismatch"}
        assert compute_effective_tools(sent) == compute_effective_tools(request)
        assert "\n".join(compute_effective_prompt(sent)).strip() == "\n".join(compute_effective_prompt(request)).strip()
        for block_type in ("thinking", "redacted_thinking", "tool_use", "tool_result"):
            sent_blocks, client_blocks = (
                [block for block in list_content_blocks(remove_cache_control(body)) if block["type"] == block_type]
                for body in (sent, request)
            )
            assert sent_blocks == client_blocks
        assert json.dumps(sent).count('"cache_control"') <= json.dumps(request).count('"cache_control"') + 1
        assert not self.proxy.interceptor.summary.fallbacks

    @rule(
        index=INDEXES, removed_count=st.integers(0, 45), added=st.lists(st.sampled_from(["", "A.", "B."]), max_size=3)
    )
    def edit_prompt(self, index, removed_count, added):
        lines = compute_effective_prompt(self.conversation.body | {"messages": []})
        lines[index : index + removed_count % 4 ** (1 + removed_count % 3)] = added
        self.conversation.body["system"] = "\n".join(lines).strip()

    @rule(shape=SHAPES)
    def advance_clock(self, shape):
        lines = compute_effective_prompt(self.conversation.body | {"messages": []})
        self.conversation.body["system"] = "\n".join(
            [*lines[:-1], f"It is minute {next(self.serial_numbers)}."]
        ).strip()
        self.send_turn(shape)

    @rule(names=st.lists(TOOL_NAMES, unique=True), version=st.integers(0, 1), deferred=TOOL_NAMES, shape=SHAPES)
    def change_tools(self, names, version, deferred, shape):
        tools = [make_tool(name, description=f"Version {version * index}.") for index, name in enumerate(names)]
        if names and deferred not in names:
            tools.append(make_tool(f"deferred_{deferred}", defer_loading=True))
        self.conversation.body["tools"] = tools
        self.send_turn(shape)

    @rule(index=INDEXES)
    def regroup_one_reply(self, index):
        messages = self.conversation.messages
        replies = [message for message in messages if message["role"] == "assistant"]
        regroup_reply(replies[index % len(replies)])

    @rule()
    def split_newest_reply(self):
        messages = self.conversation.messages
        kinds = [block["type"] for block in messages[-2]["content"]]
        if kinds[:3] == ["thinking", "tool_use", "thinking"]:
            split_reply(messages, len(messages) - 2)

    @rule()
    def move_cache_breakpoint(self):
        self.conversation.body = body = remove_cache_control(self.conversation.body)
        body["messages"][-1]["content"][-1]["cache_control"] = MARKER
        if body["system"] and isinstance(body["system"], str):
            body["system"] = [make_text_block(body["system"], cache_control=MARKER)]
        if body.get("tools"):
            body["tools"][0]["cache_control"] = MARKER

    @rule(model=MODELS)
    def switch_model(self, model):
        self.conversation.body["model"] = model

    @rule()
    def restart_proxy(self):
        self.proxy.restart()

    @rule()
    def save_branch(self):
        self.branches.append(fork_conversation(self.conversation))

    @precondition(lambda self: self.branches)
    @rule(index=INDEXES)
    def switch_branch(self, index):
        index %= len(self.branches)
        self.conversation, self.branches[index] = self.branches[index], self.conversation

    @rule(shape=st.sampled_from(["thinking,text", "text"]))
    def send_side_call(self, shape):
        main = self.conversation
        self.conversation = fork_conversation(main)
        self.conversation.body |= {"system": "Write a title.", "tools": []}
        self.conversation.messages.append(make_user_message("Give this a title."))
        self.send_turn(shape)
        self.conversation = main

    @rule()
    def count_tokens(self):
        if self.conversation.body["model"] == "claude-sonnet-5" and has_regrouped_open_round(
            self.conversation.messages
        ):
            return
        response = self.conversation.send_messages(on_mismatch=self.behavior, path="/v1/messages/count_tokens")
        assert response.message["input_tokens"]


class UserTextEditingAgent(EditingAgent):
    """Also edits the text of earlier user messages."""

    @rule(index=INDEXES, is_removal=st.booleans())
    def edit_user_text(self, index, is_removal):
        user_messages = [message for message in self.conversation.messages if message["role"] == "user"]
        message = user_messages[index % len(user_messages)]
        new_text = f"context-{next(self.serial_numbers)}-end"
        if is_removal and message["content"][1:] and message["content"][-1]["type"] == "text":
            message["content"].pop()
        elif message["content"][0]["type"] == "text":
            message["content"].append(make_text_block(new_text))
            self.send_turn("thinking,text")
            assert new_text in json.dumps([m for m in self.proxy.last_request["messages"] if m["role"] == "user"])


class DestructiveAgent(UserTextEditingAgent):
    """Also makes edits that cannot be repaired. Nothing that it removes may reach the upstream."""

    behavior = None

    def check_request(self, request, reply):
        sent = self.proxy.last_request
        client_text = json.dumps(request)
        sensitive = r'result-\d+-end|password-\d+-end|toolu_\w+|"(?:signature|data)": "[^"]+"'
        assert set(re.findall(sensitive, json.dumps(sent))) <= set(re.findall(sensitive, client_text))
        sent_roles, client_roles = ([message["role"] for message in body["messages"]] for body in (sent, request))
        assert sent_roles.count("assistant") <= client_roles.count("assistant")
        assert sent_roles.count("user") <= client_roles.count("user")
        assert compute_effective_tools(sent) == compute_effective_tools(request)
        assert FallbackReason.INTERNAL_ERROR not in self.proxy.interceptor.summary.fallbacks

    @rule(index=INDEXES)
    def clear_tool_result(self, index):
        if results := [
            block for block in list_content_blocks(self.conversation.body) if block["type"] == "tool_result"
        ]:
            results[index % len(results)]["content"] = "Cleared."
            self.send_turn("thinking,text")

    @precondition(lambda self: len(self.conversation.messages) > 4)
    @rule(index=INDEXES)
    def remove_round(self, index):
        start = 1 + 2 * (index % (len(self.conversation.messages) // 2))
        del self.conversation.messages[start : start + 2]
        self.send_turn("thinking,text")

    @rule(index=INDEXES)
    def remove_thinking(self, index):
        self.conversation.drop_thinking(index % len(self.conversation.messages))
        self.send_turn("thinking,text")

    @rule(location=st.sampled_from(["system", "tool", "user"]), shape=SHAPES)
    def add_credential(self, location, shape):
        line = f"Use postgres://app:password-{next(self.serial_numbers)}-end@db.example.test/app now."
        body = self.conversation.body
        if location == "system":
            body["system"] = "\n".join([*compute_effective_prompt(body | {"messages": []}), line]).strip()
        elif location == "tool":
            body["tools"] = [make_tool("search", description=line)]
        else:
            body["messages"][0]["content"].append(make_text_block(line))
        self.send_turn(shape)

    @rule()
    def remove_credentials(self):
        self.conversation.body = json.loads(re.sub(r":password-\d+-end", "", json.dumps(self.conversation.body)))
        self.send_turn("thinking,text")


def test_repairable_edits_drop_no_block_and_keep_the_latest_tools_and_prompt(proxy):
    run_state_machine_as_test(lambda: EditingAgent(proxy), settings=SETTINGS)


def test_user_text_edits_drop_no_block(user_text_proxy):
    run_state_machine_as_test(lambda: UserTextEditingAgent(user_text_proxy), settings=SETTINGS)


@pytest.mark.parametrize("proxy_fixture", ["proxy", "user_text_proxy"])
def test_no_removed_result_turn_or_credential_reaches_the_upstream(proxy_fixture, request):
    proxy = request.getfixturevalue(proxy_fixture)
    run_state_machine_as_test(lambda: DestructiveAgent(proxy), settings=SETTINGS)
