"""`Executor`: where the tasks of a check run, and where their spools are kept. The tasks are the same everywhere."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from thinkbind.analysis.text_store import TextReader
from thinkbind.binding.history import TextSpan
from thinkbind.binding.parser import TextStore


class RecordSet(Protocol):
    """The input of a task that reads spooled exchanges."""

    def iter_spans(self) -> Iterator[TextSpan]:
        """Yield the span of each record."""


Input = TypeVar("Input")
Records = TypeVar("Records", bound=RecordSet)
Result = TypeVar("Result")


class Executor(Protocol):
    """Runs tasks, and yields their results in the order of their inputs. A task may run more than once."""

    def choose_task_size(self, total_bytes: int) -> int | None:
        """Return how many bytes of input one task should read, or None for a single task in this process."""

    def run_writers(self, task: Callable[[TextStore, Input], Result], inputs: Sequence[Input]) -> Iterator[Result]:
        """Call `task` with a spool and each of `inputs`."""

    def run_readers(self, task: Callable[[TextReader, Records], Result], inputs: Sequence[Records]) -> Iterator[Result]:
        """Call `task` with a reader of all spools and each of `inputs`."""

    def open_reader(self, record_spans: Iterable[TextSpan] = (), text_spans: Iterable[TextSpan] = ()) -> TextReader:
        """Return a reader of all spools for this process. The arguments say what is worth fetching in advance."""
