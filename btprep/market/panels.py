"""Lays bars out for the broker: a panel for each account, with a row for each time and a column for each asset."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from btprep.data.calendar import bar_size, epoch_seconds
from btprep.data.instruments import (
    Instruments,
    Universe,
    all_times,
    cross_asset_columns,
    of_symbol,
    require_comparable,
    view_of,
)
from btprep.data.names import PRICES
from btprep.data.resampling import require_summed
from btprep.errors import DataError, suggest, warn
from btprep.market import hours
from btprep.market.bars import Quotes, ValueCheck, make_bar
from btprep.market.orders import is_forced, units_for
from btprep.market.parts import Impact
from btprep.market.settings import OPTIONAL_COLUMNS, Market
from btprep.market.sizing import unit_target
from btprep.market.state import Accounts, Bar, concatenate_rows, rows_of, traded_symbols

Readings = Mapping[str, np.ndarray]  # an expression along each position's frame, NaN during its warm-up
Evaluate = Callable[[Universe, str], Readings]


@dataclass(frozen=True, eq=False)
class Panel:
    """The bars and costs of one account's assets, side by side on the same times."""

    instruments: Instruments
    """Each asset's own bars."""
    times: pd.DatetimeIndex
    bars: Bar
    """[N, A]"""
    frames: list[pd.DataFrame]
    """The DataFrame that each position's features read. All end on the last row, but some may start late."""
    members: Mapping[str, pd.DatetimeIndex]
    """The times at which each asset is in the market's `universe`. It is empty if the market has none."""

    def __len__(self) -> int:
        return len(self.times)

    def at(self, rows: np.ndarray | slice | list[int]) -> Bar:
        return rows_of(self.bars, rows)

    def bar_at(self, row: int) -> Bar:
        """Return a view of one row, [1, A]."""
        return self.at(slice(row, row + 1))

    def until(self, last: pd.Timestamp) -> Self:
        """Return a copy with only the bars up to this time."""
        rows = np.s_[: self.times.searchsorted(last, "right")]
        instruments = {symbol: x.loc[:last] for symbol, x in self.instruments.items()}
        frames = [x.loc[:last] for x in self.frames]
        return replace(self, instruments=instruments, times=self.times[rows], bars=self.at(rows), frames=frames)

    def warmed_up(self, warmup: int) -> Self:
        """Return a copy in which no position may be chosen during the first `warmup` rows of its frame."""
        ready = np.arange(len(self))[:, None] >= [len(self) - len(frame) + warmup for frame in self.frames]
        return replace(self, bars=self.bars._replace(in_hours=self.bars.in_hours & ready))

    def first_ready(self, warmup: int) -> int:
        """Return the first row on which any position has warmed up."""
        return len(self) - max(map(len, self.frames)) + warmup


class MarketData:
    """The panels of all the accounts, concatenated, so that a row number identifies both an account and a time.

    `spans` has the rows of each panel on which a position can be chosen, once its frame has run for `warmup` rows.
    """

    def __init__(self, panels: Sequence[Panel], warmup: int) -> None:
        self.panels = panels = [panel.warmed_up(warmup) for panel in panels]
        self.assets = len(panels[0].instruments)
        self.times = panels[0].times.append([panel.times for panel in panels[1:]])
        ends = pairwise(accumulate(map(len, panels), initial=0))
        self.spans = [range(a + panel.first_ready(warmup), b) for panel, (a, b) in zip(panels, ends, strict=True)]
        self.bars = concatenate_rows([panel.bars for panel in panels])

    def __len__(self) -> int:
        return len(self.times)

    @property
    def frames(self) -> list[pd.DataFrame]:
        return [frame for panel in self.panels for frame in panel.frames]

    def at(self, rows: np.ndarray | slice) -> Bar:
        return rows_of(self.bars, rows)

    def locate(self, row: int) -> tuple[Panel, int]:
        """Return the panel that holds this row, and the row at which that panel begins."""
        at = next(at for at, span in enumerate(self.spans) if row < span.stop)
        return self.panels[at], self.spans[at].stop - len(self.panels[at])

    def lay_along(self, tables: Sequence[np.ndarray], blank: bool = False) -> np.ndarray:
        """Align a table [n, K] for each of `frames` with the rows: [N, P, K].

        Rows before a frame starts are never traded, but layers still need valid input there. They are filled with the
        first row of the longest table, or with zeros if `blank`.
        """
        if len(tables) == 1 and len(tables[0]) == len(self):
            return tables[0][:, None]
        shape = len(self), len(self.panels[0].frames), tables[0].shape[1]
        filler = max(tables, key=len)[:1]
        whole, remaining = np.full(shape, 0 if blank or not len(filler) else filler, tables[0].dtype), iter(tables)
        for panel, span in zip(self.panels, self.spans, strict=True):
            for position, frame in enumerate(panel.frames):
                whole[span.stop - len(frame) : span.stop, position] = next(remaining)
        return whole


def make_panels(
    market: Market, instruments: Instruments, columns: Collection[str] = (), evaluate: Evaluate | None = None
) -> list[Panel]:
    """Build a panel for each account.

    `columns` may name other assets' columns for the frames. `evaluate` is needed if the market has expressions.
    """
    accounts = Accounts(market, traded_symbols(market, instruments))
    views = [_view_of(market, instruments, symbols, columns) for symbols in accounts.symbols]
    universe = Universe({symbol: x for view in views for symbol, x in view.frames.items()}, instruments)
    read, texts, readings = _columns_read(market, views), market.expressions, {}
    if evaluate and "universe" in texts:
        readings["universe"] = evaluate(universe, texts["universe"])
    members = {symbol: x for view in views for symbol, x in _members(market, view, readings).items()}
    if evaluate:  # the other expressions' cross-sections leave out what is not in the universe
        universe = replace(universe, members=members)
        readings |= {name: evaluate(universe, text) for name, text in texts.items() if name not in readings}
    panels = [_panel(market, view, read, readings, members) for view in views]
    if any(isinstance(cost, Impact) for cost in market.costs) and not any(x.bars.volume.any() for x in panels):
        raise DataError("Impact goes by each bar's volume, but these bars have none. Add it, or use slippage instead.")
    return panels


def members_of(universe: Any, instruments: Instruments, evaluate: Evaluate) -> dict[str, pd.DatetimeIndex]:
    """Return the times at which each instrument is in a `universe`, which is given as for `Market`. None gives {}."""
    if universe is None:
        return {}
    market = Market(universe=universe)
    view = _view_of(market, instruments, list(instruments), ())
    _columns_read(market, [view])  # raises if the column is missing
    readings = {name: evaluate(Universe(view.frames, instruments), x) for name, x in market.expressions.items()}
    return _members(market, view, readings)


def universe_of(panels: Sequence[Panel]) -> Universe:
    """Return the positions of all the accounts as one `Universe`. A pair goes by the symbol of its first leg."""
    frames = {symbol: x for panel in panels for symbol, x in zip(panel.instruments, panel.frames, strict=False)}
    return Universe(frames, {s: x for panel in panels for s, x in panel.instruments.items()}, panels[0].members)


def available_columns(market: Market, instruments: Instruments) -> list[str]:
    """List what features may read: the columns that all traded instruments have, and any instrument's by its symbol."""
    first, *others = (instruments[symbol] for symbol in traded_symbols(market, instruments))
    return [*(name for name in first if all(name in frame for frame in others)), *cross_asset_columns(instruments)]


class AccountBars(NamedTuple):
    """An account's assets, the union of their times, and the DataFrame that each position's features read."""

    held: Instruments
    times: pd.DatetimeIndex
    frames: Instruments


def _view_of(market: Market, instruments: Instruments, symbols: Sequence[str], columns: Collection[str]) -> AccountBars:
    """Check that one account can hold these symbols, and set their bars on common times."""
    held = {symbol: instruments[symbol] for symbol in symbols}
    require_comparable(held)
    if market.intrabar:
        _require_ranges(held)
    times = all_times(held.values())
    of_legs = cross_asset_columns(held) if market.legs > 1 else ()  # a spread begins with its later leg
    frames = {symbol: view_of(symbol, instruments, times, {*columns, *of_legs}) for symbol in symbols[:: market.legs]}
    return AccountBars(held, times, frames)


def _columns_read(market: Market, views: Sequence[AccountBars]) -> list[str]:
    """List the columns that the broker reads. An optional column that no asset needs is left out, to save work."""
    held = {symbol: bars for view in views for symbol, bars in view.held.items()}
    named = [term.column for term in market.terms.values() if term.column]
    for term in market.terms.values():
        if lacking := [symbol for symbol, bars in held.items() if term.column and term.column not in bars]:
            raise DataError(
                f"The market reads its {term.name} from the column {term.column!r}, but the bars"
                f"{of_symbol(lacking[0])} lack it. {suggest(str(term.column), held[lacking[0]].columns)} A column of "
                "text is left out of bars, so give one of numbers."
            )
    if funding := market.terms.get("funding"):
        for bars in held.values():
            require_summed(bars, funding.column or "")
    optional = [name for name in OPTIONAL_COLUMNS if any(name in bars for bars in held.values())]
    padded = market.tradable is None and any(x["volume"].any() and not x["volume"].all() for x in held.values())
    volume = ["volume"] if padded or market.costs or market.sizing else []
    return list(dict.fromkeys([*PRICES, *named, *optional, *volume]))


def _members(market: Market, view: AccountBars, readings: Mapping[str, Readings]) -> dict[str, pd.DatetimeIndex]:
    """Return the times at which each asset is in the market's universe, or {} if the market has none."""
    if not (term := market.terms.get("universe")):
        return {}
    table = _column_table(view, [term.column] if term.column else [])
    read = {name: _reading_table(x, view) for name, x in readings.items()}
    values = np.broadcast_to(term.values(list(view.held), table, read), (len(view.times), len(view.held)))
    inside = pd.DataFrame(values).ffill().fillna(0).to_numpy() != 0
    return {symbol: view.times[inside[:, at]] for at, symbol in enumerate(view.held)}


def _column_table(view: AccountBars, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return each named column as [N, A], with NaN where an asset lacks the bar or the column."""
    table = {name: np.full((len(view.times), len(view.held)), np.nan) for name in names}
    for at, bars in enumerate(view.held.values()):
        rows = np.s_[:] if len(bars) == len(view.times) else view.times.get_indexer(bars.index)
        for name in bars.columns.intersection(names):
            table[name][rows, at] = bars[name].to_numpy()
    return table


def _panel(
    market: Market,
    view: AccountBars,
    columns: Sequence[str],
    readings: Mapping[str, Readings],
    members: Mapping[str, pd.DatetimeIndex],
) -> Panel:
    """Build one account's panel from the `columns` that the broker reads, and check the terms of trade on it."""
    held, times, frames = view
    table = _column_table(view, columns)
    read = {name: _reading_table(readings[name], view) for name in market.expressions}
    quotes = Quotes(list(held), epoch_seconds(times)[:, None], ~np.isnan(table["close"]), table, read)
    bars, checks = make_bar(np, market, quotes, _in_hours(market, held, times)[:, None], _last_before)
    for check in checks:
        _raise_if_failed(check, list(held), times)
    for name in market.exits:
        if name in read:
            _check_exit_distance(name, market.expressions[name], read[name])
    return Panel(held, times, bars, list(frames.values()), members)


def _last_before(name: str, values: np.ndarray) -> np.ndarray:
    """Return, for each row, the last earlier value that is not NaN."""
    return pd.DataFrame(values, copy=False).ffill().shift().to_numpy()


def _raise_if_failed(check: ValueCheck, symbols: Sequence[str], times: pd.DatetimeIndex) -> None:
    if not np.all(check.sound):
        row, asset = np.argwhere(~check.sound)[0]
        value = np.broadcast_to(check.values, check.sound.shape)[row, asset]
        where = f"The {check.what}{of_symbol(symbols[asset])} at {times[row].isoformat()}"
        if np.isnan(value):
            raise DataError(f"{where} is blank, and no earlier bar has one. Fill it in, or drop the first bars.")
        raise DataError(f"{where} is {value:g}, but {check.rule}.")


def _in_hours(market: Market, held: Instruments, times: pd.DatetimeIndex) -> np.ndarray:
    longest = max(held.values(), key=len)
    if not market.hours or len(longest) < 2:
        return np.full(len(times), not market.hours)
    hours.check_zones(market.hours, zoned=times.tz is not None)
    return hours.may_hold(market.hours, epoch_seconds(times), bar_size(longest).total_seconds())


def _reading_table(readings: Readings, view: AccountBars) -> np.ndarray:
    """Return an expression's values for each position, [N, P], with NaN until its frame has started and warmed up."""
    table = np.full((len(view.times), len(view.frames)), np.nan)
    for position, (symbol, frame) in enumerate(view.frames.items()):
        table[len(table) - len(frame) :, position] = readings[symbol]
    return table


def _check_exit_distance(name: str, text: str, values: np.ndarray) -> None:
    """Catch an exit that is given as a price where a fraction is meant. Such a stop would never be reached."""
    known = values[~np.isnan(values)]
    if len(known) and np.median(known) >= 1:
        message = (
            f"The {name} {text!r} is a fraction of the price, but is 100% or more on most bars, so it may never be "
            f'reached. If it is an amount of the price, write "({text}) / close".'
        )
        if name != "take_profit":  # a take-profit may really wait for the price to double
            raise DataError(message)
        warn(message)


def _require_ranges(held: Instruments) -> None:
    for symbol, bars in held.items():
        if len(bars) > 1 and (bars["high"] == bars["low"]).all():
            raise DataError(
                f"intrabar needs each bar's high and low to tell whether a level was reached, but the bars"
                f"{of_symbol(symbol)} have only closes. Use bars with a range, or leave intrabar out."
            )


def require_a_trade(market: Market, panels: Sequence[Panel]) -> None:
    """Refuse a market in which nothing could be traded, which would look like an agent that chose to stay flat."""
    if all(is_forced(market, panel.bars).all() for panel in panels):
        if market.legs > 1 and not panels[0].bars.present.all(axis=1).any():
            raise DataError("The pair's two legs never have a bar at the same time. Give them the same times.")
        if market.universe is not None and not any(map(len, panels[0].members.values())):
            raise DataError("The universe is 0 on every bar, so nothing may be held. Mend it, or leave it out.")
        if market.hours:
            raise DataError(
                f"The hours {list(market.hours)} never hold three bars in a row, which it takes to choose, buy and "
                "sell. Check their zone against the bars' times, use shorter bars, or leave the hours out."
            )
    if market.tradable and not any(panel.bars.can_fill.any() for panel in panels):
        raise DataError(f"tradable is {market.tradable!r}, which is 0 on every bar. Mend it, or leave it out.")
    position = max(map(abs, market.positions))
    weight = position * (market.leverage if market.weighted else unit_target(market, len(panels[0].instruments)))
    weight *= max(np.max(panel.bars.sizing, initial=0) for panel in panels)
    band = min(np.min(panel.bars.band[panel.bars.present], initial=np.inf) for panel in panels) if market.band else 0
    if band >= (widest := position if market.band_of == "position" else weight) > 0:
        raise DataError(f"The largest position is {widest:.3g}, which never leaves the band of {band:g}. Narrow it.")
    largest = market.cash * weight
    if market.lot and not any(units_for(np, market, largest, panel.bars)[panel.bars.present].any() for panel in panels):
        raise DataError(
            f"The largest position is worth {largest:,.6g}, which never buys one lot. "
            "Raise cash or leverage, or use a smaller lot."
        )
