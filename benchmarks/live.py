"""Times a live step at window 128, and a backtest of a million bars in both engines. Prints a Markdown table.

    python benchmarks/live.py [--backtrader-bars N]

backtrader runs 30,000 bars by default, and its time is scaled up. For the whole million, which takes it many minutes,
pass --backtrader-bars 1000000. "Alone" is a Cerebro that only places the same orders, with no agent to wait for.
"""

import argparse
import time
from collections.abc import Callable

import backtrader as bt
import numpy as np
import pandas as pd

import btprep as bp
from btprep.encoders import CausalConv

FEATURES = ["zscore(diff(log(close)), 256)", "(close - ema(close, [8, 32, 128])) / atr(64)"]
BARS, STEPS, SHORT_HISTORY = 1_000_000, 3_000, 1_000


class Orders(bt.Strategy):
    params = (("sizes", None),)

    def next(self) -> None:
        if size := self.p.sizes.get(len(self)):
            (self.buy if size > 0 else self.sell)(size=abs(size))


def seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def step_times(agent: bp.Agent, bars: pd.DataFrame, history: int) -> np.ndarray:
    trader = agent.live().warm_up(bars[:history])
    return np.array([seconds(trader.step, bar) for bar in bars[history : history + STEPS].itertuples()][10:])


def backtrader_alone(bars: pd.DataFrame, result: bp.Result) -> None:
    cerebro = bt.Cerebro(stdstats=False)
    cerebro.adddata(bt.feeds.PandasDirectData(dataname=bars.tz_localize(None), openinterest=-1))
    cerebro.broker.setcommission(commission=0.0001, leverage=1024)
    cerebro.addstrategy(
        Orders, sizes=dict(zip(bars.index.get_indexer(result.trades.index), result.trades["size"], strict=True))
    )
    cerebro.run()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--backtrader-bars", type=int, default=30_000)
    count = parser.parse_args().backtrader_bars

    bars = bp.synthetic.autocorrelated(BARS, correlation=0.3)
    policy = bp.RecurrentPolicy(features=FEATURES, encoder=CausalConv(window=128, filters=32), units=[64])
    agent = bp.Agent(policy, algorithm=bp.PPO()).fit(bars[:20_000], steps=150_000, progress=False)

    print("| Live step after | Median, ms | 99th percentile, ms |\n|---|---|---|")
    for history in (SHORT_HISTORY, BARS // 10):
        median, slow = 1e3 * np.percentile(step_times(agent, bars, history), [50, 99])
        print(f"| {history:,} bars | {median:.2f} | {slow:.2f} |", flush=True)

    some = bars[:count]
    result = agent.backtest(some)  # both engines compile before they are timed
    agent.backtest(bars[:SHORT_HISTORY], engine="backtrader")
    times = {
        "Simulator": seconds(agent.backtest, bars),
        "backtrader": seconds(agent.backtest, some, engine="backtrader") * BARS / count,
        "backtrader alone": seconds(backtrader_alone, some, result) * BARS / count,
    }
    print(f"\nThe agent trades on {len(result.trades) / count:.0%} of bars. backtrader ran {count:,} of them.\n")
    print("| Engine | Seconds for a million bars | Times the simulator |\n|---|---|---|")
    for name, taken in times.items():
        print(f"| {name} | {taken:,.1f} | {taken / times['Simulator']:.1f} |")


if __name__ == "__main__":
    main()
