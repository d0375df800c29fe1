"""The `thinkbind serve` command."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import IntRange, option

from thinkbind.cli import options
from thinkbind.errors import ThinkbindError

if TYPE_CHECKING:
    from thinkbind.backends.base import Backend
    from thinkbind.backends.openai.catalog import HostedModels
    from thinkbind.backends.simulator import SimulatorOptions
    from thinkbind.binding.models import Rules
    from thinkbind.server.accounts import Accounts
    from thinkbind.server.app import ServerApp
    from thinkbind.server.config import ServerConfig
    from thinkbind.server.factory import ServerOptions


@click.command("serve")
@option("--host", default="127.0.0.1", metavar="ADDRESS", help="A non-loopback address needs accounts in --config.")
@option("--port", default=8787, type=options.PORT, metavar="N", help="0 selects a free port.")
@option("--config", type=options.PATH, metavar="FILE", help="A TOML file of accounts and models.")
@option("--backend", metavar="URL", help="An OpenAI-compatible model server, instead of the simulator.")
@option(
    "--database",
    envvar="THINKBIND_DATABASE",
    show_envvar=True,
    metavar="URL",
    help="A postgresql:// URL, to share the database between machines.",
)
@option("--max-storage", default=2048, type=IntRange(1), metavar="MB", help="The size limit of the database.")
@option(
    "--max-buffer",
    default=128,
    type=IntRange(1),
    metavar="MB",
    help="The size limit of the request bodies that each process holds at once.",
)
@option("--workers", default=1, type=IntRange(1, 256), metavar="N", help="The number of server processes.")
@options.rules
@options.fetch_host
@options.record
@options.simulator
@options.model
@options.keep_going
def serve_api(
    host: str,
    port: int,
    config: Path | None,
    backend: str | None,
    database: str | None,
    max_storage: int,
    max_buffer: int,
    workers: int,
    rules: str,
    fetch_hosts: tuple[str, ...],
    record: Path | None,
    model: str | None,
    keep_going: bool,
    **simulator_arguments: Any,
) -> None:
    """Serve a Messages API that seals thinking and enforces its rules."""
    from thinkbind.server import hosting
    from thinkbind.server.accounts import Accounts
    from thinkbind.server.config import load_config
    from thinkbind.server.factory import ServerOptions

    server_config = load_config(config, backend)
    accounts = Accounts(server_config.accounts, str(config or "config"))
    if backend is not None or server_config.models:
        if flag := options.find_explicit_option(*simulator_arguments, "keep_going", "rules", "model"):
            raise ThinkbindError(f"{flag} is for the simulator, and cannot be used with a real model")
        build_backend = partial(_build_hosted_backend, _load_hosted_models(server_config, backend, record), str(config))
    elif workers > 1 and options.find_explicit_option("script", "inflate_at", "faults"):
        raise ThinkbindError("--script, --inflate-at and --fault count requests, so they need --workers 1")
    else:
        build_backend = partial(_build_simulator_backend, rules, options.build_simulator_options(**simulator_arguments))
    server_options = ServerOptions(
        database=database,
        capacity_bytes=max_storage * 2**20,
        max_buffered_bytes=max_buffer * 2**20,
        fetch_hosts=fetch_hosts,
        keep_going=keep_going,
        is_multiprocess=workers > 1 or database is not None,
        resume_batches=True,
    )
    app_factory = partial(_build_server_app, build_backend, accounts, record, model, server_options)
    app = app_factory()  # also in the parent, so that bad input gives one error line and not a crash in every worker
    storage = app.service.validator.storage
    storage.database.check_connection()
    storage.close()
    listener = hosting.create_listener(host, port)
    if app.accounts.accepts_any_key and not hosting.is_loopback(listener):
        raise ThinkbindError(f"--host {host}: any key would be accepted; name the accounts in a --config file")
    print(f"listening on {hosting.get_listener_url(listener)}", flush=True)
    hosting.serve_forever(app_factory if workers > 1 else lambda: app, listener, workers)


def _load_hosted_models(config: "ServerConfig", backend: str | None, record: Path | None) -> "HostedModels":
    """Return the models of `config`, or if it has none, those that the server at the URL `backend` lists."""
    from thinkbind.backends.openai.catalog import HostedModels
    from thinkbind.backends.openai.discovery import discover_models

    if record and (exposed := [name for name, model in config.models.items() if model.show == "full"]):
        raise ThinkbindError(f'--record would write down the reasoning of {exposed[0]!r}, which has show = "full"')
    return HostedModels(config.models, config.default_fallback) if config.models else discover_models(backend or "")


def _build_hosted_backend(hosted: "HostedModels", source: str) -> "tuple[Rules, Backend]":
    """Return the rules and the backend for self-hosted models. `source` names the config file in errors."""
    from thinkbind.backends.openai.backend import OpenAIBackend
    from thinkbind.backends.openai.catalog import HostedRules

    return HostedRules(hosted, source), OpenAIBackend(hosted)


def _build_simulator_backend(rules: str, simulator_options: "SimulatorOptions") -> "tuple[Rules, Backend]":
    """Return the rules that `rules` names, and a simulator."""
    from thinkbind.backends.simulator import Simulator
    from thinkbind.binding.models import load_rules

    return load_rules(rules), Simulator(simulator_options)


def _build_server_app(
    build_backend: "Callable[[], tuple[Rules, Backend]]",
    accounts: "Accounts",
    record: Path | None,
    model_id: str | None,
    server_options: "ServerOptions",
) -> "ServerApp":
    """Build the app of one worker. The arguments are picklable, so that each worker process can call this."""
    from thinkbind.captures.writer import CaptureWriter
    from thinkbind.flow import Interceptor
    from thinkbind.server.factory import build_app
    from thinkbind.server.messages.substitution import ModelSubstitution

    rules, backend = build_backend()
    interceptors: list[Interceptor] = [CaptureWriter(record)] if record else []
    if model_id is not None:
        interceptors.insert(0, ModelSubstitution(rules, model_id, logging.getLogger("thinkbind").warning))
    return build_app(rules, backend, server_options, accounts, interceptors)
