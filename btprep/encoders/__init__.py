"""Encoders turn a window of features into one vector.

An encoder is any Keras layer `[B, W, C] -> [B, D]`. One that also has `encode_series`,
`[B, N, C] -> [B, N - W + 1, D]`, is run once along a segment of bars in place of once for each window.
"""

from btprep._runtime import backend as _backend  # noqa: F401
from btprep.encoders.causal_conv import CausalConv
from btprep.encoders.series import SeriesEncoder

__all__ = ["CausalConv", "SeriesEncoder"]
