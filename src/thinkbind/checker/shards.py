"""Divides the input into the shards of reading tasks.

Pods behind a load balancer write their logs at the same time, so the requests of one conversation are at about the same
fraction of each file. A task therefore gets the same part of several files, and interleaves them. A resent message is
then still in the parser's cache, and is digested once.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from thinkbind.captures.containers import open_input
from thinkbind.captures.ranges import can_read_ranges
from thinkbind.captures.sources import InputFile, InputKind

MAX_OPEN_SHARDS = 32
_MIN_INTERLEAVED_BYTES = 2**20
_JSON_LINES_OR_GZIP_START = re.compile(rb'\{ ?"|\x1f\x8b')


class Shard(NamedTuple):
    """The input of one reader: consecutive files, or the lines that start in `byte_range` of one file."""

    number: int  # in log order; the ranges of one file have the same number
    files: Sequence[InputFile]
    byte_range: range | None = None
    is_interleaved: bool = False  # it is one file, whose reader alternates with those of other shards
    reads_plain_requests: bool = True
    reads_batches: bool = False  # a batch request and its result may be in different files

    @property
    def size_bytes(self) -> int:
        """The size of the input, as far as it is known."""
        return len(self.byte_range) if self.byte_range else sum_sizes(self.files)

    @property
    def start(self) -> int:
        """The offset of `byte_range`, or 0."""
        return self.byte_range.start if self.byte_range else 0

    def compute_progress(self, read_bytes: int) -> float:
        """Return the fraction of its first file that is done after `read_bytes` of the shard."""
        return (self.start + read_bytes) / (self.files[0].size_bytes or 1)


def sum_sizes(files: Sequence[InputFile]) -> int:
    """Return the total size in bytes of those `files` whose size is known."""
    return sum(file.size_bytes or 0 for file in files)


def plan_tasks(files: Sequence[InputFile], task_bytes: int | None) -> list[list[Shard]]:
    """Return the shards of each task. A task has about `task_bytes`, or everything if that is None."""
    if any(file.is_process_local for file in files):  # it cannot be read a second time for its batches
        return [[Shard(0, files, reads_batches=True)]]
    shards = _group_files(files, task_bytes)
    if task_bytes is None:
        return [[Shard(0, files, reads_batches=True)] if len(shards) < 2 else shards]
    tasks: list[list[Shard]] = []
    pending_bytes = 0
    for start in range(0, len(shards), MAX_OPEN_SHARDS):
        for shard in _slice_shards(shards[start : start + MAX_OPEN_SHARDS], task_bytes):
            if not tasks or pending_bytes + shard.size_bytes // 2 > task_bytes:
                tasks.append([])
                pending_bytes = 0
            tasks[-1].append(shard)
            pending_bytes += shard.size_bytes
    return tasks


def _can_interleave(file: InputFile) -> bool:
    """Return whether `file` is large, and takes little memory while open. Remote files and archives take more."""
    if file.url or file.kind is InputKind.EXCLUDED or (file.size_bytes or 0) < _MIN_INTERLEAVED_BYTES:
        return False
    with suppress(OSError), open_input(file) as source:
        return bool(_JSON_LINES_OR_GZIP_START.match(source.read(3))) and not file.name.endswith((".tar.gz", ".tgz"))
    return False


def _group_files(files: Sequence[InputFile], max_bytes: int | None) -> list[Shard]:
    """Return `files` in order: each that can be interleaved alone, and the others in groups of about `max_bytes`."""
    shards: list[Shard] = []
    group: list[InputFile] = []
    group_bytes = 0
    for file in files:
        size_bytes = file.size_bytes or 0
        is_interleaved = _can_interleave(file)
        is_full = max_bytes is not None and max(group_bytes + size_bytes // 2, size_bytes) > max_bytes
        if not shards or is_full or is_interleaved or shards[-1].is_interleaved:
            group = []
            group_bytes = 0
            shards.append(Shard(len(shards), group, is_interleaved=is_interleaved))
        group.append(file)
        group_bytes += size_bytes
    return shards


def _slice_shards(shards: list[Shard], task_bytes: int) -> list[Shard]:
    """Return `shards` with their uncompressed JSON Lines split into ranges, the first part of each file first."""
    slice_count = round(sum(shard.size_bytes for shard in shards if shard.is_interleaved) / task_bytes)
    slices = []
    for shard in shards:
        size_bytes = shard.size_bytes
        range_count = round(size_bytes / task_bytes)
        if shard.is_interleaved:
            range_count = max(range_count, min(slice_count, size_bytes // _MIN_INTERLEAVED_BYTES))
        if range_count > 1 and len(shard.files) == 1 and can_read_ranges(shard.files[0]):
            bounds = [size_bytes * number // range_count for number in range(range_count + 1)]
            slices += [shard._replace(byte_range=range(*pair)) for pair in pairwise(bounds)]
        else:
            slices.append(shard)
    return sorted(slices, key=lambda shard: round(shard.compute_progress(0), 4))
