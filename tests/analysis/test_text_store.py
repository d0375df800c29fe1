"""The text store in a file, and on a full disk."""

import random
import subprocess
import sys

from thinkbind.analysis.text_store import SpooledTextStore

PROGRAM = """
import resource
from thinkbind import ThinkbindError
from thinkbind.analysis.text_store import SpooledTextStore

resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    SpooledTextStore().put(bytes(2**24))
except ThinkbindError as error:
    print(error)
"""


def test_a_failed_write_names_the_temporary_directory(tmp_path):
    command = [sys.executable, "-B", "-c", PROGRAM]
    process = subprocess.run(command, env={"TMPDIR": str(tmp_path)}, capture_output=True, text=True)
    assert process.stdout.startswith(f"cannot write a temporary file in {tmp_path}: File too large")
    assert not process.stderr


def test_every_text_is_read_back_while_more_are_stored():
    rng = random.Random(0)
    store = SpooledTextStore(first_offset=2**42, max_memory_bytes=50_000)
    texts = {}
    for _ in range(500):
        text = rng.randbytes(rng.choice([1, 100, 3000, 2**14, 20_000]))
        texts[store.put(text)] = text
        for span in [*rng.sample(list(texts), 1), *list(texts)[-20:]]:
            assert store.read_bytes(span) == texts[span]
