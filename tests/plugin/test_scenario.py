"""`thinkbind.scenario`, with the fixture in this process."""

import runpy

import pytest
from support import ROOT

from thinkbind import ThinkbindError

AGENTS = runpy.run_path(str(ROOT / "tests/probe/agents.py"))


def test_a_scenario_provokes_the_edit(thinkbind):
    thinkbind.call("read_*")
    thinkbind.expect("rolling_truncation")
    agent = AGENTS["Window"]()
    with pytest.raises(AGENTS["RequestError"], match="bound to a different conversation"):
        for prompt in thinkbind.scenario("many_turns"):
            agent.run_turn(prompt)
    assert thinkbind.report().requests == 21 * 3 + 1


def test_a_scenario_calls_only_allowed_tools(thinkbind):
    thinkbind.call("run_build")
    agent = AGENTS["OneToolFails"]()
    for prompt in thinkbind.scenario("long-loop"):
        agent.run_turn(prompt)
    assert thinkbind.report().requests == 41 + 2


@pytest.mark.parametrize(("name", "message"), [("clock", "needs `thinkbind probe`"), ("clocks", "unknown scenario")])
def test_an_unusable_scenario_is_an_error(thinkbind, name, message):
    thinkbind.allow_unchecked()
    with pytest.raises(ThinkbindError, match=message):
        thinkbind.scenario(name)
