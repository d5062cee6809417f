"""A researcher's short jobs, each beside its peer in the same run: features, a rule's backtest, and many settings.

    python benchmarks/research.py PEER_PYTHON [--pairs 3] [JOB ...]

Each job runs in a new process, several times over. "First" is the first call, with its imports, and with nothing that
an earlier process compiled. "Next process" is the same with what the first one left. "Again" is the median of the
later calls. All three are in seconds, which on a million bars are microseconds a bar. The agent has no peer,
and its first calls include a round of training.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

FEE, CALLS = 0.00001, 4
PERIODS = 10, 20, 50, 200
INDICATORS = [
    *(f"{name}(close, {period})" for name in ("sma", "ema", "std", "zscore") for period in PERIODS),
    *("rsi(close, 14)", "atr(14)", "max(high, 20)", "min(low, 20)", "returns(close, 1)", "log_returns(close, 5)"),
    *("macd(close).histogram", "bollinger(close, 20).upper"),
]
SETTINGS = [(fast, slow) for fast in range(4, 24, 2) for slow in range(30, 130, 10)]
CROSSOVER = "sign(ema(close, {}) - ema(close, {}))"


def our_features(bars: pd.DataFrame) -> object:
    import btprep as bp

    return bp.compute_features(bars, INDICATORS)


def polars_features(bars: pd.DataFrame) -> object:
    import polars as pl

    high, low, close = pl.col("high"), pl.col("low"), pl.col("close")
    means, spreads = ({p: f(p) for p in PERIODS} for f in (close.rolling_mean, lambda p: close.rolling_std(p, ddof=0)))

    def ema(x: pl.Expr, span: int) -> pl.Expr:
        return x.ewm_mean(span=span, adjust=False)

    line, change = ema(close, 12) - ema(close, 26), close.diff()
    columns = [
        *(*means.values(), *(ema(close, p) for p in PERIODS), *spreads.values()),
        *((close - means[p]) / spreads[p] for p in PERIODS),
        50 + 50 * ema(change, 27) / ema(change.abs(), 27),
        ema(pl.max_horizontal(high, close.shift()) - pl.min_horizontal(low, close.shift()), 27),
        *(high.rolling_max(20), low.rolling_min(20), close.pct_change(), close.log().diff(5)),
        *(line - ema(line, 9), means[20] + 2 * spreads[20]),
    ]
    table = pl.DataFrame({name: bars[name].to_numpy() for name in ("high", "low", "close")})
    return table.lazy().select(x.alias(name) for x, name in zip(columns, INDICATORS, strict=True)).collect()


def crossover(bars: pd.DataFrame, fast: int, slow: int) -> pd.Series:
    return np.sign(bars.close.ewm(span=fast, adjust=False).mean() - bars.close.ewm(span=slow, adjust=False).mean())


def our_targets(bars: pd.DataFrame) -> object:
    import btprep as bp

    return bp.backtest(crossover(bars, 12, 48), bars, bp.Market(fee=FEE)).total_return


@functools.cache
def rule_agent() -> object:
    import btprep as bp

    return bp.Agent(bp.Rule(CROSSOVER.format(12, 48)), bp.Market(fee=FEE))


def our_rule(bars: pd.DataFrame) -> object:
    return rule_agent().backtest(bars).total_return


@functools.cache
def trained_agent(folder: str) -> object:
    import btprep as bp

    features = ["zscore(diff(log(close)), 256)", "(close - ema(close, [8, 32, 128])) / atr(64)"]
    policy = bp.RecurrentPolicy(features, bp.encoders.CausalConv(window=128, filters=32), units=[64])
    return bp.Agent(policy, algorithm=bp.PPO()).fit(saved_bars(folder)[:20_000], 4096, progress=False)


def our_agent(bars: pd.DataFrame) -> object:
    return trained_agent(bars.attrs["folder"]).backtest(bars).total_return


def our_settings(bars: pd.DataFrame) -> object:
    import btprep as bp

    targets = bp.compute_features(bars, [CROSSOVER.format(*each) for each in SETTINGS])
    return [result.total_return for result in bp.backtest(targets, bars, bp.Market(fee=FEE)).values()]


@functools.cache
def columns_of_targets(folder: str) -> pd.DataFrame:
    bars = saved_bars(folder)
    return pd.DataFrame({n: crossover(bars, *each) for n, each in enumerate(SETTINGS)})


def our_columns(bars: pd.DataFrame) -> object:
    import btprep as bp

    results = bp.backtest(columns_of_targets(bars.attrs["folder"]), bars, bp.Market(fee=FEE))
    return [result.total_return for result in results.values()]


def vectorbt_orders(bars: pd.DataFrame, targets: pd.Series | pd.DataFrame) -> object:
    """As btprep does, it orders only when the target changes, and fills at the next open."""
    import vectorbt as vbt

    sizes = targets.where(targets != targets.shift()).shift()
    orders = vbt.Portfolio.from_orders(bars.close, sizes, "targetpercent", price=bars.open, fees=FEE, freq="1min")
    return orders.total_return()


def vectorbt_rule(bars: pd.DataFrame) -> object:
    return vectorbt_orders(bars, crossover(bars, 12, 48))


def vectorbt_columns(bars: pd.DataFrame) -> object:
    return vectorbt_orders(bars, columns_of_targets(bars.attrs["folder"]))


def vectorbt_settings(bars: pd.DataFrame) -> object:
    import vectorbt as vbt

    fast, slow = (vbt.MA.run(bars.close, list(x), ewm=True).ma.to_numpy() for x in zip(*SETTINGS, strict=True))
    return vectorbt_orders(bars, pd.DataFrame(np.sign(fast - slow), bars.index))


JOBS: dict[str, tuple[int, Callable, Callable | None]] = {
    "features": (1_000_000, our_features, polars_features),
    "targets": (1_000_000, our_targets, vectorbt_rule),
    "small": (5_000, our_targets, vectorbt_rule),
    "rule": (1_000_000, our_rule, vectorbt_rule),
    "columns": (100_000, our_columns, vectorbt_columns),
    "settings": (100_000, our_settings, vectorbt_settings),
    "agent": (1_000_000, our_agent, None),
}


def saved_bars(folder: str) -> pd.DataFrame:
    with np.load(Path(folder, "bars.npz")) as saved:
        bars = pd.DataFrame(dict(saved)).set_index("time")
    bars.attrs["folder"] = folder
    return bars


def child(name: str, folder: str) -> None:
    bars = saved_bars(folder)
    for _ in range(CALLS):
        began = time.perf_counter()
        globals()[name](bars)
        print(time.perf_counter() - began)
    status = Path("/proc/self/status").read_text()  # since ru_maxrss starts from the parent's
    print(int(status.split("VmHWM:")[1].split()[0]) / 2**20)


def measure(python: str, work: Callable, folder: str) -> list[float]:
    caches = {name: str(Path(folder, name)) for name in ("BTPREP_CACHE", "NUMBA_CACHE_DIR")}
    command = [python, __file__, "--child", work.__name__, folder]
    first, following = (
        np.array(subprocess.check_output(command, env=os.environ | caches).split(), float) for _ in range(2)
    )
    return [first[0], following[0], np.median([*first[1:-1], *following[1:-1]]), following[-1]]


def cell(ours: float, theirs: float | None = None) -> str:
    return f"{ours:.2f}" if theirs is None else f"{ours:.2f} against {theirs:.2f} ({ours / theirs:.2f})"


def main() -> None:
    import btprep as bp

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", help="a Python that has polars and vectorbt")
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--pairs", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    print("| Job | First | Next process | Again | Peak GB |\n|---|---|---|---|---|")
    for job in arguments.jobs:
        count, *works = JOBS[job]
        bars, runs = bp.synthetic.autocorrelated(count).reset_index(), []
        for _ in range(arguments.pairs):
            with tempfile.TemporaryDirectory() as folder:
                np.savez(Path(folder, "bars.npz"), **{name: x.to_numpy() for name, x in bars.items()})
                sides = zip((sys.executable, arguments.peer), works, strict=True)
                runs.append([measure(python, work, folder) for python, work in sides if work])
        print(f"| {job} | {' | '.join(cell(*x) for x in np.median(runs, 0).T)} |", flush=True)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
