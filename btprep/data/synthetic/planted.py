"""Markets with a faint edge and heavy tails, each with the true expected return.

Their `strength` is about that return's standard deviation, as a fraction of `volatility`.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from btprep.data.synthetic.paths import autoregressive, bars_from_returns, check_assets, check_sizes
from btprep.errors import ConfigError


class Planted(NamedTuple):
    """Bars with a known edge, and the truth about it.

    Attributes:
        bars: a DataFrame, or for several assets `{symbol: DataFrame}`.
        expected: at each close, the mean of the next bar's return given all the bars so far, which is the most that any
            strategy can know. For several assets it has a column for each symbol.

    Example:
        bars, expected = bp.synthetic.trend(10_000)
    """

    bars: Any
    expected: pd.Series | pd.DataFrame


def trend(
    bars: int = 50_000,
    *,
    half_life: float = 60,
    strength: float = 0.03,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars whose returns persist: the next one's mean follows a moving average of those before.

    Args:
        bars: how many bars to make.
        half_life: the half-life of that moving average, in bars.
        strength: about the standard deviation of the expected return, as a fraction of `volatility`.
        volatility: the standard deviation of each bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    check_sizes(bars, half_life=half_life, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    return _planted(rng, *_with_feedback(_shocks(rng, bars), half_life, np.full(bars, strength)), volatility, price)


def reversal(
    bars: int = 50_000,
    *,
    half_life: float = 16,
    strength: float = 0.07,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars whose returns are given back, fast enough that fees take much of the gain.

    Args:
        bars: how many bars to make.
        half_life: the half-life of the moving average of returns that is given back, in bars.
        strength: about the standard deviation of the expected return, as a fraction of `volatility`.
        volatility: the standard deviation of each bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    return trend(bars, half_life=half_life, strength=-strength, volatility=volatility, price=price, seed=seed)


def factor(
    bars: int = 50_000,
    *,
    half_life: float = 24,
    strength: float = 0.04,
    columns: int = 12,
    useful: int = 7,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars with extra `columns`, "x0" and on. Number `useful` predicts the return, and the rest look the same.

    Args:
        bars: how many bars to make.
        half_life: the bars in which a column loses half of its memory.
        strength: about the standard deviation of the expected return, as a fraction of `volatility`.
        columns: how many extra columns there are.
        useful: the number, from 0, of the one that predicts.
        volatility: the standard deviation of each bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    check_sizes(bars, half_life=half_life, volatility=volatility, price=price)
    if not 0 <= useful < columns:
        raise ConfigError(f"useful is {useful}, but the {columns} columns are numbered from 0. Choose one of them.")
    rng = np.random.default_rng(seed)
    extra = {f"x{n}": _ar1_from_zero(x, half_life) for n, x in enumerate(rng.standard_normal((bars, columns)).T)}
    return _exogenous(rng, strength * extra[f"x{useful}"], volatility, price, **extra)


def regime(
    bars: int = 50_000,
    *,
    half_life: float = 24,
    strength: float = 0.055,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars whose returns persist while the slow column "state" is positive, and revert while it is negative.

    Args:
        bars: how many bars to make.
        half_life: the half-life of the moving average of returns that persists or reverts, in bars.
        strength: about the standard deviation of the expected return, as a fraction of `volatility`.
        volatility: the standard deviation of each bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    check_sizes(bars, half_life=half_life, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    state = _ar1_from_zero(rng.standard_normal(bars), half_life=200)
    returns, expected = _with_feedback(_shocks(rng, bars), half_life, strength * np.tanh(2 * state))
    return _planted(rng, returns, expected, volatility, price, state=state)


def nothing(bars: int = 50_000, *, volatility: float = 0.005, price: float = 100.0, seed: int = 0) -> Planted:
    """Make bars with clustered volatility and no edge. Whatever trades them loses its fees.

    Args:
        bars: how many bars to make.
        volatility: the standard deviation of each bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    check_sizes(bars, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    scale = volatility * np.exp(0.4 * _ar1_from_zero(rng.standard_normal(bars), half_life=100) - 0.16)
    return _planted(rng, _shocks(rng, bars), np.zeros(bars), scale, price)


def zigzag(
    bars: int = 50_000,
    *,
    duration: int = 12,
    strength: float = 0.1,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars that drift up for `duration` bars after three that zigzag, and down after three that run one way.

    A shape and its mirror image have the same effect, so no linear function of past returns sees it.

    Args:
        bars: how many bars to make.
        duration: the bars for which a shape has its effect.
        strength: about the standard deviation of the expected return, as a fraction of `volatility`.
        volatility: the standard deviation of each bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    check_sizes(bars, duration=duration, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    returns, expected, signs, shapes = [], [0.0], deque([0] * 3, 3), deque[float](maxlen=duration)
    for shock in _shocks(rng, bars).tolist():
        returns.append(expected[-1] + shock)
        signs.append(1 if returns[-1] > 0 else -1)
        shapes.append(-signs[1] * (signs[0] + signs[2]) / 2)
        expected.append(strength * sum(shapes) / duration**0.5)
    return _planted(rng, np.array(returns), np.array(expected[1:]), volatility, price)


def order_flow(
    bars: int = 50_000,
    *,
    period: float = 48,
    strength: float = 0.05,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars with a column "flow" of white noise, whose average `ema(flow, period)` predicts the return.

    Args:
        bars: how many bars to make.
        period: the period of the average that predicts, in bars.
        strength: about the standard deviation of the expected return, as a fraction of `volatility`.
        volatility: the standard deviation of each bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    check_sizes(bars, **{"period - 1": period - 1}, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    flow = rng.standard_normal(bars)
    return _exogenous(rng, strength * autoregressive(flow, (period - 1) / (period + 1)), volatility, price, flow=flow)


def relative_value(
    bars: int = 5_000,
    *,
    assets: int = 20,
    half_life: float = 10,
    strength: float = 0.03,
    volatility: float = 0.015,
    market_volatility: float = 0.015,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make daily bars of `assets` symbols, "s0" and on, each with a common market's moves and its own.

    The market cannot be predicted. But what an asset has gained on the others is partly given back, or with a negative
    `strength` carries on, so the expected returns add up to 0 and the edge is a neutral portfolio's.

    Args:
        bars: how many bars to make of each asset.
        assets: how many assets there are.
        half_life: the half-life of the moving average of an asset's gains on the others, in bars.
        strength: about the standard deviation of the expected return, as a fraction of `volatility`.
        volatility: the standard deviation of an asset's own return for a bar.
        market_volatility: the standard deviation of the market's return for a bar.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: `{symbol: bars}`, and the true expected returns with a column for each symbol.
    """
    check_sizes(bars, half_life=half_life, volatility=volatility, market_volatility=market_volatility, price=price)
    check_assets(assets, bars, fewest=2)
    rng, strengths = np.random.default_rng(seed), np.full(bars, -strength)
    shocks = _shocks(rng, (assets, bars))
    common = shocks.mean(axis=0) + _shocks(rng, bars) * market_volatility / volatility
    times, frames, means = pd.bdate_range("2000-01-03", periods=bars, name="time"), {}, {}
    for number, relative in enumerate(shocks - shocks.mean(axis=0)):
        returns, expected = _with_feedback(relative, half_life, strengths)
        own = _planted(rng, common + returns, expected, volatility, price)
        frames[f"s{number}"], means[f"s{number}"] = own.bars.set_axis(times), own.expected.to_numpy()
    return Planted(frames, pd.DataFrame(means, times))


def _shocks(rng: np.random.Generator, bars: int | tuple[int, int]) -> np.ndarray:
    """Draw from Student's t with 5 degrees of freedom, scaled to unit variance."""
    return rng.standard_t(5, bars) * 0.6**0.5


def _ar1_from_zero(shocks: np.ndarray, half_life: float) -> np.ndarray:
    """Return an AR(1) series that starts from 0, and whose variance tends to that of the `shocks`."""
    return autoregressive(np.r_[0, shocks], 0.5 ** (1 / half_life))[1:]


def _with_feedback(shocks: np.ndarray, half_life: float, strengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return returns whose mean is strength * their own standardised moving average, and that mean at each close."""
    keep = 0.5 ** (1 / half_life)
    gain, level, returns, expected = (1 - keep**2) ** 0.5, 0.0, [], [0.0]
    if not (strongest := strengths.max()) < (limit := (1 - keep) / gain):
        raise ConfigError(
            f"strength is {strongest:.3g}, but with half_life={half_life} returns feed on themselves without bound "
            f"from {limit:.3g} on. Lower one of the two."
        )
    for shock, strength in zip(shocks.tolist(), strengths.tolist(), strict=True):
        returns.append(expected[-1] + shock)
        level = keep * level + gain * returns[-1]
        expected.append(strength * level)
    return np.array(returns), np.array(expected[1:])


def _exogenous(
    rng: np.random.Generator, expected: np.ndarray, volatility: float, price: float, **columns: np.ndarray
) -> Planted:
    """Make hourly bars whose `expected` returns, in units of `volatility`, owe nothing to earlier returns."""
    returns = np.r_[0, expected[:-1]] + _shocks(rng, len(expected))
    return _planted(rng, returns, expected, volatility, price, **columns)


def _planted(
    rng: np.random.Generator,
    returns: np.ndarray,
    expected: np.ndarray,
    volatility: float | np.ndarray,
    price: float,
    **columns: np.ndarray,
) -> Planted:
    """Make hourly bars, with wicks and volume, from simple returns in units of `volatility`."""
    if not (worst := (volatility * returns).min()) > -1:
        raise ConfigError(f"A bar returns {worst:.0%}, but a price must stay above 0. Lower the volatility.")
    bars = bars_from_returns(np.log1p(volatility * returns), price)
    wicks = np.exp(np.abs(rng.standard_normal((2, len(bars)))) * volatility * 0.4)
    volume = np.exp(rng.normal(6, 0.5, len(bars)))
    bars = bars.assign(high=bars["high"] * wicks[0], low=bars["low"] / wicks[1], volume=volume, **columns)
    bars.index = pd.date_range("2000-01-03", periods=len(bars), freq="h", name="time")
    return Planted(bars, pd.Series(volatility * expected, bars.index, name="expected"))
