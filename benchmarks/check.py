"""Times `thinkbind check` on generated logs: python benchmarks/check.py [--scale FRACTION] [--only TABLE]"""

import argparse
import base64
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from thinkbind.reports import ReportFormat

URL = "https://api.anthropic.com/v1/messages"
JSON_LOADS_SCRIPT = (
    "import json, sys\nfor path in sys.argv[1:]:\n    for line in open(path, 'rb'):\n        json.loads(line)"
)
CODE_TEMPLATES = (
    'def load_{n}(path: str) -> dict:\n    """Read the settings."""\n',
    '    if not re.match(r"^\\d+\\.\\w+$", name):\n        raise ValueError(f"bad name: {{name!r}}")\n',
    "    total = sum(row.amount * {n} for row in rows if row.account is not None)\n",
    '\tlog.info("request %s took %d ms", request.id, {n})\n',
    "tests/test_billing.py::test_refund_{n} PASSED\n",
    "    return Invoice(customer=customer, lines=lines, number={n})\n",
    "# The cache is rebuilt whenever the schema changes, so stale rows never reach the report.\n",
)
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def encode_json(value: object) -> str:
    """Return `value` as JSON, without escaping non-ASCII characters."""
    return json.dumps(value, ensure_ascii=False)


def generate_code(rng: random.Random, line_count: int) -> str:
    """Return `line_count` random snippets of source code, sometimes followed by a non-ASCII comment."""
    text = "".join(line.format(n=rng.randrange(9999)) for line in rng.choices(CODE_TEMPLATES, k=line_count))
    return text + "# Größe prüfen → 完了\n" * (rng.random() < 0.2)


def generate_conversation(seed: int, turn_count: int, tool_count: int = 12) -> Iterator[tuple[str, str]]:
    """Yield a coding agent's requests and responses. `cache_control` moves to the newest message on each turn."""
    rng = random.Random(seed)
    fixed_rng = random.Random(0)
    definitions = [
        {"name": f"tool_{n}", "description": generate_code(fixed_rng, 6), "input_schema": SCHEMA}
        for n in range(tool_count)
    ]
    head = encode_json(
        {
            "model": "claude-fable-5-1",
            "max_tokens": 8000,
            "system": generate_code(fixed_rng, 5 * tool_count),
            "tools": definitions,
        }
    )
    history = ""
    user_block = {"type": "text", "text": f"Fix bug {seed}."}
    for turn in range(turn_count):
        cached_message = encode_json(
            {"role": "user", "content": [{**user_block, "cache_control": {"type": "ephemeral"}}]}
        )
        signature = base64.b64encode(rng.randbytes(rng.randrange(300, 1200))).decode()
        call = {"type": "tool_use", "id": f"toolu_{seed}_{turn}", "name": "tool_0", "input": {"path": f"m{turn}.py"}}
        reply = {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": signature}, call]}
        response = {"id": f"msg_{seed}_{turn}", "type": "message", "model": "claude-fable-5-1", **reply}
        yield f'{head[:-1]}, "messages": [{history}{cached_message}]}}', encode_json(response)
        history += f"{encode_json({'role': 'user', 'content': [user_block]})}, {encode_json(reply)}, "
        user_block = {
            "type": "tool_result",
            "tool_use_id": call["id"],
            "content": generate_code(rng, rng.randrange(4, 60)),
        }


def generate_conversations(turn_count: int, tool_count: int = 12) -> Iterator[tuple[str, str]]:
    """Yield the exchanges of an endless sequence of conversations."""
    for seed in count():
        yield from generate_conversation(seed, turn_count, tool_count)


def format_json_line(request: str, response: str) -> str:
    """Return an exchange in thinkbind's capture format."""
    return f'{{"request": {request}, "status": 200, "response": {response}}}'


def format_har_entry(request: str, response: str) -> str:
    """Return an exchange as a HAR entry."""
    sent = {"method": "POST", "url": URL, "postData": {"text": request}}
    return encode_json({"request": sent, "response": {"status": 200, "content": {"text": response}}})


def format_cassette_interaction(request: str, response: str) -> str:
    """Return an exchange as an interaction of a YAML cassette."""
    return (
        f"- request:\n    uri: {URL}\n    body: {encode_json(request)}\n  response:\n    body: {encode_json(response)}"
    )


# For each file suffix: the header, the function that formats an exchange, the separator and the footer.
LAYOUTS = {
    "jsonl": ("", format_json_line, "\n", "\n"),
    "json": ("[", format_json_line, ",\n", "]"),
    "har": ('{"log": {"entries": [', format_har_entry, ",\n", "]}}"),
    "yaml": ("interactions:\n", format_cassette_interaction, "\n", "\n"),
}


def write_capture(path: Path, exchanges: Iterable[tuple[str, str]], size: float = float("inf")) -> Path:
    """Write `exchanges` to `path` in the format of its suffix, and return `path`.

    A file ends after about `size` bytes. `.gz` is compressed JSON Lines, and a path without a suffix is a directory.
    """
    if not path.suffix:
        path.mkdir()
        for index, exchange in enumerate(exchanges):
            (path / f"{index}.json").write_text(format_json_line(*exchange), "utf-8")
        return path
    opening, format_exchange, separator, closing = LAYOUTS.get(path.suffix[1:], LAYOUTS["jsonl"])
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file:
        for index, exchange in enumerate(exchanges):
            size -= file.write(((separator if index else opening) + format_exchange(*exchange)).encode())
            if size <= 0:
                break
        file.write(closing.encode())
    return path


class ProcessCost(NamedTuple):
    """The wall time and CPU time in seconds, and the peak resident memory, of one process."""

    wall: float
    cpu: float
    megabytes: float


def measure_process(*arguments: object, expected_status: int = 0) -> ProcessCost:
    """Run Python with `arguments` and return its cost."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected_status:
        raise SystemExit(f"{arguments} did not exit with status {expected_status}")
    unit = 1e6 if sys.platform == "darwin" else 1e3
    return ProcessCost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / unit)


def measure_check(path: Path, *options: object) -> ProcessCost:
    """Run `thinkbind check` on `path` and return its cost."""
    return measure_process("-m", "thinkbind", "check", *options, path)


def print_cost(label: str, cost: ProcessCost) -> None:
    """Print one table row."""
    print(f"{label:<52}{cost.wall:8.2f}{cost.cpu:8.2f}{cost.megabytes:8.0f}", flush=True)


def compare_with_json_loads(label: str, path: Path) -> None:
    """Print the costs of `thinkbind check` and of a `json.loads` loop on `path`, then delete the file."""
    check_cost = measure_check(path, "--jobs", 1)
    loads_cost = measure_process("-c", JSON_LOADS_SCRIPT, path)
    print_cost(f"{label}, {path.stat().st_size / 1e6:.0f} MB", check_cost)
    print_cost(f"  json.loads alone ({loads_cost.cpu / check_cost.cpu:.2f} times our CPU time)", loads_cost)
    path.unlink()


def run_long_conversations(directory: Path, scale: float) -> None:
    """Measure a JSON Lines log of 200-turn conversations, `scale` GB in size."""
    compare_with_json_loads(
        "200-turn conversations", write_capture(directory / "long.jsonl", generate_conversations(200), 1e9 * scale)
    )


def run_streamed_formats(directory: Path, scale: float) -> None:
    """Measure the same conversations as a JSON array and as gzip."""
    for name in ("long.json", "long.gz"):
        print_cost(
            f"200-turn conversations as {name}",
            measure_check(write_capture(directory / name, generate_conversations(200), 1e9 * scale), "--jobs", 1),
        )
        (directory / name).unlink()


def run_short_conversations(directory: Path, scale: float) -> None:
    """Measure a log of 100,000 times `scale` two-turn conversations."""
    conversation_count = int(100_000 * scale)
    exchanges = islice(generate_conversations(2, tool_count=1), 2 * conversation_count)
    compare_with_json_loads(
        f"{conversation_count:,} two-turn conversations", write_capture(directory / "short.jsonl", exchanges)
    )


def run_small_logs(directory: Path, scale: float) -> None:
    """Measure logs of 100 and 1,000 requests in each input format and each report format."""
    for requests in (100, 1000):
        for name in ("log.jsonl", "log.json", "log.gz", "log.har", "log.yaml", "directory"):
            path = write_capture(directory / name, islice(generate_conversations(20), requests))
            print_cost(f"{requests} requests from {name}", measure_check(path))
        for report_format in ReportFormat:
            print_cost(
                f"{requests} requests to {report_format.value}",
                measure_check(directory / "log.jsonl", "--format", report_format.value),
            )
        shutil.rmtree(directory / "directory")


TABLES = {
    "long": run_long_conversations,
    "streamed": run_streamed_formats,
    "short": run_short_conversations,
    "usual": run_small_logs,
}


def main(scale: float = 1.0, only: str | None = None) -> None:
    """Print every table, or the one named by `only`."""
    print(f"{'thinkbind check':<52}{'wall s':>8}{'CPU s':>8}{'MB':>8}")
    with tempfile.TemporaryDirectory() as directory:
        for name in [only] if only else TABLES:
            TABLES[name](Path(directory), scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="fraction of the 1 GB log and the 100,000 conversations"
    )
    parser.add_argument("--only", choices=TABLES)
    main(**vars(parser.parse_args()))
