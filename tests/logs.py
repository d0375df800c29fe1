"""Analyzes a list of exchanges in this process, as `thinkbind check` would the same lines."""

import copy
import json

from thinkbind.analysis.analyzer import TrafficAnalyzer
from thinkbind.analysis.interceptors import build_exchange, parse_flow
from thinkbind.analysis.ordering import analyze_in_dependency_order
from thinkbind.analysis.summary import build_report
from thinkbind.analysis.text_store import SpooledTextStore
from thinkbind.binding.models import load_rules
from thinkbind.flow import Flow, Response
from thinkbind.protocol.routes import Route

RULES = load_rules()


def analyze_log(log, allowed=(), content=True, request_indexes=None):
    analyzer = TrafficAnalyzer(RULES, SpooledTextStore() if content else None)
    exchanges = [build_exchange(parse_line(line, analyzer), analyzer.text_store) for line in log]
    for _ in analyze_in_dependency_order(analyzer, exchanges, request_indexes):
        pass
    return build_report(analyzer, analyzer.ledger.list_conversations(), allowed)


def parse_line(line, analyzer):
    """Return the parsed flow for one line of a capture."""
    flow = Flow(route=Route(), raw_body=json.dumps(line["request"]).encode(), source=line.get("source", ""))
    flow.has_assumed_thinking = line.get("has_assumed_thinking", False)
    flow.response = Response(line.get("status"), line.get("response"))
    parse_flow(flow, analyzer.parser)
    return flow


def remove_verdicts(log):
    """Return `log` without `input_transformations`, as a client without the beta would have recorded it."""
    log = copy.deepcopy(log)
    for line in log:
        line["response"].pop("input_transformations", None)
    return log


def remove_responses(log):
    return [{"request": line["request"]} for line in log]


def list_causes(report, severity="error"):
    return [finding.cause for finding in report.findings if finding.severity == severity]
