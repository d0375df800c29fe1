"""`TurnTracker`: follows the agent's main conversation, although its history may be trimmed or rewritten."""

import re
from collections.abc import Hashable
from enum import Enum, auto

import msgspec
from msgspec import Raw, Struct

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.rounds import get_conversation_key
from thinkbind.backends.simulator import list_active_tools
from thinkbind.binding.history import MessageNode
from thinkbind.runner.scenarios.prompts import PromptSource

_SUMMARY_REQUEST = re.compile(
    r"\bsummari[sz]e\b|\b(?:create|write|provide|produce|generate)\b[^.\n]{0,40}\bsummary\b", re.IGNORECASE
)


class RequestRole(Enum):
    """What a request is for."""

    NEW_TURN = auto()
    CONTINUATION = auto()  # of the open turn: it returns tool results, or is a retry
    REMINDER = auto()  # it follows a closing reply without a new prompt, as when the agent insists on a tool call
    SIDE_CALL = auto()  # it expects text only: a title or a summary
    SUB_AGENT = auto()


class _Messages(Struct):
    messages: list[Raw]


class TurnTracker:
    """Classifies requests, and counts the turns since the agent was started."""

    def __init__(self, prompts: PromptSource) -> None:
        self.turn_count = 0
        self.max_turn_count = 0  # over all starts
        self.prompt_number = 0  # of the newest prompt that began a turn
        self.received_prompt_number = 0  # of the newest prompt in any request, including one without tools
        self.is_turn_open = False
        self.keeps_history = False  # some later turn began with the replies of an earlier one
        self.has_seen_tools = False
        self._prompts = prompts
        self._has_open_calls = False
        self._main_key: Hashable = None
        self._main_length = 0
        self._sub_agent_keys: set[Hashable] = set()
        self._summary_request: tuple[MessageNode, str] | None = None  # the last message and the phrase of the latest
        self._reminder_phrases: set[str] = set()  # they mention a summary, but the main conversation went on after them

    def reset_conversation(self) -> None:
        """Prepare for a new start of the agent."""
        self.turn_count = 0
        self.is_turn_open = False
        self._has_open_calls = False

    def classify_request(self, request: GenerationRequest, round_count: int) -> RequestRole:
        """Return the role of `request`, which follows `round_count` rounds of its turn."""
        has_tools = bool(list_active_tools(request))
        prompt_number = self._prompts.find_newest_number(request.raw_body)
        self.received_prompt_number = max(self.received_prompt_number, prompt_number)
        if self.has_seen_tools and not has_tools:
            return RequestRole.SIDE_CALL
        self._check_summary_request(request)
        has_new_prompt = prompt_number > self.prompt_number
        if self.turn_count and not has_new_prompt and self._detect_summary_request(request):
            return RequestRole.SIDE_CALL
        key = get_conversation_key(request.history)
        extends_history = key == self._main_key and request.history.index >= self._main_length
        if has_new_prompt:
            self.prompt_number = prompt_number
            self._sub_agent_keys.discard(key)
            role = RequestRole.NEW_TURN
        elif has_tools and not self.has_seen_tools and not extends_history:
            self.turn_count = 0  # the earlier requests were side calls, such as one for a title
            role = RequestRole.NEW_TURN
        elif key in self._sub_agent_keys or (not round_count and self._starts_sub_agent(key, prompt_number)):
            self._sub_agent_keys.add(key)
            return RequestRole.SUB_AGENT
        elif self.is_turn_open:
            role = RequestRole.CONTINUATION
        elif round_count:  # the agent discarded the closing reply, and may have put a reminder beside the tool results
            role = RequestRole.REMINDER if get_last_user_text(request) else RequestRole.CONTINUATION
        else:
            role = RequestRole.REMINDER if extends_history and self.turn_count else RequestRole.NEW_TURN
        self.has_seen_tools |= has_tools
        self._main_key = key
        self._main_length = request.history.index + 1
        if self.turn_count and role is not RequestRole.CONTINUATION and not self.keeps_history:
            self.keeps_history = any(node.message.role == "assistant" for node in request.history.iter_backward())
        if role is RequestRole.NEW_TURN:
            self.begin_turn()
        return role

    def begin_turn(self) -> None:
        """Count a new turn."""
        self.turn_count += 1
        self.max_turn_count = max(self.max_turn_count, self.turn_count)
        self.is_turn_open = True

    def record_reply(self, has_calls: bool) -> None:
        """Note a complete reply in the main conversation. One without calls closes the turn."""
        self.is_turn_open = has_calls
        self._has_open_calls = has_calls

    def _detect_summary_request(self, request: GenerationRequest) -> bool:
        """Return whether the last user message of `request` asks for a summary, and if so remember that message."""
        choice = request.body.tool_choice
        match = None if choice and choice.forced else _SUMMARY_REQUEST.search(get_last_user_text(request))
        if not match:
            return False
        phrase = re.sub(r"\d+", "", match.string[match.start() :].partition("\n")[0])
        if phrase in self._reminder_phrases:
            return False
        self._summary_request = request.history, phrase
        return True

    def _check_summary_request(self, request: GenerationRequest) -> None:
        """Reclassify the latest summary request as a reminder if `request` continues it in the same position."""
        if self._summary_request:
            last_node, phrase = self._summary_request
            self._summary_request = None
            later_nodes = request.history.list_nodes()[last_node.index :]
            if len(later_nodes) > 1 and _list_digests(later_nodes[0]) == _list_digests(last_node):
                self._reminder_phrases.add(phrase)

    def _starts_sub_agent(self, key: Hashable, prompt_number: int) -> bool:
        return key != self._main_key and (self._has_open_calls or (self.prompt_number > 0 and not prompt_number))


def get_last_user_text(request: GenerationRequest) -> str:
    """Return the text blocks of the last user message of `request`, without its tool results."""
    for raw_message in reversed(msgspec.json.decode(request.raw_body, type=_Messages).messages):
        message = msgspec.json.decode(raw_message)
        if message["role"] == "user":
            content = message["content"]
            if isinstance(content, str):
                return content
            return "\n".join(block["text"] for block in content if block["type"] == "text")
    return ""


def _list_digests(node: MessageNode) -> list[Hashable]:
    return [block.digest for block in node.message.blocks]
