"""Causal preprocessing of price bars as Keras layers, `[B, N, C] -> [B, N, C']`. They need no agent."""

from btprep.layers import backend as _backend  # noqa: F401
from btprep.layers.averages import EMA, SMA, VWAP, WMA, WilderAverage
from btprep.layers.banks import Rolling
from btprep.layers.base import CausalLayer
from btprep.layers.blanks import ForwardFill
from btprep.layers.candles import CandleShape, GarmanKlass, Parkinson
from btprep.layers.clock import HigherTimeframe, TimeOfDay, TimeOfWeek
from btprep.layers.differences import BankDifference, Difference, FractionalDifference, Lag, LogReturn, Return, Wavelet
from btprep.layers.features import Features, compute_features
from btprep.layers.forecasting import AlongSeries, ForecastData
from btprep.layers.indicators import ADX, ATR, MACD, OBV, RSI, BollingerBands, Stochastic
from btprep.layers.pointwise import Abs, Clip, Log, SignedLog, Squash
from btprep.layers.registry import register
from btprep.layers.scaling import EWZScore, MinMax, Rank, Standardiser, VolatilityScale, ZScore
from btprep.layers.statistics import (
    Beta,
    Correlation,
    EWVariance,
    RollingMax,
    RollingMin,
    RollingStd,
    RollingVariance,
    Slope,
)

__all__ = [
    "ADX",
    "ATR",
    "EMA",
    "MACD",
    "OBV",
    "RSI",
    "SMA",
    "VWAP",
    "WMA",
    "Abs",
    "AlongSeries",
    "BankDifference",
    "Beta",
    "BollingerBands",
    "CandleShape",
    "CausalLayer",
    "Clip",
    "Correlation",
    "Difference",
    "EWVariance",
    "EWZScore",
    "Features",
    "ForecastData",
    "ForwardFill",
    "FractionalDifference",
    "GarmanKlass",
    "HigherTimeframe",
    "Lag",
    "Log",
    "LogReturn",
    "MinMax",
    "Parkinson",
    "Rank",
    "Return",
    "Rolling",
    "RollingMax",
    "RollingMin",
    "RollingStd",
    "RollingVariance",
    "SignedLog",
    "Slope",
    "Squash",
    "Standardiser",
    "Stochastic",
    "TimeOfDay",
    "TimeOfWeek",
    "VolatilityScale",
    "Wavelet",
    "WilderAverage",
    "ZScore",
    "compute_features",
    "register",
]
