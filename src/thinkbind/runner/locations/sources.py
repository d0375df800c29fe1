"""Reads source files, and finds the function around a line."""

import ast
import os
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

MODULE_LEVEL = "<module>"
_MAX_FILE_BYTES = 2**20
_MAX_PROJECT_FILES = 20_000
CODE_SUFFIXES = frozenset(
    ".py .js .mjs .cjs .jsx .ts .mts .cts .tsx .go .rs .java .kt .scala .rb .php .cs .swift .ex .sh".split()  # noqa: SIM905
)
_SOURCE_SUFFIXES = CODE_SUFFIXES | {".j2", ".jinja", ".jinja2", ".tmpl", ".hbs", ".txt", ".md", ".yaml", ".yml"}
_SKIPPED_DIRECTORIES = frozenset(("node_modules", "site-packages", "__pycache__", "target", "vendor"))
_FUNCTION_START = re.compile(
    r"\b(?:function\*?|func(?: \([^)]*\))?|fn|fun|def)\s+([\w$]+)"
    r"|([\w$]+)\s*[=:]\s*(?:async\s*)?(?:function\b|\([^()]*\)\s*(?::[^=]+)?=>)"
    r"|^\s*(?:\w+\s+)*(?!if\b|for\b|while\b|switch\b|catch\b)([\w$]+)\s*\([^;()]*\)[^;(){]*\{\s*$"
)
_MAX_LINE_LENGTH = 500  # a longer line is minified


class SourceFile:
    """The text of one file. It is empty if the file is too large or cannot be read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            is_readable = path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES
            self.text = path.read_text(encoding="utf-8", errors="replace") if is_readable else ""
        except (OSError, ValueError):
            self.text = ""

    @cached_property
    def lines(self) -> list[str]:
        """The lines of the file."""
        return self.text.split("\n")

    def get_line(self, line_number: int) -> str:
        """Return the line with the 1-based `line_number`, or an empty string."""
        return self.lines[line_number - 1] if 0 < line_number <= len(self.lines) else ""

    def find_function(self, line_number: int) -> str:
        """Return the name of the innermost function around `line_number`, or `MODULE_LEVEL`."""
        if self.path.suffix == ".py":
            names = [name for name, line_numbers in self._python_functions if line_number in line_numbers]
            return names[-1] if names else MODULE_LEVEL
        indentation = _MAX_LINE_LENGTH
        for line in reversed(self.lines[:line_number]):
            if line.strip() and (width := len(line) - len(line.lstrip())) < indentation:
                indentation = width
                if len(line) <= _MAX_LINE_LENGTH and (match := _FUNCTION_START.search(line)):
                    return next(filter(None, match.groups()))
        return MODULE_LEVEL

    @cached_property
    def _python_functions(self) -> list[tuple[str, range]]:
        """The name and the lines of each function, outer ones first."""
        try:
            nodes = ast.walk(ast.parse(self.text))
        except (SyntaxError, ValueError, RecursionError):
            return []
        return [
            (node.name, range(node.lineno, (node.end_lineno or node.lineno) + 1))
            for node in nodes
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        ]


def list_project_files(directory: Path) -> list[Path]:
    """Return the source and template files under `directory`, without hidden directories and dependencies."""
    return list(islice(_iter_project_files(directory), _MAX_PROJECT_FILES))


def _iter_project_files(directory: Path) -> Iterator[Path]:
    for parent, directory_names, file_names in islice(os.walk(directory), _MAX_PROJECT_FILES):
        directory_names[:] = sorted(
            name for name in directory_names if not name.startswith(".") and name not in _SKIPPED_DIRECTORIES
        )
        paths = (Path(parent, name) for name in sorted(file_names))
        yield from (path for path in paths if path.suffix in _SOURCE_SUFFIXES)
