"""Judges whether rows make sense as bars. A faulty row is refused or, if the user chose so, dropped and reported."""

import datetime as dt
from collections.abc import Callable

import numpy as np
import pandas as pd

from btprep.data import bar_rules
from btprep.data.bar_rules import COLUMNS, Judgement
from btprep.data.io.options import find_zone, option
from btprep.data.io.parse import Rows, of_symbol
from btprep.data.io.table import is_number
from btprep.data.io.times import read_zone, to_utc
from btprep.data.names import BOOKKEEPING, EVENTS, PRICES, bookkeeping_role
from btprep.errors import DataError, counted, listed

_RELABEL = f"The columns may be mislabelled: say which is which, as with {option('columns', {'high': 3, 'low': 4})}."
_UNREADABLE = (
    "is not a date or time that btprep can read. Mend it, "
    f"or say how times are written, as with {option('date_format', '%d/%m/%Y %H:%M')}."
)
_CLOCK_CHANGE = (
    "is skipped or repeated by a change of the clocks. If the file's "
    f"clock never changes, give its offset, as with {option('timezone', 'UTC-05:00')}."
)
_AT_ONCE = 2**15


def validate(rows: Rows, daily: bool, early: bool = False) -> Rows:
    """Make the rows into sound bars, in the table's order.

    `daily` bars keep their local times, and others with a zone are put in UTC. With `early`, a time that comes twice
    as the clocks go back is taken for the first of the two.
    """
    reject(rows, np.isnat(rows.times), "with an unreadable time", lambda row: f"{rows.stamp(row)} {_UNREADABLE}")
    _drop_unpriced(rows)
    _fill_in(rows)
    if not _are_plainly_sound(rows.values):
        _check_values(rows)
    _check_open_and_close(rows)
    if daily:
        _keep_local_days(rows)
    else:
        _move_to_utc(rows, early)
    return rows


def reject(rows: Rows, mask: np.ndarray, reason: str, explain: Callable[[int], str]) -> None:
    """Refuse or drop the rows in `mask`, as the option bad_bars says. `explain` says what is wrong with a row."""
    if mask.any() and (rows.options.bad_bars == "refuse" or mask.all()):
        like = f" and {mask.sum() - 1:,} more like it" if mask.sum() > 1 else ""
        way_out = "" if mask.all() else f" To drop this row{like}, set {option('bad_bars', 'drop')}."
        raise DataError(f"{rows.where(mask.argmax())}: {explain(int(mask.argmax()))}{way_out}")
    _drop_bars(rows, mask, reason)


def _drop_bars(rows: Rows, dropped: np.ndarray, reason: str) -> None:
    """Drop bars, but move a dividend or a split of theirs to the next bar, and a delisting to the bar before."""
    times = rows.times
    for name in [name for name in rows.values if bookkeeping_role(name) in (*EVENTS, "delisting_return")]:
        role, values = bookkeeping_role(name) or "", rows.values[name].copy()
        happened = {"dividend": values > 0, "split": (values > 0) & (values != 1)}.get(role, values >= -1)
        for row in np.flatnonzero(dropped & happened & np.isfinite(values)):
            side = times >= times[row] if role in EVENTS else times <= times[row]
            if len(bars := np.flatnonzero(side & ~dropped)):
                bar = bars[abs(times[bars] - times[row]).argmin()]
                values[bar] = values[row] + (np.nan_to_num(values[bar]) if role == "dividend" else 0)
        rows.values[name] = values
    rows.drop(dropped, reason)


def _drop_unpriced(rows: Rows) -> None:
    """Drop the rows and the columns that have no prices. The close of quotes is the middle of bid and ask."""
    values = rows.values
    if rows.options.resample and values.keys() == {"close", "ask"}:
        step = -1 if rows.times[0] > rows.times[-1] else 1  # a side that is blank has not changed
        bid, ask = (pd.Series(values.pop(x)[::step]).ffill().to_numpy()[::step] for x in ("close", "ask"))
        middle = np.where(np.minimum(bid, ask) <= 0, 0, (bid + ask) / 2)
        values |= {"close": middle, "spread": np.maximum(ask - bid, 0), "ask": ask}
    blanks = {name: np.isnan(values[name]) for name in (*PRICES, "raw_close") if name in values}
    for name in [name for name, blank in blanks.items() if blank.all() and name != "close"]:
        del values[name]
    _drop_bars(rows, np.logical_and.reduce(list(blanks.values())), "with no prices")


def _fill_in(rows: Rows) -> None:
    """Put the standard columns first, and fill in those that are missing from the same bar, never from a later one."""
    values, rows.given = rows.values, tuple(rows.values)
    if absent := [name for name in COLUMNS if name not in values]:
        _warn_of_stand_ins(rows, [name for name in absent if rows.options.columns.get(name) != ""])
        prices, close = [values[name] for name in PRICES if name in values], values["close"]
        stand_ins = {"open": close.copy(), "high": np.max(prices, axis=0), "low": np.min(prices, axis=0)}
        values = stand_ins | {"volume": np.zeros(len(close))} | values
    rows.values = {name: values[name] for name in (*COLUMNS, *values)}


def _warn_of_stand_ins(rows: Rows, absent: list[str]) -> None:
    """Warn of a missing column if the table has other prices than the close, or an unused one that could be it."""
    values, at = rows.values, rows.columns.numbers
    spare = [x for x in at if x not in (*COLUMNS, "fx", "ask") and not bookkeeping_role(x)]
    spare = [name for name in spare if np.fmin.reduce(values[name]) >= 0]
    moving = [name for name in spare if len(rows.times) == 1 or np.nanmin(values[name]) < np.nanmax(values[name])]
    near = [name for name in moving if 0.5 < pd.Series(values[name]).div(values["close"]).median() < 2]
    prices_matter = len(at.keys() & PRICES) > 1 or (near and not rows.options.resample)
    if missing := [name for name in absent if (spare if name == "volume" else prices_matter)]:
        spare = spare if "volume" in missing else near
        results = ("every volume is 0" if x == "volume" else "each bar's other prices stand in" for x in missing)
        rows.report.warnings.append(
            f"{rows.table.origin} has no {' or '.join(missing)}, so {' and '.join(dict.fromkeys(results))}. "
            + (f"It has {listed([rows.table.label(at[name]) for name in spare])} left over. " if spare else "")
            + f"Name the column, as with {option('columns', {missing[-1]: at[spare[0]] + 1 if spare else 2})}, "
            "or give an empty name if there is none."
        )


def _are_plainly_sound(values: dict[str, np.ndarray]) -> bool:
    """Return whether no row needs a closer look. They are judged some at a time, which keeps the work in the cache."""
    for start in range(0, len(values["close"]), _AT_ONCE):
        some = {name: column[start : start + _AT_ONCE] for name, column in values.items()}
        within = all(((some[name] >= some["low"]) & (some[name] <= some["high"])).all() for name in ("open", "close"))
        if not within or not all(each.sound.all() for each in bar_rules.judge(some)):
            return False
    return True


def _check_values(rows: Rows) -> None:
    """Refuse prices that mostly contradict their names, and then apply the rules of a bar to each row.

    An open or a close may lie just outside its range, as a settlement price can.
    """
    values, options = rows.values, rows.options
    ranged = [name for name in ("open", "close") if {name, "high", "low"} <= set(rows.given)]
    if (below := values["high"] < values["low"]).sum() > max(1, len(below) / 3):
        raise DataError(f"{rows.where(below.argmax())}: {_inverted(rows, int(below.argmax()))}")
    for name in () if {"high", "low"} <= options.columns.keys() else ranged:
        outside = bar_rules.is_outside(values[name], values["low"], values["high"]) & ~below
        if bar_rules.look_mislabelled(outside, values["low"], values["high"]):
            how_often = f"as in {outside.sum():,} of {len(outside):,} bars"
            raise DataError(f"{_outside(rows, name, outside.argmax())}, {how_often}. {_RELABEL}")
    unjudged = () if options.adjusted else set(BOOKKEEPING) - {"raw_close"}
    judged = [name for name in (*rows.given, *values) if bookkeeping_role(name) not in unjudged]
    while fault := next((x for x in bar_rules.judge({x: values[x] for x in judged}) if not x.sound.all()), None):
        reject(rows, ~fault.sound, f"with an unusable {fault.column}", lambda row: _explain(rows, row, fault))
    for name in ranged:
        outside = bar_rules.is_outside(values[name], values["low"], values["high"])
        if options.bad_bars == "drop":
            _drop_bars(rows, outside, f"whose {name} is outside its range")
        elif outside.any():
            rows.report.warnings.append(
                f"{_outside(rows, name, outside.argmax())}. Kept {counted(outside.sum(), 'such bar')} as written; "
                f"to drop, set {option('bad_bars', 'drop')}."
            )


def _explain(rows: Rows, row: int, fault: Judgement) -> str:
    """Say which rule a row's value breaks, and which option may be the cure."""
    if fault.rule == bar_rules.RANGE_RULE:
        return _inverted(rows, row)
    name, cell = fault.column, rows.cell(row, fault.column)
    text = f"{name} is {cell} at {rows.stamp(row)}{of_symbol(rows.symbol)}, but {fault.rule}."
    if np.isinf(rows.values[name][row]) and is_number(cell[1:-1]):
        other = option("decimal", "," if rows.decimal == "." else ".")
        return f"{text} The decimal mark was read as {rows.decimal!r}; the other is {other}."
    if not text.isascii():
        return f"{text} If the file is in another encoding, name it, as with {option('encoding', 'utf-8')}."
    if bookkeeping_role(name) in ("adj_close", *EVENTS):
        return f"{text} To leave the prices as they are, set {option('adjusted', False)}."
    return text


def _inverted(rows: Rows, row: int) -> str:
    return f"high {rows.cell(row, 'high')} is below low {rows.cell(row, 'low')}. {_RELABEL}"


def _outside(rows: Rows, name: str, row: int) -> str:
    price, low, high = (f"'{rows.values[each][row]:.12g}'" for each in (name, "low", "high"))
    return f"{rows.where(row)}: {name} {price} is not between low {low} and high {high}"


def _check_open_and_close(rows: Rows) -> None:
    """Refuse an open and a close that look swapped, which would pass every other check and show the future."""
    opens, close = rows.values["open"], rows.values["close"]
    order, at = np.argsort(rows.times[: bar_rules.SAMPLE]), rows.columns.numbers
    confirmed = {"open", "close"} <= rows.options.columns.keys()
    fewest = 4 if rows.columns.by_position else bar_rules.FEWEST_TO_SWAP
    if not confirmed and len(order) >= fewest and bar_rules.look_swapped(opens[order], close[order]):
        swapped, kept = ({"open": at[x] + 1, "close": at[y] + 1} for x, y in [("close", "open"), ("open", "close")])
        raise DataError(
            f"{rows.table.origin}: open and close look swapped{of_symbol(rows.symbol)}, as each close is near the "
            f"open before it. If so, set {option('columns', swapped)}. If not, set {option('columns', kept)}."
        )


def _move_to_utc(rows: Rows, early: bool) -> None:
    """Move times that have a zone to UTC, and note the zone that they were written in."""
    given = find_zone(rows.options.timezone)
    headed = read_zone(rows.columns.zone)  # "EST" there may well mean New York, so the option comes first
    default = headed if headed is dt.UTC else given or headed
    masks = {name: mask for name in rows.zones.categories if (mask := rows.zones == name).any()}
    if list(masks) == ["UTC"] or (list(masks) == [""] and default is None):
        rows.zone = read_zone(*masks)
        return
    utc = np.empty_like(rows.times)
    for name, mask in masks.items():
        if (zone := read_zone(name, given) or default) is None:
            problem = "a zone that is unknown or has several meanings" if name else "no zone, while other times do"
            raise DataError(
                f"{rows.where(mask.argmax())}: {rows.stamp(mask.argmax())} names {problem}. "
                f"Give it, as with {option('timezone', 'America/Chicago')}."
            )
        utc[mask], rows.zone = to_utc(rows.times[mask], zone, name, early), zone
    rows.times = utc
    reason = "at a time that a change of the clocks skips or repeats"
    reject(rows, np.isnat(utc), reason, lambda row: f"{rows.stamp(row)} {_CLOCK_CHANGE}")


def _keep_local_days(rows: Rows) -> None:
    """Leave the times as they were written. Those in UTC move to the given zone, unless they are midnights."""
    zone = rows.options.timezone and not rows.index.is_normalized and find_zone(rows.options.timezone)
    if zone and all(read_zone(name or rows.columns.zone) is dt.UTC for name in rows.zones.unique()):
        rows.times = rows.index.tz_localize("UTC").tz_convert(zone).tz_localize(None).to_numpy()
