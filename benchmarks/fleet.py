"""Times `thinkbind check` on a fleet's log: python -m benchmarks.fleet [--conversations N] [--directory LOGS]

The log has many short conversations of 20 teams, scattered over 12 files. A quarter of the teams have a bug. The blocks
of each reply are random, so only the shortest conversations of a team share a structure.
"""

import argparse
import base64
import json
import os
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.check import JSON_LOADS_SCRIPT, SCHEMA, ProcessCost, generate_code, measure_process, print_cost
from benchmarks.common import ROUND_COUNT

FILE_COUNT = 12
TEAM_COUNT = 20
MODEL = "claude-fable-5-1"
TOOL_NAMES = ("read", "search", "edit")


def generate_reply(rng: random.Random) -> list[dict[str, Any]]:
    """Return the content of a reply: usually thinking, sometimes text, and up to three tool calls."""
    signature = base64.b64encode(rng.randbytes(rng.randrange(300, 1200))).decode()
    content: list[dict[str, Any]] = [{"type": "thinking", "thinking": "", "signature": signature}] * (
        rng.random() < 0.8
    )
    call_count = rng.choice((0, 1, 1, 1, 2, 3))
    if not call_count or rng.random() < 0.4:
        content.append({"type": "text", "text": generate_code(rng, 2), "citations": None})
    for _ in range(call_count):
        call_id = f"toolu_{rng.randbytes(10).hex()}"
        content.append({"type": "tool_use", "id": call_id, "name": rng.choice(TOOL_NAMES), "input": {"path": "a.py"}})
    return content


def generate_lines(number: int) -> Iterator[str]:
    """Yield the records of conversation `number`, which has 2 to 9 requests."""
    rng = random.Random(number)
    team = number % TEAM_COUNT
    team_rng = random.Random(-team)
    prompt = f"You work for team {chr(97 + team) * 3}. {generate_code(team_rng, 15)}"
    tools = [{"name": name, "description": generate_code(team_rng, 3), "input_schema": SCHEMA} for name in TOOL_NAMES]
    messages = [{"role": "user", "content": [{"type": "text", "text": f"Fix bug {number}."}]}]
    for turn in range(rng.randrange(2, 10)):
        system = prompt + f"Step {turn}." * (team < TEAM_COUNT // 4)
        request = {"model": MODEL, "max_tokens": 8000, "system": system, "tools": tools, "messages": messages}
        content = generate_reply(rng)
        usage = {"input_tokens": 900 + 400 * turn, "output_tokens": rng.randrange(100, 900)}
        response = {"id": f"msg_{number}_{turn}", "type": "message", "model": MODEL, "content": content, "usage": usage}
        labels = {"timestamp": 1_800_000_000 + number + turn, "team": f"team-{team}", "status": 200}
        yield json.dumps({**labels, "request": request, "response": response}) + "\n"
        results = [
            {"type": "tool_result", "tool_use_id": block["id"], "content": generate_code(rng, rng.randrange(1, 15))}
            for block in content
            if block["type"] == "tool_use"
        ]
        answer = results or [{"type": "text", "text": generate_code(rng, 1)}]
        messages += [{"role": "assistant", "content": content}, {"role": "user", "content": answer}]


def write_log(directory: Path, conversation_count: int) -> None:
    """Write each record to a random file in `directory`."""
    rng = random.Random(0)
    with ExitStack() as stack:
        paths = (directory / f"{index}.jsonl" for index in range(FILE_COUNT))
        files = [stack.enter_context(path.open("w", encoding="utf-8")) for path in paths]
        for number in range(conversation_count):
            for line in generate_lines(number):
                rng.choice(files).write(line)


def measure_log(directory: Path) -> None:
    """Print the cost of a `json.loads` loop on the files in `directory`, and of a check with 1 job and with all.

    The commands take turns, and each figure is the median of `ROUND_COUNT` rounds.
    """
    paths = sorted(directory.iterdir())
    megabytes = sum(path.stat().st_size for path in paths) / 1e6
    print(f"{f'{megabytes:.0f} MB in {len(paths)} files':<52}{'wall s':>8}{'CPU s':>8}{'MB':>8}")
    loads_costs = []
    check_costs: dict[int, list[ProcessCost]] = {1: [], os.cpu_count() or 1: []}
    for _ in range(ROUND_COUNT):
        for jobs, costs in check_costs.items():
            loads_costs.append(measure_process("-c", JSON_LOADS_SCRIPT, *paths))
            arguments = ("-m", "thinkbind", "check", "--group-by", "team", "--jobs", jobs, directory)
            costs.append(measure_process(*arguments, expected_status=1))
    loads_cost = compute_median_cost(loads_costs)
    print_cost("json.loads alone", loads_cost)
    for jobs, costs in check_costs.items():
        cost = compute_median_cost(costs)
        print_cost(
            f"--jobs {jobs}: {cost.cpu / loads_cost.cpu:.1f} times its CPU, {megabytes / cost.wall:.0f} MB/s", cost
        )


def compute_median_cost(costs: list[ProcessCost]) -> ProcessCost:
    """Return the median of each field of `costs`."""
    return ProcessCost(*map(median, zip(*costs, strict=True)))


def main(conversations: int = 5000, directory: Path | None = None) -> None:
    """Measure the JSON Lines files in `directory`, or else a generated log."""
    if directory:
        measure_log(directory)
        return
    with tempfile.TemporaryDirectory() as name:
        write_log(Path(name), conversations)
        measure_log(Path(name))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=5000)
    parser.add_argument("--directory", type=Path, help="measure these JSON Lines files, which must have a bug")
    main(**vars(parser.parse_args()))
