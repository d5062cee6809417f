"""Causal preprocessing of price bars as Keras layers, `[B, N, C] -> [B, N, C']`. They need no agent."""

from btprep.layers import backend as _backend  # noqa: F401
from btprep.layers.averages import EMA, SMA
from btprep.layers.banks import Rolling
from btprep.layers.base import CausalLayer
from btprep.layers.differences import Difference
from btprep.layers.features import Features, compute_features
from btprep.layers.indicators import ATR
from btprep.layers.pointwise import Log
from btprep.layers.registry import register
from btprep.layers.scaling import RollingStd, ZScore

__all__ = [
    "ATR",
    "EMA",
    "SMA",
    "CausalLayer",
    "Difference",
    "Features",
    "Log",
    "Rolling",
    "RollingStd",
    "ZScore",
    "compute_features",
    "register",
]
