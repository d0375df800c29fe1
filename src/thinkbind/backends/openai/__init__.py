"""Generates replies with a self-hosted model, through an OpenAI-compatible chat completions endpoint.

`config` and `discovery` determine the available models, and `catalog` builds the model table from them. For each
reply, `request` builds the chat completion request, `connection` streams the response, and `reply` parses it into
deltas, using `reasoning` to identify the text to seal. `backend` runs these steps.

Errors and logs never quote the model server's responses, which may contain reasoning or a key.
"""
