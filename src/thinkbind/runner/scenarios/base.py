"""`Scenario`: the base class of the scenarios, and the interface through which they control the agent."""

from typing import ClassVar, Literal, NamedTuple, Protocol

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.script import ScriptedBlock, ScriptedReply
from thinkbind.backends.shapes import build_round_blocks, parse_shape
from thinkbind.backends.simulator import Simulator
from thinkbind.runner.scenarios.finishing import find_finishing_text
from thinkbind.runner.scenarios.prompts import PromptSource
from thinkbind.runner.scenarios.tools import ToolSelector
from thinkbind.runner.scenarios.turns import RequestRole, TurnTracker, get_last_user_text

ONE_TURN_REMEDY = "the agent took one turn only; feed it each line of standard input, or give --resume"
NO_TOOL_REMEDY = "the agent offered no tool that could be called"


class Result(NamedTuple):
    """How a scenario ended, if it had no finding."""

    kind: Literal["clean", "not_triggered", "skipped"]
    reason: str


class Agent(Protocol):
    """The agent under test, as a scenario controls it."""

    failure: str | None  # how the last process failed, or None
    has_avoided_tool: bool  # the last start showed a tool that must not be called in an ordinary round

    def run_turns(self, count: int) -> None:
        """Start the agent anew, and give it `count` prompts."""

    def resume(self) -> None:
        """Run one further turn through the `--resume` command."""

    def advance_clock(self, seconds: int) -> None:
        """Move the agent's wall clock forward, if that is possible."""

    def append_to_file(self, name: str, text: str) -> bool:
        """Append `text` to a file in the working directory. Return False if there is no sandbox to do it in."""


class Scenario:
    """Plans the replies of `simulator`, and drives the agent. A subclass overrides the steps that differ."""

    name: ClassVar[str]
    needs_clock: ClassVar[bool] = False
    needs_resume: ClassVar[bool] = False
    needs_one_conversation: ClassVar[bool] = False  # it shows nothing if each prompt starts a new conversation
    provokes_failure: ClassVar[bool] = False  # the agent may give up without a fault of its own
    turn_count = 2
    round_count = 2  # in each turn
    max_starts = 4
    sample_line_count = 100  # of the file that a tool which reads files is given

    def __init__(self, simulator: Simulator, hanging_tools: set[str] | None = None) -> None:
        self.prompts = PromptSource()
        self.turns = TurnTracker(self.prompts)
        self.tools = ToolSelector(simulator, set() if hanging_tools is None else hanging_tools)
        self.reply_count = 0  # in the main conversation, since the agent was started
        self._has_made_finishing_call = False
        self._finishing_text = ""  # if empty, the simulator generates each closing text
        self._repeatable: tuple[bytes, ScriptedReply] | None = None  # the last request's body, and its reply
        simulator.planner = self._plan_any_reply

    @property
    def is_complete(self) -> bool:
        """Whether further turns would show nothing new. They are then answered at once, or not started."""
        return False

    def drive_agent(self, agent: Agent) -> None:
        """Give the agent its prompts, and start it again while `needs_restart` says so."""
        for _ in range(self.max_starts):
            self.reset_conversation()
            agent.run_turns(self.turn_count)
            if self.is_complete or not self.needs_restart(agent):
                return

    def reset_conversation(self) -> None:
        """Prepare for a new start of the agent."""
        self.turns.reset_conversation()
        self.reply_count = 0
        self._repeatable = None

    def needs_restart(self, agent: Agent) -> bool:
        """Return whether another start would get further than the last one."""
        return agent.has_avoided_tool

    def get_round_limit(self) -> int:
        """Return the number of tool rounds in the current turn."""
        return self.round_count

    def plan_reply(self, request: GenerationRequest, round_count: int) -> ScriptedReply:
        """Return the reply to a request of the main conversation, which follows `round_count` rounds of its turn."""
        if round_count < self.get_round_limit() and (names := self.tools.list_round_tools(request)):
            return build_tool_round(request, self.get_round_shape(), names)
        return self.end_turn(request)

    def get_round_shape(self) -> str:
        """Return the shape of the next tool round. It is simple, so that a bug that `baseline` finds hides none."""
        return "thinking,text,tool_use"

    def get_closing_shape(self) -> str:
        """Return the shape of the next closing reply."""
        return "thinking,text"

    def end_turn(self, request: GenerationRequest) -> ScriptedReply:
        """Return the reply that ends the turn: a closing text, or a call if the agent needs one."""
        is_forced = bool(request.body.tool_choice and request.body.tool_choice.forced)
        if (is_forced or not self._has_made_finishing_call) and (call := self.tools.find_finishing_call(request)):
            return self._build_finishing_reply(call)
        if self._finishing_text:
            return ScriptedReply([ScriptedBlock("thinking"), ScriptedBlock("text", self._finishing_text)])
        return ScriptedReply(list(parse_shape(self.get_closing_shape())[0]))

    def get_result(self) -> Result:
        """Return how far the agent went through the scenario."""
        raise NotImplementedError

    def _build_finishing_reply(self, call: ScriptedBlock) -> ScriptedReply:
        self._has_made_finishing_call = True
        return ScriptedReply([ScriptedBlock("thinking"), ScriptedBlock("text"), call])

    def _plan_any_reply(self, request: GenerationRequest, round_count: int) -> ScriptedReply:
        if request.is_fallback:
            return _build_text_reply()
        if self._repeatable and self._repeatable[0] == request.raw_body:
            # The client discarded the reply, as after a stale pooled connection, so its padding or usage had no effect.
            reply = self._repeatable[1]
            self._repeatable = None
            return reply
        role = self.turns.classify_request(request, round_count)
        if role is RequestRole.SIDE_CALL:
            return _build_text_reply()
        if role is RequestRole.SUB_AGENT:
            return self._plan_sub_agent_reply(request, round_count)
        reply = self._plan_main_reply(request, role, round_count)
        self._repeatable = None if reply.fault else (request.raw_body, reply)
        if not reply.fault or reply.fault.is_stop_reason:
            self.reply_count += 1
            self.tools.record_calls([block.name for block in reply.blocks if block.type == "tool_use"])
            self.turns.record_reply(has_calls=bool(self.tools.open_calls))
        return reply

    def _plan_main_reply(self, request: GenerationRequest, role: RequestRole, round_count: int) -> ScriptedReply:
        if role is RequestRole.CONTINUATION:
            self.tools.record_results()
        else:
            self.tools.record_turn_end()
            if role is RequestRole.REMINDER:
                reminder_text = get_last_user_text(request)
                call = None if self._has_made_finishing_call else self.tools.find_finishing_call(request, reminder_text)
                if call:
                    return self._build_finishing_reply(call)
                if not self._finishing_text and (text := find_finishing_text(request, reminder_text)):
                    self._finishing_text = text
                    return self.end_turn(request)
                self.turns.begin_turn()  # the agent has prompts of its own
            self._has_made_finishing_call = False
            round_count = 0  # a prompt may share its message with the last tool result
        return self.end_turn(request) if self.is_complete else self.plan_reply(request, round_count)

    def _plan_sub_agent_reply(self, request: GenerationRequest, round_count: int) -> ScriptedReply:
        """Return one round, which cannot start the same sub-agent again, and then a closing reply."""
        names = [name for name in self.tools.list_round_tools(request) if name not in self.tools.open_calls]
        if names and not round_count:
            return build_tool_round(request, "thinking,tool_use", names)
        is_reminded = request.progress.turn_count > 1
        call = self.tools.find_finishing_call(request, get_last_user_text(request) if is_reminded else None)
        if call and (round_count < 2 or (request.body.tool_choice and request.body.tool_choice.forced)):
            return ScriptedReply([ScriptedBlock("thinking"), call])
        return _build_text_reply()


def build_tool_round(request: GenerationRequest, shape: str, names: list[str]) -> ScriptedReply:
    """Return a reply of `shape`, whose calls go to the tools in `names` in order."""
    blocks = list(build_round_blocks(shape, request.body.tool_choice))
    call_indexes = [index for index, block in enumerate(blocks) if block.type == "tool_use"]
    for call_number, index in enumerate(call_indexes):
        blocks[index] = ScriptedBlock("tool_use", name=names[call_number % len(names)])
    return ScriptedReply(blocks)


def _build_text_reply() -> ScriptedReply:
    return ScriptedReply([ScriptedBlock("thinking"), ScriptedBlock("text")])
