"""The single-writer lock between processes, with and without the POSIX-only modules."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import build_clean_environment

WRITER = Path(__file__).with_name("journal_writer.py")


@pytest.mark.parametrize("options", [[], ["--no-posix"]], ids=["posix", "no-posix"])
def test_second_writer_is_refused_until_the_first_is_killed(url, tmp_path, options):
    @contextmanager
    def start_writer(path):
        command = [sys.executable, WRITER, url, path, *options]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=build_clean_environment(tmp_path), text=True, **pipes) as process:
            yield process

    journal_path = tmp_path / "chat.jsonl"
    symlink = tmp_path / "alias.jsonl"
    symlink.symlink_to(journal_path)
    with start_writer(journal_path) as first:
        assert first.stdout.readline() == "2\n"
        with start_writer(symlink) as second:
            assert "another writer has this conversation open" in second.stdout.readline()
        first.kill()
    with start_writer(symlink) as third:
        assert third.stdout.readline() == "5\n"  # two turns and the instruction
    assert third.returncode == 0
    assert "hunter2" not in journal_path.read_text()
    assert [path.name for path in tmp_path.glob("chat*")] == ["chat.jsonl"]
