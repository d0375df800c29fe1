"""Runs the documented examples that start or need a server. Only their ports, hosts and paths are replaced."""

import subprocess
import sys
from contextlib import contextmanager

import psycopg
from manual import (
    apply_replacements,
    list_code_blocks,
    list_commands,
    list_exit_statuses,
    parametrize_example,
    run_script,
    start_shell,
)
from model_server import build_reasoning_reply, start_model_server
from services import find_free_port, find_program, start_nginx, start_postgres, wait_until
from support import ROOT, ScriptedConversation, build_clean_environment, send_request

ANY_PORT = {"thinkbind serve": "thinkbind serve --port 0"}


@contextmanager
def start_example_server(script, home, **env):
    """Start `script` in a shell, and yield the URL on its first output line while it runs."""
    with start_shell(script, home, **env) as process:
        first_line = process.stdout.readline()
        assert first_line.startswith("listening on http://127.0.0.1:"), first_line
        yield first_line.split()[-1]


def run_python_example(page, url, home, **env):
    """Run the first Python block of `page` against `url`, and return the completed process."""
    code = apply_replacements(list_code_blocks(page, "python")[0], {"http://127.0.0.1:8787": url})
    argv = [sys.executable, "-c", code]
    return subprocess.run(argv, env=build_clean_environment(home, **env), capture_output=True, text=True, timeout=120)


@contextmanager
def start_deployment(script, home):
    """Run `script` with the documented config, check authentication and binding, and yield the id of a new batch."""
    (home / "server.toml").write_text(list_code_blocks("docs/serve.md", "toml")[0])
    with start_example_server(apply_replacements(script, ANY_PORT), home, RESEARCH_KEY="of-research") as url:
        assert ScriptedConversation(url, key="of-nobody").send_messages().status == 401
        conversation = ScriptedConversation(url, key="secret").run_turns("thinking,text")
        assert "The `system` prompt differs" in conversation.send_messages(system="Changed.").error
        batch = {"requests": [{"custom_id": "one", "params": conversation.body}]}
        yield send_request(url, "POST", "/v1/messages/batches", batch, {"x-api-key": "of-research"}).message["id"]


@parametrize_example("docs/serve.md", "thinkbind serve")
def test_the_server_rejects_the_edit_of_the_documented_client(script, tmp_path):
    with start_example_server(apply_replacements(script, ANY_PORT), tmp_path) as url:
        assert "The `system` prompt differs" in run_python_example("docs/serve.md", url, tmp_path).stderr


@parametrize_example("docs/deployment.md", "THINKBIND_HOME")
def test_a_single_machine_deployment_creates_files_with_mode_600(script, tmp_path):
    home = tmp_path / "lib"
    with start_deployment(apply_replacements(script, {"/var/lib/thinkbind": home}), tmp_path):
        assert [(home / name).stat().st_mode & 0o777 for name in ("keys.json", "thinkbind.db")] == [0o600, 0o600]


@parametrize_example("docs/deployment.md", "THINKBIND_DATABASE")
def test_a_multi_machine_deployment_stores_batches_in_postgres(script, tmp_path):
    install, *rest = list_commands(script)
    assert install.startswith("pip install '.[postgres]'")
    with start_postgres() as database:
        replacements = {"postgresql://thinkbind:PASSWORD@db.internal/thinkbind": database.url, "0.0.0.0": "127.0.0.1"}
        with (
            start_deployment(apply_replacements("\n".join(rest), replacements), tmp_path) as batch_id,
            psycopg.connect(database.url) as connection,
        ):
            assert batch_id in connection.execute("select schema_to_xml('public', true, false, '')").fetchone()[0]


@parametrize_example("docs/backend.md", "thinkbind serve")
def test_the_backend_answers_the_documented_client(script, tmp_path):
    with start_model_server("small.gguf") as model:
        model.enqueue_replies(build_reasoning_reply("Somewhere old.", "Kyoto."))
        script = apply_replacements(script, {"http://127.0.0.1:8080/v1": model.url, **ANY_PORT})
        with start_example_server(script + "printenv THINKBIND_API_KEY >key", tmp_path) as url:
            key = (tmp_path / "key").read_text().strip()
            output = run_python_example("docs/backend.md", url, tmp_path, THINKBIND_API_KEY=key).stdout
    assert "thinking=''" in output
    assert "text='Kyoto.'" in output


@parametrize_example("docs/proxy.md", "thinkbind proxy")
def test_the_proxy_reports_an_edit(script, tmp_path, url):
    port = find_free_port()
    with start_example_server(
        apply_replacements(script, {"9788": f"{port} --port 0", "https://api.anthropic.com": url}), tmp_path
    ) as proxy:
        assert ScriptedConversation(proxy).run_turns("thinking,text").send_messages(system="Changed.").status == 400
        assert wait_until(
            lambda: b"system_rerendered" in send_request(f"http://127.0.0.1:{port}", "GET", "/metrics").data
        )


@parametrize_example("docs/repair.md", "thinkbind proxy")
def test_the_repairing_proxy_keeps_the_thinking(script, tmp_path, url):
    with start_example_server(
        apply_replacements(script, {"https://api.anthropic.com": f"{url} --port 0"}), tmp_path
    ) as proxy:
        response = ScriptedConversation(proxy).run_turns("thinking,text").send_messages(system="Changed.")
        assert (response.status, response.headers["thinkbind-repair"]) == (200, "repaired=system")


@parametrize_example("docs/repair.md", "thinkbind wrap")
def test_wrap_repairs_an_editing_agent(script, tmp_path, url):
    (tmp_path / "agent.py").write_text((ROOT / "tests/run/agents/clock_agent.py").read_text())
    [result] = run_script(script, tmp_path, ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="dummy")
    assert result.status == 0
    assert "thinkbind: repair changed" in result.output


@parametrize_example("docs/run.md", "--upstream")
def test_run_validates_traffic_to_an_upstream(script, tmp_path, url):
    (tmp_path / "agent.py").write_text((ROOT / "tests/run/agents/clock_agent.py").read_text())
    [result] = run_script(
        apply_replacements(script, {"https://api.anthropic.com": url}), tmp_path, ANTHROPIC_API_KEY="dummy"
    )
    assert result.status == 1
    assert "error[system_rerendered]" in result.output


@parametrize_example("docs/audit.md", "the-gateways-key")
def test_nginx_passes_the_audit(script, tmp_path):
    port = find_free_port()
    with start_nginx(f"http://127.0.0.1:{port}") as gateway:
        results = run_script(
            apply_replacements(script, {"http://127.0.0.1:4000": f"{gateway} --port {port}"}), tmp_path
        )
    assert list_exit_statuses(results) == [0, 0]
    assert "9 passed, 0 failed" in results[-1].output


@parametrize_example("docs/proxy.md", "promtool")
def test_the_alerts_pass_their_tests(script, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    [result] = run_script(apply_replacements(script, {"promtool": find_program("promtool")}), tmp_path)
    assert result.status == 0
    assert "SUCCESS" in result.output
