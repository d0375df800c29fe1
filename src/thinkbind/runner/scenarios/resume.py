"""`resume`: a stored session is continued days later. It finds sessions that are rebuilt from templates."""

from thinkbind.runner.scenarios.base import Agent, Result, Scenario

_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md")
_CLOCK_STEP_SECONDS = ((4 * 24 + 5) * 60 + 7) * 60  # changes the day, the hour and the minute


class ResumeScenario(Scenario):
    """Changes the instruction files and moves the clock before each resumed turn."""

    name = "resume"
    needs_resume = True
    needs_one_conversation = True
    turn_count = 3
    _has_changed_files = False

    def drive_agent(self, agent: Agent) -> None:
        """Run one turn, and resume it twice."""
        for _ in range(self.max_starts):
            self.reset_conversation()
            agent.run_turns(1)
            if not self.needs_restart(agent):
                break
        for number in range(1, self.turn_count):
            for name in _INSTRUCTION_FILES:
                self._has_changed_files |= agent.append_to_file(name, f"\nProject rule {number}: cite each source.\n")
            agent.advance_clock(_CLOCK_STEP_SECONDS)
            agent.resume()

    def get_result(self) -> Result:
        """Return `clean` if the agent resumed its session after the files had changed."""
        if self.turns.max_turn_count < 2:
            return Result("not_triggered", "the --resume command sent no request")
        if not self._has_changed_files:
            return Result("not_triggered", "AGENTS.md and CLAUDE.md are changed only in the sandbox")
        return Result("clean", "resumed after AGENTS.md and CLAUDE.md had changed")
