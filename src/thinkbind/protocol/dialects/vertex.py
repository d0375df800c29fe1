"""Google Cloud's dialect: the Messages format, with the model and the choice to stream in the path."""

import re

from thinkbind.protocol.dialects.anthropic import Dialect
from thinkbind.protocol.routes import Route

_PATH = re.compile(r"/publishers/anthropic/models/([^/]+):(rawPredict|streamRawPredict)$")


class VertexDialect(Dialect):
    """The codec of `:rawPredict` and `:streamRawPredict`."""

    def match_path(self, path: str) -> Route | None:
        """Return the route of a Vertex path."""
        if not (match := _PATH.search(path)):
            return None
        if match[1] == "count-tokens":
            return Route("vertex", "vertex", counts_tokens=True)
        return Route("vertex", "vertex", model=match[1], stream=match[2] == "streamRawPredict")
