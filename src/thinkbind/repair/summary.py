"""`RepairSummary`: the counts of what repair has done."""

from collections import Counter
from dataclasses import dataclass, field

from thinkbind.rewrite.fallback import FallbackReason, RepairKind


@dataclass
class RepairSummary:
    """Counts of Messages requests. Requests to count tokens are not included."""

    is_dry_run: bool = False
    requests: int = 0  # without the skipped ones
    repaired_requests: int = 0
    repairs: Counter[RepairKind] = field(default_factory=Counter)  # a request may have several kinds
    fallbacks: Counter[FallbackReason] = field(default_factory=Counter)
    kept_blocks: int = 0  # thinking blocks that the model received in repaired requests, once for each request
    skipped_requests: int = 0  # signed over their body, or in a dialect that cannot be rewritten

    def add_counts(self, other: "RepairSummary") -> None:
        """Add the counts of `other` to these."""
        self.requests += other.requests
        self.repaired_requests += other.repaired_requests
        self.repairs += other.repairs
        self.fallbacks += other.fallbacks
        self.kept_blocks += other.kept_blocks
        self.skipped_requests += other.skipped_requests

    def format_lines(self) -> list[str]:
        """Return one clause for each kind of count that is not zero."""
        lines = []
        if self.repaired_requests:
            kinds = ", ".join(f"{kind.value}: {count}" for kind, count in sorted(self.repairs.items()))
            changed, kept = ("would have changed", "keeping") if self.is_dry_run else ("changed", "and kept")
            lines.append(
                f"repair {changed} {self.repaired_requests} of the requests ({kinds}), "
                f"{kept} {self.kept_blocks} of their thinking blocks"
            )
        for reason, count in sorted(self.fallbacks.items()):
            lines.append(f"{count} of the requests could not be repaired: {reason.description}")
        if self.skipped_requests:
            lines.append(
                f"repair skipped {self.skipped_requests} of the requests: they are signed over their body, "
                "or use Bedrock Converse"
            )
        return lines
