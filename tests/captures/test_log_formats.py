"""Every log format gives the verdict of the wire traffic, as far as it can show it."""

import random

import pytest
from log_encoders import ENCODERS, EXACT_ENCODERS, START_TIME, THINKING_TYPES, TOOL, list_blocks, make_exchanges
from logs import RULES

from thinkbind.captures import ReaderOptions
from thinkbind.captures.log_parser import LogParser
from thinkbind.captures.reader import CaptureReader
from thinkbind.captures.sources import list_input_files
from thinkbind.checker import check_files
from thinkbind.flow import Interceptor

WITHOUT_REPLIES = ("sdk-debug", "logfire version 1")
WITHOUT_BLOCK_ORDER = (*WITHOUT_REPLIES, "langsmith-wrap", "litellm-messages streamed", "litellm-chat")


def change_system(request, turn):
    if turn == 4:
        request["system"] = "Be kind."


def add_tool(request, turn):
    if turn >= 2:
        request["tools"].append(TOOL | {"name": "get_time"})


def clear_result(request, turn):
    if turn >= 3:
        request["messages"][2]["content"][0]["content"] = "[cleared]"


def add_temporary_reminder(request, turn):
    if turn == 1:
        request["messages"][-1]["content"].append({"type": "text", "text": "Remember the budget."})


def remove_thinking(messages):
    for message in messages:
        message["content"] = [block for block in list_blocks(message["content"]) if block["type"] not in THINKING_TYPES]


def remove_oldest_thinking(request, turn):
    if turn == 4:
        remove_thinking(request["messages"][:2])


def remove_middle_thinking(request, turn):
    if turn == 4:
        remove_thinking(request["messages"][3:4])


def remove_all_thinking(request, turn):
    remove_thinking(request["messages"])


def regroup_reply(request, turn):
    if turn >= 2:
        request["messages"][3]["content"].sort(key=lambda block: block["type"] not in THINKING_TYPES)


def check_data(directory, data, **options):
    (directory / "log").write_bytes(data)
    return check_files([directory / "log"], RULES, reader_options=ReaderOptions(**options))[0]


def list_errors(report):
    return [finding.cause for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize("name", ENCODERS)
def test_a_clean_conversation_passes_with_the_fidelity_of_its_format(tmp_path, name):
    report = check_data(tmp_path, ENCODERS[name](make_exchanges()))
    assert (report.outcome, report.requests, report.findings, report.problems) == ("clean", 5, [], [])
    assert report.fidelity == ("exact" if name in EXACT_ENCODERS else "partial")


@pytest.mark.parametrize(
    ("edit_request", "blind_formats"),
    [
        (change_system, ()),
        (add_tool, ("otel-sdk",)),
        (clear_result, ()),
        (add_temporary_reminder, ()),
        (remove_oldest_thinking, ()),
        (remove_middle_thinking, ()),
        (remove_all_thinking, WITHOUT_REPLIES),
        (regroup_reply, WITHOUT_BLOCK_ORDER),
    ],
)
@pytest.mark.parametrize("name", ENCODERS)
def test_a_format_gives_the_wire_verdict_in_any_order(tmp_path, name, edit_request, blind_formats):
    exchanges = make_exchanges("Rome", edit_request) + make_exchanges("Oslo")
    expected = list_errors(check_data(tmp_path, ENCODERS["capture"](exchanges)))
    assert bool(expected) == (edit_request is not remove_oldest_thinking)
    random.Random(1).shuffle(exchanges)
    report = check_data(tmp_path, ENCODERS[name](exchanges))
    assert (list_errors(report), report.requests, report.problems) == (
        [] if name in blind_formats else expected,
        10,
        [],
    )


class FlowRecorder(Interceptor):
    def __init__(self):
        self.flows = []

    def response(self, flow):
        self.flows.append(flow)


@pytest.mark.parametrize("name", ENCODERS)
def test_a_flow_has_its_owner_time_id_and_usage(tmp_path, name):
    (tmp_path / "log").write_bytes(ENCODERS[name](make_exchanges()))
    recorder = FlowRecorder()
    reader = CaptureReader(LogParser(), recorder, options=ReaderOptions(group_by="team"))
    reader.read_file(*list_input_files([tmp_path / "log"]))
    assert [(flow.owner, flow.timestamp) for flow in recorder.flows] == [("travel", START_TIME)] * 5
    for flow in recorder.flows:
        assert flow.request_id.startswith(("msg_Rome", "req_1"))
        assert name in WITHOUT_REPLIES or flow.response.body["usage"] == {"input_tokens": 70, "output_tokens": 8}


@pytest.mark.parametrize("edit_request", [None, change_system, clear_result, add_temporary_reminder])
@pytest.mark.parametrize("name", ENCODERS)
def test_assumed_thinking_gives_the_verdict_of_a_binding_model(tmp_path, name, edit_request):
    expected = list_errors(check_data(tmp_path, ENCODERS["capture"](make_exchanges("Rome", edit_request))))
    data = ENCODERS[name](make_exchanges("Rome", edit_request, "claude-sonnet-4-5", has_thinking=False))
    assert check_data(tmp_path, data).outcome == "nothing_checked"
    report = check_data(tmp_path, data, assume_thinking=True)
    assert (report.exit_status, list_errors(report)) == (1 if edit_request else 0, expected)


@pytest.mark.parametrize("edit_request", [None, remove_all_thinking, remove_middle_thinking, regroup_reply])
def test_assumed_thinking_hides_no_finding_on_a_binding_model(tmp_path, edit_request):
    data = ENCODERS["capture"](make_exchanges("Rome", edit_request))
    assert list_errors(check_data(tmp_path, data, assume_thinking=True)) == list_errors(check_data(tmp_path, data))


@pytest.mark.parametrize(("strips_thinking", "expected"), [(True, []), (False, ["tail_kept"])])
def test_assumed_thinking_follows_the_real_thinking_in_a_trim(tmp_path, strips_thinking, expected):
    def trim_history(request, turn):
        if turn >= 4:
            request["messages"][:5] = [{"role": "user", "content": "A summary."}]
            remove_thinking(request["messages"] if strips_thinking else [])

    data = ENCODERS["capture"](make_exchanges("Rome", trim_history, "claude-sonnet-4-5"))
    assert [finding.cause for finding in check_data(tmp_path, data, assume_thinking=True).findings] == expected


def test_assumed_thinking_is_lost_with_the_real_thinking(tmp_path):
    data = ENCODERS["capture"](make_exchanges("Rome", remove_all_thinking, "claude-sonnet-4-5"))
    report = check_data(tmp_path, data, assume_thinking=True)
    assert (report.outcome, report.retention) == ("thinking_lost", 0)


def test_assumed_thinking_is_not_lost_once_a_conversation_has_real_thinking(tmp_path):
    exchanges = make_exchanges("Rome", lambda request, turn: remove_thinking(request["messages"][:2]))
    remove_thinking([exchanges[0]["response"]])
    assert check_data(tmp_path, ENCODERS["capture"](exchanges), assume_thinking=True).findings == []
