"""Causes in the tools."""
