"""Tests that `Guard` records a stream that the caller does not read to the end."""

import asyncio
import gc
import weakref

import anthropic
import httpx2
import pytest
from client.guard_driver import CLIENTS, MODEL, ChatDriver

from thinkbind import BrokenThinkingError, Guard

QUESTION = {"role": "user", "content": "Hello."}


class SmallChunkTransport(httpx2.HTTPTransport):
    """Delivers each response in small chunks, so that a caller who stops early has not received the rest."""

    def handle_request(self, request):
        response = super().handle_request(request)
        data = response.read()
        chunks = (data[start : start + 16] for start in range(0, len(data), 16))
        return httpx2.Response(
            response.status_code, headers={"content-type": response.headers["content-type"]}, content=chunks
        )


def create_small_chunk_chat(url, guard, **options):
    chat = ChatDriver(url, guard, extra_headers={"thinkbind-shape": "thinking,text,thinking,text"}, **options)
    chat.client = chat.client.with_options(http_client=httpx2.Client(transport=SmallChunkTransport(verify=False)))
    return chat


def read_until_text(stream):
    """Read `stream` up to its first text delta, and return the history with the partial reply."""
    signature = ""
    while True:
        delta = getattr(next(stream), "delta", None)
        signature = getattr(delta, "signature", signature)
        if text := getattr(delta, "text", ""):
            content = [{"type": "thinking", "thinking": "", "signature": signature}, {"type": "text", "text": text}]
            return [QUESTION, {"role": "assistant", "content": content}]


@pytest.mark.parametrize("ending", ["closed", "collected", "left_open"])
@pytest.mark.parametrize("platform", CLIENTS)
def test_edit_after_a_partly_read_stream_is_found(url, platform, ending, caplog):
    guard = Guard(strict=True)
    chat = create_small_chunk_chat(url, guard, platform=platform)
    stream = chat.client.messages.create(messages=[QUESTION], stream=True, **chat.fields)
    chat.messages = read_until_text(stream)
    if ending == "closed":
        stream.close()
    elif ending == "collected":
        response_reference = weakref.ref(stream.response)
        del stream
        gc.collect()
        assert response_reference() is None
    with pytest.raises(BrokenThinkingError, match="system_rerendered"):
        chat.send_turn(system="Another.")
    caplog.clear()
    assert chat.send_turn(system="You plan trips.").recorder.statuses == [200, 200]
    assert (guard.counts.faults, caplog.text) == (0, "")


def test_stream_that_is_resumed_after_a_side_call_is_recorded_whole(url):
    guard = Guard(strict=True)
    chat = create_small_chunk_chat(url, guard)
    with chat.client.messages.stream(messages=[QUESTION], **chat.fields) as stream:
        chat.messages = read_until_text(stream)
        chat.send_turn()
        content = stream.get_final_message().content
    content[1].text = "Rewritten."
    chat.messages = [QUESTION, {"role": "assistant", "content": content}]
    with pytest.raises(BrokenThinkingError, match=r"messages\.1\.content\.2"):
        chat.send_turn()
    assert guard.counts.faults == 0


def test_edit_after_a_partly_read_async_stream_is_found(url):
    async def split_chunks(data):
        for start in range(0, len(data), 16):
            yield data[start : start + 16]

    def forward_request(request):
        with httpx2.HTTPTransport(verify=False) as transport:
            data = transport.handle_request(request).read()
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=split_chunks(data))

    async def run_conversation():
        http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(forward_request))
        options = {"base_url": url, "api_key": "test-key", "http_client": http_client}
        async with anthropic.AsyncAnthropic(middleware=[Guard(strict=True)], **options) as client:
            async with client.messages.stream(model=MODEL, max_tokens=2000, messages=[QUESTION]) as stream:
                async for _ in stream.text_stream:
                    break
                reply = {"role": "assistant", "content": stream.current_message_snapshot.content}
            await client.messages.create(
                model=MODEL, max_tokens=2000, system="Another.", messages=[QUESTION, reply, QUESTION]
            )

    with pytest.raises(BrokenThinkingError, match="system_rerendered"):
        asyncio.run(run_conversation())
