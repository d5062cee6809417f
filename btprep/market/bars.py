"""Turns the user's bars into the broker's `Bar`, with the same code for a whole history and for one live bar.

Earlier values come from a `Remember` function: a forward fill over a history, or a lookup in a live trader's state.
Arrays are [n, A]: n times of one account, or one time of n accounts.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from types import ModuleType
from typing import NamedTuple

import numpy as np

from btprep.data.calendar import DAY, YEAR
from btprep.data.names import PRICES
from btprep.errors import ConfigError
from btprep.market.settings import EXITS, Market
from btprep.market.state import BAR_DEFAULTS, Array, Bar, per_position
from btprep.market.terms import ONE_OFF_TERMS, TERMS, Column, Symbols, Term

# Takes a name and its values on these bars. Returns, for each bar, the last earlier value that is not NaN, or NaN.
Remember = Callable[[str, Array], Array]

DISTANCES = (*EXITS, "limit_offset")  # fractions of a price, each of which may be an expression
UNLISTED_PRICE = 1.0  # before an asset lists, any positive price will do, since none of it is held
MAX_SPREAD = 0.5  # of the price. A wider spread was surely written in points.
MAX_IMPLICIT_SPREAD = 0.01
# The entries of a bar that are derived here. A user's term may not take one of these names.
RESERVED_NAMES = {*Bar._fields, *dir(Bar), *BAR_DEFAULTS, "years", "rolled", "last_close", "last_value", "point_value"}
RESERVED_NAMES |= {"listed", "member", "begins_period", "choosing"}


class Quotes(NamedTuple):
    """The user's bars of some assets, with the values of the market's expressions on those bars."""

    symbols: Symbols
    time: Array  # [n, 1] the start, in epoch seconds
    present: Array  # bool: the asset has this bar
    columns: Mapping[str, Array]  # the prices, the terms' columns, and any optional ones. A blank is NaN.
    readings: Mapping[str, Array]  # [n, P] each expression, by setting. NaN, as in a warm-up, allows no position.


class ValueCheck(NamedTuple):
    """A validation of some values. Where `sound` is false, the error reads "The {what} is {value}, but {rule}"."""

    what: str
    values: Array
    sound: Array  # [n, A] bool
    rule: str


def make_bar(
    xp: ModuleType, market: Market, quotes: Quotes, in_hours: Array, remember: Remember
) -> tuple[Bar, list[ValueCheck]]:
    """Make the broker's bars, and the checks that they must pass. `in_hours` is [n, 1].

    A rule whose column is not among the quotes is left out, and one whose column is blank has no effect.
    """
    present, terms, checks = quotes.present, _terms(market, quotes), list[ValueCheck]()
    before: dict[str, Array] = {}

    def last(name: str, values: Array) -> Array:
        if name not in before:
            before[name] = remember(name, xp.where(present, values, np.nan))
        return before[name]

    def broadcast(values: Array) -> Array:  # a view, so a constant takes no memory
        return xp.broadcast_to(values, present.shape)

    prices, varying = _traded_prices(xp, quotes, last)
    for name, term in terms.items():
        values = term.values(quotes.symbols, quotes.columns, quotes.readings)
        if term.varies or name in ONE_OFF_TERMS:
            values = xp.where(present, values, np.nan)
            values = _fill_nan(xp, values, 0.0 if name in ONE_OFF_TERMS else last(name, values))
        if isinstance(term.given, str):
            in_hours = in_hours & ~xp.isnan(values)
        checks += _check_term(xp, market, term, values, prices["close"], quotes)
        varying[name] = _fill_nan(xp, values, BAR_DEFAULTS.get(name, 0.0)) if term.varies else values
    for name, values in quotes.readings.items():
        if name not in terms:
            in_hours, varying[name] = in_hours & ~xp.isnan(values), broadcast(_fill_nan(xp, values, 0.0))
        if name in DISTANCES:
            rule = "must be a fraction of the price, 0 or more. Bound it, as with abs or maximum"
            checks.append(ValueCheck(f"{name} {market.expressions[name]!r}", values, ~(present & (values < 0)), rule))

    hedge = broadcast(np.float64(1))
    if market.legs > 1:
        ratio = varying.pop("hedge_ratio") if "hedge_ratio" in varying else broadcast(np.float64(market.hedge_ratio))
        hedge = xp.concatenate([hedge[:, :1], -ratio[:, 1:]], axis=1)
        if "scale" in varying:  # the hedge ratio refers to adjusted prices, which the strategy sees
            hedge = hedge / _unit_scale(xp, varying)
    if market.target_volatility:
        varying["sizing"] = _sizing(xp, market, varying.pop("target_volatility"))
    if "tradable" in varying:
        varying["tradable"] = varying["tradable"] != 0
    elif market.tradable is None and "volume" in quotes.columns:
        varying["tradable"] = ~_is_padded(xp, quotes, last)
    if market.costs or market.sizing:
        varying["volume"] = _real_volume(xp, quotes, varying)
    varying |= _point_values(xp, varying, before) | _calendar_entries(xp, market, quotes, last)
    varying |= _listing_entries(xp, market, quotes, varying.pop("universe", None), last)
    if "member" in varying:
        in_hours = in_hours & varying["member"]
    if not varying.keys() & {"ratio", "last_value", "elapsed"}:
        del varying["last_close"]
    varying = {name: broadcast(values) for name, values in varying.items()}
    return Bar(**prices, hedge=hedge, present=present, in_hours=broadcast(in_hours), varying=varying), checks


def _terms(market: Market, quotes: Quotes) -> dict[str, Term]:
    """Return the market's terms. If the market sets no spread, the bars' `spread` column is used implicitly."""
    terms, implicit = market.terms, market.spread is None and "spread" in quotes.columns
    if taken := sorted(RESERVED_NAMES.intersection(terms).difference(TERMS)):
        raise ConfigError(f"A cost or a sizer reads a term called {taken[0]!r}, but that name is taken. Rename it.")
    return terms | ({"spread": Term("spread", Column(name="spread"))} if implicit else {})


def _traded_prices(xp: ModuleType, quotes: Quotes, last: Remember) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the unadjusted prices, and the entries that link them to the last bar, such as `ratio`."""
    columns, links = quotes.columns, {}
    prices, last_close = {name: columns[name] for name in PRICES}, last("close", columns["close"])
    if "raw_close" in columns:
        own_scale = columns["raw_close"] / columns["close"]
        last_scale = last("scale", own_scale)
        scale = _fill_nan(xp, _fill_nan(xp, xp.where(quotes.present, own_scale, np.nan), last_scale), 1.0)
        close = _fill_nan(xp, columns["raw_close"], columns["close"] * scale)
        prices = {name: xp.where(scale == 1, x, x / columns["close"] * close) for name, x in prices.items()}
        last_scale = _fill_nan(xp, last_scale, xp.where(xp.isnan(last_close), scale, 1.0))
        last_close = last_close * last_scale
        links = {"scale": scale, "ratio": scale / last_scale}
    if "contract" in columns:
        links["rolled"] = quotes.present & (abs(columns["contract"] - last("contract", columns["contract"])) > 0)
    links["last_close"] = last_close = _fill_nan(xp, last_close, UNLISTED_PRICE)
    opens, high, low, close = (xp.where(quotes.present, prices[name], last_close) for name in PRICES)
    high, low = xp.maximum(high, opens), xp.minimum(low, opens)  # or clipped slippage could beat the open
    return {"open": opens, "high": high, "low": low, "close": close}, links


def _point_values(xp: ModuleType, varying: Mapping[str, Array], before: Mapping[str, Array]) -> dict[str, Array]:
    """Return the money for one point of the price, and for a future the value of a contract at the last close."""
    if not (names := [name for name in ("multiplier", "fx") if name in varying]):
        return {}
    found = {"point_value": reduce(operator.mul, [varying[name] for name in names])}
    if "futures" in varying and before.keys() & names:
        earlier = [_fill_nan(xp, before[name], varying[name]) if name in before else varying[name] for name in names]
        found["last_value"] = varying["last_close"] * reduce(operator.mul, earlier)
    return found


def _calendar_entries(xp: ModuleType, market: Market, quotes: Quotes, last: Remember) -> dict[str, Array]:
    """Return the time since each asset's last bar and the account's, and whether a rebalancing period begins."""
    accrues = market.interest or market.margin_rate or market.cash_rate or market.costs
    timed = accrues or market.sizing or (market.portfolio and market.target_volatility)
    if not (timed or market.period):
        return {}
    now, found = quotes.time, {}
    latest = xp.max(_fill_nan(xp, last("time", now), -np.inf), axis=-1, keepdims=True)
    first = latest == -np.inf
    latest = xp.where(first, now, latest)
    today, last_day = _epoch_day(xp, now), _epoch_day(xp, latest)
    if timed:
        own_day = _epoch_day(xp, _fill_nan(xp, last("time", now), latest))
        days = xp.where(quotes.present, xp.asarray(today - own_day, np.float64), 0.0)
        elapsed = xp.asarray(today - last_day, np.float64)
        found = {"days": days, "elapsed": elapsed, "years": (now - latest) / YEAR}
    if period := market.period:
        found["begins_period"] = first | (_period_of(today, *period) != _period_of(last_day, *period))
    return found


def _listing_entries(
    xp: ModuleType, market: Market, quotes: Quotes, universe: Array | None, last: Remember
) -> dict[str, Array]:
    """Return where each asset is `listed`, where it is a `member` of the universe, and a delisting's `recovery`."""
    found, present, listed = {}, quotes.present, []
    if market.one_account and not market.fixed_universe:
        listed.append(present | (quotes.time - last("time", quotes.time) < market.delist_after * DAY))
    if "delisting_return" in quotes.columns and not market.fixed_universe:
        given = quotes.columns["delisting_return"]
        # Some files have 0 on every ordinary bar, so a 0 counts only after a blank.
        after_a_blank = last("blank_return", xp.asarray(xp.isnan(given), np.float64)) == 1
        ends = present & ~xp.isnan(given) & ((given != 0) | after_a_blank)
        listed.append(~ends & (present | (last("delisted", xp.asarray(ends, np.float64)) != 1)))
        found["recovery"] = xp.where(ends, 1 + given, 1.0)
    if listed:
        found["listed"] = reduce(operator.and_, listed)
    if masks := [*listed, *([] if universe is None else [universe != 0])]:
        inside = xp.broadcast_to(reduce(operator.and_, masks), present.shape)
        found["member"] = per_position(market, inside, operator.and_)
    return found


def _sizing(xp: ModuleType, market: Market, volatility: Array) -> Array:
    """Return target volatility / the asset's volatility, or 0 for an asset whose price has never moved."""
    wanted = market.target_volatility or 0.0
    if market.max_scale:
        return wanted / xp.maximum(volatility, wanted / market.max_scale)
    return xp.where(volatility > 0, wanted / xp.where(volatility > 0, volatility, 1.0), 0.0)


def _is_padded(xp: ModuleType, quotes: Quotes, last: Remember) -> Array:
    """Return where a bar only repeats the last close with no volume, in a series that has had volume."""
    high, low, close, volume = (quotes.columns[name] for name in ("high", "low", "close", "volume"))
    flat = (high == low) & (abs(close / last("close", close) - 1) < 1e-12)
    return flat & (volume == 0) & (last("volume", xp.where(volume > 0, volume, np.nan)) > 0)


def _real_volume(xp: ModuleType, quotes: Quotes, varying: Mapping[str, Array]) -> Array:
    """Return the volume in unadjusted units, or 0 where there is none."""
    volume = xp.where(quotes.present, _fill_nan(xp, quotes.columns["volume"], 0.0), 0.0)
    return volume / _unit_scale(xp, varying) if "scale" in varying else volume


def _unit_scale(xp: ModuleType, varying: Mapping[str, Array]) -> Array:
    """Return the adjusted units for each traded unit. A future's contracts are never adjusted."""
    return xp.where(varying.get("futures", BAR_DEFAULTS["futures"]) != 0, 1.0, varying["scale"])


def _check_term(
    xp: ModuleType, market: Market, term: Term, values: Array, close: Array, quotes: Quotes
) -> Iterator[ValueCheck]:
    """Yield a term's range checks. An expression that is warming up may be blank, and so may an implicit spread."""
    implicit = term.name == "spread" and market.spread is None
    excused = ~quotes.present | (xp.isnan(values) & (implicit or isinstance(term.given, str)))
    rescale = f'{term.name} = {{ name = "{term.column or term.name}", scale = 0.00001 }}'
    advice = f". If it is a column in other units, such as points or percent, give their size: {rescale}"
    if implicit:
        # With an ask column, the reader computed the spread. Otherwise a whole number is likely a count of points.
        quoted = ~xp.isnan(quotes.columns["ask"]) if "ask" in quotes.columns else False
        clear = quoted | (values == 0) | ((values != xp.floor(values)) & (values <= MAX_IMPLICIT_SPREAD * close))
        rule = f'its unit is unclear. Set spread = "spread" if it is that of the price, or 0 to leave it unpaid{advice}'
        yield ValueCheck("column spread", values, excused | clear, rule)
    if term.name == "spread":
        sound = (values >= 0) & (values <= MAX_SPREAD * close)
        yield ValueCheck("spread", values, excused | sound, f"must be from 0 to half of the price{advice}")
    elif term.varies:
        rule = term.range.rule + (advice if term.column and term.name not in ("fx", "multiplier") else "")
        yield ValueCheck(term.name, values, excused | term.range.allows(values), rule)


def _epoch_day(xp: ModuleType, seconds: Array) -> Array:
    """Return the days since 1970. The division is of integers, since XLA's float division is inexact."""
    return xp.asarray(xp.floor(seconds), np.int64) // DAY


def _period_of(day: Array, length: int, unit: str) -> Array:
    """Number the periods of the calendar. Weeks begin on Monday, and quarters in January."""
    if unit == "W":
        return (day + 3) // (7 * length)
    quarter_days = 4 * (day + 719_468) + 3  # since 1 March of the year 0, so that a leap day ends its year
    centuries, in_century = quarter_days // 146_097, quarter_days % 146_097 // 4 * 4 + 3
    years, in_year = in_century // 1461, in_century % 1461 // 4
    months = 12 * (100 * centuries + years) + (5 * in_year + 2) // 153 + 2
    return months // (length * (12 if unit == "Y" else 1))


def _fill_nan(xp: ModuleType, values: Array, otherwise: Array) -> Array:
    return xp.where(xp.isnan(values), otherwise, values)
