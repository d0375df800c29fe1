"""`Terminal`: a pseudo-terminal for an agent that refuses piped input, or discards the lines that arrive early."""

import os
import select
import struct
import threading
import time
from contextlib import suppress

END_OF_INPUT = "\x04"
_WINDOW_SIZE = struct.pack("4H", 40, 120, 0, 0)
_POLL_SECONDS = 0.05
_READ_BYTES = 65_536


class Terminal:
    """Copies what a process writes to `descriptor`, which is also its standard input, to the descriptor `output`."""

    def __init__(self, output: int) -> None:
        import fcntl  # Windows has neither module
        import termios

        self._controller, self.descriptor = os.openpty()
        fcntl.ioctl(self.descriptor, termios.TIOCSWINSZ, _WINDOW_SIZE)
        os.set_blocking(self._controller, False)
        self.last_output_time = time.monotonic()
        self._output = output
        self._is_closing = False
        self._reader = threading.Thread(target=self._copy_output, daemon=True)
        self._reader.start()

    def has_unread_input(self) -> bool:
        """Return whether the process has yet to read some text from `send_text`."""
        return bool(select.select([self.descriptor], [], [], 0)[0])

    def send_text(self, text: str) -> None:
        """Send `text` as keyboard input."""
        with suppress(OSError):  # the input queue is full, or the process has hung up
            os.write(self._controller, text.encode())

    def close(self) -> None:
        """Copy the remaining output, and close both ends."""
        self._is_closing = True
        self._reader.join()
        os.close(self._controller)
        os.close(self.descriptor)

    def _copy_output(self) -> None:
        with suppress(OSError):
            while (is_readable := select.select([self._controller], [], [], _POLL_SECONDS)[0]) or not self._is_closing:
                if is_readable:
                    os.write(self._output, os.read(self._controller, _READ_BYTES))
                    self.last_output_time = time.monotonic()
