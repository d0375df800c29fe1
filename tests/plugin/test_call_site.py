"""Finding the line of user code that sent a request."""

import json
import sys

from thinkbind.call_site import find_blocked_call_site, find_call_site, list_frames


def test_library_frames_are_skipped():
    stack = json.loads("{}", object_hook=lambda _: list_frames(sys._getframe(1)))
    assert stack[0].f_globals["__name__"] == "json.decoder"
    assert find_call_site(stack).endswith("test_call_site.py:12 in test_library_frames_are_skipped")
    assert find_call_site(stack[:2]) is None


def test_there_is_no_blocked_call_site_without_a_pending_request():
    assert find_blocked_call_site() is None
