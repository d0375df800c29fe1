"""Fixtures for a `thinkbind serve --backend` process with mock model servers."""

from types import SimpleNamespace

import anthropic
import pytest
from model_server import start_model_server
from services import find_free_port
from support import ScriptedConversation, start_server

CONFIG = """
default_fallback = "other"
[accounts.second]
key_variables = ["SECOND_KEY"]
created = 2020-01-01

[models.main]
name = "org/main-7b"
aliases = ["claude-opus-4-5", "alias"]
[models.successor]
succeeds = ["main"]
[models.second_successor]
succeeds = ["successor"]
[models.bound]
account_bound = true
[models.a-claude-opus-4-5]
[models.b-claude-opus-4-5]
[models.opened]
think_tag = "template"
[models.tagged]
think_tag = "model"
replay = "tags"
system_role = true
images = false
special_text = ["###", "\\nUSER:"]
extra = { min_p = 0.1, chat_template_kwargs = { style = "brief" } }
[models.full]
show = "full"
[models.brief]
show = "summary"
[models.hasty]
timeout = 0.2
[models.other]
url = "%s"
[models.dead]
url = "http://127.0.0.1:%d/v1"
"""


@pytest.fixture(scope="session")
def deployment(tmp_path_factory):
    """A running server with the models in `CONFIG`, and its two model servers."""
    home = tmp_path_factory.mktemp("backend")
    with start_model_server() as main_server, start_model_server() as other_server, (home / "log").open("w") as log:
        (home / "server.toml").write_text(CONFIG % (other_server.url, find_free_port()))
        env = {
            "THINKBIND_API_KEY": "test-key",
            "SECOND_KEY": "second-key",
            "THINKBIND_BACKEND_KEY": "SECRET-of-the-backend",
            "http_proxy": other_server.url,  # must be ignored
        }
        with start_server(
            home, "serve", "--backend", main_server.url, "--config", "server.toml", env=env, stderr=log
        ) as server:
            yield SimpleNamespace(url=server.url, home=home, main_server=main_server, other_server=other_server)


@pytest.fixture
def model_server(deployment):
    """The main model server, reset. Teardown asserts that thinkbind logged no SECRET and no traceback."""
    for server in (deployment.main_server, deployment.other_server):
        server.replies.clear()
        server.requests.clear()
    yield deployment.main_server
    log = (deployment.home / "log").read_text()
    assert "SECRET" not in log and "Traceback" not in log


@pytest.fixture
def conversation(deployment, model_server):
    """A conversation with the model `main`."""
    return ScriptedConversation(deployment.url, model="main")


@pytest.fixture
def sdk_client(deployment, model_server):
    """An official SDK client for the deployment, with retries disabled."""
    with anthropic.Anthropic(base_url=deployment.url, api_key="test-key", max_retries=0) as client:
        yield client
