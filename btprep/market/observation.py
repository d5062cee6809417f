"""The account features that a policy observes. They do not depend on the scale of prices, volatility or cash.

All are bounded, because a backtest runs for longer than any episode that the policy was trained on.
"""

from types import ModuleType
from typing import Literal, get_args

from btprep.market.orders import exposure
from btprep.market.settings import Market
from btprep.market.sizing import unit_target
from btprep.market.state import Account, Array, Bar, count_assets, first_leg, floored, per_position, total

AccountSeries = Literal["position", "exposure", "unrealised", "realised", "drawdown", "bars_held"]
ACCOUNT_SERIES: tuple[AccountSeries, ...] = get_args(AccountSeries)

BOUND = 4.0
MIN_VOLATILITY = 1e-9  # volatility is a return, so this guard is relative to the price


def observe(xp: ModuleType, market: Market, account: Account, bar: Bar, volatility: Array) -> Array:
    """Return each position's last net return, followed by each of `ACCOUNT_SERIES`: [B, P, 7].

    A profit or loss is divided by the usual move over the same time, `volatility * sqrt(bars)`. `volatility` is [B, P].
    """
    equity, unit = floored(xp, market, account.equity), unit_target(market, count_assets(bar.close))
    volatility = xp.maximum(volatility, MIN_VOLATILITY)
    target, bars_held = first_leg(market, account.unsized), first_leg(market, account.bars_held)
    open_profit = per_position(market, bar.value(account.size, bar.close - account.entry))
    over_bar = volatility * market.leverage
    over_trade, over_episode = volatility * unit * xp.sqrt(bars_held + 1), over_bar * xp.sqrt(account.age + 1)
    series = {
        "position": target / unit,
        "exposure": exposure(xp, market, account, bar) / unit,
        "unrealised": open_profit / equity / over_trade,
        "realised": (account.equity - total(xp, open_profit) - market.cash) / market.cash / over_episode,
        "drawdown": (1 - equity / account.peak) / over_episode,
        "bars_held": bars_held / (bars_held + 32),
    }
    seen = xp.stack([account.last_return / over_bar, *(series[name] for name in ACCOUNT_SERIES)], axis=-1)
    return BOUND * _tanh(xp, seen / BOUND)


def _tanh(xp: ModuleType, x: Array) -> Array:
    """Compute tanh. TensorFlow's float64 tanh leaks every graph that uses it."""
    less_one = xp.expm1(-2 * abs(x))
    return xp.sign(x) * -less_one / (less_one + 2)
