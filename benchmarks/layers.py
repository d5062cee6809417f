"""Times the layers on a million bars beside pandas and TA-Lib, and prints Markdown tables.

    python benchmarks/layers.py every      each layer
    python benchmarks/layers.py periods    the four main ones, from short periods to long
    python benchmarks/layers.py size       time and memory on one million bars and on ten

"Compiled" is the layer under XLA, once it has compiled. "Table" is `compute_features`, from a DataFrame to a
DataFrame, on a repeated call. Times are medians of alternating runs. Cross-sectional layers are left out.
"""

import argparse
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import psutil
import talib

import btprep as bp
from btprep.layers import Features
from btprep.layers.base import FUNCTIONS
from btprep.layers.cross_sections import CrossSectional
from btprep.layers.expressions.tables import as_array
from btprep.layers.features import features_for

import tensorflow as tf  # isort: skip  (after btprep, which quietens it)

BARS = 1_000_000
SIZED = ["zscore(diff(log(close)), 256)", "(close - ema(close, [8, 32, 128])) / atr(64)", "sma(close, 64)"]

Peer = Callable[[pd.DataFrame], object] | None


def main_four(n: int) -> dict[str, tuple[Peer, Peer]]:
    """Expression: (pandas, TA-Lib)."""
    return {
        f"sma(close, {n})": (lambda b: b.close.rolling(n).mean(), lambda b: talib.SMA(b.close, n)),
        f"ema(close, {n})": (lambda b: b.close.ewm(span=n, adjust=False).mean(), lambda b: talib.EMA(b.close, n)),
        f"std(close, {n})": (lambda b: b.close.rolling(n).std(ddof=0), lambda b: talib.STDDEV(b.close, n)),
        f"zscore(close, {n})": (
            lambda b: (b.close - b.close.rolling(n).mean()) / b.close.rolling(n).std(ddof=0),
            lambda b: (b.close - talib.SMA(b.close, n)) / talib.STDDEV(b.close, n),
        ),
    }


def ewm(x: pd.Series, span: float = 20) -> pd.api.typing.ExponentialMovingWindow:
    return x.ewm(span=span, adjust=False)


def wilder(x: pd.Series) -> pd.Series:
    return ewm(x, 2 * 14 - 1).mean()


def position(close: pd.Series, high: pd.Series, low: pd.Series, period: int) -> pd.Series:
    least = low.rolling(period).min()
    return (close - least) / (high.rolling(period).max() - least)


def rsi(b: pd.DataFrame) -> object:
    change = b.close.diff()
    return 100 * wilder(change.clip(lower=0)) / wilder(change.abs())


def adx(b: pd.DataFrame) -> object:
    up, down = b.high.diff(), -b.low.diff()
    plus, minus = wilder(up * ((up > down) & (up > 0))), wilder(down * ((down > up) & (down > 0)))
    return wilder(100 * (plus - minus).abs() / (plus + minus))


def macd(b: pd.DataFrame) -> object:
    line = ewm(b.close, 12).mean() - ewm(b.close, 26).mean()
    return line - ewm(line, 9).mean()


def bollinger(b: pd.DataFrame) -> object:
    middle, margin = b.close.rolling(20).mean(), 2 * b.close.rolling(20).std(ddof=0)
    return middle + margin, middle - margin


def beta(b: pd.DataFrame) -> object:
    market, asset = b.close.pct_change(), b.open.pct_change()
    return market.rolling(20).cov(asset) / market.rolling(20).var()


def candle(b: pd.DataFrame) -> object:
    span = b.high - b.low
    lengths = b.close - b.open, b.high - np.maximum(b.open, b.close), np.minimum(b.open, b.close) - b.low
    return [length / span for length in lengths]


def garman_klass(b: pd.DataFrame) -> object:
    terms = np.log(b.high / b.low) ** 2 / 2 - (2 * np.log(2) - 1) * np.log(b.close / b.open) ** 2
    return np.sqrt(terms.rolling(20).mean())


def circle(b: pd.DataFrame, seconds: int) -> object:
    angle = b.index.as_unit("s").asi8 % seconds * (2 * np.pi / seconds)
    return np.sin(angle), np.cos(angle)


def reversion(b: pd.DataFrame) -> object:
    now, before = b.close.rolling(20), b.close.shift().rolling(20)
    slope = now.cov(b.close.shift()) / before.var()
    level = (now.mean() - slope * before.mean()) / (1 - slope)
    noise = now.var() - slope**2 * before.var()
    return -np.log(2) / np.log(slope.clip(1e-9)), level, np.sqrt((noise / (1 - slope**2)).clip(0))


def yearly(b: pd.DataFrame) -> object:
    return pd.Series(np.arange(len(b))) / ((b.index - b.index[0]) / pd.Timedelta(days=365.25))


def hourly(b: pd.DataFrame) -> object:
    rules = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}
    return b.resample("h").agg(rules).shift().reindex(b.index, method="ffill")


def weighted(b: pd.DataFrame, period: int) -> object:
    """pandas has no rolling dot product, and its users turn to NumPy's."""
    return np.convolve(b.close, np.linspace(0, 1, period), "valid")


ONE_ASSET = {name for name, kind in FUNCTIONS.items() if not issubclass(kind, CrossSectional)}
EVERY: dict[str, tuple[Peer, Peer]] = main_four(20) | {
    "ema(close, 20, learn=True)": main_four(20)["ema(close, 20)"],
    "sign(close - open)": (lambda b: np.sign(b.close - b.open), None),
    "where(close > open, high, low)": (lambda b: b.high.where(b.close > b.open, b.low), None),
    "exp(close / open)": (lambda b: np.exp(b.close / b.open), None),
    "sqrt(close)": (lambda b: np.sqrt(b.close), lambda b: talib.SQRT(b.close)),
    "sum(close, 20)": (lambda b: b.close.rolling(20).sum(), lambda b: talib.SUM(b.close, 20)),
    "maximum(close, open)": (lambda b: np.maximum(b.close, b.open), None),
    "minimum(close, open)": (lambda b: np.minimum(b.close, b.open), None),
    "cross(close, open)": (lambda b: np.sign(b.close - b.open).replace(0, np.nan).ffill().diff() / 2, None),
    "bars_since(close > open, 20)": (
        lambda b: b.close.groupby((b.close > b.open).cumsum()).cumcount().clip(0, 20),
        None,
    ),
    "hold(close > open, close < open)": (lambda b: np.sign(b.close - b.open).replace(0, np.nan).ffill().clip(0), None),
    "wma(close, 20)": (lambda b: weighted(b, 20), lambda b: talib.WMA(b.close, 20)),
    "wilder(close)": (lambda b: wilder(b.close), None),
    "vwap(20)": (
        lambda b: ((b.high + b.low + b.close) / 3 * b.volume).rolling(20).sum() / b.volume.rolling(20).sum(),
        None,
    ),
    "var(close, 20)": (lambda b: b.close.rolling(20).var(ddof=0), lambda b: talib.VAR(b.close, 20)),
    "ewvar(close, 20)": (lambda b: ewm(b.close).var(bias=True), None),
    "min(close, 20)": (lambda b: b.close.rolling(20).min(), lambda b: talib.MIN(b.close, 20)),
    "max(close, 20)": (lambda b: b.close.rolling(20).max(), lambda b: talib.MAX(b.close, 20)),
    "slope(close, 20)": (lambda b: weighted(b, 20), lambda b: talib.LINEARREG_SLOPE(b.close, 20)),
    "corr(close, open, 20)": (lambda b: b.close.rolling(20).corr(b.open), lambda b: talib.CORREL(b.close, b.open, 20)),
    "beta(close, open, 20)": (beta, lambda b: talib.BETA(b.close, b.open, 20)),
    "ewzscore(close, 20)": (lambda b: (b.close - ewm(b.close).mean()) / ewm(b.close).std(bias=True), None),
    "volscale(close, 20)": (lambda b: b.close / np.sqrt(ewm(b.close**2).mean()), None),
    "minmax(close, 20)": (lambda b: position(b.close, b.close, b.close, 20), None),
    "rank(close, 20)": (lambda b: b.close.rolling(20).rank(pct=True), None),
    "standardise(close)": (lambda b: (b.close - 100) / 3, None),
    "log(close)": (lambda b: np.log(b.close), lambda b: talib.LN(b.close)),
    "signed_log(close)": (lambda b: np.sign(b.close) * np.log1p(b.close.abs()), None),
    "squash(close)": (lambda b: np.tanh(b.close), lambda b: talib.TANH(b.close)),
    "abs(close)": (lambda b: b.close.abs(), None),
    "clip(close, 90, 110)": (lambda b: b.close.clip(90, 110), None),
    "lag(close)": (lambda b: b.close.shift(), None),
    "diff(close)": (lambda b: b.close.diff(), lambda b: talib.MOM(b.close, 1)),
    "returns(close)": (lambda b: b.close.pct_change(), lambda b: talib.ROCP(b.close, 1)),
    "log_returns(close)": (lambda b: np.log(b.close).diff(), None),
    "fracdiff(close, 0.4)": (lambda b: weighted(b, 100), None),
    "wavelet(close, 16)": (lambda b: b.close.rolling(8).mean() - b.close.rolling(16).mean(), None),
    "bank_diff(col('[hl]*'))": (lambda b: b.high - b.low, None),
    "rsi(close)": (rsi, lambda b: talib.RSI(b.close)),
    "atr()": (
        lambda b: wilder(np.maximum(b.high, b.close.shift()) - np.minimum(b.low, b.close.shift())),
        lambda b: talib.ATR(b.high, b.low, b.close),
    ),
    "adx()": (adx, lambda b: talib.ADX(b.high, b.low, b.close)),
    "macd(close)": (macd, lambda b: talib.MACD(b.close)),
    "bollinger(close)": (bollinger, lambda b: talib.BBANDS(b.close, 20)),
    "stochastic()": (
        lambda b: (100 * position(b.close, b.high, b.low, 14)).rolling(3).mean().rolling(3).mean(),
        lambda b: talib.STOCH(b.high, b.low, b.close, 14),
    ),
    "obv()": (lambda b: (np.sign(b.close.diff()) * b.volume).cumsum(), lambda b: talib.OBV(b.close, b.volume)),
    "candle()": (candle, None),
    "parkinson(20)": (lambda b: np.sqrt((np.log(b.high / b.low) ** 2).rolling(20).mean() / (4 * np.log(2))), None),
    "garman_klass(20)": (garman_klass, None),
    "time_of_day()": (lambda b: circle(b, 86_400), None),
    "time_of_week()": (lambda b: circle(b, 7 * 86_400), None),
    "timeframe('1h', '1min')": (hourly, None),
    "bars_per_year()": (yearly, None),
    "ornstein_uhlenbeck(close, 20)": (reversion, None),
    "ffill(news)": (lambda b: b.news.ffill(), None),
}


def make_bars(count: int) -> pd.DataFrame:
    bars, rng = bp.synthetic.random_walk(count), np.random.default_rng(0)
    return bars.assign(volume=rng.lognormal(size=count), news=bars.close.where(rng.random(count) < 0.1))


def compiled(features: Features, bars: pd.DataFrame) -> Callable[[], object]:
    function, x = tf.function(features, jit_compile=True), tf.constant(as_array(bars, features.columns)[None])
    return lambda: function(x)


def seconds(runs: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The median time of each, taking turns, after one round that is not counted."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds + 1):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def compare(cases: dict[str, tuple[Peer, Peer]], rounds: int) -> None:
    bars = make_bars(BARS)
    print(
        "| Expression | Compiled, ns/bar | Times pandas | Times TA-Lib | Table, times pandas |\n|---|---|---|---|---|"
    )
    for expression, peers in cases.items():
        features = features_for(bars, expression)
        features.adapt(bars)
        runs = [compiled(features, bars), lambda features=features: bp.compute_features(bars, features)]
        runs += [lambda peer=peer: peer(bars) for peer in peers if peer]
        ours, table, pandas, *talibs = seconds(runs, rounds)
        versus_talib = f"{talibs[0] / ours:.2f}" if talibs else ""
        cells = f"`{expression}`", f"{ours / BARS * 1e9:.1f}", f"{pandas / ours:.1f}", versus_talib
        print("|", " | ".join([*cells, f"{pandas / table:.2f}"]), "|", flush=True)


def measure_size(way: str, count: int) -> tuple[float, float]:
    """Seconds, and the peak of memory in MB beyond what the process held with its bars."""
    bars = make_bars(count)
    features = features_for(bars, SIZED)
    bp.compute_features(bars[:1000], features)
    compiled(features, bars[:1000])()  # so that loading the compiler is not counted
    run = compiled(features, bars) if way == "compiled" else lambda: bp.compute_features(bars, features)
    process, done = psutil.Process(), threading.Event()
    held = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            held.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    seconds([run], rounds=1)
    done.set()
    watcher.join()
    return seconds([run], rounds=3)[0], (max(held) - held[0]) / 1e6


def compare_sizes() -> None:
    print("| Way | 1M bars | 10M bars | Times the time | Times the memory |\n|---|---|---|---|---|")
    for way in ("compiled", "table"):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            small, large = (pool.apply(measure_size, (way, count)) for count in (BARS, 10 * BARS))
        cells = [f"{taken:.3f} s, {memory:.0f} MB" for taken, memory in (small, large)]
        print(f"| {way} | {' | '.join(cells)} | {large[0] / small[0]:.1f} | {large[1] / small[1]:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["every", "periods", "size"])
    table = parser.parse_args().table
    if table == "size":
        compare_sizes()
    elif table == "periods":
        cases = {text: peers for period in (10, 100, 1_000, 10_000) for text, peers in main_four(period).items()}
        compare(dict(sorted(cases.items())), rounds=15)
    elif missing := ONE_ASSET - {text.partition("(")[0] for text in EVERY}:
        parser.error(f"These functions have no case: {sorted(missing)}")
    else:
        compare(EVERY, rounds=5)


if __name__ == "__main__":
    main()
