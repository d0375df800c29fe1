"""Connects the parser, the validator and the sealer as the server does, with replies that the test specifies."""

import copy
import json
from typing import NamedTuple

import pytest
from support import make_text_block, make_tool, make_user_message

from thinkbind.binding.canonical import decode_canonical_json
from thinkbind.binding.digests import digest_message
from thinkbind.binding.models import load_rules
from thinkbind.binding.parser import RequestParser
from thinkbind.binding.rejection import build_binding_error
from thinkbind.binding.state import Account, ValidationContext, ValidationState
from thinkbind.binding.validator import (
    BindingValidator,
    MismatchAction,
    build_input_transformations,
    choose_action,
    find_rejected_block,
)
from thinkbind.sealing import KeyRing, SealedCompaction, SealedThinking, Sealer

DEFAULT_ACCOUNT = Account("ann")


class ValidationResult(NamedTuple):
    """The message of the 400 if there is one, the `input_transformations`, and the final state."""

    error: str | None
    transformations: list
    state: ValidationState

    @property
    def failing_paths(self):
        return [entry["path"] for entry in self.transformations]

    @property
    def reasons(self):
        return [entry["reason"].removesuffix("_binding_mismatch") for entry in self.transformations]


class SealedConversation:
    """A request body that grows by turns with real signatures."""

    def __init__(self, sealer, rules, **fields):
        self.sealer = sealer
        self.rules = rules
        self.parser = RequestParser(serving=True)
        self.validator = BindingValidator(rules, sealer.lookup_binding)
        self.body = {
            "system": "You plan trips.",
            "tools": [make_tool("search"), make_tool("book")],
            "messages": [make_user_message("Hi all")],
        }
        self.body |= fields
        self.turn_count = 0

    @property
    def messages(self):
        return self.body["messages"]

    def copy_with_empty_caches(self):
        """Return a deep copy of the conversation with a new parser and validator."""
        return SealedConversation(self.sealer, self.rules, **copy.deepcopy(self.body))

    def validate_request(
        self,
        data=None,
        model="claude-fable-5-1",
        account=DEFAULT_ACCOUNT,
        behavior=None,
        batch=False,
        has_beta=True,
        url_digests=(),
    ):
        """Validate the request bytes `data`, or else the current body."""
        request = self.parser.parse(data or json.dumps(self.body).encode())
        model = self.rules.get_model(model)
        action = choose_action(model, behavior, legacy_account=account.legacy, batch=batch)
        enforced = action is not MismatchAction.ALLOW
        context = ValidationContext(
            model, account, enforced, request.system.digest, request.tools, frozenset(url_digests)
        )
        state = self.validator.validate(request.history, context)
        rejected = find_rejected_block(state.mismatches, action)
        error = build_binding_error(self.validator, context, rejected, has_beta).message if rejected else None
        return ValidationResult(error, build_input_transformations(state.mismatches), state)

    def add_turn(self, *reply, next_content=None, behavior="drop_block", **options):
        """Append a reply and a user message. "thinking" or "redacted_thinking" in `reply` seals a new block."""
        state = self.validate_request(behavior=behavior, **options).state
        self.turn_count += 1
        content = []
        for block in reply or ("thinking", make_text_block(f"Answer {self.turn_count}.")):
            if isinstance(block, str):
                sealed = self.sealer.seal(block, SealedThinking(state.build_thinking_binding(), "Because."))
                fields = {"thinking": "", "signature": sealed} if block == "thinking" else {"data": sealed}
                block = {"type": block, **fields}
            content.append(block)
            for digested in digest_message(
                decode_canonical_json(json.dumps({"role": "assistant", "content": [block]})), "reply"
            ).blocks:
                state.add_reply_block(digested)
        self.messages.extend(
            [
                {"role": "assistant", "content": content},
                make_user_message(*next_content or [f"Question {self.turn_count}."]),
            ]
        )
        return self

    def add_turns(self, count, **options):
        for _ in range(count):
            self.add_turn(**options)
        return self

    def compact_messages(self, count, **options):
        """Replace the first `count` messages with an on-demand compaction block."""
        state = self.validate_request(
            json.dumps(self.body | {"messages": self.messages[:count]}).encode(), **options
        ).state
        signature = self.sealer.seal("compaction", SealedCompaction(state.build_compaction_binding(), b"", b""))
        block = {"type": "compaction", "content": "So far.", "signature": signature}
        self.messages[:count] = [{"role": "assistant", "content": [block]}]
        return self

    def pop_thinking(self, index):
        """Remove and return the first block of the message at `index`."""
        return self.messages[index]["content"].pop(0)

    def list_thinking_paths(self, after=(-1, -1)):
        """Return the paths of the thinking blocks after the (message index, block index) pair `after`."""
        return [
            f"messages.{message_index}.content.{block_index}"
            for message_index, message in enumerate(self.messages)
            for block_index, block in enumerate(message["content"])
            if (message_index, block_index) > after and isinstance(block, dict) and block["type"].endswith("thinking")
        ]


@pytest.fixture(scope="session")
def create_conversation(tmp_path_factory):
    sealer = Sealer(KeyRing(tmp_path_factory.mktemp("ring") / "keys.json"))
    rules = load_rules()
    return lambda **fields: SealedConversation(sealer, rules, **fields)


@pytest.fixture
def conversation(create_conversation):
    return create_conversation()
