"""The control flow of `run`, which the sync and async conversations share."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from anthropic.types.beta import BetaMessage

from thinkbind.client import inputs
from thinkbind.client.inputs import Content
from thinkbind.journal.usage import count_context_tokens

_UNFINISHED_STOP_REASONS = ("tool_use", "pause_turn", "compaction")


class LoopStep(NamedTuple):
    """One request of the loop, and what precedes it."""

    content: Content | None
    runs_tools: bool
    compacts: bool


class ToolLoop:
    """Iterates over the steps of one `run`. Set `reply` in each step."""

    reply: BetaMessage

    def __init__(
        self, content: Content | None, max_rounds: int, compact_above: int | None, is_awaiting_reply: Callable[[], bool]
    ) -> None:
        self._content = content
        self._max_rounds = max_rounds
        self._compact_above = None if compact_above is None else inputs.validate_count(compact_above, "compact_above")
        self._is_awaiting_reply = is_awaiting_reply

    def __iter__(self) -> Iterator[LoopStep]:
        yield LoopStep(self._content, runs_tools=self._content is None, compacts=False)
        for _ in range(self._max_rounds):
            if self.reply.stop_reason not in _UNFINISHED_STOP_REASONS or not self._is_awaiting_reply():
                return
            yield LoopStep(None, runs_tools=True, compacts=self._exceeds_compaction_threshold())

    def _exceeds_compaction_threshold(self) -> bool:
        if self._compact_above is None:
            return False
        return count_context_tokens(inputs.copy_as_json({"usage": self.reply.usage}, "usage")) > self._compact_above
