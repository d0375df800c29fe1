"""Runs a command with thinkbind's terminal, signals and standard input, then terminates all its descendants."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import psutil

from thinkbind.errors import ThinkbindError
from thinkbind.runner.signals import handle_signals

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 3
_PR_SET_CHILD_SUBREAPER = 36
_FORWARDED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


class CommandResult(NamedTuple):
    """The result of a command."""

    status: int  # as a shell reports it: 128 + N after signal N
    stop_reason: str | None  # the reason why thinkbind stopped the command, or None


def run_command(
    command: Sequence[str],
    environment: Mapping[str, str],
    get_stop_reason: Callable[[float], str | None],
    redirects_stdout: bool,
    terminates_descendants: bool = True,
) -> CommandResult:
    """Run `command` until it exits or `get_stop_reason` returns a reason, then by default terminate its descendants.

    `get_stop_reason` is polled with the elapsed seconds. If `redirects_stdout` is true, the command's standard output
    is redirected to standard error.
    """
    marker = create_marker()
    # A shell that exec'd thinkbind may have left children, such as the `tee` of `> >(tee log)`.
    preexisting_children = psutil.Process().children()
    start_time = time.monotonic()
    stop_reason = None
    if terminates_descendants:
        adopt_orphans()
    with _catch_signals() as pending_signals, _restore_terminal_on_exit():
        child = start_process(command, {**environment, marker: "1"}, stdout=2 if redirects_stdout else None)
        try:
            while child.poll() is None and not (stop_reason := get_stop_reason(time.monotonic() - start_time)):
                while pending_signals:
                    child.send_signal(pending_signals.pop(0))
                _reap_orphans(child.pid)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
        finally:
            if terminates_descendants:
                terminate_descendants(marker, preexisting_children)
            elif child.poll() is None:
                child.terminate()
    return CommandResult(convert_to_shell_status(child.wait()), stop_reason)


def create_marker() -> str:
    """Return a unique variable name. Descendants inherit it, which identifies them after their parent has exited."""
    return f"THINKBIND_RUN_{os.urandom(8).hex().upper()}"


def convert_to_shell_status(return_code: int) -> int:
    """Return `return_code` as a shell reports it: 128 + N after signal N."""
    return 128 - return_code if return_code < 0 else return_code


def start_process(command: Sequence[str], environment: Mapping[str, str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start `command` with the `Popen` arguments in `options`. Raise `ThinkbindError` if it cannot be executed."""
    try:
        return subprocess.Popen(command, env=environment, **options)
    except OSError as error:
        cause = "command not found" if isinstance(error, FileNotFoundError) else error.strerror
        raise ThinkbindError(f"cannot run {command[0]}: {cause}") from None


def adopt_orphans() -> None:
    """Become a subreaper on Linux, so that a daemon stays a descendant even if it has cleared its environment."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _reap_orphans(child_pid: int) -> None:
    """Reap exited orphans, but not `child_pid`. Otherwise an agent that waits for its daemon to exit would hang."""
    if sys.platform == "linux":
        with suppress(ChildProcessError):
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            while (exited := os.waitid(os.P_ALL, 0, flags)) and exited.si_pid != child_pid:
                os.waitpid(exited.si_pid, 0)


@contextmanager
def _catch_signals() -> Iterator[list[int]]:
    """Yield a list that collects the signals to forward."""
    pending_signals: list[int] = []

    def queue_signal(number: int) -> None:
        # The terminal sends Ctrl-C and Ctrl-\ to the command too. Forwarding them would look like a second key press.
        if signal.Signals(number).name not in ("SIGINT", "SIGQUIT") or not _is_foreground_job():
            pending_signals.append(number)

    with handle_signals(_FORWARDED_SIGNALS, queue_signal):
        yield pending_signals


def _is_foreground_job() -> bool:
    """Return whether this process is in the foreground process group of its terminal."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def _restore_terminal_on_exit() -> Iterator[None]:
    """Restore the terminal's settings on exit, since a stopped full-screen agent leaves it in raw mode."""
    if sys.platform == "win32" or not os.isatty(0) or not _is_foreground_job():
        yield
        return
    import termios

    settings = termios.tcgetattr(0)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, settings)


def _list_descendants(marker: str, preexisting_children: list[psutil.Process]) -> list[psutil.Process]:
    """Return the live processes of the command: new children, those with the variable `marker`, and their children."""
    current_process = psutil.Process()
    start_time = current_process.create_time()
    children = set(current_process.children()).difference(preexisting_children)
    descendants: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process in children or (process.create_time() >= start_time and marker in process.environ()):
                descendants.update((process, *process.children(recursive=True)))
    return [process for process in descendants if _is_alive(process)]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def terminate_descendants(marker: str, preexisting_children: list[psutil.Process]) -> None:
    """Send SIGTERM to the command's processes, and SIGKILL to those that are alive after the grace period."""
    remaining: list[psutil.Process] = []
    for stop_process in (psutil.Process.terminate, psutil.Process.kill):
        if not (remaining := list({*remaining, *_list_descendants(marker, preexisting_children)})):
            return
        for process in remaining:
            with suppress(psutil.Error):
                stop_process(process)
        deadline = time.monotonic() + _GRACE_SECONDS
        while (remaining := list(filter(_is_alive, remaining))) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
