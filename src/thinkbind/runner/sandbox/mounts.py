"""Plans the sandbox's file system.

A read-only bind mount does not block a Unix socket or a FIFO. An overlay does, because it has its own inodes, so every
host directory is shown through an overlay. In a user namespace, the kernel refuses an overlay of a directory that
contains a mount point. Such a directory is rebuilt entry by entry, without its sockets, FIFOs and devices.
"""

import os
import re
import shutil
import stat
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from thinkbind.errors import ThinkbindError
from thinkbind.runner.workspace import SUPERVISOR_IMPORT_PATHS

TEMPORARY_DIRECTORY = Path("/run/tmp")

_MAX_COPY_BYTES = 256 * 2**20
_MAX_COPIED_FILE_BYTES = 16 * 2**20  # a larger file is mounted read-only
_MAX_COPIED_OUTSIDE_FILE_BYTES = 256 * 2**10  # the same limit outside the working directory
_MAX_TEMPORARY_ENTRIES = 200  # in a rebuilt /tmp, because each needs a mount
_MAX_SCANNED_ENTRIES = 20_000
_CAP_SYS_ADMIN = 21
_ROOT = Path("/")
_RUNTIME_DIRECTORY = Path("/run")
_HOST_TEMPORARY_DIRECTORIES = (Path("/tmp"), Path("/var/tmp"))
_KERNEL_DIRECTORIES = (Path("/proc"), Path("/sys"), Path("/dev"))
_CONTAINER_DIRECTORIES = tuple(Path("/var/lib", name) for name in ("docker", "containerd", "containers", "kubelet"))
_DEPENDENCY_DIRECTORY_NAMES = {".git", ".hg", ".svn", ".jj", ".venv", ".tox", ".nox", "node_modules", "site-packages"}
# These cannot hold a usable socket or FIFO, and overlayfs refuses some of them.
_BIND_MOUNTED_TYPES = {"vfat", "msdos", "exfat", "iso9660", "squashfs", "erofs"}
# Other types (FUSE, automounts, network and pseudo file systems) can hang or fail, so they appear only where needed.
_LOCAL_TYPES = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay", "virtiofs"}


class Mount(NamedTuple):
    """One step that builds the file system. Each `kind` except "overlay" is the name of a bubblewrap option."""

    kind: Literal["overlay", "bind", "ro-bind", "ro-bind-try", "symlink", "dir", "tmpfs", "remount-ro"]
    destination: Path
    source: Path | None = None


def needs_user_namespace() -> bool:
    """Return whether this process lacks the privilege to create the other namespaces directly."""
    capabilities = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))[0]
    return os.geteuid() != 0 or not int(capabilities, 16) >> _CAP_SYS_ADMIN & 1


def plan_mounts(staging_directory: Path, host_names: Sequence[str], shared_directories: Sequence[Path]) -> list[Mount]:
    """Return the steps that build the file system. Files that must be copied are written to `staging_directory`."""
    planner = _MountPlanner(staging_directory)
    planner.add_host_directories()
    mounts = planner.mounts
    if host_names:
        hosts_file = Path("/etc/hosts").resolve()
        entries = "".join(f"127.0.0.1 {name}\n" for name in ("localhost", *host_names))
        (staging_directory / "hosts").write_text(entries + _read_other_hosts(hosts_file, host_names))
        mounts.append(Mount("ro-bind", hosts_file, staging_directory / "hosts"))
    mounts += [Mount("bind", path, path) for path in (path.resolve(strict=True) for path in shared_directories)]
    return mounts + [Mount("remount-ro", directory) for directory in planner.read_only_directories]


def _read_other_hosts(hosts_file: Path, host_names: Sequence[str]) -> str:
    """Return the lines of `hosts_file` that have none of `host_names`."""
    lines = hosts_file.read_text(errors="replace").splitlines(keepends=True) if hosts_file.exists() else []
    return "".join(line for line in lines if set(host_names).isdisjoint(line.split()))


class _MountPlanner:
    """Collects `mounts`, and the `read_only_directories` to remount after all mount points have been created."""

    def __init__(self, staging_directory: Path) -> None:
        self.mounts: list[Mount] = []
        self.read_only_directories: list[Path] = []
        self._staging_directory = staging_directory.resolve()
        self._copied_bytes = 0
        self._mount_types = _read_mount_types()
        self._working_directory = Path.cwd()
        self._writable_directories = _list_writable_directories()
        self._search_paths = _list_search_paths()
        self._required_paths = {*self._writable_directories, *(path.resolve() for path in self._search_paths)}
        self._rebuilt_directories = {_ROOT, *(parent for path in self._mount_types for parent in path.parents)}
        if needs_user_namespace():
            self._rebuilt_directories |= _find_unmapped_directories(self._working_directory)

    def add_host_directories(self) -> None:
        """Add the host's directories: first the read-only ones, then the writable ones on top of them."""
        self.mounts.append(Mount("tmpfs", _RUNTIME_DIRECTORY))
        self.mounts.append(Mount("tmpfs", TEMPORARY_DIRECTORY))
        is_root_writable = self._working_directory == _ROOT
        self._add_entries(_ROOT, None, is_root_writable)
        if not is_root_writable:
            self.read_only_directories.append(_ROOT)
        self._add_runtime_paths()
        for directory in self._writable_directories:
            self._add_directory(directory, None, is_writable=True)

    def _add_runtime_paths(self) -> None:
        """Add the search paths that are in the otherwise empty /run and /dev/shm, as with NixOS and fnm."""
        added_paths = list(self._writable_directories)
        for path in self._search_paths:
            if path.is_relative_to(_RUNTIME_DIRECTORY) or path.is_relative_to("/dev/shm"):
                link = next((parent for parent in (*reversed(path.parents), path) if parent.is_symlink()), None)
                if not any(map(path.is_relative_to, added_paths)):
                    added_paths.append(link or path)
                    self._add_entry(link or path, None, is_writable=False)

    def _add_directory(self, directory: Path, parent_copy: Path | None, is_writable: bool) -> None:
        """Add `directory`. `parent_copy` is the copy of its parent, if that was rebuilt as a writable directory."""
        mount_point = next((path for path in (directory, *directory.parents) if path in self._mount_types), _ROOT)
        can_overlay = self._mount_types.get(mount_point) not in _BIND_MOUNTED_TYPES
        if not os.access(directory, os.X_OK):
            self.mounts.append(Mount("dir", directory))
        elif directory not in self._rebuilt_directories and can_overlay:
            self.mounts.append(Mount("overlay", directory, directory))
            if not is_writable:
                self.read_only_directories.append(directory)
        elif is_writable and directory.name not in _DEPENDENCY_DIRECTORY_NAMES:
            copy = parent_copy / directory.name if parent_copy else self._staging_directory / f"copy{len(self.mounts)}"
            copy.mkdir()
            if not parent_copy:
                self.mounts.append(Mount("bind", directory, copy))
            self._add_entries(directory, copy, is_writable)
        elif directory in self._rebuilt_directories:
            self.mounts.append(Mount("dir", directory))
            self._add_entries(directory, None, is_writable)
        else:
            self.mounts.append(Mount("ro-bind", directory, directory))

    def _add_entries(self, directory: Path, copy: Path | None, is_writable: bool) -> None:
        try:
            paths = sorted(directory.iterdir())
        except OSError:  # a directory without read permission can still be traversed
            ancestors = {parent for path in self._required_paths for parent in (path, *path.parents)}
            paths = sorted(path for path in ancestors - {_ROOT} if path.parent == directory)
        if directory in _HOST_TEMPORARY_DIRECTORIES:
            paths.sort(key=_get_change_time, reverse=True)
            paths[_MAX_TEMPORARY_ENTRIES:] = filter(self._is_required, paths[_MAX_TEMPORARY_ENTRIES:])
        for path in paths:
            if path not in self._writable_directories and not self._is_excluded(path):
                with suppress(FileNotFoundError, PermissionError):
                    self._add_entry(path, copy, is_writable)

    def _add_entry(self, path: Path, parent_copy: Path | None, is_writable: bool) -> None:
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            self._add_directory(path, parent_copy, is_writable)
        elif stat.S_ISLNK(status.st_mode):
            if parent_copy:
                (parent_copy / path.name).symlink_to(path.readlink())
            else:
                self.mounts.append(Mount("symlink", path, path.readlink()))
        elif stat.S_ISREG(status.st_mode):
            if parent_copy and status.st_size <= self._get_file_size_limit(path):
                self._copy_file(path, parent_copy, status.st_size)
            else:
                self.mounts.append(Mount("ro-bind-try", path, path))

    def _get_file_size_limit(self, path: Path) -> int:
        is_project_file = path.is_relative_to(self._working_directory)
        return _MAX_COPIED_FILE_BYTES if is_project_file else _MAX_COPIED_OUTSIDE_FILE_BYTES

    def _copy_file(self, path: Path, directory: Path, size_bytes: int) -> None:
        self._copied_bytes += size_bytes
        if self._copied_bytes > _MAX_COPY_BYTES:
            raise ThinkbindError(
                f"the sandbox must copy {path.parent} (it has a mount point, or files of another user or group), and "
                f"the copies exceed {_MAX_COPY_BYTES // 2**20} MiB; move large files out of it, or change their owner"
            )
        shutil.copy2(path, directory)

    def _is_excluded(self, path: Path) -> bool:
        if path in (*_KERNEL_DIRECTORIES, *_CONTAINER_DIRECTORIES, _RUNTIME_DIRECTORY):
            return True
        if path.parent == self._staging_directory.parent and path.name.startswith("thinkbind-"):
            return not self._is_required(path)  # other sandboxes delete these at any time
        mount_type = self._mount_types.get(path)
        return not (mount_type is None or mount_type in _LOCAL_TYPES | _BIND_MOUNTED_TYPES or self._is_required(path))

    def _is_required(self, path: Path) -> bool:
        """Return whether `path` is in the working directory, or is a required path or its ancestor."""
        return path.is_relative_to(self._working_directory) or any(
            required_path.is_relative_to(path) for required_path in self._required_paths
        )


def _get_change_time(path: Path) -> float:
    try:
        return path.lstat().st_ctime
    except OSError:
        return 0


def _read_mount_types() -> dict[Path, str]:
    """Return the file system type of each mount point."""
    mount_types = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        path = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), fields[4])
        mount_types[Path(os.fsdecode(path))] = fields[fields.index(b"-") + 1].decode()
    return mount_types


def _list_writable_directories() -> list[Path]:
    """Return the directories that get a copy-on-write view, each after its ancestors."""
    names = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")
    paths = [".", "~", *map(str, _HOST_TEMPORARY_DIRECTORIES), *map(os.environ.get, names)]
    directories = {Path(os.path.expanduser(path)).resolve() for path in paths if path}  # noqa: PTH111
    return sorted(path for path in directories - {_ROOT, _RUNTIME_DIRECTORY} if os.path.isdir(path))  # noqa: PTH112


def _list_search_paths() -> list[Path]:
    """Return the directories that hold programs and modules, each after its ancestors."""
    paths = [sys.prefix, sys.base_prefix, *SUPERVISOR_IMPORT_PATHS]
    for name in ("PATH", "PYTHONPATH", "NODE_PATH", "VIRTUAL_ENV"):
        paths += os.environ.get(name, "").split(os.pathsep)
    return sorted({Path(os.path.abspath(path)) for path in paths if os.path.isdir(path)})  # noqa: PTH100, PTH112


def _find_unmapped_directories(root: Path) -> set[Path]:
    """Return the directories of `root` that must be copied, because they contain files of another user or group.

    A user namespace maps only one user and one group, and overlayfs cannot write a file with other IDs.
    """
    directories: set[Path] = set()
    own_ids = (os.geteuid(), os.getegid())
    for path, status in islice(_scan_project(root), _MAX_SCANNED_ENTRIES):
        if (status.st_uid, status.st_gid) != own_ids and os.access(path, os.W_OK):
            directories.update(root / parent for parent in Path(path).relative_to(root).parents)
    return directories


def _scan_project(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the path and status of the entries below `root`, breadth first, without dependency directories."""
    pending_directories = deque([str(root)])
    device = root.stat().st_dev
    while pending_directories:
        with suppress(OSError), os.scandir(pending_directories.popleft()) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                yield entry.path, status
                is_local_directory = stat.S_ISDIR(status.st_mode) and status.st_dev == device
                if is_local_directory and entry.name not in _DEPENDENCY_DIRECTORY_NAMES:
                    pending_directories.append(entry.path)
