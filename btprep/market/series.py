"""What a policy sees of its account: series that mean the same at any price, volatility and starting cash.

All are bounded, because a backtest runs for longer than any episode that the policy was trained on.
"""

from types import ModuleType
from typing import Literal, get_args

from btprep.market.broker import Account, Array, floored, total
from btprep.market.settings import Market

AccountSeries = Literal["position", "exposure", "unrealised", "realised", "drawdown", "bars_held"]
ACCOUNT_SERIES: tuple[AccountSeries, ...] = get_args(AccountSeries)

BOUND = 4.0
LEAST_VOLATILITY = 1e-9  # volatility is a return, so this guard is relative to the price


def observe(xp: ModuleType, market: Market, account: Account, close: Array, volatility: Array) -> Array:
    """The last net return, then each of `ACCOUNT_SERIES`: [B, A, 7].

    A profit or loss is measured against the move that `volatility`, per bar, makes usual over the same time.
    """
    equity = floored(xp, market, account.equity)
    volatility = xp.maximum(volatility, LEAST_VOLATILITY)
    open_profit = account.size * (close - account.entry)
    over_trade, over_episode = (volatility * xp.sqrt(bars + 1) for bars in (account.bars_held, account.age))
    series = {
        "position": account.target,
        "exposure": account.size * close / equity,
        "unrealised": open_profit / equity / over_trade,
        "realised": (account.equity - total(xp, open_profit) - market.cash) / market.cash / over_episode,
        "drawdown": (1 - equity / account.peak) / over_episode,
        "bars_held": account.bars_held / (account.bars_held + 32),
    }
    seen = xp.stack([account.last_return / volatility, *(series[name] for name in ACCOUNT_SERIES)], axis=-1)
    return BOUND * xp.tanh(seen / BOUND)
