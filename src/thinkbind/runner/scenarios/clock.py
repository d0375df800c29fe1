"""`clock`: days pass between requests. It finds dates in prompts and tools."""

from datetime import datetime, timedelta

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.script import ScriptedReply
from thinkbind.runner.scenarios.base import Agent, Result, Scenario

# Sunday night and Wednesday afternoon, as (weekday, hour). Any start time differs from one of them in a value that is
# derived from the time, such as a greeting or "outside business hours".
_TARGET_TIMES = ((6, 3), (2, 14))
_MAX_STEPS = 12
# By the number of the step. The total must stay within the validity of the interception certificates.
_MIN_DAYS_BY_STEP = {2: 400}
_DEFAULT_MIN_DAYS = 1
_MINUTE_OFFSET = 7


class ClockScenario(Scenario):
    """Moves the agent's wall clock forward while it waits for each reply."""

    name = "clock"
    needs_clock = True
    turn_count = 3
    _agent: Agent
    _step_count = 0
    _offset = timedelta()
    _observed_offset = timedelta()  # when the latest request arrived

    def drive_agent(self, agent: Agent) -> None:
        """Run the turns with control over the clock of `agent`."""
        self._agent = agent
        super().drive_agent(agent)

    def plan_reply(self, request: GenerationRequest, round_count: int) -> ScriptedReply:
        """Advance the clock, and return the planned reply."""
        self._observed_offset = self._offset
        if self._step_count < _MAX_STEPS:
            self._step_count += 1
            # The target alternates between rounds, and between the starts of turns.
            weekday, hour = _TARGET_TIMES[(self.turns.turn_count + round_count) % len(_TARGET_TIMES)]
            min_days = _MIN_DAYS_BY_STEP.get(self._step_count, _DEFAULT_MIN_DAYS)
            step = _compute_step(datetime.now().astimezone() + self._offset, min_days, weekday, hour)
            self._offset += step
            self._agent.advance_clock(int(step.total_seconds()))
        return super().plan_reply(request, round_count)

    def get_result(self) -> Result:
        """Return `clean` if some request followed a step of the clock."""
        if self._step_count < 2:
            return Result("not_triggered", "the agent sent no request after the clock had moved")
        return Result("clean", f"{self._observed_offset.days} days")


def _compute_step(now: datetime, min_days: int, weekday: int, hour: int) -> timedelta:
    """Return the interval from `now` to `hour` on the first `weekday` that is at least `min_days` dates later."""
    day_count = min_days + (weekday - now.weekday() - min_days) % 7
    return timedelta(days=day_count, hours=hour - now.hour, minutes=_MINUTE_OFFSET)
