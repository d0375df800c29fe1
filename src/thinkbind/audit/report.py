"""The audit report, and its text and JSON renderers. The structs' field names are the JSON keys."""

import json
from collections.abc import Iterable, Iterator
from os.path import commonprefix
from typing import Any, Literal

import msgspec
from msgspec import Struct

from thinkbind.reports.wording import escape_control_characters

AuditResult = Literal["pass", "fail", "untested"]
STREAM_BY_MODE = {"plain": False, "streamed": True}
_EXIT_STATUS: dict[AuditResult, int] = {"pass": 0, "fail": 1, "untested": 3}
_MAX_VALUE_LENGTH = 240
_CONTEXT_LENGTH = 60  # characters shown before the first difference in a truncated value


class Evidence(Struct):
    """One problem found in a duty, with the values that demonstrate it."""

    problem: str
    shown: dict[str, Any]  # values by label, such as "sent"; the first two are the pair that differs
    modes: list[str] = []  # the keys of `STREAM_BY_MODE` in which the problem occurred


class DutyResult(Struct):
    """The result of one duty across both modes."""

    duty: str
    summary: str
    result: AuditResult
    evidence: list[Evidence] = []
    reason: str | None = None  # why the duty, or part of it, was not tested


class AuditReport(Struct, kw_only=True):
    """The results of all duties, and the overall outcome."""

    version: int = 1
    outcome: AuditResult
    gateway: str
    upstream: str
    stopped: str | None  # why the audit ended early
    duties: list[DutyResult]

    @property
    def exit_status(self) -> int:
        """The process exit status for `outcome`."""
        return _EXIT_STATUS[self.outcome]


class ReportSanitizer:
    """Redacts `keys` from gateway output and truncates it. Redaction comes first, so that no partial key remains."""

    def __init__(self, keys: Iterable[str]) -> None:
        encodings = {encoding for key in keys if key for encoding in (key, json.dumps(key)[1:-1])}
        self._keys = sorted(encodings, key=len, reverse=True)

    def sanitize_text(self, text: str) -> str:
        """Return `text` redacted and truncated."""
        return _truncate_text(self._redact_keys(text), 0, 2 * _MAX_VALUE_LENGTH)

    def sanitize_evidence(self, evidence: Evidence) -> Evidence:
        """Return `evidence` with its values as redacted strings, truncated around the first difference."""
        texts = [self._redact_keys(_format_value(value)) for value in evidence.shown.values()]
        common_length = len(commonprefix(texts[:2])) if len(texts) > 1 else 0  # noqa: RUF071 (not paths)
        start = common_length - _CONTEXT_LENGTH if common_length > _MAX_VALUE_LENGTH - _CONTEXT_LENGTH else 0
        excerpts = [
            _truncate_text(text, start if index < 2 else 0, _MAX_VALUE_LENGTH) for index, text in enumerate(texts)
        ]
        return Evidence(
            self.sanitize_text(evidence.problem), dict(zip(evidence.shown, excerpts, strict=True)), evidence.modes
        )

    def _redact_keys(self, text: str) -> str:
        for key in self._keys:
            text = text.replace(key, "[key]")
        return text


def _format_value(value: Any) -> str:
    if value is None:
        return "nothing"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _truncate_text(text: str, start: int, width: int) -> str:
    return "…" * (start > 0) + text[start : start + width] + "…" * (len(text) > start + width)


def render_json(report: AuditReport) -> str:
    """Return `report` as indented JSON."""
    return json.dumps(msgspec.to_builtins(report), indent=2) + "\n"


def render_text(report: AuditReport) -> str:
    """Return `report` as text for a terminal, with control characters escaped."""
    return "".join(escape_control_characters(line) + "\n" for line in _render_lines(report))


def _render_lines(report: AuditReport) -> Iterator[str]:
    yield f"audit of {report.gateway}, with the simulator at {report.upstream}"
    yield ""
    width = max(len(duty_result.duty) for duty_result in report.duties)
    for duty_result in report.duties:
        status = "FAIL" if duty_result.result == "fail" else duty_result.result
        yield f"{status:8}  {duty_result.duty:{width}}  {duty_result.summary}"
        for evidence in duty_result.evidence:
            mode_suffix = "" if len(evidence.modes) == len(STREAM_BY_MODE) else f" ({evidence.modes[0]})"
            yield f"{'':10}{evidence.problem}{mode_suffix}"
            yield from (f"{'':12}{label + ':':9} {text}" for label, text in evidence.shown.items())
        if duty_result.reason:
            yield f"{'':10}not tested: {duty_result.reason}"
    yield ""
    if report.stopped:
        yield f"stopped: {report.stopped}"
    results = [duty_result.result for duty_result in report.duties]
    yield f"{results.count('pass')} passed, {results.count('fail')} failed, {results.count('untested')} not tested"
