"""Caches the state of a fold over a history, so that a later request resumes from its longest cached prefix."""

from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Generic, Protocol, TypeVar

from thinkbind.binding.history import MessageNode
from thinkbind.binding.parser import CHECKPOINT_LAG
from thinkbind.cache import Cache

ContextT = TypeVar("ContextT", bound=Hashable)
FoldT = TypeVar("FoldT", bound="Fold")


class Fold(Protocol):
    """Mutable state that is accumulated over the messages of a history, oldest first."""

    def visit(self, node: MessageNode) -> None:
        """Update the state with the message of `node`."""

    def copy(self: FoldT) -> FoldT:
        """Return a copy that can be updated independently."""

    @property
    def size_bytes(self) -> int:
        """The approximate size of a copy, or 0 if this state must not be cached."""


class FoldCache(Generic[ContextT, FoldT]):
    """Caches `Fold` states by node and context. The context must hold every input of the fold except the history."""

    def __init__(self, max_cache_bytes: int = 16 * 2**20) -> None:
        self._states = Cache[tuple[MessageNode, ContextT], tuple[FoldT, int]](max_cache_bytes, itemgetter(1))

    def fold(self, history: MessageNode, context: ContextT, create_state: Callable[[ContextT], FoldT]) -> FoldT:
        """Return the state after all messages of `history`. The caller may mutate it.

        `create_state` returns the initial state. It is passed on each call because storing a bound method would create
        a reference cycle between this cache and its owner.
        """
        pending_nodes = []
        node = history.parent
        while not (entry := self._states.get((node, context))) and node.index >= 0:
            pending_nodes.append(node)
            node = node.parent
        state = entry[0].copy() if entry else create_state(context)
        counted_bytes = node.size_bytes
        while pending_nodes:
            state.visit(node := pending_nodes.pop())
            # Requests usually diverge in a user message, so the state before one is the state to resume from.
            is_resume_point = not pending_nodes or pending_nodes[-1].message.role != "assistant"
            if len(pending_nodes) < CHECKPOINT_LAG and is_resume_point and state.size_bytes:
                # The key keeps its messages alive, so the entry counts those that no earlier entry does.
                self._states.put((node, context), (state.copy(), state.size_bytes + node.size_bytes - counted_bytes))
                counted_bytes = node.size_bytes
        state.visit(history)
        return state

    def clear(self) -> None:
        """Remove all cached states."""
        self._states.clear()
