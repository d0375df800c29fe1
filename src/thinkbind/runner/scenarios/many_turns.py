"""`many_turns`: a long conversation. It finds sliding windows and summaries."""

from thinkbind.runner.scenarios.base import ONE_TURN_REMEDY, Result, Scenario


class ManyTurnsScenario(Scenario):
    """Gives the agent 30 prompts, and makes two tool rounds for each."""

    name = "many_turns"
    needs_one_conversation = True
    turn_count = 30

    def get_result(self) -> Result:
        """Return `clean` if the agent took all the turns."""
        taken_count = self.turns.max_turn_count
        if taken_count < 2:
            return Result("skipped", ONE_TURN_REMEDY)
        if taken_count < self.turn_count:
            return Result("not_triggered", f"the agent took {taken_count} of {self.turn_count} turns")
        return Result("clean", f"{taken_count} turns")
