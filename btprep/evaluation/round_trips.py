"""Groups a backtest's fills into round trips, each from opening a position to closing it, and summarises them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.market import Market
from btprep.market.costs import CashInterest
from btprep.market.exits import hit_at_close
from btprep.market.state import HOLDING, ORDER_TYPES, OWN_ORDERS, Account, Bar, Charges, Fills, first_leg, rows_of


class History(NamedTuple):
    """One account's record over N bars. Arrays are [N, A]."""

    times: pd.DatetimeIndex
    symbols: list[str]
    bars: Bar
    before: Account  # at the last close
    after: Account  # at this close
    fills: Fills
    charges: Charges
    carried: np.ndarray  # the units that were brought into the bar, after any split or dividend
    transfers: np.ndarray  # the cash from a split, a dividend, a roll or a new fx rate
    targets: np.ndarray  # the targets chosen at this close
    positions: np.ndarray  # [N, P] the positions that the strategy asked for


class Executions(NamedTuple):
    """Every fill, sorted by asset and then by time. Arrays are [F]."""

    asset: np.ndarray
    row: np.ndarray
    kind: np.ndarray  # the type of its order
    before: np.ndarray  # units held
    after: np.ndarray
    price: np.ndarray
    unit_cash: np.ndarray  # what each unit brought in, net of its costs. A purchase's is negative.


def round_trips(market: Market, history: History) -> pd.DataFrame:
    """Return a row for each round trip, in order of entry. See `Result.round_trips`.

    For a pair, the times and prices are those of the first leg, and the profit is that of both legs.
    """
    x, bars, times = _executions(history), history.bars, history.times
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
    unsold = np.where(reasons == "open", abs(history.after.size[-1, asset]), 0)
    scale = np.broadcast_to(bars.scale, bars.close.shape)

    def mean_prices(prices: np.ndarray, last_closes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sold = summed(taken, prices, trip - starts) + unsold * last_closes[asset]
        return summed(added, prices, trip) / summed(added, 1, trip), sold / (summed(taken, 1, trip - starts) + unsold)

    entry, exit_ = mean_prices(x.price, bars.close[-1])
    held_costs = [amount for name, amount in history.charges[HOLDING].items() if name != CashInterest.name]
    carrying = np.cumsum(history.transfers - sum(held_costs), axis=0)
    left = side * unsold * bars.value(1.0, bars.close)[-1, asset]
    profit = summed(added, x.unit_cash, trip) + summed(taken, x.unit_cash, trip - starts) + left
    profit += carrying[last, asset] - carrying[first, asset]

    # Excursions are measured in adjusted prices, in which a split or a roll is no move.
    prices, lows, highs = x.price / scale[x.row, x.asset], bars.low / scale, bars.high / scale
    means = mean_prices(prices, bars.close[-1] / scale[-1])
    held = first + (x.kind[starts] != "market"), last + (reasons == "open")  # the bars that it was held all through
    # A limit's own bar surely went on to its worst price, if the position outlasted that bar.
    dip = np.where(first < held[1], np.where(side > 0, lows[first, asset], highs[first, asset]), np.nan)
    extremes = _extremes(lows, highs, asset, *held, prices=[*means, dip, prices[starts], at_exit(prices, np.nan)])
    best, worst = np.sort([side * (price / means[0] - 1) for price in extremes], axis=0)[::-1] + 0.0
    table = pd.DataFrame(
        {"side": side.astype(int), "entry_time": times[first], "exit_time": times[last]}
        | {"entry_price": entry, "exit_price": exit_, "bars": last - first, "profit": profit}
        | {"best": best, "worst": worst, "exit": pd.array(reasons, "str")}
        | ({"symbol": np.array(history.symbols)[asset]} if market.portfolio else {})
    )
    table = _with_second_leg(table[asset == 0], table[asset == 1]) if market.pair and 0 in asset else table
    return table.sort_values("entry_time", kind="stable", ignore_index=True)


def trade_statistics(trips: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each figure, with columns for all the round trips, the longs and the shorts."""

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

    trips = trips.reindex(columns=["side", "profit", "bars"]).astype(float)  # an old sweep's table has no columns
    parts = {"all": trips, "long": trips[trips["side"] > 0], "short": trips[trips["side"] < 0]}
    return pd.DataFrame({name: figures(some) for name, some in parts.items()})


def _executions(history: History) -> Executions:
    """List every fill, with the units that were held before and after it."""
    bars, fills = history.bars, history.fills
    kinds = [kind for kind in ORDER_TYPES if kind in fills and (kind == "market" or fills[kind].size.any())]
    exits = sum((fills[kind].size for kind in kinds if kind not in OWN_ORDERS), np.zeros_like(history.after.size))
    between = np.where(exits != 0, -exits, history.after.size)  # after the strategy's order, and before any exit

    def table(kind: str) -> list[np.ndarray]:
        fill, held = fills[kind], (history.carried, between) if kind in OWN_ORDERS else (between, exits + between)
        at = row, asset = fill.size.nonzero()
        spent = bars.value(fill.size, fill.quote)[at] + sum(x[at] for x in history.charges[kind].values())
        unit_cash = -spent / abs(fill.size[at])
        return [asset, row, np.full(len(row), kind, object), held[0][at], held[1][at], fill.price[at], unit_cash]

    found = Executions(*map(np.concatenate, zip(*map(table, kinds), strict=True)))
    order = np.lexsort([found.row, found.asset])
    return Executions(*(column[order] for column in found))


def _reasons(market: Market, history: History, x: Executions) -> np.ndarray:
    """Return each fill's cause: its resting order, a rule that acted while its order waited, or "target"."""
    account, at = history.before, (x.row, x.asset // market.legs)
    last = np.maximum(np.arange(len(history.times)) - 1, 0)
    at_closes = market.exits and not market.intrabar
    hits = hit_at_close(np, market, account, rows_of(history.bars, last)) if at_closes else {}
    masks = {"hours": history.bars.in_hours} | ({"universe": history.bars.member} if history.bars.has("member") else {})
    rules = {name: ~first_leg(market, x)[last] for name, x in masks.items()} | dict(reversed(hits.items()))
    reasons = np.full(len(x.row), "target", object)
    waited_since = _last_true_row(first_leg(market, history.bars.can_fill))[last]
    for name, acted in rules.items():
        reasons[_last_true_row(acted)[at] > waited_since[at]] = name
    reasons[account.halted[x.row, 0]] = "limit"
    return np.where(np.isin(x.kind, OWN_ORDERS), reasons, x.kind)


def _last_true_row(masks: np.ndarray) -> np.ndarray:
    """Return the index of the latest true row so far, or 0: [N, P]."""
    return np.maximum.accumulate(np.where(masks, np.arange(len(masks))[:, None], 0), axis=0)


def _extremes(
    lows: np.ndarray,
    highs: np.ndarray,
    asset: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    prices: list[np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Return each round trip's lowest and highest price, over `prices` and its asset's bars from `start` to `stop`."""
    edges = (len(lows) * asset + np.array([start, stop])).T.ravel()

    def extreme(pick: np.ufunc, values: np.ndarray) -> np.ndarray:
        within = pick.reduceat(np.append(values.T, np.nan), edges)[::2]
        return pick.reduce([np.where(start < stop, within, np.nan), *prices])

    return extreme(np.fmin, lows), extreme(np.fmax, highs)


def _with_second_leg(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Add the profit of each round trip of the second leg to the first leg's that began nearest in time."""
    nearest = pd.Index(first["entry_time"]).get_indexer(second["entry_time"], method="nearest")
    return first.assign(profit=first["profit"] + np.bincount(nearest, second["profit"], len(first)))
