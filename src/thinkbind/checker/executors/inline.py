"""Runs the tasks of a check in the calling process."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from thinkbind.analysis.text_store import SpooledTextStore, TextReader
from thinkbind.binding.history import TextSpan
from thinkbind.binding.parser import TextStore
from thinkbind.checker.executors import Input, Records, Result


class InlineExecutor:
    """An `Executor` with one spool, which is in memory or in an unnamed file."""

    def __init__(self) -> None:
        self._spool = SpooledTextStore()

    def choose_task_size(self, total_bytes: int) -> None:
        """Return None: the input is not split."""

    def run_writers(self, task: Callable[[TextStore, Input], Result], inputs: Sequence[Input]) -> Iterator[Result]:
        """Call `task` with the spool and each of `inputs`."""
        return (task(self._spool, item) for item in inputs)

    def run_readers(self, task: Callable[[TextReader, Records], Result], inputs: Sequence[Records]) -> Iterator[Result]:
        """Call `task` with the spool and each of `inputs`."""
        return (task(self._spool, item) for item in inputs)

    def open_reader(self, record_spans: Iterable[TextSpan] = (), text_spans: Iterable[TextSpan] = ()) -> TextReader:
        """Return the spool."""
        return self._spool
