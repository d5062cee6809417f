"""Markets, rules that trade them, and a plain account that turns the two into a Result. None needs TensorFlow."""

import numpy as np
import pandas as pd

from btprep.data.synthetic.paths import autoregressive
from btprep.evaluation import Result
from btprep.market import Market

CASH = 1000.0


def bars_from(returns, freq="D", gaps=0.0):
    """`gaps` is the share of each return, give or take as much again, that comes before the open."""
    closes = 100 * np.cumprod(1 + returns)
    early = gaps * (returns + np.random.default_rng(0).normal(0, returns.std(), len(returns)))
    times = pd.date_range("2001-01-01", periods=len(returns), freq=freq, name="time")
    return pd.DataFrame({"open": np.r_[100, closes[:-1]] * (1 + early), "close": closes}, times)


def trade(bars, targets, fee=0.0):
    """Each target is sized at its close and filled at the next open."""
    opens, closes, targets = bars["open"].tolist(), bars["close"].tolist(), np.asarray(targets, float).tolist()
    cash, units, held, ruined = CASH, 0.0, 0.0, None
    equity, sizes = [CASH], [0.0]
    for n in range(1, len(bars)):
        target = targets[n - 1] = 0.0 if ruined else targets[n - 1]
        order = 0.0 if target == held else target * equity[-1] / closes[n - 1] - units
        cash, units, held = cash - order * opens[n] - abs(order) * opens[n] * fee, units + order, target
        equity.append(cash + units * closes[n])
        sizes.append(order)
        if not ruined and equity[-1] <= 0.1 * CASH:
            ruined = bars.index[n]
    bought = CASH / closes[0]
    holding = CASH + bought * (bars["close"] - opens[min(1, len(bars) - 1)] * (1 + fee))
    frame = bars[["close"]].assign(target=targets, equity=equity, buy_and_hold=np.r_[CASH, holding[1:]])
    fills = pd.DataFrame({"size": sizes, "price": bars["open"], "target": frame["target"].shift()})
    fills["value"] = fills["size"].abs() * fills["price"]
    fills["fee"] = fills["value"] * fee
    exposure = fills["size"].cumsum() * frame["close"] / frame["equity"].clip(lower=0.001 * CASH)
    by_asset = {"opens": bars["open"], "closes": bars["close"], "exposures": exposure}
    tables = {name: x.to_frame("price") for name, x in by_asset.items()} | {"costs": fills[["fee"]]}
    return Result(frame, fills[fills["size"] != 0], ruined, ruined, **tables, market=Market(cash=CASH, fee=fee))


def rebalance(returns, weights):
    """A portfolio that holds `weights` [N, A] over each bar's `returns`, at no cost. Bars open at the last close."""
    times = pd.date_range("2001-01-01", periods=len(returns) + 1, name="time")
    closes = pd.DataFrame(np.cumprod(np.r_[np.ones_like(returns[:1]), 1 + returns], axis=0), times)
    growth = 1 + (weights * returns).sum(axis=1)
    equity = CASH * np.cumprod(np.r_[1, growth])
    held = np.r_[np.zeros_like(weights[:1]), weights * (1 + returns) / growth[:, None]]
    frame = pd.DataFrame({"target": np.r_[weights[:, 0], 0], "equity": equity, "buy_and_hold": CASH}, times)
    value = equity[:-1] * abs(weights - held[:-1]).sum(axis=1)
    tables = {"opens": closes.shift(), "closes": closes, "exposures": pd.DataFrame(held, times)}
    trades = pd.DataFrame({"size": value, "price": 1.0, "value": value}, times[1:])
    return Result(frame, trades, None, **tables, costs=pd.DataFrame({"fee": 0.0}, times), market=Market(fee=0))


def follow_trends(rng, lookback, half_life, strength, bars=4400, assets=32):
    """Hold the sign of each asset's return over `lookback` bars. `strength` is its drift's spread over its noise's."""
    kept, shape = 0.5 ** (1 / half_life), (bars + lookback, assets)
    drift = np.stack([autoregressive(x, kept) for x in rng.normal(0, strength, shape).T], axis=1)
    returns = 0.01 * (drift + rng.normal(size=shape))
    logs = np.cumsum(np.log1p(np.r_[np.zeros((1, assets)), returns]), axis=0)
    return rebalance(returns[lookback:], np.sign(logs[lookback:-1] - logs[: -lookback - 1]) / assets)


def follow_until_a_jump(rng, bars, every=500, noise=0.001):
    """Ride trends of 0.05% a bar, either way, whose gains are given back in a jump once in `every` bars."""
    side = np.repeat(rng.choice([-1.0, 1.0], bars // 50), 50)
    gains = 0.0005 * (1 - every * (rng.random(bars) < 1 / every)) + rng.normal(0, noise, bars)
    return rebalance((side * gains)[:, None], side[:, None])


# Markets with nothing to find: (rng, bars) -> simple returns whose mean never changes.


def drifting(rng, count):
    return rng.normal(0.001, 0.01, count)


def falling(rng, count):
    return rng.normal(-0.001, 0.01, count)


def level(rng, count):
    return rng.normal(0, 0.01, count)


def clustered(rng, count):
    """GJR-GARCH with heavy, skewed tails, and a drift."""
    from arch.univariate import GARCH, SkewStudent

    shocks = SkewStudent(seed=rng).simulate([5, -0.2])
    return 0.001 + GARCH(o=1).simulate([0.02, 0.05, 0.1, 0.88], count, shocks, burn=100)[0].clip(-30, 30) / 100


# Rules: (rng, closes) -> a target for each close, from that close and earlier ones.


def coin(rng, close):
    """Tossed every few bars, or every few hundred."""
    every = int(np.exp(rng.uniform(0, 5.5)))
    return np.repeat(rng.choice([-1, 0, 1], len(close) // every + 1), every)[: len(close)]


def momentum(rng, close):
    return np.sign(close - close.ewm(span=np.exp(rng.uniform(1, 6))).mean())


def contrarian(rng, close):
    return -momentum(rng, close)


def nearly_always_long(rng, close):
    """Steps aside after the sharpest falls, or the sharpest rises."""
    return close.pct_change(rng.integers(1, 5)) * rng.choice([-1, 1]) < 0.03


def buys_dips(rng, close):
    """Holds more the further the price is below a rising line. In hindsight this nearly always looks well timed."""
    above = np.log(close / close.iloc[0]) - 0.001 * np.arange(len(close))
    return np.clip(1 - 3 * above, 0, 2).round(1)


def quits_while_ahead(rng, close):
    """Follows a coin until it has made a set profit."""
    targets = coin(rng, close)
    profit = np.r_[0, np.cumsum(targets[:-1] * close.pct_change().to_numpy()[1:])]
    return np.where(np.maximum.accumulate(profit) > rng.uniform(0.05, 0.5), 0, targets)


MARKETS = [drifting, falling, level, clustered]
RULES = [coin, momentum, contrarian, nearly_always_long, buys_dips, quits_while_ahead]
