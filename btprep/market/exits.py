"""Stops and take-profits: their levels, and when they are hit at a close or within a bar.

An exit's distance is a fraction of the average entry price. A trailing stop's distance is a fraction of the best close
since the entry, once that is better than the entry price.
"""

from types import ModuleType

from btprep.market.settings import Market
from btprep.market.state import BEST, NEXT, UNSET_DISTANCE, Account, Array, Bar, Fill, Fills, first_leg, per_position

# Relative. 100 * (1 - 0.07) is not exactly 93, and rounding must not decide whether a level is reached.
PRICE_TOLERANCE = 1e-14


def hit_at_close(xp: ModuleType, market: Market, account: Account, bar: Bar) -> dict[str, Array]:
    """Return, for each of the market's exits, which positions stand at or beyond it at this close, [B, P]."""
    account, close = _in_money(market, account, bar), bar.close

    def is_hit(name: str) -> Array:
        base = _reference_price(xp, market, account, name)
        gain, stake = (per_position(market, x) for x in (account.size * (close - base), abs(account.size) * base))
        distance = first_leg(market, account.working[name]) if name in account.working else getattr(market, name)
        return (stake > 0) & (_direction(name) * gain >= (distance - PRICE_TOLERANCE) * stake)

    return {name: is_hit(name) for name in market.exits}


def levels(xp: ModuleType, market: Market, account: Account) -> dict[str, Array]:
    """Return the price of each of the market's exits, [B, A]. It has no meaning where nothing is held."""

    def level(name: str) -> Array:
        distance = account.working.get(name, getattr(market, name))
        return _reference_price(xp, market, account, name) * (1 + _direction(name) * xp.sign(account.size) * distance)

    return {name: level(name) for name in market.exits}


def fill_exits(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Fills:
    """Return each resting exit's fill within the bar. At most one exit fills, and it closes the whole position.

    An exit that the bar opens beyond comes first, and fills at the open. The stops come next, the nearer first, since a
    bar does not tell whether its high or its low came first. Stops pay slippage. A take-profit fills only if the price
    passes it.
    """
    side, prices, nothing = xp.sign(account.size), levels(xp, market, account), xp.zeros_like(account.size)
    worst, best = (xp.where(side > 0, *ends) for ends in [(bar.low, bar.high), (bar.high, bar.low)])
    hit, quotes = {}, {}
    for name, level in prices.items():
        gapped = passes(_direction(name) * side, bar.open, level)
        hit[name] = passes(side, best, level) if name == "take_profit" else ~passes(side, worst, level)
        quotes[name] = xp.where(gapped, bar.open, level)

    working, fills = bar.can_fill & (side != 0), {}
    if {"stop_loss", "trailing_stop"} <= prices.keys():
        hit["stop_loss"] &= ~passes(side, prices["trailing_stop"], prices["stop_loss"])
    taken_at_open = passes(side, bar.open, prices["take_profit"]) if "take_profit" in prices else side == 0
    for name, quote in quotes.items():
        filled = working & hit[name] & (True if name == "take_profit" else ~taken_at_open)
        size, working = xp.where(filled, -account.size, nothing), working & ~filled
        fills[name] = Fill(size, quote, quote) if name == "take_profit" else slipped(xp, size, quote, bar)
    return fills


def slipped(xp: ModuleType, size: Array, quote: Array, bar: Bar) -> Fill:
    """Return a fill of `size` units at the `quote`, made worse by slippage but within the bar's range."""
    if not bar.has("slippage"):
        return Fill(size, quote, quote)
    buying = xp.minimum(quote * (1 + bar.slippage), bar.high)
    selling = xp.maximum(quote * (1 - bar.slippage), bar.low)
    return Fill(size, xp.where(size > 0, buying, selling), quote)


def passes(direction: Array, price: Array, level: Array) -> Array:
    """Return whether the price is above the level where `direction` is 1, or below it where `direction` is -1."""
    return direction * (price - level) > PRICE_TOLERANCE * abs(level)


def record_exit_distances(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Account:
    """Store this close's value of each exit that is an expression, for a position that opens on the next bar.

    An open position that has no distance yet, as when a live trader takes it over, gets this one at once.
    """
    old, read = account.working, [name for name in market.exits if name in bar.varying]
    noted = {NEXT + name: xp.where(bar.in_hours, bar.varying[name], old[NEXT + name]) for name in read}
    return account.with_working(noted | {x: xp.where(old[x] == UNSET_DISTANCE, noted[NEXT + x], old[x]) for x in read})


def start_exits(xp: ModuleType, account: Account, opened: Array) -> Account:
    """Where a position has just `opened`, apply the distances recorded for it and reset its best close."""
    old = account.working
    fresh = {name.removeprefix(NEXT): x for name, x in old.items() if name.startswith(NEXT)} | {BEST: 0.0}
    return account.with_working({name: xp.where(opened, x, old[name]) for name, x in fresh.items() if name in old})


def update_best_close(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Account:
    """Record this close for the trailing stop, if it is the position's best so far."""
    if BEST not in account.working:
        return account
    best = account.working[BEST]
    better = _is_better(market, _in_money(market, account, bar), bar.close, best)
    return account.with_working({BEST: xp.where((best == 0) | better, bar.close, best)})


def _in_money(market: Market, account: Account, bar: Bar) -> Account:
    """Multiply a pair's units by each leg's point value, so that the legs' gains can be added."""
    return account._replace(size=bar.value(account.size, 1.0)) if market.pair else account


def _reference_price(xp: ModuleType, market: Market, account: Account, name: str) -> Array:
    """Return the price from which an exit's distance is measured."""
    if name != "trailing_stop":
        return account.entry
    best = account.working[BEST]
    return xp.where((best > 0) & _is_better(market, account, best, account.entry), best, account.entry)


def _is_better(market: Market, account: Account, prices: Array, than: Array) -> Array:
    return per_position(market, account.size * (prices - than)) > 0


def _direction(name: str) -> int:
    """Return 1 for an exit that takes a gain, and -1 for one that takes a loss."""
    return 1 if name == "take_profit" else -1
