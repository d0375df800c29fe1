"""`thinkbind check`: reads captures, analyzes their traffic and builds the report.

Theory of operation
-------------------
1. `shards` divides the input among tasks. In `reading`, a task reduces each record to digests, writes them and the text
   to a `spool`, and returns only the keys that link the exchanges. The commonest records take the shortcut in
   `plain_lines`.
2. `partitions` joins those keys, so that each conversation is whole in one partition wherever its records were. A task
   analyzes a partition with its own ledger, and the partial reports are merged. Short conversations with equal
   structures share one analysis (`analysis.structure_cache`).
3. Text is read from the spools for the findings that the report quotes.

An executor (`executors`) decides where the tasks run. The partitions depend only on the log, so the report does too.
"""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Literal, TypeAlias

from thinkbind.analysis.completion import complete_report
from thinkbind.analysis.outcome import Note, NoteKind, ReportFacts
from thinkbind.analysis.records import ExchangeGroup
from thinkbind.analysis.report import Report
from thinkbind.binding.models import Rules
from thinkbind.captures import ReaderOptions
from thinkbind.captures.log_parser import LogParser
from thinkbind.captures.reader import CaptureReader
from thinkbind.captures.sources import InputFile, InputKind, list_input_files
from thinkbind.captures.summary import build_report_facts
from thinkbind.checker.executors import Executor
from thinkbind.checker.executors.inline import InlineExecutor
from thinkbind.checker.partitions import AnalysisOptions, analyze_partitions, build_partitions, load_conversations
from thinkbind.checker.reading import read_input
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Interceptor

Phase: TypeAlias = Literal["read", "analyze"]
# Takes a phase and its total (bytes or requests; None if unknown), and yields the function that reports progress.
ProgressFactory: TypeAlias = Callable[[Phase, int | None], AbstractContextManager[Callable[[int], object]]]

_DEFAULT_READER_OPTIONS = ReaderOptions()
_MIN_PARALLEL_BYTES = 64 * 2**20  # below this size, starting workers takes about as long as it saves
_COMPRESSED_SUFFIXES = (".br", ".bz2", ".eval", ".gz", ".parquet", ".tgz", ".xz", ".zip", ".zst")
_COMPRESSION_RATIO = 8


def check_files(
    paths: Sequence[Path],
    rules: Rules,
    *,
    allowed_causes: Collection[str] = (),
    include_content: bool = True,
    output_path: Path | None = None,
    reader_options: ReaderOptions = _DEFAULT_READER_OPTIONS,
    jobs: int | None = None,
    scheduler: str | None = None,
    select_conversations: Callable[[Report], Collection[int]] = lambda report: (),
    track_progress: ProgressFactory = lambda phase, total: nullcontext(lambda amount: None),
) -> tuple[Report, list[ExchangeGroup]]:
    """Return the report on the traffic in `paths`, and its conversations for a renderer that draws them.

    A path is a file, a directory or `-`. `output_path` is the file that the caller will overwrite with the report.
    `jobs` is the number of processes, by default one for each core if the input is large. `scheduler` is the address
    of a Dask scheduler. Only the conversations whose indexes `select_conversations` returns have their exchanges.
    Raises `ThinkbindError` if a path is missing, or if `output_path` is among the files and holds Messages traffic.
    """
    files = list_input_files(paths)
    if output_path:
        files = _exclude_output_file(files, output_path, reader_options)
    options = AnalysisOptions(rules, frozenset(allowed_causes), include_content, check_id=os.urandom(16))
    with _open_executor(files, jobs, scheduler) as executor:
        if scheduler:  # the workers have their own working directories
            files = [file._replace(base_directory=Path.cwd()) for file in files]
        with track_progress("read", _compute_total_bytes(files)) as advance:
            indexes = read_input(files, executor, reader_options, include_content, advance)
        facts = build_report_facts([index.summary for index in indexes])
        partitions = build_partitions(indexes)
        del indexes
        with track_progress("analyze", sum(len(partition.offsets) for partition in partitions)) as advance:
            report = analyze_partitions(partitions, executor, options, facts, advance)
        if hints := list(_iter_option_hints(report, reader_options)):
            report = complete_report(report, ReportFacts(hints))
        return report, load_conversations(report, select_conversations(report), partitions, executor, options)


def _open_executor(files: list[InputFile], jobs: int | None, scheduler: str | None) -> AbstractContextManager[Executor]:
    """Return the executor for `files`. A pipe can be read only once, and only by this process."""
    pipe = next((file for file in files if file.is_process_local), None)
    if scheduler:
        if pipe or jobs:
            raise ThinkbindError(f"--scheduler cannot be used with {pipe.name if pipe else '--jobs'}")
        from thinkbind.checker.executors.cluster import connect_cluster

        return connect_cluster(scheduler)
    if pipe or jobs == 1 or (jobs is None and _estimate_content_bytes(files) < _MIN_PARALLEL_BYTES):
        return nullcontext(InlineExecutor())
    from thinkbind.checker.executors.processes import count_available_jobs, start_processes

    job_count = count_available_jobs(jobs)
    return start_processes(job_count) if job_count > 1 else nullcontext(InlineExecutor())


def _estimate_content_bytes(files: list[InputFile]) -> int:
    """Return the approximate size of `files` after decompression."""
    return sum(
        (file.size_bytes or 0) * (_COMPRESSION_RATIO if file.path.suffix in _COMPRESSED_SUFFIXES else 1)
        for file in files
        if file.kind is not InputKind.EXCLUDED
    )


def _iter_option_hints(report: Report, options: ReaderOptions) -> Iterator[Note]:
    """Yield a hint for each reader option that would show more, or that had no effect."""
    if (count := report.counts.conversations_without_thinking) and not options.assume_thinking:
        text = f"{count:,} of the conversations had no thinking; --assume-thinking checks them as if they had"
        yield Note(NoteKind.HINT, text)
    if options.group_by and report.requests and not report.owners:
        yield Note(NoteKind.HINT, f"--group-by: no request has a value for the field {options.group_by!r}")


def _exclude_output_file(files: list[InputFile], output_path: Path, options: ReaderOptions) -> list[InputFile]:
    """Return `files` with `output_path` excluded. Raises `ThinkbindError` if it holds Messages traffic."""
    target = os.path.realpath(output_path)
    for index, file in enumerate(files):
        if file.kind is InputKind.CANDIDATE and os.path.realpath(file.path) == target:
            reader = CaptureReader(LogParser(), Interceptor(), options=options)
            if reader.read_file(file):
                raise ThinkbindError(f"cannot write {output_path}: it holds Messages traffic that this command reads")
            return [*files[:index], file._replace(kind=InputKind.EXCLUDED), *files[index + 1 :]]
    return files


def _compute_total_bytes(files: list[InputFile]) -> int | None:
    """Return the total size of the files that will be read, or None if the size of one is unknown."""
    sizes = [file.size_bytes for file in files if file.kind is not InputKind.EXCLUDED]
    return None if None in sizes else sum(filter(None, sizes))
