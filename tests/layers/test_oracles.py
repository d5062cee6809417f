"""Every layer against TA-Lib, or against the definition in plain NumPy, on real bars at three scales."""

import re

import numpy as np
import pandas as pd
import pytest
import talib
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import binom

from btprep.layers import compute_features
from btprep.layers.base import FUNCTIONS, is_stock
from btprep.layers.features import features_for


def over(x, period, statistic):
    return np.r_[np.full(period - 1, np.nan), statistic(sliding_window_view(np.asarray(x), period))]


def mean(x, period):
    return over(x, period, lambda w: w.mean(1))


def zscore(x, period):
    return over(x, period, lambda w: (w[:, -1] - w.mean(1)) / w.std(1))


def ew_moments(x, period):
    x, rate = np.asarray(x), 2 / (period + 1)
    means, variances = np.full((2, len(x)), np.nan)
    means[period - 1], variances[period - 1] = x[:period].mean(), x[:period].var()
    for n in range(period, len(x)):
        surprise = x[n] - means[n - 1]
        means[n] = means[n - 1] + rate * surprise
        variances[n] = (1 - rate) * (variances[n - 1] + rate * surprise**2)
    return means, variances


def ew_zscore(x, period):
    means, variances = ew_moments(x, period)
    return (x - means) / np.sqrt(variances)


def ornstein_uhlenbeck(x, period):
    def fit(window):
        if np.isnan(window).any():
            return [np.nan] * 3
        then, now = window[:-1], window[1:]
        slope = np.clip(np.polyfit(then - then[0], now, 1)[0], 0, 0.5 ** (1 / period))
        rest = now - slope * then
        return -np.log(2) / np.log(slope) if slope else 0, rest.mean() / (1 - slope), rest.std() / np.sqrt(1 - slope**2)

    return np.transpose([[np.nan] * 3] * period + [fit(w) for w in sliding_window_view(np.asarray(x), period + 1)])


def candle(b):
    top, bottom = np.maximum(b.open, b.close), np.minimum(b.open, b.close)
    return [part / (b.high - b.low) for part in (b.close - b.open, b.high - top, bottom - b.low)]


def garman_klass(b, period):
    terms = np.log(b.high / b.low) ** 2 / 2 - (2 * np.log(2) - 1) * np.log(b.close / b.open) ** 2
    return np.sqrt(mean(terms, period))


def circle(turns):
    return [np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)]


TALIB = {
    "sma(close, [2, 30])": lambda b: [talib.SMA(b.close, n) for n in (2, 30)],
    "ema(close, [2, 30, 200])": lambda b: [talib.EMA(b.close, n) for n in (2, 30, 200)],
    "ema(close, 30, learn=True)": lambda b: [talib.EMA(b.close, 30)],
    "wma(close, [2, 30])": lambda b: [talib.WMA(b.close, n) for n in (2, 30)],
    "var(close, 20)": lambda b: [talib.VAR(b.close, 20)],
    "std(close, [5, 200])": lambda b: [talib.STDDEV(b.close, n) for n in (5, 200)],
    "min(close, [2, 30])": lambda b: [talib.MIN(b.close, n) for n in (2, 30)],
    "max(close, [16, 33])": lambda b: [talib.MAX(b.close, n) for n in (16, 33)],
    "slope(close, [2, 14])": lambda b: [talib.LINEARREG_SLOPE(b.close, n) for n in (2, 14)],
    "corr(close, nasdaq, 30)": lambda b: [talib.CORREL(b.close, b.nasdaq, 30)],
    "beta(close, nasdaq, 30)": lambda b: [talib.BETA(b.close, b.nasdaq, 30)],
    "minmax(close, 14)": lambda b: [talib.STOCHF(b.close, b.close, b.close, 14, 1)[0] / 100],
    "diff(close, [1, 10])": lambda b: [talib.MOM(b.close, n) for n in (1, 10)],
    "returns(close, [1, 10])": lambda b: [talib.ROCP(b.close, n) for n in (1, 10)],
    "sum(close, [2, 30])": lambda b: [talib.SUM(b.close, n) for n in (2, 30)],
    "sqrt(close)": lambda b: [talib.SQRT(b.close)],
    "exp(returns(close))": lambda b: [talib.EXP(talib.ROCP(b.close, 1))],
    "log(close)": lambda b: [talib.LN(b.close)],
    "squash(diff(close) / atr(5))": lambda b: [talib.TANH(b.close.diff() / talib.ATR(b.high, b.low, b.close, 5))],
    "rsi(close, [2, 14])": lambda b: [talib.RSI(b.close, n) for n in (2, 14)],
    "rsi(sma(close, 5))": lambda b: [talib.RSI(talib.SMA(b.close, 5))],
    "atr([1, 14])": lambda b: [talib.ATR(b.high, b.low, b.close, n) for n in (1, 14)],
    "adx([5, 14])": lambda b: [talib.ADX(b.high, b.low, b.close, n) for n in (5, 14)],
    "macd(close)": lambda b: talib.MACD(b.close),
    "macd(wma(close, 4), 5, 35, 5)": lambda b: talib.MACD(talib.WMA(b.close, 4), 5, 35, 5),
    "bollinger(close)": lambda b: talib.BBANDS(b.close, 20),
    "bollinger(close, 10, 1.5).lower": lambda b: talib.BBANDS(b.close, 10, 1.5, 1.5)[2:],
    "stochastic()": lambda b: talib.STOCH(b.high, b.low, b.close, 14, 3, 0, 3, 0),
    "stochastic(5, 2, 4)": lambda b: talib.STOCH(b.high, b.low, b.close, 5, 2, 0, 4, 0),
    "obv()": lambda b: [talib.OBV(b.close, b.volume)],
    "bank_diff(ema(close, [4, 9, 20]))": lambda b: -np.diff([talib.EMA(b.close, n) for n in (4, 9, 20)], axis=0),
}
NUMPY = {
    "wilder(close, 14)": lambda b: [
        np.r_[[np.nan] * 13, pd.Series([b.close[:14].mean(), *b.close[14:]]).ewm(alpha=1 / 14, adjust=False).mean()]
    ],
    "vwap(20)": lambda b: [mean((b.high + b.low + b.close) / 3 * b.volume, 20) / mean(b.volume, 20)],
    "zscore(close, [3, 50])": lambda b: [zscore(b.close, n) for n in (3, 50)],
    "ewvar(close, [2, 20])": lambda b: [ew_moments(b.close, n)[1] for n in (2, 20)],
    "ewzscore(close, 20)": lambda b: [ew_zscore(b.close, 20)],
    "ewzscore(close, 20, learn=True)": lambda b: [ew_zscore(b.close, 20)],
    "volscale(diff(close), 20)": lambda b: [
        b.close.diff() / np.sqrt(np.r_[np.nan, ew_moments(np.diff(b.close) ** 2, 20)[0]])
    ],
    "rank(close, [2, 50])": lambda b: [(b.close.rolling(n).rank() - 1) / (n - 1) for n in (2, 50)],
    "clip(returns(close), -0.01, 0.02)": lambda b: [b.close.pct_change().clip(-0.01, 0.02)],
    "signed_log(diff(close))": lambda b: [np.sign(b.close.diff()) * np.log1p(b.close.diff().abs())],
    "abs(diff(close))": lambda b: [b.close.diff().abs()],
    "standardise(diff(close))": lambda b: [(b.close.diff() - np.diff(b.close).mean()) / np.diff(b.close).std()],
    "lag(close, [1, 7])": lambda b: [b.close.shift(n) for n in (1, 7)],
    "log_returns(close, [1, 7])": lambda b: [np.log(b.close / b.close.shift(n)) for n in (1, 7)],
    "fracdiff(close, 0.4, 50)": lambda b: [
        over(b.close, 50, lambda w: w[:, ::-1] @ (binom(0.4, np.arange(50)) * (-1) ** np.arange(50)))
    ],
    "wavelet(close, [2, 4, 8])": lambda b: [mean(b.close, n // 2) - mean(b.close, n) for n in (2, 4, 8)],
    "sign(diff(close))": lambda b: [np.sign(b.close.diff())],
    "maximum(diff(close), 0)": lambda b: [np.maximum(b.close.diff(), 0)],
    "minimum(open, close)": lambda b: [np.minimum(b.open, b.close)],
    "where(close > open, high, low)": lambda b: [np.where(b.close > b.open, b.high, b.low)],
    "ornstein_uhlenbeck(close, 40)": lambda b: ornstein_uhlenbeck(b.close, 40),
    "ornstein_uhlenbeck(diff(close), 10)": lambda b: ornstein_uhlenbeck(b.close.diff(), 10),
    "candle()": candle,
    "parkinson(10)": lambda b: [np.sqrt(mean(np.log(b.high / b.low) ** 2, 10) / (4 * np.log(2)))],
    "garman_klass(10)": lambda b: [garman_klass(b, 10)],
    "time_of_day()": lambda b: circle(b.index.hour / 24),
    "time_of_week()": lambda b: circle((b.index.day_of_week + b.index.hour / 24) / 7),
    "bars_per_year()": lambda b: [np.arange(len(b)) / pd.Series((b.index - b.index[0]) / pd.Timedelta(days=365.25))],
    "cummean(diff(close, 3))": lambda b: [b.close.diff(3).expanding().mean()],
    "ffill(blanks)": lambda b: [b.blanks.ffill().fillna(0)],
    "ffill(blanks, 2, -1)": lambda b: [b.blanks.ffill(limit=2).fillna(-1)],
}
ORACLES = TALIB | NUMPY


def test_every_function_has_an_oracle():
    tested = {name for text in ORACLES for name in re.findall(r"(\w+)\(", text)}
    stock = {name for name, kind in FUNCTIONS.items() if is_stock(kind)}
    elsewhere = {"timeframe", "cross", "hold", "bars_since", "cs_mean", "cs_demean", "cs_zscore", "cs_rank", "cs_top"}
    assert stock - tested == elsewhere  # they have files of their own


@pytest.mark.parametrize("scale", [1, 1e-8, 1e8])
@pytest.mark.parametrize("expression", ORACLES)
def test_agrees_to_1e8_of_the_spread_with_the_same_warmup(bars, expression, scale):
    rng = np.random.default_rng(0)
    bars = (bars * scale).assign(volume=bars.volume)
    bars["blanks"] = bars.close.where(rng.random(len(bars)) < 0.3)
    bars.index += pd.to_timedelta(rng.integers(24, size=len(bars)), "h")
    expected = np.column_stack(list(ORACLES[expression](bars)))
    (features := features_for(bars, expression)).adapt(bars)
    result = compute_features(bars, features).to_numpy()
    np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
    assert (np.nanmax(np.abs(result - expected), axis=0) <= 1e-8 * np.nanstd(expected, axis=0)).all()
