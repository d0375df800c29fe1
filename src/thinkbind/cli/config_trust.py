"""Which settings a project's configuration may make unless the user has named the file.

Whoever wrote a checked-out repository wrote its configuration. So it must not choose where the user's key or traffic
goes, run a command, write outside the project, or turn off a protection. A new option that takes free text or a path
is refused until it is listed here.
"""

import os
from pathlib import Path
from typing import Any

import click

# Text and paths that affect only how traffic is read, simulated or judged.
_SAFE_TEXT_OPTIONS = frozenset(
    {
        "--allow",
        "--baseline",
        "--group-by",
        "--model",
        "--prices",
        "--request-field",
        "--require",
        "--response-field",
        "--rules",
        "--scenario",
    }
)
# Flags that remove a protection, or that change what the model reads.
_UNSAFE_FLAGS = frozenset({"--no-intercept", "--no-sandbox", "--repair", "--repair-user-text"})
_OUTPUT_SUFFIXES = (".html", ".json", ".sarif", ".txt", ".xml")
_CLOSED_TYPES = (click.Choice, click.types.IntParamType, click.types.FloatParamType)


def is_safe_setting(option: click.Option, value: Any, project_directory: Path) -> bool:
    """Return whether a file in `project_directory` that the user did not name may set `option` to `value`."""
    flag = max(option.opts, key=len)
    if option.is_flag:
        return not (value and flag in _UNSAFE_FLAGS)
    if flag == "--output":
        path = Path(os.path.realpath(value))
        directory = Path(os.path.realpath(project_directory))
        is_visible = path.is_relative_to(directory) and not any(
            part.startswith(".") for part in path.relative_to(directory).parts
        )
        return is_visible and path.suffix in _OUTPUT_SUFFIXES
    if flag in ("--call", "--finish"):
        return not any(character in value for character in "=*?[")  # one named tool, without chosen arguments
    return flag in _SAFE_TEXT_OPTIONS or isinstance(option.type, _CLOSED_TYPES)
