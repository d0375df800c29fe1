"""Discloses what repair does: in a response header, in the log and in a `RepairSummary`."""

import logging
import threading

from thinkbind.cache import Cache
from thinkbind.flow import Flow
from thinkbind.repair.summary import RepairSummary
from thinkbind.rewrite.fallback import RepairKind
from thinkbind.rewrite.rewriter import RepairPlan

REPAIR_HEADER = b"thinkbind-repair"
_MAX_LOGGED_EVENTS = 100_000
_CONVERSATION_LABEL_SIZE = 6
_KIND_DESCRIPTIONS = {
    RepairKind.SYSTEM: "sends the first system prompt, and its changes as system messages",
    RepairKind.TOOLS: "sends the first tools, and their changes as system messages",
    RepairKind.REPLY: "sends regrouped replies as they were issued",
    RepairKind.USER_TEXT: "sends edited user messages as they were, and their new text in the newest one",
}
_log = logging.getLogger("thinkbind.repair")


class Disclosure:
    """Reports repairs without any text of the conversation. Thread-safe."""

    def __init__(self, is_dry_run: bool) -> None:
        self.summary = RepairSummary(is_dry_run)
        self._logged_events = Cache[tuple[bytes, str], bool](_MAX_LOGGED_EVENTS)
        self._lock = threading.Lock()

    def set_header(self, flow: Flow, plan: RepairPlan) -> None:
        """Set the response header of `flow` that describes `plan`, or remove it if `plan` needs none."""
        members = []
        if plan.kinds:
            members.append(f"repaired={','.join(sorted(kind.value for kind in plan.kinds))}")
        if plan.fallback:
            members.append(f"fallback={plan.fallback.value}")
        if members:
            flow.added_headers[REPAIR_HEADER] = "; ".join(["dry-run"] * self.summary.is_dry_run + members).encode()
        else:
            flow.added_headers.pop(REPAIR_HEADER, None)

    def log_plan(self, flow: Flow, plan: RepairPlan, conversation: bytes) -> None:
        """Log each kind of repair and the fallback reason of `plan`, if they are new in `conversation`."""
        for kind in sorted(plan.kinds):
            self._log_once(flow, conversation, "repair", "kind", kind.value, f"repair {_KIND_DESCRIPTIONS[kind]}")
        if reason := plan.fallback:
            message = f"thinking may be lost, since {reason.description}"
            self._log_once(flow, conversation, "repair_fallback", "reason", reason.value, message)

    def report_skipped_request(self, flow: Flow, reason: str, description: str) -> None:
        """Count a request that cannot be rewritten, and log the first one with each `reason`."""
        with self._lock:
            self.summary.skipped_requests += not flow.route.counts_tokens
        self._log_once(flow, b"", "repair_skipped", "reason", reason, f"requests pass unchanged if {description}")

    def count_request(self, plan: RepairPlan, kept_block_count: int) -> None:
        """Add a finished request to the summary."""
        with self._lock:
            self.summary.requests += 1
            if plan.kinds:
                self.summary.repaired_requests += 1
                self.summary.repairs.update(plan.kinds)
                self.summary.kept_blocks += kept_block_count
            if plan.fallback:
                self.summary.fallbacks[plan.fallback] += 1

    def _log_once(self, flow: Flow, conversation: bytes, event: str, field: str, value: str, message: str) -> None:
        if self._logged_events.get((conversation, value)):
            return
        self._logged_events.put((conversation, value), True)
        fields = {
            "event": event,
            field: value,
            "dry_run": self.summary.is_dry_run,
            "caller": flow.tenant_id,
            "owner": flow.owner or None,
            "repair_conversation": conversation[:_CONVERSATION_LABEL_SIZE].hex() or None,
        }
        _log.warning("%s%s", "dry run: " * self.summary.is_dry_run, message, extra={"fields": fields})
