"""Workspaces: the environments in which `thinkbind probe` starts an agent. Each can be used from its own thread."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import psutil

from thinkbind.errors import ThinkbindError
from thinkbind.runner.process import convert_to_shell_status, create_marker, start_process, terminate_descendants
from thinkbind.runner.supervisor import send_message

# The directories from which the supervisor imports thinkbind and psutil. It skips `site`, which is slow.
SUPERVISOR_IMPORT_PATHS = (str(Path(__file__).parents[2]), str(Path(psutil.__file__).parents[1]))

_SUPERVISOR_PROGRAM = """
import sys
sys.path += {import_paths!a}
from thinkbind.runner.supervisor import serve_requests
serve_requests({ports})
"""
_INTERPRETER_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE")
_STARTUP_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 15
_SIGKILL_STATUS = 137


class WorkspaceProcess(Protocol):
    """A command that was started in a workspace."""

    def wait(self, timeout: float) -> int | None:
        """Return the exit status as a shell reports it, or None if the command still runs after `timeout` seconds."""

    def stop(self) -> None:
        """Terminate the command and all its descendants."""


class Workspace(Protocol):
    """An environment in which commands run and share their files."""

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], stdin: int, output: int
    ) -> WorkspaceProcess:
        """Start `command` in the working directory. Raise `ThinkbindError` if it cannot be executed.

        `stdin` and `output` (for standard output and error) are file descriptors, which the caller closes.
        """

    def append_to_file(self, name: str, text: str) -> bool:
        """Append `text` to the file `name` in the copy of the working directory. Return False if there is no copy."""


class SupervisorError(ThinkbindError):
    """The supervisor did not start. The message is the cause."""


@contextmanager
def open_host_workspace() -> Iterator[Workspace]:
    """Yield a workspace without isolation. All its processes are terminated on exit."""
    with ExitStack() as stack:
        if sys.platform == "win32":
            yield _WindowsWorkspace(stack)
        else:
            yield _HostWorkspace(stack.enter_context(start_supervisor()))


class Supervisor:
    """The connection to a supervisor process. `listeners` maps each requested port to its listening socket."""

    def __init__(self, control: socket.socket, listeners: dict[int, socket.socket], stack: ExitStack) -> None:
        self.listeners = listeners
        self._control = control
        self._stack = stack

    def start_command(
        self, command: Sequence[str], environment: Mapping[str, str], stdin: int, output: int
    ) -> WorkspaceProcess:
        """Start `command` as `Workspace.start` does."""
        request = {"command": list(command), "environment": dict(environment), "directory": str(Path.cwd())}
        return _SupervisedProcess(self._send_request(request, stdin, output))

    def append_text(self, path: Path, text: str) -> None:
        """Append `text` to `path` in the supervisor's file system."""
        self._send_request({"path": str(path), "text": text}).close()

    def _send_request(self, request: dict[str, Any], *descriptors: int) -> "_Channel":
        """Return the channel of `request` after its first reply. Raise `ThinkbindError` if that is an error."""
        local_socket, remote_socket = socket.socketpair()
        channel = _Channel(local_socket)
        self._stack.callback(channel.close)
        with remote_socket, suppress(ConnectionError):
            socket.send_fds(self._control, [b"."], [remote_socket.fileno(), *descriptors])
            remote_socket.close()
            send_message(local_socket, **request)
        reply = channel.wait_for_reply(0, _STARTUP_TIMEOUT_SECONDS)
        if reply is None:
            raise ThinkbindError("the workspace's supervisor process did not reply")
        if "error" in reply:
            raise ThinkbindError(reply["error"])
        return channel


@contextmanager
def start_supervisor(
    wrapper: Sequence[str] = (), ports: Sequence[int] = (), descriptors: Sequence[int] = ()
) -> Iterator[Supervisor]:
    """Start a supervisor under the command `wrapper`, which inherits `descriptors`, and yield the connection to it.

    The supervisor listens on `ports` of its own 127.0.0.1. The caller closes those sockets.
    """
    program = _SUPERVISOR_PROGRAM.format(import_paths=SUPERVISOR_IMPORT_PATHS, ports=list(ports))
    control, remote_control = socket.socketpair()
    with ExitStack() as stack, remote_control:
        stack.enter_context(control)
        log = stack.enter_context(tempfile.TemporaryFile())
        process = start_process(
            [*wrapper, sys.executable, "-I", "-S", "-B", "-c", program],
            {name: os.environ[name] for name in _INTERPRETER_VARIABLES if name in os.environ},
            stdin=remote_control,
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C reaches only thinkbind, and the terminal is not the controlling one
        )
        stack.callback(_stop_supervisor, process, control)
        remote_control.close()
        try:
            listeners = _receive_listeners(control, ports)
        except (OSError, EOFError):
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines()
            raise SupervisorError(lines[-1] if lines else "the supervisor process did not start") from None
        yield Supervisor(control, listeners, stack)


def _receive_listeners(control: socket.socket, ports: Sequence[int]) -> dict[int, socket.socket]:
    """Return the listening socket of each of `ports` when the supervisor is ready. Raise `EOFError` if it exits."""
    control.settimeout(_STARTUP_TIMEOUT_SECONDS)
    listeners = {}
    for port in ports:
        for descriptor in socket.recv_fds(control, 1, 1)[1]:
            os.set_inheritable(descriptor, False)
            listeners[port] = socket.socket(fileno=descriptor)
    if not control.recv(1):
        for listener in listeners.values():
            listener.close()
        raise EOFError
    return listeners


def _stop_supervisor(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    with suppress(OSError):
        control.shutdown(socket.SHUT_WR)
    try:
        process.wait(_STOP_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        for descendant in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
        process.kill()
        process.wait()


class _Channel:
    """The socket of one request. A thread collects the replies, so that any thread can wait for them or close it."""

    def __init__(self, connection: socket.socket) -> None:
        self.is_closed = False
        self._connection = connection
        self._replies: list[dict[str, Any]] = []
        self._changed = threading.Condition()
        threading.Thread(target=self._read_replies, daemon=True).start()

    def wait_for_reply(self, index: int, timeout: float) -> dict[str, Any] | None:
        """Return the reply at `index`, or None after end of file or `timeout` seconds."""
        with self._changed:
            self._changed.wait_for(
                lambda: len(self._replies) > index or self.is_closed, min(timeout, threading.TIMEOUT_MAX)
            )
            return self._replies[index] if len(self._replies) > index else None

    def close(self) -> None:
        """Send end of file, and wait until the handler has exited."""
        with self._changed:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)
            self._changed.wait_for(lambda: self.is_closed, _STOP_TIMEOUT_SECONDS)
            self._connection.close()

    def _read_replies(self) -> None:
        with suppress(OSError), self._connection.makefile("rb") as lines:
            for line in lines:
                with self._changed:
                    self._replies.append(json.loads(line))
                    self._changed.notify_all()
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()


class _SupervisedProcess:
    def __init__(self, channel: _Channel) -> None:
        self._channel = channel

    def wait(self, timeout: float) -> int | None:
        was_closed = self._channel.is_closed
        if reply := self._channel.wait_for_reply(1, timeout):
            return int(reply["status"])
        if was_closed:  # the handler was killed before it could report the status
            return _SIGKILL_STATUS
        return self.wait(0) if self._channel.is_closed else None

    def stop(self) -> None:
        self._channel.close()


class _HostWorkspace:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], stdin: int, output: int
    ) -> WorkspaceProcess:
        return self._supervisor.start_command(command, environment, stdin, output)

    def append_to_file(self, name: str, text: str) -> bool:
        return False


class _WindowsWorkspace:
    """Starts commands as direct children, because the supervisor needs `fork` and descriptor passing."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], stdin: int, output: int
    ) -> WorkspaceProcess:
        process = _ChildProcess(command, environment, stdin, output)
        self._stack.callback(process.stop)
        return process

    def append_to_file(self, name: str, text: str) -> bool:
        return False


class _ChildProcess:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], stdin: int, output: int) -> None:
        self._marker = create_marker()
        variables = {**environment, self._marker: "1"}
        self._child = start_process(command, variables, stdin=stdin, stdout=output, stderr=output)

    def wait(self, timeout: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return convert_to_shell_status(self._child.wait(timeout))
        return None

    def stop(self) -> None:
        other_children = [child for child in psutil.Process().children() if child.pid != self._child.pid]
        terminate_descendants(self._marker, other_children)
