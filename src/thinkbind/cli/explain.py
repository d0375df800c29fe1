"""The `thinkbind explain` command."""

import sys

import click

from thinkbind.cli.options import complete_cause
from thinkbind.cli.output import write_stdout

_MAX_INPUT_BYTES = 2**26


@click.command("explain", context_settings={"ignore_unknown_options": True})  # a pasted error may hold dashes
@click.argument("words", nargs=-1, metavar="[CAUSE | ERROR... | -]", shell_complete=complete_cause)
def explain_cause(words: tuple[str, ...]) -> None:
    """Explain a cause or an API error. Without arguments, list the causes."""
    from thinkbind.reports import manual

    query = " ".join(words)
    if query == "-" or not (query or sys.stdin.isatty()):
        query = sys.stdin.buffer.read(_MAX_INPUT_BYTES).decode("utf-8-sig", "replace")
    if not query.strip():
        write_stdout(manual.render_index())
    else:
        write_stdout(manual.explain_query(query))
