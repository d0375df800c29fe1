"""What a partial log cannot show, as noun phrases for `Flow.limitations`."""

from functools import cache

SIGNATURES = "damaged signatures"
TOOLS = "tools"
REPLIES = "replies"
REPLY_THINKING = "the thinking in some replies"
BLOCK_ORDER = "the order of blocks in a reply"
BLOCK_FIELDS = "media and the optional fields of blocks and tools"
MEDIA = "the data of images and documents"
REDACTED_THINKING = "redacted thinking"
LATER_CHANGES = "changes that the library makes after the logger"
PARAMETERS = "request parameters and headers"
REAL_THINKING = "whether the client would send assumed thinking back"


@cache
def extend_limitations(limitations: frozenset[str], *added: str) -> frozenset[str]:
    """Return the union of `limitations` and `added`. Equal arguments give one object, which all flows share."""
    return limitations.union(added)
