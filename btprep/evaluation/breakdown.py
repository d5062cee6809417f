"""Breaks a result down bar by bar, in fractions of each bar's starting equity, for statistics and verdicts.

Random timing, one of the baselines, is the agent's own positions shifted in time. It has the same turnover, exposure
and holding periods as the agent, but knows nothing of the prices.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.evaluation.record import BacktestRecord
from btprep.market.state import EQUITY_FLOOR, ORDER_TYPES

MAX_DRAWS, MIN_DRAWS = 199, 19
BARS_IN_ALL_DRAWS = 4_000_000  # long tests get fewer draws, so that none takes long


class BarPiece(NamedTuple):
    """One asset over one part of each bar: from the last close to the open, or from the open or a fill to the close."""

    rows: np.ndarray  # [N] bool: the bars that the asset has
    weights: np.ndarray  # the exposure on those bars, fixed before the move
    moves: np.ndarray  # the change in price, as a fraction of the last close, in the account's money
    long: np.ndarray  # bool: whether the position is a long. A fill that reduces one has a weight of the other sign.


class Breakdown(NamedTuple):
    """The parts of each bar's return, [N], after the first bar: return = sum(weights * moves) - costs + other."""

    pieces: list[BarPiece]
    costs: np.ndarray  # less any interest on cash
    other: np.ndarray  # what no move of a price explains, such as the return of a delisting
    fees: np.ndarray  # the part of the costs that is commission
    traded: np.ndarray
    exposure: np.ndarray  # gross: longs plus shorts
    net_exposure: np.ndarray
    risk_free: np.ndarray


def break_down(result: BacktestRecord) -> Breakdown:
    """Split each bar's return into the moves of the assets that were held, and the costs."""
    equity, opens, closes = result.frame["equity"].to_numpy(), result.opens.to_numpy(), result.closes.ffill().to_numpy()
    basis = np.where(equity > 0, equity, EQUITY_FLOOR * result.market.cash)  # what the exposures are fractions of
    units = result.exposures.to_numpy() * basis[:, None] / closes  # money for each point of the adjusted price
    # The holding at the open must not depend on the rest of the bar, so later fills get pieces of their own.
    later = list(_later_fills(result))
    from_open = units - sum(size for size, _ in later)
    from_open[abs(from_open) < 1e-9 * abs(units)] = 0
    within, held = [(from_open, closes - opens, from_open)], from_open
    for size, quote in later:
        undone = np.where(held * size < 0, np.sign(size) * np.minimum(abs(size), abs(held)), 0)
        for part, side in [(undone, held), (size - undone, size)]:
            within.append((part, np.where(abs(part) > 1e-9 * abs(size), closes - quote, 0), side))
        held = held + size
    # Nor may it depend on the bar's exchange rate. A future's gain is converted at that, and a stock's whole value.
    rate, is_stock = _fx_change(result), ~result.closes.columns.isin(result.futures)
    gap = rate * (opens[1:] - closes[:-1]) + is_stock * (rate - 1) * closes[:-1]
    parts = [(units[:-1], gap, units[:-1]), *((x[1:] / rate, rate * move[1:], side[1:]) for x, move, side in within)]
    pieces = [piece for asset in range(units.shape[1]) for piece in _pieces(equity, opens, closes, parts, asset)]

    def of_equity(money: np.ndarray) -> np.ndarray:
        return fraction_of(money, equity[:-1])

    costs, values = of_equity(result.costs.to_numpy()[1:].sum(axis=1)), parts[1][0] * closes[:-1]
    traded = result.trades["value"].groupby(level=0).sum().reindex(result.frame.index, fill_value=0)
    return Breakdown(
        pieces=pieces,
        costs=costs,
        other=returns_of(equity) + costs - _gains(pieces, len(costs)),
        fees=of_equity(result.costs["fee"].to_numpy()[1:]),
        traded=of_equity(traded.to_numpy()[1:]),
        exposure=of_equity(np.nansum(np.abs(values), axis=1)),
        net_exposure=of_equity(np.nansum(values, axis=1)),
        risk_free=risk_free_returns(result),
    )


def risk_free_returns(result: BacktestRecord) -> np.ndarray:
    """Return what cash earned over each bar after the first, [N], which is 0 if the market has no `cash_rate`."""
    times = result.frame.index[1:]
    return result.risk_free.reindex(times, fill_value=0.0).to_numpy() if len(result.risk_free) else np.zeros(len(times))


def cash_growth(result: BacktestRecord) -> np.ndarray:
    """Return the equity, [N + 1], of an account that starts at 1 and never trades."""
    return np.cumprod(np.r_[1, 1 + risk_free_returns(result)])


def exposures_over_time(result: BacktestRecord) -> pd.DataFrame:
    """Return the `gross` and `net` exposure at each close, except that of ruin, where the ratio means nothing."""
    held = result.exposures[result.frame.index != result.ruined_at]
    return pd.DataFrame({"gross": held.abs().sum(axis=1), "net": held.sum(axis=1)})


def units_bought_and_held(cash: float, closes: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return buy-and-hold's units, [N, A]. Each asset with a bar gets equal cash, ordered at its first close."""
    first_close = np.take_along_axis(closes, np.argmax(present, axis=0)[None], axis=0)
    each = cash / max(int(present.any(axis=0).sum()), 1)
    return np.where(np.cumsum(present, axis=0) > 1, each / first_close, 0)


def returns_of(equity: np.ndarray) -> np.ndarray:
    """Return an equity curve's simple returns, [N + 1] -> [N]. They are 0 once nothing is left."""
    return fraction_of(np.diff(equity), equity[:-1])


def _fx_change(result: BacktestRecord) -> np.ndarray | float:
    """Return each asset's exchange rate divided by the last bar's, [N, A], or 1 if there is no rate."""
    values = result.point_values.to_numpy()
    return np.divide(values[1:], values[:-1], out=np.ones_like(values[1:]), where=values[:-1] > 0) if len(values) else 1


def _later_fills(result: BacktestRecord) -> Iterator[np.ndarray]:
    """Yield the units and the quotes, [2, N, A], of each type of order that fills after the open, in their turn.

    Both are converted from traded prices to adjusted prices, to match the opens and closes.
    """
    trades, closes = result.trades, result.closes.to_numpy()
    for kind in ORDER_TYPES[1:] if "order" in trades else ():
        if len(fills := trades[trades["order"] == kind]):
            assets = result.closes.columns.get_indexer(fills["symbol"]) if "symbol" in fills else 0
            at, table = (result.frame.index.get_indexer(fills.index), assets), np.zeros((2, *closes.shape))
            scale = result.traded_closes.to_numpy()[at] / closes[at] if len(result.traded_closes) else 1
            size = np.sign(fills["size"]) * fraction_of(fills["value"].to_numpy(), fills["price"].to_numpy())
            table[0][at], table[1][at] = size * scale, fills["quote"] / scale
            yield table


def _pieces(
    equity: np.ndarray, opens: np.ndarray, closes: np.ndarray, parts: Sequence[tuple[np.ndarray, ...]], asset: int
) -> Iterator[BarPiece]:
    """Yield one asset's pieces. Each of the `parts` is the units, the price change and the side held, [N, A]."""
    rows = np.isfinite(opens[1:, asset] + closes[:-1, asset])
    last, start = closes[:-1, asset][rows], equity[:-1][rows]
    for held, change, side in ((x[rows, asset] for x in part) for part in parts):
        if change.any():
            yield BarPiece(rows, fraction_of(held * last, start), change / last, side > 0)


def fraction_of(money: np.ndarray, equity: np.ndarray) -> np.ndarray:
    """Return money / equity, or 0 where the equity is not positive."""
    return np.divide(money, equity, out=np.zeros(len(equity)), where=equity > 0)


def shifted(bars: Breakdown, fraction: float) -> Breakdown:
    """Shift the positions later by a fraction of the test, wrapping round within each asset's own bars."""

    def roll(x: np.ndarray) -> np.ndarray:
        return np.roll(x, int(fraction * len(x)))

    pieces, cash = [piece._replace(weights=roll(piece.weights)) for piece in bars.pieces], bars.risk_free
    activity = {name: roll(getattr(bars, name)) for name in ("other", "fees", "traded", "exposure", "net_exposure")}
    return bars._replace(pieces=pieces, costs=roll(bars.costs + cash) - cash, **activity)  # cash's rate keeps its dates


def random_timings(bars: Breakdown) -> Iterator[Breakdown]:
    """Yield shifts of the positions, one from each equal part of the test so that few suffice. The seed is fixed."""
    count = np.clip(BARS_IN_ALL_DRAWS // max(len(bars.costs), 1), MIN_DRAWS, MAX_DRAWS)
    for fraction in (np.arange(count) + np.random.default_rng(0).random(count)) / count:
        yield shifted(bars, fraction)


def growth_of(bars: Breakdown) -> np.ndarray:
    """Return the equity, [N + 1], of an account that starts at 1 and cannot fall below 0."""
    return np.r_[1, np.cumprod(np.maximum(1 + _gains(bars.pieces, len(bars.costs)) - bars.costs + bars.other, 0))]


def _gains(pieces: Sequence[BarPiece], bars: int) -> np.ndarray:
    gains = np.zeros(bars)
    for piece in pieces:
        gains[piece.rows] += piece.weights * piece.moves
    return gains


def untimed_gain(bars: Breakdown) -> float:
    """Return the sum of returns, before costs, from holding each asset's mean exposure throughout.

    That is also the mean over all random timings.
    """
    return sum(piece.weights.mean() * piece.moves.sum() for piece in bars.pieces)


def lead_by_bar(bars: Breakdown) -> np.ndarray:
    """Return what each bar adds to the lead over random timing: a sum whose mean is exactly 0 where there is no edge.

    The gain over `untimed_gain` will not do, as it sets each exposure against the moves that it was chosen from. That
    flatters whatever buys after falls, and wrongs whatever follows a slow trend. So each move is set only against later
    ones: lead = sum(u[n] * (r[n] - mean(r[n:]))), where u is the exposure less its usual level so far. Collected by
    move, that is sum(z * r), where z[n] is known before r[n] and sum(z) = 0, so that no steady drift counts.
    """
    lead = np.zeros(len(bars.costs))
    for rows, weights, moves, _ in bars.pieces:
        unusual = weights - _expected_exposure(weights)
        lead[rows] += (unusual - np.cumsum(unusual / np.arange(len(moves), 0, -1))) * (moves - moves.mean())
    return lead


def _expected_exposure(weights: np.ndarray) -> np.ndarray:
    """Return the mean exposure so far, shrunk towards 0 where it is small beside the exposure's swings.

    Taking off a steady tilt removes noise. But a slow rule that goes both ways has a mean that is itself timing.
    """
    counts = np.arange(1, len(weights) + 1)
    mean, square = np.cumsum(weights) / counts, np.cumsum(weights**2) / counts
    return mean * np.minimum(fraction_of(2 * mean**2, square), 1)
