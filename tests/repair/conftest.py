"""Fixtures for repair: proxies in front of the shared server."""

import pytest
from repair.driver import start_repairing_proxy


@pytest.fixture
def proxy(url):
    """A running `RepairingProxy` with the default options."""
    with start_repairing_proxy(url) as proxy:
        yield proxy


@pytest.fixture
def user_text_proxy(url):
    """A running `RepairingProxy` that also restores user text."""
    with start_repairing_proxy(url, restores_user_text=True) as proxy:
        yield proxy
