"""`thinkbind serve` as it is deployed: accounts, workers, keys, restarts, several machines."""

import sqlite3
import stat
from contextlib import ExitStack, closing
from hashlib import sha256

import anthropic
import pytest
from services import DATABASE_PASSWORD, start_nginx, start_postgres, wait_until
from support import ScriptedConversation, make_user_message, send_request, start_server

from thinkbind.protocol import betas

SONNET = {"model": "claude-sonnet-5-5"}
CACHED = {"cache_control": {"type": "ephemeral"}}


def build_continuation(reply):
    thread = {"type": "continue", "previous_message_id": reply.id}
    return {
        "thread": thread,
        "system": anthropic.omit,
        "tools": anthropic.omit,
        "messages": [make_user_message("More.")],
    }


def test_accounts_are_authenticated_linked_and_isolated(tmp_path, accounts, chat_factory):
    arguments, env = accounts
    with start_server(tmp_path, "serve", *arguments, env=env) as server:
        new, linked, old = (chat_factory(server.url, key=key) for key in ("new", "linked", "old"))
        for unauthorized_chat in (chat_factory(server.url), chat_factory(server.url, "bedrock", key="new")):
            with pytest.raises(anthropic.AuthenticationError):
                unauthorized_chat.send()
        linked.add_turn(**SONNET)
        assert new.get_transformations(messages=linked.messages, **SONNET) == []
        assert old.get_transformations(messages=linked.messages, **SONNET)[0][2] == "organization_binding_mismatch"
        assert "bound to a different" in linked.expect_error(system="New.", **SONNET)["message"]
        old.add_turn()
        assert old.get_transformations(system="New.")[0][0] == "thinking_mismatch_allowed"

        new.betas = linked.betas = [betas.THREADS]
        reply = new.send(thread={"type": "create"})
        batch = new.batches.create_batch({})
        file = new.client.beta.files.upload(file=b"x").id
        assert linked.expect_error(**build_continuation(reply))["details"]["error_code"] == "thread_not_found"
        files = linked.client.beta.files
        batches = linked.batches.api
        assert list(files.list()) == list(batches.list()) == []
        for operation, target in [(files.retrieve_metadata, file), (files.delete, file), (batches.cancel, batch)]:
            with pytest.raises(anthropic.NotFoundError):
                operation(target)


def test_startup_errors_are_one_line(cli, tmp_path, url):
    def get_startup_error(*arguments):
        result = cli("serve", "--port", "0", *arguments)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
        assert "hunter" not in result.stderr
        return result.stderr

    (tmp_path / "server.toml").write_text('[accounts.a]\nkey_variables = ["sk-hunter"]')
    assert "server.toml: accounts.a.key_variables" in get_startup_error("--config", "server.toml")
    assert "any key would be accepted" in get_startup_error("--host", "0.0.0.0")
    assert "%40" in get_startup_error("--database", f"postgresql://me:my@hunter@/db?host={tmp_path}")
    assert "already in use" in get_startup_error("--port", url.rpartition(":")[2])
    assert "not a database" in get_startup_error("--database", "sqlite:///server.toml")


def test_two_workers_stay_consistent_through_a_key_rotation(tmp_path, cli, url):
    def collect_usage(address):  # each request uses a new connection, which either worker may accept
        conversation = ScriptedConversation(address, key="two-workers", **CACHED)
        return conversation, [conversation.run_turn()["usage"] for _ in range(12)]

    with start_server(tmp_path, "serve", "--workers", 2) as server:
        conversation, worker_usage = collect_usage(server.url)
        assert worker_usage == collect_usage(url)[1]
        thread = {"type": "create"}
        for _ in range(12):
            body = {
                "model": "claude-fable-5-1",
                "max_tokens": 999,
                "messages": [make_user_message("More.")],
                "thread": thread,
            }
            reply = send_request(server.url, "POST", "/v1/messages", body, {"anthropic-beta": betas.THREADS}).message
            thread = {"type": "continue", "previous_message_id": reply["id"]}

        first = cli("keys", "list").stdout.splitlines()[1].split()[0]
        assert "rotate first" in cli("keys", "retire", first).stderr
        assert cli("keys", "rotate").returncode == 0
        assert [line.split("UTC  ")[1] for line in cli("keys", "list").stdout.splitlines()[1:]] == [
            "opens",
            "seals and opens",
        ]
        assert [conversation.run_turn()["input_transformations"] for _ in range(12)] == [[]] * 12
        assert cli("keys", "retire", first).returncode == 0
        assert "Invalid `signature`" in wait_until(
            lambda: (response := conversation.send_messages()).status == 400 and response.error
        )


def test_keys_hash_prints_the_sha256_digest(cli):
    assert cli("keys", "hash", input="secret\r\n").stdout == f"sha256:{sha256(b'secret').hexdigest()}\n"


def test_batch_completes_after_the_server_is_killed(tmp_path, chat_factory):
    with start_server(tmp_path, "serve") as server:
        batch = chat_factory(server.url).batches.create_batch(*[{}] * 1500)
        server.process.kill()
    path = tmp_path / "thinkbind" / "thinkbind.db"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE batch_items SET leased_until = leased_until - 10")  # expire the leases
    with start_server(tmp_path, "serve") as server:
        assert [result.type for result in chat_factory(server.url).batches.wait_for_results(batch)] == [
            "succeeded"
        ] * 1500


def test_full_disk_loses_no_stored_file(tmp_path, chat_factory):
    resource = pytest.importorskip("resource")
    with start_server(
        tmp_path, "serve", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20,) * 2)
    ) as server:
        chat = chat_factory(server.url)
        file_ids = []
        with pytest.raises(anthropic.InternalServerError, match="database failed"):
            for _ in range(50):
                file_ids.append(chat.client.beta.files.upload(file=bytes(100_000)).id)
        with pytest.raises(anthropic.InternalServerError, match="cannot hold the upload"):
            chat.client.beta.files.upload(file=bytes(3 * 2**20))
        assert chat.send().stop_reason == "end_turn"
        server.process.kill()
    with start_server(tmp_path, "serve") as server:
        assert [file.id for file in chat_factory(server.url).client.beta.files.list()] == file_ids[::-1] != []


def test_two_servers_behind_nginx_survive_server_and_database_failures(tmp_path, accounts, chat_factory, cli):
    arguments, env = accounts
    with ExitStack() as stack:
        database = stack.enter_context(start_postgres())
        log = stack.enter_context((tmp_path / "log").open("w"))
        env["THINKBIND_DATABASE"] = database.url
        servers = [
            stack.enter_context(start_server(tmp_path, "serve", *arguments, env=env, stderr=log)) for _ in range(2)
        ]
        chat = chat_factory(
            stack.enter_context(start_nginx(*(server.url for server in servers))), key="new", stream=True
        )
        chat.betas.append(betas.THREADS)
        files = chat.client.beta.files
        thread_replies = [chat.send(thread={"type": "create"})]
        uploads = [files.upload(file=b"x").id for _ in range(3)]

        def assert_service_works():
            for _ in range(2):
                assert chat.add_turn(**CACHED).input_transformations == []
                thread_replies.append(chat.send(**build_continuation(thread_replies[-1])))
                assert thread_replies[-1].usage.input_tokens > thread_replies[-2].usage.input_tokens
            assert chat.send(**CACHED).usage.cache_read_input_tokens > 0
            assert [file.id for file in files.list(limit=1)] == uploads[::-1]

        assert_service_works()
        batch = chat_factory(servers[0].url, key="new").batches.create_batch(*[{}] * 450)
        servers[0].process.kill()
        servers[0].process.wait()
        assert_service_works()

        database.stop()
        with pytest.raises(anthropic.InternalServerError, match="database failed") as error_info:
            files.list()
        assert chat.add_turn(**CACHED).input_transformations == []  # the check needs no database
        refused = cli("serve", "--port", "0", env=env)
        assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)

        database.start()
        assert_service_works()
        assert [result.type for result in chat.batches.wait_for_results(batch)] == ["succeeded"] * 450
    assert DATABASE_PASSWORD not in error_info.value.message + refused.stderr + (tmp_path / "log").read_text()
