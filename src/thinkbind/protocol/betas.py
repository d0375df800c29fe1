"""The values of the `anthropic-beta` header that affect thinkbind's behaviour."""

from functools import lru_cache

BINDING_CONTROLS = "thinking-binding-controls-2026-08-01"
CLEAR_AT = "mid-conversation-system-clear-at-2026-08-21"
TOOL_CHANGES = "mid-conversation-tool-changes-2026-07-01"
INLINE_TOOLS = "inline-tools-2026-09-15"
PER_MESSAGE_EFFORT = "mid-conversation-output-config-2026-07-01"
CONTEXT_MANAGEMENT = "context-management-2025-06-27"
THRESHOLD_COMPACTION = "compact-2026-01-12"
ON_DEMAND_COMPACTION = "compact-2026-09-04"
FALLBACK = "server-side-fallback-2026-07-01"
FALLBACK_LIST = "server-side-fallback-2026-06-01"  # permits a list of fallbacks, but not "default"
THREADS = "message-threads-2026-08-12"


@lru_cache(maxsize=256)
def parse_betas(header: str) -> frozenset[str]:
    """Return the beta names in a comma-separated `anthropic-beta` header."""
    return frozenset(filter(None, map(str.strip, header.split(","))))
