"""`Guard`: SDK middleware that reports an edit before the request is sent, and recovers from the binding 400.

`middleware` turns each Messages request into a `Flow` (`flows`), and calls the hooks of the interceptor in `analysis`,
which parses the body with `parsing`. `streams` records replies that are read late or in part. After a 400, `retries`
changes the request (`patches`) and it is sent again. `registry` remembers the recovery, and `prediction` limits it to
the requests and blocks that fail. `reporting` holds the counters, the log and the user's callbacks.
With `repair=True`, `repair` rewrites each request first, and the other modules see only the result.
"""

from thinkbind.client.guard.analysis import BrokenThinkingError
from thinkbind.client.guard.middleware import Guard
from thinkbind.client.guard.reporting import Counts, Recovery

__all__ = ["BrokenThinkingError", "Counts", "Guard", "Recovery"]
