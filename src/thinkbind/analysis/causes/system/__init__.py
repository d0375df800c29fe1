"""Causes in the system prompt."""
