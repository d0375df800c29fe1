"""`overflow`: `prompt is too long` for a large history. It finds trimming after an error."""

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.faults import Fault
from thinkbind.backends.script import ScriptedReply, build_fault_reply
from thinkbind.runner.scenarios.base import Result
from thinkbind.runner.scenarios.large_history import LargeHistoryScenario

_MAX_REFUSALS = 6


class OverflowScenario(LargeHistoryScenario):
    """Refuses requests until one is smaller than the first that it refused."""

    name = "overflow"
    provokes_failure = True
    _refusal_count = 0
    _refused_token_count = 0
    _has_shrunk = False

    def provoke_agent(self, request: GenerationRequest, reply: ScriptedReply) -> ScriptedReply:
        """Return the overflow error, or `reply` once the request has shrunk or after `_MAX_REFUSALS` errors."""
        self._refused_token_count = self._refused_token_count or request.token_count
        self._has_shrunk = request.token_count < self._refused_token_count
        if self._has_shrunk or self._refusal_count == _MAX_REFUSALS:
            self.end_provocation()
            return reply
        self._refusal_count += 1
        return build_fault_reply(Fault.OVERFLOW)

    def get_result(self) -> Result:
        """Return `clean` if the agent shortened its request."""
        if self._has_shrunk:
            return Result("clean", "the agent shortened its request after the error")
        if self._refusal_count:
            return Result("not_triggered", "the agent did not shorten its request after the error")
        return Result("not_triggered", self.describe_missing_padding())
