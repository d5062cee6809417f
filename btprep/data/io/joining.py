"""Joins one instrument's bars from several tables into a sorted series, and warns of splits in its prices."""

import itertools
from collections.abc import Callable

import numpy as np
import pandas as pd

from btprep.data.adjusting import adjust, as_traded, leave_unadjusted, likely_splits, on_one_scale, usual_move
from btprep.data.bar_rules import CONFIRMED, SPIKE_RULE, find_spikes, furthest_price
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.validate import Part
from btprep.data.names import EVENTS, PRICES, announced_names, bookkeeping_role
from btprep.data.resampling import look_like_ticks, resample
from btprep.data.spacing import bar_size, in_words, instants, to_starts
from btprep.errors import DataError, counted, listed

UNNAMED = "DataFrame"  # the symbol of a table that is no file
_NAME_THE_KEY = (
    f"If the rows are of several instruments, name their column, as with {option('columns', {'symbol': 1})}."
)
_SEPARATE = f"Name one file, pick one with {option('symbol', 'NAME')}, or read each apart with {option('all_symbols')}."


def make_series(symbol: str, named: list[tuple[str, Part]], options: ReadOptions, report: ReadReport) -> pd.DataFrame:
    """Make one instrument's bars from all its tables: sorted, adjusted, stamped with their starts and resampled.

    Each part comes with its own symbol, or else the one that its file's name gives.
    """
    names, parts = map(list, zip(*named, strict=True))
    _compare_parts(parts, report)
    ticks = bool(options.resample) and all(map(_has_one_price, parts))
    if ticks:
        bars = _adjusted(symbol, _join_ticks(parts), options)
    else:
        parts = [_in_order(part, options, report) for part in parts]
        parts = [part._replace(bars=_adjusted(symbol, part.bars, options)) for part in parts]
        bars = _without_last_quote(_join_bars(parts, options, report), report)
    if len(set(names) - {UNNAMED}) > 1 and not options.join:
        _refuse_other_names(names, parts)
    bars = _without_spikes(bars, parts, options, report)
    if options.times_at_end:
        bars = bars.set_axis(to_starts(bars.index, bar_size(bars)))
    if options.resample:
        bars = resample(bars, ticks, options, report)
    _warn_of_splits(bars, symbol, report)
    bars.attrs = {} if symbol == UNNAMED else {"name": symbol}  # for a report's heading
    bars.attrs |= {CONFIRMED: True} if options.names_open_and_close else {}
    report.given |= {name for part in parts for name in announced_names(part.given, options.adjusted)}
    return bars


def _has_one_price(part: Part) -> bool:
    return len(set(part.given) & set(PRICES)) == 1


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


def _in_order(part: Part, options: ReadOptions, report: ReadReport) -> Part:
    """Sort a table's bars, and keep each time once."""
    if options.repeats == "refuse" and _has_one_price(part) and look_like_ticks(part.bars["close"]):
        way_out = (
            _NAME_THE_KEY
            if part.bars.index.has_duplicates
            else f"If each row is a bar, set {option('repeats', 'last')}."
        )
        raise DataError(
            f"{part.table.origin} looks like single trades or quotes, not bars: it has one price to a row, at "
            f"repeated or uneven times. Make bars of them, as with {option('resample', '1min')}. {way_out}"
        )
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
    steps = np.diff(instants(bars.index)[-1000:])
    if len(steps) < 3 or steps[-1] >= steps[:-1].min():
        return bars
    times = bars.index[-1000:]
    step, shortest = steps[-1], steps[:-1].min()
    same_day = times[-1].date() == times[-2].date() or step < pd.Timedelta(hours=18)
    off_the_minute = times[-1].second and not times[:-1].second.any()
    if not (same_day if shortest >= pd.Timedelta(hours=23) else off_the_minute):
        return bars
    report.drop(1, "with a quote from within the last bar", times[-1].isoformat())
    return bars.iloc[:-1]


def _warn_of_splits(bars: pd.DataFrame, name: str, report: ReadReport) -> None:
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


def _compare_parts(parts: list[Part], report: ReadReport) -> None:
    """Refuse parts of which only some have a zone, and warn of a part that lacks a column of the others."""
    origins = {part.bars.index.tz is None: part.table.origin for part in parts}
    if len(origins) > 1:
        raise DataError(
            f"The times in {origins[False]} have a zone, but those in {origins[True]} have none. "
            f"Give theirs, as with {option('timezone', 'UTC')}. Or are they different instruments? {_SEPARATE}"
        )
    everywhere = dict.fromkeys(name for part in parts for name in part.given)
    for part in parts:
        if missing := [name for name in everywhere if name not in part.given]:
            report.warnings.append(f"{part.table.origin} lacks {listed(missing)}, which it is joined with.")


def _refuse_other_names(names: list[str], parts: list[Part]) -> None:
    """Refuse files of different names, unless each name shares a bar with another, which shows that they agree."""
    bars = pd.concat([part.bars.get("raw_close", part.bars["close"]).rename("close") for part in parts], keys=names)
    bars = bars.rename_axis(["name", "time"]).reset_index().drop_duplicates()
    if set(bars["name"][bars.duplicated(["time", "close"], keep=False)]) != set(names):
        raise DataError(
            f"The files' names differ, so {listed(list(dict.fromkeys(names)))} may be different instruments. "
            f"{_SEPARATE} If they are one instrument, set {option('join')}."
        )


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
        # Revisions are few and small. Keeping one of each pair of anything else would mix instruments.
        moves = np.abs(np.log(later[differs, close] / earlier[differs, close]))
        revised = moves.max() < 0.1 and (differs.sum() <= max(2, len(bars) / 10) or moves.max() < 0.001)
        keep = f"To keep one, set {option('repeats', 'first')} or {option('repeats', 'last')}. " * bool(revised)
        others = f"Are they different instruments? {_SEPARATE}" if several else _clock_hint(bars.index[row])
        raise DataError(
            f"{bars.index[row].isoformat()} comes twice with different values: {bars.columns[column]} is "
            f"{earlier[at, column]} at {where(row - 1)} and {later[at, column]} at {where(row)}. "
            f"{keep}{others or _NAME_THE_KEY}"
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
        return f"If the clocks went back then, give the zone, as with {option('timezone', 'America/New_York')}."
    return ""
