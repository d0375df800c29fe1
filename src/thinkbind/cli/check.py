"""The `thinkbind check` command."""

import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from thinkbind.cli import options
from thinkbind.cli.capture_options import build_reader_options, capture_options
from thinkbind.cli.output import check_writable, write_report
from thinkbind.cli.report_options import baseline_option, prices_option
from thinkbind.reports import ReportFormat

if TYPE_CHECKING:
    from thinkbind.analysis.baseline import Baseline
    from thinkbind.analysis.pricing import Price

# For each phase: the label of its progress bar, and the smallest total (bytes or requests) that gets a bar.
_PHASES = {"read": ("Reading", 8 * 2**20), "analyze": ("Analyzing", 5000)}
_MAX_REDRAWS = 1000


@click.command("check")
@click.argument("paths", nargs=-1, required=True, type=options.PATH, metavar="PATH...")
@capture_options
@options.report
@baseline_option
@prices_option
@options.rules
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(min=1),
    metavar="N",
    help="Use N processes. By default, a large input uses all cores.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
def check_captures(
    paths: tuple[Path, ...],
    report_format: ReportFormat,
    output: Path | None,
    no_content: bool,
    allow: tuple[str, ...],
    baseline: "Baseline | None",
    prices: "dict[str, Price] | None",
    rules: str,
    jobs: int | None,
    scheduler: str | None,
    **capture_arguments: Any,
) -> None:
    """Find edits in recorded traffic.

    A PATH is a capture file, an archive, a directory, or - for standard input. Files are recognized by their content.
    """
    from thinkbind.analysis.baseline import apply_baseline
    from thinkbind.analysis.pricing import apply_prices
    from thinkbind.binding.models import load_rules
    from thinkbind.checker import check_files
    from thinkbind.reports.selection import list_drawn_conversations

    allowed_causes = options.parse_cause_names(allow)
    check_writable(output, paths)
    gc.disable()  # a check creates almost no reference cycles, so collection would only cost time
    report, conversations = check_files(
        paths,
        load_rules(rules),
        allowed_causes=allowed_causes,
        include_content=not no_content,
        output_path=output,
        reader_options=build_reader_options(**capture_arguments),
        jobs=jobs,
        scheduler=scheduler,
        select_conversations=list_drawn_conversations if report_format is ReportFormat.html else lambda report: (),
        track_progress=_show_progress,
    )
    report = apply_prices(apply_baseline(report, baseline), prices)
    write_report(report, report_format, output, conversations)
    gc.freeze()  # or else the interpreter collects once more at exit
    sys.exit(report.exit_status)


@contextmanager
def _show_progress(phase: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """Yield the function that advances a progress bar on standard error.

    The bar appears only on a terminal, and only if `total` is unknown (None) or reaches the minimum of `phase`.
    """
    label, min_total = _PHASES[phase]
    if not (sys.stderr and sys.stderr.isatty()) or (total is not None and total < min_total):
        yield lambda amount: None
        return
    # Click needs an iterable if the length is unknown. It is never consumed.
    with click.progressbar(
        itertools.count(), length=total, label=label, file=sys.stderr, update_min_steps=(total or 0) // _MAX_REDRAWS + 1
    ) as progress_bar:
        yield progress_bar.update
