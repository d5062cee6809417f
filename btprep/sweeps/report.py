"""Formats a sweep's result as text, and as one HTML page."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import pandas as pd
from markupsafe import Markup

from btprep.errors import counted
from btprep.evaluation.reports import charts, page, sections, tear_sheet
from btprep.evaluation.statistics import drawdown
from btprep.evaluation.verdict import Verdict
from btprep.evaluation.wording import number, percent, time_format

MAX_CURVES, MAX_ROWS = 30, 500

COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "test_from": ("test from", str),
    "test_to": ("to", str),
    "validation_sharpe": ("validation Sharpe", number),
    "test_sharpe": ("test Sharpe", number),
    "test_return": ("test return", percent),
    "total_return": ("return", percent),
    "buy_and_hold_return": ("buy and hold", percent),
    "sharpe": ("Sharpe", number),
    "trades": ("trades", "{:,}".format),
    "folds_chosen": ("folds chosen", str),
}


class SweepTables(Protocol):
    """What a report reads of a `Sweep`, which documents each member."""

    @property
    def verdict(self) -> Verdict | None: ...
    @property
    def curves(self) -> pd.DataFrame: ...
    @property
    def seeds(self) -> pd.DataFrame: ...
    @property
    def trials(self) -> pd.DataFrame: ...
    @property
    def folds(self) -> pd.DataFrame: ...
    @property
    def settings(self) -> pd.DataFrame: ...
    def describe_spread(self) -> str: ...
    def describe_failures(self) -> str: ...


def sweep_text(sweep: SweepTables) -> str:
    """Format a sweep as text: its size, folds, seeds and verdict."""
    if not sweep.verdict:
        return f"{_describe_size(sweep)}. No chosen trial finished, so there is nothing to judge."
    folds, seeds = (_format_table(x, sweep).reset_index().to_string(index=False) for x in (sweep.folds, sweep.seeds))
    return "\n\n".join([_describe_size(sweep), folds, seeds, f"{sweep.describe_spread()}\n{sweep.verdict}"])


def sweep_page(sweep: SweepTables, buy_and_hold: pd.Series, failures: Mapping[str, str]) -> page.Page:
    """Lay out a sweep as a page. `failures` has the error of each failed trial, by the trial's name."""
    parts = [sections.banner(sweep.verdict)] if sweep.verdict else []
    parts += [_failures(sweep, failures)] if failures else []
    parts += [_curves(sweep, buy_and_hold), _seeds(sweep), _folds(sweep)] if sweep.verdict else []
    parts += [_settings(sweep)] if len(sweep.settings) > 1 else []
    return page.Page("Walk-forward sweep", _describe_size(sweep), parts)


def _curves(sweep: SweepTables, buy_and_hold: pd.Series) -> Markup:
    curves, starts = sweep.curves, sweep.folds["test_from"].iloc[1:]
    mean, log = curves.mean(axis=1), min(curves.min().min(), buy_and_hold.min()) > 0
    caption = "Equity after costs, with the test periods joined end to end, and the fall from its highest so far"
    with charts.chart(caption, rows=2, height=4.4) as chart:
        top, bottom = chart.axes
        for start in starts if len(starts) < MAX_CURVES else []:
            top.axvline(start, color=charts.MARKET, linewidth=0.5, linestyle=":")
        for place, seed in enumerate(curves.columns[:MAX_CURVES] if len(curves.columns) > 1 else []):
            label = None if place else "one seed"
            charts.line(top, curves[seed], color=charts.AGENT, alpha=0.35, linewidth=0.7, label=label)
        for curve, label, color in [
            (buy_and_hold, "buy and hold", charts.MARKET),
            (mean, "mean of the seeds", charts.AGENT),
        ]:
            charts.line(top, curve, color=color, linewidth=1.4, label=label)
            charts.line(bottom, pd.Series(drawdown(curve.to_numpy()), curve.index), color=color, linewidth=0.9)
        (charts.as_multiples if log else charts.as_percent)(top)
        charts.as_percent(bottom)
        charts.legend(top)
        top.set_ylabel("equity, on a log scale" if log else "equity")
        bottom.set_ylabel("drawdown")
    note = "Each period starts flat, and is traded by an agent that learnt only from earlier bars."
    return page.section("Out of sample", chart.html, page.note(note), tear_sheet.drawdowns(mean))


def _seeds(sweep: SweepTables) -> Markup:
    return page.section("Seeds", _table(sweep.seeds, sweep), page.note(sweep.describe_spread()))


def _folds(sweep: SweepTables) -> Markup:
    note = "Figures are means over the seeds."
    if len(sweep.settings) > 1:
        note += " Each fold uses the setting with the best Sharpe ratio on its own validation bars."
    return page.section("Folds", _table(sweep.folds, sweep), page.note(note))


def _settings(sweep: SweepTables) -> Markup:
    note = (
        "Means over folds and seeds, the best on validation bars first. The best test figure here is flattered by "
        "luck, and played no part in the curves or the verdict."
    )
    ranked = sweep.settings.sort_values("validation_sharpe", ascending=False, kind="stable")
    return page.section("Settings", _table(ranked, sweep), page.note(note))


def _failures(sweep: SweepTables, failures: Mapping[str, str]) -> Markup:
    errors = pd.DataFrame({"error": failures}).rename_axis("trial")
    listed = page.details(counted(len(errors), "error"), _table(errors, sweep))
    return page.section("Failed trials", page.note(sweep.describe_failures()), listed)


def _table(table: pd.DataFrame, sweep: SweepTables) -> Markup:
    shown = page.table(_format_table(table.iloc[:MAX_ROWS], sweep))
    return shown + page.note(f"The first {MAX_ROWS} rows of {len(table):,}.") if len(table) > MAX_ROWS else shown


def _format_table(table: pd.DataFrame, sweep: SweepTables) -> pd.DataFrame:
    """Format a table's cells as text, without the columns that mean nothing when there was one setting."""
    if len(sweep.settings) == 1:
        table = table.drop(columns=["setting", "validation_sharpe"], errors="ignore")
    if "test_from" in table:
        ends = table[["test_from", "test_to"]]
        table = table.assign(**ends.map(time_format(*(pd.DatetimeIndex(ends[name]) for name in ends))))
    texts = {name: values.map(COLUMNS.get(name, (name, str))[1]) for name, values in table.items()}
    return pd.DataFrame(texts).rename(columns={name: label for name, (label, _) in COLUMNS.items()})


def _describe_size(sweep: SweepTables) -> str:
    folds, seeds, settings = (sweep.trials[name].nunique() for name in ("fold", "seed", "setting"))
    parts = f"{counted(folds, 'fold')}, {counted(seeds, 'seed')} and {counted(settings, 'setting')}"
    return f"{counted(folds * seeds * settings, 'trial')}: {parts}"
