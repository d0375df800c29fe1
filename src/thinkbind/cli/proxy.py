"""The `thinkbind proxy` command."""

from pathlib import Path

import click
from click import IntRange, option

from thinkbind.cli import options
from thinkbind.cli.repair_options import create_state_store, dry_run_option, repair_options, state_options
from thinkbind.errors import ThinkbindError
from thinkbind.repair.options import RepairOptions


@click.command("proxy")
@option("--upstream", required=True, metavar="URL", help="Where requests go, such as https://api.anthropic.com.")
@option(
    "--upstream-proxy",
    envvar="THINKBIND_UPSTREAM_PROXY",
    metavar="URL",
    help="An HTTP proxy through which to reach the upstream, such as http://USER:PASSWORD@proxy.internal:3128.",
)
@option("--host", default="127.0.0.1", metavar="ADDRESS", help="The address that clients connect to.")
@option("--port", default=8788, type=options.PORT, metavar="N", help="0 picks a free port.")
@option(
    "--monitor-host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="The address of the metrics and the report page, which have no authentication.",
)
@option("--monitor-port", default=0, type=options.PORT, metavar="N", help="0 picks a free port.")
@option("--memory", default=512, type=IntRange(1), metavar="MB", help="The limit for the ledger and buffered bodies.")
@option("--label-header", metavar="NAME", help="A request header that names the owner, for metrics, logs and reports.")
@repair_options
@dry_run_option
@state_options
@options.record
@options.rules
def serve_proxy(
    upstream: str,
    upstream_proxy: str | None,
    host: str,
    port: int,
    monitor_host: str,
    monitor_port: int,
    memory: int,
    label_header: str | None,
    repair: RepairOptions | None,
    database: str | None,
    max_storage: int,
    repair_ttl: float,
    record: Path | None,
    rules: str,
) -> None:
    """Forward traffic and report the edits in it. It changes nothing without --repair."""
    from thinkbind.binding.models import load_rules
    from thinkbind.captures.writer import CaptureWriter
    from thinkbind.proxy.owner_labels import OwnerLabels
    from thinkbind.proxy.service import ProxySettings, run_proxy
    from thinkbind.proxy.upstream import Upstream
    from thinkbind.server.hosting import create_listener

    if not repair and (flag := options.find_explicit_option("database", "max_storage", "repair_ttl")):
        raise ThinkbindError(f"{flag} has no effect without --repair")
    upstream_client = Upstream(upstream, upstream_proxy)
    settings = ProxySettings(load_rules(rules), memory * 2**20, repair_options=repair)
    if label_header is not None:
        settings.owner_labels = OwnerLabels(label_header)
    if repair:
        settings.repair_store = create_state_store(database, max_storage, repair_ttl)
    with create_listener(host, port) as listener, create_listener(monitor_host, monitor_port) as monitoring_listener:
        settings.writer = CaptureWriter(record) if record else None
        run_proxy(upstream_client, listener, monitoring_listener, settings)
