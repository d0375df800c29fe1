"""Prompt caching and usage totals."""

import json

import pytest
from support import make_text_block

from thinkbind import Usage

LONG_PROMPT = "You plan trips. " * 1000
ONE_HOUR = {"type": "ephemeral", "ttl": "1h"}


def count_breakpoints(request):
    return json.dumps(request).count('"cache_control"')


@pytest.mark.parametrize("platform", ["anthropic", "bedrock", "mantle", "vertex"])
@pytest.mark.parametrize("has_reminders", [False, True])
def test_each_request_reads_the_previous_one_from_the_cache(chat_factory, transport, platform, has_reminders):
    chat = chat_factory(platform, system=f"{LONG_PROMPT} {platform} {has_reminders}")
    cached_tokens = 0
    for _ in range(3):
        if has_reminders:
            chat.remind("Be brief.")
        reply = chat.send("And then?")
        assert (reply.usage.cache_read_input_tokens, reply.input_transformations) == (cached_tokens, [])
        assert count_breakpoints(transport.last_request) == 1
        cached_tokens += reply.usage.cache_creation_input_tokens
    assert cached_tokens > 2000
    assert count_breakpoints(chat.messages) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"cache_control": ONE_HOUR},
        {"extra_body": {"cache_control": ONE_HOUR}},
        {"system": [make_text_block("You plan trips.", cache_control=ONE_HOUR)]},
    ],
)
@pytest.mark.parametrize("platform", ["anthropic", "bedrock"])
def test_no_breakpoint_is_added_to_those_of_the_user(chat_factory, transport, platform, options):
    chat_factory(platform, **options).send("Plan.")
    assert count_breakpoints(transport.last_request) == json.dumps(transport.last_request).count('"1h"') == 1


def test_only_the_newest_breakpoints_of_the_user_are_sent(chat_factory, transport):
    chat = chat_factory(system=[make_text_block("You plan trips.", cache_control=ONE_HOUR)])
    for _ in range(5):
        chat.send([make_text_block("And then?", cache_control=ONE_HOUR)])
    assert list(map(count_breakpoints, transport.last_request["messages"][::2])) == [0, 0, 1, 1, 1]
    assert (count_breakpoints(chat.messages), set(transport.statuses)) == (5, {200})


def test_disabled_caching_is_stored(chat_factory, journal_opener, transport):
    chat_factory(cache_control=None).close()
    journal_opener().fork().send("Plan.")
    assert count_breakpoints(transport.last_request) == 0


def test_usage_totals_survive_rewind_forget_and_open(chat_factory, journal_opener):
    with chat_factory(system=LONG_PROMPT) as chat:
        usages = [chat.send(text).usage for text in ("Use hunter2.", "Two.", "Three.")]
        chat.rewind()
        token_fields = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
        assert chat.usage == Usage(3, *(sum(getattr(usage, name) for usage in usages) for name in token_fields))
        for simple in (False, True):
            before = chat.usage
            assert chat.compact(simple=simple)
            assert chat.usage.requests == before.requests + 1
            assert chat.usage.total_tokens > before.total_tokens + 2000
            chat.send("Use hunter2.")
        before = chat.usage
        chat.forget("hunter2")
        assert chat.fork().usage == Usage()
    assert journal_opener().usage == before
