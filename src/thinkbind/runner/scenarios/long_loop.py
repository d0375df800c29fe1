"""`long_loop`: one long turn. It finds cleared tool results and reminders."""

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.script import ScriptedReply
from thinkbind.reports.wording import format_count
from thinkbind.runner.scenarios.base import NO_TOOL_REMEDY, Result, Scenario


class LongLoopScenario(Scenario):
    """Makes 40 tool rounds in the first turn. The second turn shows what the agent does with them afterwards."""

    name = "long_loop"
    provokes_failure = True
    round_count = 40
    _longest_round_count = 0

    def get_round_limit(self) -> int:
        """Return the full count until one turn has reached it."""
        is_first_turn = self.turns.turn_count == 1
        return self.round_count if is_first_turn or self._longest_round_count < self.round_count else 1

    def plan_reply(self, request: GenerationRequest, round_count: int) -> ScriptedReply:
        """Return the planned reply, and note the length of the turn."""
        self._longest_round_count = max(self._longest_round_count, round_count)
        return super().plan_reply(request, round_count)

    def get_result(self) -> Result:
        """Return `clean` if the agent made all the rounds."""
        if not self.tools.call_counts:
            return Result("skipped", NO_TOOL_REMEDY)
        if self._longest_round_count < self.round_count:
            rounds = format_count(self._longest_round_count, "round")
            return Result("not_triggered", f"the agent ended the turn after {rounds}")
        return Result("clean", f"{self.round_count} rounds")
