"""The rules for doubting a live bar: a jump that may be a bad tick, or a split that only the user's units show.

A doubted bar is taken as missing, and its symbol gets no order. The rules take an array module, `xp`.
"""

from types import ModuleType

from btprep.data.adjusting import is_split
from btprep.data.instruments import of_symbol
from btprep.data.names import PRICES
from btprep.live.state import Doubts, LiveAccount
from btprep.market.state import Array

REASONS = JUMPED, SPLIT, HELD_UP = 1.0, 2.0, 3.0
JUMP = 1.9  # the ratio to the last close beyond which a price is doubted. A split of two for one is beyond it.
SAME_UNITS = 0.02  # the fraction by which a broker's units may miss those expected, as from rounding
CLOSE = PRICES.index("close")

RESTATE = "trader.restate(bars) (--restate FILE)"
CARRY_OVER = f"name it in a column split of this bar or the next, or give the adjusted history to {RESTATE}"
CONFIRM = "confirm=True (--confirm)"


def is_jump(price: Array, last: Array) -> Array:
    """Whether a price is too far from the last close to be believed at once. With NaN for either, it is not."""
    return (price > last * JUMP) | (price * JUMP < last)


def confirms_jump(last: Array, doubted: Array, following: Array) -> Array:
    """Whether the `doubted` close was a jump from the `last`, and the `following` close is nearer to it by ratio."""
    beyond_halfway = (following / last) * (following / doubted)
    nearer = ((doubted > last) & (beyond_halfway > 1)) | ((doubted < last) & (beyond_halfway < 1))
    return is_jump(doubted, last) & nearer


def shows_a_split(xp: ModuleType, live: LiveAccount, close: Array, announced: Array, units: Array) -> Array:
    """Mark the assets [B, A] whose reported `units` have changed unasked, by about the inverse of the price.

    `announced` is the ratio by which the bar's own events restate the prices.
    """
    report, ratio = live.report, live.report.close * announced / close
    size = abs(xp.log(ratio))

    def is_near(found: Array, expected: Array, tolerance: Array) -> Array:
        return (found * expected > 0) & (abs(xp.log(abs(found / expected))) < tolerance)

    expected = is_near(units, report.size, SAME_UNITS) | is_near(units, report.ordered, SAME_UNITS)
    expected |= is_near(units, live.account.ordered, SAME_UNITS)
    restated = is_near(units / ratio, report.size, size / 2) | is_near(units / ratio, report.ordered, size / 2)
    unannounced = is_split(ratio, "units") & ~is_split(announced, "units")
    return live.real & live.opened & unannounced & restated & ~expected


def reasons_to_doubt(xp: ModuleType, before: Doubts, last: Array, prices: Array, split: Array) -> Array:
    """Judge one time's `prices` [I, 4] against the `last` closes that were believed, and give a reason or 0 for each.

    `split` is 1 where `shows_a_split`, 0 where a report shows none, and NaN with no report. An instrument with no bar
    keeps its reason.
    """
    close, jumped = prices[:, CLOSE], xp.any(is_jump(prices, last[:, None]), axis=1)
    wide_again = (before.reason == JUMPED) & ~is_jump(before.close, last) & ~is_jump(close, last)
    reason = xp.where(jumped & ~confirms_jump(last, before.close, close) & ~wide_again, JUMPED, xp.zeros_like(close))
    reason = xp.where((split == 1) | (xp.isnan(split) & (before.reason == SPLIT)), SPLIT, reason)
    return xp.where(xp.isnan(close), before.reason, xp.where(before.confirmed, xp.zeros_like(close), reason))


def explain(reason: float, symbol: str, time: str, prices: list[float], last: float) -> str:
    """Say why a bar is doubted, and how to go on."""
    opening = f"The bar{of_symbol(symbol)} at {time} is doubted, so it gets no order. Leave resting exits as they are."
    if reason == HELD_UP:
        return f"{opening} The account's first report may value another symbol at a doubted price. The next will do."
    if reason == SPLIT:
        return (
            f"{opening} The account's units have changed unasked, by about the inverse of the price, as after a split. "
            f"To carry the account over, {CARRY_OVER}. If there was no split, give the bar again with {CONFIRM}."
        )
    at = CLOSE if is_jump(prices[CLOSE], last) else max(range(len(PRICES)), key=lambda n: is_jump(prices[n], last))
    return (
        f"{opening} Its {PRICES[at]} is {prices[at]:g}, after a close of {last:g}. If the move is real, the next bar "
        f"will confirm it, or give this one again with {CONFIRM}. If that is a split, {CARRY_OVER}."
    )
