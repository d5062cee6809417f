"""From the position that a strategy asks for at a close to the units that are ordered, under the market's rules.

A strategy chooses P positions, [B, P]: one for each asset, or one for both legs of a pair.
"""

import operator
from types import ModuleType

from btprep.market.accounts import first_leg, per_position
from btprep.market.broker import Account, Array, Bar, total
from btprep.market.settings import Market

WHOLE_LOT = 1 + 1e-12  # so that rounding in a division does not cost a lot


def order(xp: ModuleType, market: Market, account: Account, position: Array, bar: Bar) -> Account:
    """The account with its order placed. An unchanged target orders nothing."""
    choosing = is_choosing(market, account, bar)
    target = xp.where(choosing, target_of(xp, market, account, position, choosing), account.target)
    flat, barred = account.halted | ~bar.in_hours, account.barred
    if market.stop_loss or market.take_profit:
        barred = _barred_side(xp, market, account, (choosing & (xp.sign(target) != barred)) | ~bar.in_hours, bar)
        flat = flat | (target * barred > 0)
    nothing = xp.zeros_like(target)
    target = xp.where(flat, nothing, target)
    unchanged = target == account.target
    return account._replace(
        target=target,
        ordered=xp.where(unchanged, account.ordered, units_for(xp, market, target * account.equity, bar)),
        barred=barred,
        bars_held=xp.where(unchanged, account.bars_held, nothing),
    )


def hold(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Account:
    """`order` at a close between two decisions, where only stops, hours and limits act."""
    return order(xp, market, account, first_leg(market, account.target), bar)


def is_choosing(market: Market, account: Account, bar: Bar) -> Array:
    """Where the position that is asked for at this close counts, [B, P]."""
    return ~is_forced(market, bar) & (account.age % market.decide_every == 0)


def is_forced(market: Market, bar: Bar) -> Array:
    """Where the strategy has no say, [B, P]: outside the hours it is flat, and on a bar that a leg lacks it holds."""
    return per_position(market, ~(bar.present & bar.in_hours), operator.or_)


def unit_target(market: Market, assets: int) -> float:
    """The share of equity that a position of 1 takes, in an account of so many assets."""
    return market.leverage / (assets // market.legs)


def units_for(xp: ModuleType, market: Market, value: Array, bar: Bar) -> Array:
    """The units of each asset, in whole lots, that make a position worth `value` over all its legs."""
    units = value * bar.hedge / per_position(market, abs(bar.hedge) * bar.close)
    if not market.lot:
        return units
    lot = xp.where(bar.lot > 0, bar.lot, xp.ones_like(bar.lot))
    return xp.where(bar.lot > 0, xp.sign(units) * xp.floor(abs(units) / lot * WHOLE_LOT) * lot, units)


def side_held(xp: ModuleType, market: Market, account: Account) -> Array:
    """1 for a long, -1 for a short and 0 for neither, [B, P]."""
    return xp.sign(first_leg(market, account.size))


def target_of(xp: ModuleType, market: Market, account: Account, position: Array, choosing: Array) -> Array:
    """The share of equity that each position asks for, [B, A]."""
    nothing = xp.zeros_like(account.target)
    if not market.weighted:
        return nothing + position * unit_target(market, nothing.shape[-1])
    # Weights are scaled down to fit, beside those that cannot change, within the largest single position.
    weights = xp.where(choosing, position * market.leverage, nothing)
    fixed = total(xp, xp.where(choosing, nothing, abs(account.target)))
    room = xp.maximum(market.leverage * max(map(abs, market.positions)) - fixed, 0.0)
    gross = total(xp, abs(weights))
    return weights * xp.where(gross > room, room / xp.maximum(gross, 1e-30), xp.ones_like(room))


def _barred_side(xp: ModuleType, market: Market, account: Account, lifted: Array, bar: Bar) -> Array:
    """The side that a stop has closed. It stays barred until `lifted`, or the next decision would undo the stop."""
    gain = per_position(market, account.size * (bar.close - account.entry))
    stake = per_position(market, abs(account.size) * account.entry)
    barred = xp.where(lifted, xp.zeros_like(account.barred), account.barred)
    for limit, direction in ((market.stop_loss, -1), (market.take_profit, 1)):
        if limit:
            barred = xp.where((stake > 0) & (direction * gain >= limit * stake), side_held(xp, market, account), barred)
    return barred
