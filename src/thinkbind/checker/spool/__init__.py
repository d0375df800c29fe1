"""Stores digested exchanges in a *spool*, a text store that also holds the text behind the digests.

A record refers to its system prompt, its tools and the earlier chunks of its history by span, so each is stored about
once. Any subset of the records can be loaded, in any process.
"""
