"""Report files are private and complete, and a failed write names its destination."""

import resource
import stat
import subprocess
from functools import partial
from pathlib import Path

import pytest
from support import ScriptedConversation

requires_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")


@pytest.fixture
def capture(conversation, tmp_path):
    (tmp_path / "agent.jsonl").write_text(conversation.run_turns("thinking,text", "thinking,text").format_capture())
    return "agent.jsonl"


def limit_file_size(size_bytes):
    """Return a `preexec_fn` after which a write past `size_bytes` fails, as on a full disk."""
    return partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size_bytes, size_bytes))


@pytest.mark.parametrize("name", ["new.json", "old.json", "link.json"])
def test_report_file_has_mode_0600(cli, capture, tmp_path, name):
    (tmp_path / "old.json").write_text("earlier")
    (tmp_path / "old.json").chmod(0o644)
    (tmp_path / "link.json").symlink_to("old.json")
    assert cli("check", "--format", "json", "--output", name, capture).returncode == 0
    assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600
    assert '"outcome": "clean"' in (tmp_path / name).read_text()
    assert (tmp_path / "link.json").is_symlink()


def test_failed_command_leaves_no_report_file(cli, tmp_path):
    assert cli("run", "--output", "report.txt", "--", "./mistyped-command").returncode not in (0, 1)
    assert not (tmp_path / "report.txt").exists()


def test_failed_write_keeps_the_earlier_report_and_prints_the_verdict(cli, capture, tmp_path):
    (tmp_path / "report.html").write_text("earlier")
    result = cli("check", "--format", "html", "--output", "report.html", capture, preexec_fn=limit_file_size(1000))
    assert (result.returncode, result.stderr) == (2, "thinkbind: cannot write report.html: File too large\n")
    assert "no edit in 1 conversation" in result.stdout
    assert (tmp_path / "report.html").read_text() == "earlier"
    assert not list(tmp_path.glob(".thinkbind-*"))


def test_report_can_be_written_to_a_stream(cli, capture):
    assert '"outcome": "clean"' in cli("check", "--format", "json", "--output", "/dev/stderr", capture).stderr


@requires_full_device
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["explain", "tail_kept"], ["--help"], ["keys", "rotate"]])
def test_full_standard_output_is_named(cli, arguments, unbuffered):
    with Path("/dev/full").open("w") as full:
        options = {"capture_output": False, "stdout": full, "stderr": subprocess.PIPE}
        result = cli(*arguments, env={"PYTHONUNBUFFERED": unbuffered}, **options)
    assert (result.returncode, result.stderr) == (2, "thinkbind: standard output: No space left on device\n")


def test_full_temporary_directory_is_named(cli, url, tmp_path):
    logs = (ScriptedConversation(url, system=f"{index} " * 200_000).run_turns("thinking,text") for index in range(24))
    (tmp_path / "large.jsonl").write_text("".join(conversation.format_capture() for conversation in logs))
    result = cli("check", "large.jsonl", env={"TMPDIR": str(tmp_path)}, preexec_fn=limit_file_size(2**20))
    assert result.returncode == 2
    assert result.stderr.startswith(f"thinkbind: cannot write a temporary file in {tmp_path}: File too large")
    assert result.stderr.count("\n") == 1
