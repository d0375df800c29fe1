"""The repair options that `proxy`, `wrap`, `run` and `probe` share."""

from functools import wraps
from typing import TYPE_CHECKING, Any

from click import IntRange, option

from thinkbind.cli.options import CommandFunction, SecondsRange
from thinkbind.repair.options import DEFAULT_LIFETIME_HOURS, DEFAULT_MAX_STORAGE_MEGABYTES, RepairOptions

if TYPE_CHECKING:
    from thinkbind.repair.database_store import DatabaseStore

user_text_option = option(
    "--repair-user-text", is_flag=True, help="Repair, and also restore the edited text of earlier user messages."
)
dry_run_option = option("--repair-dry-run", is_flag=True, help="Report what repair would do, and change nothing.")


def repair_options(command: CommandFunction) -> CommandFunction:
    """Add `--repair` and `--repair-user-text`. `command` gets one argument, `repair: RepairOptions | None`."""

    @option("--repair", is_flag=True, help="Convert edits to appended messages, so that the thinking stays valid.")
    @user_text_option
    @wraps(command)
    def call_command(*, repair: bool, repair_user_text: bool, **arguments: Any) -> None:
        is_dry_run = arguments.pop("repair_dry_run", False)  # only if the command also has `dry_run_option`
        is_enabled = repair or repair_user_text or is_dry_run
        command(repair=RepairOptions(repair_user_text, is_dry_run) if is_enabled else None, **arguments)

    return call_command


def state_options(command: CommandFunction) -> CommandFunction:
    """Add the options whose values `create_state_store` takes."""
    command = option(
        "--repair-ttl",
        default=DEFAULT_LIFETIME_HOURS,
        type=SecondsRange(0, min_open=True),
        metavar="HOURS",
        help="How long the repair state of an idle conversation is kept.",
    )(command)
    command = option(
        "--max-storage",
        default=DEFAULT_MAX_STORAGE_MEGABYTES,
        type=IntRange(1),
        metavar="MB",
        help="The size limit of the repair state.",
    )(command)
    return option(
        "--database",
        envvar="THINKBIND_DATABASE",
        metavar="URL",
        help="A postgresql:// URL, to share repair state between replicas. By default, SQLite in THINKBIND_HOME.",
    )(command)


def create_state_store(database: str | None, max_storage: int, repair_ttl: float) -> "DatabaseStore":
    """Return the store for the values of `state_options`. Raises `ThinkbindError` for a bad URL or key ring."""
    from thinkbind.home import get_home_directory
    from thinkbind.repair.database_store import DatabaseStore
    from thinkbind.sealing.keyring import KeyRing

    location = database or get_home_directory() / "repair.db"
    return DatabaseStore(location, KeyRing(), max_storage * 2**20, repair_ttl * 3600)
