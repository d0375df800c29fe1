"""What `Guard` tells its user: counters, log lines and callbacks."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from thinkbind.analysis.report import Finding
from thinkbind.cache import Cache
from thinkbind.call_site import find_call_site, list_frames
from thinkbind.reports.text import format_finding
from thinkbind.reports.wording import escape_control_characters, format_count
from thinkbind.rewrite.recovery import Dropped

_log = logging.getLogger("thinkbind.guard")
_EVICTION_LOG_INTERVAL_SECONDS = 60
_MAX_LOSING_CONVERSATIONS = 50_000


class Recovery(NamedTuple):
    """A request that the API refused, and that `Guard` sends again."""

    method: Literal["drop_block", "strip"]
    block: str  # the path in the API's error
    cause: str  # inferred from that error alone
    caller: str | None  # the call site in the user's code
    request_id: str | None  # of the refused request


@dataclass
class Counts:
    """The counters of one `Guard`."""

    requests: int = 0  # analyzed, retries included
    edits: int = 0
    recoveries: int = 0
    dropped_blocks: int = 0  # as replies report them, so a block counts once for each request that holds it
    faults: int = 0  # exceptions in Guard or in a callback
    forgotten_blocks: int = 0  # evicted to stay within `capacity`


class GuardReporter:
    """Counts and logs events, and runs the user's callbacks. Thread-safe; call it with no lock held."""

    def __init__(
        self, on_edit: Callable[[Finding], object] | None, on_recovery: Callable[[Recovery], object] | None
    ) -> None:
        self.counts = Counts()
        self._on_edit = on_edit
        self._on_recovery = on_recovery
        self._counts_lock = threading.Lock()
        self._forgotten_total = 0
        self._eviction_logged_at = -math.inf
        self._losing_conversation_ids = Cache[int, bool](_MAX_LOSING_CONVERSATIONS)

    def report_request(self, new_findings: list[Finding], edits: list[Finding]) -> None:
        """Report an analyzed request. Each of `new_findings` is a warning if it is in `edits`, and otherwise info."""
        with self._counts_lock:
            self.counts.requests += 1
            self.counts.edits += sum(finding in edits for finding in new_findings)
        for finding in new_findings:
            located = replace(finding, caller=find_caller())
            if finding in edits:
                _log.warning("%s", format_findings([located]))
                self._run_callback(self._on_edit, located)
            else:
                _log.info("%s", format_findings([replace(located, severity="warning")]))

    def report_lost_thinking(self, conversation_id: int, finding: Finding) -> None:
        """Log that the caller does not send all thinking back, unless that was logged for `conversation_id`."""
        with self._counts_lock:
            if self._losing_conversation_ids.get(conversation_id):
                return
            self._losing_conversation_ids.put(conversation_id, True)
        _log.warning("%s", format_findings([replace(finding, caller=find_caller())]))

    def report_recovery(self, recovery: Recovery, stripped_count: int) -> None:
        """Report a retry, which omits `stripped_count` more thinking blocks than the refused request."""
        with self._counts_lock:
            self.counts.recoveries += 1
        change = f"without {format_count(stripped_count, 'thinking block')}" if stripped_count else 'with "drop_block"'
        sender = f", sent by {recovery.caller}" if recovery.caller else ""
        message = (
            f"the API refused the thinking at {recovery.block} ({recovery.cause}{sender}); sending this request "
            f"and later ones that need it {change}, so the model loses that reasoning"
        )
        _log.warning("%s", escape_control_characters(message))
        self._run_callback(self._on_recovery, recovery)

    def report_dropped_blocks(self, dropped: list[Dropped]) -> None:
        """Report the thinking blocks that the API dropped from one request. `dropped` must not be empty."""
        with self._counts_lock:
            self.counts.dropped_blocks += len(dropped)
        amount = format_count(len(dropped), "thinking block")
        reason = escape_control_characters(dropped[0].reason)
        _log.info("the API dropped %s, first %s (%s)", amount, dropped[0].path, reason)

    def report_forgotten_blocks(self, total: int) -> None:
        """Report the blocks that were evicted since the last call. `total` counts them since the start."""
        if total <= self._forgotten_total:
            return
        with self._counts_lock:
            self.counts.forgotten_blocks += max(0, total - self._forgotten_total)
            self._forgotten_total = max(total, self._forgotten_total)
            if time.monotonic() - self._eviction_logged_at < _EVICTION_LOG_INTERVAL_SECONDS:
                return
            self._eviction_logged_at = time.monotonic()
        amount = format_count(total, "thinking block")
        _log.warning("Guard is full and has forgotten %s; it misses edits before them; raise `capacity`", amount)

    def report_fault(self, action: str, error: Exception) -> None:
        """Report that `error` was raised during `action`, a verb phrase such as "run a callback"."""
        with self._counts_lock:
            self.counts.faults += 1
        details = error if _log.isEnabledFor(logging.DEBUG) else None  # its text may quote the conversation
        _log.error("Guard could not %s (%s); the request continues", action, type(error).__name__, exc_info=details)

    def suppress_faults(self, action: str) -> "_FaultSuppressor":
        """Return a context manager that reports an `Exception` instead of letting it fail the user's request."""
        return _FaultSuppressor(self, action)

    def _run_callback(self, callback: Callable[[Any], object] | None, event: object) -> None:
        if callback:
            with self.suppress_faults("run a callback"):
                callback(event)


@dataclass(slots=True)
class _FaultSuppressor:
    """A class, because `contextlib.contextmanager` is slower and this runs several times for each request."""

    reporter: GuardReporter
    action: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.reporter.report_fault(self.action, error)
        return isinstance(error, Exception)


def find_caller() -> str | None:
    """Return the innermost line of the user's code on the current stack."""
    return find_call_site(list_frames(sys._getframe()))


def format_findings(findings: list[Finding]) -> str:
    """Return `findings` as the text report shows them."""
    return "\n".join(line for finding in findings for line in format_finding(finding))
