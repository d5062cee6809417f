"""From the position that a strategy asks for at a close to the order that is placed, under the market's rules.

A strategy chooses P positions, [B, P]: one for each asset, or one for both legs of a pair.
"""

import operator
from types import ModuleType

from btprep.market.accounts import count_assets, first_leg, per_position
from btprep.market.broker import floored, total, worth
from btprep.market.exits import hit_at_close, note_shares
from btprep.market.settings import Market
from btprep.market.state import LIMIT, SIZING, UNSIZED, Account, Array, Bar

WHOLE_LOT = 1 + 1e-12  # so that rounding in a division does not cost a lot
UNITS_TOLERANCE = 1e-9  # of a position: another broker's sums of fills miss their target by less
DUST = 1e-12  # of a weight: what rounding leaves of one that equals the mean


def order(xp: ModuleType, market: Market, account: Account, position: Array, bar: Bar) -> Account:
    """The account with its order placed. An unchanged position orders nothing, unless the market's sizing says so."""
    choosing = is_choosing(market, account, bar)
    asked = xp.where(choosing, target_of(xp, market, account, position, choosing), account.unsized)
    if market.neutral:  # not in `target_of`, where it would leave a flat portfolio no gradient to start from
        asked = xp.where(abs(asked) < DUST * market.leverage, xp.zeros_like(asked), asked)
    flat, barred = account.halted | ~bar.in_hours, account.barred
    if market.exits:
        barred = _barred_side(xp, market, account, (choosing & (xp.sign(asked) != barred)) | ~bar.in_hours, bar)
        flat = flat | (asked * barred > 0)
    nothing = xp.zeros_like(asked)
    asked = xp.where(flat, nothing, asked)
    changed = asked != account.unsized
    due = _is_due(market, account, bar, changed, choosing)
    target = xp.where(due, sized(asked, bar), account.target) if market.target_volatility else asked
    placed = account._replace(
        target=target,
        ordered=xp.where(due, units_for(xp, market, target * account.equity, bar), account.ordered),
        barred=barred,
        bars_held=xp.where(changed, nothing, account.bars_held),
    )
    if not (market.band or market.rebalance or account.working):
        return placed

    urgent = flat | (side_held(xp, market, account) * barred > 0)  # the market's own exits wait for no band or price
    if market.band:
        near = abs(exposure(xp, market, account, bar.close) - target) <= market.band
        units = xp.where(near & ~urgent, account.size, units_for(xp, market, target * account.equity, bar))
        placed = placed._replace(ordered=xp.where(due | urgent, units, account.ordered))
    placed = placed._replace(ordered=xp.where(is_unmet(placed), placed.ordered, account.size))  # no trade in dust
    placed = note_shares(xp, market, placed.remembering({UNSIZED: asked}), bar)
    return placed if market.limit_offset is None else _at_a_limit(xp, market, placed, bar, urgent)


def hold(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Account:
    """`order` at a close between two decisions, where only the market's own rules act."""
    return order(xp, market, account, first_leg(market, account.target), bar)


def is_choosing(market: Market, account: Account, bar: Bar) -> Array:
    """Where the position that is asked for at this close counts, [B, P]."""
    return ~is_forced(market, bar) & (account.age % market.decide_every == 0)


def is_forced(market: Market, bar: Bar) -> Array:
    """Where the strategy has no say, [B, P]: outside the hours it is flat, and on a bar that a leg lacks it holds."""
    return per_position(market, ~(bar.present & bar.in_hours), operator.or_)


def is_unmet(account: Account) -> Array:
    """Where there is still something to trade, [B, A]."""
    return abs(account.ordered - account.size) > UNITS_TOLERANCE * abs(account.ordered)


def unit_target(market: Market, assets: int) -> float:
    """The share of equity that a position of 1 takes, in an account of so many assets."""
    return market.leverage / (assets // market.legs)


def target_of(xp: ModuleType, market: Market, account: Account, position: Array, choosing: Array) -> Array:
    """The share of equity that each position asks for, before volatility targeting: [B, A]."""
    nothing = xp.zeros_like(account.target)
    weights = nothing + position * (market.leverage if market.weighted else unit_target(market, count_assets(nothing)))
    if not (market.weighted or market.neutral):
        return weights
    weights, fixed = xp.where(choosing, weights, nothing), xp.where(choosing, nothing, account.unsized)
    if market.neutral:
        each = xp.where(choosing, 1 / xp.maximum(total(xp, xp.where(choosing, nothing + 1, nothing)), 1.0), nothing)
        weights = weights - each * total(xp, weights)
    if market.weighted:  # scaled down to fit, beside those that cannot change, within the largest single position
        room = xp.maximum(market.leverage * max(map(abs, market.positions)) - total(xp, abs(fixed)), 0.0)
        gross = total(xp, abs(weights))
        weights = weights * xp.where(gross > room, room / xp.maximum(gross, 1e-30), xp.ones_like(room))
    return weights - each * total(xp, fixed) if market.neutral else weights


def sized(target: Array, bar: Bar) -> Array:
    """The target after volatility targeting, if the market has that."""
    return target * bar.varying[SIZING] if SIZING in bar.varying else target


def units_for(xp: ModuleType, market: Market, value: Array, bar: Bar) -> Array:
    """The units of each asset, in whole lots, that make a position worth `value` over all its legs."""
    units = value * bar.hedge / per_position(market, worth(market, abs(bar.hedge), bar.close))
    if not market.lot:
        return units
    lot = xp.where(bar.lot > 0, bar.lot, xp.ones_like(bar.lot))
    return xp.where(bar.lot > 0, xp.sign(units) * xp.floor(abs(units) / lot * WHOLE_LOT) * lot, units)


def side_held(xp: ModuleType, market: Market, account: Account) -> Array:
    """1 for a long, -1 for a short and 0 for neither, [B, P]."""
    return xp.sign(first_leg(market, account.size))


def exposure(xp: ModuleType, market: Market, account: Account, close: Array) -> Array:
    """The share of equity that each position holds over all its legs, [B, P]. Negative is short."""
    value = side_held(xp, market, account) * per_position(market, worth(market, abs(account.size), close))
    return value / floored(xp, market, account.equity)


def _is_due(market: Market, account: Account, bar: Bar, changed: Array, choosing: Array) -> Array:
    """Where the order is sized afresh at this close."""
    due = changed
    if market.rebalance:
        due = due | (~is_forced(market, bar) & (account.bars_held % market.rebalance == 0))
    elif market.band or market.target_volatility:
        due = due | choosing
    return due if market.limit_offset is None else due | is_unmet(account)


def _at_a_limit(xp: ModuleType, market: Market, account: Account, bar: Bar, urgent: Array) -> Account:
    side = xp.sign(account.ordered - account.size)
    limit = xp.maximum(bar.close * (1 - side * bar.setting(market, "limit_offset")), 1e-300)  # as 0 is no limit
    return account.remembering({LIMIT: xp.where(urgent | (side == 0), xp.zeros_like(limit), limit)})


def _barred_side(xp: ModuleType, market: Market, account: Account, lifted: Array, bar: Bar) -> Array:
    """The side that an exit has closed. It stays barred until `lifted`, or the next decision would undo the exit."""
    barred = xp.where(lifted, xp.zeros_like(account.barred), account.barred)
    for hit in () if market.intrabar else hit_at_close(xp, market, account, bar.close).values():
        barred = xp.where(hit, side_held(xp, market, account), barred)
    return barred
