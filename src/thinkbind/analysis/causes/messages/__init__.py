"""Causes in the content of the messages."""
