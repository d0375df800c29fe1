"""The text fragments that all report formats share."""

import math
import re
from pathlib import Path

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.report import CodeLocation, ConversationSummary, Coverage, Effect, Finding, Report

_EFFECT_TEMPLATES: dict[Effect, str] = {
    "refused": "the API refuses this request at {block}",
    "refused_on_new_accounts": "the API refuses this request at {block} on newer accounts, and may on any",
    "dropped": "the API drops the thinking at {block}",
    "let_through": "the API let {block} through this time, but refuses it on newer accounts and may on any",
    "unchecked": "the API does not check {block} on this model, but it will fail on a newer one",
    "hidden": "this model cannot read {block}, which hides the edit until the conversation returns to one that can",
}
_UNSAFE_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f"  # control characters
    "\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"  # line separators and bidirectional controls
    "\ud800-\udfff\ufffe\uffff]"  # characters that are invalid in XML
    r"|#(?=#\w*\[)"  # CI runners execute ##[command] anywhere in a line
)
_MAX_SKIPPED_FILES = 5
_MAX_LOCATIONS = 3
_CAUSES_THAT_DROP_BLOCKS = (Cause.MODEL_SWITCHED, Cause.ACCOUNT_SWITCHED)


def escape_control_characters(text: str) -> str:
    """Return `text` with `\\uXXXX` for each character that a terminal, XML parser or CI runner would act on."""
    return _UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_count(number: int, noun: str) -> str:
    """Return `number` followed by `noun` in the singular or the plural, as in "2 blocks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_location(source: str, line: int | None) -> str:
    """Return `source:line`, or `source` alone if there is no line number."""
    return f"{source}:{line}" if line else source


def get_relative_path(file: str) -> str:
    """Return `file` relative to the working directory if it is in that directory, as CI services expect it."""
    try:
        return str(Path(file).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return file


def format_code_location(location: CodeLocation) -> str:
    """Return `FILE:LINE in FUNCTION`, without the function if it is unknown."""
    return format_location(location.file, location.line) + (f" in {location.function}" if location.function else "")


def format_repair(finding: Finding) -> str | None:
    """Return whether repair would fix `finding`, or None for a warning that it would not."""
    if finding.repair:
        options = "--repair" if finding.repair == "--repair" else f"--repair {finding.repair}"
        return f"would fix this, with `{options}`"
    return "cannot fix this; the agent must change" if finding.severity == "error" else None


def format_retention(retention: float | None) -> str:
    """Return a retention as a percentage, rounded down so that only a complete one reads as 100%."""
    return "" if retention is None else f"retention {math.floor(round(100 * retention, 6))}%"


def format_effect(finding: Finding) -> str:
    """Return what the API does about `finding`, and how many thinking blocks it affects."""
    is_loss = finding.cause == Cause.THINKING_LOST
    parts = [_EFFECT_TEMPLATES[finding.effect].format(block=finding.block)] if finding.effect and not is_loss else []
    blocks = format_count(finding.blocks, "block")
    requests = format_count(finding.requests, "request")
    if is_loss:
        lead = "the model loses" if finding.effect else "the API says nothing, and the model loses"
        parts.append(f"{lead} its reasoning: {blocks} left out over {requests}; {format_retention(finding.retention)}")
    elif finding.cause in _CAUSES_THAT_DROP_BLOCKS and finding.blocks:
        parts.append(f"{blocks} {'is' if finding.blocks == 1 else 'are'} dropped over {requests}")
    elif finding.effect and finding.blocks:
        parts.append(f"{blocks} {'fails' if finding.blocks == 1 else 'fail'} over {requests}")
    elif finding.requests > 1:
        parts.append(f"seen in {requests}")
    if finding.recovered is not None:
        parts.append("the agent then recovered" if finding.recovered else "no later request succeeded")
    return "; ".join(parts)


def list_finding_details(finding: Finding) -> list[tuple[str, str]]:
    """Return the (label, text) pairs that follow the difference in a finding. The effect has an empty label."""
    details = [
        ("pattern", finding.pattern),
        ("sent by", finding.caller),
        *(("edited near", format_code_location(location)) for location in finding.locations[:_MAX_LOCATIONS]),
        ("owner", finding.owner),
        ("scenario", finding.scenario),
        ("", format_effect(finding)),
        ("the API said", finding.api_said),
        *(("note", note) for note in finding.notes),
        ("note", "the baseline has this bug" if finding.known else None),
        ("help", finding.help),
        ("repair", format_repair(finding)),
        ("repeat", finding.command),
    ]
    return [(label, text) for label, text in details if text]


def format_loss_summary(conversation: ConversationSummary, report: Report) -> str:
    """Return how many responses of `conversation` had a mismatch, and how many thinking blocks it lost."""
    mismatched = f"{conversation.mismatched_requests:,} of {format_count(conversation.requests, 'response')}"
    lost_count = conversation.blocks_lost
    # An untraced block can be lost too, but is not among the issued ones, so their count is then no total.
    if lost_count > conversation.blocks_issued or (lost_count and report.blocks.untraced):
        lost = format_count(lost_count, "thinking block")
    else:
        lost = f"{lost_count:,} of {format_count(conversation.blocks_issued, 'thinking block')}"
    parts = [f"{mismatched} had a mismatch", f"{lost} lost", format_retention(conversation.retention)]
    return ", ".join(filter(None, parts))


def list_notes(report: Report) -> list[str]:
    """Return the notes of `report`, and one that names the first few skipped files."""
    if not report.skipped_files:
        return report.notes
    names = ", ".join(report.skipped_files[:_MAX_SKIPPED_FILES])
    if (omitted_count := len(report.skipped_files) - _MAX_SKIPPED_FILES) > 0:
        names += f" and {omitted_count:,} more; --format json lists them all"
    return [
        *report.notes,
        f"skipped {format_count(len(report.skipped_files), 'file')} without Messages traffic: {names}",
    ]


def list_coverage_items(coverage: Coverage, seen: bool = True) -> list[str]:
    """Return the `--require` names of the items that the traffic covered, or with `seen=False` did not cover."""
    return [item for item in coverage.__struct_fields__ if item != "betas" and coverage.has(item) == seen]


def format_verdict(report: Report) -> str:
    """Return the outcome as a phrase, such as "2 edits in 1 conversation"."""
    errors = [finding for finding in report.findings if finding.severity == "error"]
    edits = [finding for finding in errors if finding.cause != Cause.THINKING_LOST]
    if report.scenarios:
        edit_count = len({(finding.cause, finding.fingerprint) for finding in edits})
        affected = format_count(len({finding.scenario for finding in edits or errors}), "scenario")
    else:
        edit_count = len(edits)
        affected = format_count(len({finding.conversation for finding in edits or errors}), "conversation")
    qualifiers = ["new "] * any(bug.known for bug in report.bugs) + ["visible "] * (report.fidelity == "partial")
    verdict = {
        "clean": f"no {''.join(qualifiers)}edit in {format_count(report.conversations, 'conversation')}",
        "edit": f"{format_count(edit_count, 'edit')} in {affected}",
        "thinking_lost": f"thinking lost in {affected}",
        "nothing_checked": "nothing checked" if not report.blocks.sent_back else "not fully checked",
    }[report.outcome]
    bug_count = sum(bug.severity == "error" for bug in report.bugs)
    if bug_count and not report.scenarios and (report.owners or bug_count < len(errors)):
        verdict = f"{format_count(bug_count, 'bug')}: {verdict}"
    caveats = ["partial log"] * (report.fidelity == "partial") + ["thinking assumed"] * bool(
        report.counts.assumed_replies
    )
    return f"{verdict} ({', '.join(caveats)})" if caveats else verdict


def format_totals(report: Report) -> str:
    """Return the counts of requests, thinking blocks, warnings and unread records."""
    blocks = report.blocks
    warning_count = sum(finding.severity == "warning" and not finding.known for finding in report.findings)
    known_count = sum(bug.known for bug in report.bugs)
    without_thinking_count = report.counts.conversations_without_thinking
    unreadable_count = sum(problem.severity == "error" for problem in report.problems)
    parts = [
        format_count(report.requests, "request"),
        f"{format_count(blocks.sent_back, 'thinking block')} checked",
        format_retention(report.retention),
        f"{blocks.untraced:,} untraced" if blocks.untraced else "",
        f"{format_count(without_thinking_count, 'conversation')} without thinking" if without_thinking_count else "",
        format_count(known_count, "known bug") if known_count else "",
        format_count(warning_count, "warning") if warning_count else "",
        format_count(unreadable_count, "unreadable record") if unreadable_count else "",
        f"{format_count(report.skipped, 'other record')} skipped" if report.skipped else "",
        f"{format_count(len(report.skipped_files), 'file')} skipped" if report.skipped_files else "",
    ]
    return ", ".join(filter(None, parts))


def format_summary_line(report: Report) -> str:
    """Return the verdict and the totals, which form the last line of the text report."""
    return f"{format_verdict(report)}; {format_totals(report)}"
