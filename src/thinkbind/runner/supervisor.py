"""The process that starts a workspace's commands. In a sandbox it is PID 1.

Its standard input is a Unix socket to thinkbind. For each request, thinkbind sends a new socket (the channel) over it,
with the descriptors that the request needs. The supervisor forks a handler, which exchanges JSON lines on the channel.

End of file is the only instruction to stop: on a channel it terminates that command's processes, and on standard
input it ends the supervisor. The kernel closes both when thinkbind dies, so cleanup also follows SIGKILL.
"""

import ctypes
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from thinkbind.errors import ThinkbindError
from thinkbind.runner.process import (
    adopt_orphans,
    convert_to_shell_status,
    create_marker,
    start_process,
    terminate_descendants,
)

_PR_SET_DUMPABLE = 4
_REAP_TIMEOUT_SECONDS = 1


def send_message(channel: socket.socket, **fields: Any) -> None:
    """Write `fields` to `channel` as one line of JSON."""
    channel.sendall(json.dumps(fields).encode() + b"\n")


def serve_requests(ports: Sequence[int]) -> None:
    """Send thinkbind a listening socket for each of `ports`, then handle its requests until end of file."""
    control = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps handlers and orphans
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 receives only the signals that it handles
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # commands cannot open its descriptors through /proc
    for port in ports:
        with socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN) as listener:
            socket.send_fds(control, [b"."], [listener.fileno()])
    control.sendall(b".")
    while descriptors := socket.recv_fds(control, 1, 3)[1]:
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _handle_request(*descriptors)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _handle_request(channel_descriptor: int, *descriptors: int) -> None:
    channel = socket.socket(fileno=channel_descriptor)
    request = json.loads(channel.makefile("rb").readline())
    try:
        if "command" in request:
            _monitor_command(channel, *descriptors, **request)
        else:
            _append_text(Path(request["path"]), request["text"])
            send_message(channel)
    except ThinkbindError as error:
        send_message(channel, error=str(error))


def _monitor_command(
    channel: socket.socket,
    *descriptors: int,
    command: Sequence[str],
    environment: Mapping[str, str],
    directory: str,
) -> None:
    """Start `command`, report its exit status, and terminate its descendants at end of file on `channel`."""
    stdin, output = descriptors
    marker = create_marker()
    adopt_orphans()
    child = start_process(
        command,
        {**environment, marker: "1"},
        cwd=directory,
        stdin=stdin,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    reaper = threading.Thread(target=_reap_children, args=(child.pid, channel))
    try:
        os.close(stdin)
        os.close(output)
        send_message(channel)
        reaper.start()
        channel.recv(1)
    finally:
        terminate_descendants(marker, [])
    reaper.join(_REAP_TIMEOUT_SECONDS)


def _reap_children(command_pid: int, channel: socket.socket) -> None:
    """Reap children until none is left, and report the exit status of `command_pid` on `channel`."""
    with suppress(ChildProcessError):
        while True:
            pid, wait_status = os.wait()
            if pid == command_pid:
                with suppress(OSError):
                    send_message(channel, status=convert_to_shell_status(os.waitstatus_to_exitcode(wait_status)))


def _append_text(path: Path, text: str) -> None:
    """Append `text` to `path`. A read-only file, or a symbolic link to one, is first replaced by a copy."""
    try:
        if path.is_file() and not os.access(path, os.W_OK):
            content = path.read_bytes()
            path.unlink()
            path.write_bytes(content)
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ThinkbindError(f"cannot append to {path} in the sandbox: {error.strerror}") from None
