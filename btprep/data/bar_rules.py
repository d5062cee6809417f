"""The rules that a bar's values must meet, for files, pipes, DataFrames, the live step and the export alike.

The functions that judge single bars use only operators, so they take NumPy arrays or tensors.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from btprep.data.names import PRICES, bookkeeping_role

COLUMNS = (*PRICES, "volume")

PRICE_RULE = "a price must be a positive number"
NEGATIVE_RULE = f"{PRICE_RULE}. For back-adjusted futures, use a ratio-adjusted series, which stays above 0"
VOLUME_RULE = "a volume must be a number, zero or more"
RANGE_RULE = "that is below the bar's low"
WILD_RULE = "that is far outside the bar's low and high"
SPIKE_RULE = "that is a bad tick, over 20 times off the prices on both sides of it"
BOOKKEEPING_RULES = {  # the least value of each, which may also be blank
    "raw_close": (1e-300, PRICE_RULE),
    "adj_close": (1e-300, "an adjusted close must be positive"),
    "dividend": (0, "a dividend must be a number, zero or more"),
    "split": (0, "a split must be the new units for an old one, or 0 for none"),
    "delisting_return": (-1, "a return must be a fraction, -1 or more"),
}

SAMPLE, FEWEST_TO_SWAP = 1_000, 20  # bars, by which the names of the columns are judged
CONFIRMED = "confirmed_prices"  # in the attrs of bars: the prices whose columns the reader was told

_SPIKE, _LONGEST_SPIKE = 20, 5  # times, and bars
_ROUNDING = 1e-9
_WILD = 2


class Judgement(NamedTuple):
    """One rule, applied to one column."""

    column: str
    sound: Any  # for each bar
    rule: str  # to follow "but"


def judge(columns: Mapping[str, Any]) -> Iterator[Judgement]:
    """Apply every rule by which a bar is refused. `columns` has the five `COLUMNS`, and perhaps others."""
    unused = "adj_close" if "raw_close" in columns else None  # bars with a raw close are adjusted already
    for name, values in columns.items():
        if name in PRICES:
            yield Judgement(name, ~(values < 0), NEGATIVE_RULE)
            yield Judgement(name, is_price(values), PRICE_RULE)
        elif name == "volume":
            yield Judgement(name, is_volume(values), VOLUME_RULE)
        elif (role := bookkeeping_role(name)) in BOOKKEEPING_RULES and role != unused:
            least, rule = BOOKKEEPING_RULES[role]
            yield Judgement(name, ~((values < least) | (values == np.inf)), rule)
        else:
            yield Judgement(name, abs(values) != np.inf, "an extra column may hold only numbers and blanks")
    low, high = columns["low"], columns["high"]
    yield Judgement("high", high >= low, RANGE_RULE)
    for name in ("open", "close"):
        yield Judgement(name, ~is_wild(columns[name], low, high), WILD_RULE)


def is_price(values: Any) -> Any:
    return (values > 0) & (values < np.inf)


def is_volume(values: Any) -> Any:
    return (values >= 0) & (values < np.inf)


def is_outside(price: Any, low: Any, high: Any) -> Any:
    """Return whether an open or a close lies outside its bar's range. A settlement price rightly may."""
    return (price > high * (1 + _ROUNDING)) | (price < low * (1 - _ROUNDING))


def is_wild(price: Any, low: Any, high: Any) -> Any:
    """Return whether an open or a close is so far outside its bar's range that it must be a bad tick."""
    return (price > high * _WILD) | (price < low / _WILD)


def find_spikes(bars: Mapping[str, np.ndarray]) -> np.ndarray:
    """Mark the sorted bars with a price far from the closes on both sides, alone or in a run of a few bars.

    A split or a crash does not come back. So a close at either end is never marked, as only more bars could tell.
    """
    opens, high, low, close = (bars[name] for name in PRICES)
    spikes = np.zeros(len(close), bool)
    if len(close) < 3 or high.max() < _SPIKE * low.min():
        return spikes
    steps = close[1:] / close[:-1]
    leaps = np.flatnonzero((steps > _SPIKE) | (steps < 1 / _SPIKE)) + 1
    for start, stop in itertools.pairwise(leaps):
        if stop - start <= _LONGEST_SPIKE and (steps[start - 1] > 1) != (steps[stop - 1] > 1) and not spikes[start - 1]:
            spikes[start:stop] = True
    above = np.maximum(opens, high)[1:] > _SPIKE * np.maximum(close[1:], close[:-1])
    spikes[1:] |= above | (np.minimum(opens, low)[1:] < np.minimum(close[1:], close[:-1]) / _SPIKE)
    return spikes


def furthest_price(bars: Mapping[str, np.ndarray], row: int) -> str:
    """Name the price in this row that is furthest from the close before it."""
    return max(PRICES[::-1], key=lambda name: abs(np.log(bars[name][row] / bars["close"][row - 1])))


def look_mislabelled(outside: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Return whether more prices are `outside` their bars' ranges than rightly named columns would have."""
    return bool(np.count_nonzero(outside) > max(1, np.count_nonzero((high != low) | outside) / 2))


def look_swapped(opens: np.ndarray, closes: np.ndarray) -> bool:
    """Return whether each close is near the open before it. That swap passes other checks, and shows the future."""
    return bool(np.abs(closes[1:] - opens[:-1]).sum() < np.abs(opens[1:] - closes[:-1]).sum() / 4)
