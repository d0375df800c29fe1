"""Counts the tool rounds of a turn, also if the client trims its history or turns tool calls into text."""

import os
import re
from collections.abc import Hashable
from typing import NamedTuple

from thinkbind.backends.base import GenerationRequest
from thinkbind.binding.history import MessageNode

# A tool call's id encodes the round number. A `z` after the number marks the call of the `finish` tool.
_CALL_ID_PATTERN = re.compile(r"toolu_r(\d{1,6})_(z?)")


class TurnPosition(NamedTuple):
    """The position of a request within its turn."""

    round_count: int  # the completed tool rounds
    is_finish_pending: bool = False  # the request answers a simulated call other than the `finish` call


def generate_call_id(round_number: int, is_finish: bool) -> str:
    """Return a new id for a tool call in the 1-based round `round_number`."""
    return f"toolu_r{round_number}_{'z' * is_finish}{os.urandom(10).hex()}"


def get_conversation_key(history: MessageNode) -> Hashable:
    """Return a key that the requests of a conversation share while its first message is unchanged."""
    return tuple(block.digest for block in history.first_message.blocks)


class RoundCounter:
    """Finds the position of each request. With `remembers_calls`, it also counts calls that come back as text.

    That needs state, so a server for unrelated clients leaves it off, and its replies depend on the request alone.
    """

    def __init__(self, remembers_calls: bool) -> None:
        self._remembers_calls = remembers_calls
        # By conversation: the index of the last message before the unanswered calls, and the position after them.
        self._open_calls: dict[Hashable, tuple[int, TurnPosition]] = {}

    def find_position(self, request: GenerationRequest) -> TurnPosition:
        """Return the position of `request`."""
        progress = request.progress
        if match := progress.last_call_id and _CALL_ID_PATTERN.match(progress.last_call_id):
            return TurnPosition(int(match[1]), not match[2])
        if self._open_calls and not progress.last_call_id:
            index, position = self._open_calls.get(get_conversation_key(request.history), (0, None))
            if position and _has_flattened_reply(request.history, index):
                return position
        return TurnPosition(progress.round_count)

    def record_reply(self, request: GenerationRequest, call_ids: list[str]) -> None:
        """Remember the calls in the reply to `request`. A reply without calls ends the turn."""
        if self._remembers_calls and request.tools:
            key = get_conversation_key(request.history)
            if match := call_ids and _CALL_ID_PATTERN.match(call_ids[-1]):
                self._open_calls[key] = request.history.index, TurnPosition(int(match[1]), not match[2])
            else:
                self._open_calls.pop(key, None)


def _has_flattened_reply(history: MessageNode, index: int) -> bool:
    """Return whether the messages after `index` hold an assistant message, but no `tool_use` block."""
    has_reply = False
    for node in history.iter_backward():
        if node.index <= index:
            break
        if any(block.kind == "tool_use" for block in node.message.blocks):
            return False
        has_reply |= node.message.role == "assistant"
    return has_reply
