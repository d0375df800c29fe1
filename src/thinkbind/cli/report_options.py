"""The options that compare a report with a baseline, and that price it. Each is loaded before the command runs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from thinkbind.cli.options import PATH

if TYPE_CHECKING:
    from thinkbind.analysis.baseline import Baseline
    from thinkbind.analysis.pricing import Price


class PriceTable(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """The prices by model: the path of a TOML file, or a table in the project configuration."""

    name = "prices"
    accepts_table = True

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> "dict[str, Price]":
        """Return the prices in `value`, or fail with a usage error."""
        from thinkbind.analysis.pricing import parse_prices
        from thinkbind.files import read_toml

        is_path = isinstance(value, str)
        try:
            return parse_prices(read_toml(Path(value), dict) if is_path else value)
        except ValueError as error:
            self.fail(f"{value}: {error}" if is_path else str(error), param, ctx)


def _load_baseline(context: click.Context, parameter: click.Parameter, path: Path | None) -> "Baseline | None":
    if path is None or context.resilient_parsing:
        return None
    # Click processes the command line before the project configuration, so `output` is known for a configured baseline.
    output_path = context.params.get("output")
    if output_path and os.path.realpath(output_path) == os.path.realpath(path) and not os.path.lexists(path):
        return None  # this command writes the first baseline
    from thinkbind.analysis.baseline import load_baseline

    return load_baseline(path)


# The command passes the value of `baseline` to `analysis.baseline.apply_baseline`.
baseline_option = click.option(
    "--baseline",
    type=PATH,
    callback=_load_baseline,
    metavar="FILE",
    help="Fail only on bugs that this JSON report lacks.",
)
# The command passes the value of `prices` to `analysis.pricing.apply_prices`.
prices_option = click.option(
    "--prices", type=PriceTable(), metavar="FILE", help="Show each bug's cost, at the prices in this TOML file."
)
