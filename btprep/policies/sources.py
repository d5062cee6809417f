"""Where a policy's observations come from. Replay stores a bar's index, and the source turns it into inputs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.errors import DataError
from btprep.market.broker import Bar
from btprep.policies.policy import Policy, Situation
from btprep.policies.streams import Stream

LARGEST_FEATURE = 1e18  # its square still fits in float32


class Observations(NamedTuple):
    """All that is needed to decide a batch of sequences again, under the present weights."""

    stretches: dict[str, np.ndarray]  # for each stream, [B, A, reach + T, K]
    situations: Situation
    memory: np.ndarray  # [B, A, S] before the first step


class IndexedSource:
    """One data set, with everything that has no trainable weight upstream computed once. Arrays are [N, A, ...]."""

    def __init__(self, policy: Policy, bars: pd.DataFrame) -> None:
        require_columns(policy, bars)
        self.times = bars.index
        self.first = policy.warmup
        self._prices = Bar(*(bars[name].to_numpy()[:, None] for name in Bar._fields))
        self._volatility = policy.volatility.precompute(bars)
        self._reach = {name: stream.reach for name, stream in policy.market_streams().items()}
        self._caches = {name: _cache(stream, bars) for name, stream in policy.market_streams().items()}

    def __len__(self) -> int:
        return len(self.times)

    def stretches(self, first: np.ndarray, steps: int) -> dict[str, np.ndarray]:
        """What each stream needs to encode `steps` bars from each of `first` [B]."""
        return {
            name: _cut(self._caches[name], first - reach, reach + steps).swapaxes(1, 2)
            for name, reach in self._reach.items()
        }

    def prices(self, first: np.ndarray, steps: int) -> Bar:
        return Bar(*(_cut(column, first, steps) for column in self._prices))

    def volatility(self, first: np.ndarray, steps: int) -> np.ndarray:
        return _cut(self._volatility, first, steps)

    def observations(self, records: Mapping[str, np.ndarray]) -> Observations:
        bars = records["bar"]
        situations = Situation(*(records[name] for name in Situation._fields))
        return Observations(self.stretches(bars[:, 0], bars.shape[1]), situations, records["memory"][:, 0])


def require_columns(policy: Policy, bars: pd.DataFrame) -> None:
    missing = [name for name in policy.columns if name not in bars]
    if missing:
        raise DataError(
            f"The policy reads the column {missing[0]!r}, but these bars have only {', '.join(bars.columns)}. "
            "Use bars with the columns that it was trained on."
        )


def _cache(stream: Stream, bars: pd.DataFrame) -> np.ndarray:
    values = stream.features.precompute(bars)
    if stream.cache_dtype == "float32" and max(values.max(), -values.min()) > LARGEST_FEATURE:
        row, channel = np.argwhere(np.abs(values) > LARGEST_FEATURE)[0]
        raise DataError(
            f"The feature {stream.features.channel_names[channel]!r} is {values[row, channel]:.3g} at "
            f"{bars.index[row].isoformat()}, too large for a network. Bound it, as in clip(..., -10, 10)."
        )
    return values.astype(stream.cache_dtype, copy=False)[:, None]


def _cut(series: np.ndarray, first: np.ndarray, length: int) -> np.ndarray:
    """[N, ...] -> [B, length, ...]. The last row repeats past the end, so that a last chunk keeps its shape."""
    return series.take(first[:, None] + np.arange(length), axis=0, mode="clip")
