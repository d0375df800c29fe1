"""A script that makes the mounts for which bubblewrap has no option: read-only devices, and overlays before 0.11.

usage: launcher.py NEEDS_USER_NAMESPACE DIRECTORY SOURCE... -- COMMAND...

In a new mount namespace, it protects the devices, mounts an overlay of the Nth SOURCE on DIRECTORY/N, and executes
COMMAND. It imports only the standard library.
"""

import ctypes
import os
import sys
from pathlib import Path

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_REMOUNT = 0x20
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_DEVICE_NAMES = ("null", "zero", "full", "random", "urandom", "tty")  # those that `bwrap --dev` takes from the host


def _call_libc(description: str, function_name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function_name)(*arguments) != 0:
        sys.exit(f"cannot {description}: {os.strerror(ctypes.get_errno())}")


def _enter_user_namespace() -> None:
    user_id = os.geteuid()
    group_id = os.getegid()
    _call_libc("create a user namespace", "unshare", _CLONE_NEWUSER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user_id} {user_id} 1")
    Path("/proc/self/gid_map").write_text(f"{group_id} {group_id} 1")


def _enter_mount_namespace() -> None:
    _call_libc("create a mount namespace", "unshare", _CLONE_NEWNS)
    _call_libc("make mounts private", "mount", None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None)


def _protect_devices() -> None:
    """Mount the shared devices read-only. They stay usable, but root cannot change their mode or owner."""
    for name in _DEVICE_NAMES:
        path = f"/dev/{name}".encode()
        locked_flags = os.statvfs(path).f_flag & 0b1110  # nosuid, nodev and noexec
        for flags in (_MS_BIND, _MS_BIND | _MS_REMOUNT | os.ST_RDONLY | locked_flags):
            _call_libc(f"mount /dev/{name} read-only", "mount", path, path, None, ctypes.c_ulong(flags), None)


def _mount_overlays(directory: str, sources: list[str]) -> None:
    _call_libc("mount a tmpfs", "mount", b"tmpfs", os.fsencode(directory), b"tmpfs", ctypes.c_ulong(0), None)
    os.chdir(directory)
    for index, source in enumerate(sources):
        for name in (f"{index}", f"upper{index}", f"work{index}"):
            Path(name).mkdir(0o755)
        Path(f"lower{index}").symlink_to(source)  # so that `source` needs no escaping
        options = f"lowerdir=lower{index},upperdir=upper{index},workdir=work{index},userxattr".encode()
        arguments = (b"overlay", b"%d" % index, b"overlay", ctypes.c_ulong(0), options)
        _call_libc(f"mount an overlay of {source}", "mount", *arguments)


if __name__ == "__main__":
    separator_index = sys.argv.index("--")
    if sys.argv[1] == "True":
        _enter_user_namespace()
    _enter_mount_namespace()
    _protect_devices()
    _mount_overlays(sys.argv[2], sys.argv[3:separator_index])
    os.execv(sys.argv[separator_index + 1], sys.argv[separator_index + 1 :])
