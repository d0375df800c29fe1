"""The `thinkbind audit` command."""

import os
import re
import sys

import click
from click import IntRange, option

from thinkbind.cli.output import write_stdout
from thinkbind.errors import ThinkbindError

_KEY_VARIABLE = "THINKBIND_GATEWAY_KEY"


@click.command("audit")
@click.argument("url")
@option("--model", default="claude-fable-5-1", metavar="NAME", help="A model that the gateway routes to the simulator.")
@option("--key-variable", metavar="NAME", help=f"The variable with the gateway's key; by default {_KEY_VARIABLE}.")
@option("--host", default="127.0.0.1", metavar="ADDRESS", help="The simulator's listen address.")
@option("--port", default=8787, type=IntRange(1, 65535), metavar="N", help="The port of the gateway's upstream.")
@option("--timeout", default=30, type=IntRange(1, 3600), metavar="SECONDS", help="The timeout for each response.")
@option(
    "--format",
    "report_format",
    default="text",
    type=click.Choice(["text", "json"], case_sensitive=False),
    help="The format of the report.",
)
def audit_gateway(
    url: str, model: str, key_variable: str | None, host: str, port: int, timeout: int, report_format: str
) -> None:
    """Test whether a gateway that you run preserves thinking.

    URL is the base URL that the gateway's clients use. First set the gateway's upstream to http://127.0.0.1:8787, where
    the audit starts the simulator.
    """
    from thinkbind.audit import Gateway, render_json, render_text, run_audit

    report = run_audit(Gateway(url, model, _read_gateway_key(key_variable), timeout), host, port)
    if report_format == "json":
        write_stdout(render_json(report), "utf-8")
    else:
        write_stdout(render_text(report))
    sys.exit(report.exit_status)


def _read_gateway_key(variable: str | None) -> str:
    """Return the key in the environment variable `variable`, or in the default one, or else a dummy key.

    Errors do not quote `variable`, since the user may have passed the key itself by mistake.
    """
    key = os.environ.get(variable or _KEY_VARIABLE, "").strip()
    if variable and not key:
        raise ThinkbindError("--key-variable: no environment variable of that name is set")
    if not re.fullmatch("[ -~]*", key):
        raise ThinkbindError("the gateway's key contains a character that is invalid in an HTTP header")
    return key or "thinkbind-dummy-key"
