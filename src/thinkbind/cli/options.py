"""The options that several commands share, and their parsers."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import IntRange, option
from click.core import ParameterSource

from thinkbind.errors import ThinkbindError
from thinkbind.reports import ReportFormat

if TYPE_CHECKING:
    from thinkbind.backends.faults import Fault
    from thinkbind.backends.simulator import SimulatorOptions

CommandFunction = Callable[..., None]


class SecondsRange(click.FloatRange):
    """A float range that also rejects NaN, which passes a plain range because it compares false with both bounds."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        """Return `value` as a float, or fail with a usage error."""
        seconds: float = super().convert(value, param, ctx)
        if math.isnan(seconds):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return seconds


def _combine_options(
    *options: Callable[[CommandFunction], CommandFunction],
) -> Callable[[CommandFunction], CommandFunction]:
    """Return one decorator that adds all `options` to a command, in the given order."""

    def add_options(command: CommandFunction) -> CommandFunction:
        for add_option in reversed(options):
            command = add_option(command)
        return command

    return add_options


def complete_cause(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    """Return the cause names that start with `prefix`, for shell completion."""
    from thinkbind.analysis.causes import list_cause_names

    return [name for name in list_cause_names() if name.startswith(prefix)]


PORT = IntRange(0, 65535)
# Gives the shell file completion. It validates nothing, since each command reports its own file errors.
PATH = click.Path(readable=False, path_type=Path)

rules = option(
    "--rules", default="current", metavar="NAME|FILE", help="The model table: current, 2026-09, or a TOML file."
)
record = option("--record", type=PATH, metavar="FILE", help="Record the traffic to FILE, for `thinkbind check`.")
fetch_host = option(
    "--fetch-host", "fetch_hosts", multiple=True, metavar="HOST", help="A private host that URL sources may name."
)
keep_going = option("--keep-going", is_flag=True, help="Accept failing blocks, to see every edit in one run.")

report = _combine_options(
    option(
        "--format",
        "report_format",
        type=click.Choice([report_format.value for report_format in ReportFormat], case_sensitive=False),
        default="text",
        callback=lambda context, parameter, name: ReportFormat(name),
        help="The format of the report.",
    ),
    option("--output", type=PATH, metavar="FILE", help="Write the report to FILE, and also print it as text."),
    option("--no-content", is_flag=True, help="Omit all conversation text from the report."),
    option(
        "--allow", multiple=True, metavar="CAUSE", shell_complete=complete_cause, help="Treat this cause as a warning."
    ),
)

agent_environment = _combine_options(
    option("--port", default=0, type=PORT, metavar="N", help="A fixed port, for an agent whose config holds the URL."),
    option("--fresh-home", is_flag=True, help="Give the command an empty home directory."),
)
tool_calls = _combine_options(
    option(
        "--call",
        multiple=True,
        metavar="GLOB|NAME={json}",
        help="Let the simulator call these tools, optionally with fixed arguments.",
    ),
    option("--finish", metavar="NAME={json}", help="Make this call once, after a turn's tool rounds."),
)
script = option("--script", type=PATH, metavar="FILE", help="Replies to return first, as JSON Lines.")
seed = option("--seed", default=0, metavar="N", help="The random seed of the simulated replies.")
model = option("--model", metavar="ID", help="Answer as this model, whichever one the agent asks for.")
verbose = option("--verbose", is_flag=True, help="Print the block types of each request.")

# A command collects these as `**simulator_arguments`, and passes them to `build_simulator_options`.
simulator = _combine_options(
    tool_calls,
    option("--rounds", type=IntRange(0, 99_999), metavar="N", help="Tool rounds in a turn; by default 4, then 2."),
    script,
    option("--inflate-at", type=IntRange(1), metavar="N", help="Make reply N report a full context window."),
    option(
        "--fault",
        "faults",
        multiple=True,
        metavar="KIND@N[-M]",
        help="Answer request N with overflow, 429, 529, cut_stream, error_event, max_tokens or refusal.",
    ),
    seed,
)


def find_explicit_option(*names: str) -> str | None:
    """Return the flag, such as `--seed`, of the first parameter in `names` that the command line sets, or None."""
    context = click.get_current_context()
    for parameter in context.command.params:
        if parameter.name in names and context.get_parameter_source(parameter.name) is ParameterSource.COMMANDLINE:
            return parameter.opts[0]
    return None


def parse_cause_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return the canonical spelling of each cause name. Raises `ThinkbindError` for an unknown one."""
    from thinkbind.analysis.causes import parse_cause

    return tuple(parse_cause(name).value for name in names)


def parse_coverage_item(name: str, other_names: Collection[str] = ()) -> str:
    """Return the beta, the `Coverage` field or the one of `other_names` that a `--require` value names."""
    from thinkbind.analysis.report import Coverage

    if re.search(r"\d{4}-\d\d-\d\d$", name):
        return name  # a beta
    item = name.lower().replace("-", "_")
    choices = (*other_names, *Coverage.__struct_fields__)
    if item not in choices:
        raise ThinkbindError(f"--require {name}: expected a beta or one of: {', '.join(choices)}")
    return item


def build_simulator_options(
    call: Sequence[str],
    finish: str | None,
    script: Path | None,
    seed: int,
    rounds: int | None = None,
    inflate_at: int | None = None,
    faults: Sequence[str] = (),
) -> "SimulatorOptions":
    """Return the `SimulatorOptions` for the values of the `simulator` options."""
    from thinkbind.backends.script import load_script
    from thinkbind.backends.simulator import SimulatorOptions

    options = SimulatorOptions(rounds=rounds, inflate_at=inflate_at, faults=list(map(_parse_fault, faults)), seed=seed)
    options.allowed_tools = tuple(text for text in call if "=" not in text)
    for name, arguments in (_parse_tool_call("--call", text) for text in call if "=" in text):
        options.arguments.setdefault(name, []).append(arguments)
    if finish is not None:
        options.finish = _parse_tool_call("--finish", finish if "=" in finish else finish + "={}")
    if script:
        options.script = load_script(script)
    return options


def _parse_fault(text: str) -> "tuple[Fault, range]":
    """Parse `KIND@N` or `KIND@N-M` into a fault and the numbers of the requests that get it."""
    from thinkbind.backends.faults import Fault

    faults = {fault.value: fault for fault in Fault}
    match = re.fullmatch(r"([\w-]+)@(\d{1,9})(?:-(\d{1,9}))?", text.strip())
    if not match or not (fault := faults.get(match[1].lower().replace("-", "_"))):
        raise ThinkbindError(f"--fault {text}: expected KIND@N or KIND@N-M, where KIND is one of: {', '.join(faults)}")
    request_numbers = range(int(match[2]), int(match[3] or match[2]) + 1)
    if not request_numbers or not request_numbers.start:
        raise ThinkbindError(f"--fault {text}: requests are numbered from 1, and M must not be less than N")
    return fault, request_numbers


def _parse_tool_call(option_name: str, text: str) -> tuple[str, dict[str, Any]]:
    """Parse `NAME={json}` into a tool name and its arguments. `option_name` is for error messages."""
    import msgspec

    name, _, arguments = text.partition("=")
    if not name.strip() or "*" in name:
        raise ThinkbindError(f"{option_name} {name}=...: name one tool before the =")
    try:
        return name.strip(), msgspec.json.decode(arguments, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ThinkbindError(
            f"{option_name} {name}: the arguments must be a JSON object, in shell quotes: {error}"
        ) from None
