"""Causes that the response or the headers of a request show."""
