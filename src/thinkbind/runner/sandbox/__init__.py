"""A workspace that bubblewrap isolates from the host's files, sockets and processes. See docs/sandbox.md.

`mounts` plans the file system, `bubblewrap` builds the command that runs the supervisor in it, and `forwarder` relays
the connections of the forwarded ports.
"""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from thinkbind.errors import ThinkbindError
from thinkbind.runner.sandbox.bubblewrap import build_sandbox_command
from thinkbind.runner.sandbox.forwarder import PortForwarder
from thinkbind.runner.sandbox.mounts import TEMPORARY_DIRECTORY, plan_mounts
from thinkbind.runner.workspace import Supervisor, SupervisorError, Workspace, WorkspaceProcess, start_supervisor

_HTTPS_PORT = 443
# Each kernel setting that forbids user namespaces: its name, the value that forbids them, and one that allows them.
_NAMESPACE_SETTINGS = (
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "15000"),
)


def find_sandbox_problem() -> str | None:
    """Open a sandbox, and return None if that works. Otherwise return a sentence with the reason and the remedy."""
    try:
        with open_sandbox({_HTTPS_PORT: _HTTPS_PORT}):  # no command runs, so nothing connects to the port
            return None
    except ThinkbindError as error:
        return str(error)


@contextmanager
def open_sandbox(
    forwarded_ports: Mapping[int, int], host_names: Sequence[str] = (), shared_directories: Sequence[Path] = ()
) -> Iterator[Workspace]:
    """Yield an isolated workspace. On exit, terminate its processes, deliver their requests and discard their files.

    `forwarded_ports` maps ports of the sandbox's 127.0.0.1 to ports of the host's. `host_names` resolve to 127.0.0.1.
    `shared_directories` are writable at the same path, and are not isolated.
    """
    program = _find_bubblewrap()
    with ExitStack() as stack:
        forwarder = PortForwarder()
        stack.callback(forwarder.close)
        try:
            supervisor = _start_sandbox(stack, program, list(forwarded_ports), host_names, shared_directories)
        except SupervisorError as error:
            raise ThinkbindError(f"the sandbox cannot start ({error}); {_suggest_remedy()}") from None
        except OSError as error:
            raise ThinkbindError(f"cannot prepare the sandbox: {error}") from None
        for port, listener in supervisor.listeners.items():
            forwarder.forward_port(listener, forwarded_ports[port])
        yield _Sandbox(supervisor)


def _start_sandbox(
    stack: ExitStack, program: str, ports: Sequence[int], host_names: Sequence[str], shared_directories: Sequence[Path]
) -> Supervisor:
    """Start a supervisor under bubblewrap, and register its cleanup with `stack`."""
    while True:
        staging_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="thinkbind-sandbox-")))
        mounts = plan_mounts(staging_directory, host_names, shared_directories)
        try:
            with build_sandbox_command(program, mounts, staging_directory) as (command, descriptors):
                return stack.enter_context(start_supervisor(command, ports, descriptors))
        except SupervisorError:
            # Plan again only if another process deleted a directory between planning and mounting.
            if all(mount.destination.exists() for mount in mounts if mount.kind == "overlay"):
                raise


class _Sandbox:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], stdin: int, output: int
    ) -> WorkspaceProcess:
        variables = {**environment, "TMPDIR": str(TEMPORARY_DIRECTORY)}
        return self._supervisor.start_command(command, variables, stdin, output)

    def append_to_file(self, name: str, text: str) -> bool:
        self._supervisor.append_text(Path.cwd() / name, text)
        return True


def _find_bubblewrap() -> str:
    """Return the path of `bwrap`. Raise `ThinkbindError` if it is not available."""
    if sys.platform != "linux":
        raise ThinkbindError("the sandbox needs Linux; run thinkbind in a Linux virtual machine or in WSL 2")
    if program := shutil.which("bwrap"):
        return program
    raise ThinkbindError("bubblewrap is not installed; install it with `sudo apt-get install bubblewrap`")


def _suggest_remedy() -> str:
    """Return how to allow the namespaces and mounts that the sandbox needs."""
    for name, forbidding_value, allowing_value in _NAMESPACE_SETTINGS:
        path = Path("/proc/sys", *name.split("."))
        if path.exists() and path.read_text().strip() == forbidding_value:
            restriction = "AppArmor" if "apparmor" in name else "the kernel"
            return f"{restriction} restricts user namespaces, so run `sudo sysctl -w {name}={allowing_value}`"
    return "it needs Linux 5.11 or later with user namespaces and overlayfs, and a container needs `--privileged`"
