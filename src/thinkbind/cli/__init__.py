"""The command line. Each command imports its dependencies when it runs, so that `--help` is fast."""

import errno
import os
import sys
from pathlib import Path
from typing import NoReturn

import click
from click.shell_completion import shell_complete

from thinkbind.cli import audit, check, demo, explain, keys, probe, proxy, run, serve, wrap
from thinkbind.cli.options import PATH
from thinkbind.cli.output import StandardOutput
from thinkbind.cli.project_config import build_default_map, load_project_config
from thinkbind.errors import ThinkbindError

_COMPLETION_VARIABLE = "_THINKBIND_COMPLETE"
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _OrderedGroup(click.Group):
    """Lists its commands in the order of their registration."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the command names, unsorted."""
        return list(self.commands)


@click.group(
    cls=_OrderedGroup,
    commands=[
        probe.probe_agent,
        run.run_and_report,
        check.check_captures,
        explain.explain_cause,
        serve.serve_api,
        proxy.serve_proxy,
        wrap.wrap_command,
        audit.audit_gateway,
        demo.run_demo,
        keys.manage_keys,
    ],
    context_settings={"show_default": True, "max_content_width": 120},
    epilog="Start with: thinkbind probe -- YOUR COMMAND",
)
@click.version_option(package_name="thinkbind", message="thinkbind %(version)s", help="Show the version.")
@click.option(
    "--project-config",
    type=PATH,
    envvar="THINKBIND_PROJECT_CONFIG",
    metavar="FILE",
    help="Take option defaults from FILE and trust it. By default: the nearest thinkbind.toml or pyproject.toml.",
)
@click.option("--no-project-config", is_flag=True, help="Take option defaults from no file.")
@click.pass_context
def app(context: click.Context, project_config: Path | None, no_project_config: bool) -> None:
    """Find the edit that breaks an agent's preserved thinking."""
    if not no_project_config and (config := load_project_config(project_config)):
        context.default_map = build_default_map(config, context)


def main() -> None:
    """Run the command line, and exit with 2 on bad usage, 130 on an interrupt and 141 on a closed pipe.

    This replaces Click's own `main`, which exits with 1 on a closed pipe. Here status 1 means an edit.
    """
    stdout = StandardOutput(sys.stdout or Path(os.devnull).open("w"))  # noqa: SIM115 (open until the process exits)
    sys.stdout = stdout
    try:
        try:
            _run_command()
        finally:
            stdout.flush()
    except click.exceptions.Exit as exit_request:
        sys.exit(exit_request.exit_code)
    except BrokenPipeError:
        stdout.discard_buffer()
        sys.exit(141)
    except (KeyboardInterrupt, click.Abort):
        sys.exit(130)
    except click.ClickException as error:
        _exit_with_error(error.format_message())
    except ThinkbindError as error:
        _exit_with_error(str(error))
    except OSError as error:
        stdout.discard_buffer()
        _exit_with_error(_format_os_error(error))


def _run_command() -> None:
    if instruction := os.environ.get(_COMPLETION_VARIABLE):
        _print_completion(instruction)
    else:
        with app.make_context("thinkbind", sys.argv[1:] or ["--help"]) as context:
            app.invoke(context)


def _format_os_error(error: OSError) -> str:
    """Return the message of `error` without its errno, preceded by the paths that it has."""
    if error.filename is None and error.errno in _NO_SPACE_ERRNOS:
        import tempfile

        # Each writer of a named file reports its own path, which leaves the unnamed temporary files.
        return f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to change it"
    paths = " -> ".join(str(path) for path in (error.filename, error.filename2) if path is not None)
    return ": ".join(filter(None, (paths, error.strerror or str(error))))


def _print_completion(instruction: str) -> None:
    """Print a shell's completion script (as for `bash_source`) or its candidates (as for `bash_complete`)."""
    if shell_complete(app, {}, "thinkbind", _COMPLETION_VARIABLE, instruction):
        raise ThinkbindError(f"{_COMPLETION_VARIABLE}={instruction}: expected bash_source, zsh_source or fish_source")


def _exit_with_error(message: str) -> NoReturn:
    """Print `message` as one line on standard error, and exit with status 2."""
    from thinkbind.reports.wording import escape_control_characters

    print(f"thinkbind: {escape_control_characters(message)}", file=sys.stderr)
    sys.exit(2)
