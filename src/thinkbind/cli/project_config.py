"""The project configuration: option defaults from `thinkbind.toml`, or from `[tool.thinkbind]` in `pyproject.toml`.

A key is an option's name without the dashes. At the top level it applies to every command that has the option, and in
a table named after a command to that command. The values reach Click as its `default_map`, so a new command or option
needs no code here.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from thinkbind.cli.config_trust import is_safe_setting
from thinkbind.errors import ThinkbindError

_FILE_NAME = "thinkbind.toml"
_PYPROJECT_NAME = "pyproject.toml"


class ProjectConfig(NamedTuple):
    """The settings in one file."""

    path: Path
    settings: dict[str, Any]
    key_prefix: str  # of the settings' keys in the file
    is_trusted: bool  # the user named the file; it was not merely found


def load_project_config(path: Path | None) -> ProjectConfig | None:
    """Return the configuration in `path`, or else the nearest one at or above the working directory."""
    if path:
        return _read_config(path, is_trusted=True)
    for candidate in _iter_candidate_paths():
        if config := _read_config(candidate, is_trusted=False):
            return config
    return None


def build_default_map(config: ProjectConfig, context: click.Context) -> dict[str, Any]:
    """Return the `default_map` for the subcommand that `context` invokes.

    Raises `ThinkbindError` for an unknown key anywhere, and for a value of that subcommand that is invalid or that an
    untrusted file may not set.
    """
    assert isinstance(context.command, click.Group)
    assert context.invoked_subcommand
    _check_keys(config, context.command, config.settings, config.key_prefix)
    name = context.invoked_subcommand
    tables = _add_command_table([(config.key_prefix, config.settings)], name)
    return {name: _collect_defaults(config, context.command.commands[name], tables)}


def _iter_candidate_paths() -> Iterator[Path]:
    """Yield the configuration files that exist, from the working directory up to the root of its repository.

    Above the working directory, a file of another user is ignored, since anyone may write to a directory like /tmp.
    """
    try:
        working_directory = Path.cwd()
    except OSError:
        return
    for directory in (working_directory, *working_directory.parents):
        for path in (directory / _FILE_NAME, directory / _PYPROJECT_NAME):
            if os.path.isfile(path) and (directory == working_directory or _is_own_file(path)):  # noqa: PTH113
                yield path
        if os.path.exists(directory / ".git"):  # noqa: PTH110 (`Path.exists` raises in an unsearchable directory)
            return


def _is_own_file(path: Path) -> bool:
    return not hasattr(os, "getuid") or path.stat().st_uid in (0, os.getuid())


def _read_config(path: Path, is_trusted: bool) -> ProjectConfig | None:
    """Return the configuration in `path`, or None for a `pyproject.toml` that has none."""
    is_pyproject = path.name == _PYPROJECT_NAME
    # Another project's file may be invalid, and parsing it would slow every command down.
    if is_pyproject and not is_trusted and not (os.access(path, os.R_OK) and b"thinkbind" in path.read_bytes()):
        return None
    from thinkbind.files import read_toml

    document = read_toml(path, dict[str, Any])
    if not is_pyproject:
        return ProjectConfig(path, document, "", is_trusted)
    tools = document.get("tool")
    settings = tools.get("thinkbind") if isinstance(tools, dict) else None
    if settings is None:
        return None
    if not isinstance(settings, dict):
        raise ThinkbindError(f"{path}: tool.thinkbind: expected a table")
    return ProjectConfig(path, settings, "tool.thinkbind.", is_trusted)


def _get_options(command: click.Command) -> dict[str, click.Option]:
    """Return the options of `command` by key."""
    return {
        flag.removeprefix("--"): parameter
        for parameter in command.params
        if isinstance(parameter, click.Option) and parameter.expose_value
        for flag in parameter.opts
        if flag.startswith("--")
    }


def _get_subcommands(command: click.Command) -> dict[str, click.Command]:
    return dict(command.commands) if isinstance(command, click.Group) else {}


def _list_keys(command: click.Command) -> set[str]:
    """Return the keys of the options of `command` or, for a group, of all its subcommands."""
    subcommands = _get_subcommands(command)
    return set[str]().union(*map(_list_keys, subcommands.values())) if subcommands else set(_get_options(command))


def _check_keys(config: ProjectConfig, command: click.Command, settings: dict[str, Any], key_prefix: str) -> None:
    subcommands = _get_subcommands(command)
    keys = _list_keys(command)
    for key, value in settings.items():
        if key in subcommands and isinstance(value, dict):
            _check_keys(config, subcommands[key], value, f"{key_prefix}{key}.")
        elif key in subcommands and key not in keys:
            raise ThinkbindError(f"{config.path}: {key_prefix}{key}: expected a table of the command's options")
        elif key.replace("_", "-") not in keys:
            from difflib import get_close_matches

            hint = "".join(f"; did you mean {match}?" for match in get_close_matches(key, [*keys, *subcommands], 1))
            raise ThinkbindError(f"{config.path}: {key_prefix}{key}: unknown key{hint}")


def _collect_defaults(
    config: ProjectConfig, command: click.Command, tables: list[tuple[str, dict[str, Any]]]
) -> dict[str, Any]:
    """Return the defaults of `command`. `tables` has (key prefix, settings) pairs, of which the last wins."""
    options = _get_options(command)
    settings = {}
    for key_prefix, table in tables:
        for key, value in table.items():
            if option := options.get(key.replace("_", "-")):
                settings[option] = (key_prefix + key, value)
    defaults: dict[str, Any] = {}
    for option, (key, value) in settings.items():
        try:
            defaults[str(option.name)] = _parse_value(config, option, value)
        except click.BadParameter as error:
            raise ThinkbindError(f"{config.path}: {key}: {error.message}") from None
    for name, subcommand in _get_subcommands(command).items():
        defaults[name] = _collect_defaults(config, subcommand, _add_command_table(tables, name))
    return defaults


def _add_command_table(tables: list[tuple[str, dict[str, Any]]], name: str) -> list[tuple[str, dict[str, Any]]]:
    """Return `tables`, followed by the table of the subcommand `name` in the last of them."""
    key_prefix, parent = tables[-1]
    table = parent.get(name)
    return [*tables, (f"{key_prefix}{name}.", table if isinstance(table, dict) else {})]


def _parse_value(config: ProjectConfig, option: click.Option, value: Any) -> Any:
    """Return `value` as a default of `option`. Raises `click.BadParameter` if it is invalid or not allowed."""
    if isinstance(value, list) and not option.multiple:
        raise click.BadParameter("expected one value, not an array")
    items = [_parse_item(config, option, item) for item in (value if isinstance(value, list) else [value])]
    if not config.is_trusted and not all(is_safe_setting(option, item, config.path.parent) for item in items):
        raise click.BadParameter(
            "a project's file may set this only if you trust it; to do so, name it: "
            f"thinkbind --project-config {config.path} COMMAND"
        )
    for item in items:
        option.type.convert(item, option, None)
    return items if option.multiple else items[0]


def _parse_item(config: ProjectConfig, option: click.Option, item: Any) -> Any:
    """Return a flag's boolean, a table, or the text that a command line would have, with a path made absolute."""
    if option.is_flag != isinstance(item, bool):
        raise click.BadParameter("expected true or false" if option.is_flag else "expected a string or a number")
    if option.is_flag or (isinstance(item, dict) and getattr(option.type, "accepts_table", False)):
        return item
    if not isinstance(item, str | int | float) or "\0" in str(item):
        raise click.BadParameter("expected a string or a number")
    text = str(item)
    path = config.path.absolute().parent / text
    may_be_file = "FILE" in (option.metavar or "") and os.path.isfile(path)  # noqa: PTH113 (never raises)
    return str(path) if may_be_file or isinstance(option.type, click.Path) else text
