"""Repair: makes an agent that edits its conversation append-only. docs/repair.md is the manual.

`interceptor.RepairInterceptor` finds the state of a request in a `states.StateStore`, passes both to the pure
rewriter in `thinkbind.rewrite`, and saves the state of the reply. The store keeps each state as its difference from
the previous one (`deltas`), in `memory_store` or, encrypted, in `database_store`. `summary` counts what was done.
"""
