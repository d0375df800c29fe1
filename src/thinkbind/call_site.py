"""Finds the line of the user's code that sent a request."""

import asyncio
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

_LIBRARY_DIRECTORIES = (Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("scripts")), Path(__file__).parent)
_PACKAGE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
_HTTP_CLIENT_MODULES = ("anthropic.", "httpx", "httpcore", "http.client", "urllib3.", "aiohttp.client")


def list_frames(frame: FrameType) -> list[FrameType]:
    """Return `frame` and its callers, innermost first."""
    return [outer_frame for outer_frame, _ in traceback.walk_stack(frame)]


def find_call_site(stack: Iterable[FrameType]) -> str | None:
    """Return the first non-library frame of `stack`, formatted as `agent.py:12 in ask`, or None.

    `stack` must start with the innermost frame.
    """
    for frame in stack:
        path = Path(frame.f_code.co_filename)
        if not _is_library(path):
            display_path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            return f"{display_path}:{frame.f_lineno} in {frame.f_code.co_name}"
    return None


def find_blocked_call_site() -> str | None:
    """Return the call site that is blocked in an HTTP client, or None unless there is exactly one.

    This is for a server that runs in a thread of the client's process.
    """
    call_sites = {find_call_site(stack) for stack in _iter_other_stacks() if any(map(_is_http_client, stack))}
    return call_sites.pop() if len(call_sites) == 1 else None


def _is_library(path: Path) -> bool:
    return (
        path.name.startswith("<")
        or bool(_PACKAGE_DIRECTORY_NAMES & set(path.parts))
        or any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))
    )


def _is_http_client(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_HTTP_CLIENT_MODULES)


def _iter_other_stacks() -> Iterator[list[FrameType]]:
    """Yield the stacks of the other threads, and of the suspended tasks in their event loops."""
    stacks = [
        list_frames(top_frame)
        for thread_id, top_frame in sys._current_frames().items()
        if thread_id != threading.get_ident()
    ]
    for stack in stacks:
        yield stack
        for frame in stack:
            if frame.f_code is asyncio.BaseEventLoop.run_forever.__code__ and (loop := frame.f_locals.get("self")):
                yield from (_list_coroutine_frames(task.get_coro()) for task in asyncio.all_tasks(loop))


def _list_coroutine_frames(coroutine: object) -> list[FrameType]:
    """Return the frames of the await chain of `coroutine`, innermost first, or none if it awaits no coroutine."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None)
    return frames[::-1] if len(frames) > 1 else []
