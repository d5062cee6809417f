"""An `xp` for the broker's rules on one account of one asset, held as NumPy scalars in place of [1, 1] arrays.

Arithmetic on a scalar takes a tenth of the time. No result is a Python float, whose comparisons `~` would misread.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import expm1, floor, log, sign, sqrt

__all__ = ["expm1", "floor", "log", "sign", "sqrt"]

ZERO, ONE = np.float64(0), np.float64(1)


def where(condition: np.bool_, x: Any, y: Any) -> Any:
    chosen = x if condition else y
    return chosen if isinstance(chosen, np.generic) else ONE * chosen


def maximum(x: Any, y: Any) -> np.float64:
    return ONE * (x if x > y else y)


def minimum(x: Any, y: Any) -> np.float64:
    return ONE * (x if x < y else y)


def zeros_like(x: np.generic) -> np.generic:
    return np.False_ if type(x) is np.bool_ else ZERO


def ones_like(x: np.float64) -> np.float64:
    return ONE


def sum(x: np.float64, axis: int, keepdims: bool) -> np.float64:
    return x


def stack(values: Sequence[np.float64], axis: int) -> np.ndarray:
    return np.array(values)
