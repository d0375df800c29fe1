"""Builds the bubblewrap command line."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from thinkbind.runner.sandbox.mounts import Mount, needs_user_namespace
from thinkbind.runner.sandbox.seccomp import build_seccomp_filter

# There is no --die-with-parent, which is tied to the calling thread. The supervisor exits at end of file instead.
_NAMESPACE_OPTIONS = "--unshare-pid --unshare-net --unshare-ipc --unshare-uts --unshare-cgroup-try --as-pid-1"
# Root keeps its access to other users' files. These capabilities do not override a read-only mount.
_ROOT_CAPABILITIES = ("CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_CHOWN")
# A setting of the sandbox's network namespace. With 0, port 443 needs no capability.
_PORT_SETTING = "/proc/sys/net/ipv4/ip_unprivileged_port_start"


@contextmanager
def build_sandbox_command(
    program: str, mounts: Sequence[Mount], staging_directory: Path
) -> Iterator[tuple[list[str], list[int]]]:
    """Yield the prefix that runs a command in the sandbox, and the file descriptors that it must inherit."""
    descriptors: list[int] = []
    with ExitStack() as stack:

        def pass_data(data: bytes) -> str:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            file.write(data)
            file.seek(0)
            descriptors.append(file.fileno())
            return str(file.fileno())

        options = [*_NAMESPACE_OPTIONS.split(), "--new-session", "--cap-drop", "ALL", "--chdir", "/"]
        if needs_user_namespace():
            options.append("--unshare-user")
        else:
            options += [word for capability in _ROOT_CAPABILITIES for word in ("--cap-add", capability)]
        if seccomp_filter := build_seccomp_filter():
            options += ["--seccomp", pass_data(seccomp_filter)]
        options += ["--dev", "/dev", "--ro-bind-try", "/sys", "/sys", "--proc", "/proc"]
        options += ["--file", pass_data(b"0"), _PORT_SETTING]
        if os.geteuid() == 0:  # root can write kernel settings without any capability
            options += ["--remount-ro", "/proc"]
        launcher: list[str] = []
        if os.geteuid() == 0 or not _has_overlay_options(program):  # root owns the devices, so they need protection
            launcher, mounts = _delegate_overlays(mounts, staging_directory / "overlays")
        for mount in mounts:
            options += _format_mount(mount)
        yield [*launcher, program, *options, "--"], descriptors


@cache
def _has_overlay_options(program: str) -> bool:
    return b"--tmp-overlay" in subprocess.run([program, "--help"], capture_output=True, check=False).stdout


def _delegate_overlays(mounts: Sequence[Mount], directory: Path) -> tuple[list[str], list[Mount]]:
    """Return the command that mounts the overlays in `directory`, and `mounts` with bind mounts of them."""
    directory.mkdir()
    sources: list[str] = []
    bind_mounts = list(mounts)
    for index, mount in enumerate(mounts):
        if mount.kind == "overlay":
            bind_mounts[index] = Mount("bind", mount.destination, directory / str(len(sources)))
            sources.append(str(mount.source))
    script = str(Path(__file__).with_name("launcher.py"))
    launcher = [sys.executable, "-I", "-S", script, str(needs_user_namespace()), str(directory), *sources, "--"]
    return launcher, bind_mounts


def _format_mount(mount: Mount) -> list[str]:
    if mount.kind == "overlay":
        return ["--overlay-src", str(mount.source), "--tmp-overlay", str(mount.destination)]
    return [f"--{mount.kind}", *([str(mount.source)] if mount.source else []), str(mount.destination)]
