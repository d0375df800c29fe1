"""The variants of each log format, the search for bodies in unknown envelopes, and the options that override it."""

import gzip
import json
import sys

import log_encoders as encoders
import pytest
from log_encoders import ENCODERS, build_otlp, encode_lines, make_exchanges
from logs import RULES

from thinkbind.captures import ReaderOptions
from thinkbind.captures.writer import CaptureWriter
from thinkbind.checker import check_files
from thinkbind.flow import Flow, Response
from thinkbind.protocol.routes import Route


def change_system(request, turn):
    request["system"] += " Be kind." * (turn == 4)


CLEAN = make_exchanges()
EDITED = make_exchanges(edit_request=change_system)


def check_records(directory, records, **options):
    (directory / "log").write_bytes(records if isinstance(records, bytes) else encode_lines(records))
    return check_files([directory / "log"], RULES, reader_options=ReaderOptions(**options))[0]


def test_different_requests_in_one_record_need_the_request_field(tmp_path, cli):
    records = [
        {"client": clean["request"], "upstream": {"body": json.dumps(edited["request"])}, "reply": clean["response"]}
        for clean, edited in zip(CLEAN, EDITED, strict=True)
    ]
    [problem] = check_records(tmp_path, records).problems
    assert (problem.line, problem.message) == (
        5,
        "the record has different bodies at `client` and `upstream.body`; choose one with --request-field",
    )
    for field, expected_status in [("client", 0), ("upstream.body", 1), ("missing", 2)]:
        assert cli("check", "--request-field", field, str(tmp_path / "log")).returncode == expected_status


def test_different_responses_in_one_record_need_the_response_field(tmp_path):
    records = [
        exchange | {"response": None, "a": exchange["response"], "b": make_exchanges("Oslo")[0]["response"]}
        for exchange in CLEAN
    ]
    assert "--response-field" in check_records(tmp_path, records).problems[0].message
    report = check_records(tmp_path, records, response_field="a")
    assert (report.exit_status, report.fidelity) == (0, "exact")


def test_a_table_may_have_a_column_for_each_request_field(tmp_path):
    rows = [
        {name: value if isinstance(value, str) else json.dumps(value) for name, value in exchange["request"].items()}
        | {"reply": json.dumps(exchange["response"])}
        for exchange in EDITED
    ]
    report = check_records(tmp_path, rows)
    assert (report.outcome, report.fidelity, report.problems) == ("edit", "exact", [])


def test_a_log_without_replies_is_partial(tmp_path):
    assert check_records(tmp_path, [exchange["request"] for exchange in CLEAN]).limitations == ["replies"]


def test_an_unreadable_line_among_readable_ones_is_reported(tmp_path):
    data = ENCODERS["prefixed lines"](CLEAN) + f"INFO {json.dumps(EDITED[4])} took 5 ms\n".encode()
    report = check_records(tmp_path, data)
    assert (report.exit_status, report.requests, [problem.line for problem in report.problems]) == (2, 5, [11])


def test_the_spans_of_two_libraries_count_as_one_request(tmp_path):
    builders = (encoders.build_sdk_span, encoders.build_openinference_span, encoders.build_openllmetry_span)
    report = check_records(tmp_path, [build_span(exchange) for exchange in CLEAN for build_span in builders])
    assert (report.exit_status, report.requests, report.fidelity) == (0, 5, "exact")


@pytest.mark.parametrize(
    "changes",
    [
        {"anthropic.content.truncated": True},
        {"gen_ai.input.messages": '[{"role": "user", "parts": [{"ty'},
        {"gen_ai.input.messages": '[{"role": "user", "parts": [{"type": "text"}]}]'},
        {"gen_ai.input.messages": '[{"role": "user"}]'},
    ],
)
def test_a_span_with_incomplete_messages_is_unreadable(tmp_path, changes):
    spans = [encoders.build_genai_attributes(exchange, lambda block: [block]) for exchange in CLEAN]
    spans[2] |= changes
    report = check_records(tmp_path, [build_otlp("library", *spans)])
    assert (report.exit_status, report.requests, report.findings, len(report.problems)) == (2, 4, [], 1)


def test_spans_of_other_models_are_skipped(tmp_path):
    other_exchanges = make_exchanges("Oslo", change_system, "gpt-5", has_thinking=False)
    report = check_records(tmp_path, ENCODERS["otel-genai"](CLEAN + other_exchanges), assume_thinking=True)
    assert (report.exit_status, report.requests) == (0, 5)


def test_server_tool_blocks_that_openllmetry_omits_from_replies_are_no_edit(tmp_path):
    def add_search(request, turn):
        if turn >= 2:
            request["messages"][3]["content"].insert(2, {"type": "server_tool_use", "id": "srvtoolu_1", "input": {}})

    assert check_records(tmp_path, ENCODERS["openllmetry"](make_exchanges(edit_request=add_search))).exit_status == 0


def test_parts_that_pydantic_ai_sends_outside_the_prefix_are_no_edit(tmp_path):
    def append_parts(request, turn):
        request["system"] = [{"type": "text", "text": text} for text in ("Be brief.", f"Day {turn}")]
        request["tools"] += [{"name": "late_tool"}] * (turn > 1)

    spans = []
    for turn, exchange in enumerate(make_exchanges(edit_request=append_parts)):
        parameters = {
            "instruction_parts": [{"content": f"Day {turn}", "on_change": "append"}],
            "tool_visibility": {"late_tool": "via_history"},
        }
        attributes = encoders.build_genai_attributes(exchange, lambda block: [block])
        spans.append(attributes | {"model_request_parameters": json.dumps(parameters)})
    assert check_records(tmp_path, [build_otlp("pydantic-ai", *spans)]).exit_status == 0


@pytest.mark.parametrize("name", ["otel-sdk", "logfire", "litellm-messages"])
def test_a_thread_is_restored_in_a_format_without_the_thread_parameter(tmp_path, name):
    def continue_thread(request, turn):
        if turn in (1, 2):
            request.update(system=None, tools=[], messages=request["messages"][-1:])

    exchanges = make_exchanges(edit_request=continue_thread)
    report = check_records(tmp_path, ENCODERS[name](exchanges))
    assert (report.exit_status, report.blocks.untraced) == (0, 0)
    assert check_records(tmp_path, ENCODERS[name](exchanges[1:])).exit_status == 3


def test_a_split_reply_is_an_edit_without_signatures(tmp_path):
    def split_reply(request, turn):
        if turn >= 2:
            reply, results = (message["content"] for message in request["messages"][3:5])
            parts = [("assistant", reply[:4]), ("user", results[:1]), ("assistant", reply[4:]), ("user", results[1:])]
            request["messages"][3:5] = [{"role": role, "content": content} for role, content in parts]

    report = check_records(tmp_path, ENCODERS["otel-sdk"](make_exchanges(edit_request=split_reply)))
    assert [finding.cause for finding in report.findings] == ["reply_split"]


def test_equal_replies_in_different_conversations_are_no_edit(tmp_path):
    exchanges = []
    for name in ("Rome", "Oslo"):
        conversation = make_exchanges(name, lambda request, turn, name=name: request.update(system=name))
        exchanges += json.loads(json.dumps(conversation).replace(f"sunny in {name}", "sunny"))
    assert check_records(tmp_path, ENCODERS["otel-sdk"](exchanges[::-1])).exit_status == 0


def test_redacted_litellm_messages_are_unreadable(tmp_path):
    payloads = [*map(encoders.build_litellm_payload, CLEAN)]
    payloads[4]["messages"] = [{"role": "user", "content": "redacted-by-litellm"}]
    assert "redacted" in check_records(tmp_path, payloads).problems[0].message


def test_a_compact_claude_tap_bundle_is_read(tmp_path):
    records = [*map(encoders.build_claude_tap_record, EDITED)]
    blobs = {"sha256:1": {"payload": records[0]["request"]["body"]}}
    records[0]["request"]["body"] = {"__claude_tap_blob_ref__": {"hash": "sha256:1"}}
    records[0] = {"__claude_tap_compact_record__": {}, "record": records[0]}
    report = check_records(tmp_path, [{"__claude_tap_compact_trace__": {}, "records": records, "blobs": blobs}])
    assert (report.outcome, report.requests) == ("edit", 5)


def test_a_bedrock_body_is_read_once_from_a_copy_of_the_bucket(tmp_path):
    records = [*map(encoders.build_bedrock_record, EDITED)]
    body_path = tmp_path / "data" / "b36cdc3c-306a-4a7c-9e81-a663a058c5c9_input.json.gz"
    body_path.parent.mkdir()
    body_path.write_bytes(gzip.compress(json.dumps(records[4]["input"]["inputBodyJson"]).encode()))
    records[4]["input"] = {"inputBodyS3Path": f"s3://logs/2027/data/{body_path.name}"}
    (tmp_path / "log.json").write_bytes(encode_lines(records))
    report = check_files([tmp_path], RULES)[0]
    assert (report.outcome, report.requests, report.fidelity) == ("edit", 5, "exact")


def test_a_bedrock_body_path_must_be_an_s3_url(tmp_path):
    record = encoders.build_bedrock_record(CLEAN[0]) | {"input": {"inputBodyS3Path": f"file://{tmp_path}/log"}}
    assert "not an s3:// URL" in check_records(tmp_path, [record]).problems[0].message


@pytest.mark.parametrize("name", ["mitmproxy", "parquet", "inspect", "csv", "sdk-debug", "docker"])
def test_a_truncated_file_never_passes_in_silence(tmp_path, name):
    assert check_records(tmp_path, ENCODERS[name](CLEAN)[:-300]).problems


def test_a_missing_parquet_extra_is_named(tmp_path, monkeypatch):
    data = ENCODERS["parquet"](CLEAN)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "thinkbind[parquet]" in check_records(tmp_path, data).problems[0].message


def test_assumed_thinking_applies_to_batches(tmp_path):
    records = []
    for turn, exchange in enumerate(make_exchanges(edit_request=change_system, has_thinking=False)):
        records.append({"custom_id": str(turn), "params": exchange["request"]})
        records.append({"custom_id": str(turn), "result": {"type": "succeeded", "message": exchange["response"]}})
    assert check_records(tmp_path, records, assume_thinking=True).outcome == "edit"


@pytest.mark.parametrize("field", ["app.team", "x-team", "user_id", "metadata.user_id", "tier", "version"])
@pytest.mark.parametrize("assume_thinking", [False, True], ids=["fast path", "general path"])
def test_the_owner_is_found_in_each_container(tmp_path, field, assume_thinking):
    labels = {"app": {"team": "travel"}, "headers": {"X-Team": "travel"}, "tags": ["tier=travel"], "version": "travel"}
    records = [
        exchange | labels | {"request": exchange["request"] | {"metadata": {"user_id": "travel"}}} for exchange in CLEAN
    ]
    report = check_records(tmp_path, records, group_by=field, assume_thinking=assume_thinking)
    assert [owner.name for owner in report.owners] == ["travel"]


def test_a_credential_as_owner_is_replaced_by_a_digest(tmp_path):
    records = [exchange | {"headers": {"x-api-key": "SECRET"}} for exchange in CLEAN]
    report = check_records(tmp_path, records, group_by="x-api-key")
    assert len(report.owners) == 1
    assert "SECRET" not in repr(report)


def test_a_recording_keeps_the_owner_time_and_request_id(tmp_path):
    writer = CaptureWriter(tmp_path / "log")
    for exchange in EDITED:
        response = Response(200, exchange["response"], {b"request-id": b"req_7"})
        raw_body = json.dumps(exchange["request"]).encode()
        writer.response(Flow(route=Route(), raw_body=raw_body, response=response, owner="travel", timestamp=1.8e9))
    writer.close()
    record = json.loads((tmp_path / "log").read_bytes().splitlines()[0])
    assert (record["timestamp"], record["request_id"], record["version"]) == (1.8e9, "req_7", 1)
    report = check_files([tmp_path / "log"], RULES, reader_options=ReaderOptions(group_by="owner"))[0]
    assert [owner.name for owner in report.owners] == ["travel"]


def test_a_csv_table_may_have_an_unnamed_column_and_blank_rows(tmp_path):
    data = b"".join(b"," + row + b"\n \n" for row in ENCODERS["csv"](EDITED).splitlines())
    report = check_records(tmp_path, data)
    assert (report.outcome, report.requests, report.problems) == ("edit", 5, [])


def test_malformed_request_options_are_unreadable(tmp_path):
    data = ENCODERS["sdk-debug"](EDITED[:4]) + ENCODERS["sdk-debug"](EDITED[4:]).replace(b"'", b"`")
    assert [problem.line for problem in check_records(tmp_path, data).problems] == [9]
