"""The geometry of a conversation's grid, with one row for each request and one column for each thinking block."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from thinkbind.analysis import timeline
from thinkbind.analysis.records import ExchangeGroup

STATE_NAMES = {
    timeline.ISSUED: "issued",
    timeline.KEPT: "kept",
    timeline.UNTRACED: "untraced",
    timeline.LEFT_OUT: "left out",
    timeline.LET_THROUGH: "let through",
    timeline.DROPPED: "dropped",
    timeline.REFUSED: "refused",
    timeline.SIDE_CALL: "side call",
}
# Sizes in pixels.
_MAX_WIDTH = 400
_MAX_HEIGHT = 300
_MAX_CELL_SIZE = 30
_LABEL_SPACING = 28

_MAX_CELL_COUNT = 2_000_000
_MAX_RUN_COUNT = 20_000
_RUN = re.compile(r"(\S)\1*")


class Drawing(NamedTuple):
    """The SVG paths of one grid."""

    requests: list[int]
    blocks: int
    cell_width: float
    cell_height: float
    paths: dict[str, str]  # by state name, measured in cells

    @property
    def labelled_rows(self) -> list[int]:
        """The indexes of the rows that get a label."""
        return _choose_label_indexes(len(self.requests), self.cell_height * 2)

    @property
    def labelled_columns(self) -> list[int]:
        """The indexes of the columns that get a label."""
        return _choose_label_indexes(self.blocks, self.cell_width)


def build_drawing(conversation: ExchangeGroup, side_call_indexes: Sequence[int] = ()) -> Drawing | None:
    """Return the drawing of `conversation`, or None if it has no thinking or is too large.

    Neighbouring cells with the same state become one shape, which keeps the page small.
    """
    block_count = sum(len(analyzed.issued) + len(analyzed.first_seen) for analyzed in conversation.exchanges.values())
    if not block_count or block_count * len(conversation.exchanges) > _MAX_CELL_COUNT:
        return None
    grid = timeline.build_timeline(conversation, side_call_indexes)
    shapes = defaultdict(list)
    for row_index, row in enumerate(grid.rows):
        for run in _RUN.finditer(row):
            shapes[run[1]].append(f"M{run.start()} {row_index}h{len(run[0])}v1H{run.start()}z")
    if not shapes or sum(map(len, shapes.values())) > _MAX_RUN_COUNT:
        return None
    cell_width = min(_MAX_CELL_SIZE, _MAX_WIDTH / grid.block_count)
    cell_height = min(_MAX_CELL_SIZE, _MAX_HEIGHT / len(grid.rows))
    paths = {name: "".join(shapes[state]) for state, name in STATE_NAMES.items() if state in shapes}
    return Drawing(grid.request_indexes, grid.block_count, cell_width, cell_height, paths)


def _choose_label_indexes(count: int, cell_size: float) -> list[int]:
    """Return the indexes whose numbers are round, and far enough apart to be read."""
    steps = (digit * 10**power for power in range(8) for digit in (1, 2, 5))
    step = next(step for step in steps if step * cell_size >= _LABEL_SPACING)
    return list(range(step - 1, count, step))
