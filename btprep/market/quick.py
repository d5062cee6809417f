"""NumPy as an `xp` for the broker's rules, less the Python wrappers that cost a small array more than its sums do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import expm1, log, maximum, minimum, sign, sqrt, where

__all__ = ["expm1", "log", "maximum", "minimum", "ones_like", "sign", "sqrt", "stack", "sum", "where", "zeros_like"]


def __getattr__(name: str) -> Any:
    return getattr(np, name)


def sum(x: np.ndarray, axis: int, keepdims: bool) -> np.ndarray:
    return x if keepdims and x.shape[axis] == 1 else x.sum(axis, keepdims=keepdims)


def zeros_like(x: np.ndarray) -> np.ndarray:
    return np.zeros(x.shape, x.dtype)


def ones_like(x: np.ndarray) -> np.ndarray:
    ones = np.empty(x.shape, x.dtype)
    ones.fill(1)
    return ones


def stack(arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
    return np.array(arrays).transpose(1, 2, 0) if axis == -1 and arrays[0].ndim == 2 else np.stack(arrays, axis)
