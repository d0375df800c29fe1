"""From traffic to findings.

Theory of operation
-------------------
An `Exchange` is one request and its response, reduced to digests. It is immutable. `TrafficAnalyzer` passes each
exchange through these stages, which read the `Ledger` and return picklable values:

1. `threads` rebuilds the full history of a request that continues a thread.
2. `origins` infers which request issued a block, in a log without responses.
3. `replay` finds the earlier replies in the history, and `retention` counts how much of their thinking is there.
4. `BindingValidator` checks each thinking block against the binding that the ledger has for it.
5. `findings` names the causes of the failures, with the classifiers in `causes`.

The ledger stores those values. It is the only code that changes the `records`, counts their size or evicts them.
`summary` builds the `Report` from the ledger. `completion` derives its notes, its bugs and, through `outcome`, its
verdict from the report alone, so `merging`, `baseline` and `pricing` need no ledger.
"""
