"""Renders a report as JUnit XML."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from thinkbind.analysis.bugs import group_findings
from thinkbind.analysis.report import Finding, Report, ScenarioSummary
from thinkbind.reports import text
from thinkbind.reports.masking import mask_report
from thinkbind.reports.wording import escape_control_characters, format_location, format_summary_line, list_notes


def render_report(report: Report, conversations: object = ()) -> str:
    """Return a test suite with a case for each scenario or error, and a verdict that passes only on exit status 0."""
    report = mask_report(report)
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", name="thinkbind")
    for scenario in report.scenarios:
        _add_scenario_case(suite, scenario, report)
    for finding in report.findings:
        if finding.severity == "error" and not (finding.scenario and report.scenarios):
            case = _add_test_case(suite, f"conversation {finding.conversation + 1}: {finding.cause}")
            _add_failure(case, [finding])
    for problem in report.problems:
        if problem.severity == "error":
            case = _add_test_case(suite, f"read {format_location(problem.source, problem.line)}")
            SubElement(case, "error", type="unreadable", message=escape_control_characters(problem.message))

    verdict_case = _add_test_case(suite, "thinking is preserved")
    if report.exit_status:
        tag = "failure" if report.outcome in ("edit", "thinking_lost") else "error"
        notes = "\n".join(map(escape_control_characters, list_notes(report)))
        SubElement(verdict_case, tag, type=report.outcome, message=format_summary_line(report)).text = notes
    SubElement(verdict_case, "system-out").text = text.render_report(report)

    for name, path in {"tests": "testcase", "failures": "testcase/failure", "errors": "testcase/error"}.items():
        suite.attrib[name] = suites.attrib[name] = str(len(suite.findall(path)))
    suite.attrib["skipped"] = str(len(suite.findall("testcase/skipped")))
    indent(suites)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(suites, "unicode")}\n'


def _add_scenario_case(suite: Element, scenario: ScenarioSummary, report: Report) -> None:
    """Add a case that fails if `scenario` has an error, and that is skipped if the scenario tested nothing."""
    case = _add_test_case(suite, f"scenario {scenario.name}")
    errors = [
        finding for finding in report.findings if finding.scenario == scenario.name and finding.severity == "error"
    ]
    if errors:
        _add_failure(case, [errors[indexes[0]] for indexes in group_findings(errors)])
    elif scenario.result in ("skipped", "not_triggered"):
        message = ": ".join(filter(None, (scenario.result, scenario.reason)))
        SubElement(case, "skipped").text = escape_control_characters(message)


def _add_failure(case: Element, findings: list[Finding]) -> None:
    failure = SubElement(case, "failure", type=findings[0].cause, message=escape_control_characters(findings[0].title))
    failure.text = "\n\n".join("\n".join(text.format_finding(finding)) for finding in findings)


def _add_test_case(suite: Element, name: str) -> Element:
    return SubElement(suite, "testcase", classname="thinkbind", name=escape_control_characters(name))
