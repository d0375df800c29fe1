"""Encodes a `RepairState` as its difference from another, so that each prompt and message is stored once."""

from collections.abc import Hashable, Sequence
from itertools import count
from typing import TypeAlias, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thinkbind.rewrite.state import RepairState, SentTurn
from thinkbind.rewrite.updates import count_common_prefix

T = TypeVar("T", bound=Hashable)
# Each step copies the range `start:end` of the old sequence, and then adds its own items.
_Steps: TypeAlias = list[tuple[int, int, list[T]]]


class StateDelta(Struct, array_like=True):
    """The stored form of a state. It is an array, so the field order is fixed."""

    parent_id: bytes | None  # the id of the record that it is relative to
    scalars: RepairState  # with empty sequences
    system: _Steps[str]
    prompt: _Steps[str] | None  # None if it equals `system`
    tools: _Steps[bytes]
    turns: _Steps[SentTurn]

    def apply(self, parent: RepairState) -> RepairState:
        """Return the state that this delta describes. `parent` is the state of `parent_id`, or the default state."""
        system = _apply_steps(self.system, parent.system)
        return replace(
            self.scalars,
            system=system,
            prompt=system if self.prompt is None else _apply_steps(self.prompt, parent.prompt),
            tools=_apply_steps(self.tools, parent.tools),
            turns=_apply_steps(self.turns, parent.turns),
        )


_encode_msgpack = msgspec.msgpack.Encoder().encode
decode_delta = msgspec.msgpack.Decoder(StateDelta).decode


def encode_delta(state: RepairState, parent: RepairState, parent_id: bytes | None) -> bytes:
    """Return the `StateDelta` from `parent` to `state`, as MessagePack."""
    return _encode_msgpack(
        StateDelta(
            parent_id,
            replace(state, system=(), prompt=(), tools=(), turns=()),
            _compute_steps(parent.system, state.system),
            None if state.prompt == state.system else _compute_steps(parent.prompt, state.prompt),
            _compute_steps(parent.tools, state.tools),
            _compute_steps(parent.turns, state.turns),
        )
    )


def _compute_steps(old: Sequence[T], new: Sequence[T]) -> _Steps[T]:
    """Return the steps that build `new` from `old`. A greedy match takes linear time, and need not be minimal."""
    start = 0
    end = count_common_prefix(old, new)
    if end == len(old):
        return [(start, end, list(new[end:]))]
    old_indexes = dict(zip(old[end:], count(end)))
    steps: _Steps[T] = []
    added: list[T] = []
    for item in new[end:]:
        if not added and end < len(old) and old[end] == item:
            end += 1
        elif (index := old_indexes.get(item)) is None:
            added.append(item)
        else:
            steps.append((start, end, added))
            start = index
            end = index + 1
            added = []
    return [*steps, (start, end, added)]


def _apply_steps(steps: _Steps[T], old: tuple[T, ...]) -> tuple[T, ...]:
    if steps == [(0, len(old), [])]:
        return old
    items: list[T] = []
    for start, end, added in steps:
        items += old[start:end]
        items += added
    return tuple(items)
