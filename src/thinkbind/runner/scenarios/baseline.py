"""`baseline`: two turns with every reply shape. It finds re-rendering, regrouping and lost blocks."""

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.script import ScriptedReply
from thinkbind.backends.shapes import TOOL_SHAPES
from thinkbind.runner.scenarios.base import Result, Scenario


class BaselineScenario(Scenario):
    """Uses each tool shape once in the first turn, and alternates between empty and non-empty thinking text."""

    name = "baseline"

    def get_round_limit(self) -> int:
        """Return one round for each shape in the first turn, and fewer in later ones."""
        return len(TOOL_SHAPES) if self.turns.turn_count == 1 else self.round_count

    def get_round_shape(self) -> str:
        """Return the next of the tool shapes."""
        return TOOL_SHAPES[self.reply_count % len(TOOL_SHAPES)]

    def get_closing_shape(self) -> str:
        """Return one shape with all the features of a reply without calls, since only one closing reply comes back."""
        return "thinking,redacted_thinking,text,text,thinking,text"

    def plan_reply(self, request: GenerationRequest, round_count: int) -> ScriptedReply:
        """Return the planned reply, with thinking text in every second one."""
        reply = super().plan_reply(request, round_count)
        reply.shows_thinking = self.reply_count % 2 == 1
        return reply

    def get_result(self) -> Result:
        """Return `clean`, with the number of turns."""
        return Result("clean", "one turn" if self.turns.max_turn_count < 2 else f"{self.turns.max_turn_count} turns")
