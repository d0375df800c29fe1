"""Fixtures and settings that all tests share."""

from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import ScriptedConversation, run_thinkbind, start_server

pytest_plugins = ["pytester"]

# `dev.py test --quick` runs these directories. Together they must take less than a minute on two cores.
QUICK_DIRECTORIES = [
    Path(__file__).parent / name
    for name in ("analysis", "binding", "captures", "compatibility", "protocol", "sealing", "simulator")
]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before pytest applies -m
def pytest_collection_modifyitems(items):
    """Mark every test outside `QUICK_DIRECTORIES` as slow."""
    for item in items:
        if not any(item.path.is_relative_to(directory) for directory in QUICK_DIRECTORIES):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _isolated_home(tmp_path, monkeypatch):
    """Point THINKBIND_HOME at a temporary directory, so that no test uses the developer's key ring."""
    monkeypatch.setenv("THINKBIND_HOME", str(tmp_path / "thinkbind"))


@pytest.fixture
def cli(tmp_path):
    """A function that runs `thinkbind ARGUMENTS...` in `tmp_path` and returns the completed process."""
    return partial(run_thinkbind, tmp_path)


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    """The base URL of a `thinkbind serve` process that all tests share."""
    with start_server(tmp_path_factory.mktemp("server"), "serve", "--fetch-host", "127.0.0.1") as server:
        yield server.url


@pytest.fixture
def conversation(url):
    """A new `ScriptedConversation` with the shared server."""
    return ScriptedConversation(url)
