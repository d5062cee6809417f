"""The environments' speed as ratios to their peers, in alternating pairs, and what a thousand resets leave behind.

    make benchmark                       # sets the peer up in a virtual environment of its own
    python benchmarks/environments.py PEER_PYTHON [--pairs 5]

Times are CPU time, with resets included. Actions are random, so two steps in three trade.
"""

import argparse
import gc
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import backtrader as bt
import gymnasium as gym
import numpy as np
import psutil

import btprep as bp

BARS = bp.synthetic.random_walk(30_000)
ENVS, BATCH_STEPS, BARS_PLAYED, RESETS = 256, 1100, 1024, 1000
ACTIONS = np.random.default_rng(0).integers(3, size=BARS_PLAYED).tolist()


class Indicators(bt.Strategy):
    def __init__(self) -> None:
        self.seen = {"rsi": bt.ind.RSI(safediv=True), "sma": bt.ind.SMA(), "atr": bt.ind.ATR()}

    def get_observation(self) -> dict[str, float]:
        return {name: indicator[0] for name, indicator in self.seen.items()}


def start_clock() -> float:
    gc.collect()  # so that no run pays for the garbage of the one before
    return time.process_time()


def batched_rate(window: int) -> float:
    envs = gym.make_vec("btprep/Trading-v0", ENVS, bars=BARS, window=window)
    actions = np.random.default_rng(0).integers(3, size=(BATCH_STEPS, ENVS))
    began = start_clock()
    envs.reset(seed=0)
    for action in actions:
        envs.step(action)
    return actions.size / (time.process_time() - began)


def single_rate(window: int) -> float:
    env = gym.make("btprep/Trading-v0", bars=BARS, window=window)
    began = start_clock()
    env.reset(seed=0)
    for action in (actions := 20 * ACTIONS):
        if any(env.step(action)[2:4]):
            env.reset()
    return len(actions) / (time.process_time() - began)


def peer_rate(python: str, bars: Path, window: int) -> float:
    command = [python, str(Path(__file__).with_name("peer_trading_env.py")), str(bars), str(window)]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])


def environment_time(name: str, **settings: object) -> float:
    """In microseconds for each step."""
    env = gym.make(name, bars=BARS, **settings)
    began = start_clock()
    env.reset(seed=0)
    for action in ACTIONS:
        if any(env.step(action)[2:4]):
            env.reset()
    return 1e6 * (time.process_time() - began) / BARS_PLAYED


def plain_time(base: type[bt.Strategy], feed: type[bt.DataBase], **options: bool) -> float:
    """The same actions in a Cerebro with these options."""

    class Trading(base):
        target = 0

        def next(self) -> None:
            if (target := ACTIONS[len(self) - 1] - 1) != self.target:
                self.order_target_size(target=target * self.broker.getvalue() / self.data.close[0])
                self.target = target

    began = start_clock()
    cerebro = bt.Cerebro(**options)
    cerebro.broker.setcommission(commission=0.0001, leverage=1024)
    cerebro.adddata(feed(dataname=BARS[:BARS_PLAYED], openinterest=-1))
    cerebro.addstrategy(Trading)
    cerebro.run()
    return 1e6 * (time.process_time() - began) / BARS_PLAYED


def compare(title: str, unit: str, ours: Callable[[], float], theirs: Callable[[], float], pairs: int) -> None:
    figures = [(ours(), theirs()) for _ in range(pairs)]
    ratios, medians = [a / b for a, b in figures], np.median(figures, axis=0)
    print(
        f"{title}: {medians[0]:,.0f} against {medians[1]:,.0f} {unit}, "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def reset_often(name: str, **settings: object) -> None:
    env = gym.make(name, bars=BARS, window=8, **settings)

    def usage_after(resets: int) -> np.ndarray:
        for seed in range(resets):
            env.reset(seed=seed)
            env.step(0), env.step(2)
        gc.collect()
        return np.array([threading.active_count(), psutil.Process().memory_info().rss, len(gc.get_objects())])

    before = usage_after(RESETS // 2)  # by when the heap has grown to hold the garbage between two collections
    threads, memory, objects = usage_after(RESETS) - before
    print(f"{RESETS:,} resets of {name}: {threads:+} threads, {memory / 1e6:+.1f} MB, {objects:+} objects", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", help="a Python that has gym-trading-env")
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    reset_often("btprep/Trading-v0")
    reset_often("btprep/Backtrader-v0", strategy=Indicators)
    with tempfile.TemporaryDirectory() as folder:
        BARS.to_csv(bars := Path(folder, "bars.csv"))
        for window in (1, 128):
            for count, ours in [(ENVS, batched_rate), (1, single_rate)]:
                rates = partial(ours, window), partial(peer_rate, arguments.peer, bars, window)
                compare(
                    f"{count} of Trading-v0 and Gym-Trading-Env, window {window}", "steps/s", *rates, arguments.pairs
                )
    lean = partial(plain_time, feed=bt.feeds.PandasDirectData, stdstats=False)  # the quickest feed, and no observers
    for title, strategy, plain in [
        ("a run with backtrader's defaults", None, partial(plain_time, feed=bt.feeds.PandasData)),
        ("a lean run", None, lean),
        ("a lean run, with three indicators bar by bar", Indicators, partial(lean, runonce=False)),
        ("a lean run that works the three out ahead", Indicators, lean),
    ]:
        times = (
            partial(environment_time, "btprep/Backtrader-v0", strategy=strategy),
            partial(plain, strategy or bt.Strategy),
        )
        compare(f"Backtrader-v0 and {title}", "us a bar", *times, arguments.pairs)


if __name__ == "__main__":
    main()
