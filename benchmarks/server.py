"""The request rate of `thinkbind serve` with all its checks, compared with aimock with and without `--strict`.

Without `--strict`, aimock gets the same bytes as thinkbind, and enforces nothing. With `--strict` it enforces prefix
binding and accepts only its own signatures, so it gets a conversation of the same size that it generated.
"""

import json
from urllib.error import HTTPError

from benchmarks.common import (
    compare_rates,
    create_sender,
    format_comparison,
    print_table,
    send_post,
    start_aimock,
    start_thinkbind,
)
from benchmarks.workloads import SIZES, build_conversation, encode_body

BINDING_BETA = "thinking-binding-controls-2026-08-01"


def assert_edit_is_rejected(url, body):
    """Raise an error unless the server at `url` rejects `body` with another system prompt, for its binding."""
    try:
        send_post(url, json.loads(body) | {"system": "Edited."}, anthropic_beta=BINDING_BETA)
    except HTTPError as error:
        if b"bound to a different conversation" in error.read():
            return
    raise RuntimeError(f"{url} does not enforce prefix binding")


def measure_rows(url, aimock_url, strict_aimock_url, **fields):
    """Yield one table row for each request size. `fields` are added to the request body."""
    for name, (size_bytes, turn_count) in SIZES.items():
        body = encode_body(build_conversation(create_sender(url), size_bytes, turn_count) | fields)
        assert_edit_is_rejected(url, body)
        strict_body = None
        if strict_aimock_url:
            send = create_sender(strict_aimock_url, shape_header="x_aimock_context")
            strict_body = encode_body(build_conversation(send, size_bytes, turn_count) | fields)
            assert_edit_is_rejected(strict_aimock_url, strict_body)
        targets = [(url, body), (aimock_url, body), (strict_aimock_url, strict_body)]
        rate, aimock_rate, strict_rate = compare_rates(targets, anthropic_beta=BINDING_BETA)
        comparisons = (*format_comparison(rate, aimock_rate), *format_comparison(rate, strict_rate))
        yield name, f"{len(body):,}", f"{rate:,.0f}", *comparisons


def main():
    """Print the tables for non-streamed and streamed responses."""
    with (
        start_thinkbind("serve") as (url, _),
        start_aimock() as aimock_url,
        start_aimock("--strict") as strict_aimock_url,
    ):
        for title, fields in (("Not streamed", {}), ("Streamed", {"stream": True})):
            header = (title, "Bytes", "thinkbind, requests/s", "aimock", "Ratio", "aimock --strict", "Ratio")
            print_table(header, measure_rows(url, aimock_url, strict_aimock_url, **fields))
