"""Checks of the layers' arguments. Each returns the value as plain Python, ready to be saved."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from btprep.errors import ConfigError

MAX_PERIOD = 1_000_000
MAX_BANK = 256

Periods = int | Sequence[int]


def whole(owner: object, name: str, value: Any, least: int = 1, most: int = MAX_PERIOD) -> int:
    """Return `value` as an int, or raise a ConfigError that names the argument and its owner's class."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise refusal(owner, name, value, f"a whole number from {least} to {most:,}")
    return int(value)


def number(owner: object, name: str, value: Any, above: float = -math.inf) -> float:
    """Return `value` as a finite float, or raise a ConfigError."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not above < float(value) < math.inf:
        raise refusal(owner, name, value, "a finite number" + (f" above {above:g}" if above > -math.inf else ""))
    return float(value)


def bank(owner: object, name: str, value: Any, least: int, most: int) -> int | list[int]:
    """Return `value` as one period or a list of periods, or raise a ConfigError."""
    if not isinstance(value, list | tuple | range) and np.ndim(value) != 1:
        return whole(owner, name, value, least, most)
    if not 1 <= len(value) <= MAX_BANK:
        raise ConfigError(f"{type(owner).__name__} was given {len(value)} {name}s. A bank holds 1 to {MAX_BANK}.")
    return [whole(owner, name, each, least, most) for each in value]


def refusal(owner: object, name: str, value: Any, rule: str) -> ConfigError:
    """Make the error for an argument that breaks `rule`."""
    return ConfigError(f"{type(owner).__name__} cannot take {name} = {value!r}. It must be {rule}.")
