"""`Report`: the one model that every renderer reads. Field names are the JSON keys. Indexes are 0-based."""

from datetime import datetime
from enum import Enum
from typing import Literal, TypeAlias

from msgspec import Struct, field

Outcome: TypeAlias = Literal["clean", "edit", "thinking_lost", "nothing_checked"]
Severity: TypeAlias = Literal["error", "warning"]
# What the API does about a failing block. "unchecked": the model has no check. "hidden": it cannot read the block.
Effect: TypeAlias = Literal["refused", "refused_on_new_accounts", "dropped", "let_through", "unchecked", "hidden"]

INVALID_SIGNATURE = "invalid_signature"
# For one request. Without a limit, a conversation that is edited on every turn would take quadratic memory.
MAX_LISTED_BLOCKS = 100
EXIT_STATUS: dict[Outcome, int] = {"clean": 0, "edit": 1, "thinking_lost": 1, "nothing_checked": 3}


class NoteKind(str, Enum):
    """What a note says about the traffic. Every kind but `hint` and `traffic_limit` rules out a clean outcome."""

    HINT = "hint"  # advice, or a limit of the input itself
    NOTHING_CHECKED = "nothing_checked"
    UNCHECKED_THINKING = "unchecked_thinking"
    COMMAND_STOPPED = "command_stopped"
    MISSING_COVERAGE = "missing_coverage"
    # These are computed from the report's own counts.
    TRAFFIC_LIMIT = "traffic_limit"
    UNCHECKED_REQUESTS = "unchecked_requests"
    NO_BLOCK_CHECKED = "no_block_checked"


class TokenCount(Struct, frozen=True, gc=False):
    """A number of tokens."""

    tokens: int
    is_estimate: bool = False


class MessagePair(Struct, frozen=True, gc=False):
    """The whole message, system prompt or tool list before and after an edit."""

    before: str
    after: str


class Failing(Struct, frozen=True, gc=False):
    """A thinking block that the API refuses, drops or reports."""

    path: str
    reason: str


class CodeLocation(Struct, frozen=True):
    """A position in the agent's source code that may have made an edit."""

    file: str
    line: int
    function: str


class ScenarioSummary(Struct):
    """The result of one scenario of `thinkbind probe`."""

    name: str
    result: Literal["edit", "thinking_lost", "clean", "not_triggered", "skipped"]
    reason: str = ""
    requests: int = 0


class Finding(Struct, kw_only=True):
    """One mistake in one conversation."""

    cause: str
    severity: Severity
    title: str
    help: str
    conversation: int
    request: int
    origin: int | None = None  # the request whose reply held `block`
    source: str = ""
    line: int | None = None
    caller: str | None = None
    path: str | None = None  # of the edit
    block: str | None = None  # the first thinking block that it affects
    effect: Effect | None = None
    blocks: int = 0  # how many thinking blocks it affects
    requests: int = 0  # in how many requests
    pattern: str | None = None
    retention: float | None = None  # of the conversation, for `thinking_lost`
    recovered: bool | None = None  # if the API refused the request: whether a later one in the conversation succeeded
    notes: list[str] = []
    fingerprint: str = ""  # equal for the findings of one bug
    scenario: str | None = None  # of `thinkbind probe`
    locations: list[CodeLocation] = []  # best first
    command: str | None = None  # the shell command that repeats the finding
    repair: Literal["--repair", "--repair-user-text"] | None = None  # the option with which repair fixes it
    known: bool = False  # it is a warning because the baseline has it
    owner: str | None = None  # of its conversation
    request_id: str | None = None  # of the request or, failing that, of its reply
    first_seen: datetime | None = None
    last_seen: datetime | None = None
    thinking_lost: TokenCount | None = None
    cache_rewritten: TokenCount | None = None
    cost: float | None = None  # of those tokens, at the user's prices
    # These five may quote the user's text.
    label: str | None = None
    before: str | None = None
    after: str | None = None
    api_said: str | None = None
    messages: MessagePair | None = None  # only in the samples of a bug


class Bug(Struct, kw_only=True):
    """The findings that have one fingerprint and one owner."""

    fingerprint: str
    cause: str
    severity: Severity
    known: bool = False
    owner: str | None = None
    conversations: int
    share: float  # of the owner's conversations; without owners, of all
    requests: int
    blocks: int
    first_seen: datetime | None = None
    last_seen: datetime | None = None
    samples: list[int]  # indexes in `findings`
    request_ids: list[str] = []
    thinking_lost: TokenCount | None = None
    cache_rewritten: TokenCount | None = None
    cost: float | None = None


class OwnerSummary(Struct):
    """The totals of the conversations that have one value of the `--group-by` field."""

    name: str | None  # None for those without the field
    result: Literal["affected", "clean", "not_checked"] = "not_checked"
    bugs: int = 0  # errors, new or known
    conversations: int = 0
    requests: int = 0
    blocks_checked: int = 0
    unchecked_requests: int = 0


class ExchangeSummary(Struct, omit_defaults=True, gc=False):
    """The verdict on one request."""

    source: str
    line: int | None
    conversation: int
    model: str
    status: int | None
    failing: list[Failing]
    recorded: list[Failing] | None = None  # the API's own verdict, where the log has it
    unchecked: str | None = None  # why it could not be validated
    unlisted_failing: int = 0  # how many more blocks fail than `failing` lists
    unchecked_thinking: bool = False  # it could not be validated, and may hold thinking


class ConversationSummary(Struct, gc=False):
    """The totals of one conversation."""

    first_request: int
    model: str  # of that request
    requests: int
    mismatched_requests: int  # those with a `prefix_binding_mismatch`
    blocks_issued: int
    blocks_lost: int  # failed, dropped, or left out of a reply that was sent back
    retention: float | None = None
    blocks_checked: int = 0
    unchecked_requests: int = 0  # those that may hold thinking and could not be validated
    owner: str | None = None
    scenario: str | None = None


class TrafficCounts(Struct, gc=False):
    """The counts from which the retention and the notes are computed."""

    expected_blocks: int = 0  # over all turns, the thinking blocks of the replies that were sent back
    retained_blocks: int = 0  # those among them that were sent
    resent_replies: int = 0  # replies with thinking that a later request held
    unknown_replies: int = 0
    assumed_replies: int = 0  # by --assume-thinking
    refused_requests: int = 0
    conversations_without_thinking: int = 0  # of those that send a reply back


class Blocks(Struct, gc=False):
    """The counts of thinking blocks in all conversations."""

    issued: int = 0
    sent_back: int = 0
    untraced: int = 0
    lost: int = 0


class Coverage(Struct, kw_only=True):
    """The features that the traffic exercised. A reply's feature counts when that reply is sent back."""

    interleaved_thinking: int = 0
    parallel_calls: int = 0
    redacted_thinking: int = 0
    neighbouring_texts: int = 0
    non_ascii_text: int = 0
    floats: int = 0
    tool_success: int = 0
    tool_failure: int = 0
    user_turns: int = 0  # the most in one conversation
    compaction: int = 0
    threads: int = 0
    betas: list[str] = []

    def has(self, item: str) -> bool:
        """Return whether `item`, a field or a beta, was covered. `user_turns` needs at least two."""
        if item in self.__struct_fields__:
            return bool(self.user_turns > 1 if item == "user_turns" else getattr(self, item))
        return item in self.betas


class Problem(Struct, frozen=True):
    """A record that could not be read."""

    source: str
    line: int | None
    message: str
    severity: Severity = "error"


class Report(Struct, kw_only=True):
    """The verdict on some traffic, with its findings."""

    version: Literal[1] = 1
    outcome: Outcome
    preface: list[str] = []  # statements that precede everything else
    scenarios: list[ScenarioSummary] = []
    fidelity: Literal["exact", "partial"] = "exact"
    limitations: list[str] = []  # what a partial log cannot show
    requests: int
    conversations: int
    blocks: Blocks
    retention: float | None = None  # from 0 to 1; None if no reply with thinking was sent back
    coverage: Coverage
    counts: TrafficCounts = field(default_factory=TrafficCounts)
    bugs: list[Bug] = []
    owners: list[OwnerSummary] = []
    findings: list[Finding]
    notes: list[str] = []  # why nothing was checked, what the traffic cannot show, what to try
    note_kinds: list[NoteKind] = []  # one for each note
    problems: list[Problem] = []
    skipped: int = 0  # records of other traffic
    skipped_files: list[str] = []  # files without Messages traffic
    command_status: int | None = None  # of `run`'s command, where that failed
    by_conversation: list[ConversationSummary]
    exchanges: list[ExchangeSummary]

    @property
    def exit_status(self) -> int:
        """The exit status of the command that made this report."""
        status = EXIT_STATUS[self.outcome]
        if status == 1:
            return status
        return 2 if any(problem.severity == "error" for problem in self.problems) else self.command_status or status
