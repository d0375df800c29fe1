"""The proxy's log: one JSON object on each line of standard error."""

import json
import logging
import os
import sys
import threading
from contextlib import suppress
from datetime import datetime, timezone
from logging.handlers import QueueHandler, QueueListener
from queue import Full, Queue

_MAX_QUEUED_LINES = 10_000
_STOP_TIMEOUT_SECONDS = 2


class JsonLogHandler(QueueHandler):
    """Queues log lines for a background thread. If nobody reads them, it drops lines instead of blocking requests."""

    def __init__(self) -> None:
        super().__init__(Queue(_MAX_QUEUED_LINES))
        self.dropped_count = 0
        self._listener = QueueListener(self.queue, _StandardErrorHandler())
        self._listener.start()

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as JSON. Only the message's first line is kept, since an exception may quote a request."""
        return json.dumps(
            {
                "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "event": "server",
                **getattr(record, "fields", {}),
                "message": record.getMessage().partition("\n")[0],
            }
        )

    def enqueue(self, record: logging.LogRecord) -> None:
        """Queue `record`, or count it as dropped if the queue is full."""
        try:
            super().enqueue(record)
        except Full:
            self.dropped_count += 1

    def stop_listener(self) -> None:
        """Write the queued lines, and give up after a timeout. `QueueListener.stop` alone could block forever."""

        def wait_for_listener() -> None:
            with suppress(Full):
                self._listener.stop()

        thread = threading.Thread(target=wait_for_listener, daemon=True)
        thread.start()
        thread.join(_STOP_TIMEOUT_SECONDS)


class _StandardErrorHandler(logging.Handler):
    """Writes to standard error without any lock, because the interpreter acquires those at exit and could block."""

    def handle(self, record: logging.LogRecord) -> bool:
        with suppress(OSError):
            os.write(sys.stderr.fileno(), f"{record.getMessage()}\n".encode())
        return True
