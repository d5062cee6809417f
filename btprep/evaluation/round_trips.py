"""A backtest as round trips, each from opening a position to leaving it, and what traders read from them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.market import Market
from btprep.market.accounts import first_leg
from btprep.market.broker import fee_for, worth
from btprep.market.exits import hit_at_close
from btprep.market.state import OWN_ORDERS, Account, Bar, Costs, Fills, order_types


class History(NamedTuple):
    """One account on each of N bars: [N, A]."""

    times: pd.DatetimeIndex
    symbols: list[str]
    bars: Bar
    before: Account  # at the last close
    after: Account  # at this one
    fills: Fills
    costs: Costs


class Executions(NamedTuple):
    """Every fill, asset by asset and in order of time: [F]."""

    asset: np.ndarray
    row: np.ndarray
    kind: np.ndarray  # the type of its order
    before: np.ndarray  # units held
    after: np.ndarray
    price: np.ndarray
    unit_cost: np.ndarray  # the commission and spread on each unit


def round_trips(market: Market, history: History) -> pd.DataFrame:
    """A row for each, in the order of their entries. See `Result.round_trips`.

    A pair's is the spread's: its times and prices are those of its first leg, and its profit is that of both.
    """
    x, bars, times = _executions(market, history), history.bars, history.times
    crosses = x.before * x.after <= 0
    starts, ends = crosses & (x.after != 0), crosses & (x.before != 0)
    kept = np.where(crosses, 0, np.minimum(abs(x.before), abs(x.after)))
    added, taken = abs(x.after) - kept, abs(x.before) - kept  # a reversal does both, to two round trips
    asset, side, first, trip = x.asset[starts], np.sign(x.after[starts]), x.row[starts], np.cumsum(starts) - 1

    def summed(units: np.ndarray, each: np.ndarray | float, owner: np.ndarray) -> np.ndarray:
        return np.bincount(owner[units > 0], (units * each)[units > 0], len(asset))

    def at_exit(values: np.ndarray, if_open: object) -> np.ndarray:
        whole = np.full(len(asset), if_open, values.dtype)
        whole[(trip - starts)[ends]] = values[ends]
        return whole

    last, reasons = at_exit(x.row, len(times) - 1), at_exit(_reasons(market, history, x), "open")
    units, unsold = summed(added, 1, trip), np.where(reasons == "open", abs(history.after.size[-1, asset]), 0)
    entry = summed(added, x.price, trip) / units
    exit_ = (summed(taken, x.price, trip - starts) + unsold * bars.close[-1, asset]) / units
    carrying = np.cumsum(history.costs.interest + history.costs.funding, axis=0)
    paid = summed(added, x.unit_cost, trip) + summed(taken, x.unit_cost, trip - starts)
    profit = worth(market, side * units, exit_ - entry) - paid - (carrying[last, asset] - carrying[first, asset])

    held = first + (x.kind[starts] != "market"), last + (reasons == "open")  # the bars that it was held all through
    low, high = _extremes(bars, asset, *held, prices=[entry, exit_, x.price[starts], at_exit(x.price, np.nan)])
    best, worst = np.sort([side * (low / entry - 1), side * (high / entry - 1)], axis=0)[::-1] + 0.0
    table = pd.DataFrame(
        {"side": side.astype(int), "entry_time": times[first], "exit_time": times[last]}
        | {"entry_price": entry, "exit_price": exit_, "bars": last - first, "profit": profit}
        | {"best": best, "worst": worst, "exit": pd.array(reasons, "str")}
        | ({"symbol": np.array(history.symbols)[asset]} if market.portfolio else {})
    )
    table = _with_second_leg(table[asset == 0], table[asset == 1]) if market.pair and 0 in asset else table
    return table.sort_values("entry_time", kind="stable", ignore_index=True)


def trade_statistics(trips: pd.DataFrame) -> pd.DataFrame:
    """A row for each figure, and a column each for all the round trips, the longs and the shorts."""

    def figures(some: pd.DataFrame) -> dict[str, float]:
        profit = some["profit"]
        wins, losses = profit[profit > 0], profit[profit < 0]
        return {
            "count": len(some),
            "win_rate": (profit > 0).mean(),
            "profit_factor": wins.sum() / -losses.sum() if len(losses) else np.inf if len(wins) else np.nan,
            "mean_win": wins.mean(),
            "mean_loss": losses.mean(),
            "expectancy": profit.mean(),
            "profit": profit.sum(),
            "mean_bars": some["bars"].mean(),
        }

    trips = trips.reindex(columns=["side", "profit", "bars"]).astype(float)  # those saved by an old sweep have none
    parts = {"all": trips, "long": trips[trips["side"] > 0], "short": trips[trips["side"] < 0]}
    return pd.DataFrame({name: figures(some) for name, some in parts.items()})


def _executions(market: Market, history: History) -> Executions:
    kinds, bars, fills = order_types(market), history.bars, history.fills
    exits = sum((fills[kind].size for kind in kinds if kind in market.exits), np.zeros_like(history.after.size))
    between = np.where(exits != 0, -exits, history.after.size)  # after the strategy's order, and before any exit

    def table(kind: str) -> list[np.ndarray]:
        fill, held = fills[kind], (between, exits + between) if kind in market.exits else (history.before.size, between)
        at = row, asset = fill.size.nonzero()
        cost = fee_for(market, kind, fill, bars)[at] / abs(fill.size[at]) + worth(market, 0.5, bars.spread[at])
        return [asset, row, np.full(len(row), kind, object), held[0][at], held[1][at], fill.price[at], cost]

    found = Executions(*map(np.concatenate, zip(*map(table, kinds), strict=True)))
    order = np.lexsort([found.row, found.asset])
    return Executions(*(column[order] for column in found))


def _reasons(market: Market, history: History, x: Executions) -> np.ndarray:
    """What led to each fill: its own resting order, a rule that acted at the close before it, or else the target."""
    account, at = history.before, (x.row, x.asset // market.legs)
    last = np.maximum(np.arange(len(history.times)) - 1, 0)
    hits = {} if market.intrabar else hit_at_close(np, market, account, history.bars.close[last])
    rules = {"hours": ~first_leg(market, history.bars.in_hours)[last], **dict(reversed(hits.items()))}
    reasons = np.full(len(x.row), "target", object)
    for name, acted in rules.items():
        reasons[acted[at]] = name
    reasons[account.halted[x.row, 0]] = "limit"
    return np.where(np.isin(x.kind, OWN_ORDERS), reasons, x.kind)


def _extremes(
    bars: Bar, asset: np.ndarray, start: np.ndarray, stop: np.ndarray, prices: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """For each round trip, the lowest and highest of its `prices` and of its asset's bars from `start` to `stop`."""
    edges = (len(bars.low) * asset + np.array([start, stop])).T.ravel()

    def extreme(pick: np.ufunc, values: np.ndarray) -> np.ndarray:
        within = pick.reduceat(np.append(values.T, np.nan), edges)[::2]
        return pick.reduce([np.where(start < stop, within, np.nan), *prices])

    return extreme(np.fmin, bars.low), extreme(np.fmax, bars.high)


def _with_second_leg(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Each round trip of the second leg adds its profit to that of the first which began nearest to it."""
    nearest = pd.Index(first["entry_time"]).get_indexer(second["entry_time"], method="nearest")
    return first.assign(profit=first["profit"] + np.bincount(nearest, second["profit"], len(first)))
