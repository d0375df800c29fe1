import gc
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from thinkbind.cli import app


@pytest.fixture
def check(tmp_path, monkeypatch):
    """A function that saves a log and runs `thinkbind check` on it in this process. Strings are saved verbatim."""
    monkeypatch.chdir(tmp_path)

    def run_check(log, *options, name="agent.jsonl"):
        Path(name).write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in log))
        return CliRunner().invoke(app, ["check", *options, name], catch_exceptions=False)

    yield run_check
    gc.enable()  # `check` disables it for the rest of its process
