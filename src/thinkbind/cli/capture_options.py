"""The options that control how a command reads captures."""

from typing import TYPE_CHECKING

from click import option

from thinkbind.cli.options import CommandFunction

if TYPE_CHECKING:
    from thinkbind.captures import ReaderOptions

_OPTIONS = (
    option("--request-field", metavar="FIELD", help="The key or dotted path of the request in each record."),
    option("--response-field", metavar="FIELD", help="The key or dotted path of the response in each record."),
    option("--assume-thinking", is_flag=True, help="Check as if every reply had thinking on a model that binds it."),
    option("--group-by", metavar="FIELD", help="Report by owner: the value of this key or dotted path in each record."),
)


def capture_options(command: CommandFunction) -> CommandFunction:
    """Add the reader's options to `command`, which passes their values to `build_reader_options`."""
    for add_option in reversed(_OPTIONS):
        command = add_option(command)
    return command


def build_reader_options(
    request_field: str | None, response_field: str | None, assume_thinking: bool, group_by: str | None
) -> "ReaderOptions":
    """Return the `ReaderOptions` for the values of the `capture_options`."""
    from thinkbind.captures import ReaderOptions

    return ReaderOptions(request_field, response_field, assume_thinking, group_by)
