"""The report does not depend on the partitions, the number of jobs, the order of lines or the split over files."""

import gzip
import json
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext

import psutil
import pytest
from log_encoders import ENCODERS, make_exchanges
from random_logs import LOG_KINDS, MODEL, encode_records, generate_log, scatter_records

import thinkbind
from thinkbind.binding.models import load_rules
from thinkbind.captures.sources import list_input_files
from thinkbind.checker import check_files, partitions, shards

PAUSING_PROGRAM = """
import contextlib, sys, threading
from thinkbind.binding.models import load_rules
from thinkbind.checker import check_files

@contextlib.contextmanager
def pause_before_analysis(phase, total):
    if phase == "analyze":
        print("paused", flush=True)
        sys.stdin.read()
    yield lambda amount: None

if sys.argv[2] == "spawned":  # a process with threads cannot be forked safely
    threading.Thread(target=threading.Event().wait, daemon=True).start()
check_files(sys.argv[1:2], load_rules(), jobs=2, track_progress=pause_before_analysis)
"""


def check_in_partitions(monkeypatch, request_count, path, **options):
    monkeypatch.setattr(partitions, "PARTITION_REQUEST_COUNT", request_count)
    return thinkbind.check(path, group_by="team", **options)


def get_layout(kind):
    """Return the arguments of `scatter_records`. A scrubbed signature identifies a block only within its file."""
    return {"file_count": 40, "by_session": True} if kind == "scrubbed" else {}


def summarize_verdicts(report):
    """Return the parts of `report` that name no file, line or request index."""
    findings = Counter(
        (finding.cause, finding.severity, finding.fingerprint, finding.owner, finding.blocks, finding.block)
        for finding in report.findings
    )
    return report.outcome, report.requests, report.conversations, report.blocks, report.retention, findings


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", LOG_KINDS)
def test_the_smallest_partitions_give_the_report_of_one_ledger(tmp_path, monkeypatch, kind, seed):
    directory = scatter_records(generate_log(seed, kind), tmp_path / "log", seed, **get_layout(kind))
    options = {"assume_thinking": kind == "no_thinking"}
    expected = check_in_partitions(monkeypatch, 10**9, directory, **options)
    assert not expected.problems
    report = check_in_partitions(monkeypatch, 1, directory, **options)
    # A client's own summary shares no key with its conversation, so it is counted only within a partition.
    assert report.coverage.compaction <= expected.coverage.compaction
    report.coverage.compaction = expected.coverage.compaction
    assert report == expected


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", LOG_KINDS)
def test_verdicts_do_not_depend_on_the_order_or_the_files(tmp_path, monkeypatch, kind, seed):
    records = generate_log(seed, kind, has_common_texts=False)
    layout = get_layout(kind)
    options = {"assume_thinking": kind == "no_thinking"}
    path = tmp_path / "first"
    if layout:
        scatter_records(records, path, seed + 1, **layout)
    else:
        path.write_bytes(encode_records(records))
    expected = check_in_partitions(monkeypatch, 10**9, path, **options)
    directory = scatter_records(records, tmp_path / "second", seed, **layout)
    scattered = check_in_partitions(monkeypatch, 20, directory, **options)
    assert expected.outcome == ("nothing_checked" if kind == "no_signatures" else "edit")
    assert summarize_verdicts(scattered) == summarize_verdicts(expected)


@pytest.mark.parametrize("options", [{}, {"no_content": True}, {"assume_thinking": True}])
def test_several_jobs_give_the_report_of_one(tmp_path, monkeypatch, options):
    for seed, kind in enumerate(LOG_KINDS):
        scatter_records(generate_log(seed, kind, conversation_count=10), tmp_path / kind, seed)
    (tmp_path / "notes.txt").write_text("Notes")
    expected = check_in_partitions(monkeypatch, 30, tmp_path, jobs=1, **options)
    assert len(expected.bugs) > 5
    assert check_in_partitions(monkeypatch, 30, tmp_path, jobs=3, **options) == expected


@pytest.mark.parametrize("irregular_kind", ["full", "batches"])
def test_large_files_that_are_interleaved_give_the_report_of_a_sequential_read(tmp_path, monkeypatch, irregular_kind):
    records = [record | {"padding": "x" * 4000} for record in generate_log(0, conversation_count=300)]
    contents = [encode_records(records[number::4]) for number in range(4)]
    contents[1] += b"not JSON\n" + encode_records(generate_log(1, irregular_kind, conversation_count=10))
    for number, content in enumerate(contents):
        assert len(content) > 2**21
        (tmp_path / f"pod-{number}.jsonl").write_bytes(gzip.compress(content, 0) if number == 2 else content)
    (tmp_path / "pod-1.txt").write_text("Notes")
    reports = [thinkbind.check(tmp_path, jobs=jobs) for jobs in (1, 2)]
    monkeypatch.setattr(shards, "_MIN_INTERLEAVED_BYTES", 2**40)
    expected = thinkbind.check(tmp_path, jobs=1)
    assert [problem.line for problem in expected.problems] == [len(records[1::4]) + 1]
    assert reports == [expected, expected]


def test_only_json_lines_and_gzip_files_stay_open_together(tmp_path):
    starts = {
        "a.jsonl": b'{"a',
        "b.gz": b"\x1f\x8b",
        "c.tar.gz": b"\x1f\x8b",
        "d": b"PAR1",
        "e.xz": b"\xfd7zXZ",
        "f": b"[{",
    }
    for name, start in starts.items():
        (tmp_path / name).write_bytes(start + bytes(2**20))
    (task,) = shards.plan_tasks(list_input_files([tmp_path]), None)
    assert [file.path.name for shard in task if shard.is_interleaved for file in shard.files] == ["a.jsonl", "b.gz"]


def test_deep_nesting_in_the_verdict_of_a_response_is_ignored(tmp_path):
    records = generate_log(0, conversation_count=3)
    expected_count = len(records)
    records[0]["response"]["input_transformations"] = [{"type": "NESTED"}]
    nested = b"[" * 490 + str(2**70).encode() + b"]" * 490
    (tmp_path / "log.jsonl").write_bytes(encode_records(records).replace(b'"NESTED"', nested))
    report = thinkbind.check(tmp_path)
    assert (report.requests, report.problems) == (expected_count, [])


def test_a_file_that_several_jobs_share_keeps_its_line_numbers(tmp_path):
    lines = encode_records(generate_log(0)).splitlines(keepends=True)
    lines[150:] = [part for line in lines[150:] for part in (b" \n", line)]
    lines[100:100] = [b"\n", b"\r\n", b"not JSON\n", b'{"level": "info"}\n']
    (tmp_path / "log.jsonl").write_bytes(b"".join(lines)[:-20])
    expected = thinkbind.check(tmp_path / "log.jsonl", jobs=1)
    assert [(problem.line, problem.severity) for problem in expected.problems] == [
        (103, "error"),
        (len(lines), "warning"),
    ]
    assert thinkbind.check(tmp_path / "log.jsonl", jobs=2) == expected


@pytest.mark.parametrize(
    "content",
    [
        encode_records(generate_log(0, "batches")),
        b"".join(line[:-9] + b"\n" + line for line in encode_records(generate_log(0)).splitlines(keepends=True)),
        encode_records([{"level": "info"}] * 5000 + generate_log(0, conversation_count=3)),
    ],
    ids=["batches", "truncated_lines", "other_records"],
)
def test_a_file_whose_ranges_depend_on_each_other_is_read_whole(tmp_path, content):
    (tmp_path / "log.jsonl").write_bytes(content)
    assert thinkbind.check(tmp_path, jobs=2) == thinkbind.check(tmp_path, jobs=1)


def test_every_format_gives_the_same_report_with_several_jobs(tmp_path):
    exchanges = make_exchanges(edit_request=lambda request, turn: request.update(system=f"Day {turn // 4}"))
    for name, encode in ENCODERS.items():
        (tmp_path / name).write_bytes(encode(exchanges))
    assert thinkbind.check(tmp_path, jobs=2) == thinkbind.check(tmp_path, jobs=1)


def test_standard_input_gives_the_report_of_a_file(tmp_path):
    content = encode_records(generate_log(0))
    (tmp_path / "<stdin>").write_bytes(content)
    command = [sys.executable, "-m", "thinkbind", "check", "--format", "json", "--jobs", "2"]
    reports = [
        json.loads(subprocess.run([*command, path], input=content, cwd=tmp_path, capture_output=True).stdout)
        for path in ("-", "<stdin>")
    ]
    assert reports[0] == reports[1]
    assert reports[0]["outcome"] == "edit"


def test_a_script_without_a_main_guard_runs_once_and_leaves_no_files(tmp_path):
    directory = scatter_records(generate_log(0), tmp_path / "log", 0)
    (tmp_path / "scratch").mkdir()
    script = tmp_path / "script.py"
    script.write_text(f"import thinkbind\nprint('start')\nprint(thinkbind.check({str(directory)!r}, jobs=2).outcome)\n")
    process = subprocess.run(
        [sys.executable, script], env={"TMPDIR": str(tmp_path / "scratch")}, capture_output=True, text=True
    )
    assert (process.stdout, process.stderr) == ("start\nedit\n", "")
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("is_worker_killed", [False, True])
@pytest.mark.parametrize("worker_kind", ["forked", "spawned"])
def test_a_killed_process_leaves_no_files_and_no_processes(tmp_path, is_worker_killed, worker_kind):
    directory = scatter_records(generate_log(0), tmp_path / "log", 0)
    scratch_directory = tmp_path / "scratch"
    scratch_directory.mkdir()
    command = [sys.executable, "-c", PAUSING_PROGRAM, directory, worker_kind]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with psutil.Popen(command, env={"TMPDIR": str(scratch_directory)}, text=True, **pipes) as process:
        assert process.stdout.readline() == "paused\n"
        assert list(scratch_directory.glob("*/0"))
        marker = "LokyProcess" if worker_kind == "spawned" else "pause_before_analysis"
        worker = next(child for child in process.children() if marker in " ".join(child.cmdline()))
        (worker if is_worker_killed else process).kill()
        if is_worker_killed:
            worker.wait(timeout=60)
        _, errors = process.communicate(timeout=120)  # the pipes close when the last descendant has ended
    assert ("a worker process was killed" in errors) == is_worker_killed
    assert not list(scratch_directory.iterdir())


def test_a_large_report_quotes_its_first_findings_and_the_samples_of_each_bug(tmp_path, monkeypatch):
    (tmp_path / "log.jsonl").write_bytes(encode_records(generate_log(0, conversation_count=500)))
    report = check_in_partitions(monkeypatch, 200, tmp_path)
    edits = [index for index, finding in enumerate(report.findings) if finding.cause == "system_rerendered"]
    samples = {index for bug in report.bugs for index in bug.samples}
    quoted = [index for index in edits if report.findings[index].after]
    assert quoted == [index for index in edits if index < 100 or index in samples] != edits


@pytest.mark.parametrize("jobs", [0, -1, "2"])
def test_an_invalid_job_count_is_refused(tmp_path, jobs):
    with pytest.raises(thinkbind.ThinkbindError, match="jobs must be a positive integer"):
        thinkbind.check(tmp_path, jobs=jobs)


@pytest.mark.parametrize(("earlier_turn_count", "expected_sizes"), [(0, [11]), (1, [1] * 11)])
def test_a_request_without_a_reply_is_joined_only_with_untraced_blocks_at_its_position(
    tmp_path, monkeypatch, earlier_turn_count, expected_sizes
):
    def build_record(number, reply, turn_count):
        messages = [{"role": "user", "content": f"Question {number}."}]
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Go on."}] * turn_count
        return {"url": "/v1/messages", "request": {"model": MODEL, "system": "Answer.", "messages": messages}}

    replies = ([{"type": "thinking", "thinking": "", "signature": f"signature-{number}"}] for number in range(10))
    records = [build_record(number, reply, 1) for number, reply in enumerate(replies)]
    (tmp_path / "log.jsonl").write_bytes(encode_records([*records, build_record(10, "Yes.", earlier_turn_count)]))
    monkeypatch.setattr(partitions, "PARTITION_REQUEST_COUNT", 1)
    sizes = []
    check_files(
        [tmp_path],
        load_rules(),
        track_progress=lambda phase, total: nullcontext(sizes.append if phase == "analyze" else int),
    )
    assert sizes == expected_sizes
