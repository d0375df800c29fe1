"""No Messages traffic is skipped in silence, and unrelated files raise no false alarm."""

import base64
import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import os
import pickle
import random
import sys
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path

import brotli
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from logs import RULES
from support import make_text_block, make_user_message

from thinkbind.captures.writer import CaptureWriter
from thinkbind.checker import check_files
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Flow, Response
from thinkbind.protocol.routes import Route

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

URL = "https://api.anthropic.com/v1/messages"


def make_conversation(name, systems=("Be brief.",) * 3):
    """Return one exchange for each of the `systems` prompts. Every reply has thinking."""
    exchanges = []
    messages = [make_user_message(f"Plan a trip to {name}.")]
    for turn, system in enumerate(systems):
        thinking = {"type": "thinking", "thinking": "Hm.", "signature": f"c2ln{name}{turn}"}
        content = [thinking, make_text_block(f"Day {turn} in {name}")]
        request = {"model": "claude-fable-5-1", "max_tokens": 9, "system": system, "messages": messages}
        response = {"type": "message", "role": "assistant", "content": content}
        exchanges.append({"request": request, "status": 200, "response": response})
        messages = [*messages, {"role": "assistant", "content": content}, make_user_message("Go on.")]
    return exchanges


CLEAN = make_conversation("Oslo")
EDITED = make_conversation("Rome", ["Be brief.", "Be brief.", "Be kind."])


def encode_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def encode_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def encode_tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def encode_csv(exchange):
    buffer = io.StringIO()
    csv.writer(buffer).writerow([1, json.dumps(exchange["request"])])
    return buffer.getvalue().encode()


def check_directory(directory, files):
    """Write `files` beside a clean log, and return the report on the directory."""
    for name, data in {"app.jsonl": encode_lines(CLEAN), **files}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return check_files([directory], RULES)[0]


def list_skipped_names(report, directory):
    return {name.removeprefix(f"{directory}/") for name in report.skipped_files}


CONTAINERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
    "zlib": zlib.compress,
    "Zstandard": zstd.compress,
    "ZIP": lambda data: encode_zip({"logs/old": data}),
    "tar": lambda data: encode_tar({"README": b"Logs", "logs/old": data}),
    "nested": lambda data: gzip.compress(encode_tar({"a.zip": encode_zip({"old": bz2.compress(data)})})),
}


@pytest.mark.parametrize("name", ["app.jsonl.1", ".hidden/.log", "log", "log.md"])
def test_a_capture_is_read_whatever_its_name(tmp_path, name):
    report = check_directory(tmp_path, {name: encode_lines(EDITED)})
    assert (report.outcome, report.requests, report.problems, report.skipped_files) == ("edit", 6, [], [])


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_are_unpacked(tmp_path, container):
    report = check_directory(tmp_path, {"old": CONTAINERS[container](encode_lines(EDITED))})
    assert (report.outcome, report.requests, report.problems) == ("edit", 6, [])


@pytest.mark.parametrize("padding_bytes", [0, 2**20])
def test_a_brotli_file_is_recognized_by_its_name(tmp_path, padding_bytes):
    padding = random.Random(0).randbytes(padding_bytes).hex()
    log = brotli.compress(encode_lines([{"padding": padding}, *EDITED]), quality=1)
    others = {"app.js.br": brotli.compress(b"alert(1)"), "messages.br": b"Demat"}
    report = check_directory(tmp_path, {"old.log.br": log, **others})
    assert (report.outcome, report.problems) == ("edit", [])
    assert list_skipped_names(report, tmp_path) == set(others)


def test_a_truncated_brotli_file_is_unreadable(tmp_path):
    report = check_directory(tmp_path, {"old.log.br": brotli.compress(encode_lines(CLEAN))[:-20]})
    assert report.exit_status == 2


def test_a_pickle_is_unreadable_only_if_it_holds_thinking(tmp_path):
    report = check_directory(tmp_path, {"old.pkl": pickle.dumps(EDITED), "keys.pkl": pickle.dumps({"signature": "x"})})
    assert [Path(problem.source).name for problem in report.problems] == ["old.pkl"]
    assert report.exit_status == 2


def test_archive_members_are_named_in_the_report(tmp_path, cli):
    archive = encode_zip({"old.jsonl": encode_lines(EDITED), "notes.txt": b"Notes"})
    report = json.loads(cli("check", "--format", "json", "-", input=archive, text=False).stdout)
    assert (report["findings"][0]["source"], report["skipped_files"]) == ("<stdin>!old.jsonl", ["<stdin>!notes.txt"])


@pytest.mark.parametrize(
    ("make_file", "expected_text"),
    [
        (lambda: bz2.compress(b"\0" * 2**20) * 70, "expands more than 200 times"),
        (lambda: encode_zip({str(index): b"\0" * 2**24 for index in range(5)}), "expands more than 200 times"),
        (lambda: encode_zip({"a": CONTAINERS["nested"](gzip.compress(b"text"))}), "nested more than 5"),
        (lambda: encode_tar({"a": encode_lines(CLEAN)[:512], "b": b"text"})[:1024], "damaged or truncated"),
        (lambda: b"7z\xbc\xaf\x27\x1c" + bytes(64), "7z format is not supported"),
    ],
)
def test_a_container_that_cannot_be_searched_is_unreadable(tmp_path, make_file, expected_text):
    report = check_directory(tmp_path, {"old": make_file()})
    assert report.exit_status == 2
    assert expected_text in report.problems[-1].message


# Each encodes one exchange as a line.
UNKNOWN_FORMS = {
    "renamed messages": lambda exchange: encode_lines([{"data": exchange}]).replace(b'"messages"', b'"chat_messages"'),
    "escaped twice": lambda exchange: encode_lines([json.dumps({"log": json.dumps(exchange)})]),
    "base64": lambda exchange: encode_lines([{"data": base64.b64encode(encode_lines([exchange])).decode()}]),
    "text log": lambda exchange: f"12:00:01 DEBUG body={json.dumps(exchange['request'])} took 5 ms\n".encode(),
    "repr": lambda exchange: f"Request({exchange['request']!r})\n".encode(),
    "CSV": encode_csv,
    "UTF-16": lambda exchange: encode_lines([exchange]).decode().encode("utf-16"),
}


@pytest.mark.parametrize("form", UNKNOWN_FORMS)
@pytest.mark.parametrize("turn", [0, 2], ids=["without thinking", "with thinking"])
def test_traffic_in_an_unknown_form_is_located(tmp_path, form, turn):
    report = check_directory(tmp_path, {"export": b"\n\n" + UNKNOWN_FORMS[form](EDITED[turn])})
    [problem] = report.problems
    assert (report.exit_status, problem.source, problem.line) == (2, str(tmp_path / "export"), 3)
    assert "Rome" not in problem.message


def test_traffic_late_in_a_text_log_is_located(tmp_path):
    data = b"12:00:00 INFO the worker is idle\n" * 300_000 + UNKNOWN_FORMS["text log"](EDITED[2])
    assert [problem.line for problem in check_directory(tmp_path, {"app.log": data}).problems] == [300_001]


def test_a_corrupt_cassette_with_binary_bodies_is_unreadable(tmp_path):
    cassette = yaml.safe_dump({"requests": [{"uri": "REDACTED", "body": encode_lines([EDITED[2]["request"]])}]})
    assert check_directory(tmp_path, {"cassette.yaml": cassette.encode()}).exit_status == 2


def test_a_reply_in_an_unknown_envelope_is_unreadable(tmp_path):
    exchange = {**EDITED[0], "response": {"blocks": EDITED[0]["response"]["content"]}}
    assert check_directory(tmp_path, {"other": encode_lines([exchange])}).exit_status == 2


def test_unrelated_files_are_listed_as_skipped(tmp_path):
    example = json.dumps(EDITED[2]["request"])
    files = {
        "README.md": f"# Usage\n\n```json\n{example}\n```\n".encode(),
        "agent.py": f"client.messages.create(**{example})\n".encode(),
        "call": f"#!/bin/sh\ncurl {URL} -d '{example}'\n".encode(),
        "demo.ipynb": json.dumps({"cells": [{"source": [example]}]}, indent=1).encode(),
        "package.json": b'{\n  "name": "app",\n  "dependencies": {"@anthropic-ai/sdk": "1"}\n}\n',
        "tsconfig.json": b'{\n  // a comment\n  "strict": true,\n}\n',
        "config.json": encode_lines([{"url": URL, "model": "claude-fable-5-1"}]),
        "locale.json": encode_lines([{"messages": {"greeting": "Hello"}}]),
        "lint.json": b'[{"filePath": "a.js", "messages": []}]',
        "prompt.yaml": yaml.safe_dump(EDITED[0]["request"]).encode(),
        "access.log": b'12:00 POST /v1/messages 200 claude-fable-5-1\n{"level": "info"}\n',
        "events.jsonl": b'{"level": "info"}\n[1, 2]\n',
        "empty.jsonl": b"",
        "image.png": b"\x89PNG\r\n" + random.Random(0).randbytes(100_000),
        "library.jar": encode_zip({"a.txt": b"text", "b.txt": b"text"}),
    }
    (tmp_path / "dangling").symlink_to("missing")
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "current").symlink_to("app.jsonl")
    os.mkfifo(tmp_path / "pipe")
    report = check_directory(tmp_path, {**files, ".git/log": encode_lines(EDITED)})
    assert (report.exit_status, report.requests, report.problems) == (0, 3, [])
    assert list_skipped_names(report, tmp_path) == {*files, ".git", "dangling", "pipe"}


def test_an_unrelated_file_is_an_error_only_as_the_only_path(tmp_path):
    check_directory(tmp_path, {"notes": b"Notes"})
    assert check_files([tmp_path / "notes"], RULES)[0].exit_status == 2
    assert check_files([tmp_path / "notes", tmp_path / "app.jsonl"], RULES)[0].exit_status == 0


def test_reports_in_the_directory_are_skipped(tmp_path, cli):
    directory = tmp_path / "logs"
    check_directory(directory, {"old": encode_lines(EDITED)})
    formats = ["text", "junit", "html", "github", "json", "json"]
    for name in formats:
        assert cli("check", "--format", name, "--output", str(directory / name), str(directory)).returncode == 1
    report = json.loads((directory / "json").read_text())
    assert (report["problems"], {Path(name).name for name in report["skipped_files"]}) == ([], set(formats))


def test_the_output_file_never_replaces_a_capture(tmp_path, cli):
    directory = tmp_path / "logs"
    check_directory(directory, {})
    result = cli("check", "--output", str(directory / "app.jsonl"), str(directory))
    assert (result.returncode, (directory / "app.jsonl").read_bytes()) == (2, encode_lines(CLEAN))


@pytest.mark.parametrize(("turn", "expected_status"), [(0, 0), (2, 3)], ids=["without thinking", "with thinking"])
@pytest.mark.parametrize("encode", [dict, lambda body: json.dumps(body)[:-1]], ids=["wrong type", "invalid JSON"])
def test_a_refused_malformed_request_matters_if_it_holds_thinking(tmp_path, turn, expected_status, encode):
    record = {"url": URL, "request": encode({**EDITED[turn]["request"], "tools": 5}), "status": 400}
    assert check_directory(tmp_path, {"refused": encode_lines([record])}).exit_status == expected_status


def make_batch_request(exchange, custom_id):
    return {"requests": [{"custom_id": custom_id, "params": exchange["request"]}]}


def make_batch_result(exchange, custom_id):
    return {"custom_id": custom_id, "result": {"type": "succeeded", "message": exchange["response"]}}


def test_batch_files_are_joined_by_custom_id(tmp_path):
    files = {
        "1-results": encode_lines(make_batch_result(item, f"turn-{turn}") for turn, item in enumerate(EDITED)),
        "2-requests": encode_lines(make_batch_request(item, f"turn-{turn}") for turn, item in enumerate(EDITED)),
    }
    report = check_directory(tmp_path, files)
    assert (report.outcome, report.blocks.issued, report.notes, report.skipped_files) == ("edit", 6, [], [])


def test_batch_calls_that_reuse_a_custom_id_are_joined_by_batch_id(tmp_path):
    records = []
    for turn, exchange in enumerate(make_conversation("Rome")):
        creation = {"request": make_batch_request(exchange, "only"), "response": {"id": f"msgbatch_{turn}"}}
        results = encode_lines([make_batch_result(exchange, "only")]).decode()
        records.insert(0, {"url": f"{URL}/batches/msgbatch_{turn}/results", "method": "GET", "response": results})
        records.append({"url": f"{URL}/batches?beta=true", **creation})
    report = check_directory(tmp_path, {"calls": encode_lines(records)})
    assert (report.exit_status, report.blocks.issued, report.blocks.sent_back, report.notes) == (0, 6, 4, [])


def test_a_batch_result_without_its_request_rules_out_a_pass(tmp_path):
    report = check_directory(tmp_path, {"results": encode_lines([make_batch_result(EDITED[2], "only")])})
    assert report.exit_status == 3
    assert "results:1" in report.notes[0]


def replace_request(exchange, **fields):
    return {**exchange, "request": {**exchange["request"], **fields}}


RECORD_CORRUPTIONS = [
    *UNKNOWN_FORMS.values(),
    lambda exchange: encode_lines([replace_request(exchange, tools=5)]),
    lambda exchange: encode_lines([{**replace_request(exchange, tools=5), "status": 400}]),
    lambda exchange: encode_lines([{"url": URL, "request": repr(exchange["request"])[:-2], "status": 400}]),
    lambda exchange: encode_lines([replace_request(exchange, messages=repr(exchange["request"]["messages"]))]),
    lambda exchange: encode_lines([exchange]).replace(b'"messages"', b'"history"'),
    lambda exchange: encode_lines([exchange]).replace(b"Go on", b"\xff"),
    lambda exchange: encode_lines([exchange])[1:],
]


@st.composite
def draw_corrupt_file(draw):
    """Return a log of a clean conversation, in which a request with thinking or the whole file is unreadable."""
    exchanges = make_conversation("Rome")
    lines = [encode_lines([exchange]) for exchange in exchanges]
    container = draw(st.sampled_from(list(CONTAINERS)))
    corruption = draw(st.sampled_from(["record", "truncated record", "file", "container"]))
    if corruption == "record":
        index = draw(st.sampled_from([1, 2]))
        lines[index] = draw(st.sampled_from(RECORD_CORRUPTIONS))(exchanges[index])
    elif corruption == "truncated record":  # not the last line, which is only a warning
        lines[1] = lines[1][: draw(st.integers(1, len(lines[1]) - 2))] + b"\n"
    elif corruption == "file":
        lines = [*map(draw(st.sampled_from(list(UNKNOWN_FORMS.values()))), exchanges)]
    else:
        data = CONTAINERS[draw(st.sampled_from(sorted(CONTAINERS.keys() - {"gzip", "tar"})))](b"".join(lines))
        return data[: draw(st.integers(10, len(data) - 1))]
    return CONTAINERS[container](b"".join(lines)) if draw(st.booleans()) else b"".join(lines)


@settings(max_examples=300, deadline=None)
@given(draw_corrupt_file(), st.sampled_from(["other.jsonl", "app.log.1", ".cache/data"]))
def test_unreadable_thinking_never_exits_with_status_0(data, name):
    with tempfile.TemporaryDirectory() as directory:
        assert check_directory(Path(directory), {name: data}).exit_status != 0


def record_exchange(writer, exchange, **fields):
    fields = {"raw_body": json.dumps(exchange["request"]).encode(), **fields}
    writer.response(Flow(route=Route(), response=Response(exchange["status"], exchange["response"]), **fields))


def test_the_user_profile_is_recorded_as_a_digest_and_compared(tmp_path):
    writer = CaptureWriter(tmp_path / "log")
    for exchange, profile in zip(CLEAN, [b"SECRET-1", b"SECRET-1", b"SECRET-2"], strict=True):
        record_exchange(writer, exchange, headers={b"anthropic-user-profile-id": profile, b"x-api-key": b"SECRET"})
    writer.close()
    findings = check_files([tmp_path / "log"], RULES)[0].findings
    assert [(finding.cause, finding.request) for finding in findings] == [("user_profile_changed", 2)]
    assert b"SECRET" not in (tmp_path / "log").read_bytes()


def test_a_recording_shows_that_an_invalid_body_held_thinking(tmp_path):
    writer = CaptureWriter(tmp_path / "log")
    refusal = {**EDITED[2], "status": 400, "response": None}
    record_exchange(writer, refusal, raw_body=json.dumps(refusal["request"]).encode()[:-1])
    writer.close()
    assert check_directory(tmp_path, {}).exit_status == 3
    assert b"Rome" not in (tmp_path / "log").read_bytes()


def test_a_mistyped_command_leaves_the_old_recording(tmp_path, cli):
    path = tmp_path / "old.jsonl"
    path.write_bytes(encode_lines(CLEAN))
    assert cli("run", "--record", str(path), "--", "mistyped-command").returncode == 2
    assert path.read_bytes() == encode_lines(CLEAN)


def test_the_first_exchange_replaces_the_old_recording(tmp_path):
    path = tmp_path / "old.jsonl"
    path.write_bytes(encode_lines(EDITED)[:-9])
    writer = CaptureWriter(path, truncate=True)
    for exchange in CLEAN:
        record_exchange(writer, exchange)
    writer.close()
    assert [json.loads(line)["request"] for line in path.read_bytes().splitlines()] == [
        item["request"] for item in CLEAN
    ]


def test_an_unwritable_path_fails_before_any_exchange(tmp_path):
    with pytest.raises(ThinkbindError, match=r"cannot write .*missing/log"):
        CaptureWriter(tmp_path / "missing" / "log", truncate=True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_logged_once_with_the_path(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("thinkbind"), "propagate", True)
    writer = CaptureWriter(Path("/dev/full"), truncate=True)
    for exchange in CLEAN:
        record_exchange(writer, exchange)
    writer.close()
    assert caplog.messages == ["cannot write /dev/full: No space left on device"]
