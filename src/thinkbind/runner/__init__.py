"""Runs a user's agent against the simulator or through the proxy, and analyzes its requests."""
