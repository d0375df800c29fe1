"""`full_context`: `usage` near the context window for a large history. It finds compaction."""

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.script import ScriptedReply
from thinkbind.runner.scenarios.base import Result
from thinkbind.runner.scenarios.large_history import LargeHistoryScenario

_WINDOW_SHARE = 0.98
_GROWTH_WINDOW_SHARE = 0.97
_GROWTH_REPLY_COUNT = 3
_BYTES_PER_TOKEN = 4
_MAX_COMPACTED_SHARE = 0.5  # a smaller reduction, such as cleared thinking, may be only the first stage of compaction


class FullContextScenario(LargeHistoryScenario):
    """Reports a nearly full window on a reply with calls. If the agent ignores that, it does so on a closing reply.

    Agents compact either within a turn or between turns. Reported on every reply, the usage makes some loop forever.
    An agent that ignores both may count tokens itself, so the history then grows until it nearly fills the window.
    """

    name = "full_context"
    _reported_count = 0
    _previous_token_count = 0
    _has_shrunk = False
    _has_compacted = False
    _has_reported_on_closing = False
    _remaining_growth_count = _GROWTH_REPLY_COUNT

    def plan_reply(self, request: GenerationRequest, round_count: int) -> ScriptedReply:
        """Return the planned reply, and note whether the request is smaller than the previous one."""
        if self._reported_count:
            self._has_shrunk |= request.token_count < self._previous_token_count
            self._has_compacted |= request.token_count < self._previous_token_count * _MAX_COMPACTED_SHARE
        self._previous_token_count = request.token_count
        return super().plan_reply(request, round_count)

    def provoke_agent(self, request: GenerationRequest, reply: ScriptedReply) -> ScriptedReply:
        """Return `reply`, with the high usage if it is the first one or the first closing one, or else with padding."""
        is_closing = all(block.type != "tool_use" for block in reply.blocks)
        if self._has_compacted or not self._remaining_growth_count:
            self.end_provocation()
        elif self._has_reported_on_closing or (self._reported_count and self.is_single_turn):
            missing_token_count = int(request.model.context_window * _GROWTH_WINDOW_SHARE) - request.token_count
            reply.padding_bytes = max(0, missing_token_count) * _BYTES_PER_TOKEN // self._remaining_growth_count
            self._remaining_growth_count -= 1
        elif is_closing or not self._reported_count:
            reply.input_tokens = int(request.model.context_window * _WINDOW_SHARE)
            self._reported_count += 1
            self._has_reported_on_closing = is_closing
        return reply

    def get_result(self) -> Result:
        """Return `clean` if the agent shortened its history."""
        if self._has_shrunk:
            return Result("clean", "the agent shortened its history")
        if self._reported_count:
            return Result("not_triggered", "the agent did not shorten its history")
        return Result("not_triggered", self.describe_missing_padding())
