"""Bars laid out as the broker reads them: a row for each time, and a column for each asset of one account."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import pandas as pd

from btprep.data.instruments import (
    NAMELESS,
    Instruments,
    all_times,
    borrowable,
    carry_forward,
    require_one_bar_size,
    require_same_starts,
    view_of,
)
from btprep.data.names import PRICES, identifier
from btprep.data.spacing import bar_size, epoch_seconds
from btprep.errors import DataError, suggest
from btprep.market import hours
from btprep.market.broker import Array, Bar
from btprep.market.orders import is_forced, unit_target, units_for
from btprep.market.settings import Column, Market

Evaluate = Callable[[pd.DataFrame, str], np.ndarray]  # an expression along some bars, NaN during its warm-up

TERMS = "fee", "slippage", "spread", "interest", "funding", "lot"
WIDEST_SPREAD = 0.5  # of the price. One that is wider was surely written in points.


@dataclass(frozen=True, eq=False)
class Panel:
    instruments: Instruments
    """Each asset's own bars."""
    times: pd.DatetimeIndex
    bars: Bar
    """[N, A]"""
    views: list[pd.DataFrame]
    """What the features of each position read. All run to the last row, but one may start after the first."""

    def __len__(self) -> int:
        return len(self.times)

    def at(self, rows: np.ndarray | slice) -> Bar:
        return Bar(*(column[rows] for column in self.bars))

    def warmed_up(self, warmup: int) -> Self:
        """No position may be chosen until its view has run for `warmup` rows."""
        ready = np.arange(len(self))[:, None] >= [len(self) - len(view) + warmup for view in self.views]
        return replace(self, bars=self.bars._replace(in_hours=self.bars.in_hours & ready))

    def first_ready(self, warmup: int) -> int:
        return len(self) - max(map(len, self.views)) + warmup


def lay_out(
    market: Market, instruments: Instruments, columns: Collection[str] = (), evaluate: Evaluate | None = None
) -> list[Panel]:
    """One tape for a portfolio or a pair, and otherwise one for each instrument.

    `columns` may name other assets' columns for the views. `evaluate` is needed if the hedge ratio is an expression.
    """
    symbols = traded_symbols(market, instruments)
    groups = [symbols] if market.portfolio or market.pair else [[symbol] for symbol in symbols]
    return [_panel(market, instruments, group, columns, evaluate) for group in groups]


def traded_symbols(market: Market, instruments: Instruments) -> list[str]:
    named = market.pair or market.symbols
    if NAMELESS in instruments and (market.pair or market.portfolio):
        raise DataError(
            "A portfolio or a pair needs several instruments, but this is one. Pass {symbol: DataFrame}, or files "
            "of several symbols."
        )
    if NAMELESS in instruments or not named:
        return list(instruments)
    spellings = {spell(symbol): symbol for spell in (identifier, str) for symbol in instruments}
    for name in named:
        if name not in spellings:
            raise DataError(f"The market trades {name!r}, but the bars lack it. {suggest(name, instruments)}")
    return [spellings[name] for name in named]


def available_columns(market: Market, instruments: Instruments) -> list[str]:
    """What features may read: the columns that all the traded instruments have, and any instrument's by its symbol."""
    first, *others = (instruments[symbol] for symbol in traded_symbols(market, instruments))
    return [*(name for name in first if all(name in frame for frame in others)), *borrowable(instruments)]


def _panel(
    market: Market, instruments: Instruments, symbols: list[str], columns: Collection[str], evaluate: Evaluate | None
) -> Panel:
    held = {symbol: instruments[symbol] for symbol in symbols}
    require_one_bar_size(held)
    require_same_starts(held)
    times = all_times(held.values())
    assets = [_asset(market, symbol, frame, times) for symbol, frame in held.items()]
    fields = {name: _side_by_side([asset[name] for asset in assets], len(times)) for name in assets[0]}
    hedge, in_hours = np.ones(len(held)), _in_hours(market, held, times)
    if market.pair:
        views = [view_of(symbols[0], instruments, times, {*columns, *borrowable(held)})]
        ratio = _hedge_ratio(market, views[0], len(times), evaluate)
        hedge, in_hours = np.column_stack([np.ones(len(times)), -np.nan_to_num(ratio)]), in_hours & ~np.isnan(ratio)
    else:
        views = [view_of(symbol, instruments, times, columns) for symbol in symbols]
    shape = len(times), len(held)
    bars = Bar(**fields, hedge=np.broadcast_to(hedge, shape), in_hours=np.broadcast_to(in_hours[:, None], shape))
    return Panel(held, times, bars, views)


def _asset(market: Market, symbol: str, bars: pd.DataFrame, times: pd.DatetimeIndex) -> dict[str, np.ndarray | float]:
    """Its fields of a `Bar`: each a column, or one number."""
    carried, present = carry_forward(bars, times), np.ones(len(times), bool)
    if len(bars) < len(times):
        present = times.isin(bars.index)

    def spread_out(own: np.ndarray | float) -> np.ndarray | float:
        if np.ndim(own) == 0 or present.all():
            return own
        column = np.zeros(len(times))
        column[present] = own
        return column

    # Before an asset lists, any positive price will do, since none of it is held.
    opens, high, low, close = (
        np.pad(carried[name], (len(times) - len(carried), 0), constant_values=1) for name in PRICES
    )
    terms = {name: spread_out(read_term(market, name, symbol, bars)) for name in TERMS}
    dates = epoch_seconds(bars.index) // hours.DAY
    return {
        "open": opens,
        "high": np.maximum(high, opens),  # or a range that leaves out its own open would improve on it
        "low": np.minimum(low, opens),
        "close": close,
        **terms,
        "funding": terms["funding"] * present if market.funding else 0.0,
        "days": spread_out(np.diff(dates, prepend=dates[:1])) if market.interest else 0.0,
        "present": present,
    }


def _side_by_side(columns: list[np.ndarray | float], rows: int) -> np.ndarray:
    """[N, A]. Numbers are not repeated in memory."""
    return np.broadcast_to(np.stack(columns, axis=-1), (rows, len(columns)))


def _in_hours(market: Market, held: Instruments, times: pd.DatetimeIndex) -> np.ndarray:
    longest = max(held.values(), key=len)
    if not market.hours or len(longest) < 2:
        return np.full(len(times), not market.hours)
    hours.check_zones(market.hours, zoned=times.tz is not None)
    return hours.may_hold(market.hours, epoch_seconds(times), bar_size(longest).total_seconds())


def _hedge_ratio(market: Market, view: pd.DataFrame, rows: int, evaluate: Evaluate | None) -> np.ndarray:
    if not isinstance(market.hedge_ratio, str):
        return np.full(rows, market.hedge_ratio)
    assert evaluate is not None
    return np.pad(evaluate(view, market.hedge_ratio), (rows - len(view), 0), constant_values=np.nan)


class MarketData:
    """`spans` has the rows of each tape on which a position can be chosen, once a view has run for `warmup` rows."""

    def __init__(self, panels: Sequence[Panel], warmup: int) -> None:
        self.panels = panels = [panel.warmed_up(warmup) for panel in panels]
        self.assets = len(panels[0].instruments)
        self.times = panels[0].times.append([panel.times for panel in panels[1:]])
        ends = pairwise(accumulate(map(len, panels), initial=0))
        self.spans = [range(a + panel.first_ready(warmup), b) for panel, (a, b) in zip(panels, ends, strict=True)]
        self.bars = Bar(*map(_end_to_end, zip(*(panel.bars for panel in panels), strict=True)))

    def __len__(self) -> int:
        return len(self.times)

    @property
    def views(self) -> list[pd.DataFrame]:
        return [view for panel in self.panels for view in panel.views]

    def at(self, rows: np.ndarray) -> Bar:
        return Bar(*(column[rows] for column in self.bars))

    def locate(self, row: int) -> tuple[Panel, int]:
        """The tape that a row lies on, and the row at which that tape begins."""
        panel, span = next(
            (panel, span) for panel, span in zip(self.panels, self.spans, strict=True) if row < span.stop
        )
        return panel, span.stop - len(panel)

    def lay_along(self, tables: Sequence[np.ndarray], blank: bool = False) -> np.ndarray:
        """A table [n, K] for each of `views` -> [N, P, K].

        Nothing is chosen for a view that has yet to start, but layers need rows that they can work on. So the first of
        the longest table stands in, or with `blank`, zeros.
        """
        if len(tables) == 1 and len(tables[0]) == len(self):
            return tables[0][:, None]
        shape = len(self), len(self.panels[0].views), tables[0].shape[1]
        filler = max(tables, key=len)[:1]
        whole, remaining = np.full(shape, 0 if blank or not len(filler) else filler, tables[0].dtype), iter(tables)
        for panel, span in zip(self.panels, self.spans, strict=True):
            for position, view in enumerate(panel.views):
                whole[span.stop - len(view) : span.stop, position] = next(remaining)
        return whole


def _end_to_end(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def read_term(market: Market, term: str, symbol: str, bars: pd.DataFrame) -> np.ndarray | float:
    """A blank in a column of funding is 0. In any other, the last value stands."""
    values = setting = getattr(market, term)
    of_symbol = f" of {symbol}" if symbol else ""
    if isinstance(setting, Column):
        if (name := identifier(setting.name)) not in bars:
            raise DataError(
                f"The market reads its {term} from the column {setting.name!r}, but the bars{of_symbol} lack it. "
                f"{suggest(name, bars.columns)}"
            )
        values = setting.scale * (bars[name].fillna(0) if term == "funding" else bars[name].ffill()).to_numpy()
    sound, rule = is_sound(term, values, bars["close"].to_numpy())
    if not np.all(sound):
        row = np.argmin(sound)
        value = np.broadcast_to(values, len(bars))[row]
        where = f"The {term}{of_symbol} at {bars.index[row].isoformat()}"
        if np.isnan(value):
            raise DataError(f"{where} is blank, and no earlier bar has one. Fill it in, or drop the first bars.")
        raise DataError(
            f"{where} is {value:g}, but {rule}. If it is a column in other units, such as points or percent, give "
            f'their size: {term} = {{ name = "{getattr(setting, "name", term)}", scale = 0.00001 }}.'
        )
    return values


def is_sound(term: str, values: Array, close: Array) -> tuple[Array, str]:
    """Which of the values can be right, and the rule."""
    if term == "funding":
        return abs(values) < 1, "must be a share of the position's value, between -1 and 1"
    if term == "spread":
        return (values >= 0) & (values <= WIDEST_SPREAD * close), "must be from 0 to half of the price"
    if term in ("fee", "slippage"):
        return (values >= 0) & (values < 1), "must be a share of the fill's value, from 0 up to 1"
    return values >= 0, "cannot be negative"


def require_a_choice(market: Market, panels: Sequence[Panel]) -> None:
    if (market.hours or market.pair) and all(is_forced(np, market, panel.bars).all() for panel in panels):
        if market.pair and not panels[0].bars.present.all(axis=1).any():
            raise DataError("The pair's two legs never have a bar at the same time. Give them the same times.")
        if market.hours:
            raise DataError(
                f"The hours {list(market.hours)} never hold three bars in a row, which it takes to choose, buy and "
                "sell. Check their zone against the bars' times, use shorter bars, or leave the hours out."
            )
    largest = market.cash * max(map(abs, market.positions)) * unit_target(market, len(panels[0].instruments))
    if market.lot and not any(units_for(np, market, largest, panel.bars)[panel.bars.present].any() for panel in panels):
        raise DataError(
            f"The largest position is worth {largest:,.6g}, which never buys one lot. "
            "Raise cash or leverage, or use a smaller lot."
        )
