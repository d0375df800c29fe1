"""A small version of the capacity benchmark: most conversations are archived between their turns."""

import ast
import subprocess
import sys

from support import ROOT, build_clean_environment

CONVERSATION_COUNT = 400
SCRIPT = f"""
from benchmarks.guard import measure_capacity
counts, idle_mb, peak_mb = measure_capacity({CONVERSATION_COUNT}, edited_turn=6)
print((counts.edits, counts.recoveries, counts.forgotten_blocks, counts.faults, peak_mb - idle_mb))
"""


def test_every_edit_in_concurrent_conversations_is_found_and_recovered_once(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=ROOT, env=build_clean_environment(tmp_path))
    *counts, growth_mb = ast.literal_eval(output.decode())
    assert counts == [CONVERSATION_COUNT, CONVERSATION_COUNT, 0, 0]
    assert growth_mb < 60
