"""Stops and take-profits: where their levels lie, and when they are hit, at a close or within a bar.

A level is a fraction of the average entry price. A trailing stop's is one of the best close since, if that is better.
"""

from types import ModuleType

from btprep.market.accounts import first_leg, per_position
from btprep.market.settings import Market
from btprep.market.state import BEST, NEXT, UNREAD, Account, Array, Bar, Fill, Fills

# Of a price. 100 * (1 - 0.07) is not quite 93, and neither a touch nor a pass may hang on that.
PRICE_TOLERANCE = 1e-14


def hit_at_close(xp: ModuleType, market: Market, account: Account, bar: Bar) -> dict[str, Array]:
    """For each of the market's exits, the positions that stand at or beyond it at this close, [B, P]."""
    account, close = _in_money(market, account, bar), bar.close

    def is_hit(name: str) -> Array:
        base = _base(xp, market, account, name)
        gain, stake = (per_position(market, x) for x in (account.size * (close - base), abs(account.size) * base))
        distance = first_leg(market, account.working[name]) if name in account.working else getattr(market, name)
        return (stake > 0) & (_direction(name) * gain >= (distance - PRICE_TOLERANCE) * stake)

    return {name: is_hit(name) for name in market.exits}


def levels(xp: ModuleType, market: Market, account: Account) -> dict[str, Array]:
    """The price of each of the market's exits for what is held, [B, A]. With nothing held, it means nothing."""

    def level(name: str) -> Array:
        distance = account.working.get(name, getattr(market, name))
        return _base(xp, market, account, name) * (1 + _direction(name) * xp.sign(account.size) * distance)

    return {name: level(name) for name in market.exits}


def fill_exits(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Fills:
    """What each resting exit fills within the bar. At most one does, and it closes the whole position.

    The first is any that the bar opens beyond, which fills at the open. Then come the stops, the nearer first, since a
    bar does not tell whether its high or its low came first. Those slip, and a take-profit must be passed.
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
    """A fill of `size` units at the `quote`, made worse by slippage but within the bar's range."""
    if not bar.has("slippage"):
        return Fill(size, quote, quote)
    buying = xp.minimum(quote * (1 + bar.slippage), bar.high)
    selling = xp.maximum(quote * (1 - bar.slippage), bar.low)
    return Fill(size, xp.where(size > 0, buying, selling), quote)


def passes(direction: Array, price: Array, level: Array) -> Array:
    """Whether the price is above the level where `direction` is 1, or below it where that is -1."""
    return direction * (price - level) > PRICE_TOLERANCE * abs(level)


def record_exit_distances(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Account:
    """Remember the exits that are expressions as they read at this close, for a position that the next bar opens.

    A position that has none yet, as when a live trader takes it over, gets them at once.
    """
    old, read = account.working, [name for name in market.exits if name in bar.varying]
    noted = {NEXT + name: xp.where(bar.in_hours, bar.varying[name], old[NEXT + name]) for name in read}
    return account.remembering(noted | {x: xp.where(old[x] == UNREAD, noted[NEXT + x], old[x]) for x in read})


def start_exits(xp: ModuleType, account: Account, opened: Array) -> Account:
    """A position that has just been `opened` takes the distances that were noted for it, and has had no close yet."""
    old = account.working
    fresh = {name.removeprefix(NEXT): x for name, x in old.items() if name.startswith(NEXT)} | {BEST: 0.0}
    return account.remembering({name: xp.where(opened, x, old[name]) for name, x in fresh.items() if name in old})


def note_close(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Account:
    """Move a trailing stop's mark up to this close, if that is the position's best so far."""
    if BEST not in account.working:
        return account
    best = account.working[BEST]
    better = _is_better(market, _in_money(market, account, bar), bar.close, best)
    return account.remembering({BEST: xp.where((best == 0) | better, bar.close, best)})


def _in_money(market: Market, account: Account, bar: Bar) -> Account:
    """Weigh a pair's legs by the money for a point of each one's price, so that their gains can be added."""
    return account._replace(size=bar.value(account.size, 1.0)) if market.pair else account


def _base(xp: ModuleType, market: Market, account: Account, name: str) -> Array:
    """The price from which an exit is measured."""
    if name != "trailing_stop":
        return account.entry
    best = account.working[BEST]
    return xp.where((best > 0) & _is_better(market, account, best, account.entry), best, account.entry)


def _is_better(market: Market, account: Account, prices: Array, than: Array) -> Array:
    return per_position(market, account.size * (prices - than)) > 0


def _direction(name: str) -> int:
    """1 for an exit that a gain leads to, and -1 for a loss."""
    return 1 if name == "take_profit" else -1
