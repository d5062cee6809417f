"""Joins one instrument's bars from several tables into a sorted series, and warns of splits in its prices."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.data.adjusting import adjust, as_traded, leave_unadjusted, likely_splits, on_one_scale, usual_move
from btprep.data.bar_rules import SPIKE_RULE, find_spikes, furthest_price
from btprep.data.io.checks import CheckedBars
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.resampling import look_like_ticks, resample
from btprep.data.io.table import Table
from btprep.data.names import EVENTS, PRICES, bookkeeping_role
from btprep.data.spacing import bar_size, in_words, instants
from btprep.errors import DataError, counted, listed

_SEPARATE = f"Name one file, pick one with {option('symbol', 'NAME')}, or read each apart with {option('all_symbols')}."


class Part(NamedTuple):
    """One table's bars, with the line of each."""

    bars: pd.DataFrame
    lines: pd.Index
    table: Table


def make_series(symbol: str, checked: list[CheckedBars], options: ReadOptions, report: ReadReport) -> pd.DataFrame:
    """Make one instrument's bars from all its tables: sorted, adjusted, stamped with their starts and resampled."""
    parts = [Part(each.bars, each.lines, each.table) for each in checked]
    _refuse_mixed_zones(parts)
    _warn_of_missing_columns(checked, report)
    ticks = bool(options.resample) and all(each.has_one_price for each in checked)
    if ticks:
        bars = _adjusted(symbol, _join_ticks(parts), options)
    else:
        for each in checked if options.repeats == "refuse" else ():
            _refuse_ticks(each)
        parts = [_in_order(part, options, report) for part in parts]
        parts = [part._replace(bars=_adjusted(symbol, part.bars, options)) for part in parts]
        bars = _without_last_quote(_join_bars(parts, options, report), report)
    bars = _without_spikes(bars, parts, options, report)
    if options.times_at_end:
        bars = bars.set_axis((bars.index - bar_size(bars)).as_unit("us"))
    return resample(bars, ticks, options, report) if options.resample else bars


def _adjusted(symbol: str, bars: pd.DataFrame, options: ReadOptions) -> pd.DataFrame:
    try:
        bars = adjust(bars) if options.adjusted else leave_unadjusted(bars)
    except DataError as error:
        raise DataError(f"In {symbol}: {error}") from None
    if options.adjusted is True and not any(map(bookkeeping_role, bars)):
        raise DataError(
            f"{symbol} has no adjusted close, dividends or splits, which the option adjusted needs. Leave the option "
            f"out, or name the column, as with {option('columns', {'adj_close': 6})}."
        )
    return bars


def _without_spikes(bars: pd.DataFrame, parts: list[Part], options: ReadOptions, report: ReadReport) -> pd.DataFrame:
    spikes = find_spikes(*(bars[name].to_numpy() for name in PRICES))
    if not spikes.any():
        return bars
    time, name = bars.index[spikes.argmax()], furthest_price(bars, spikes.argmax())
    part = next(part for part in parts if time in part.bars.index)
    where = part.table.at(part.lines[(part.bars.index == time).argmax()])
    if options.bad_bars == "refuse":
        raise DataError(
            f"{where}: {name} is {as_traded(bars[spikes])[name].iloc[0]:g} at {time.isoformat()}, but {SPIKE_RULE}. "
            f"To drop {counted(int(spikes.sum()), 'such row')}, set {option('bad_bars', 'drop')}."
        )
    report.drop(int(spikes.sum()), "with a spike in price", where)
    return bars[~spikes]


def _join_ticks(parts: list[Part]) -> pd.DataFrame:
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


def _refuse_ticks(checked: CheckedBars) -> None:
    if checked.has_one_price and look_like_ticks(checked.bars["close"]):
        raise DataError(
            f"{checked.table.origin} looks like single trades or quotes, not bars: it has one price to a row, at "
            f"repeated or uneven times. Make bars of them, as with {option('resample', '1min')}. "
            f"If each row is a bar, set {option('repeats', 'last')}."
        )


def _in_order(part: Part, options: ReadOptions, report: ReadReport) -> Part:
    """Sort a table's bars, and keep each time once."""
    times = instants(part.bars.index)
    if (times[1:] > times[:-1]).all():
        return part
    order = np.argsort(times, kind="stable")
    bars, lines = part.bars.iloc[order], part.lines[order]
    kept = _first_or_last(bars, lambda row: part.table.at(lines[row]), False, options, report)
    return part._replace(bars=bars[kept], lines=lines[kept])


def _join_bars(parts: list[Part], options: ReadOptions, report: ReadReport) -> pd.DataFrame:
    """Join the parts in order of time, with each time once. Refuse parts that look like different instruments."""
    if len(parts) == 1:
        return parts[0].bars
    frames = [part.bars for part in parts]
    for later, earlier in itertools.pairwise(np.argsort([bars.index[-1] for bars in frames], kind="stable")[::-1]):
        frames[earlier], frames[later] = on_one_scale(frames[earlier], frames[later])
    bars = pd.concat(frames)
    order = np.argsort(instants(bars.index), kind="stable")
    bars, sources = bars.iloc[order], np.repeat(np.arange(len(parts)), list(map(len, frames)))[order]
    lines = np.concatenate([part.lines for part in parts])[order]

    def where(row: int) -> str:
        return parts[sources[row]].table.at(lines[row])

    if not options.join:
        _refuse_mixed_sizes(parts)
        _refuse_price_jumps(bars, parts, sources, where)
    return bars[_first_or_last(bars, where, True, options, report)]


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
    if len(splits := likely_splits(bars)):
        at = bars.index.get_loc(splits.index[0])
        cure = (
            f"To take splits out, set {option('adjusted')}."
            if "adj_close" in bars
            else ("Use prices that are adjusted for splits, or announce each in a column named split.")
        )
        report.warnings.append(
            f"The prices of {name!r} seem to have {counted(len(splits), 'unadjusted split')}: at "
            f"{bars.index[at].isoformat()} the price goes from {bars['close'].iloc[at - 1]:g} to "
            f"{bars['open'].iloc[at]:g}. {cure}"
        )


def _refuse_mixed_zones(parts: list[Part]) -> None:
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


def _refuse_mixed_sizes(parts: list[Part]) -> None:
    sizes = {bar_size(part.bars): part.table.origin for part in parts if len(part.bars) >= 20}
    sizes.pop(pd.Timedelta(0), None)
    if sizes and max(sizes) > 2 * min(sizes):
        raise DataError(
            f"{sizes[min(sizes)]} has a bar every {in_words(min(sizes))}, "
            f"but {sizes[max(sizes)]} every {in_words(max(sizes))}. "
            f"Name files of one bar size or, to mix them, set {option('join')}."
        )


def _refuse_price_jumps(
    bars: pd.DataFrame, parts: list[Part], sources: np.ndarray, where: Callable[[int], str]
) -> None:
    """Refuse a jump in price, where one file takes over from another, that is too large to be chance.

    A step that one file has by itself, as where downloads overlap, is that instrument's own.
    """
    seams = np.flatnonzero(np.diff(sources))
    longest = max((part.bars for part in parts), key=len).sort_index()
    size = bar_size(longest) if len(longest) > 1 else pd.Timedelta(0)
    close, times = bars["close"].to_numpy(), instants(bars.index)
    steps = (times[seams + 1] - times[seams]) / (size or pd.Timedelta(days=1)).to_numpy()
    reach = 0.1 + 10 * usual_move(longest["close"].to_numpy()) * np.sqrt(steps)
    for at in seams[np.abs(np.log(close[seams + 1] / close[seams])) > reach]:
        before, after = (slice(*np.searchsorted(times, [times[x], times[x] + 1])) for x in (at, at + 1))
        if before != after and np.intersect1d(sources[before], sources[after]).size:
            continue
        raise DataError(
            f"The files look like different instruments: the close is {close[at]:g} at {where(at)}, then "
            f"{close[at + 1]:g} at {where(at + 1)}. {_SEPARATE} If they are one instrument, set {option('join')}."
        )


def _first_or_last(
    bars: pd.DataFrame, where: Callable[[int], str], several: bool, options: ReadOptions, report: ReadReport
) -> np.ndarray:
    """Mark one row to keep for each time. Refuse rows of one time that differ, unless the options say which to keep."""
    times = instants(bars.index)
    repeats = np.flatnonzero(times[1:] == times[:-1]) + 1
    kept = np.ones(len(bars), bool)
    if not len(repeats):
        return kept
    if several:  # each download is adjusted up to its own day
        bars = as_traded(bars).drop(columns=["adj_close", *EVENTS], errors="ignore")
    later, earlier = bars.iloc[repeats].to_numpy(), bars.iloc[repeats - 1].to_numpy()
    differences = ~np.isclose(later, earlier, rtol=1e-14, atol=0, equal_nan=True)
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
    kept[dropped] = False
    return kept


def _clock_hint(time: pd.Timestamp) -> str:
    """Suggest a time zone if the repeated time is early on a Sunday, when clocks go back and an hour comes twice."""
    if time.tz is None and time.day_name() == "Sunday" and 1 <= time.hour <= 3:
        return f" If the clocks went back then, give the zone, as with {option('timezone', 'America/New_York')}."
    return ""
