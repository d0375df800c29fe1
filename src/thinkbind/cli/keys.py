"""The `thinkbind keys` commands."""

import sys

import click

from thinkbind.cli.options import SecondsRange
from thinkbind.errors import ThinkbindError


@click.group("keys", no_args_is_help=False)
def manage_keys() -> None:
    """Manage the keys that seal thinking."""


@manage_keys.command("list")
def list_keys() -> None:
    """Show the keys, oldest first."""
    from thinkbind.sealing import KeyRing

    ring = KeyRing()
    print(ring.path)
    for key in ring.keys:
        role = "seals and opens" if key == ring.sealing_key else "opens"
        print(f"{key.id}  {key.seals_from:%Y-%m-%d %H:%M:%S} UTC  {role}")


@manage_keys.command("rotate")
@click.option(
    "--after",
    default=0,
    type=SecondsRange(0, 10**8),
    metavar="SECONDS",
    help="The delay before the key seals, to copy the key ring to other machines.",
)
def rotate_key(after: float) -> None:
    """Add a new sealing key. Older keys still open the signatures that they sealed."""
    from thinkbind.sealing import KeyRing

    key = KeyRing().rotate_key(after)
    print(f"{key.id} seals from {key.seals_from:%Y-%m-%d %H:%M:%S} UTC")


@manage_keys.command("retire")
@click.argument("key_id", metavar="ID")
def retire_key(key_id: str) -> None:
    """Remove a key. Thinking that it sealed is rejected from then on."""
    from thinkbind.sealing import KeyRing

    KeyRing().retire_key(key_id.lower())
    print(f"{key_id} is retired")


@manage_keys.command("hash")
def hash_api_key() -> None:
    """Hash an API key for the config file. It is read from standard input."""
    from thinkbind.server.accounts import hash_key

    key = click.prompt("API key", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.read()
    if not key.strip():
        raise ThinkbindError("no key was given on standard input")
    print(f"sha256:{hash_key(key.strip().encode())}")
