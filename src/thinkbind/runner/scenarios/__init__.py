"""The scenarios of `thinkbind probe`. Each one steers the simulator and the agent into one situation."""

from thinkbind.errors import ThinkbindError
from thinkbind.runner.scenarios.api_errors import ApiErrorsScenario
from thinkbind.runner.scenarios.base import Scenario
from thinkbind.runner.scenarios.baseline import BaselineScenario
from thinkbind.runner.scenarios.clock import ClockScenario
from thinkbind.runner.scenarios.each_tool import EachToolScenario
from thinkbind.runner.scenarios.full_context import FullContextScenario
from thinkbind.runner.scenarios.long_loop import LongLoopScenario
from thinkbind.runner.scenarios.many_turns import ManyTurnsScenario
from thinkbind.runner.scenarios.overflow import OverflowScenario
from thinkbind.runner.scenarios.resume import ResumeScenario

SCENARIOS: dict[str, type[Scenario]] = {
    scenario.name: scenario
    for scenario in (
        BaselineScenario,
        ManyTurnsScenario,
        LongLoopScenario,
        OverflowScenario,
        FullContextScenario,
        ClockScenario,
        EachToolScenario,
        ApiErrorsScenario,
        ResumeScenario,
    )
}


def get_scenario(name: str) -> type[Scenario]:
    """Return the scenario `name`, in any case and with hyphens or underscores. Raises `ThinkbindError`."""
    if scenario := SCENARIOS.get(name.strip().lower().replace("-", "_")):
        return scenario
    raise ThinkbindError(f"unknown scenario {name!r}; expected one of: {', '.join(SCENARIOS)}")
