"""Broker rules, written once as pure functions over an array module `xp`: NumPy, or TensorFlow's copy of it.

Everything is float64. What belongs to an asset is [B, A], and what belongs to a whole account is [B, 1].
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from btprep.market.settings import Market

Array = Any

# Ratios are taken against at least this share of the starting cash, so they stay finite when a gap wipes equity out.
EQUITY_FLOOR = 1e-3


class Bar(NamedTuple):
    open: Array
    high: Array
    low: Array
    close: Array


class Account(NamedTuple):
    """An account as it stands at a bar's close."""

    target: Array  # [B, A] the fraction of equity last asked for
    size: Array  # [B, A] units held
    entry: Array  # [B, A] their average price
    bars_held: Array  # [B, A] since the target changed
    cash: Array  # [B, 1]
    equity: Array  # [B, 1]
    peak: Array  # [B, 1] the highest equity so far
    last_return: Array  # [B, 1] the log return over the last bar, net of costs
    age: Array  # [B, 1] bars since the account was opened
    ruined: Array  # [B, 1] bool, and true for good once true


class Holdings(NamedTuple):
    size: Array
    entry: Array
    cash: Array


class Fill(NamedTuple):
    size: Array  # [B, A] units bought, or sold if negative; 0 where nothing traded
    price: Array
    fee: Array


def open_accounts(market: Market, count: int, assets: int = 1) -> Account:
    flat, zero = np.zeros((count, assets)), np.zeros((count, 1))
    cash = zero + market.cash
    return Account(flat, flat, flat, flat, cash, cash, cash, last_return=zero, age=zero, ruined=zero > 0)


def trade(
    xp: ModuleType, market: Market, account: Account, target: Array, close: Array, bar: Bar
) -> tuple[Account, Fill]:
    """Size `target` at `close`, fill it at the open of the next `bar`, and value the account at that bar's close."""
    target, size = order(xp, account, target, close)
    fill = _fill(xp, market, size - account.size, bar)
    cash = account.cash - total(xp, fill.size * fill.price + fill.fee)
    holdings = Holdings(size, _average_price(xp, account, size, fill), cash)
    return mark(xp, market, account, target, holdings, bar.close), fill


def order(xp: ModuleType, account: Account, target: Array, close: Array) -> tuple[Array, Array]:
    """The target that stands and the units to hold. An unchanged target trades nothing, and ruin forces it to 0."""
    target = xp.where(account.ruined, xp.zeros_like(target), target)
    return target, xp.where(target == account.target, account.size, target * account.equity / close)


def mark(xp: ModuleType, market: Market, before: Account, target: Array, holdings: Holdings, close: Array) -> Account:
    """The account one bar after `before`, whichever engine filled the order for `target`."""
    equity = holdings.cash + total(xp, holdings.size * close)
    return Account(
        target=target,
        size=holdings.size,
        entry=holdings.entry,
        bars_held=xp.where(target == before.target, before.bars_held, xp.zeros_like(target)) + 1,
        cash=holdings.cash,
        equity=equity,
        peak=xp.maximum(before.peak, equity),
        last_return=xp.log(floored(xp, market, equity) / floored(xp, market, before.equity)),
        age=before.age + 1,
        ruined=before.ruined | (equity <= market.ruin * market.cash),
    )


def total(xp: ModuleType, per_asset: Array) -> Array:
    return xp.sum(per_asset, axis=-1, keepdims=True)


def floored(xp: ModuleType, market: Market, equity: Array) -> Array:
    return xp.maximum(equity, EQUITY_FLOOR * market.cash)


def _fill(xp: ModuleType, market: Market, size: Array, bar: Bar) -> Fill:
    # Slippage stops at the bar's range, but a range that leaves out its own open must not improve on that open.
    buying = xp.minimum(bar.open * (1 + market.slippage), xp.maximum(bar.high, bar.open))
    selling = xp.maximum(bar.open * (1 - market.slippage), xp.minimum(bar.low, bar.open))
    price = xp.where(size > 0, buying, selling)
    return Fill(size, price, fee=abs(size) * price * market.fee)


def _average_price(xp: ModuleType, before: Account, size: Array, fill: Fill) -> Array:
    """The fill's price after opening or reversing, a blend after adding, and unchanged after reducing."""
    blend = (before.entry * before.size + fill.price * fill.size) / xp.where(size == 0, xp.ones_like(size), size)
    kept = xp.where(before.size * fill.size > 0, blend, before.entry)
    return xp.where(before.size * size > 0, kept, fill.price)
