"""Server-sent events, AWS event streams, and conversion between events and messages."""

import json
from base64 import b64decode

import pytest
from botocore.eventstream import EventStreamBuffer
from hypothesis import given
from hypothesis import strategies as st

from thinkbind.protocol import eventstream, sse


def make_block_events(index, start, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


CALL = {"type": "tool_use", "id": "t", "name": "search", "input": {}}
FALLBACK = {"type": "fallback", "to": {"model": "second"}}
EVENTS = [
    {"type": "message_start", "message": {"model": "first", "usage": {"input_tokens": 5}, "input_transformations": []}},
    {"type": "ping"},
    *make_block_events(0, FALLBACK),
    *make_block_events(
        1,
        {"type": "thinking", "thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": "京都\n\n"},
        {"type": "signature_delta", "signature": "sealed"},
    ),
    *make_block_events(
        2,
        {"type": "text", "text": ""},
        *({"type": "text_delta", "text": fragment} for fragment in "Hi"),
        {"type": "citations_delta", "citation": {"n": 1}},
    ),
    *make_block_events(
        3, CALL, *({"type": "input_json_delta", "partial_json": fragment} for fragment in ('{"q', '": 1.5}'))
    ),
    {
        "type": "message_delta",
        "delta": {"stop_reason": "tool_use"},
        "usage": {"input_tokens": None, "output_tokens": 9},
        "input_transformations": [{"type": "thinking_dropped"}],
    },
    {"type": "message_stop"},
]
MESSAGE = {
    "model": "second",
    "stop_reason": "tool_use",
    "usage": {"input_tokens": 5, "output_tokens": 9},
    "input_transformations": [{"type": "thinking_dropped"}],
    "content": [
        FALLBACK,
        {"type": "thinking", "thinking": "京都\n\n", "signature": "sealed"},
        {"type": "text", "text": "Hi", "citations": [{"n": 1}]},
        CALL | {"input": {"q": 1.5}},
    ],
}
both_framings = pytest.mark.parametrize("framing", [sse, eventstream])


def encode_stream(framing, events=EVENTS):
    return b"".join(map(framing.encode_event, events))


def test_assemble_message_applies_all_event_types():
    assert sse.assemble_message(EVENTS) == MESSAGE


blocks = st.one_of(
    st.builds(lambda text: {"type": "text", "text": text, "citations": [{"n": 1}]}, st.text()),
    st.builds(
        lambda text, signature: {"type": "thinking", "thinking": text, "signature": signature}, st.text(), st.text()
    ),
    st.builds(lambda tool_input: CALL | {"input": tool_input}, st.dictionaries(st.text(), st.text() | st.booleans())),
    st.sampled_from(
        [
            FALLBACK,
            CALL | {"type": "server_tool_use", "input": {"q": 1.5}},
            {"type": "redacted_thinking", "data": "opaque"},
            {"type": "compaction", "content": "So far.", "signature": "opaque"},
            {"type": "thinking", "thinking": "No signature."},
            {"type": "unknown", "text": "Hi"},
        ]
    ),
)


@both_framings
@given(st.lists(blocks, max_size=4))
def test_assemble_message_inverts_build_events(framing, content):
    message = MESSAGE | {"content": content}
    assert sse.assemble_message(framing.decode_events(encode_stream(framing, sse.build_events(message)))) == message


def test_build_events_sends_text_and_the_stop_reason_in_deltas():
    message = {"content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn", "usage": {"output_tokens": 1}}
    assert sse.build_events(message) == [
        {"type": "message_start", "message": message | {"content": [], "stop_reason": None}},
        *make_block_events(
            0, {"type": "text", "text": ""}, *({"type": "text_delta", "text": letter} for letter in "Hi")
        ),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    ]


@both_framings
@given(st.lists(st.text(), max_size=3))
def test_decode_events_inverts_encode_event(framing, texts):
    events = [{"type": "novelty", "text": item} for item in texts] + EVENTS
    assert list(framing.decode_events(encode_stream(framing, events))) == events


@both_framings
def test_a_truncated_stream_gives_its_complete_blocks(framing):
    stream = encode_stream(framing)
    for length in range(0, len(stream), 3):
        content = (sse.assemble_message(framing.decode_events(stream[:length])) or {"content": []})["content"]
        assert content == MESSAGE["content"][: len(content)]


def test_a_stream_that_ends_at_a_signature_gives_that_thinking_block():
    block = {"type": "thinking", "thinking": "First the trains.", "signature": "opaque"}
    events = sse.build_events({**MESSAGE, "content": [block]})
    stop_index = [event["type"] for event in events].index("content_block_stop")
    assert sse.assemble_message(events[:stop_index])["content"] == [block]
    assert sse.assemble_message(events[: stop_index - 1])["content"] == []


def test_padding_comments_crlf_and_a_bom_change_nothing():
    lines = (f"data:{json.dumps(event)}   \r\n: comment\r\n\r\n" for event in EVENTS)
    assert list(sse.decode_events(("\ufeff" + "".join(lines)).encode())) == EVENTS


@pytest.mark.parametrize(
    "malformed_event",
    [{"type": "content_block_stop", "index": 9}, {"type": "content_block_start"}, {"type": "message_start"}],
)
def test_a_malformed_event_ends_the_stream(malformed_event):
    assert sse.assemble_message([*EVENTS[:4], malformed_event, *EVENTS[4:]])["content"] == [FALLBACK]


@both_framings
def test_an_error_before_the_message_is_the_result(framing):
    error = {"type": "error", "error": {"message": "Overloaded"}}
    assert sse.assemble_message(framing.decode_events(framing.encode_event(error))) == error


def test_botocore_reads_our_frames():
    buffer = EventStreamBuffer()
    buffer.add_data(encode_stream(eventstream))
    assert [json.loads(b64decode(json.loads(frame.payload)["bytes"])) for frame in buffer] == EVENTS


def test_a_corrupt_frame_ends_the_stream():
    assert list(eventstream.decode_events(encode_stream(eventstream)[:-1] + b"?")) == EVENTS[:-1]
