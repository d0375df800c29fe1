"""Runs the tasks of a check on a Dask cluster.

A spool is part of the result of the task that wrote it. It stays on that worker, which may spill it to disk, and Dask
runs the task again if the worker dies. Other tasks get only the pieces that they read.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

from thinkbind.analysis.text_store import SpooledTextStore, TextReader
from thinkbind.binding.history import TextSpan
from thinkbind.binding.parser import TextStore
from thinkbind.checker.executors import Input, Records, Result
from thinkbind.checker.spool.records import SPOOL_SHIFT, iter_record_parts
from thinkbind.errors import ThinkbindError

_TASKS_PER_THREAD = 4
_MAX_TASK_BYTES = 256 * 2**20
_MAX_INPUTS_PER_TASK = 100  # the number of transfers is the number of spools times the number of reading tasks
_WORKER_TIMEOUT_SECONDS = 60

_Pieces = dict[int, bytes]  # by offset


class _PieceReader:
    """Reads the pieces that were fetched. For any other span it calls `fetch_missing`, or else lists it as missing."""

    def __init__(self, groups: Iterable[_Pieces], fetch_missing: Callable[[TextSpan], bytes] | None = None) -> None:
        self.missing_spans: set[TextSpan] = set()
        self._pieces = {offset: data for pieces in groups for offset, data in pieces.items()}
        self._fetch_missing = fetch_missing

    def read_bytes(self, text_span: TextSpan) -> bytes:
        if data := self._pieces.get(text_span[0]):
            return data
        if self._fetch_missing:
            return self._pieces.setdefault(text_span[0], self._fetch_missing(text_span))
        self.missing_spans.add(text_span)
        return b""


class ClusterExecutor:
    """An `Executor` for a `distributed.Client`. Create it with `connect_cluster`."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._submit = partial(client.submit, pure=False)
        self._task_count = _TASKS_PER_THREAD * max(1, sum(client.nthreads().values()))
        self._spools: list[Any] = []  # the futures of `_run_writer`
        self._spool_sizes: list[int] = []

    def choose_task_size(self, total_bytes: int) -> int:
        """Return the size that gives each worker thread at least a few tasks."""
        return min(_MAX_TASK_BYTES, total_bytes // self._task_count + 1)

    def run_writers(self, task: Callable[[TextStore, Input], Result], inputs: Sequence[Input]) -> Iterator[Result]:
        """Call `task` with a new spool and each of `inputs`."""
        spools = [
            self._submit(_run_writer, partial(_call_writer, task, item), number)
            for number, item in enumerate(inputs, len(self._spools))
        ]
        self._spools += spools
        for future in [self._submit(itemgetter(0), spool) for spool in spools]:
            result, size_bytes = future.result()
            self._spool_sizes.append(size_bytes)
            yield result

    def run_readers(self, task: Callable[[TextReader, Records], Result], inputs: Sequence[Records]) -> Iterator[Result]:
        """Call `task` with each of `inputs`. A call that needs text is repeated after that text has been fetched."""
        group_size = min(_MAX_INPUTS_PER_TASK, len(inputs) // self._task_count + 1)
        groups = [inputs[start : start + group_size] for start in range(0, len(inputs), group_size)]
        calls = [partial(_run_readers, task, group) for group in groups]
        pieces = [self._fetch_pieces(span for item in group for span in item.iter_spans()) for group in groups]
        results: dict[int, list[Result]] = {}
        pending = {number: self._submit(call, *pieces[number]) for number, call in enumerate(calls)}
        while pending:
            number = next(iter(pending))
            results[number], missing_spans = pending.pop(number).result()
            if missing_spans:
                pieces[number] += self._fetch_pieces(text_spans=missing_spans)
                pending[number] = self._submit(calls[number], *pieces[number])
        for number in range(len(calls)):
            yield from results.pop(number)

    def open_reader(self, record_spans: Iterable[TextSpan] = (), text_spans: Iterable[TextSpan] = ()) -> TextReader:
        """Return a reader that has the given spans, and fetches any other when it is read."""
        return _PieceReader(self._client.gather(self._fetch_pieces(record_spans, text_spans)), self._fetch_text)

    def _fetch_text(self, span: TextSpan) -> bytes:
        pieces: _Pieces = self._fetch_pieces(text_spans=[span])[0].result()
        return pieces[span[0]]

    def _fetch_pieces(self, record_spans: Iterable[TextSpan] = (), text_spans: Iterable[TextSpan] = ()) -> list[Any]:
        """Return a future of `_Pieces` for each spool that has one of the spans."""
        spans_by_spool = defaultdict[int, tuple[list[TextSpan], list[TextSpan]]](lambda: ([], []))
        for kind, spans in enumerate((record_spans, text_spans)):
            for span in spans:
                spans_by_spool[span[0] >> SPOOL_SHIFT][kind].append(span)
        # Dask searches plain arguments for futures, item by item. It does not search those of a `partial`.
        return [
            self._submit(partial(_extract_pieces, number, self._spool_sizes[number], *spans), self._spools[number])
            for number, spans in spans_by_spool.items()
        ]


@contextmanager
def connect_cluster(address: str) -> Iterator[ClusterExecutor]:
    """Yield an executor for the Dask scheduler at `address`. Raises `ThinkbindError` if the cluster fails."""
    try:
        import distributed
    except ImportError as error:
        raise ThinkbindError(f"--scheduler needs `pip install 'thinkbind[cluster]'` ({error})") from None
    try:
        client: Any = distributed.Client(address, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise ThinkbindError(f"--scheduler {address}: cannot connect: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
            yield ClusterExecutor(client)
        except (distributed.KilledWorker, distributed.TimeoutError, CancelledError, ImportError, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise ThinkbindError(f"--scheduler {address}: {type(error).__name__}: {reason}") from None


def _call_writer(task: Callable[[TextStore, Input], Result], item: Input, spool: TextStore) -> Result:
    return task(spool, item)


def _run_writer(task: Callable[[TextStore], Result], number: int) -> tuple[tuple[Result, int], bytearray]:
    spool = SpooledTextStore(number << SPOOL_SHIFT, math.inf)
    return (task(spool), len(spool.buffer)), spool.buffer


def _extract_pieces(
    number: int,
    size_bytes: int,
    record_spans: list[TextSpan],
    text_spans: list[TextSpan],
    written: tuple[Any, bytearray],
) -> _Pieces:
    """Return pieces of the spool `number`, which had `size_bytes` when its offsets were collected."""
    spool = SpooledTextStore(number << SPOOL_SHIFT)
    spool.buffer = written[1]
    if len(spool.buffer) != size_bytes:
        raise ThinkbindError("a worker was lost, and its input had changed when another worker read it again")
    pieces = {span[0]: data for span, data in iter_record_parts(spool.read_bytes, record_spans)}
    return pieces | {span[0]: spool.read_bytes(span) for span in text_spans}


def _run_readers(
    task: Callable[[TextReader, Records], Result], inputs: Sequence[Records], *pieces: _Pieces
) -> tuple[list[Result], set[TextSpan]]:
    """Return the results of `task` for `inputs`. They are valid only if the set of missing spans is empty."""
    reader = _PieceReader(pieces)
    results = [task(reader, records) for records in inputs]
    return [] if reader.missing_spans else results, reader.missing_spans
