"""The broker: it fills an account's orders over one bar, charges the costs, and values the account at the close.

An account alternates between two steps: `orders.order` at a bar's close, and `settle` over the next bar. The rules are
written once, as pure functions over an array module `xp`: NumPy, or TensorFlow's copy of it.
"""

from types import ModuleType

from btprep.market.costs import amounts, charge
from btprep.market.exits import fill_exits, passes, slipped, start_exits, update_best_close
from btprep.market.settings import EXITS, Market
from btprep.market.state import (
    LIMIT,
    PRICE_KEYS,
    Account,
    Array,
    Bar,
    Fill,
    Fills,
    Holdings,
    Ledger,
    added,
    count_assets,
    floored,
    total,
)

LOT_TOLERANCE = 1 + 1e-12  # so that rounding in a division does not cost a lot
MOMENT_RATE = 0.01  # the weight of the newest bar in the moving averages of the return


def settle(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Ledger:
    """Take the account through a bar: fill its order, then any exit, pay the costs, and value it at the close."""
    before = restated(xp, account, bar)
    size, fills = fill_order(xp, market, before, bar)
    held = holding(xp, before, size, average_price(xp, before, size, _own_fill(xp, fills)))
    closing = closing_fills(xp, market, before, held, fills, bar)
    after, fills = closed(xp, held, closing), {**fills, **closing}
    charges = charge(xp, market, before, fills, bar)
    spent = [*(bar.value(fill.size, fill.quote) for fill in fills.values()), *amounts(charges)]
    cash = before.cash - total(xp, added(spent))
    if _may_roll(bar):
        cash = cash + total(xp, roll_profit(xp, before.size, after.size, bar))
    after = mark(xp, market, after, Holdings(after.size, after.entry, cash), bar)
    return Ledger(after, fills, charges, turnover(xp, fills, bar))


def restated(xp: ModuleType, account: Account, bar: Bar) -> Account:
    """Carry the account at the last close over to this bar's prices, through any split, dividend, roll or new fx rate.

    A stock's units change so that it keeps its value, to the nearest lot. A future keeps its contracts.
    """
    if not bar.has("last_value", "ratio"):
        return account
    after = account._replace(cash=account.cash + total(xp, restated_cash(xp, account.size, bar)))
    if not bar.has("ratio"):
        return after
    after = after.with_working({name: x * bar.ratio for name, x in account.working.items() if name in PRICE_KEYS})
    size, ordered = (restated_units(xp, units, bar) for units in (account.size, account.ordered))
    return after._replace(size=size, ordered=ordered, entry=account.entry * bar.ratio)


def restated_units(xp: ModuleType, units: Array, bar: Bar) -> Array:
    """Convert units at the last close to units on this bar, through any split or dividend."""
    if not bar.has("ratio"):
        return units
    exact = units / bar.ratio
    rounded = round_to_lots(xp, exact, bar, nearest=True)
    return xp.where((bar.futures != 0) | (bar.ratio == 1), units, xp.where(rounded == 0, exact, rounded))


def restated_cash(xp: ModuleType, size: Array, bar: Bar) -> Array:
    """Return the change in cash, for each asset, when these units are carried into the bar: [B, A].

    For a stock, it pays for the fraction of a lot that a split or a dividend leaves over. For a future, it cancels the
    change in notional value from a roll or a new fx rate, and adds the old contract's gain up to the open.
    """
    if not bar.has("last_value", "ratio"):
        return xp.zeros_like(size)
    price = bar.last_close * bar.ratio
    was = size * bar.last_value if bar.has("last_value") else bar.value(size, bar.last_close)
    of_future = was - bar.value(size, price) + bar.value(size, bar.open - price) * (1 / bar.ratio - 1)
    return xp.where(bar.futures != 0, of_future, bar.value(size / bar.ratio - restated_units(xp, size, bar), price))


def roll_profit(xp: ModuleType, before: Array, after: Array, bar: Bar) -> Array:
    """Return what a future that is held through a roll earns after the open, beyond the new contract's own move.

    In all, the future earns `contracts * multiplier * last traded close * the return of the adjusted close * fx`.
    """
    if not _may_roll(bar):
        return xp.zeros_like(before)
    kept = xp.where(abs(before) < abs(after), before, after)
    profit = bar.value(kept, bar.close - bar.open) * (1 / bar.ratio - 1)
    return xp.where((bar.futures != 0) & (before * after > 0), profit, xp.zeros_like(profit))


def gross_profit(xp: ModuleType, held: Array, last: Bar, size: Array, fills: Fills, bar: Bar) -> Array:
    """Return what each asset earned before costs, from the units `held` at the `last` close to `size` at this one."""
    profit = bar.value(size, bar.close) - last.value(held, last.close)
    profit = profit - added(bar.value(fill.size, fill.quote) for fill in fills.values())
    if bar.has("last_value", "ratio"):
        profit = profit + restated_cash(xp, held, bar) + roll_profit(xp, held, size, bar)
    return profit


def round_to_lots(xp: ModuleType, units: Array, bar: Bar, nearest: Array) -> Array:
    """Round units to whole lots: to the nearest lot where `nearest` is true, and towards zero elsewhere."""
    if not bar.has("lot"):
        return units
    lot = xp.where(bar.lot > 0, bar.lot, xp.ones_like(bar.lot))
    lots = abs(units) / lot * LOT_TOLERANCE
    return xp.where(bar.lot > 0, xp.sign(units) * xp.floor(xp.where(nearest, lots + 0.5, lots)) * lot, units)


def fill_order(xp: ModuleType, market: Market, account: Account, bar: Bar) -> tuple[Array, Fills]:
    """Try to fill the strategy's order, and return the units then held and the fills.

    A market order fills at the open. A limit fills if the price passes it: at its price, or at an open beyond that.
    """
    if LIMIT not in account.working:
        size = xp.where(bar.can_fill, account.ordered, account.size)
        return size, {"market": slipped(xp, size - account.size, bar.open, bar)}
    limit, change, nothing = account.working[LIMIT], account.ordered - account.size, xp.zeros_like(account.size)
    side, extreme = xp.sign(change), xp.where(change > 0, bar.low, bar.high)
    price = xp.where(passes(-side, bar.open, limit), bar.open, limit)
    at_market = bar.can_fill & (limit == 0)
    at_limit = bar.can_fill & (limit > 0) & passes(-side, extreme, limit) & ~exit_fills_first(xp, market, account, bar)
    fills = {
        "market": slipped(xp, xp.where(at_market, change, nothing), bar.open, bar),
        "limit": Fill(xp.where(at_limit, change, nothing), price, price),
    }
    return xp.where(at_market | at_limit, account.ordered, account.size), fills


def exit_fills_first(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Array:
    """Return where an exit fills before the limit order, which then lapses.

    If both lie on one side of the open, the nearer fills first. If they lie on opposite sides, the order that is worse
    for the position fills first.
    """
    limit, side = account.working[LIMIT], xp.sign(account.size)
    at_open = passes(xp.sign(account.size - account.ordered), bar.open, limit)
    reduces, overtaken = side * (account.ordered - account.size) < 0, xp.zeros_like(at_open)
    for name, fill in (fill_exits(xp, market, account, bar) if market.intrabar else {}).items():
        nearer = abs(fill.quote - bar.open) <= abs(limit - bar.open)
        first = (reduces & nearer) | (fill.quote == bar.open) if name == "take_profit" else reduces | nearer
        overtaken = overtaken | ((fill.size != 0) & first)
    return overtaken & ~at_open


def prices_after_fill(xp: ModuleType, account: Account, bar: Bar, fills: Fills) -> Bar:
    """Narrow the bar to the prices that surely followed a limit's fill. A buy on the way down may miss the high."""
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
    """Return the entry price: the fill's after opening or reversing, a blend after adding, the old after reducing."""
    blend = (before.entry * before.size + fill.price * fill.size) / xp.where(size == 0, xp.ones_like(size), size)
    kept = xp.where(before.size * fill.size > 0, blend, before.entry)
    return xp.where(before.size * size > 0, kept, fill.price)


def holding(xp: ModuleType, account: Account, size: Array, entry: Array) -> Account:
    """Return the account with the units and entry price that its order left, and with a new position's exits reset."""
    held = account._replace(size=size, entry=entry)
    return start_exits(xp, held, (size != 0) & (account.size * size <= 0)) if account.working else held


def closing_fills(xp: ModuleType, market: Market, before: Account, held: Account, fills: Fills, bar: Bar) -> Fills:
    """Return the fills that close positions after the strategy's order: resting exits, liquidation and delisting."""
    rest, nothing = prices_after_fill(xp, before, bar, fills), xp.zeros_like(held.size)
    closing = dict(fill_exits(xp, market, held, rest)) if market.intrabar else {}
    if market.margin is not None:
        cash = before.cash - total(xp, added(bar.value(fill.size, fill.price) for fill in fills.values()))
        closing = _with_liquidation(xp, market.margin, held.size, cash, closing, rest)
    if bar.has("listed"):
        left, price = added([held.size, *(fill.size for fill in closing.values())]), bar.close * bar.recovery
        closing["delisting"] = Fill(xp.where(bar.listed, nothing, -left), price, price)
    return closing


def closed(xp: ModuleType, account: Account, closing: Fills) -> Account:
    """Apply the closing fills to the account, and cancel any order that would keep those positions open.

    An exit bars its side, and a liquidation halts the account.
    """
    if not closing:
        return account
    side, nothing, gone = xp.sign(account.size), xp.zeros_like(account.size), added(x.size for x in closing.values())
    after = account._replace(
        size=xp.where(gone != 0, nothing, account.size),
        ordered=xp.where((gone != 0) & (account.ordered * side > 0), nothing, account.ordered),
    )
    if exits := [fill.size for name, fill in closing.items() if name in EXITS]:
        after = after._replace(barred=xp.where(added(exits) != 0, side, account.barred))
    if "liquidation" in closing:
        after = after._replace(halted=account.halted | (total(xp, abs(closing["liquidation"].size)) > 0))
    return after


def mark(xp: ModuleType, market: Market, before: Account, holdings: Holdings, bar: Bar) -> Account:
    """Mark the `holdings` to market at the close, and return the account one bar after `before`."""
    equity = holdings.cash + total(xp, bar.value(holdings.size, bar.close))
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
        halted=before.halted | _must_halt(market, equity, peak),
    )
    return update_best_close(xp, market, after, bar)


def turnover(xp: ModuleType, fills: Fills, bar: Bar) -> Array:
    """Return the value that each account traded, in money: [B, 1]."""
    return total(xp, added(bar.value(abs(fill.size), fill.price) for fill in fills.values()))


def is_ruined(market: Market, equity: Array) -> Array:
    return equity <= market.ruin * market.cash


def _may_roll(bar: Bar) -> bool:
    return bar.has("futures") and bar.has("ratio")


def _with_liquidation(xp: ModuleType, margin: float, size: Array, cash: Array, exits: Fills, bar: Bar) -> dict:
    """Add the fill that closes everything once equity is down to the margin.

    A single position is judged at the bar's worst price, and is closed at the price that leaves just the margin.
    Several are judged and closed at the close, since a bar does not tell whether their worst prices came together.
    """
    nothing, several = xp.zeros_like(size), count_assets(size) > 1
    alone = total(xp, abs(xp.sign(size))) <= 1 if several else True
    worst = xp.where(size > 0, bar.low, bar.high)
    worst = xp.where(alone, worst, bar.close) if several else worst
    for name, fill in exits.items():  # assume that a loss precedes a take-profit that did not fill at the open
        ended = (fill.size != 0) & ((fill.quote == bar.open) | (name != "take_profit") | (worst == bar.close))
        worst = xp.where(ended, fill.quote, worst)
    slope = bar.value(size - margin * abs(size), 1.0)  # d(equity - required margin) / d(price)
    hit = cash + total(xp, slope * worst) <= 0
    level = -cash / xp.where(size == 0, xp.ones_like(size), slope)
    price = xp.where(cash + slope * bar.open <= 0, bar.open, level)
    price = xp.where(hit & alone & (size != 0), price, bar.close)
    exits = {name: fill._replace(size=xp.where(hit & alone, nothing, fill.size)) for name, fill in exits.items()}
    left = added([size, *(fill.size for fill in exits.values())])
    return exits | {"liquidation": Fill(xp.where(hit, -left, nothing), price, price)}


def _must_halt(market: Market, equity: Array, peak: Array) -> Array:
    past = is_ruined(market, equity)
    if market.max_drawdown:
        past = past | (equity <= (1 - market.max_drawdown) * peak)
    if market.max_profit:
        past = past | (equity >= (1 + market.max_profit) * market.cash)
    return past


def _own_fill(xp: ModuleType, fills: Fills) -> Fill:
    """Return the fill of the strategy's order, whether that was a market order or a limit."""
    if "limit" not in fills:
        return fills["market"]
    return Fill(*(xp.where(fills["limit"].size != 0, *x) for x in zip(fills["limit"], fills["market"], strict=True)))
