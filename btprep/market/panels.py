"""Bars as the broker reads them: a panel for each account, with a row for each time and a column for each asset."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from btprep.data.instruments import (
    Instruments,
    Universe,
    all_times,
    borrowable,
    of_symbol,
    require_comparable,
    view_of,
)
from btprep.data.names import PRICES, identifier
from btprep.data.spacing import bar_size, epoch_seconds
from btprep.errors import BtprepWarning, DataError, suggest
from btprep.market import hours
from btprep.market.accounts import Accounts, traded_symbols
from btprep.market.orders import is_forced, sized, unit_target, units_for
from btprep.market.settings import EXITS, Column, Market
from btprep.market.state import SIZING, Array, Bar, end_to_end, rows_of

Readings = Mapping[str, np.ndarray]  # an expression along each position's frame, NaN during its warm-up
Evaluate = Callable[[Universe, str], Readings]

TERMS = "fee", "slippage", "spread", "interest", "funding", "lot", "maker_fee", "unit_fee"  # each may be a column
SHARES = (*EXITS, "limit_offset")  # of a price. Each may be an expression.
UNLISTED_PRICE = 1.0  # before an asset lists, any positive price will do, since none of it is held
WIDEST_SPREAD = 0.5  # of the price. One that is wider was surely written in points.


@dataclass(frozen=True, eq=False)
class Panel:
    """The bars and costs of one account's assets, side by side on the same times."""

    instruments: Instruments
    """Each asset's own bars."""
    times: pd.DatetimeIndex
    bars: Bar
    """[N, A]"""
    frames: list[pd.DataFrame]
    """What the features of each position read. All run to the last row, but one may start after the first."""

    def __len__(self) -> int:
        return len(self.times)

    def at(self, rows: np.ndarray | slice) -> Bar:
        return rows_of(self.bars, rows)

    def warmed_up(self, warmup: int) -> Self:
        """The panel in which no position may be chosen until its frame has run for `warmup` rows."""
        ready = np.arange(len(self))[:, None] >= [len(self) - len(frame) + warmup for frame in self.frames]
        return replace(self, bars=self.bars._replace(in_hours=self.bars.in_hours & ready))

    def first_ready(self, warmup: int) -> int:
        return len(self) - max(map(len, self.frames)) + warmup


class MarketData:
    """Every account's panel end to end, so that one row number tells both the instrument and the time.

    `spans` has the rows of each panel on which a position can be chosen, once its frame has run for `warmup` rows.
    """

    def __init__(self, panels: Sequence[Panel], warmup: int) -> None:
        self.panels = panels = [panel.warmed_up(warmup) for panel in panels]
        self.assets = len(panels[0].instruments)
        self.times = panels[0].times.append([panel.times for panel in panels[1:]])
        ends = pairwise(accumulate(map(len, panels), initial=0))
        self.spans = [range(a + panel.first_ready(warmup), b) for panel, (a, b) in zip(panels, ends, strict=True)]
        self.bars = end_to_end([panel.bars for panel in panels])

    def __len__(self) -> int:
        return len(self.times)

    @property
    def frames(self) -> list[pd.DataFrame]:
        return [frame for panel in self.panels for frame in panel.frames]

    def at(self, rows: np.ndarray) -> Bar:
        return rows_of(self.bars, rows)

    def locate(self, row: int) -> tuple[Panel, int]:
        """The panel that a row lies on, and the row at which that panel begins."""
        panel, span = next(
            (panel, span) for panel, span in zip(self.panels, self.spans, strict=True) if row < span.stop
        )
        return panel, span.stop - len(panel)

    def lay_along(self, tables: Sequence[np.ndarray], blank: bool = False) -> np.ndarray:
        """A table [n, K] for each of `frames` -> [N, P, K].

        Nothing is chosen for a frame that has yet to start, but layers need rows that they can work on. So the first of
        the longest table stands in, or with `blank`, zeros.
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
    """A panel for each account.

    `columns` may name other assets' columns for the frames. `evaluate` is needed if the market has expressions.
    """
    accounts = Accounts(market, traded_symbols(market, instruments))
    views = [_view(market, instruments, symbols, columns) for symbols in accounts.symbols]
    universe = Universe({symbol: x for view in views for symbol, x in view.frames.items()}, instruments)
    readings = {name: evaluate(universe, text) for name, text in market.expressions.items()} if evaluate else {}
    return [_panel(market, view, readings) for view in views]


def universe_of(panels: Sequence[Panel]) -> Universe:
    """The positions of all the accounts, in the order of their frames. A pair's has the symbol of its first leg."""
    frames = {symbol: x for panel in panels for symbol, x in zip(panel.instruments, panel.frames, strict=False)}
    return Universe(frames, {symbol: x for panel in panels for symbol, x in panel.instruments.items()})


def make_bar(
    xp: ModuleType,
    market: Market,
    columns: Mapping[str, Array],
    *,
    present: Array,
    last_close: Array,
    days: Array,
    in_hours: Array,
    readings: Mapping[str, Array],
) -> Bar:
    """The broker's bars, [n, A], from the user's: n times of a panel, or one time of n live accounts.

    `columns` has the prices, and those of `TERMS` that the market reads from the bars. They count only where an asset
    is `present`, as do its `days`. `in_hours` is [n, 1]. `readings` has the value of each of the market's
    expressions, [n, P], and one that is NaN, as in its warm-up, allows no position.
    """

    def constant(value: float) -> Array:  # which is not repeated in memory
        return xp.broadcast_to(np.float64(value), present.shape)

    def on_own_bars(values: Array) -> Array:
        return constant(0) if np.isscalar(values) and not values else xp.where(present, values, constant(0))

    opens, high, low, close = (xp.where(present, columns[name], last_close) for name in PRICES)
    high, low = xp.maximum(high, opens), xp.minimum(low, opens)  # or a range without its own open would improve on it
    terms = {name: constant(getattr(market, name)) for name in TERMS if name in Bar._fields and name not in columns}
    terms |= {name: on_own_bars(columns[name]) for name in TERMS if name in columns}
    if market.funding:
        terms["funding"] = on_own_bars(terms["funding"])
    for name, values in readings.items():
        known = ~xp.isnan(values)
        in_hours, terms[name] = in_hours & known, constant(0) + xp.where(known, values, 0)
    hedge = constant(1)
    if market.legs > 1:
        ratio = terms.pop("hedge_ratio") if "hedge_ratio" in terms else constant(float(market.hedge_ratio))
        hedge = xp.concatenate([hedge[:, :1], -ratio[:, 1:]], axis=1)
    if wanted := market.target_volatility:
        terms[SIZING] = wanted / xp.maximum(terms.pop("target_volatility"), wanted / market.max_leverage)
    fields = {name: terms.pop(name) for name in TERMS if name in Bar._fields}
    masks = {"present": present, "in_hours": xp.broadcast_to(in_hours, present.shape)}
    return Bar(opens, high, low, close, **fields, days=on_own_bars(days), hedge=hedge, **masks, varying=terms)


def available_columns(market: Market, instruments: Instruments) -> list[str]:
    """What features may read: the columns that all the traded instruments have, and any instrument's by its symbol."""
    first, *others = (instruments[symbol] for symbol in traded_symbols(market, instruments))
    return [*(name for name in first if all(name in frame for frame in others)), *borrowable(instruments)]


class AccountView(NamedTuple):
    """An account's assets, all their times, and what each position's features read."""

    held: Instruments
    times: pd.DatetimeIndex
    frames: Instruments


def _view(market: Market, instruments: Instruments, symbols: Sequence[str], columns: Collection[str]) -> AccountView:
    held = {symbol: instruments[symbol] for symbol in symbols}
    require_comparable(held)
    if market.intrabar:
        _require_ranges(held)
    times = all_times(held.values())
    of_legs = borrowable(held) if market.legs > 1 else ()  # a spread begins with its later leg
    frames = {symbol: view_of(symbol, instruments, times, {*columns, *of_legs}) for symbol in symbols[:: market.legs]}
    return AccountView(held, times, frames)


def _panel(market: Market, view: AccountView, readings: Mapping[str, Readings]) -> Panel:
    held, times, frames = view
    assets = [_own_columns(market, symbol, bars).reindex(times) for symbol, bars in held.items()]
    table = {name: np.stack([asset[name] for asset in assets], axis=1) for name in assets[0]}
    bars = make_bar(
        np,
        market,
        table,
        present=~np.isnan(table["close"]),
        last_close=pd.DataFrame(table["close"]).ffill().fillna(UNLISTED_PRICE).to_numpy(),
        days=table.get("days", 0.0),
        in_hours=_in_hours(market, held, times)[:, None],
        readings={name: _side_by_side(name, text, readings[name], view) for name, text in market.expressions.items()},
    )
    return Panel(held, times, bars, list(frames.values()))


def _own_columns(market: Market, symbol: str, bars: pd.DataFrame) -> pd.DataFrame:
    """An asset's prices, the terms that it has columns for, and the days since its last bar if they cost anything."""
    columns = {
        name: x for name in TERMS if getattr(market, name) and np.ndim(x := read_term(market, name, symbol, bars))
    }
    if market.interest:
        dates = epoch_seconds(bars.index) // hours.DAY
        columns["days"] = np.diff(dates, prepend=dates[:1])
    return bars[list(PRICES)].assign(**columns)


def _in_hours(market: Market, held: Instruments, times: pd.DatetimeIndex) -> np.ndarray:
    longest = max(held.values(), key=len)
    if not market.hours or len(longest) < 2:
        return np.full(len(times), not market.hours)
    hours.check_zones(market.hours, zoned=times.tz is not None)
    return hours.may_hold(market.hours, epoch_seconds(times), bar_size(longest).total_seconds())


def _side_by_side(name: str, text: str, readings: Readings, view: AccountView) -> np.ndarray:
    """One of the market's expressions for each position, [N, P]. It is NaN before a frame starts and warms up."""
    table = np.full((len(view.times), len(view.frames)), np.nan)
    for position, (symbol, frame) in enumerate(view.frames.items()):
        table[len(table) - len(frame) :, position] = values = readings[symbol]
        sound, rule = is_sound(name, values, frame["close"])
        for row in np.flatnonzero(~sound & ~np.isnan(values))[:1] if name in SHARES else ():
            raise DataError(
                f"The {name} {text!r}{of_symbol(symbol)} is {values[row]:g} at {frame.index[row].isoformat()}, but "
                f"{rule}. Bound it, as with abs or maximum."
            )
    known = table[~np.isnan(table)]
    if name in EXITS and len(known) and np.median(known) >= 1:
        warnings.warn(
            f"The {name} {text!r} is a share of the price, but is 100% or more on most bars, so it may never be "
            f'reached. If it is an amount of the price, write "({text}) / close".',
            BtprepWarning,
            stacklevel=2,
        )
    return table


def _require_ranges(held: Instruments) -> None:
    for symbol, bars in held.items():
        if len(bars) > 1 and (bars["high"] == bars["low"]).all():
            raise DataError(
                f"intrabar needs each bar's high and low to tell whether a level was reached, but the bars"
                f"{of_symbol(symbol)} have only closes. Use bars with a range, or leave intrabar out."
            )


def read_term(market: Market, term: str, symbol: str, bars: pd.DataFrame) -> np.ndarray | float:
    """A cost or lot size on each bar, checked. A blank in a column of funding is 0. In any other, the last stands."""
    values = setting = getattr(market, term)
    if isinstance(setting, Column):
        if (name := identifier(setting.name)) not in bars:
            raise DataError(
                f"The market reads its {term} from the column {setting.name!r}, but the bars{of_symbol(symbol)} lack "
                f"it. {suggest(name, bars.columns)}"
            )
        values = setting.scale * (bars[name].fillna(0) if term == "funding" else bars[name].ffill()).to_numpy()
    sound, rule = is_sound(term, values, bars["close"].to_numpy())
    if not np.all(sound):
        row = np.argmin(sound)
        value = np.broadcast_to(values, len(bars))[row]
        where = f"The {term}{of_symbol(symbol)} at {bars.index[row].isoformat()}"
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
    if term == "maker_fee":
        return abs(values) < 1, "must be a share of the fill's value, between -1 and 1"
    if term in SHARES:
        return values >= 0, "must be a share of the price, 0 or more"
    if term == "spread":
        return (values >= 0) & (values <= WIDEST_SPREAD * close), "must be from 0 to half of the price"
    if term in ("fee", "slippage"):
        return (values >= 0) & (values < 1), "must be a share of the fill's value, from 0 up to 1"
    return values >= 0, "cannot be negative"


def require_a_choice(market: Market, panels: Sequence[Panel]) -> None:
    """Refuse a market in which nothing could be traded, which would look like an agent that chose to stay flat."""
    if all(is_forced(market, panel.bars).all() for panel in panels):
        if market.legs > 1 and not panels[0].bars.present.all(axis=1).any():
            raise DataError("The pair's two legs never have a bar at the same time. Give them the same times.")
        if market.hours:
            raise DataError(
                f"The hours {list(market.hours)} never hold three bars in a row, which it takes to choose, buy and "
                "sell. Check their zone against the bars' times, use shorter bars, or leave the hours out."
            )
    largest = market.cash * max(map(abs, market.positions)) * unit_target(market, len(panels[0].instruments))
    if market.tradable and not any(panel.bars.can_fill.any() for panel in panels):
        raise DataError(f"tradable is {market.tradable!r}, which is 0 on every bar. Mend it, or leave it out.")
    widest = largest / market.cash * max(np.max(sized(1.0, panel.bars), initial=0) for panel in panels)
    if market.band >= widest > 0:
        raise DataError(f"The largest position is {widest:.3g} of the equity, which never leaves the band. Narrow it.")
    if market.lot and not any(units_for(np, market, largest, panel.bars)[panel.bars.present].any() for panel in panels):
        raise DataError(
            f"The largest position is worth {largest:,.6g}, which never buys one lot. "
            "Raise cash or leverage, or use a smaller lot."
        )
