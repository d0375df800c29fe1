"""The stored form of a conversation, which the client writes and the checker reads.

Theory of operation
-------------------
A journal is a sequence of `events`, encoded one to a line (`lines`). Applying them in order gives a `JournalState`
(`state`): the messages as they were sent and, separately, the instructions, tools and effort that the user has
requested. `thinkbind.rewrite.directives` expresses the difference between the two as system messages, so giving an
instruction and restating it after a compaction or a rewind are the same operation. `adapting` converts the state,
for one request, for a model that lacks a feature, and `repairs` changes it permanently where a platform would
refuse it. This package does not read or write the journal's file.
"""
