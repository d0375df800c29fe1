"""The `thinkbind wrap` command."""

import sys

import click
from click import option

from thinkbind.cli import options
from thinkbind.cli.repair_options import create_state_store, dry_run_option, state_options, user_text_option
from thinkbind.repair.options import RepairOptions


@click.command("wrap", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@option("--upstream", metavar="URL", help="Where requests go. By default ANTHROPIC_BASE_URL, or else the Claude API.")
@option(
    "--upstream-proxy",
    envvar="THINKBIND_UPSTREAM_PROXY",
    metavar="URL",
    help="An HTTP proxy through which to reach the upstream. By default HTTPS_PROXY.",
)
@user_text_option
@dry_run_option
@state_options
@options.rules
def wrap_command(
    command: tuple[str, ...],
    upstream: str | None,
    upstream_proxy: str | None,
    repair_user_text: bool,
    repair_dry_run: bool,
    database: str | None,
    max_storage: int,
    repair_ttl: float,
    rules: str,
) -> None:
    """Run an agent with your own credentials, and repair its edits.

    This changes what the model reads: changes to the system prompt and the tools become appended messages. The exit
    status is that of COMMAND.
    """
    from thinkbind.binding.models import load_rules
    from thinkbind.repair.interceptor import RepairInterceptor
    from thinkbind.runner.wrap import create_upstream, run_wrapped

    upstream_client = create_upstream(upstream, upstream_proxy)
    repair_options = RepairOptions(
        repair_user_text, repair_dry_run, skips_accepted_edits=True, ignores_bearer_token=True
    )
    store = create_state_store(database, max_storage, repair_ttl)
    repair = RepairInterceptor(load_rules(rules), repair_options, store)
    store.connect()
    status, lines = run_wrapped(command, upstream_client, repair)
    for line in lines:
        click.echo(f"thinkbind: {line}", err=True)
    sys.exit(status)
