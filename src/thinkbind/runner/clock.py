"""Moves the wall clock of an agent's processes forward, with libfaketime."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping
from itertools import product
from pathlib import Path

from thinkbind.errors import ThinkbindError

_LIBRARY_NAME = "libfaketimeMT.so.1"  # the thread-safe build
# libfaketime 0.9.10 has two faults that no variable turns off, so processes load a private copy with these strings
# replaced. Each replacement has the same length and applies to the first occurrence.
_LIBRARY_PATCHES = {
    # Its wrapper corrupts absolute monotonic deadlines, so `time.sleep` raises EINVAL in Python 3.11 and later.
    # Renaming the exported symbol leaves the call to libc.
    b"\0clock_nanosleep\0": b"\0CLOCK_nanosleep\0",
    # A killed process leaves a semaphore and shared memory in /dev/shm. With an invalid name, neither is created.
    b"/faketime_sem_": b"/faketime/sem_",
}
_SETTINGS = {
    "FAKETIME_NO_CACHE": "1",  # read the offset on every call
    "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # otherwise timed waits on a monotonic clock return at once
    "FAKETIME_DISABLE_SHM": "1",
    "NO_FAKE_STAT": "1",  # shifted modification times would invalidate bytecode and build caches
}
_CHECK_OFFSET_SECONDS = 86_400
_CHECK_TIMEOUT_SECONDS = 30


def find_clock_problem() -> str | None:
    """Return None if a `Clock` moves a process's time. Otherwise return a sentence with the reason and the remedy."""
    program = "import time; time.sleep(0.001); print(time.time())"
    try:
        with tempfile.TemporaryDirectory(prefix="thinkbind-clock-") as directory:
            clock = Clock(Path(directory))
            clock.advance(_CHECK_OFFSET_SECONDS)
            expected_time = time.time() + _CHECK_OFFSET_SECONDS
            result = subprocess.run(
                [sys.executable, "-I", "-S", "-c", program],
                env=clock.build_environment(os.environ),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_CHECK_TIMEOUT_SECONDS,
                check=False,
            )
    except ThinkbindError as error:
        return str(error)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"cannot test libfaketime: {error}"
    if result.returncode == 0 and float(result.stdout) >= expected_time:
        return None
    cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "the time did not change"
    return f"libfaketime does not work ({cause}); set TMPDIR to a directory without spaces that is not mounted noexec"


class Clock:
    """An offset to the wall clock. Its files are in `directory`, which must be shared with the processes."""

    def __init__(self, directory: Path) -> None:
        """Start with an offset of 0. Raise `ThinkbindError` if libfaketime is not installed."""
        library = _find_library().read_bytes()
        for original, replacement in _LIBRARY_PATCHES.items():
            library = library.replace(original, replacement, 1)
        self._library_path = directory.resolve() / _LIBRARY_NAME
        self._library_path.write_bytes(library)
        self._offset_path = directory.resolve() / "clock-offset"
        self._offset_seconds = 0.0
        self.advance(0)

    def build_environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return `variables` with the settings that make a process and its descendants use this clock."""
        other_variables = {name: value for name, value in variables.items() if not name.startswith("FAKETIME")}
        other_libraries = [
            path for path in variables.get("LD_PRELOAD", "").replace(":", " ").split() if "libfaketime" not in path
        ]
        return {
            **other_variables,
            **_SETTINGS,
            "LD_PRELOAD": ":".join([*other_libraries, str(self._library_path)]),
            "FAKETIME_TIMESTAMP_FILE": str(self._offset_path),
        }

    def advance(self, seconds: float) -> None:
        """Add `seconds` to the wall clock, at once in running processes too. Monotonic clocks are unaffected."""
        self._offset_seconds += seconds
        temporary_path = self._offset_path.with_suffix(".new")
        temporary_path.write_text(f"{self._offset_seconds:+f}\n")
        temporary_path.replace(self._offset_path)  # atomic, so that no process reads an empty file


def _find_library() -> Path:
    """Return the path of libfaketime. Raise `ThinkbindError` if it is not available."""
    if sys.platform != "linux":
        raise ThinkbindError("moving the clock needs Linux; run thinkbind in a Linux virtual machine or in WSL 2")
    prefixes = [Path("/usr"), Path("/usr/local")]
    if program := shutil.which("faketime"):
        prefixes.insert(0, Path(program).resolve().parents[1])
    directories = (f"lib/{sysconfig.get_config_var('MULTIARCH')}/faketime", "lib64/faketime", "lib/faketime", "lib")
    for prefix, directory in product(prefixes, directories):
        if (path := prefix / directory / _LIBRARY_NAME).is_file():
            return path
    raise ThinkbindError("libfaketime is not installed; install it with `sudo apt-get install faketime`")
