"""`thinkbind.check`: the `check` command as a function."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from thinkbind.analysis.baseline import apply_baseline, load_baseline
from thinkbind.analysis.causes import parse_cause
from thinkbind.analysis.pricing import apply_prices, parse_prices
from thinkbind.analysis.report import Report
from thinkbind.binding.models import CURRENT, load_rules
from thinkbind.captures import ReaderOptions
from thinkbind.checker import check_files
from thinkbind.errors import ThinkbindError
from thinkbind.reports.masking import mask_report

StrPath = str | os.PathLike[str]


def check(
    paths: StrPath | Iterable[StrPath],
    *,
    rules: StrPath = CURRENT,
    allow: str | Iterable[str] = (),
    baseline: StrPath | None = None,
    no_content: bool = False,
    group_by: str | None = None,
    assume_thinking: bool = False,
    request_field: str | None = None,
    response_field: str | None = None,
    prices: Mapping[str, Mapping[str, float]] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Report:
    """Return the report on the recorded traffic in `paths`, with credentials masked.

    The keyword arguments are the options of `thinkbind check`. No project configuration is read. Unreadable records
    are in the report's `problems`. Raises `ThinkbindError` for a missing path or an invalid argument.
    Worker processes do not import the calling script, so it needs no main guard.
    """
    path_list = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    if not path_list:
        raise ThinkbindError("paths is empty; pass at least one file or directory")
    if jobs is not None and not (isinstance(jobs, int) and jobs > 0):
        raise ThinkbindError(f"jobs must be a positive integer or None, not {jobs!r}")
    try:
        price_table = parse_prices(prices or {})
    except ValueError as error:
        raise ThinkbindError(f"prices: {error}") from None
    known_bugs = None if baseline is None else load_baseline(Path(baseline))
    report, _ = check_files(
        path_list,
        load_rules(os.fspath(rules)),
        allowed_causes=[parse_cause(name).value for name in ([allow] if isinstance(allow, str) else allow)],
        include_content=not no_content,
        reader_options=ReaderOptions(request_field, response_field, assume_thinking, group_by),
        jobs=jobs,
        scheduler=scheduler,
    )
    return mask_report(apply_prices(apply_baseline(report, known_bugs), price_table))
