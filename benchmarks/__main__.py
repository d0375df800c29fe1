"""Reproduces the figures in docs/performance.md:  .venv/bin/python -m benchmarks [NAME...]

The load tests need `wrk` on PATH. They include aimock when its `llmock` command is on PATH too.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

NAMES = sorted({path.stem for path in Path(__file__).parent.glob("[a-z]*.py")} - {"common", "workloads"})

requested = sys.argv[1:] or NAMES
if unknown := set(requested) - set(NAMES):
    sys.exit(f"unknown benchmark {min(unknown)!r}; the benchmarks are: {', '.join(NAMES)}")
print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
for name in requested:
    print(f"\n## {name}\n", flush=True)
    # Use a new process for each benchmark, because a child process inherits its parent's peak memory figure.
    subprocess.run([sys.executable, "-c", f"from benchmarks.{name} import main; main()"], check=True)
