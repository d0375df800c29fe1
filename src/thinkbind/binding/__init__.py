"""The rules of preserved thinking, as docs/rules.md states them. This package does no network I/O.

Theory of operation
-------------------
A thinking block is issued with a *binding* (`records`): its model, its account, the digests of its *prefix* (the
system prompt, the tools and all earlier non-thinking content), and the previous thinking block. The block is valid in
a later request if that request reproduces the binding.

1. `parser.RequestParser` converts request bytes to a `history.ParsedRequest`. `canonical` removes the differences
   that are not edits, and `digests` hashes the result (rule: "What is an edit"). The history is a linked list of
   `MessageNode` objects. While they are cached, resent messages give the same nodes, so a node is a cache key for
   everything that is computed from the history up to it.
2. `validator.BindingValidator` folds a `state.ValidationState` over the history. The state adds each content block to
   a running digest, and compares itself with the binding of each thinking block (rules: "The chain", "After a
   compaction"). `models` says which model reads and checks what (rule: "Models"). Bindings come from a
   `BindingLookup`: the server decrypts its own signatures, and analysis queries its ledger. `fold_cache` resumes the
   fold from the state of an earlier request.
3. `validator.choose_action` decides whether a failing block is rejected, dropped or allowed, and `rejection` builds
   the 400 (rule: "What a failure does"). `runs` checks that an open tool round has whole runs (rule: "Runs").
4. The caller extends the final state with the blocks of the reply, and gets from it the binding of each new block.
"""
