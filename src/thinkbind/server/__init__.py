"""A Messages API server that seals thinking blocks and enforces their bindings.

`hosting` runs an ASGI application on uvicorn. `app` is the server's application: it passes Messages requests to
`messages`, and requests for files, batches and models to `resources`.
"""
