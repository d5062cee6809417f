"""A result bar by bar, in shares of the equity that each bar began with. Statistics and verdicts start from this.

Random timing is the same positions, moved in time. It trades as much and holds as much as the agent, for as long at a
time, but knows nothing of the prices.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from btprep.evaluation.record import BacktestRecord
from btprep.market.state import EQUITY_FLOOR

MOST_DRAWS, FEWEST_DRAWS = 199, 19
BARS_IN_ALL_DRAWS = 4_000_000  # long tests get fewer draws, so that none takes long


class Leg(NamedTuple):
    """One asset over one part of each bar: the last close to the open, or the open or a later fill to the close."""

    rows: np.ndarray  # [N] bool: the bars that the asset has
    weights: np.ndarray  # on those bars, the exposure, which was settled before the move
    moves: np.ndarray  # and the change in price, as a share of the last close
    long: np.ndarray  # bool: whether the position is a long. A fill that reduces one has a weight of the other sign.


class Breakdown(NamedTuple):
    """Arrays are [N], for the N bars after the first decision. A bar's return is sum(weights * moves) - costs."""

    legs: list[Leg]
    costs: np.ndarray
    fees: np.ndarray  # the part of the costs that is commission
    traded: np.ndarray
    exposure: np.ndarray  # longs and shorts both count


def break_down(result: BacktestRecord) -> Breakdown:
    equity, values = result.frame["equity"].to_numpy(), result.trades["value"]
    traded = values.groupby(level=0).sum().reindex(result.frame.index, fill_value=0)
    opens, closes = result.opens.to_numpy(), result.closes.ffill().to_numpy()
    basis = np.where(equity > 0, equity, EQUITY_FLOOR * result.market.cash)  # what the exposures are shares of
    units = result.exposures.to_numpy() * basis[:, None] / closes
    # What is held from the open must not depend on what the bar went on to do, so later fills are legs of their own.
    later = list(_resting_fills(result))
    from_open = units - sum(size for size, _ in later)
    from_open[abs(from_open) < 1e-9 * abs(units)] = 0
    parts = [(units[:-1], opens[1:] - closes[:-1], units[:-1]), (from_open[1:], (closes - opens)[1:], from_open[1:])]
    held = from_open
    for size, quote in later:
        undone = np.where(held * size < 0, np.sign(size) * np.minimum(abs(size), abs(held)), 0)
        for part, side in [(undone, held), (size - undone, size)]:
            parts.append((part[1:], np.where(abs(part) > 1e-9 * abs(size), closes - quote, 0)[1:], side[1:]))
        held = held + size
    return Breakdown(
        legs=[leg for asset in range(units.shape[1]) for leg in _legs(equity, opens, closes, parts, asset)],
        costs=share_of(result.costs.to_numpy()[1:].sum(axis=1), equity[:-1]),
        fees=share_of(result.costs["fee"].to_numpy()[1:], equity[:-1]),
        traded=share_of(traded.to_numpy()[1:], equity[:-1]),
        exposure=share_of(np.nansum(np.abs(from_open[1:] * closes[:-1]), axis=1), equity[:-1]),
    )


def units_bought_and_held(cash: float, closes: np.ndarray, present: np.ndarray) -> np.ndarray:
    """[N, A] at each close. An equal share of the cash goes into each asset, ordered at the close of its first bar."""
    first_close = np.take_along_axis(closes, np.argmax(present, axis=0)[None], axis=0)
    return np.where(np.cumsum(present, axis=0) > 1, cash / first_close / first_close.size, 0)


def returns_of(equity: np.ndarray) -> np.ndarray:
    """[N + 1] -> [N]. An account with nothing left has no further returns."""
    return share_of(np.diff(equity), equity[:-1])


def _resting_fills(result: BacktestRecord) -> Iterator[np.ndarray]:
    """For each type of resting order, limits first: the units traded and their quotes, [2, N, A]."""
    trades = result.trades
    for _, fills in trades[trades["order"] != "market"].groupby("order") if "order" in trades else ():
        table = np.zeros((2, *result.closes.shape))
        assets = result.closes.columns.get_indexer(fills["symbol"]) if "symbol" in fills else 0
        table[:, result.frame.index.get_indexer(fills.index), assets] = (
            np.sign(fills["size"]) * fills["value"] / fills["price"],
            fills["quote"],
        )
        yield table


def _legs(
    equity: np.ndarray, opens: np.ndarray, closes: np.ndarray, parts: Sequence[tuple[np.ndarray, ...]], asset: int
) -> Iterator[Leg]:
    """One asset's. Each of the `parts` is the units, the change in price and the side that is held, [N, A]."""
    rows = np.isfinite(opens[1:, asset] + closes[:-1, asset])
    last, start = closes[:-1, asset][rows], equity[:-1][rows]
    for held, change, side in ((x[rows, asset] for x in part) for part in parts):
        if change.any():
            yield Leg(rows, share_of(held * last, start), change / last, side > 0)


def share_of(money: np.ndarray, equity: np.ndarray) -> np.ndarray:
    return np.divide(money, equity, out=np.zeros(len(equity)), where=equity > 0)


def moved(bars: Breakdown, share: float) -> Breakdown:
    """The positions made later by a share of the test's length. Each asset's stay within the bars that it has."""

    def roll(x: np.ndarray) -> np.ndarray:
        return np.roll(x, int(share * len(x)))

    legs = [leg._replace(weights=roll(leg.weights)) for leg in bars.legs]
    return Breakdown(legs, *map(roll, (bars.costs, bars.fees, bars.traded, bars.exposure)))


def random_timings(bars: Breakdown) -> Iterator[Breakdown]:
    """The same draws every time: one from each equal part of the test, so that few are enough."""
    count = np.clip(BARS_IN_ALL_DRAWS // max(len(bars.costs), 1), FEWEST_DRAWS, MOST_DRAWS)
    for share in (np.arange(count) + np.random.default_rng(0).random(count)) / count:
        yield moved(bars, share)


def growth_of(bars: Breakdown) -> np.ndarray:
    """The equity, [N + 1], of an account that starts at 1 and can lose no more than that."""
    factors = 1 - bars.costs
    for leg in bars.legs:
        factors[leg.rows] += leg.weights * leg.moves
    return np.r_[1, np.cumprod(np.maximum(factors, 0))]


def untimed_gain(bars: Breakdown) -> float:
    """Return the sum of returns, before costs, from holding each asset's mean exposure throughout.

    That is also the mean over all random timings.
    """
    return sum(leg.weights.mean() * leg.moves.sum() for leg in bars.legs)


def lead_by_bar(bars: Breakdown) -> np.ndarray:
    """Return what each bar adds to the lead over random timing: a sum whose mean is exactly 0 where there is no edge.

    The gain over `untimed_gain` will not do, as it sets each exposure against the moves that it was chosen from. That
    flatters whatever buys after falls, and wrongs whatever follows a slow trend. So each move is set only against later
    ones: lead = sum(u[n] * (r[n] - mean(r[n:]))), where u is the exposure less its usual level so far. Collected by
    move, that is sum(z * r), where z[n] is known before r[n] and sum(z) = 0, so that no steady drift counts.
    """
    lead = np.zeros(len(bars.costs))
    for rows, weights, moves, _ in bars.legs:
        unusual = weights - _usual_exposure(weights)
        lead[rows] += (unusual - np.cumsum(unusual / np.arange(len(moves), 0, -1))) * (moves - moves.mean())
    return lead


def _usual_exposure(weights: np.ndarray) -> np.ndarray:
    """Return the mean exposure so far, shrunk towards 0 where it is small beside the exposure's swings.

    Taking off a steady tilt removes noise. But a slow rule that goes both ways has a mean that is itself timing.
    """
    counts = np.arange(1, len(weights) + 1)
    mean, square = np.cumsum(weights) / counts, np.cumsum(weights**2) / counts
    return mean * np.minimum(share_of(2 * mean**2, square), 1)
