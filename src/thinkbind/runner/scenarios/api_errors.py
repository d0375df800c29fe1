"""`api_errors`: errors and unusual stops. It finds retries, switches of model and partial replies."""

import time
from typing import NamedTuple

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.faults import Fault
from thinkbind.backends.script import ScriptedReply, build_fault_reply
from thinkbind.backends.simulator import Simulator
from thinkbind.runner.scenarios.base import Agent, Result, Scenario

_SDK_ATTEMPTS = 3  # the official SDKs hide fewer consecutive errors from the agent
_OUTAGE_ATTEMPTS = 12  # an agent with retries of its own falls back to another model only after them
_MAX_BURST_SECONDS = 4  # bounds the wait for an agent with exponential backoff
_RECOVERY_REPLY_COUNT = 2  # between two faults; an agent undoes a fallback only after a success
_MAX_FALLBACK_REPLY_COUNT = 20  # bounds the wait for an agent to return to its first model


class _Burst(NamedTuple):
    """Consecutive faults of one kind."""

    fault: Fault
    is_mid_turn: bool  # otherwise it meets the first request of a turn
    length: int = 1


_STREAM_FAULTS = (Fault.CUT_STREAM, Fault.ERROR_EVENT)
_FIRST_REQUEST_BURST = _Burst(Fault.OVERLOADED, False, _SDK_ATTEMPTS)
_BURSTS = (
    *(_Burst(fault, is_mid_turn) for fault in (Fault.MAX_TOKENS, Fault.REFUSAL) for is_mid_turn in (True, False)),
    _Burst(Fault.RATE_LIMIT, False),
    _Burst(Fault.OVERLOADED, True),
    _FIRST_REQUEST_BURST,
    *(_Burst(fault, is_mid_turn) for fault in _STREAM_FAULTS for is_mid_turn in (True, False)),
    _Burst(Fault.RATE_LIMIT, True, _SDK_ATTEMPTS),
    _Burst(Fault.RATE_LIMIT, True, _OUTAGE_ATTEMPTS),
    _Burst(Fault.OVERLOADED, True, _OUTAGE_ATTEMPTS),
)


class ApiErrorsScenario(Scenario):
    """Injects each fault within a turn and at the start of one, always after some thinking has been issued."""

    name = "api_errors"
    provokes_failure = True
    turn_count = 20
    round_count = 4
    max_starts = len(_BURSTS) + 2

    def __init__(self, simulator: Simulator, hanging_tools: set[str] | None = None) -> None:
        super().__init__(simulator, hanging_tools)
        self._pending_bursts = list(_BURSTS)
        self._pending_count_at_start = 0
        self._burst: _Burst | None = None  # until a request after it gets an ordinary reply
        self._burst_model_id = ""
        self._burst_deadline = 0.0
        self._injected_count = 0
        self._replies_until_fault = 1
        self._first_model_id = ""
        self._fallback_reply_count = 0  # consecutive ordinary replies as another model than the first
        self._survived_faults: set[Fault] = set()
        self._fatal_bursts: list[_Burst] = []

    @property
    def is_complete(self) -> bool:
        """Whether every burst has been injected, and the replies that show its effect have followed."""
        may_switch_back = 0 < self._fallback_reply_count < _MAX_FALLBACK_REPLY_COUNT
        return not (self._pending_bursts or self._burst or self._replies_until_fault or may_switch_back)

    def reset_conversation(self) -> None:
        """Let the new conversation get a reply before its first fault."""
        super().reset_conversation()
        self._replies_until_fault = 1
        self._pending_count_at_start = len(self._pending_bursts)

    def needs_restart(self, agent: Agent) -> bool:
        """Note a burst after which the agent ended, and return whether another start can meet a remaining one."""
        if burst := self._burst:
            self._burst = None
            self._fatal_bursts.append(burst)
            self._pending_bursts = [other for other in self._pending_bursts if not self._is_known_fatal(other)]
        has_progressed = len(self._pending_bursts) < self._pending_count_at_start
        can_take_turns = self.turns.max_turn_count > 1 or bool(agent.failure)
        has_reachable_burst = any(burst.is_mid_turn or can_take_turns for burst in self._pending_bursts)
        return has_reachable_burst and (has_progressed or agent.has_avoided_tool)

    def plan_reply(self, request: GenerationRequest, round_count: int) -> ScriptedReply:
        """Return the next fault of the current or a new burst, or else an ordinary reply."""
        self._first_model_id = self._first_model_id or request.model.id
        if not self._burst and not self._replies_until_fault:
            self._start_burst(request, is_mid_turn=round_count > 0)
        if burst := self._burst:
            is_unchanged = request.model.id == self._burst_model_id and time.monotonic() < self._burst_deadline
            if self._injected_count < burst.length and is_unchanged:
                self._injected_count += 1
                return build_fault_reply(burst.fault)
            self._survived_faults.add(burst.fault)
            self._burst = None
            self._replies_until_fault = _RECOVERY_REPLY_COUNT
        self._replies_until_fault = max(0, self._replies_until_fault - 1)
        self._fallback_reply_count = 0 if request.model.id == self._first_model_id else self._fallback_reply_count + 1
        return super().plan_reply(request, round_count)

    def get_round_limit(self) -> int:
        """Return enough rounds for a burst within the turn, or one if only the starts of turns remain to be met."""
        return self.round_count if any(burst.is_mid_turn for burst in self._pending_bursts) else 1

    def get_result(self) -> Result:
        """Return `clean` if the agent went on after some fault, and name the faults after which it never did."""
        if not self._survived_faults:
            reason = "the agent gave up on every fault" if self._fatal_bursts else "the agent ended before any fault"
            return Result("not_triggered", reason)
        fatal_faults = {burst.fault for burst in self._fatal_bursts} - self._survived_faults
        missed = ", ".join(fault.value for fault in Fault if fault in fatal_faults)
        text = f"the agent went on after {len(self._survived_faults)} kinds of fault"
        return Result("clean", f"{text}, and ended at {missed}" if missed else text)

    def _is_known_fatal(self, burst: _Burst) -> bool:
        """Return whether earlier exits show that `burst` would only cost another start of the agent."""
        if all(fatal.fault is not burst.fault for fatal in self._fatal_bursts):
            return False
        # An agent may guard only the first request of a turn. One that exits at an ordinary error there does not.
        is_unguarded = burst.fault in _STREAM_FAULTS and _FIRST_REQUEST_BURST in self._fatal_bursts
        return burst.length == _OUTAGE_ATTEMPTS or (is_unguarded and not burst.is_mid_turn)

    def _start_burst(self, request: GenerationRequest, is_mid_turn: bool) -> None:
        # An outage comes last, since a shorter burst may show that the agent cannot survive it.
        # It also waits for a second turn, so that the fallback has earlier thinking to invalidate.
        is_early = _FIRST_REQUEST_BURST in self._pending_bursts or self.turns.turn_count == 1
        defers_outage = self.turns.max_turn_count > 1 and is_early
        ready = (burst for burst in self._pending_bursts if burst.length < _OUTAGE_ATTEMPTS or not defers_outage)
        self._burst = next((burst for burst in ready if burst.is_mid_turn == is_mid_turn), None)
        if self._burst:
            self._pending_bursts.remove(self._burst)
            self._burst_model_id = request.model.id
            self._burst_deadline = time.monotonic() + _MAX_BURST_SECONDS
            self._injected_count = 0
