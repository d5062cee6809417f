"""Compares a backtest with other strategies' backtests: statistics on their common bars, and its lead over each."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from btprep.data.instruments import by_symbol, of_symbol
from btprep.errors import ConfigError, DataError, counted, quoted
from btprep.evaluation.breakdown import cash_growth, returns_of
from btprep.evaluation.record import TABLES, BacktestRecord
from btprep.evaluation.statistics import Benchmark, Prices, statistics
from btprep.evaluation.verdict import lead_over
from btprep.evaluation.wording import ROUNDING_ERROR, STRATEGIES, percent, time_format

Baselines: TypeAlias = Mapping[str, BacktestRecord]


class Comparison:
    """A backtest with any baselines and benchmark, cut to the bars that all of them traded.

    Attributes:
        remarks: a sentence for each way in which the comparison is not like for like.
    """

    def __init__(
        self, result: BacktestRecord, baselines: Baselines | None = None, benchmark: Prices | None = None
    ) -> None:
        baselines = _checked(baselines)
        first, last = result.frame.index[[0, -1]]
        for name, other in baselines.items():
            _require_same_bars(result, name, other)
            first, last = max(first, other.frame.index[0]), min(last, other.frame.index[-1])
        if baselines and first >= last:
            raise DataError("The baselines have no bars in common. Backtest them all on the same bars.")
        self.result = _between(result, first, last)
        self.baselines = {name: _between(other, first, last) for name, other in baselines.items()}
        self.benchmark = None if benchmark is None else Benchmark(benchmark, self.result)
        self.remarks = [*self._remarks(result, baselines), *(self.benchmark.remarks() if self.benchmark else ())]

    def statistics(self) -> pd.DataFrame:
        """Return the table of statistics. Baselines add a column each, and rows for the correlation and the lead."""
        table, frame = statistics(self.result, self.baselines, self.benchmark), self.result.frame
        if not self.baselines:
            return table
        equities = {name: other.frame["equity"].to_numpy() for name, other in self.baselines.items()}
        equities |= {"flat": cash_growth(self.result), "buy_and_hold": frame["buy_and_hold"].to_numpy()}
        paired = {name: _paired(frame["equity"].to_numpy(), other) for name, other in equities.items()}
        return pd.concat([table, pd.DataFrame(paired)])

    def _remarks(self, result: BacktestRecord, baselines: Baselines) -> Iterator[str]:
        times = self.result.frame.index
        if any(len(each.frame) > len(times) for each in (result, *baselines.values())):
            written = time_format(times)
            yield (
                f"The strategies were not all traded over the same period, as when their warm-ups differ. The table is "
                f"for the {counted(len(times), 'bar')} that they share, {written(times[0])} to {written(times[-1])}."
            )
        ours = result.market.cost_settings
        for name, other in baselines.items():
            theirs = other.market.cost_settings
            differing = [f"{key} {theirs[key]!s:.40} against {x!s:.40}" for key, x in ours.items() if theirs[key] != x]
            if differing:
                yield f"The baseline {quoted(name)} paid other costs: {', '.join(differing)}."
            if other.trained_on:
                yield f"The baseline {quoted(name)} was trained on {percent(other.trained_on, sign='')} of its bars."
            if other.look_ahead:
                yield f"The baseline {quoted(name)} is no fair test. {other.look_ahead[0]}"


def compare_each(
    found: Any, baselines: Mapping[str, Any] | None, benchmark: Prices | None = None
) -> dict[str, Comparison]:
    """Return a comparison for each account. `found` and each baseline are a result, or `{symbol: Result}`."""
    others = {name: by_symbol(other) for name, other in _by_name(baselines).items()}
    for name, other in others.items():
        if lacking := [symbol for symbol in by_symbol(found) if symbol not in other]:
            raise DataError(
                f"The baseline {quoted(name)} has no account for the bars{of_symbol(lacking[0])}. Backtest it on the "
                "same instruments, and hold them in the same way: one at a time, as a portfolio or as a pair."
            )
    return {
        symbol: Comparison(result, {name: other[symbol] for name, other in others.items()}, benchmark)
        for symbol, result in by_symbol(found).items()
    }


def _by_name(baselines: object) -> Mapping[str, Any]:
    if baselines is None:
        return {}
    if not isinstance(baselines, Mapping) or not all(isinstance(name, str) for name in baselines):
        raise ConfigError(f'baselines must map names to results, as in {{"trend": result}}, not {baselines!r:.200}.')
    return baselines


def _checked(baselines: object) -> Baselines:
    """Return the baselines, if each is a result under a name that the table does not use."""
    for name, other in _by_name(baselines).items():
        if name in (*STRATEGIES, *STRATEGIES.values()):
            raise ConfigError(f"The table already has a column {quoted(name)}. Give the baseline another name.")
        if not isinstance(other, BacktestRecord):
            raise ConfigError(
                f"The baseline {quoted(name)} is {other!r:.200}, but must be a Result, as agent.backtest(bars) gives."
            )
    return _by_name(baselines)


def _require_same_bars(result: BacktestRecord, name: str, other: BacktestRecord) -> None:
    """Raise unless both backtests have the same times, assets and closes where their periods overlap."""

    def refusal(fault: str) -> DataError:
        return DataError(f"The baseline {quoted(name)} {fault}. Backtest it on the same bars.")

    ours, theirs = result.closes, other.closes
    if set(ours) != set(theirs):
        raise refusal(f"traded {list(theirs)!r:.200}, and not {list(ours)!r:.200}")
    if (ours.index.tz is None) != (theirs.index.tz is None):
        raise refusal("has times with no zone" if theirs.index.tz is None else "has times with a zone")
    theirs = theirs.tz_convert(ours.index.tz) if ours.index.tz else theirs
    first, last = max(ours.index[0], theirs.index[0]), min(ours.index[-1], theirs.index[-1])
    if first >= last:
        raise refusal(f"runs from {theirs.index[0].isoformat()} to {theirs.index[-1].isoformat()}, and shares no bars")
    ours, theirs = ours.loc[first:last].align(theirs.loc[first:last])

    def has_no_bar(each: BacktestRecord) -> np.ndarray:
        return each.opens.isna().reindex(ours.index, columns=ours.columns, fill_value=False).to_numpy(bool)

    # Where an asset has no bar its close is carried forward, from a history that only one of the two may have had.
    alike = np.isclose(ours, theirs, rtol=1e-9, atol=0, equal_nan=True) | (has_no_bar(result) & has_no_bar(other))
    if len(differing := ours.index[~alike.all(axis=1)]):
        raise refusal(f"was traded on other bars, which first differ at {differing[0].isoformat()}")


def _between(result: BacktestRecord, first: pd.Timestamp, last: pd.Timestamp) -> BacktestRecord:
    """Cut a result to the closes from `first` to `last`. The part starts with whatever was held at `first`."""
    times = result.frame.index
    rows = (times >= first) & (times <= last)
    if rows.all():
        return result
    tables = {name: x[rows] for name in TABLES if len(x := getattr(result, name))}
    listed = {name: x for name in ("trades", "delistings") if len(x := getattr(result, name))}
    return replace(result, **tables, **{name: x[(x.index > first) & (x.index <= last)] for name, x in listed.items()})


def _paired(equity: np.ndarray, other: np.ndarray) -> dict[str, float]:
    """Return the correlation of two equity curves' returns, and the first curve's lead with its interval."""
    ours, theirs = returns_of(equity), returns_of(other)
    correlation = np.corrcoef(ours, theirs)[0, 1] if min(ours.std(), theirs.std()) > ROUNDING_ERROR else np.nan
    lead = lead_over(equity, other)
    return {"correlation": correlation, "lead": lead.value, "lead_low": lead.low, "lead_high": lead.high}
