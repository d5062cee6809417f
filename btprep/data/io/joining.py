"""Makes one instrument's series from its parts in several tables: sorted, adjusted, and with each time once."""

import dataclasses
import itertools

import numpy as np
import pandas as pd

from btprep.data import adjusting, bar_rules
from btprep.data.adjusting import adjust_arrays, arrays_of, as_traded, leave_unadjusted, on_one_scale
from btprep.data.calendar import bar_size, in_words, to_starts
from btprep.data.io.options import option
from btprep.data.io.parse import Rows
from btprep.data.io.table import UNNAMED
from btprep.data.io.validate import reject
from btprep.data.names import EVENTS, PRICES, announced_names, bookkeeping_role
from btprep.data.resampling import look_like_ticks, resample
from btprep.errors import DataError, counted, listed

_KEY = f"If the rows are of several instruments, name their column, as with {option('columns', {'symbol': 1})}."
_SEPARATE = f"Name one file, pick one with {option('symbol', 'NAME')}, or read each apart with {option('all_symbols')}."
_JOIN = f"{_SEPARATE} If they are one instrument, set {option('join')}."


def make_series(symbol: str, parts: list[Rows]) -> pd.DataFrame:
    """Return one instrument's bars from its validated rows in each table."""
    options, report = parts[0].options, parts[0].report
    _compare_parts(parts)
    report.given |= {name for part in parts for name in announced_names(part.given, options.adjusted)}
    ticks = bool(options.resample) and all(map(_has_one_price, parts))
    if ticks:
        whole = _adjust(symbol, _join_ticks(parts))
    else:
        parts = [_adjust(symbol, _in_order(part)) for part in parts]
        whole = parts[0] if len(parts) == 1 else _join_bars(parts)
        _drop_last_quote(whole)
    if len({part.name for part in parts} - {UNNAMED}) > 1 and not options.join:
        _refuse_other_names(parts)
    reject(whole, bar_rules.find_spikes(whole.values), "with a spike in price", lambda row: _explain_spike(whole, row))
    _warn_of_splits(whole, symbol)
    bars = whole.frame()
    if options.times_at_end:
        bars.index = to_starts(bars.index, bar_size(bars))
    if options.resample:
        bars = resample(bars, ticks, options, report)
    if symbol != UNNAMED:
        bars.attrs["name"] = symbol  # for a report's heading
    if confirmed := [name for name in PRICES if name in options.columns]:
        bars.attrs[bar_rules.CONFIRMED] = confirmed
    return bars


def _has_one_price(part: Rows) -> bool:
    return len(set(part.given) & set(PRICES)) == 1


def _merged(parts: list[Rows]) -> Rows:
    """Put the rows of all the parts in order of time. Those of one time keep their order."""
    whole = parts[0]
    if len(parts) > 1:
        names = dict.fromkeys(name for part in parts for name in part.values)
        values = {x: np.concatenate([p.values.get(x, np.full(len(p.times), np.nan)) for p in parts]) for x in names}
        whole = dataclasses.replace(whole, tables=[part.table for part in parts], values=values)
        whole.sources = np.repeat(range(len(parts)), [len(part.lines) for part in parts])
        whole.lines, whole.times = np.concatenate([x.lines for x in parts]), np.concatenate([x.times for x in parts])
        whole.zones = pd.Categorical([""]).repeat(len(whole.times))
    in_order = (whole.times[1:] >= whole.times[:-1]).all()
    return whole if in_order else whole.keep(np.argsort(whole.times, kind="stable"))


def _in_order(part: Rows) -> Rows:
    """Sort a table's bars, and keep each time once."""
    if part.options.repeats == "refuse" and _has_one_price(part) and look_like_ticks(part.times, part.values["close"]):
        repeated = len(np.unique(part.times)) < len(part.times)
        way_out = _KEY if repeated else f"If each row is a bar, set {option('repeats', 'last')}."
        raise DataError(
            f"{part.table.origin} looks like single trades or quotes, not bars: it has one price to a row, at "
            f"repeated or uneven times. Make bars of them, as with {option('resample', '1min')}. {way_out}"
        )
    return _without_repeats(_merged([part]))


def _adjust(symbol: str, part: Rows) -> Rows:
    if (adjusted := part.options.adjusted) is True and not any(map(bookkeeping_role, part.values)):
        raise DataError(
            f"{part.table.origin} has no adjusted close, dividends or splits, which the option adjusted needs. Leave "
            f"the option out, or name the column, as with {option('columns', {'adj_close': 6})}."
        )
    if not adjusted:
        part.values = leave_unadjusted(part.values)
        return part
    try:
        part.values = adjust_arrays(part.values, part.times, lambda x: part.report.warnings.append(f"In {symbol}: {x}"))
    except DataError as error:
        raise DataError(f"In {symbol}: {error}") from None
    return part


def _join_ticks(parts: list[Rows]) -> Rows:
    """Join trades or quotes. Those of one time keep the order in which they happened."""
    parts = sorted(parts, key=lambda part: part.times.min())
    for first, second in itertools.pairwise(parts):
        if second.times.min() < first.times.max():
            raise DataError(
                f"{first.table.origin} and {second.table.origin} overlap in time, so trades could count twice. "
                f"Cut one short. Or are they different instruments? {_SEPARATE}"
            )
    return _merged([part.keep(np.s_[:: -1 if part.times[0] > part.times[-1] else 1]) for part in parts])


def _join_bars(parts: list[Rows]) -> Rows:
    """Join sorted parts, with each time once. Refuse parts that look like different instruments."""
    if parts[0].options.adjusted and any("raw_close" in part.values for part in parts):
        frames = [part.frame() for part in parts]
        for later, earlier in itertools.pairwise(np.argsort([part.times[-1] for part in parts], kind="stable")[::-1]):
            frames[earlier], frames[later] = on_one_scale(frames[earlier], frames[later])
        parts = [dataclasses.replace(part, values=arrays_of(x)) for part, x in zip(parts, frames, strict=True)]
    whole = _merged(parts)
    if not whole.options.join:
        _refuse_mixed_sizes(parts)
        _refuse_price_jumps(whole, max(parts, key=lambda part: len(part.times)).frame())
    return _without_repeats(whole)


def _without_repeats(part: Rows) -> Rows:
    """Keep one row of each time. Refuse rows of one time that differ, unless the options say which to keep."""
    if not len(repeats := np.flatnonzero(part.times[1:] == part.times[:-1]) + 1):
        return part
    bars, options = part.frame(), part.options
    if several := len(part.tables) > 1:  # each is adjusted up to its own day
        bars = as_traded(bars).drop(columns=["adj_close", *EVENTS], errors="ignore")
    later, earlier = bars.iloc[repeats], bars.iloc[repeats - 1]
    differences = pd.DataFrame(~np.isclose(later, earlier, rtol=1e-14, atol=0, equal_nan=True), columns=later.columns)
    differs = differences.any(axis=1).to_numpy()
    if differs.any() and options.repeats == "refuse":
        at = differs.argmax()
        name, time = "close" if differences["close"][at] else differences.iloc[at].idxmax(), later.index[at]
        # Revisions are few and small. Keeping one of each pair of anything else would mix instruments.
        move = np.abs(np.log(later["close"].to_numpy() / earlier["close"].to_numpy())).max()
        revised = move < 0.001 or (move < 0.1 and differs.sum() <= max(2, len(part.times) / 10))
        keep = f"To keep one, set {option('repeats', 'first')} or {option('repeats', 'last')}. " if revised else ""
        others = f"Are they different instruments? {_SEPARATE}" if several else _KEY
        if time.tz is None and time.day_name() == "Sunday" and 1 <= time.hour <= 3:
            others = f"If the clocks went back then, give the zone, as with {option('timezone', 'America/New_York')}."
        raise DataError(
            f"{time.isoformat()} comes twice with different values: {name} is {earlier[name].iloc[at]} at "
            f"{part.where(repeats[at] - 1)} and {later[name].iloc[at]} at {part.where(repeats[at])}. {keep}{others}"
        )
    dropped = repeats - 1 if options.repeats == "last" else repeats
    for rows, reason in ((dropped[~differs], "repeated exactly"), (dropped[differs], "with the time of another")):
        if len(rows):
            part.report.drop(len(rows), reason, part.where(rows[0]))
    return part.keep(np.delete(np.arange(len(part.times)), dropped))


def _drop_last_quote(part: Rows) -> None:
    """Drop a last row that lies within the bar before it, as when a vendor appends the price of the moment."""
    steps = np.diff(part.times[-1000:])
    if len(steps) >= 3 and steps[-1] < (shortest := steps[:-1].min()):
        times = part.index[-1000:]
        same_day = times[-1].date() == times[-2].date() or steps[-1] < pd.Timedelta(hours=18)
        off_the_minute = times[-1].second and not times[:-1].second.any()
        if same_day if shortest >= pd.Timedelta(hours=23) else off_the_minute:
            part.drop(part.index == times[-1], "with a quote from within the last bar", f", {times[-1].isoformat()}")


def _explain_spike(part: Rows, row: int) -> str:
    name, bar = bar_rules.furthest_price(part.values, row), as_traded(part.frame()).iloc[row]
    return f"{name} is {bar[name]:g} at {bar.name.isoformat()}, but {bar_rules.SPIKE_RULE}."


def _warn_of_splits(part: Rows, symbol: str) -> None:
    if len(rows := adjusting.find_splits(part.values)[0]):
        cure = "Unless that was a real move, use adjusted prices, or announce each split in a column named split."
        part.report.warnings.append(
            f"The prices of {symbol!r} seem to have {counted(len(rows), 'unadjusted split')}: at "
            f"{part.index[rows[0]].isoformat()} the price goes from {part.values['close'][rows[0] - 1]:g} to "
            f"{part.values['open'][rows[0]]:g}. "
            + (f"To take splits out, set {option('adjusted')}." if "adj_close" in part.values else cure)
        )


def _compare_parts(parts: list[Rows]) -> None:
    """Refuse parts of which only some have a zone, and warn of a part that lacks a column of the others."""
    origins = {part.zone is None: part.table.origin for part in parts}
    if len(origins) > 1:
        raise DataError(
            f"The times in {origins[False]} have a zone, but those in {origins[True]} have none. "
            f"Give theirs, as with {option('timezone', 'UTC')}. Or are they different instruments? {_SEPARATE}"
        )
    everywhere = dict.fromkeys(name for part in parts for name in part.given)
    for part in parts:
        if missing := [name for name in everywhere if name not in part.given]:
            part.report.warnings.append(f"{part.table.origin} lacks {listed(missing)}, which it is joined with.")


def _refuse_other_names(parts: list[Rows]) -> None:
    """Refuse files of different names, unless each name shares a bar with another, which shows that they agree."""
    bars = pd.concat(
        pd.DataFrame({"name": x.name, "time": x.times, "close": x.values.get("raw_close", x.values["close"])})
        for x in parts
    ).drop_duplicates()
    if set(bars["name"][bars.duplicated(["time", "close"], keep=False)]) != set(names := bars["name"].unique()):
        raise DataError(f"The files' names differ, so {listed(list(names))} may be different instruments. {_JOIN}")


def _refuse_mixed_sizes(parts: list[Rows]) -> None:
    sizes = {bar_size(part.frame()): part.table.origin for part in parts if len(part.times) >= 20}
    if sizes and max(sizes) > 2 * min(sizes):
        raise DataError(
            f"{sizes[min(sizes)]} has a bar every {in_words(min(sizes))}, but {sizes[max(sizes)]} every "
            f"{in_words(max(sizes))}. Name files of one bar size or, to mix them, set {option('join')}."
        )


def _refuse_price_jumps(whole: Rows, longest: pd.DataFrame) -> None:
    """Refuse a jump in price, where one file takes over from another, that is too large to be chance.

    A step that one file has by itself, as where downloads overlap, is that instrument's own.
    """
    close, times, tables = whole.values["close"], whole.times, whole.sources
    seams = np.flatnonzero(tables[1:] != tables[:-1])
    size = bar_size(longest) if len(longest) > 1 else pd.Timedelta(days=1)
    steps = (times[seams + 1] - times[seams]) / size.to_numpy()
    reach = 0.1 + 10 * adjusting.usual_move(longest["close"].to_numpy()) * np.sqrt(steps)
    for at in seams[np.abs(np.log(close[seams + 1] / close[seams])) > reach]:
        if times[at] == times[at + 1] or set(tables[times == times[at]]).isdisjoint(tables[times == times[at + 1]]):
            raise DataError(
                f"The files look like different instruments: the close is {close[at]:g} at {whole.where(at)}, then "
                f"{close[at + 1]:g} at {whole.where(at + 1)}. {_JOIN}"
            )
