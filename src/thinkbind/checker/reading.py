"""The first phase of a check: reads the input in shards, and reduces each record to digests in a spool."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from thinkbind.binding.parser import TextStore
from thinkbind.captures import ReaderOptions
from thinkbind.captures.log_parser import LogParser
from thinkbind.captures.reader import CaptureReader, can_combine_ranges
from thinkbind.captures.sources import InputFile
from thinkbind.captures.summary import ReadSummary
from thinkbind.checker.executors import Executor
from thinkbind.checker.plain_lines import PlainLineWriter
from thinkbind.checker.shards import MAX_OPEN_SHARDS, Shard, plan_tasks, sum_sizes
from thinkbind.checker.spool.writer import ExchangeWriter, RecordIndex


class ShardIndex(NamedTuple):
    """What a task has read from a shard: its exchanges, and the other records."""

    shard: Shard
    records: RecordIndex
    summary: ReadSummary
    line_offset: int = 0  # the number of lines before `shard.byte_range`


def read_input(
    files: Sequence[InputFile],
    executor: Executor,
    options: ReaderOptions,
    include_content: bool,
    on_progress: Callable[[int], object],
) -> list[ShardIndex]:
    """Read `files`, and return the indexes in log order. Their concatenation does not depend on `executor`."""
    read = partial(_read_shards, options=options, include_content=include_content)
    task_bytes = executor.choose_task_size(sum_sizes(files))
    tasks = plan_tasks(files, task_bytes)
    results = []
    for result in executor.run_writers(read if task_bytes else partial(read, on_progress=on_progress), tasks):
        on_progress(sum(index.shard.size_bytes for index in result) if task_bytes else 0)
        results.append(result)
    results, tasks = _discard_irregular_ranges(results)
    results += executor.run_writers(read, tasks)
    indexes = [index for group in _group_ranges(results) for index in _add_line_offsets(group)]
    unpaired = (index.shard for index in indexes if index.summary.has_batches and not index.shard.reads_batches)
    if batch_files := [file for shard in unpaired for file in shard.files]:
        batch_shard = Shard(0, batch_files, reads_plain_requests=False, reads_batches=True)
        indexes += next(executor.run_writers(read, [[batch_shard]]))
    return indexes


def _group_ranges(results: list[list[ShardIndex]]) -> list[list[ShardIndex]]:
    """Return the indexes of all tasks in log order: the ranges of one file together, and every other shard alone."""
    indexes = [index for result in results for index in result]
    indexes.sort(key=lambda index: (index.shard.number, index.shard.start))
    return [list(group) for _, group in groupby(indexes, lambda index: index.shard.number)]


def _discard_irregular_ranges(results: list[list[ShardIndex]]) -> tuple[list[list[ShardIndex]], list[list[Shard]]]:
    """Return `results` without the files whose ranges depend on each other, and the tasks that replace the rest."""
    whole_files = {
        group[0].shard.number: group[0].shard._replace(byte_range=None)
        for group in _group_ranges(results)
        if group[0].shard.byte_range and not can_combine_ranges([index.summary for index in group])
    }
    valid_results = []
    tasks = [[shard] for shard in whole_files.values()]
    for result in results:
        others = [index for index in result if index.shard.number not in whole_files]
        # The shards of a task share their link keys, so the others are incomplete without the discarded exchanges.
        if others and any(index.records.offsets for index in result if index.shard.number in whole_files):
            tasks.append([index.shard for index in others])
        else:
            valid_results.append(others)
    return valid_results, tasks


def _add_line_offsets(group: list[ShardIndex]) -> Iterator[ShardIndex]:
    line_offset = 0
    for index in group:
        yield index._replace(summary=index.summary.shift_lines(line_offset), line_offset=line_offset)
        line_offset += index.summary.line_count


def _read_shards(
    spool: TextStore,
    shards: Sequence[Shard],
    options: ReaderOptions,
    include_content: bool,
    on_progress: Callable[[int], object] = lambda size_bytes: None,
) -> list[ShardIndex]:
    """Read `shards`. The next batch of records comes from the open shard with the least progress."""
    parser = LogParser(spool if include_content else None)
    batches_only = not shards[0].reads_plain_requests
    writer = ExchangeWriter(spool, include_content, batches_only)
    shortcut = None if batches_only or options.needs_general_path else PlainLineWriter(parser, writer, options.group_by)
    indexes: list[ShardIndex] = []
    for start in range(0, len(shards), MAX_OPEN_SHARDS):
        queue = []
        for shard in shards[start : start + MAX_OPEN_SHARDS]:
            reader = CaptureReader(parser, writer, on_progress, options, shortcut)
            queue.append((shard.compute_progress(0), len(indexes), 0, _iter_shard_batches(reader, shard)))
            indexes.append(ShardIndex(shard, RecordIndex(), reader.summary))
        heapq.heapify(queue)
        while queue:
            _, position, read_bytes, batch_sizes = heapq.heappop(queue)
            shard = indexes[position].shard
            writer.index = indexes[position].records
            for size_bytes in batch_sizes:
                if shard.is_interleaved:
                    read_bytes += size_bytes
                    heapq.heappush(queue, (shard.compute_progress(read_bytes), position, read_bytes, batch_sizes))
                    break
            writer.flush()
    return indexes


def _iter_shard_batches(reader: CaptureReader, shard: Shard) -> Iterator[int]:
    for file in shard.files:
        if shard.byte_range:
            yield from reader.iter_range_batches(file, shard.byte_range)
        else:
            yield from reader.iter_file_batches(file)
    if not shard.reads_plain_requests:  # other shards have reported everything else in these files
        reader.summary.clear_unread_input()
    if shard.reads_batches:
        reader.flush_batches()
