"""Runs the tasks of a check in worker processes on this machine.

Where it is safe, the workers are forked, which saves each the time of its imports. Otherwise loky starts them. Unlike
`multiprocessing`, it does not import the caller's main module. So a script needs no main guard, and may have threads.
"""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

import loky  # type: ignore[import-untyped]
import psutil
from loky.backend import resource_tracker  # type: ignore[import-untyped]

from thinkbind.analysis.text_store import READ_BYTES, SpooledTextStore, TextReader, build_write_error
from thinkbind.binding.history import TextSpan
from thinkbind.binding.parser import TextStore
from thinkbind.checker.executors import Input, Records, Result
from thinkbind.checker.spool.records import SPOOL_SHIFT
from thinkbind.errors import ThinkbindError

_TASKS_PER_JOB = 4  # more tasks balance the load better, but each starts with empty caches
_MAX_OPEN_SPOOLS = 200
_PARENT_POLL_SECONDS = 0.5
_OFFSET_MASK = (1 << SPOOL_SHIFT) - 1


class _SpoolFiles:
    """Reads the spools in a directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._files: dict[int, IO[bytes]] = {}

    def read_bytes(self, text_span: TextSpan) -> bytes:
        offset, size_bytes, _ = text_span
        if (file := self._files.get(number := offset >> SPOOL_SHIFT)) is None:
            if len(self._files) >= _MAX_OPEN_SPOOLS:
                self._files.popitem()[1].close()
            file = self._files[number] = (self._directory / str(number)).open("rb", buffering=READ_BYTES)
        file.seek(offset & _OFFSET_MASK)
        return file.read(size_bytes)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class ProcessExecutor:
    """An `Executor` whose spools are files in `directory`. Create it with `start_processes`."""

    def __init__(self, pool: Any, job_count: int, directory: Path, reader: TextReader) -> None:
        self._pool = pool
        self._job_count = job_count
        self._directory = directory
        self._reader = reader
        self._spool_numbers = count()

    def choose_task_size(self, total_bytes: int) -> int:
        """Return the size that gives each worker a few tasks."""
        return total_bytes // (_TASKS_PER_JOB * self._job_count) + 1

    def run_writers(self, task: Callable[[TextStore, Input], Result], inputs: Sequence[Input]) -> Iterator[Result]:
        """Call `task` with a new spool and each of `inputs`."""
        return self._map_tasks(partial(_run_writer, task, self._directory), inputs, self._spool_numbers)

    def run_readers(self, task: Callable[[TextReader, Records], Result], inputs: Sequence[Records]) -> Iterator[Result]:
        """Call `task` with a reader of all spools and each of `inputs`."""
        return self._map_tasks(partial(_run_reader, task, self._directory), inputs)

    def open_reader(self, record_spans: Iterable[TextSpan] = (), text_spans: Iterable[TextSpan] = ()) -> TextReader:
        """Return a reader of all spools."""
        return self._reader

    def _map_tasks(self, function: Callable[..., Result], *arguments: Iterable[Any]) -> Iterator[Result]:
        try:
            futures = [self._pool.submit(_call_and_pickle, function, *call) for call in zip(*arguments, strict=False)]
            futures.reverse()
            while futures:
                yield pickle.loads(futures.pop().result())
        except loky.BrokenProcessPool:
            raise ThinkbindError("a worker process was killed, possibly for lack of memory; try fewer --jobs") from None


def count_available_jobs(requested_count: int | None) -> int:
    """Return `requested_count`, or else the number of usable cores. A daemonic process cannot have workers."""
    return 1 if multiprocessing.current_process().daemon else requested_count or loky.cpu_count()


@contextmanager
def start_processes(job_count: int) -> Iterator[ProcessExecutor]:
    """Yield an executor with `job_count` workers. Its directory is private, and is removed even after a SIGKILL."""
    with ExitStack() as stack:
        try:
            directory = tempfile.mkdtemp(prefix="thinkbind-")
        except OSError as error:
            raise build_write_error(error) from None
        resource_tracker.register(directory, "folder")
        stack.callback(resource_tracker.unregister, directory, "folder")
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        reader = stack.enter_context(closing(_SpoolFiles(Path(directory))))
        can_fork = sys.platform == "linux" and psutil.Process().num_threads() == 1
        context = multiprocessing.get_context("fork") if can_fork else None
        pool = loky.ProcessPoolExecutor(
            job_count, context=context, initializer=_initialize_worker, initargs=(os.getpid(),)
        )
        try:
            yield ProcessExecutor(pool, job_count, Path(directory), reader)
        except BaseException:
            pool.shutdown(kill_workers=True)
            raise
        pool.shutdown()


def _initialize_worker(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    gc.disable()  # the tasks create no reference cycles
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """End this process when its parent has been killed. It would otherwise wait for tasks forever."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _call_and_pickle(function: Callable[..., object], *arguments: object) -> bytes:
    """Return the pickled result of `function`. loky's own pickler takes twice as long for a report."""
    return pickle.dumps(function(*arguments))


def _run_writer(task: Callable[[TextStore, Input], Result], directory: Path, item: Input, number: int) -> Result:
    spool = SpooledTextStore(number << SPOOL_SHIFT, open_file=lambda: (directory / str(number)).open("wb", buffering=0))
    result = task(spool, item)
    spool.flush()
    return result


def _run_reader(task: Callable[[TextReader, Records], Result], directory: Path, records: Records) -> Result:
    with closing(_SpoolFiles(directory)) as reader:
        return task(reader, records)
