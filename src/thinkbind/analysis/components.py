"""The *components* of a log: the groups of exchanges that `links` connects."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.ordering import sort_by_time


class Component(NamedTuple):
    """Connected exchanges and their positions in the log. They are in time order if each has a timestamp."""

    exchanges: list[Exchange]
    request_indexes: Sequence[int]


def list_components(
    exchanges: Sequence[Exchange], request_indexes: Sequence[int], roots: Sequence[int]
) -> list[Component]:
    """Group `exchanges`, which are in log order, by their `roots`."""
    groups = defaultdict[int, tuple[list[Exchange], list[int]]](lambda: ([], []))
    for exchange, request_index, root in zip(exchanges, request_indexes, roots, strict=True):
        group = groups[root]
        group[0].append(exchange)
        group[1].append(request_index)
    return [Component(*sort_by_time(*group)) for group in groups.values()]


def merge_components(components: Sequence[Component]) -> Component:
    """Return the exchanges of all `components`. Each component takes its own positions in the log, in its own order."""
    slots = {
        slot: (exchange, request_index)
        for exchanges, request_indexes in components
        for slot, exchange, request_index in zip(sorted(request_indexes), exchanges, request_indexes, strict=True)
    }
    members = [slots[slot] for slot in sorted(slots)]
    return Component([exchange for exchange, _ in members], [request_index for _, request_index in members])
