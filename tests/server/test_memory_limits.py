"""The bound on buffered request bodies, requests with very many blocks, and compressed request bodies."""

import gzip
import json
import socket
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest
from services import wait_until
from support import make_text_block, make_user_message, send_request, start_server

MB = 2**20
REQUEST = {"model": "claude-fable-5-1", "max_tokens": 500, "messages": [make_user_message("Hello.")]}
BATCH = {"requests": [{"custom_id": "first", "params": REQUEST}]}


def pad_json(document, size_bytes):
    """Return the JSON of `document`, padded with whitespace to `size_bytes`."""
    return json.dumps(document).encode().ljust(size_bytes)


def build_image_request(size_bytes):
    """Return a request of `size_bytes` that fits in the context window."""
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * (size_bytes - 999)}}
    return pad_json(REQUEST | {"messages": [make_user_message(image)]}, size_bytes)


def start_upload(stack, url, content_length, sent_bytes):
    """Send the start of a request, and leave its connection open until `stack` closes."""
    address = urlsplit(url)
    connection = stack.enter_context(socket.create_connection((address.hostname, address.port)))
    head = b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\nx-api-key: key\r\ncontent-length: %d\r\n\r\n"
    connection.sendall(head % content_length + b" " * sent_bytes)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_concurrent_large_requests_stay_under_a_memory_cap(tmp_path):
    body = build_image_request(30 * MB)
    with start_server(tmp_path, "serve") as server, ThreadPoolExecutor(30) as pool:
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_AS, (700 * MB, 700 * MB))
        responses = list(pool.map(lambda _: send_request(server.url, "POST", "/v1/messages", body), range(30)))
        assert {response.status for response in responses} == {200, 529}
        assert send_request(server.url, "POST", "/v1/messages", build_image_request(128 * MB)).status == 200


def test_bodies_past_the_bound_get_529_until_memory_is_released(server_factory):
    body = pad_json(REQUEST, 3 * MB)
    with server_factory(max_buffered_bytes=4 * MB) as url:
        with ExitStack() as stack:
            for _ in range(4):
                start_upload(stack, url, 100 * MB, MB * 9 // 10)
            wait_until(lambda: send_request(url, "POST", "/v1/messages", body).status == 529)
            for path, data, headers in [
                ("/v1/messages", gzip.compress(body), {"content-encoding": "gzip"}),
                ("/v1/messages/batches", pad_json(BATCH, 3 * MB), {}),
            ]:
                response = send_request(url, "POST", path, data, headers)
                assert (response.status, response.json["error"]["type"]) == (529, "overloaded_error")
                assert response.headers["retry-after"] == "1"
            assert send_request(url, "POST", "/v1/messages", REQUEST).status == 200
        wait_until(lambda: send_request(url, "POST", "/v1/messages", pad_json(REQUEST, 9 * MB)).status == 200)


def test_content_length_alone_reserves_no_memory(server_factory):
    with server_factory(max_buffered_bytes=MB) as url, ExitStack() as stack:
        for _ in range(3):
            start_upload(stack, url, 100 * MB, 1)
        assert send_request(url, "POST", "/v1/messages/batches", pad_json(BATCH, 9 * MB)).status == 200


def test_request_with_many_blocks_does_not_stall_others(tmp_path):
    message = make_user_message(*map(str, range(300_000)))
    body = json.dumps(REQUEST | {"messages": [message]}).encode()
    with start_server(tmp_path, "serve") as server, ThreadPoolExecutor(1) as pool:
        latencies = []
        large_request = pool.submit(send_request, server.url, "POST", "/v1/messages/count_tokens", body)
        while not large_request.done():
            start_time = time.monotonic()
            assert send_request(server.url, "POST", "/v1/messages", REQUEST).status == 200
            latencies.append(time.monotonic() - start_time)
    assert large_request.result().message["input_tokens"] > 300_000
    assert max(latencies) < sum(latencies) / 3


@pytest.mark.parametrize(("block_count", "request_count"), [(70_000, 5), (20_000, 36)])
def test_requests_with_many_blocks_are_not_retained(tmp_path, block_count, request_count):
    with start_server(tmp_path, "serve") as server:
        resident_sizes = []
        for index in range(request_count):
            messages = [make_user_message(f"Request {index}.", *["a"] * block_count), make_user_message("Go on.")]
            assert send_request(server.url, "POST", "/v1/messages", REQUEST | {"messages": messages}).status == 200
            resident_sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    assert resident_sizes[-1] - resident_sizes[request_count // 3] < 25 * MB


def test_request_with_many_blocks_gets_the_same_verdicts(server_url):
    messages = [make_user_message(*["a"] * 70_000)]
    request = REQUEST | {"messages": messages}
    reply = send_request(server_url, "POST", "/v1/messages", request, {"thinkbind-shape": "thinking,text"}).message
    messages += [{"role": "assistant", "content": reply["content"]}, make_user_message("Go on.")]
    assert send_request(server_url, "POST", "/v1/messages", request).status == 200
    response = send_request(server_url, "POST", "/v1/messages", request | {"system": [make_text_block("New.")]})
    assert "The `system` prompt differs" in response.json["error"]["message"]


def test_request_with_too_many_containers_is_rejected(server_url):
    body = json.dumps(REQUEST | {"metadata": [{}] * 1_000_000}).encode()
    response = send_request(server_url, "POST", "/v1/messages", body)
    assert response.status == 413
    assert "more than 1,000,000 JSON objects and arrays" in response.json["error"]["message"]


@pytest.mark.parametrize(("path", "document"), [("/v1/messages", REQUEST), ("/v1/messages/batches", BATCH)])
@pytest.mark.parametrize("size_bytes", [0, 3 * MB])
@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("GZIP", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("deflate", zlib.compress),
        ("identity", bytes),
    ],
)
def test_compressed_body_is_decoded(server_url, path, document, size_bytes, encoding, compress):
    body = compress(json.dumps(document).encode().rjust(size_bytes))
    assert send_request(server_url, "POST", path, body, {"content-encoding": encoding}).status == 200


@pytest.mark.parametrize(
    ("encoding", "body", "status", "expected"),
    [
        ("gzip", b"{}", 400, "not valid gzip data"),
        ("gzip", gzip.compress(b"{}")[:-1], 400, "it is truncated"),
        ("gzip", gzip.compress(b" " * MB) * 129, 413, "maximum allowed size of 128 MB"),
        ("compress", b"{}", 415, "only gzip and deflate"),
    ],
    ids=["corrupt", "truncated", "too large", "unsupported"],
)
def test_undecodable_body_is_rejected(server_url, encoding, body, status, expected):
    response = send_request(server_url, "POST", "/v1/messages", body, {"content-encoding": encoding})
    assert response.status == status
    assert expected in response.json["error"]["message"]
