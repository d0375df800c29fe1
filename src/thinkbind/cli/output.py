"""Writes reports to standard output or to a file."""

import errno
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from thinkbind.errors import ThinkbindError
from thinkbind.reports import ReportFormat, render_report

if TYPE_CHECKING:
    from thinkbind.analysis.records import ExchangeGroup
    from thinkbind.analysis.report import Report

_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
# A writable file cannot be replaced if its directory is read-only or sticky, or if the file is a mount point.
_IRREPLACEABLE_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


class StandardOutput:
    """Wraps `sys.stdout`, so that a failed write raises an `OSError` whose `filename` is "standard output"."""

    def __init__(self, stream: IO[Any]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._stream, name)
        return StandardOutput(attribute) if name == "buffer" else attribute

    def write(self, data: str | bytes) -> int:
        """Write `data` to the stream."""
        with self._name_errors():
            return self._stream.write(data)

    def flush(self) -> None:
        """Flush the stream."""
        with self._name_errors():
            self._stream.flush()

    def discard_buffer(self) -> None:
        """Redirect the stream to the null device, so that the interpreter's final flush cannot fail."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    @contextmanager
    def _name_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = "standard output"
            raise


def check_writable(output: Path | None, other_paths: Sequence[Path | None] = ()) -> None:
    """Raise `ThinkbindError` if `output` is not writable, or is one of the command's `other_paths`.

    Call this before the command's work, so that a wrong path loses no result. It leaves `output` as it is.
    """
    if output is None:
        return
    with _convert_write_errors(output):
        target = Path(os.path.realpath(output))
        if any(path and Path(os.path.realpath(path)) == target for path in other_paths):
            raise ThinkbindError(f"cannot write {output}: this command uses that file for something else")
        if not output.exists():
            target.touch(0o600, exist_ok=False)
            target.unlink()
        elif not output.is_fifo():  # closing a pipe would end its reader's input
            output.open("a").close()


def write_report(
    report: "Report",
    report_format: ReportFormat = ReportFormat.text,
    output: Path | None = None,
    conversations: Sequence["ExchangeGroup"] = (),
) -> None:
    """Print `report` in `report_format`. With `output`, write that format to the file, and print the text format."""
    if output is None:
        _print_report(report, report_format, conversations)
        return
    data = render_report(report, report_format, conversations).encode()
    try:
        with _convert_write_errors(output):
            _write_private_file(output, data)
    finally:
        _print_report(report, ReportFormat.text)


def write_stdout(text: str, encoding: str | None = None) -> None:
    """Write `text` to standard output in `encoding` (by default the stream's), escaping unencodable characters."""
    sys.stdout.flush()
    unwritten = memoryview(text.encode(encoding or sys.stdout.encoding, "backslashreplace"))
    while unwritten:  # an unbuffered stream may take only a part
        unwritten = unwritten[sys.stdout.buffer.write(unwritten) :]
    sys.stdout.flush()


def _print_report(report: "Report", report_format: ReportFormat, conversations: Sequence["ExchangeGroup"] = ()) -> None:
    from thinkbind.reports.text import add_colors

    text = render_report(report, report_format, conversations)
    if report_format is ReportFormat.text and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        text = add_colors(text)
    write_stdout(text, None if report_format is ReportFormat.text else "utf-8")


@contextmanager
def _convert_write_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `ThinkbindError` that names `path`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ThinkbindError(f"cannot write {path}: {error.strerror}") from None


def _write_private_file(path: Path, data: bytes) -> None:
    """Write `data` to `path`. A regular file gets mode 0600, and is replaced atomically where that is possible."""
    is_stream = str(path).startswith(_DESCRIPTOR_PATHS) or (path.exists() and not path.is_file())
    if not is_stream:
        try:
            _replace_file(Path(os.path.realpath(path)), data)
            return
        except OSError as error:
            if error.errno not in _IRREPLACEABLE_ERRNOS or not path.exists():
                raise
        path.chmod(stat.S_IRUSR | stat.S_IWUSR)
    path.write_bytes(data)


def _replace_file(path: Path, data: bytes) -> None:
    """Write `data` to a temporary file with mode 0600, and rename that to `path`."""
    import tempfile

    descriptor, name = tempfile.mkstemp(prefix=".thinkbind-", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
