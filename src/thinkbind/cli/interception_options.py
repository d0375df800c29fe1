"""The `--intercept` and `--no-intercept` options of `run` and `probe`."""

import click

from thinkbind.cli.options import CommandFunction
from thinkbind.errors import ThinkbindError


def intercept_options(command: CommandFunction) -> CommandFunction:
    """Add the parameters `intercept_hosts: tuple[str, ...]` and `no_intercept: bool` to `command`."""
    # It is eager so that `_validate_hosts` can read its value.
    add_no_intercept = click.option(
        "--no-intercept", is_flag=True, is_eager=True, help="Set no proxy or certificate variables for the command."
    )
    add_intercept = click.option(
        "--intercept",
        "intercept_hosts",
        multiple=True,
        metavar="HOST",
        callback=_validate_hosts,
        help="Also send the requests for this host, such as a gateway, to the simulator.",
    )
    return add_intercept(add_no_intercept(command))


def _validate_hosts(context: click.Context, parameter: click.Parameter, hosts: tuple[str, ...]) -> tuple[str, ...]:
    """Return `hosts`. Raises `ThinkbindError` if one is invalid, or if `--no-intercept` is also given."""
    if hosts and not context.resilient_parsing:
        from thinkbind.runner.interception.hosts import parse_host

        if context.params.get("no_intercept") is True:
            raise ThinkbindError("--intercept cannot be combined with --no-intercept")
        for host in hosts:
            parse_host(host)
    return hosts
