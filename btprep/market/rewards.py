"""The reward for each bar. It is computed in NumPy after a rollout, so it may be the user's own function."""

from typing import NamedTuple

import numpy as np

from btprep.errors import ConfigError
from btprep.market.settings import Market
from btprep.market.state import Account, Ledger, first_leg, floored, total

MAX_SHARPE_STEP = 5.0  # after a quiet spell the variance is near 0, and the formula has no bound


class Outcome(NamedTuple):
    """The argument of a reward function: what some bars did to some accounts, net of costs.

    All the arrays have one shape, which the rewards must have too.

    Attributes:
        log_return: the logarithm of the equity after the bar over that before it.
        profit: the change in equity, as a fraction of the starting cash.
        drawdown: the fraction by which equity stands below its peak, after the bar.
        exposure: the targets held over the bar, long or short, summed over assets.
        turnover: the value traded, as a fraction of equity.

    Example:
        bp.Market(reward=lambda outcome: outcome.log_return - 1e-4 * outcome.turnover)
    """

    log_return: np.ndarray
    profit: np.ndarray
    drawdown: np.ndarray
    exposure: np.ndarray
    turnover: np.ndarray


def rewards(market: Market, before: Account, entry: Ledger) -> np.ndarray:
    """Return the reward for each account and bar: [..., A] -> [...]."""
    if not callable(market.reward):
        return named_reward(market, before, entry.after)[..., 0]
    outcome = _outcome(market, before, entry)
    return _checked(market.reward(outcome), outcome.log_return.shape)


def named_reward(market: Market, before: Account, after: Account) -> np.ndarray:
    """Return the built-in reward that the market names, in the shape of the equity."""
    match market.reward:
        case "profit":
            return (after.equity - before.equity) / market.cash
        case "differential_sharpe":
            return _differential_sharpe(after.last_return, before.mean_return, before.mean_square)
        case "drawdown":
            return after.last_return - market.drawdown_penalty * np.maximum(_drawdown(after) - _drawdown(before), 0)
        case _:
            return after.last_return


def _differential_sharpe(last: np.ndarray, mean: np.ndarray, square: np.ndarray) -> np.ndarray:
    """Return (B (R - A) - A (R^2 - B) / 2) / (B - A^2)^1.5, for running moments A and B (Moody and Saffell)."""
    change, scale = square * (last - mean) - mean * (last**2 - square) / 2, np.maximum(square - mean**2, 0) ** 1.5
    bounded = np.clip(change, -MAX_SHARPE_STEP * scale, MAX_SHARPE_STEP * scale)
    return np.divide(bounded, scale, out=np.zeros_like(scale), where=scale > 0)


def _drawdown(account: Account) -> np.ndarray:
    return 1 - account.equity / account.peak


def _outcome(market: Market, before: Account, entry: Ledger) -> Outcome:
    after = entry.after
    columns = (
        after.last_return.copy(),  # the user's function may change it in place
        (after.equity - before.equity) / market.cash,
        _drawdown(after),
        total(np, abs(first_leg(market, after.target))),
        entry.turnover / floored(np, market, before.equity),
    )
    return Outcome(*(column[..., 0] for column in columns))


def _checked(given: object, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(given)
    if values.shape != shape or values.dtype.kind not in "biuf":
        raise ConfigError(
            f"The reward function was given arrays of shape {list(shape)}, and must return numbers of that shape, but "
            f"it returned {values.dtype} {list(values.shape)}. Work on whole arrays, with np.where in place of if."
        )
    if len(not_finite := values[~np.isfinite(values)]):
        raise ConfigError(f"The reward function returned {not_finite[0]}. Every reward must be finite.")
    return values.astype(np.float64)
