"""Runs an audit: starts the simulator, checks each duty and builds the report."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from thinkbind.audit.client import (
    AuditStoppedError,
    DutyFailedError,
    DutyUntestedError,
    Gateway,
    ProbeConversation,
    format_missing_request_message,
)
from thinkbind.audit.duties import DUTIES, Duty
from thinkbind.audit.report import STREAM_BY_MODE, AuditReport, AuditResult, DutyResult, Evidence, ReportSanitizer
from thinkbind.audit.upstream import AuditUpstream
from thinkbind.backends.simulator import Simulator
from thinkbind.binding.models import load_rules
from thinkbind.errors import ThinkbindError
from thinkbind.server import hosting
from thinkbind.server.factory import ServerOptions, build_app
from thinkbind.urls import is_same_endpoint


def run_audit(gateway: Gateway, host: str, port: int) -> AuditReport:
    """Check every duty against `gateway`, and return the report.

    The simulator listens on `host` and `port`, which must be the gateway's configured upstream.
    """
    if is_same_endpoint(gateway.address, (host, port)):  # without a gateway, every duty would pass
        raise ThinkbindError(f"URL: port {port} is the simulator's; give the gateway's own address, or another --port")
    duty_results = [DutyResult(duty.name, duty.summary, "untested") for duty in DUTIES]
    stopped = None
    with hosting.create_listener(host, port) as listener, TemporaryDirectory(prefix="thinkbind-") as home:
        upstream = AuditUpstream(build_app(load_rules(), Simulator(), ServerOptions(home=Path(home))))
        create_conversation = partial(ProbeConversation, gateway, upstream)
        with hosting.serve_in_background(upstream, listener) as url:
            try:
                _check_route(create_conversation(stream=False))
                for duty, duty_result in zip(DUTIES, duty_results, strict=True):
                    _run_duty(duty, duty_result, create_conversation)
            except AuditStoppedError as error:
                stopped = str(error)
    sanitizer = ReportSanitizer({gateway.key, *upstream.keys})
    for duty_result in duty_results:
        duty_result.evidence = [sanitizer.sanitize_evidence(evidence) for evidence in duty_result.evidence]
        duty_result.reason = duty_result.reason and sanitizer.sanitize_text(duty_result.reason)
    results = {duty_result.result for duty_result in duty_results}
    outcome: AuditResult = "fail" if "fail" in results else "untested" if "untested" in results else "pass"
    stopped = stopped and sanitizer.sanitize_text(stopped)
    return AuditReport(
        outcome=outcome,
        gateway=sanitizer.sanitize_text(gateway.url),
        upstream=url,
        stopped=stopped,
        duties=duty_results,
    )


def _check_route(conversation: ProbeConversation) -> None:
    """Raise `AuditStoppedError` unless an ordinary request completes a round trip.

    After this check, a rejection can be attributed to whatever a duty added to the request.
    """
    round_trip = conversation.send_request()
    if not round_trip.received_requests:
        raise AuditStoppedError(format_missing_request_message(round_trip))
    try:
        _ = round_trip.received
    except DutyFailedError:
        raise AuditStoppedError(
            f"an ordinary reply did not come back: the gateway answered {round_trip.response_text}"
        ) from None


def _run_duty(duty: Duty, duty_result: DutyResult, create_conversation: Callable[[bool], ProbeConversation]) -> None:
    """Check `duty` in both modes. Update `duty_result` incrementally, so that a stopped audit loses no evidence."""
    for mode, stream in STREAM_BY_MODE.items():
        try:
            for evidence in duty.check(create_conversation(stream)):
                _record_evidence(duty_result, evidence, mode)
        except DutyFailedError as failure:
            _record_evidence(duty_result, failure.evidence, mode)
        except DutyUntestedError as error:
            duty_result.reason = str(error)
    if not (duty_result.evidence or duty_result.reason):
        duty_result.result = "pass"


def _record_evidence(duty_result: DutyResult, evidence: Evidence, mode: str) -> None:
    """Mark `duty_result` as failed, and add `evidence` for `mode`, deduplicated by its problem text."""
    duty_result.result = "fail"
    existing = next((recorded for recorded in duty_result.evidence if recorded.problem == evidence.problem), None)
    if existing is None:
        duty_result.evidence.append(existing := evidence)
    if mode not in existing.modes:
        existing.modes.append(mode)
