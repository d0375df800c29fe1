"""Records streamed replies, including those that the caller does not read to the end."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from thinkbind.client.replies import BodyCollector, decode_response_body, tee_response_body
from thinkbind.protocol import eventstream
from thinkbind.rewrite.thinking import find_thinking_blocks


class _ReplyRecorder:
    """Passes the body of one response to `on_body`. A partial body never follows the complete one."""

    def __init__(self, on_body: Callable[[bytes], None]) -> None:
        self._on_body: Callable[[bytes], None] | None = on_body
        self._lock = threading.Lock()

    def record_body(self, data: bytes, is_complete: bool) -> None:
        with self._lock:
            if self._on_body:
                self._on_body(data)
            if is_complete:
                self._on_body = None


class OpenResponses:
    """The responses whose bodies are incomplete. Thread-safe."""

    def __init__(self) -> None:
        self._collectors: dict[_ReplyRecorder, BodyCollector] = {}
        # The garbage collector may close a response while its thread holds the analyzer's lock, so closing only queues.
        self._closed: deque[_ReplyRecorder] = deque()

    def __bool__(self) -> bool:
        return bool(self._collectors)

    def add_response(self, response: Any, on_body: Callable[[bytes], None]) -> None:
        """Call `on_body` with the whole body of an `httpx2.Response`. The other methods may pass it a partial body."""
        if response.is_closed:
            on_body(response.content)
            return
        recorder = _ReplyRecorder(on_body)
        self._collectors[recorder] = tee_response_body(
            response, partial(self._record_complete_body, recorder), partial(self._closed.append, recorder)
        )

    def record_closed(self) -> None:
        """Record what has arrived of each response that was closed or garbage-collected before its end."""
        while self._closed:
            try:
                recorder = self._closed.popleft()
            except IndexError:  # another thread took the last one
                return
            if collector := self._collectors.get(recorder):
                recorder.record_body(collector.get_partial_body(), is_complete=False)
                self._collectors.pop(recorder, None)

    def record_issuer(self, signature: str) -> None:
        """Record what has arrived of the response that holds `signature`, which the caller has left open."""
        encoded_signature = signature.encode(errors="replace")
        for recorder, collector in self._collectors.copy().items():
            data = collector.get_partial_body()
            if encoded_signature in data or eventstream.is_framed(data):  # a frame's payload is base64
                reply = decode_response_body(data) or {}
                if signature in find_thinking_blocks([reply]).values():
                    recorder.record_body(data, is_complete=False)

    def _record_complete_body(self, recorder: _ReplyRecorder, data: bytes) -> None:
        recorder.record_body(data, is_complete=True)
        self._collectors.pop(recorder, None)
