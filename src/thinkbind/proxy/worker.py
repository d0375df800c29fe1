"""Runs interceptors in a background thread, so that no request waits for the analysis, the log or the disk."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

from thinkbind.flow import Flow, FlowError, Interceptor, InterceptorChain
from thinkbind.protocol.routes import Route
from thinkbind.proxy import flows
from thinkbind.proxy.owner_labels import OwnerLabels
from thinkbind.server.http import Headers

T = TypeVar("T")
_FLOW_OVERHEAD_BYTES = 4096  # the estimated size of a `FlowBuffer` without its bodies
_EARLY_PARSE_THRESHOLD_BYTES = 2**14
_BATCH_DELAY_SECONDS = 0.01
_STOP_TIMEOUT_SECONDS = 30


class AnalysisWorker:
    """A thread that passes the proxy's flows to `interceptor`, and before that to `writer` if there is one.

    `interceptor` may read `flow.raw_body` only in its `request` hook. `writer` may read it in `response` too, so with
    a `writer` each request body is kept until its response ends. A flow that would take the buffered bodies past
    `max_buffered_bytes` is forwarded without analysis, and reported as `FlowError.BACKLOG`.
    """

    def __init__(
        self,
        interceptor: Interceptor,
        max_buffered_bytes: float,
        writer: Interceptor | None = None,
        owner_labels: OwnerLabels | None = None,
    ) -> None:
        self._owner_labels = owner_labels
        self.interceptor = InterceptorChain([writer, interceptor]) if writer else interceptor
        self.keeps_raw_bodies = writer is not None
        self._max_buffered_bytes = max_buffered_bytes
        # Each counter is written by one thread only, so neither needs a lock.
        self._reserved_bytes = 0
        self._released_bytes = 0
        self._jobs: SimpleQueue[tuple[Callable[[], object], int] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run_jobs, name="thinkbind-analysis", daemon=True)

    @property
    def buffered_bytes(self) -> int:
        """The number of bytes that are buffered for analysis."""
        return self._reserved_bytes - self._released_bytes

    def build_flow(self, route: Route, path: str, headers: Headers, body: bytes) -> Flow:
        """Return the flow of a request, with its owner. Any thread may call this."""
        flow = flows.build_flow(route, path, headers, body)
        if self._owner_labels:
            flow.owner = self._owner_labels.read_owner(flow.headers)
        return flow

    def reserve_bytes(self, size_bytes: int) -> bool:
        """Reserve buffer space, and return whether there was enough. Call this on the event loop only."""
        if self.buffered_bytes + size_bytes > self._max_buffered_bytes:
            return False
        self._reserved_bytes += size_bytes
        return True

    def cancel_reservation(self, size_bytes: int) -> None:
        """Release buffer space that no job will release. Call this on the event loop only."""
        self._reserved_bytes -= size_bytes

    def submit_job(self, job: Callable[[], object], size_bytes: int = 0) -> None:
        """Queue `job`. Once it has run, `size_bytes` of buffer space are released."""
        self._jobs.put((job, size_bytes))
        if self.buffered_bytes > self._max_buffered_bytes / 16:
            # Hashing releases the GIL, and a busy event loop would seldom let the worker reacquire it.
            time.sleep(0)

    def submit_query(self, query: Callable[[], T]) -> "Future[T]":
        """Run `query` in the worker's thread after all queued jobs, and return a future of its result."""
        future: Future[T] = Future()

        def run_query() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(query())
                except Exception as error:
                    future.set_exception(error)

        self.submit_job(run_query)
        return future

    def start(self) -> None:
        """Start the thread."""
        self._thread.start()

    def stop(self) -> None:
        """Wait for the queued jobs to finish, and stop the thread."""
        self._jobs.put(None)
        self._thread.join(_STOP_TIMEOUT_SECONDS)

    def _run_jobs(self) -> None:
        while queued := self._jobs.get():
            job, size_bytes = queued
            try:
                job()
            except Exception as error:
                self.interceptor.error(Flow(route=Route(), error=FlowError.INTERNAL_ERROR))
                flows.log_interceptor_failure(error)
            del job, queued  # frees the bodies
            self._released_bytes += size_bytes
            if self._jobs.empty():
                time.sleep(_BATCH_DELAY_SECONDS)  # a thread wake-up for each request costs more than its analysis


class FlowBuffer:
    """Collects the bytes of one request and its response on the event loop, and submits them to `worker`."""

    def __init__(self, worker: AnalysisWorker, route: Route, path: str, headers: Headers) -> None:
        self._worker = worker
        self._route = route
        self._path = path
        self._timestamp = time.time()
        self._request_headers = headers
        self._request_chunks: list[bytes] = []
        self._is_request_complete = False
        self._is_request_submitted = False
        self._status: int | None = None
        self._response_headers: Headers = []
        self._response_body = bytearray()
        self._flow: Flow | None = None
        self._reserved_bytes = 0
        self._is_collecting = True
        self._reserve_bytes(_FLOW_OVERHEAD_BYTES)

    # These methods run on the event loop.

    def add_request_chunk(self, chunk: bytes, is_last: bool) -> None:
        """Buffer part of the request body."""
        if not self._reserve_bytes(len(chunk)):
            return
        self._request_chunks.append(chunk)
        self._is_request_complete = is_last
        if is_last and self._reserved_bytes > _EARLY_PARSE_THRESHOLD_BYTES and not self._worker.keeps_raw_bodies:
            # Parse a large request now, so that only its digests are kept until the response, which may take minutes.
            self._is_request_submitted = True
            self._worker.submit_job(self._run_request_hook, self._reserved_bytes - _FLOW_OVERHEAD_BYTES)
            self._reserved_bytes = _FLOW_OVERHEAD_BYTES

    def start_response(self, status: int, headers: Headers) -> None:
        """Store the status and the headers of the response."""
        self._status = status
        self._response_headers = headers

    def add_response_chunk(self, chunk: bytes) -> None:
        """Buffer part of the response body."""
        if self._reserve_bytes(len(chunk)):
            self._response_body += chunk

    def finish_flow(self) -> None:
        """Submit the flow with as much of the response as has arrived. Later calls have no effect."""
        if not self._is_collecting:
            return
        if self._is_request_complete:
            self._is_collecting = False
            self._worker.submit_job(self._run_response_hook, self._reserved_bytes)
        else:
            self._discard_flow(FlowError.INCOMPLETE_REQUEST)

    def _reserve_bytes(self, size_bytes: int) -> bool:
        """Reserve buffer space or discard the flow, and return whether the flow is still being collected."""
        if self._is_collecting:
            if self._worker.reserve_bytes(size_bytes):
                self._reserved_bytes += size_bytes
            else:
                self._discard_flow(FlowError.BACKLOG)
        return self._is_collecting

    def _discard_flow(self, error: FlowError) -> None:
        self._is_collecting = False
        self._response_body.clear()
        if not self._is_request_submitted:  # otherwise the worker's thread owns the chunks
            self._request_chunks.clear()
        self._worker.cancel_reservation(self._reserved_bytes)
        self._worker.interceptor.error(Flow(route=self._route, error=error))

    # These methods run in the worker's thread.

    def _run_request_hook(self) -> None:
        body = b"".join(self._request_chunks)
        self._request_chunks = []
        flow = self._worker.build_flow(self._route, self._path, self._request_headers, body)
        flow.timestamp = self._timestamp
        self._worker.interceptor.request(flow)
        if not self._worker.keeps_raw_bodies:
            flow.raw_body = b""
        self._flow = flow

    def _run_response_hook(self) -> None:
        if not self._is_request_submitted:
            self._run_request_hook()
        if not (flow := self._flow):  # the `request` hook raised an exception, which has been reported
            return
        flows.set_response(flow, self._status, self._response_headers, bytes(self._response_body))
        self._worker.interceptor.response(flow)
        if flow.error:
            self._worker.interceptor.error(flow)
