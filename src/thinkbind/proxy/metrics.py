"""The proxy's Prometheus metrics. Every label's values come from a fixed or bounded set."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from thinkbind.analysis.recorded import ACCOUNT_REASONS
from thinkbind.analysis.report import INVALID_SIGNATURE
from thinkbind.binding.state import MODEL_MISMATCH, PREFIX_MISMATCH
from thinkbind.flow import FlowError
from thinkbind.repair.summary import RepairSummary
from thinkbind.rewrite.fallback import FallbackReason, RepairKind

OTHER_MODEL = "other"
_REASONS = (PREFIX_MISMATCH, MODEL_MISMATCH, *ACCOUNT_REASONS, INVALID_SIGNATURE)


class ProxyMetrics:
    """The counters of one proxy, in a registry of their own. `model_ids` are the values of the `model` label.

    With `has_owners`, `requests`, `mismatched_requests` and `findings` have `owner` as their last label.
    """

    def __init__(self, model_ids: Iterable[str], has_owners: bool = False) -> None:
        owner_label = ("owner",) if has_owners else ()
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._add_counter("requests", "Messages requests that were analyzed.", "model", *owner_label)
        self.responses = self._add_counter("responses", "Their responses, by class of status.", "status")
        self.unchecked_requests = self._add_counter(
            "unchecked_requests", "Messages requests that passed without a full check.", "reason"
        )
        self.mismatched_requests = self._add_counter(
            "mismatched_requests", "Requests with a thinking block that fails.", "model", "reason", *owner_label
        )
        self.api_verdicts = self._add_counter(
            "api_verdicts", "Requests in which the API itself reported a failing block.", "model", "reason"
        )
        self.findings = self._add_counter(
            "findings", "Findings, one for each cause in a conversation.", "model", "cause", "severity", *owner_label
        )
        self.untraced_blocks = self._add_counter(
            "untraced_blocks", "Thinking blocks that came back although this process had not seen them issued."
        )
        # Prometheus sees no increase in a series that starts at 1, so create those that alerts use.
        for labels in product([*model_ids, OTHER_MODEL], _REASONS):
            self.mismatched_requests.labels(*labels, *("" for _ in owner_label))
            self.api_verdicts.labels(*labels)
        for error in FlowError:
            self.unchecked_requests.labels(error.value)

    def add_reading(self, name: str, description: str, read_value: Callable[[], float]) -> None:
        """Export a value that another object keeps: a counter if `name` ends in `_total`, or else a gauge."""
        self.registry.register(_CallbackCollector(f"thinkbind_{name}", description, read_value))

    def add_repair_readings(self, summary: RepairSummary, read_error_count: Callable[[], int]) -> None:
        """Export the counts in `summary`, and the number of failed operations on the repair state."""
        self.registry.register(_RepairCollector(summary))
        self.add_reading(
            "repair_kept_blocks_total", "Thinking blocks accepted in repaired requests.", lambda: summary.kept_blocks
        )
        self.add_reading(
            "repair_skipped_requests_total", "Requests that cannot be rewritten.", lambda: summary.skipped_requests
        )
        self.add_reading("repair_state_errors_total", "Failed operations on the repair state.", read_error_count)
        self.add_reading("repair_dry_run", "1 if repair only reports what it would do.", lambda: summary.is_dry_run)

    def get_unchecked_count(self, error: FlowError) -> int:
        """Return how many requests were not checked because of `error`."""
        return int(self.registry.get_sample_value("thinkbind_unchecked_requests_total", {"reason": error.value}) or 0)

    def render_text(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        return generate_latest(self.registry)

    def _add_counter(self, name: str, description: str, *label_names: str) -> Counter:
        return Counter(name, description, label_names, namespace="thinkbind", registry=self.registry)


class _RepairCollector(Collector):
    def __init__(self, summary: RepairSummary) -> None:
        self._summary = summary

    def collect(self) -> Iterator[Metric]:
        """Yield the repairs by kind and the fallbacks by reason."""
        repairs = CounterMetricFamily("thinkbind_repairs_total", "Repaired requests.", labels=["kind"])
        for kind in RepairKind:
            repairs.add_metric([kind.value], self._summary.repairs[kind])
        yield repairs
        fallbacks = CounterMetricFamily(
            "thinkbind_repair_fallbacks_total", "Requests whose thinking repair could not keep.", labels=["reason"]
        )
        for reason in FallbackReason:
            fallbacks.add_metric([reason.value], self._summary.fallbacks[reason])
        yield fallbacks


class _CallbackCollector(Collector):
    def __init__(self, name: str, description: str, read_value: Callable[[], float]) -> None:
        self._name = name
        self._description = description
        self._read_value = read_value

    def collect(self) -> Iterator[Metric]:
        """Yield the metric with its current value."""
        family = CounterMetricFamily if self._name.endswith("_total") else GaugeMetricFamily
        yield family(self._name, self._description, value=self._read_value())
