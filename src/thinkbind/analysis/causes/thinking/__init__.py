"""Causes in the thinking blocks themselves: their order, their signatures and their absence."""
