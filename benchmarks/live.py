"""Times live steps and calls of `predict` in both runtimes, and a backtest of a million bars in both engines.

    python benchmarks/live.py [--backtrader-bars N]

A call is a new process with one new bar: the quickest of five, with compiled code in the cache.
backtrader runs 30,000 bars by default, and its time is scaled up. For the whole million, which takes it many minutes,
pass --backtrader-bars 1000000. "Alone" is a Cerebro that only places the same orders, with no agent to wait for.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import backtrader as bt
import numpy as np
import pandas as pd

import btprep as bp
from btprep.encoders import CausalConv

FEATURES = ["zscore(diff(log(close)), 256)", "(close - ema(close, [8, 32, 128])) / atr(64)"]
BARS, STEPS, SHORT_HISTORY = 1_000_000, 3_000, 1_000
# A child starts with its parent's peak of memory, so a small process stands between this one and the command.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


class Orders(bt.Strategy):
    params = (("sizes", None),)

    def next(self) -> None:
        if size := self.p.sizes.get(len(self)):
            (self.buy if size > 0 else self.sell)(size=abs(size))


def seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def step_times(trader: bp.Trader, bars: pd.DataFrame, history: int) -> np.ndarray:
    trader.warm_up(bars[:history])
    return np.array([seconds(trader.step, bar) for bar in bars[history : history + STEPS].itertuples()][10:])


def process_cost(*arguments: object) -> tuple[float, float]:
    """Run Python with these arguments, and return its seconds and its peak of memory in MB."""
    command = [sys.executable, "-c", MEASURE, sys.executable, *map(str, arguments)]
    taken, memory = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    return float(taken), float(memory)


def compare_runtimes(agents: dict[str, bp.Agent], bars: pd.DataFrame, folder: Path) -> None:
    imported, memory = min(process_cost("-c", "import tensorflow") for _ in range(5))
    print(f"\nImporting TensorFlow takes {imported:.2f} s and {memory:.0f} MB.\n")
    print("| Agent | Runtime | Step, ms | Call, s | Call / import | Call, MB |\n|---|---|---|---|---|---|")
    bars[SHORT_HISTORY - 100 : SHORT_HISTORY + 1].to_csv(download := folder / "download.csv")
    for name, agent in agents.items():
        agent.save(run := folder / name)
        agent.export(file := folder / f"{name}.onnx")
        agent.live().warm_up(bars[:SHORT_HISTORY]).save(before := folder / "before.state")
        for runtime, path, trader in [("TensorFlow", run, agent.live()), ("ONNX", file, bp.load_trader(file))]:
            step, calls = 1e3 * np.median(step_times(trader, bars, SHORT_HISTORY)), []
            for _ in range(5):
                state = shutil.copyfile(before, folder / "trader.state")
                calls.append(process_cost("-m", "btprep", "predict", path, download, "--state", state, "--skip-seen"))
            taken, memory = min(calls)
            print(f"| {name} | {runtime} | {step:.2f} | {taken:.2f} | {taken / imported:.2f} | {memory:.0f} |")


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
        median, slow = 1e3 * np.percentile(step_times(agent.live(), bars, history), [50, 99])
        print(f"| {history:,} bars | {median:.2f} | {slow:.2f} |", flush=True)

    rule = bp.Agent(bp.Rule("sign(close - sma(close, 50))"), bp.Market(stop_loss=0.02)).fit(bars[:SHORT_HISTORY])
    with tempfile.TemporaryDirectory() as folder:
        compare_runtimes({"rule": rule, "policy": agent}, bars, Path(folder))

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
