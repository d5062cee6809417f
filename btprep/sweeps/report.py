"""A sweep as one HTML page."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd
from markupsafe import Markup

from btprep.errors import counted
from btprep.evaluation.reports import charts, page, sections
from btprep.sweeps.result import for_people, size_of, spread_of

if TYPE_CHECKING:
    from btprep.sweeps.result import Sweep

MOST_CURVES, MOST_ROWS = 30, 500


def sweep_page(sweep: "Sweep", buy_and_hold: pd.Series, failures: Mapping[str, str]) -> page.Page:
    parts = [sections.banner(sweep.verdict)] if sweep.verdict else []
    parts += [_failures(sweep, failures)] if failures else []
    parts += [_curves(sweep, buy_and_hold), _seeds(sweep), _folds(sweep)] if sweep.verdict else []
    parts += [_settings(sweep)] if len(sweep.settings) > 1 else []
    return page.Page("Walk-forward sweep", size_of(sweep), parts)


def _curves(sweep: "Sweep", buy_and_hold: pd.Series) -> Markup:
    curves, starts = sweep.curves, sweep.folds["test_from"].iloc[1:]
    with charts.chart("Return after costs, with the test periods joined end to end", height=3.6) as chart:
        (axes,) = chart.axes
        for start in starts if len(starts) < MOST_CURVES else []:
            axes.axvline(start, color=charts.MARKET, linewidth=0.5, linestyle=":")
        charts.line(axes, buy_and_hold - 1, color=charts.MARKET, label="buy and hold")
        if len(curves.columns) > 1:
            for place, seed in enumerate(curves.columns[:MOST_CURVES]):
                label = None if place else "one seed"
                charts.line(axes, curves[seed] - 1, color=charts.AGENT, alpha=0.35, linewidth=0.7, label=label)
        charts.line(axes, curves.mean(axis=1) - 1, color=charts.AGENT, linewidth=1.6, label="mean of the seeds")
        charts.as_percent(axes)
        charts.legend(axes)
    told = "Each period starts flat, and is traded by an agent that learnt only from earlier bars."
    return page.section("Out of sample", chart.html, page.note(told))


def _seeds(sweep: "Sweep") -> Markup:
    return page.section("Seeds", _table(sweep.seeds, sweep), page.note(spread_of(sweep)))


def _folds(sweep: "Sweep") -> Markup:
    told = "Figures are means over the seeds."
    if len(sweep.settings) > 1:
        told += " Each fold uses the setting with the best Sharpe ratio on its own validation bars."
    return page.section("Folds", _table(sweep.folds, sweep), page.note(told))


def _settings(sweep: "Sweep") -> Markup:
    told = (
        "Means over folds and seeds, the best on validation bars first. The best test figure here is flattered by "
        "luck, and played no part in the curves or the verdict."
    )
    ranked = sweep.settings.sort_values("validation_sharpe", ascending=False, kind="stable")
    return page.section("Settings", _table(ranked, sweep), page.note(told))


def _failures(sweep: "Sweep", failures: Mapping[str, str]) -> Markup:
    errors = pd.DataFrame({"error": failures}).rename_axis("trial")
    listed = page.details(counted(len(errors), "error"), _table(errors, sweep))
    return page.section("Failed trials", page.note(sweep.describe_failures()), listed)


def _table(table: pd.DataFrame, sweep: "Sweep") -> Markup:
    shown = page.table(for_people(table.iloc[:MOST_ROWS], sweep))
    return shown + page.note(f"The first {MOST_ROWS} rows of {len(table):,}.") if len(table) > MOST_ROWS else shown
