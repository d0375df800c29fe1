"""Clients on the official SDK: `Conversation` cannot invalidate its thinking, and `Guard` recovers code that does.

Theory of operation
-------------------
A method of `BaseConversation` (`base`) validates its `inputs` and commits an event to the `store`, which appends it
to the journal and applies it to the state (see `thinkbind.journal`). A `PendingRequest` (`requests`) builds one request
from that state, rebuilds it after a 400, and turns the reply into the next event. `tool_loop` and `tool_calls` decide
which tool runs when. Only `conversation` does network I/O and calls tools, once synchronously and once with `await`.
The logic that `Guard` shares is in `thinkbind.rewrite`.
"""

from thinkbind.client.sdk import check_sdk_version

# Runs before any submodule imports a name that an older SDK may lack.
check_sdk_version()
