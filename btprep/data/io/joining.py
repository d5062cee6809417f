"""Joins one instrument's bars from several tables into a sorted series, and warns of splits in its prices."""

import itertools
from collections.abc import Callable

import numpy as np
import pandas as pd

from btprep.data.io.checks import CheckedBars
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.resampling import look_like_ticks, resample
from btprep.data.spacing import bar_size, in_words, instants
from btprep.errors import DataError, counted, listed

_SEPARATE = f"Name one file, pick one with {option('symbol', 'NAME')}, or read each apart with {option('all_symbols')}."

_SPLITS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100])
_TOLERANCE = np.where(_SPLITS < 2, 0.015, 0.05)


def make_series(parts: list[CheckedBars], options: ReadOptions, report: ReadReport) -> pd.DataFrame:
    """One instrument's bars from all its tables: sorted, stamped with their starts, and of the size asked for."""
    _refuse_mixed_zones(parts)
    _warn_of_missing_columns(parts, report)
    ticks = bool(options.resample) and all(part.has_one_price for part in parts)
    bars = _join_ticks(parts) if ticks else _without_last_quote(_join_bars(parts, options, report), report)
    if options.times_at_end:
        bars = bars.set_axis((bars.index - bar_size(bars)).as_unit("us"))
    return resample(bars, ticks, options, report) if options.resample else bars


def _join_ticks(parts: list[CheckedBars]) -> pd.DataFrame:
    """Join trades or quotes. Those of one time keep the order in which they happened."""
    parts = sorted(parts, key=lambda part: part.bars.index.min())
    for first, second in itertools.pairwise(parts):
        if second.bars.index.min() < first.bars.index.max():
            raise DataError(
                f"{first.table.origin} and {second.table.origin} overlap in time, so trades could count twice. "
                f"Cut one short. Or are they different instruments? {_SEPARATE}"
            )
    forwards = [part.bars.iloc[:: -1 if part.bars.index[0] > part.bars.index[-1] else 1] for part in parts]
    return pd.concat(forwards).sort_index(kind="stable")


def _join_bars(parts: list[CheckedBars], options: ReadOptions, report: ReadReport) -> pd.DataFrame:
    """Join the parts in order of time, with each time once. Refuse parts that look like different instruments."""
    for part in parts if options.repeats == "refuse" else ():
        if part.has_one_price and look_like_ticks(part.bars["close"]):
            raise DataError(
                f"{part.table.origin} looks like single trades or quotes, not bars: it has one price to a row, at "
                f"repeated or uneven times. Make bars of them, as with {option('resample', '1min')}. "
                f"If each row is a bar, set {option('repeats', 'last')}."
            )
    bars = parts[0].bars if len(parts) == 1 else pd.concat([part.bars for part in parts])
    times = instants(bars.index)
    if len(parts) == 1 and (times[1:] > times[:-1]).all():
        return bars
    if len(parts) == 1 and (times[1:] < times[:-1]).all():
        return bars.iloc[::-1].copy()
    order = np.argsort(times, kind="stable")
    bars = bars.iloc[order]
    starts = np.cumsum([0] + [len(part.bars) for part in parts])

    def where(row: int) -> str:
        at = np.searchsorted(starts, order[row], side="right") - 1
        return parts[at].table.at(parts[at].lines[order[row] - starts[at]])

    if len(parts) > 1 and not options.join:
        _refuse_mixed_sizes(parts)
        _refuse_price_jumps(bars, parts, np.searchsorted(starts, order, side="right"), where)
    return _without_repeats(bars, where, len(parts) > 1, options, report)


def usual_move(close: np.ndarray) -> float:
    """The median size of the log returns that are not zero, from a sample of them."""
    stride = len(close) // 100_000 + 1
    moves = np.abs(np.log(close[1::stride] / close[:-1:stride]))
    return float(np.median(moves[moves > 0])) if moves.any() else 0.0


def _without_last_quote(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Drop a last row that lies within the bar before it, as when a vendor appends the price of the moment."""
    times = bars.index[-1000:]
    if len(times) < 4:
        return bars
    step, shortest = times[-1] - times[-2], (times[1:-1] - times[:-2]).min()
    same_day = times[-1].date() == times[-2].date() or step < pd.Timedelta(hours=18)
    off_the_minute = times[-1].second and not times[:-1].second.any()
    if not (step < shortest and (same_day if shortest >= pd.Timedelta(hours=23) else off_the_minute)):
        return bars
    report.drop(1, "with a quote from within the last bar", times[-1].isoformat())
    return bars.iloc[:-1]


def warn_of_splits(bars: pd.DataFrame, name: str, report: ReadReport) -> None:
    """Warn of likely unadjusted splits.

    A split opens at a simple fraction of the last close and stays there, while the adjusted close carries on.
    """
    opens, close = bars["open"].to_numpy(), bars["close"].to_numpy()
    ratios = close[:-1] / opens[1:]
    suspects = np.flatnonzero((ratios > 1.45) | (ratios < 1 / 1.45))[:10_000]
    if not len(suspects):
        return
    gaps, moves = np.log(ratios[suspects]), np.log(close[suspects] / close[suspects + 1])
    likely = (np.abs(np.abs(gaps)[:, None] - np.log(_SPLITS)) < _TOLERANCE).any(axis=1)
    likely &= np.abs(gaps) > 8 * usual_move(close) if len(close) > 5 else True
    cure = "Use prices that are adjusted for splits."
    if "adj_close" in bars:
        adjusted = bars["adj_close"].to_numpy()
        with np.errstate(all="ignore"):
            likely = np.abs(np.log(adjusted[suspects] / adjusted[suspects + 1]) - moves) > 0.3
        cure = f"To take splits out, set {option('adjusted')}."
    if likely.any():
        at = suspects[likely][0]
        report.warnings.append(
            f"The prices of {name!r} seem to have {counted(int(likely.sum()), 'unadjusted split')}: at "
            f"{bars.index[at + 1].isoformat()} the price goes from {close[at]:g} to {opens[at + 1]:g}. {cure}"
        )


def _refuse_mixed_zones(parts: list[CheckedBars]) -> None:
    origins = {part.bars.index.tz is None: part.table.origin for part in parts}
    if len(origins) > 1:
        raise DataError(
            f"The times in {origins[False]} have a zone, but those in {origins[True]} have none. "
            f"Give theirs, as with {option('timezone', 'UTC')}. Or are they different instruments? {_SEPARATE}"
        )


def _warn_of_missing_columns(parts: list[CheckedBars], report: ReadReport) -> None:
    everywhere = dict.fromkeys(itertools.chain.from_iterable(part.given for part in parts))
    for part in parts:
        if missing := [name for name in everywhere if name not in part.given]:
            report.warnings.append(f"{part.table.origin} lacks {listed(missing)}, which it is joined with.")


def _refuse_mixed_sizes(parts: list[CheckedBars]) -> None:
    sizes = {bar_size(part.bars): part.table.origin for part in parts if len(part.bars) >= 20}
    sizes.pop(pd.Timedelta(0), None)
    if sizes and max(sizes) > 2 * min(sizes):
        raise DataError(
            f"{sizes[min(sizes)]} has a bar every {in_words(min(sizes))}, "
            f"but {sizes[max(sizes)]} every {in_words(max(sizes))}. "
            f"Name files of one bar size or, to mix them, set {option('join')}."
        )


def _refuse_price_jumps(
    bars: pd.DataFrame, parts: list[CheckedBars], sources: np.ndarray, where: Callable[[int], str]
) -> None:
    """Refuse a jump in price, where one file takes over from another, that is too large to be chance."""
    seams = np.flatnonzero(np.diff(sources))
    longest = max((part.bars for part in parts), key=len).sort_index()
    size = bar_size(longest) if len(longest) > 1 else pd.Timedelta(0)
    close, times = bars["close"].to_numpy(), instants(bars.index)
    steps = (times[seams + 1] - times[seams]) / (size or pd.Timedelta(days=1)).to_numpy()
    reach = 0.1 + 10 * usual_move(longest["close"].to_numpy()) * np.sqrt(steps)
    leaps = seams[np.abs(np.log(close[seams + 1] / close[seams])) > reach]
    if len(leaps):
        at = leaps[0]
        raise DataError(
            f"The files look like different instruments: the close is {close[at]:g} at {where(at)}, then "
            f"{close[at + 1]:g} at {where(at + 1)}. {_SEPARATE} If they are one instrument, set {option('join')}."
        )


def _without_repeats(
    bars: pd.DataFrame, where: Callable[[int], str], several: bool, options: ReadOptions, report: ReadReport
) -> pd.DataFrame:
    """Drop rows that repeat a time, or refuse them if their values differ and the options do not say which to keep."""
    times = instants(bars.index)
    repeats = np.flatnonzero(times[1:] == times[:-1]) + 1
    if not len(repeats):
        return bars
    later, earlier = bars.iloc[repeats].to_numpy(), bars.iloc[repeats - 1].to_numpy()
    differences = (later != earlier) & ~(np.isnan(later) & np.isnan(earlier))
    differs = differences.any(axis=1)
    if differs.any() and options.repeats == "refuse":
        at = differs.argmax()
        row, close = repeats[at], bars.columns.get_loc("close")
        column = close if differences[at, close] else differences[at].argmax()
        raise DataError(
            f"{bars.index[row].isoformat()} comes twice with different values: {bars.columns[column]} is "
            f"{earlier[at, column]} at {where(row - 1)} and {later[at, column]} at {where(row)}. "
            f"To keep one, set {option('repeats', 'first')} or {option('repeats', 'last')}."
            + (f" Or are they different instruments? {_SEPARATE}" if several else _clock_hint(bars.index[row]))
        )
    dropped = repeats - 1 if options.repeats == "last" else repeats
    for rows, reason in ((dropped[~differs], "repeated exactly"), (dropped[differs], "with the time of another")):
        if len(rows):
            report.drop(len(rows), reason, where(rows[0]))
    return bars.iloc[np.delete(np.arange(len(bars)), dropped)]


def _clock_hint(time: pd.Timestamp) -> str:
    """Suggest a time zone if the repeated time is early on a Sunday, when clocks go back and an hour comes twice."""
    if time.tz is None and time.day_name() == "Sunday" and 1 <= time.hour <= 3:
        return f" If the clocks went back then, give the zone, as with {option('timezone', 'America/New_York')}."
    return ""
