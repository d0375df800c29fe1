"""Runs scripts in the test process, which has imported the SDK already; a new interpreter takes seconds to do so."""

import json
import os
import runpy
import subprocess
import sys
from unittest import mock

import anthropic
import pytest
from support import THINKBIND, build_clean_environment

# The command under `thinkbind run`. It prints its environment, and exits with the status that it reads.
STUB_COMMAND = (
    "import json, os, sys; os.write(2, json.dumps(dict(os.environ)).encode() + b'\\n'); sys.exit(int(input()))"
)


def run_script(script, directory, environment):
    """Run `script` as `__main__` in `directory`, with exactly the variables in `environment`."""
    with mock.patch.dict(os.environ, environment, clear=True), pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        runpy.run_path(str(script), run_name="__main__")


def run_in_process(directory, scripts, *options):
    """Emulate `thinkbind run OPTIONS -- python SCRIPT && python SCRIPT...`, and return the completed process."""
    command = [*THINKBIND, "run", *options, "--", sys.executable, "-S", "-c", STUB_COMMAND]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command, cwd=directory, env=build_clean_environment(directory), text=True, **pipes
    ) as process:
        environment = json.loads(next(line for line in process.stderr if line.startswith("{")))
        status = "1\n"
        try:
            for script in scripts:
                run_script(script, directory, environment)
            status = "0\n"
        except anthropic.BadRequestError:
            pass  # a broken agent exits with status 1
        finally:
            output = process.communicate(status, timeout=60)
    return subprocess.CompletedProcess(command, process.returncode, *output)
