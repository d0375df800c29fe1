"""The notes that `run` and `probe` make about the connections of a command."""

from collections.abc import Collection, Iterator

from thinkbind.analysis.outcome import Note, NoteKind
from thinkbind.runner.interception import ConnectionLog

_MAX_LISTED_HOSTS = 5


def iter_connection_notes(connection_log: ConnectionLog) -> Iterator[Note]:
    """Yield a note for each kind of connection to an intercepted host that did not reach the session."""
    if hosts := connection_log.failed_handshake_hosts:
        text = f"a TLS handshake for {_format_hosts(hosts)} failed; a client with its own roots rejects interception"
        yield Note(NoteKind.HINT, text)
    if hosts := connection_log.other_vendor_hosts:
        text = f"requests that were not recognized as Claude's went on to {_format_hosts(hosts)}, unchecked"
        yield Note(NoteKind.HINT, text)


def describe_missing_requests(
    connection_log: ConnectionLog, has_failed: bool, is_intercepted: bool, host_option: str = "--intercept"
) -> str:
    """Return what is known about a command that sent no request. `host_option` is the option that names a host."""
    text = "no request arrived before the command failed" if has_failed else "no request arrived"
    if hosts := connection_log.other_hosts:
        return f"{text}; it asked for {_format_hosts(hosts)}: if its model is there, name that host with {host_option}"
    if has_failed:
        return f"{text}; see what it printed"
    ignored = "the base URL and proxy variables" if is_intercepted else "the base URL variables"
    return f"{text}; either the command sent none, or its client ignores {ignored}"


def _format_hosts(hosts: Collection[str]) -> str:
    suffix = f" and {len(hosts) - _MAX_LISTED_HOSTS} more" if len(hosts) > _MAX_LISTED_HOSTS else ""
    return ", ".join(sorted(hosts)[:_MAX_LISTED_HOSTS]) + suffix
