"""Tests that a recovery of `Guard` changes only the requests and the blocks that fail."""

import pytest
from client.guard_driver import MODEL, ChatDriver, list_thinking_blocks, remove_betas
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from support import BINDING_BETA, send_request

from thinkbind import Guard

HAIKU = "claude-haiku-5-5"
ADAPTIVE = {"type": "adaptive"}
DISABLED = {"type": "disabled"}
SYSTEM = "You plan trips."
THREADS_BETA = "message-threads-2026-08-12"
# The model, the `thinking` of the edited requests, and the middleware after the guard.
SETUPS = {
    "drop_block": (MODEL, ADAPTIVE, ()),
    "thinking_disabled": (HAIKU, DISABLED, ()),
    "gateway_without_beta": (MODEL, ADAPTIVE, (remove_betas,)),
}


@pytest.fixture
def guard():
    guard = Guard()
    yield guard
    assert guard.counts.faults == 0


def list_signatures(body):
    return [block.get("signature") or block["data"] for block in list_thinking_blocks(body)]


def send_side_call(chat, **changes):
    """Send the history of `chat` with other fields, and discard the reply."""
    messages = [*chat.messages, {"role": "user", "content": "Write a title."}]
    chat.client.messages.create(messages=messages, **chat.fields | changes)


def assert_next_turn_is_unchanged(chat, **changes):
    request_count = len(chat.recorder.bodies)
    blocks = [block.to_dict() for message in chat.messages[1::2] for block in message["content"]]
    expected_signatures = list_signatures({"messages": [{"role": "assistant", "content": blocks}]})
    chat.send_turn(**changes)
    assert chat.recorder.statuses[request_count:] == [200]
    assert list_signatures(chat.recorder.bodies[-1]) == expected_signatures
    assert chat.recorder.bodies[-1].get("thinking") == chat.fields.get("thinking")
    assert not chat.recorder.betas[-1]


@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.parametrize("setup", SETUPS)
def test_side_call_recovery_changes_no_main_request(url, guard, setup, is_traced):
    model, thinking, middleware = SETUPS[setup]
    chat = ChatDriver(url, guard, *middleware, model=model)
    author = chat if is_traced else ChatDriver(url, model=model)
    chat.copy_history(author.send_turn().send_turn().send_turn())
    for _ in range(2):
        send_side_call(chat, system="You write titles.", thinking=thinking)
        assert_next_turn_is_unchanged(chat)
    recovery_count = guard.counts.recoveries
    chat.send_turn(system="Edited.")
    assert guard.counts.recoveries > recovery_count > 0


@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.parametrize("setup", SETUPS)
def test_edit_is_refused_once_and_its_recovery_ends_when_it_is_undone(url, guard, setup, is_traced):
    model, thinking, middleware = SETUPS[setup]
    chat = ChatDriver(url, guard, *middleware, model=model)
    author = chat if is_traced else ChatDriver(url, model=model)
    chat.copy_history(author.send_turn().send_turn())
    chat.send_turn(system="Edited.", thinking=thinking)
    request_count = len(chat.recorder.statuses)
    for _ in range(20):
        chat.send_turn()
    assert chat.recorder.statuses[request_count:] == [200] * 20
    del chat.messages[4:]
    assert_next_turn_is_unchanged(chat, system=SYSTEM, thinking=ADAPTIVE)


def test_stripped_blocks_cause_one_400_although_the_system_prompt_keeps_changing(url, guard):
    chat = ChatDriver(url, guard, model=HAIKU).send_turn().send_turn()
    for hour in range(5):
        chat.send_turn(system=f"It is {hour} o'clock.", thinking=DISABLED)
    assert chat.recorder.statuses.count(400) == 1


def test_blocks_before_the_edit_are_kept_if_messages_merge(url, guard):
    chat = ChatDriver(url, guard, model=HAIKU)
    chat.messages = [{"role": "user", "content": "Context."}]
    chat.send_turn().send_turn()
    chat.messages[3] = {"role": "user", "content": "Rewritten."}
    chat.send_turn(thinking=DISABLED)
    assert list_signatures(chat.recorder.bodies[-1]) == [chat.messages[2]["content"][0].signature]


def test_side_call_recovery_does_not_change_a_thread(url, guard):
    chat = ChatDriver(url, guard).send_turn()
    fields = {"model": MODEL, "max_tokens": 2000, "betas": [THREADS_BETA]}
    question = {"role": "user", "content": "Go on."}
    create_message = chat.client.beta.messages.create
    reply = create_message(messages=[*chat.messages, question], system=SYSTEM, thread={"type": "create"}, **fields)
    chat.messages += [question, {"role": "assistant", "content": reply.content}]
    for _ in range(2):
        send_side_call(chat, system="You write titles.")
        thread = {"type": "continue", "previous_message_id": reply.id}
        reply = create_message(messages=[question], thread=thread, **fields)
        assert "thinking" not in chat.recorder.bodies[-1]
    assert chat.recorder.statuses == [200, 200, 400, 200, 200, 200, 200]


class GuardedConversation(RuleBasedStateMachine):
    """Edits, branches and side calls. The server's verdict on the unpatched request says which blocks are valid."""

    url = ""

    @initialize(has_beta=st.booleans())
    def start_conversation(self, has_beta):
        self.guard = Guard()
        self.has_beta = has_beta
        self.chat = ChatDriver(self.url, self.guard, *([] if has_beta else [remove_betas]))
        self.system = SYSTEM
        self.messages = []
        self.snapshots = []
        self.turn_count = 0
        self.send_turn(ADAPTIVE, "thinking,text", is_merged=False)
        self.send_turn(ADAPTIVE, "thinking,text", is_merged=False)

    def teardown(self):
        if hasattr(self, "chat"):
            self.chat.client.close()
            assert self.guard.counts.faults == 0

    def list_valid_signatures(self, body):
        """Return the signatures in `body` that reach the model under "drop_block"."""
        thinking = ADAPTIVE | {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        request = {field: value for field, value in body.items() if field != "thread"} | {"thinking": thinking}
        reply = send_request(self.url, "POST", "/v1/messages", request, headers={"anthropic-beta": BINDING_BETA})
        dropped_paths = {entry["path"] for entry in reply.message["input_transformations"]}
        return [
            block["signature"]
            for message_index, message in enumerate(body["messages"])
            for block_index, block in enumerate(message["content"])
            if block["type"] == "thinking" and f"messages.{message_index}.content.{block_index}" not in dropped_paths
        ]

    def send_checked(self, messages, system, thinking, shape="thinking,text", **fields):
        """Send a request through the guard, assert that it loses no valid block, and return the reply."""
        body = {"model": HAIKU, "max_tokens": 2000, "system": system, "messages": messages, "thinking": thinking}
        valid_signatures = self.list_valid_signatures(body)
        recorder = self.chat.recorder
        request_count = len(recorder.bodies)
        reply = self.chat.client.beta.messages.create(**body, **fields, extra_headers={"thinkbind-shape": shape})
        assert self.list_valid_signatures(recorder.bodies[-1]) == valid_signatures
        if valid_signatures == list_signatures(body):
            sent_bodies = [{field: sent[field] for field in body} for sent in recorder.bodies[request_count:]]
            assert sent_bodies == [body]
        return reply

    def make_question(self):
        self.turn_count += 1
        return {"role": "user", "content": [{"type": "text", "text": f"Question {self.turn_count}."}]}

    def append_reply(self, messages, reply):
        self.messages = [*messages, {"role": "assistant", "content": reply.to_dict()["content"]}]
        self.snapshots.append((self.system, self.messages))

    @rule(
        thinking=st.sampled_from([ADAPTIVE, DISABLED]),
        shape=st.sampled_from(["thinking,text", "thinking,text,thinking,text"]),
        is_merged=st.booleans(),
    )
    def send_turn(self, thinking, shape, is_merged):
        messages = [*self.messages, *(self.make_question() for _ in range(1 + is_merged))]
        self.append_reply(messages, self.send_checked(messages, self.system, thinking, shape))

    @rule(thinking=st.sampled_from([ADAPTIVE, DISABLED]))
    def send_two_turns(self, thinking):
        self.send_turn(thinking, "thinking,text", is_merged=False)
        recovery_count = self.guard.counts.recoveries
        self.send_turn(thinking, "thinking,text", is_merged=False)
        assert self.guard.counts.recoveries == recovery_count

    @rule(thinking=st.sampled_from([ADAPTIVE, DISABLED]))
    def send_thread(self, thinking):
        if not self.has_beta:
            return
        messages = [*self.messages, self.make_question()]
        reply = self.send_checked(messages, self.system, thinking, betas=[THREADS_BETA], thread={"type": "create"})
        self.append_reply(messages, reply)
        self.send_side_call(ADAPTIVE)
        question = self.make_question()
        thread = {"type": "continue", "previous_message_id": reply.id}
        reply = self.chat.client.beta.messages.create(
            model=HAIKU, max_tokens=2000, messages=[question], thinking=thinking, betas=[THREADS_BETA], thread=thread
        )
        self.append_reply([*self.messages, question], reply)

    @rule(thinking=st.sampled_from([ADAPTIVE, DISABLED]))
    def send_side_call(self, thinking):
        self.send_checked([*self.messages, self.make_question()], "You write titles.", thinking)

    @rule()
    def toggle_system_prompt(self):
        self.system = "Edited." if self.system == SYSTEM else SYSTEM

    @rule(index=st.integers(0, 20))
    def toggle_user_message(self, index):
        index %= len(self.messages)
        if self.messages[index]["role"] == "user":
            text = self.messages[index]["content"][0]["text"].swapcase()
            edited = {"role": "user", "content": [{"type": "text", "text": text}]}
            self.messages = [*self.messages[:index], edited, *self.messages[index + 1 :]]

    @rule(index=st.integers(0, 20))
    def remove_thinking(self, index):
        index %= len(self.messages)
        message = self.messages[index]
        edited = message | {"content": [block for block in message["content"] if block["type"] != "thinking"]}
        self.messages = [*self.messages[:index], edited, *self.messages[index + 1 :]]

    @rule(index=st.integers(0, 20), restores_system=st.booleans())
    def switch_branch(self, index, restores_system):
        system, self.messages = self.snapshots[index % len(self.snapshots)]
        self.system = system if restores_system else self.system


def test_guard_never_loses_a_valid_block(url):
    machine_class = type("GuardedConversation", (GuardedConversation,), {"url": url})
    run_state_machine_as_test(machine_class, settings=settings(max_examples=40, stateful_step_count=20))


def test_recovery_in_use_outlives_those_that_exceed_the_capacity(url):
    guard = Guard(capacity=8)
    chat = ChatDriver(url, guard, extra_headers={"thinkbind-shape": "thinking,text"}).send_turn()
    chat.send_turn(system="Edited.")
    for _ in range(12):
        ChatDriver(url, guard).send_turn().send_turn(system="Edited.")
        chat.send_turn()
    assert chat.recorder.statuses.count(400) == 1
