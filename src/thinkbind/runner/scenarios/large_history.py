"""`LargeHistoryScenario`: the base of the scenarios that first pad the history to several hundred KB."""

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.script import ScriptedReply
from thinkbind.runner.scenarios.base import Agent, Scenario

_TARGET_BYTES = 400_000
_TURN_PADDING_BYTES = 50_000
_FINAL_REPLY_COUNT = 4


class LargeHistoryScenario(Scenario):
    """Spreads the padding over eight turns, or over the rounds of one turn if the agent takes no second one."""

    turn_count = 20
    round_count = 1
    sample_line_count = 400
    is_single_turn = False
    _padded_bytes = 0
    _final_reply_count: int | None = None  # the replies since the provocation ended

    @property
    def is_complete(self) -> bool:
        """Whether the provocation has ended, and the replies that show its effect have followed."""
        return (self._final_reply_count or 0) >= _FINAL_REPLY_COUNT

    @property
    def is_padded(self) -> bool:
        """Whether all the padding has been sent."""
        return self._padded_bytes >= _TARGET_BYTES

    def reset_conversation(self) -> None:
        """Begin the padding anew."""
        super().reset_conversation()
        self._padded_bytes = 0

    def needs_restart(self, agent: Agent) -> bool:
        """Return whether the padding was not completed, for a reason that another start avoids."""
        if self.is_padded:
            return False
        if self.turns.turn_count == 1 and self.tools.returned_tools and not self.is_single_turn:
            self.is_single_turn = True
            return True
        return agent.has_avoided_tool

    def get_round_limit(self) -> int:
        """Return one round, or for a single turn, more than the scenario needs."""
        return 2 * self.turn_count if self.is_single_turn else self.round_count

    def plan_reply(self, request: GenerationRequest, round_count: int) -> ScriptedReply:
        """Return a padded reply, then whatever `provoke_agent` returns, and then ordinary replies."""
        reply = super().plan_reply(request, round_count)
        if self._final_reply_count is not None:
            self._final_reply_count += 1
        elif self.is_padded:
            return self.provoke_agent(request, reply)
        else:
            shares_turn = bool(self.tools.list_round_tools(request)) and not self.is_single_turn
            reply.padding_bytes = _TURN_PADDING_BYTES // (2 if shares_turn else 1)
            self._padded_bytes += reply.padding_bytes
        return reply

    def provoke_agent(self, request: GenerationRequest, reply: ScriptedReply) -> ScriptedReply:
        """Return `reply`, changed or replaced. It is called for each request until it calls `end_provocation`."""
        raise NotImplementedError

    def end_provocation(self) -> None:
        """Make `plan_reply` return ordinary replies from now on."""
        self._final_reply_count = 0

    def describe_missing_padding(self) -> str:
        """Return the reason for a scenario that ended before its provocation."""
        return f"the agent ended when the history held {self._padded_bytes // 1000} KB of replies"
