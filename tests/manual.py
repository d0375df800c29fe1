"""Helpers that extract the examples from the documentation and run them in a shell."""

import os
import re
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from support import ROOT, build_clean_environment

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "examples/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def list_code_blocks(page, language):
    """Return the contents of the fenced code blocks of `language` in `page`."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


def list_commands(script):
    """Split `script` into commands, without comments. An indented line continues the previous command."""
    return [command for command in re.split(r"\n+(?=\S)", script.strip()) if not command.startswith("#")]


def find_example(page, substring):
    """Return the only `sh` block of `page` that contains `substring`."""
    matches = [block for block in list_code_blocks(page, "sh") if substring in block]
    assert len(matches) == 1, f"{page} has {len(matches)} examples with {substring!r}"
    return matches[0]


def parametrize_example(page, substring):
    """Return a mark that passes that example to a test as `script`. test_manual.py counts it as covered."""
    return pytest.mark.parametrize("script", [find_example(page, substring)], ids=[page])


def apply_replacements(script, replacements):
    """Return `script` with `replacements` applied.

    Fails if a key is absent or a URL is not on loopback, so that a reworded example cannot reach a real host.
    """
    for old, new in replacements.items():
        assert old in script, old
        script = script.replace(old, str(new))
    assert set(re.findall(r"://(?:[^/@\s]*@)?([\w.-]+)", script)) <= {"127.0.0.1"}, script
    return script


@contextmanager
def start_shell(script, home, **env):
    """Start `script` in bash and yield the process. On exit, terminate its whole process group."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(
        ["bash", "-c", script], cwd=home, env=build_clean_environment(home, **env), **options
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.communicate(timeout=60)  # the pipe stays open until the last descendant has exited


class CommandResult(NamedTuple):
    """The exit status and the combined stdout and stderr of one command."""

    status: int
    output: str


def run_script(script, home, **env):
    """Run the commands of `script` in one shell, and return a `CommandResult` for each."""
    with tempfile.TemporaryDirectory() as output_directory:
        steps = [
            f"{{ {command}\n}} >{output_directory}/{index} 2>&1; echo $?"
            for index, command in enumerate(list_commands(script))
        ]
        with start_shell("\n".join(steps), home, **env) as process:
            process.wait(600)
            statuses = [int(process.stdout.readline()) for _ in steps]
        results = [
            CommandResult(status, Path(output_directory, str(index)).read_text("utf-8"))
            for index, status in enumerate(statuses)
        ]
    print(*(result.output for result in results), sep="")  # pytest shows it if the test fails
    return results


def list_exit_statuses(results):
    """Return the exit status of each of `results`."""
    return [result.status for result in results]
