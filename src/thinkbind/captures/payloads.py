"""Parses the object at the end of a text log's line, which is JSON or a Python `repr`."""

import ast
import re
import warnings
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from thinkbind.protocol.body import DECODE_ERRORS, Json

_OBJECT_START = re.compile(r"""\{\s*["']""")
_MAX_CANDIDATES = 3  # the prefix may hold objects too
_STRING_OR_OBJECT_REPR = re.compile(r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")|<(?:[^<>]|<[^<>]*>)*>""")


def parse_payload(line: str) -> Json | None:
    """Return the object that ends `line`, or None. An object inside a larger, corrupt value is not a payload."""
    for start in islice(_OBJECT_START.finditer(line), _MAX_CANDIDATES):
        prefix = line[: start.start()]
        if prefix.count("{") > prefix.count("}"):
            break
        text = line[start.start() :].rstrip()
        with suppress(*DECODE_ERRORS, UnicodeEncodeError):
            return msgspec.json.decode(text, type=Json)
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # for invalid escape sequences
            expression = ast.parse(_STRING_OR_OBJECT_REPR.sub(lambda match: match[1] or "None", text), mode="eval")
            if start[0].endswith("'") and isinstance(expression.body, ast.Dict):
                return dict(_convert_node(expression.body))
    return None


def _convert_node(node: ast.expr | None) -> Any:
    """Return the JSON value of `node`, without evaluating it. A call or a name, such as `Timeout(5)`, is its text."""
    if isinstance(node, ast.Dict):
        return {
            str(_convert_node(key)): _convert_node(value) for key, value in zip(node.keys, node.values, strict=True)
        }
    if isinstance(node, ast.List | ast.Tuple):
        return [*map(_convert_node, node.elts)]
    if isinstance(node, ast.Constant | ast.UnaryOp):
        value = ast.literal_eval(node)
        return value if isinstance(value, str | int | float | None) else repr(value)
    return ast.unparse(node) if node else None
