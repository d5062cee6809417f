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
    """Size `target` at `close`, fill it at the open of the next `bar`, and value the account at that bar's close.

    An unchanged target trades nothing. A ruined account can only close its positions.
    """
    nothing = xp.zeros_like(target)
    target = xp.where(account.ruined, nothing, target)
    unchanged = target == account.target
    size = xp.where(unchanged, account.size, target * account.equity / close)
    fill = _fill(xp, market, size - account.size, bar)
    cash = account.cash - total(xp, fill.size * fill.price + fill.fee)
    equity = cash + total(xp, size * bar.close)
    return Account(
        target=target,
        size=size,
        entry=_average_price(xp, account, size, fill),
        bars_held=xp.where(unchanged, account.bars_held, nothing) + 1,
        cash=cash,
        equity=equity,
        peak=xp.maximum(account.peak, equity),
        last_return=xp.log(floored(xp, market, equity) / floored(xp, market, account.equity)),
        age=account.age + 1,
        ruined=account.ruined | (equity <= market.ruin * market.cash),
    ), fill


def total(xp: ModuleType, per_asset: Array) -> Array:
    return xp.sum(per_asset, axis=-1, keepdims=True)


def floored(xp: ModuleType, market: Market, equity: Array) -> Array:
    return xp.maximum(equity, EQUITY_FLOOR * market.cash)


def _fill(xp: ModuleType, market: Market, order: Array, bar: Bar) -> Fill:
    # Slippage stops at the bar's range, but a range that leaves out its own open must not improve on that open.
    buying = xp.minimum(bar.open * (1 + market.slippage), xp.maximum(bar.high, bar.open))
    selling = xp.maximum(bar.open * (1 - market.slippage), xp.minimum(bar.low, bar.open))
    price = xp.where(order > 0, buying, selling)
    return Fill(order, price, fee=abs(order) * price * market.fee)


def _average_price(xp: ModuleType, before: Account, size: Array, fill: Fill) -> Array:
    """The fill's price after opening or reversing, a blend after adding, and unchanged after reducing."""
    blend = (before.entry * before.size + fill.price * fill.size) / xp.where(size == 0, xp.ones_like(size), size)
    kept = xp.where(before.size * fill.size > 0, blend, before.entry)
    return xp.where(before.size * size > 0, kept, fill.price)
