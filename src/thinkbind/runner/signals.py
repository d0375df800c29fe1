"""Temporary signal handlers."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def handle_signals(names: Iterable[str], handle_signal: Callable[[int], None]) -> Iterator[None]:
    """Call `handle_signal` with the number of each signal in `names` that arrives inside the block.

    A signal that this platform lacks is skipped. An ignored one, as under nohup, stays ignored.
    """
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    previous_handlers = {
        number: signal.signal(number, lambda number, frame: handle_signal(number))
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
