"""A reverse proxy that forwards traffic unchanged and analyzes the Messages requests in it.

Theory of operation
-------------------
On the event loop, `forwarding.Proxy` streams bytes between a client and the `upstream`, and copies those of Messages
requests into a `worker.FlowBuffer`. It parses no body and never waits for the analysis.

The `worker.AnalysisWorker` thread turns each buffer into a `Flow` and calls an `Interceptor`. It does so in the order
in which the responses ended, so a thinking block is in the ledger before any request that resends it is analyzed. For
`thinkbind proxy`, the interceptor is the `monitor.Monitor`. It keeps a ledger for each tenant, writes the log, and
supplies the metrics and the page that `dashboard` serves on a separate port.

Interceptors that replace or answer requests run before forwarding instead: see `inline`. Repair is one.
"""
