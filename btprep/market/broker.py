"""Broker rules, written once as pure functions over an array module `xp`: NumPy, or TensorFlow's copy of it.

An account goes round two steps: `orders.order` at a bar's close, and `settle` over the next bar. Everything is float64.
What belongs to an asset is [B, A], and what belongs to a whole account is [B, 1].
"""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from btprep.market.settings import Market

Array = Any

# Ratios are taken against at least this share of the starting cash, so they stay finite when a gap wipes equity out.
EQUITY_FLOOR = 1e-3
MOMENT_RATE = 0.01  # how fast the running moments of the return forget, per bar


class Bar(NamedTuple):
    """A bar's prices, and the terms of trade on it. Where an asset lacks the bar, its last close stands in."""

    open: Array
    high: Array
    low: Array
    close: Array
    fee: Array
    slippage: Array
    spread: Array
    interest: Array
    funding: Array
    lot: Array
    days: Array  # calendar days since the asset's last bar
    hedge: Array  # a pair's units of each leg, for one unit of the spread
    present: Array  # bool
    in_hours: Array  # bool: a position may be chosen at this close


class Account(NamedTuple):
    """An account as it stands at a bar's close."""

    target: Array  # [B, A] the fraction of equity last asked for
    ordered: Array  # [B, A] the units that it came to, which are held once the order has filled
    barred: Array  # [B, A] the side, 1 or -1, that a stop has closed and the strategy has not yet given up; or 0
    size: Array  # [B, A] units held
    entry: Array  # [B, A] their average price
    bars_held: Array  # [B, A] since the target changed
    cash: Array  # [B, 1]
    equity: Array  # [B, 1]
    peak: Array  # [B, 1] the highest equity so far
    last_return: Array  # [B, 1] the log return over the last bar, net of costs
    mean_return: Array  # [B, 1] its running mean
    mean_square: Array  # [B, 1] and that of its square
    age: Array  # [B, 1] bars since the account was opened
    halted: Array  # [B, 1] bool: by ruin or a limit, and for good


# What saved runs and traders' states call the fields of an Account, in order. These never change.
STORED_NAMES = (
    *("target", "ordered", "barred", "size", "entry", "bars_held"),
    *("cash", "equity", "peak", "last_return", "mean_return", "mean_square", "age", "halted"),
)


class Holdings(NamedTuple):
    """What an account owns, as the simulator, backtrader or a real broker reports it."""

    size: Array
    entry: Array
    cash: Array


class Fill(NamedTuple):
    size: Array  # [B, A] units bought, or sold if negative; 0 where nothing traded
    price: Array


class Costs(NamedTuple):
    """What a bar cost each asset, in money."""

    fee: Array
    slippage: Array
    spread: Array
    interest: Array
    funding: Array


class Ledger(NamedTuple):
    """One account's record over a backtest, whichever engine kept it: [N, A] and [N, 1].

    Row n is what followed the decision at close n: the fill, and the account at the next close. No bar follows the last
    decision, so of the last row only the target counts.
    """

    after: Account
    fill: Fill


def account_to_arrays(account: Account, prefix: str) -> dict[str, np.ndarray]:
    return {prefix + name: values for name, values in zip(STORED_NAMES, account, strict=True)}


def account_from_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> Account:
    return Account(*(arrays[prefix + name] for name in STORED_NAMES))


def open_accounts(market: Market, count: int, assets: int = 1) -> Account:
    flat, zero = np.zeros((count, assets)), np.zeros((count, 1))
    cash = zero + market.cash
    return Account(flat, flat, flat, flat, flat, flat, cash, cash, cash, zero, zero, zero, zero, halted=zero > 0)


def settle(xp: ModuleType, market: Market, account: Account, bar: Bar) -> tuple[Account, Fill]:
    """Fill what is ordered at the bar's open, if the asset has the bar, and value the account at its close."""
    size = xp.where(bar.present, account.ordered, account.size)
    fill = fill_at(xp, size - account.size, bar)
    paid = costs(xp, account, fill, bar)
    cash = account.cash - total(xp, fill.size * fill.price + paid.fee + paid.spread + paid.interest + paid.funding)
    return mark(xp, market, account, Holdings(size, _average_price(xp, account, size, fill), cash), bar.close), fill


def fill_at(xp: ModuleType, size: Array, bar: Bar) -> Fill:
    """A market order for `size` units fills at the open, made worse by slippage but within the bar's range."""
    buying = xp.minimum(bar.open * (1 + bar.slippage), bar.high)
    selling = xp.maximum(bar.open * (1 - bar.slippage), bar.low)
    return Fill(size, xp.where(size > 0, buying, selling))


def costs(xp: ModuleType, before: Account, fill: Fill, bar: Bar) -> Costs:
    """What the bar cost. Interest and funding fall on what was carried into it, and slippage is in the fill's price."""
    return Costs(
        fee=abs(fill.size) * fill.price * bar.fee,
        slippage=fill.size * (fill.price - bar.open),
        spread=abs(fill.size) * bar.spread / 2,
        interest=xp.maximum(-before.size, 0.0) * before.entry * bar.interest * bar.days / 365,
        funding=before.size * bar.open * bar.funding,
    )


def mark(xp: ModuleType, market: Market, before: Account, holdings: Holdings, close: Array) -> Account:
    """The account one bar after `before`, whichever engine kept its `holdings`."""
    equity = holdings.cash + total(xp, holdings.size * close)
    peak = xp.maximum(before.peak, equity)
    last_return = xp.log(floored(xp, market, equity) / floored(xp, market, before.equity))
    return before._replace(
        **holdings._asdict(),
        bars_held=before.bars_held + 1,
        equity=equity,
        peak=peak,
        last_return=last_return,
        mean_return=before.mean_return + MOMENT_RATE * (last_return - before.mean_return),
        mean_square=before.mean_square + MOMENT_RATE * (last_return * last_return - before.mean_square),
        age=before.age + 1,
        halted=before.halted | _past_a_limit(market, equity, peak),
    )


def is_ruined(market: Market, equity: Array) -> Array:
    return equity <= market.ruin * market.cash


def total(xp: ModuleType, per_asset: Array) -> Array:
    return xp.sum(per_asset, axis=-1, keepdims=True)


def floored(xp: ModuleType, market: Market, equity: Array) -> Array:
    return xp.maximum(equity, EQUITY_FLOOR * market.cash)


def _past_a_limit(market: Market, equity: Array, peak: Array) -> Array:
    past = is_ruined(market, equity)
    if market.max_drawdown:
        past = past | (equity <= (1 - market.max_drawdown) * peak)
    if market.max_profit:
        past = past | (equity >= (1 + market.max_profit) * market.cash)
    return past


def _average_price(xp: ModuleType, before: Account, size: Array, fill: Fill) -> Array:
    """The fill's price after opening or reversing, a blend after adding, and unchanged after reducing."""
    blend = (before.entry * before.size + fill.price * fill.size) / xp.where(size == 0, xp.ones_like(size), size)
    kept = xp.where(before.size * fill.size > 0, blend, before.entry)
    return xp.where(before.size * size > 0, kept, fill.price)


def stacked(parts: Sequence[Ledger]) -> Ledger:
    accounts, fills = (map(np.concatenate, zip(*rows, strict=True)) for rows in zip(*parts, strict=True))
    return Ledger(Account(*accounts), Fill(*fills))
