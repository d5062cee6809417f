"""Turns the position that a strategy asks for at a close into an order, under the market's rules.

A strategy chooses P positions, [B, P]: one for each asset, or one for both legs of a pair.
"""

import operator
from types import ModuleType
from typing import NamedTuple

from btprep.market.broker import round_to_lots
from btprep.market.exits import hit_at_close, record_exit_distances
from btprep.market.settings import Market
from btprep.market.sizing import DUST, AccountVolatility, SizerStep, allocators, limited, risk_sizers, run
from btprep.market.state import (
    LIMIT,
    POSITION,
    RISK_WEIGHTS,
    UNSIZED,
    Account,
    Array,
    Bar,
    first_leg,
    floored,
    per_position,
    total,
)

UNITS_TOLERANCE = 1e-9  # relative: another broker's fills add up to the order only to within rounding


class Weights(NamedTuple):
    """The output of the market's sizers for the positions that a strategy asks for at one close."""

    account: Account  # with `barred` and the volatility estimate updated for this close
    unsized: Array  # the weights after the allocation, before the risk sizers
    changed: Array  # where `unsized` differs from its last value
    target: Array  # the weights after every sizer
    full: Array  # the weight that a position of 1 comes to
    flat: Array  # bool: where the market allows no position
    steps: list[SizerStep]


def order(
    xp: ModuleType, market: Market, account: Account, position: Array, bar: Bar, renewed: Array | None = None
) -> Account:
    """Return the account with its order placed.

    An unchanged position orders nothing, unless `renewed` is true for it or `is_due` finds another reason.
    """
    choosing = is_choosing(market, account, bar)
    account, unsized, changed, target, full, flat, _ = weigh(xp, market, account, position, bar.plus(choosing=choosing))
    resized = _differs(target, account.target)
    asked_again = changed if renewed is None else changed | (renewed & choosing)
    due = is_due(xp, market, bar, asked_again, resized, choosing, account.bars_held)
    due = due if market.limit_offset is None else due | is_unfilled(account)
    if UNSIZED in account.working:
        target = xp.where(due, target, account.target)
    units = units_for(xp, market, target * account.equity, bar)
    placed = account._replace(
        target=target,
        ordered=xp.where(due, units, account.ordered),
        bars_held=xp.where(changed, xp.zeros_like(target), account.bars_held),
    )
    if not (bar.has("band") or market.rebalance or account.working or renewed is not None):
        return placed

    urgent = flat | (side_held(xp, market, account) * account.barred > 0)  # an exit ignores the band and the limit
    if bar.has("band"):
        width = first_leg(market, bar.band) * (full if market.band_of == "position" else 1.0)
        near = abs(exposure(xp, market, account, bar) - target) <= width
        units = xp.where(near & ~urgent, account.size, units)
        placed = placed._replace(ordered=xp.where(due | urgent, units, account.ordered))
    placed = placed._replace(ordered=xp.where(is_unfilled(placed), placed.ordered, account.size))  # ignore rounding
    placed = record_exit_distances(xp, market, placed.with_working({UNSIZED: unsized}), bar)
    return placed if market.limit_offset is None else _with_limit_price(xp, market, placed, bar, urgent)


def weigh(xp: ModuleType, market: Market, account: Account, position: Array, bar: Bar) -> Weights:
    """Run every sizer on the positions [B, P]. Positions are ignored where `bar.choosing` is false."""
    nothing = xp.zeros_like(account.target)
    steps = allocate(xp, market, account, position, account.unsized, bar)
    asked = _without_dust(xp, market, steps[-1].weights, position, bar)
    flat, barred = account.halted | ~bar.in_hours, account.barred
    if market.exits:
        side = xp.sign(position if market.allocation == "softmax" else asked)  # a softmax gives no weight of 0
        barred = _barred_side(xp, market, account, (bar.choosing & (side != barred)) | ~bar.in_hours, bar)
        flat = flat | (asked * barred > 0)
    asked = wanted = xp.where(flat, nothing, asked)
    if market.portfolio and not market.fixed_universe:  # ignore the rounding that changes as assets list and delist
        asked = wanted = xp.where(_differs(asked, account.unsized), asked, account.unsized)
    changed = asked != account.unsized

    if POSITION in account.working:
        # Size an order around the present value of assets that lack this bar, but place none for their drift alone.
        steps = allocate(xp, market, account, position, _drifted(xp, market, account, account.unsized, bar), bar)
        wanted = xp.where(flat, nothing, _without_dust(xp, market, steps[-1].weights, position, bar))
        last = account.working[POSITION]
        changed = changed | (bar.choosing & (position != last) & _differs(wanted, asked))
        account = account.with_working({POSITION: xp.where(bar.choosing, position, last)})
    if RISK_WEIGHTS in account.working:
        account = AccountVolatility(market.target_volatility or 0).update(xp, account, asked * bar.sizing, bar)
    account, full, target = account._replace(barred=barred), steps[-1].full, wanted
    if sizers := risk_sizers(market, account):
        # Size the standing weights too, since the market may rebalance to them between decisions.
        free = bar.plus(choosing=~is_forced(market, bar) & ~flat)
        standing = xp.where(flat, nothing, _drifted(xp, market, account, account.target, bar))
        more = list(run(xp, sizers, wanted, standing, account, free))
        target = xp.where(free.choosing | flat, more[-1].weights, account.target)
        steps, full = steps + more, full * more[-1].full
    return Weights(account, asked, changed, target, full, flat, steps)


def allocate(
    xp: ModuleType, market: Market, account: Account, position: Array, standing: Array, bar: Bar
) -> list[SizerStep]:
    """Run the sizers that divide the account. An asset that is not `choosing` keeps its `standing` weight."""
    nothing = xp.zeros_like(standing)
    standing = xp.where(bar.member, standing, nothing) if bar.has("member") else standing
    return list(run(xp, allocators(market), nothing + limited(xp, market, position), standing, account, bar))


def is_due(
    xp: ModuleType, market: Market, bar: Bar, changed: Array, resized: Array, choosing: Array, bars_held: Array
) -> Array:
    """Return where the order is sized again at this close.

    `changed` is true where the allocation is new, and `resized` where the risk sizers give a new target.
    """
    due = changed
    if isinstance(market.rebalance, int):
        due = due | (~is_forced(market, bar) & (bars_held % market.rebalance == 0))
    elif market.rebalance or market.target_volatility or bar.has("band"):
        return due | choosing
    elif market.sizing:
        return due | (choosing & resized)
    if market.portfolio and (market.sizing or market.max_leverage):  # one asset's order takes room from the others
        any_due = total(xp, xp.where(due, xp.ones_like(bar.close), xp.zeros_like(bar.close))) > 0
        return due | (any_due & resized)
    return due


def hold(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Account:
    """Apply `order` at a close between two decisions, where only the market's own rules act."""
    return order(xp, market, account, first_leg(market, account.target), bar)


def is_choosing(market: Market, account: Account, bar: Bar) -> Array:
    """Return where the strategy's position takes effect at this close, [B, P]."""
    return ~is_forced(market, bar) & (account.age % market.decide_every == 0)


def is_forced(market: Market, bar: Bar) -> Array:
    """Return where the market ignores the strategy, [B, P].

    A position is closed outside the hours and the universe, and held on a bar that one of its legs lacks. With a
    calendar `rebalance`, every asset is chosen as the period begins, even one with no bar, since the others could not
    make room for it later.
    """
    free = bar.in_hours & (bar.begins_period if market.period else bar.present)
    return per_position(market, ~free, operator.or_)


def is_unfilled(account: Account) -> Array:
    """Return where the order has not yet been filled, [B, A]."""
    return abs(account.ordered - account.size) > UNITS_TOLERANCE * abs(account.ordered)


def units_for(xp: ModuleType, market: Market, value: Array, bar: Bar) -> Array:
    """Return the units of each asset, in whole lots, that make a position worth `value` over all its legs."""
    units = value * bar.hedge / per_position(market, bar.value(abs(bar.hedge), bar.close))
    return round_to_lots(xp, units, bar, nearest=bar.futures != 0)


def side_held(xp: ModuleType, market: Market, account: Account) -> Array:
    """Return 1 for a long position, -1 for a short one and 0 for none, [B, P]."""
    return xp.sign(first_leg(market, account.size))


def exposure(xp: ModuleType, market: Market, account: Account, bar: Bar) -> Array:
    """Return the fraction of equity that each position holds over all its legs, [B, P]. Negative is short."""
    value = side_held(xp, market, account) * per_position(market, bar.value(abs(account.size), bar.close))
    return value / floored(xp, market, account.equity)


def _differs(x: Array, other: Array) -> Array:
    return ~(abs(x - other) <= DUST * abs(other))


def _without_dust(xp: ModuleType, market: Market, weights: Array, position: Array, bar: Bar) -> Array:
    """Set the weights of a flat portfolio to exactly 0. Inside a sizer, this would zero `Direct`'s first gradient."""
    nothing = xp.zeros_like(weights)
    if market.allocation == "softmax":  # every strategy asks to be flat with positions that are all 0
        all_zero = total(xp, xp.where(bar.choosing, abs(position), nothing)) == 0
        return xp.where(all_zero & bar.choosing, nothing, weights)
    rounds = market.neutral or market.allocation_in_force == "scaled"
    return xp.where(abs(weights) < DUST * market.leverage, nothing, weights) if rounds else weights


def _drifted(xp: ModuleType, market: Market, account: Account, weights: Array, bar: Bar) -> Array:
    """Scale the weights of the assets that lack this bar by how far their value has drifted from their target."""
    if not market.portfolio or market.fixed_universe:
        return weights
    value = bar.value(account.ordered, bar.close) / floored(xp, market, account.equity)
    absent = ~bar.present & (account.target != 0)
    return xp.where(absent, weights * value / xp.where(absent, account.target, xp.ones_like(value)), weights)


def _with_limit_price(xp: ModuleType, market: Market, account: Account, bar: Bar, urgent: Array) -> Account:
    """Set the order's limit from this close. An `urgent` order has none, and so goes to the market."""
    side, offset = xp.sign(account.ordered - account.size), bar.varying.get("limit_offset", market.limit_offset)
    limit = xp.maximum(bar.close * (1 - side * offset), 1e-300)  # as 0 is no limit
    return account.with_working({LIMIT: xp.where(urgent | (side == 0), xp.zeros_like(limit), limit)})


def _barred_side(xp: ModuleType, market: Market, account: Account, lifted: Array, bar: Bar) -> Array:
    """Return the side that an exit has closed. It stays barred until `lifted`, or the next decision would reopen it."""
    barred = xp.where(lifted, xp.zeros_like(account.barred), account.barred)
    for hit in () if market.intrabar else hit_at_close(xp, market, account, bar).values():
        barred = xp.where(hit, side_held(xp, market, account), barred)
    return barred
