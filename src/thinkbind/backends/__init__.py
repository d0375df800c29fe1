"""Backends generate the content of replies. They handle neither signatures nor the client's HTTP request."""
