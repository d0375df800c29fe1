import re

import pytest
from client.in_process import run_in_process
from support import ROOT

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/conversation.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=["sync", "tools", "async"])
def test_example_runs_and_keeps_its_thinking(tmp_path, example):
    (tmp_path / "agent.py").write_text(example)
    process = run_in_process(tmp_path, ["agent.py"], "--call", "run_tests")
    assert process.returncode == 0, process.stdout + process.stderr
