"""Restores the requests that continue a thread, in formats that omit the `thread` parameter.

Such a request holds only its new messages. The SDK's tool runner sends them, and they start with a tool result. Read
as a whole request, one would bind its reply to the wrong prefix.
"""

from thinkbind.cache import Cache
from thinkbind.captures import limitations
from thinkbind.captures.records import HttpRecord, get_field, get_list

_MAX_CACHED_CALLS = 1024


class ThreadExpander:
    """Remembers the latest tool calls of one stream, with the exchanges that made them."""

    def __init__(self) -> None:
        self._origins = Cache[tuple[str, str], HttpRecord](_MAX_CACHED_CALLS)

    def expand_record(self, record: HttpRecord) -> HttpRecord:
        """Return `record` with its whole history. If its origin is unknown, it continues an unseen thread."""
        request = record.request
        messages = get_list(request.get("messages"))
        first_blocks = get_list(get_field(messages[0], "content")) if messages else []
        call_id = get_field(first_blocks[0], "tool_use_id") if first_blocks else None
        if call_id and not (request.get("system") or request.get("tools")):
            if origin := self._origins.get((record.signature_scope, str(call_id))):
                reply = {"role": "assistant", "content": origin.response["content"]}
                request = origin.request | {
                    "model": request["model"],
                    "messages": [*origin.request["messages"], reply, *messages],
                }
            else:
                request = request | {"thread": {"type": "continue", "previous_message_id": str(call_id)}}
            record = record._replace(request=request)
        if limitations.REPLY_THINKING in record.limitations:  # an incomplete reply would give a wrong history
            return record
        for block in get_list(get_field(record.response, "content")):
            if get_field(block, "type") == "tool_use":
                self._origins.put((record.signature_scope, str(block.get("id"))), record)
        return record
