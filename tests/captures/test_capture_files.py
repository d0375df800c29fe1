"""Reading and writing captures. One edited conversation gives the same verdict in every format."""

import base64
import gzip
import json
import os
import pty
import subprocess
import zlib
from itertools import chain, repeat
from pathlib import Path

import brotli
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from logs import RULES
from support import THINKBIND, build_clean_environment, make_text_block, make_user_message

from thinkbind.captures import formats
from thinkbind.captures.writer import CaptureWriter
from thinkbind.checker import check_files
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Flow, Response
from thinkbind.protocol import eventstream, sse
from thinkbind.protocol.routes import Route

URL = "https://api.anthropic.com/v1/messages?beta=true"
MODEL = "claude-fable-5-1"
BEDROCK = f"https://bedrock-runtime.us-east-1.amazonaws.com/model/us.anthropic.{MODEL}-v1%3A0/"
PROFILE_ARN = "arn%3Aaws%3Abedrock%3Aus-east-1%3A111122223333%3Aapplication-inference-profile%2Fabc"
VERTEX = f"https://aiplatform.googleapis.com/v1/projects/p/locations/l/publishers/anthropic/models/{MODEL}:rawPredict"


def make_exchanges():
    """Return three exchanges. The third request changes the system prompt."""
    log = []
    messages = [make_user_message("Plan a trip to 京都.")]
    for turn, system in enumerate(["Be brief.", "Be brief.", "Be kind."]):
        content = [
            {"type": "thinking", "thinking": "Hm.", "signature": f"c2lnbmF0dXJl{turn}"},
            make_text_block(f"Day {turn}"),
        ]
        request = {"model": MODEL, "max_tokens": 9, "system": system, "messages": messages}
        log.append({"request": request, "status": 200, "response": {"type": "message", "content": content}})
        messages = [*messages, {"role": "assistant", "content": content}, make_user_message("Go on.")]
    return log


LOG = make_exchanges()


def make_events(response):
    yield {"type": "message_start", "message": {**response, "content": []}}
    for index, convert_block in enumerate(response["content"]):
        yield {"type": "content_block_start", "index": index, "content_block": convert_block}
        yield {"type": "content_block_stop", "index": index}


def encode_json(value):
    return json.dumps(value, ensure_ascii=False).encode()


def encode_sse(response):
    return b"".join(map(sse.encode_event, make_events(response)))


def encode_frames(response):
    return b"".join(map(eventstream.encode_event, make_events(response)))


def make_converse_message(message):
    def convert_block(item):
        if item["type"] == "text":
            return {"text": item["text"]}
        return {"reasoningContent": {"reasoningText": {"text": item["thinking"], "signature": item["signature"]}}}

    return {"role": message.get("role"), "content": [*map(convert_block, message["content"])]}


def make_converse_request(request):
    system = [{"text": request["system"]}, {"cachePoint": {"type": "default"}}]
    return {"system": system, "messages": [*map(make_converse_message, request["messages"])]}


def encode_converse_frames(response):
    thinking, text_block = make_converse_message(response)["content"]
    stream = [("messageStart", {"role": "assistant"})]
    for field, value in thinking["reasoningContent"]["reasoningText"].items():
        stream.append(("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"reasoningContent": {field: value}}}))
    stream.append(("contentBlockStop", {"contentBlockIndex": 0}))
    stream += [
        ("contentBlockDelta", {"contentBlockIndex": 1, "delta": {"text": letter}}) for letter in text_block["text"]
    ]
    stream.append(("contentBlockStop", {"contentBlockIndex": 1}))
    return b"".join(eventstream.encode_frame({":event-type": name}, event) for name, event in stream)


def encode_lines(log=LOG):
    return b"".join(encode_json(line) + b"\n" for line in log)


def encode_har(url=URL, convert_request=dict, encode_response=encode_json):
    entries = [
        {
            "startedDateTime": f"2026-09-01T10:00:00+0{3 - turn}:00",
            "request": {
                "method": "POST",
                "url": url,
                "postData": {"text": json.dumps(convert_request(line["request"]))},
            },
            "response": {
                "status": 200,
                "content": {"encoding": "base64", "text": base64.b64encode(encode_response(line["response"])).decode()},
            },
        }
        for turn, line in enumerate(LOG)
    ]
    return json.dumps({"log": {"entries": entries[::-1]}}, indent=2).encode()


def encode_cassette(body, key="interactions"):
    interactions = [
        {"request": {"uri": URL, **body(line["request"])}, "response": {"code": 200, **body(line["response"])}}
        for line in LOG
    ]
    return yaml.safe_dump({key: interactions}).encode()


def encode_parallel_cassette(url):
    requests = [{"uri": url, "method": "POST", "body": encode_json(line["request"])} for line in LOG]
    responses = [{"status": {"code": 200}, "body": {"string": encode_sse(line["response"])}} for line in LOG]
    return yaml.safe_dump({"requests": requests, "responses": responses}).encode()


def remove_model(request):
    return {name: value for name, value in request.items() if name != "model"}


CAPTURES = {
    "lines": encode_lines(),
    "lines from Windows": b"\xef\xbb\xbf\r\n" + encode_lines().replace(b"\n", b"\r\n\r\n"),
    "numbers as text": encode_lines().replace(b": 9,", b': "9",').replace(b": 200,", b': "200",'),
    "SSE in a string": encode_lines({**line, "response": encode_sse(line["response"]).decode()} for line in LOG),
    "array": encode_json(LOG),
    "printed array": json.dumps(LOG, indent=2).encode(),
    "printed documents": "\n".join(json.dumps(line, indent=2) for line in LOG).encode(),
    "gzip in two members": gzip.compress(encode_lines(LOG[:1])) + gzip.compress(encode_lines(LOG[1:])),
    "HAR": encode_har(),
    "HAR, gzip SSE": encode_har(encode_response=lambda response: gzip.compress(encode_sse(response))),
    "HAR, deflate": encode_har(encode_response=lambda response: zlib.compress(encode_json(response))),
    "HAR, Brotli SSE": encode_har(encode_response=lambda response: brotli.compress(encode_sse(response))),
    "HAR, Brotli": encode_har(encode_response=lambda response: brotli.compress(encode_json(response))),
    "Vertex": encode_har(VERTEX, remove_model),
    "Bedrock stream": encode_har(BEDROCK + "invoke-with-response-stream", remove_model, encode_frames),
    "Converse": encode_har(
        BEDROCK + "converse",
        make_converse_request,
        lambda r: encode_json({"output": {"message": make_converse_message(r)}}),
    ),
    "Converse stream": encode_har(BEDROCK + "converse-stream", make_converse_request, encode_converse_frames),
    "VCR.py": encode_cassette(lambda value: {"body": {"string": gzip.compress(encode_json(value))}}),
    "go-vcr": encode_cassette(lambda value: {"body": json.dumps(value)}),
    "parsed, with aliases": encode_cassette(lambda value: {"parsed_body": value}),
    "typed body": encode_cassette(lambda value: {"body": {"type": "json", "content": value}}),
    "Ruby": encode_cassette(lambda value: {"body": {"string": encode_json(value)}}, "http_interactions").replace(
        b"!!", b"!"
    ),
    "out of time order": yaml.safe_dump(
        {
            "interactions": [
                {"request": {"uri": URL, "parsed_body": line["request"]}, "response": {"parsed_body": line["response"]}}
                | {"recorded_at": f"2026-09-01T10:00:0{turn}Z"}
                for turn, line in reversed(list(enumerate(LOG)))
            ]
        }
    ).encode(),
    "LangChain": gzip.compress(encode_parallel_cassette(URL)),
    "LangChain, scrubbed URL": encode_parallel_cassette("**REDACTED**"),
    "gateway path": encode_har("https://gateway.example.test/llm/generate"),
    "httpmock": yaml.safe_dump_all(
        {"when": {"path": "/v1/messages", "body": json.dumps(line["request"])}, "then": {"json_body": line["response"]}}
        for line in LOG
    ).encode(),
}


def check_path(path):
    return check_files([path], RULES, include_content=False)[0]


@pytest.fixture
def check(tmp_path):
    def check(data):
        (tmp_path / "capture").write_bytes(data)
        return check_path(tmp_path / "capture")

    return check


def summarize_report(report):
    return report.requests, [(finding.cause, finding.request) for finding in report.findings], report.problems


EDITED = (3, [("system_rerendered", 2)], [])


@pytest.mark.parametrize("name", CAPTURES)
def test_every_format_gives_the_same_verdict(check, name):
    report = check(CAPTURES[name])
    assert summarize_report(report) == EDITED
    assert report.blocks.issued == 3


@pytest.mark.parametrize("dialect", [dict, make_converse_request])
def test_a_directory_of_requests_is_read_in_natural_order(tmp_path, dialect):
    for name, line in zip(["r2.json", "R9.JSON", "r10.json"], LOG, strict=True):
        (tmp_path / name).write_text(json.dumps(dialect(line["request"]), indent=1))
    (tmp_path / "README.md").write_text("Notes")
    assert summarize_report(check_path(tmp_path)) == EDITED


def wrap_invoke_request(request):
    return {"invokeModel": {"body": base64.b64encode(encode_json(remove_model(request))).decode()}}


@pytest.mark.parametrize("wrap", [wrap_invoke_request, lambda request: {"converse": make_converse_request(request)}])
def test_a_bedrock_token_count_is_unwrapped_and_validated(check, wrap):
    count_record = {"url": BEDROCK + "count-tokens", "request": {"input": wrap(LOG[2]["request"])}}
    assert summarize_report(check(encode_lines([*LOG[:2], count_record]))) == EDITED


@pytest.mark.parametrize(
    ("operation", "body", "message"),
    [
        ("count-tokens", {"input": {}}, "not a request to count tokens"),
        ("converse", {"messages": [{"role": "user"}]}, "not a valid Converse request"),
    ],
)
def test_a_malformed_bedrock_request_is_unreadable(check, operation, body, message):
    [problem] = check(encode_lines([{"url": BEDROCK + operation, "request": body}])).problems
    assert (problem.line, problem.severity) == (1, "error")
    assert message in problem.message


def test_gzip_is_read_from_standard_input(cli):
    result = cli("check", "--format", "json", "-", input=gzip.compress(encode_lines()), text=False)
    assert (result.returncode, result.stderr) == (1, b"")
    assert json.loads(result.stdout)["exchanges"][2]["source"] == "<stdin>"


def test_a_terminal_gets_a_progress_bar(tmp_path):
    controller, terminal = pty.openpty()
    environment = build_clean_environment(tmp_path, TERM="xterm")
    subprocess.run(
        [*THINKBIND, "check", "-"], input=encode_lines(), stdout=subprocess.PIPE, stderr=terminal, env=environment
    )
    os.close(terminal)
    assert b"Reading" in os.read(controller, 4096)
    os.close(controller)


@given(st.sampled_from([(formats.lines, "lines from Windows"), (formats.array, "printed array")]), st.integers(1, 300))
def test_records_do_not_depend_on_where_chunks_end(case, size):
    capture_format = case[0]
    data = CAPTURES[case[1]].removeprefix(b"\xef\xbb\xbf")
    records = list(capture_format.parse_records(data[start : start + size] for start in range(0, len(data), size)))
    assert [json.loads(record.text) for record in records] == LOG
    assert [record.line for record in records] == [data[: data.find(item.text)].count(b"\n") + 1 for item in records]


@pytest.mark.parametrize("layout", [encode_lines, encode_json])
def test_records_may_be_larger_than_a_chunk(check, layout):
    padded = [{**line, "note": "é\\😀" * 400_000} for line in LOG]
    assert summarize_report(check(layout(padded))) == EDITED


def test_other_traffic_is_counted(check):
    other = [
        {"model": "gpt-5", "messages": [{"role": "user", "content": "Hi"}]},
        {"model": MODEL, "tool_choice": "auto", "messages": [{"role": "tool", "content": None}]},
        {"url": "https://example.com/v1/chat/completions", "request": LOG[0]["request"]},
        {"url": "https://example.com/mail/messages", "request": {"to": "someone"}},
        {"url": "/model/amazon.nova-pro-v1:0/converse", "request": make_converse_request(LOG[0]["request"])},
        {"url": f"/model/{PROFILE_ARN}/invoke", "request": {"inputText": "soil"}, "response": {"embedding": [0.5]}},
        {"url": "/model/anthropic.claude-v2/invoke", "request": {"prompt": "Hi"}, "status": 200},
        {"url": "https://api.anthropic.com/v1/messages/batches/msgbatch_1", "method": "GET", "status": 200},
        {"level": "info"},
    ]
    report = check(encode_lines(other + LOG))
    assert (summarize_report(report), report.skipped) == (EDITED, len(other))


@pytest.mark.parametrize(
    "bad_line",
    [
        b"SECRET",
        b'["SECRET"]',
        b'{"messages": "SECRET"}',
        b'{"messages": [], "thread": {"type": "SECRET"}}',
        b'{"messages": [{"role": "user", "content": "SECRET\xff"}]}',
        b'{"messages": [' + b"[" * 100_000,
        encode_json({**LOG[0], "response": "SECRET"}),
        encode_json({**LOG[0], "response": {"content": ["SECRET"]}}),
    ],
    ids=lambda bad_line: repr(bad_line[-30:]),
)
def test_an_unreadable_record_is_located_and_not_quoted(check, bad_line):
    report = check(encode_lines(LOG[:1]) + bad_line + b"\n" + encode_lines(LOG[1:2]))
    [problem] = report.problems
    assert (problem.line, report.outcome, report.exit_status) == (2, "nothing_checked", 2)
    assert "SECRET" not in problem.message


@pytest.mark.parametrize(
    "data",
    [
        encode_lines()[:-30],
        encode_lines()[:-30] + b"\n",
        gzip.compress(encode_lines(LOG[:2]))[:-4],
    ],
    ids=["cut line", "cut line, then saved", "cut gzip"],
)
def test_a_truncated_file_is_a_warning(check, data):
    report = check(data)
    assert (report.requests, report.exit_status, [item.severity for item in report.problems]) == (2, 0, ["warning"])


@pytest.mark.parametrize(
    "omitted_record",
    [{"request": {"messages": [{"content": 5}]}, "status": 400}, {"response": LOG[0]["response"]}],
    ids=["refused as malformed", "only its reply"],
)
def test_an_omitted_request_keeps_its_index(check, omitted_record):
    report = check(encode_lines([omitted_record, *LOG[:2]]))
    assert (report.exit_status, [item.severity for item in report.problems]) == (0, ["warning"])
    assert [bool(exchange.unchecked) for exchange in report.exchanges] == [True, False, False]


def test_a_truncated_stream_gives_its_complete_blocks(check):
    report = check(encode_lines([{**LOG[0], "response": encode_sse(LOG[0]["response"])[:-90].decode()}]))
    assert (report.blocks.issued, report.problems) == (1, [])


ALIAS_BOMB = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("make_capture", "expected_text"),
    [
        (lambda: b"interactions: " + b"[" * 300 + b"]" * 300, "nested more than 200"),
        (lambda: b"interactions: " + b"[" * 100_000, "nest"),
        (lambda: f"interactions: &a0 []\n{ALIAS_BOMB}".encode(), "aliases expand to more than 64 MB"),
        (lambda: b"interactions: &a [*a]", "no finished anchor"),
        (lambda: b'[{"a":' + b"[" * 100_000, "nested too deeply"),
        (lambda: gzip.compress(b"\n" * 2**20) * 100, "expands more than 200 times"),
        (lambda: CAPTURES["LangChain, scrubbed URL"].partition(b"responses:")[0], "3 requests but 0 responses"),
        (lambda: b"{}\n" + b"x\n" * 5000, "the rest was not read"),
        (lambda: encode_json(LOG[:2])[:-40], "ends in the middle"),
        (lambda: encode_lines().decode().encode("utf-16"), "in UTF-8"),
    ],
)
def test_oversized_or_malformed_input_exits_with_status_2(check, make_capture, expected_text):
    report = check(make_capture())
    assert report.exit_status == 2
    assert expected_text in report.problems[-1].message


def test_an_endless_line_is_refused_and_those_before_it_are_kept():
    *records, error = formats.lines.parse_records(chain([encode_lines()], repeat(b"x" * 2**20)))
    assert (len(records), error.line) == (3, 4)
    assert "larger than 256 MB" in error.message


def test_a_version_1_capture_still_opens():
    assert summarize_report(check_path(Path(__file__).with_name("version-1.jsonl"))) == EDITED


def test_a_later_version_is_refused(check):
    with pytest.raises(ThinkbindError, match=r"capture:1: this capture has version 2"):
        check(encode_lines([{**LOG[0], "version": 2}]))


def test_the_writer_keeps_no_credential_and_survives_a_crash(tmp_path):
    path = tmp_path / "capture.jsonl"
    path.write_bytes(b'{"request": {"mo')
    server = {"type": "url", "name": "docs", "url": "https://example.com/SECRET", "authorization_token": "SECRET"}
    writer = CaptureWriter(path)
    for line in LOG:
        body = json.dumps({**line["request"], "mcp_servers": [server]}, indent=1).encode()
        writer.response(
            Flow(
                route=Route(),
                path="/v1/messages?key=SECRET",
                betas=frozenset({"a-beta"}),
                raw_body=body,
                response=Response(200, line["response"]),
            )
        )
    writer.close()
    report = check_path(path)
    assert (summarize_report(report)[:2], report.coverage.betas) == (EDITED[:2], ["a-beta"])
    assert b"SECRET" not in path.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600
