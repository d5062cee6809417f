"""The result of a sweep: the settings chosen for each fold, the joined test periods, and its tables and report."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import pandas as pd
from markupsafe import Markup

from btprep.data.instruments import as_given
from btprep.errors import ConfigError, RunError, counted
from btprep.evaluation import Result
from btprep.evaluation.reports import charts, page, sections, tear_sheet
from btprep.evaluation.reports.page import Page
from btprep.evaluation.result import stitch
from btprep.evaluation.statistics import drawdown, pooled_figures
from btprep.evaluation.verdict import Verdict, judge
from btprep.evaluation.wording import number, percent, strict, time_format
from btprep.storage.folder import holds_run
from btprep.sweeps.folder import SweepFolder
from btprep.sweeps.plans import Plan, Trial, describe_setting
from btprep.sweeps.trials import Results

if TYPE_CHECKING:
    from btprep.agent import Agent

SCORE = "sharpe"
FIGURES = ["validation_sharpe", "test_sharpe", "test_return"]
MAX_CURVES, MAX_ROWS = 30, 500

# The heading and the format of each column that a report shows.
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


class Sweep:
    """The result of `btprep.sweep`. Print it, or read its verdict, curves and tables.

    Each seed's curve joins its test periods, each traded with the settings chosen on that fold's validation bars.

    Attributes:
        out: the sweep's folder.
    """

    def __init__(self, plan: Plan, folder: SweepFolder, tried: int) -> None:
        self.out, self._folder, self._tried = folder.path, folder, tried
        self._plan, self._records = plan, {trial: folder.record(trial) for trial in plan.trials}
        self._chosen = [choose(self._scores(fold)) for fold in range(len(plan.folds))]
        stitched = {seed: self._stitch(seed) for seed in plan.seeds}
        self._stitched = {seed: results for seed, results in stitched.items() if results}

    @property
    def results(self) -> dict[int, Result | Results]:
        """For each seed, the stitched backtest, or one for each symbol."""
        return {seed: as_given(results) for seed, results in self._stitched.items()}

    @cached_property
    def verdict(self) -> Verdict | None:
        """The verdict on all seeds together, allowing for the settings tried. None if every chosen trial failed."""
        seeds = list(self._stitched.values())[: 1 if self._seeds_agree else None]
        results = [result for results in seeds for result in results.values()]
        return judge(results, trials=self._tried) if results else None

    @property
    def curves(self) -> pd.DataFrame:
        """Out-of-sample equity from 1, with a column for each seed. Several symbols start with equal weights."""
        return self._curves("equity")

    @property
    def seeds(self) -> pd.DataFrame:
        """The figures of each seed's stitched backtest."""
        rows = {seed: pooled_figures(results) for seed, results in self._stitched.items()}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("seed")

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each trial."""
        return self._with_settings(self._table)

    @property
    def folds(self) -> pd.DataFrame:
        """Each fold's test period, the settings chosen for it, and their figures as means over the seeds."""
        periods = pd.DataFrame([fold.test for fold in self._plan.folds], columns=["test_from", "test_to"])
        means = self._table[self._table["chosen"]].groupby("fold")[[*FIGURES, "buy_and_hold_return"]].mean()
        return self._with_settings(periods.assign(setting=self._chosen).join(means).rename_axis("fold"))

    @property
    def settings(self) -> pd.DataFrame:
        """Each setting's means over folds and seeds. To choose by the test figures here would be to fit the test."""
        groups = self._table.groupby("setting")
        counts = {"folds_chosen": groups["chosen"].sum() // len(self._plan.seeds), "failed": groups["error"].count()}
        return self._with_settings(groups[FIGURES].mean().assign(**counts).reset_index()).set_index("setting")

    def runs(self, fold: int = -1) -> dict[int, Path]:
        """Find the saved runs of the setting that a fold chose. The sweep must have had `keep_agents`.

        Args:
            fold: counted from 0. The default is the last.

        Returns:
            `{seed: folder}`.
        """
        count = len(self._plan.folds)
        if fold not in range(-count, count):
            raise ConfigError(f"fold is {fold!r}, but must be from 0 to {count - 1}, or -1 for the last.")
        trials = [Trial(fold % count, seed, self._chosen[fold]) for seed in self._plan.seeds]
        for trial in trials:
            if error := self._records[trial].error:
                raise RunError(f"There is no agent for {self._name(trial)}, as that trial failed with {error}")
            if not holds_run(self._folder.run_of(trial)):
                raise RunError("This sweep kept no agents. Run it again with keep_agents=True.")
        return {trial.seed: self._folder.run_of(trial) for trial in trials}

    def agent(
        self, fold: int = -1, seed: int | None = None, custom_objects: Mapping[str, Any] | None = None
    ) -> "Agent":
        """Load the agent that traded a fold's test period. The sweep must have had `keep_agents`.

        Args:
            fold: counted from 0. The default is the last, which learnt from the latest bars.
            seed: one of the sweep's seeds. The default is the first, since the best one is only the luckiest.
            custom_objects: any classes of your own in it, as for `btprep.load`.

        Returns:
            The `Agent`.
        """
        from btprep.agent import load

        runs, seed = self.runs(fold), self._plan.seeds[0] if seed is None else seed
        if seed not in runs:
            raise ConfigError(f"seed is {seed!r}, but must be one of the sweep's: {list(runs)!r:.200}.")
        return load(runs[seed], {**self._plan.factory.code, **(custom_objects or {})})

    def ensemble(self, fold: int = -1, custom_objects: Mapping[str, Any] | None = None) -> "Agent":
        """Join the agents that a fold chose, one for each seed. The sweep must have had `keep_agents`.

        Args:
            fold: counted from 0. The default is the last.
            custom_objects: any classes of your own in them, as for `btprep.load`.

        Returns:
            An `Agent` that holds the mean of their positions.
        """
        from btprep.agent import Agent
        from btprep.strategies.ensembles import Ensemble

        members = [self.agent(fold, seed, custom_objects) for seed in self._plan.seeds]
        return Agent(Ensemble(members), members[0].market)

    def summary(self) -> dict[str, Any]:
        """Gather all but the curves. It holds no timing, so it is the same on any worker.

        Returns:
            A dict that is ready for JSON.
        """
        plan, returns = self._plan, self.seeds.get("total_return", pd.Series(dtype=float))
        folds = zip(plan.folds, self._chosen, strict=True)
        return {
            "out": str(self.out),
            "verdict": self.verdict and self.verdict.summary(),
            "total_return": strict(returns.agg(["mean", "std", "min", "max"]).to_dict()),
            "seeds": self.seeds.reset_index().to_dict("records"),
            "folds": [fold.describe() | {"setting": n, "settings": plan.settings[n]} for fold, n in folds],
            "failed": len(self._failed),
            "trials": list(map(self._entry, self._records)),
        }

    def report(self) -> Page:
        """Make the HTML page that is also in the sweep's folder.

        Returns:
            The page, which shows in a notebook, and has `save(path)` and `html`.
        """
        failures = {self._name(trial): str(self._records[trial].error) for trial in self._failed}
        parts = [sections.banner(self.verdict)] if self.verdict else []
        if failures:
            parts.append(_failures_section(self, failures))
        if self.verdict:
            buy_and_hold = self._curves("buy_and_hold").mean(axis=1)
            parts += [_curves_section(self, buy_and_hold), _seeds_section(self), _folds_section(self)]
        if len(self.settings) > 1:
            parts.append(_settings_section(self))
        return Page("Walk-forward sweep", self._describe_size(), parts)

    def describe_spread(self) -> str:
        """Say how much the result depends on the seed."""
        returns = self.seeds["total_return"]
        if self._plan.factory.rule is not None:
            return "A rule has no randomness, so one seed says all that more would."
        if len(returns) == 1:
            return "One seed shows nothing of how much the result depends on it."
        if self._seeds_agree:
            return f"All {len(returns):,} seeds gave the same curve, so they count as one."
        return (
            f"Across {len(returns):,} seeds the return runs from {percent(returns.min())} to {percent(returns.max())}, "
            f"with a standard deviation of {percent(returns.std(), sign='')}."
        )

    def describe_failures(self) -> str:
        """Say how many trials failed and why the first did. Empty if none did."""
        if not self._failed:
            return ""
        holes = sum(map(self._is_chosen, self._failed))
        lack = f"The curves and the verdict lack {counted(holes, 'test period')}. " if holes else ""
        first = self._failed[0]
        return (
            f"{len(self._failed):,} of {counted(len(self._records), 'trial')} failed, and will be tried again if the "
            f"sweep is. {lack}The first was {self._name(first)}: {self._records[first].error}"
        )

    def __str__(self) -> str:
        if not self.verdict:
            return f"{self._describe_size()}. No chosen trial finished, so there is nothing to judge."
        folds, seeds = (_format_table(x, self).reset_index().to_string(index=False) for x in (self.folds, self.seeds))
        return "\n\n".join([self._describe_size(), folds, seeds, f"{self.describe_spread()}\n{self.verdict}"])

    def __repr__(self) -> str:
        return f"Sweep(trials={len(self._records)}, failed={len(self._failed)}, verdict={self.verdict!r})"

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def _describe_size(self) -> str:
        folds, seeds, settings = len(self._plan.folds), len(self._plan.seeds), len(self._plan.settings)
        parts = f"{counted(folds, 'fold')}, {counted(seeds, 'seed')} and {counted(settings, 'setting')}"
        return f"{counted(len(self._records), 'trial')}: {parts}"

    def _scores(self, fold: int) -> list[list[float]]:
        """Return a fold's validation scores: a list for each setting, with a score for each seed that gave one."""
        plan = self._plan
        records = [[self._records[Trial(fold, seed, n)] for seed in plan.seeds] for n in range(len(plan.settings))]
        return [[record.validation[SCORE] for record in row if record.validation] for row in records]

    def _is_chosen(self, trial: Trial) -> bool:
        return trial.setting == self._chosen[trial.fold]

    def _stitch(self, seed: int) -> Results:
        """Join one seed's test periods, each from the setting chosen for its fold."""
        parts = defaultdict(list)
        for fold, setting in enumerate(self._chosen):
            for symbol, result in self._folder.results(Trial(fold, seed, setting)).items():
                parts[symbol].append(result)
        failed = [fold for fold, n in enumerate(self._chosen) if self._records[Trial(fold, seed, n)].error]
        gaps = [f"The test period of fold {fold} is missing, as its chosen trial failed." for fold in failed]
        stitched = {symbol: stitch(results) for symbol, results in parts.items()}
        return {symbol: replace(x, caveats=(*x.caveats, *gaps)) for symbol, x in stitched.items()}

    def _curves(self, column: str) -> pd.DataFrame:
        def growth(results: Results) -> pd.Series:
            each = {symbol: x.frame[column] / x.frame[column].iloc[0] for symbol, x in results.items()}
            return pd.DataFrame(each).ffill().fillna(1).mean(axis=1)

        curves = pd.DataFrame({seed: growth(results) for seed, results in self._stitched.items()})
        return curves.ffill().fillna(1).rename_axis(columns="seed")

    @cached_property
    def _seeds_agree(self) -> bool:
        curves = self.curves.to_numpy()
        return bool((curves == curves[:, :1]).all())

    @cached_property
    def _failed(self) -> list[Trial]:
        return [trial for trial, record in self._records.items() if record.error]

    @cached_property
    def _table(self) -> pd.DataFrame:
        def row(trial: Trial) -> dict[str, Any]:
            record = self._records[trial]
            validation, test = record.validation or {}, record.test or {}
            return {
                **trial._asdict(),
                "chosen": self._is_chosen(trial),
                "validation_sharpe": validation.get("sharpe"),
                "test_sharpe": test.get("sharpe"),
                "test_return": test.get("total_return"),
                "buy_and_hold_return": test.get("buy_and_hold_return"),
                "error": record.error,
                "traceback": record.traceback,
            }

        return pd.DataFrame(map(row, self._records)).astype(dict.fromkeys([*FIGURES, "buy_and_hold_return"], float))

    def _with_settings(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add a column for each swept key, after the setting's number."""
        values = pd.DataFrame(self._plan.settings).iloc[table["setting"]].set_axis(table.index)
        values = values.rename(columns=lambda key: f"settings.{key}" if key in (*table, *COLUMNS, "fold") else key)
        place = table.columns.get_loc("setting") + 1
        return pd.concat([table.iloc[:, :place], values, table.iloc[:, place:]], axis=1)

    def _entry(self, trial: Trial) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self._records[trial]).items() if key != "traceback"}
        settings = self._plan.settings[trial.setting]
        return trial._asdict() | {"settings": settings, "chosen": self._is_chosen(trial)} | fields

    def _name(self, trial: Trial) -> str:
        setting = describe_setting(self._plan.settings[trial.setting])
        return f"fold {trial.fold}, seed {trial.seed}" + (f", {setting}" if setting else "")


def choose(scores: Sequence[Sequence[float]]) -> int:
    """Return the setting with the best mean of `scores[setting]`, its validation scores from the seeds that finished.

    A setting that lost seeds ranks below those that lost fewer, as its worst are likely to be the ones missing.
    Of equals, the first wins.
    """
    return max(range(len(scores)), key=lambda setting: (len(scores[setting]), fmean(scores[setting] or [0])))


def _curves_section(sweep: Sweep, buy_and_hold: pd.Series) -> Markup:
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


def _seeds_section(sweep: Sweep) -> Markup:
    return page.section("Seeds", _html_table(sweep.seeds, sweep), page.note(sweep.describe_spread()))


def _folds_section(sweep: Sweep) -> Markup:
    note = "Figures are means over the seeds."
    if len(sweep.settings) > 1:
        note += " Each fold uses the setting with the best Sharpe ratio on its own validation bars."
    return page.section("Folds", _html_table(sweep.folds, sweep), page.note(note))


def _settings_section(sweep: Sweep) -> Markup:
    note = (
        "Means over folds and seeds, the best on validation bars first. The best test figure here is flattered by "
        "luck, and played no part in the curves or the verdict."
    )
    ranked = sweep.settings.sort_values("validation_sharpe", ascending=False, kind="stable")
    return page.section("Settings", _html_table(ranked, sweep), page.note(note))


def _failures_section(sweep: Sweep, failures: Mapping[str, str]) -> Markup:
    errors = pd.DataFrame({"error": failures}).rename_axis("trial")
    listed = page.details(counted(len(errors), "error"), _html_table(errors, sweep))
    return page.section("Failed trials", page.note(sweep.describe_failures()), listed)


def _html_table(table: pd.DataFrame, sweep: Sweep) -> Markup:
    shown = page.table(_format_table(table.iloc[:MAX_ROWS], sweep))
    return shown + page.note(f"The first {MAX_ROWS} rows of {len(table):,}.") if len(table) > MAX_ROWS else shown


def _format_table(table: pd.DataFrame, sweep: Sweep) -> pd.DataFrame:
    """Format a table's cells as text, without the columns that mean nothing when there was one setting."""
    if len(sweep.settings) == 1:
        table = table.drop(columns=["setting", "validation_sharpe"], errors="ignore")
    if "test_from" in table:
        ends = table[["test_from", "test_to"]]
        table = table.assign(**ends.map(time_format(*(pd.DatetimeIndex(ends[name]) for name in ends))))
    texts = {name: values.map(COLUMNS.get(name, (name, str))[1]) for name, values in table.items()}
    return pd.DataFrame(texts).rename(columns={name: label for name, (label, _) in COLUMNS.items()})
