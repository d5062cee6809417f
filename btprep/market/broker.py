"""The broker: it fills an account's orders over one bar, charges the costs, and values the account at the close.

An account goes round two steps: `orders.order` at a bar's close, and `settle` over the next bar. These rules are
written once, as pure functions over an array module `xp`: NumPy, or TensorFlow's copy of it.
"""

import operator
from collections.abc import Iterable
from functools import reduce
from types import ModuleType

from btprep.market.exits import fill_exits, note_close, passes, slipped, start_exits
from btprep.market.settings import Market
from btprep.market.state import LIMIT, MAKER_ORDERS, Account, Array, Bar, Costs, Fill, Fills, Holdings

# Ratios are taken against at least this share of the starting cash, so they stay finite when a gap wipes equity out.
EQUITY_FLOOR = 1e-3
MOMENT_RATE = 0.01  # how fast the running moments of the return forget, per bar


def settle(xp: ModuleType, market: Market, account: Account, bar: Bar) -> tuple[Account, Fills]:
    """Take the account through a bar: fill its order, then any resting exit, and value it at the close."""
    size, fills = fill_order(xp, market, account, bar)
    after = holding(xp, account, size, average_price(xp, account, size, _own_fill(xp, fills)))
    if market.intrabar and market.exits:
        exits = fill_exits(xp, market, after, rest_of_bar(xp, account, bar, fills))
        after, fills = closed(xp, after, added(x.size for x in exits.values()) != 0), {**fills, **exits}
    paid = costs(xp, market, account, fills, bar)
    bought = added(worth(market, fill.size, fill.price) for fill in fills.values())
    cash = account.cash - total(xp, bought + paid.fee + paid.spread + paid.interest + paid.funding)
    return mark(xp, market, after, Holdings(after.size, after.entry, cash), bar.close), fills


def fill_order(xp: ModuleType, market: Market, account: Account, bar: Bar) -> tuple[Array, Fills]:
    """The units that are held once the strategy's order has had its chance, and its fills.

    A market order fills at the open. A limit fills if the price passes it: at its price, or at an open beyond that.
    """
    if LIMIT not in account.working:
        size = xp.where(bar.can_fill, account.ordered, account.size)
        return size, {"market": slipped(xp, size - account.size, bar.open, bar)}
    limit, change, nothing = account.working[LIMIT], account.ordered - account.size, xp.zeros_like(account.size)
    side, extreme = xp.sign(change), xp.where(change > 0, bar.low, bar.high)
    price = xp.where(passes(-side, bar.open, limit), bar.open, limit)
    at_market = bar.can_fill & (limit == 0)
    at_limit = bar.can_fill & (limit > 0) & passes(-side, extreme, limit) & ~is_overtaken(xp, market, account, bar)
    fills = {
        "market": slipped(xp, xp.where(at_market, change, nothing), bar.open, bar),
        "limit": Fill(xp.where(at_limit, change, nothing), price, price),
    }
    return xp.where(at_market | at_limit, account.ordered, account.size), fills


def is_overtaken(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Array:
    """Where an exit of what is held comes before the limit order, which then lapses.

    On one side of the open, the nearer comes first. On opposite sides, the loss is taken to come first.
    """
    limit, side = account.working[LIMIT], xp.sign(account.size)
    at_open = passes(xp.sign(account.size - account.ordered), bar.open, limit)
    reduces, overtaken = side * (account.ordered - account.size) < 0, xp.zeros_like(at_open)
    for name, fill in (fill_exits(xp, market, account, bar) if market.intrabar else {}).items():
        nearer = abs(fill.quote - bar.open) <= abs(limit - bar.open)
        first = (reduces & nearer) | (fill.quote == bar.open) if name == "take_profit" else reduces | nearer
        overtaken = overtaken | ((fill.size != 0) & first)
    return overtaken & ~at_open


def rest_of_bar(xp: ModuleType, account: Account, bar: Bar, fills: Fills) -> Bar:
    """The prices that surely came after the order's fill. A purchase on the way down may have missed the high."""
    if "limit" not in fills:
        return bar
    size, price, _ = fills["limit"]
    within = (size != 0) & ~passes(-xp.sign(size), bar.open, account.working[LIMIT])
    return bar._replace(
        open=xp.where(within, price, bar.open),
        high=xp.where(within & (size > 0), xp.maximum(price, bar.close), bar.high),
        low=xp.where(within & (size < 0), xp.minimum(price, bar.close), bar.low),
    )


def average_price(xp: ModuleType, before: Account, size: Array, fill: Fill) -> Array:
    """The fill's price after opening or reversing, a blend after adding, and unchanged after reducing."""
    blend = (before.entry * before.size + fill.price * fill.size) / xp.where(size == 0, xp.ones_like(size), size)
    kept = xp.where(before.size * fill.size > 0, blend, before.entry)
    return xp.where(before.size * size > 0, kept, fill.price)


def holding(xp: ModuleType, account: Account, size: Array, entry: Array) -> Account:
    """The account once its order has left it with these units, at this average price."""
    held = account._replace(size=size, entry=entry)
    return start_exits(xp, held, (size != 0) & (account.size * size <= 0)) if account.working else held


def closed(xp: ModuleType, account: Account, where: Array) -> Account:
    """The account after resting exits have closed some positions. Each bars its side, and drops any order for it."""
    side, nothing = xp.sign(account.size), xp.zeros_like(account.size)
    return account._replace(
        size=xp.where(where, nothing, account.size),
        ordered=xp.where(where & (account.ordered * side > 0), nothing, account.ordered),
        barred=xp.where(where, side, account.barred),
    )


def costs(xp: ModuleType, market: Market, before: Account, fills: Fills, bar: Bar) -> Costs:
    """What the bar cost. Interest and funding fall on what was carried into it, and slippage is in a fill's price."""
    return Costs(
        fee=added(fee_for(market, kind, fill, bar) for kind, fill in fills.items()),
        slippage=added(worth(market, x.size, x.price - x.quote) for x in fills.values()),
        spread=added(worth(market, abs(x.size), bar.spread) for x in fills.values()) / 2,
        interest=worth(market, xp.maximum(-before.size, 0.0), before.entry) * bar.interest * bar.days / 365,
        funding=worth(market, before.size, bar.open) * bar.funding,
    )


def fee_for(market: Market, kind: str, fill: Fill, bar: Bar) -> Array:
    """The commission on a fill of that type of order."""
    rate = bar.setting(market, "maker_fee") if kind in MAKER_ORDERS and market.maker_fee is not None else bar.fee
    fee = worth(market, abs(fill.size), fill.price) * rate
    return fee + abs(fill.size) * bar.setting(market, "unit_fee") if market.unit_fee else fee


def mark(xp: ModuleType, market: Market, before: Account, holdings: Holdings, close: Array) -> Account:
    """The account one bar after `before`, whichever engine kept its `holdings`."""
    equity = holdings.cash + total(xp, worth(market, holdings.size, close))
    peak = xp.maximum(before.peak, equity)
    last_return = xp.log(floored(xp, market, equity) / floored(xp, market, before.equity))
    after = before._replace(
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
    return note_close(xp, market, after, close)


def worth(market: Market, units: Array, price: Array) -> Array:
    """The value of these units at this price, in money."""
    return units * price if market.multiplier == 1 else units * price * market.multiplier


def turnover(market: Market, fills: Fills) -> Array:
    """The value that each asset traded, in money."""
    return added(worth(market, abs(fill.size), fill.price) for fill in fills.values())


def is_ruined(market: Market, equity: Array) -> Array:
    return equity <= market.ruin * market.cash


def added(terms: Iterable[Array]) -> Array:
    """`sum`, without the 0 that it starts from."""
    return reduce(operator.add, terms)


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


def _own_fill(xp: ModuleType, fills: Fills) -> Fill:
    """The fill of the strategy's order, which is of one type or the other."""
    if "limit" not in fills:
        return fills["market"]
    return Fill(*(xp.where(fills["limit"].size != 0, *x) for x in zip(fills["limit"], fills["market"], strict=True)))
