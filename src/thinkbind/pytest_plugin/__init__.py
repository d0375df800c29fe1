"""The pytest plugin: the `thinkbind` fixture, and the hook that fails a test whose traffic has an error.

pytest loads this module in every run, including suites that never use the fixture. It therefore imports the rest of
thinkbind lazily, and uses nothing newer than pytest 6.2 and pluggy 0.13.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from thinkbind.pytest_plugin.fixture import Thinkbind

_active_fixtures: dict[pytest.Item, Thinkbind] = {}  # `item.stash` needs pytest 7


@pytest.fixture
def thinkbind(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Thinkbind]:
    """Point Anthropic clients at a simulator, and fail the test if its traffic breaks preserved thinking."""
    from thinkbind.pytest_plugin.fixture import start_fixture

    with start_fixture(tmp_path_factory.mktemp("thinkbind"), monkeypatch) as fixture:
        _active_fixtures[request.node] = fixture
        yield fixture
        del _active_fixtures[request.node]
    # A request whose client did not wait for the response is certain to be analyzed only after the server has stopped.
    if message := fixture.build_teardown_failure_message():
        pytest.fail(message, pytrace=False)


# `wrapper=True` needs pluggy 1.1. `tryfirst` makes this the outermost wrapper, so raising skips no other's teardown.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    """Check the traffic after the test body. In the fixture's teardown, a finding would be an error, not a failure."""
    __tracebackhide__ = True
    outcome = yield
    if fixture := _active_fixtures.get(item):
        try:
            _check_traffic(item, fixture, outcome.excinfo[1] if outcome.excinfo else None)
        except (Exception, pytest.fail.Exception) as failure:
            if not hasattr(outcome, "force_exception"):  # before pluggy 1.1
                raise
            outcome.force_exception(failure)


def _check_traffic(item: pytest.Item, fixture: Thinkbind, test_error: BaseException | None) -> None:
    """Fail or warn about the traffic of `item`. `test_error` is what the test body raised, if anything."""
    __tracebackhide__ = True
    from thinkbind.protocol.errors import parse_rejected_block

    if test_error is None:
        if message := fixture.build_failure_message():
            pytest.fail(message, pytrace=False)
        for warning in fixture.list_warnings():
            item.warn(pytest.PytestWarning(warning))
    elif isinstance(test_error, Exception | pytest.fail.Exception) and (message := fixture.build_failure_message()):
        if not isinstance(test_error, AssertionError) and parse_rejected_block(str(test_error)):
            pytest.fail(message, pytrace=False)  # the finding is more specific than the API's 400
        item.add_report_section("call", "thinkbind", message)
