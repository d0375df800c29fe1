"""Runs in the agent's Python, which may be an old one. Appends each line to a trace file when it first runs.

thinkbind copies this file to a directory at the start of `PYTHONPATH`. The trace file is beside that copy.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_DIRECTORY = os.path.dirname(__file__)  # noqa: PTH120 (importing pathlib would change what the agent has loaded)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)  # noqa: PTH120
_OPTIMIZED_FLAG = 1  # a function has it; a module and a class body do not
# Libraries that edit no history. Tracing them would only cost time and add noise.
_IGNORED_PACKAGES = frozenset(
    "aiohttp annotated_types anyio attr boto3 botocore certifi click dateutil docstring_parser google grpc h11 h2 "  # noqa: SIM905
    "httpcore httpcore2 httpx httpx2 idna importlib_metadata jinja2 jmespath jsonschema markdown_it numpy "
    "opentelemetry pandas pluggy pydantic pydantic_core pygments referencing requests rich sqlalchemy tenacity "
    "tiktoken torch typing_extensions.py typing_inspection urllib3 wrapt yaml".split()
)


def _is_traced(path: str) -> bool:
    parts = path.replace("\\", "/").split("/")
    for index, part in enumerate(parts[:-1]):
        if part in ("site-packages", "dist-packages"):
            is_sdk_plumbing = parts[index + 1] in ("anthropic", "openai") and "tools" not in parts[index + 2 :]
            return parts[index + 1] not in _IGNORED_PACKAGES and not is_sdk_plumbing
    return not path.startswith(("<", _STANDARD_LIBRARY + os.sep, _DIRECTORY))


def _start_tracing() -> None:
    descriptor = os.open(f"{_DIRECTORY}/trace", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    tracers: dict[str, Any] = {}  # by path; None for a file that is not traced

    def create_line_tracer(path: str) -> Any:
        seen_lines = set()

        def trace_line(frame: FrameType, event: str, argument: object) -> Any:
            if frame.f_lineno not in seen_lines and event == "line":
                seen_lines.add(frame.f_lineno)
                record = f"{frame.f_lineno}\t{frame.f_code.co_name}\t{path}\n"
                try:  # noqa: SIM105 (the agent may have closed the descriptor, and must not notice)
                    os.write(descriptor, os.fsencode(record))
                except OSError:
                    pass
            return trace_line

        return trace_line

    def trace_call(frame: FrameType, event: str, argument: object) -> Any:
        path = frame.f_code.co_filename
        if path not in tracers:
            tracers[path] = create_line_tracer(os.path.abspath(path)) if _is_traced(path) else None  # noqa: PTH100
        tracer = tracers[path]
        if tracer and not frame.f_code.co_flags & _OPTIMIZED_FLAG and frame.f_globals.get("__name__") != "__main__":
            return None
        return tracer

    threading.settrace(trace_call)
    sys.settrace(trace_call)


def _run_shadowed_module() -> None:
    """Run the `sitecustomize` that Python would have imported without this one."""
    other_paths = [path for path in sys.path if path != _DIRECTORY]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", other_paths)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start_tracing()
    _run_shadowed_module()
