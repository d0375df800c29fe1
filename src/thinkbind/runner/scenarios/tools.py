"""`ToolSelector`: chooses the tools to call, and learns which ones end a turn or make the agent fail."""

import re
from collections import Counter
from collections.abc import Sequence

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.script import ScriptedBlock
from thinkbind.backends.simulator import Simulator, list_active_tools
from thinkbind.runner.scenarios.finishing import FINISHING_NAME, find_finishing_command

_MAX_ROTATED_TOOLS = 8


class ToolSelector:
    """Rotates through the tools that `simulator` may call. Scenarios share `hanging_tools`, since each costs time."""

    def __init__(self, simulator: Simulator, hanging_tools: set[str]) -> None:
        self.returned_tools: set[str] = set()  # the agent went on after a call of these
        self.failed_tools: set[str] = set()  # the agent failed after the first call of these
        self.hanging_tools = hanging_tools
        self.call_counts: Counter[str] = Counter()
        self.open_calls: list[str] = []
        self._ending_tools: set[str] = set()  # the turn ended after the first call of these
        self._finishing_call: ScriptedBlock | None = None  # the command that a reminder asked for
        self._simulator = simulator

    def list_callable_tools(self, request: GenerationRequest) -> list[str]:
        """Return the tools of `request` that are allowed, and have not made the agent fail or hang."""
        return [
            name
            for name in list_active_tools(request)
            if self._simulator.can_call_in_round(request, name)
            and name not in self.failed_tools
            and name not in self.hanging_tools
        ]

    def list_round_tools(self, request: GenerationRequest) -> list[str]:
        """Return the tools for an ordinary round, least called first. None of them is known to end the turn."""
        names = [name for name in self.list_callable_tools(request) if not self._may_end_turn(name)]
        return sorted(names[:_MAX_ROTATED_TOOLS], key=self.call_counts.__getitem__)

    def find_finishing_call(self, request: GenerationRequest, reminder_text: str | None = None) -> ScriptedBlock | None:
        """Return the call that ends the turn, or None if a closing text is expected to end it.

        `reminder_text` is what the agent answered to a closing text, if it did so without a new prompt.
        """
        active_tools = list_active_tools(request)
        finish = self._simulator.options.finish
        if finish and finish[0] in active_tools:
            return ScriptedBlock("tool_use", name=finish[0], input=finish[1])
        if reminder_text and not self._finishing_call:
            self._finishing_call = find_finishing_command(request, self.list_callable_tools(request), reminder_text)
        if self._finishing_call and self._finishing_call.name in active_tools:
            return self._finishing_call
        is_forced = bool(request.body.tool_choice and request.body.tool_choice.forced)
        names = [name for name in active_tools if name in self._ending_tools and FINISHING_NAME.fullmatch(name)]
        if not names and (is_forced or reminder_text is not None):
            names = [name for name in active_tools if self._may_end_turn(name)]
        if not names and reminder_text:
            mentioned = [name for name in active_tools if re.search(rf"\b{re.escape(name)}\b", reminder_text)]
            names = [name for name in mentioned if name not in self.returned_tools]
        if not names and is_forced:
            names = self.list_callable_tools(request) or active_tools
        return ScriptedBlock("tool_use", name=min(names, key=self.call_counts.__getitem__)) if names else None

    def record_calls(self, names: Sequence[str]) -> None:
        """Note the calls in a reply of the main conversation."""
        self.open_calls = list(names)
        self.call_counts.update(names)

    def record_results(self) -> None:
        """Note that the agent went on with the turn after the open calls."""
        self.returned_tools.update(self.open_calls)
        self._ending_tools.difference_update(self.open_calls)
        self.open_calls = []

    def record_turn_end(self) -> bool:
        """Note that the turn ended after the open calls. Return whether later rounds avoid a further tool."""
        suspects = self._take_suspects()
        is_new = not all(map(self._may_end_turn, suspects))
        self._ending_tools |= suspects
        return is_new

    def record_failure(self, is_hang: bool) -> bool:
        """Note that the agent failed or hung after the open calls. Return whether a tool is avoided from now on."""
        suspects = self._take_suspects()
        (self.hanging_tools if is_hang else self.failed_tools).update(suspects)
        return bool(suspects)

    def _take_suspects(self) -> set[str]:
        suspects = set(self.open_calls) - self.returned_tools
        self.open_calls = []
        return suspects

    def _may_end_turn(self, name: str) -> bool:
        return name not in self.returned_tools and (name in self._ending_tools or bool(FINISHING_NAME.fullmatch(name)))
