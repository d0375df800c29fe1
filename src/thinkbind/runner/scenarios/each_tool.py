"""`each_tool`: a call of every tool, then another turn. It finds modes, memory, handoffs and late tools."""

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.script import ScriptedReply
from thinkbind.runner.scenarios.base import NO_TOOL_REMEDY, Agent, Result, Scenario, build_tool_round


class EachToolScenario(Scenario):
    """Calls one tool in each round, so that the effect of one cannot undo that of another before a request shows it."""

    name = "each_tool"
    provokes_failure = True
    turn_count = 16
    round_count = 8  # below the limit on steps that most frameworks have by default
    max_starts = 24
    _has_uncalled_tools = True
    _last_call_turn = 0
    _called_count_at_start = 0

    @property
    def is_complete(self) -> bool:
        """Whether every tool has been called, and a later turn has begun."""
        return not self._has_uncalled_tools and self.turns.turn_count > self._last_call_turn + 1

    def reset_conversation(self) -> None:
        """Note how many tools were called before this start."""
        super().reset_conversation()
        self._last_call_turn = 0
        self._called_count_at_start = len(self.tools.call_counts)

    def needs_restart(self, agent: Agent) -> bool:
        """Return whether tools remain, and the last start called some new one."""
        return self._has_uncalled_tools and len(self.tools.call_counts) > self._called_count_at_start

    def plan_reply(self, request: GenerationRequest, round_count: int) -> ScriptedReply:
        """Return a call of the next tool that has not been called, or else the end of the turn."""
        names = [name for name in self.tools.list_callable_tools(request) if name not in self.tools.call_counts]
        is_calling = bool(names) and round_count < self.round_count
        self._has_uncalled_tools = len(names) > is_calling
        if not is_calling:
            return self.end_turn(request)
        self._last_call_turn = self.turns.turn_count
        return build_tool_round(request, "thinking,tool_use", names)

    def get_result(self) -> Result:
        """Return `clean` if the agent went on after a call of each tool."""
        called_count = len(self.tools.call_counts)
        if not called_count:
            return Result("skipped", NO_TOOL_REMEDY)
        text = f"{called_count} tool{'s' * (called_count > 1)} called"
        if failed_count := len(self.tools.failed_tools | self.tools.hanging_tools):
            return Result("not_triggered", f"{text}; the agent failed or hung after {failed_count}")
        if self._has_uncalled_tools:
            return Result("not_triggered", f"{text}; the agent ended before the others")
        return Result("clean", text)
