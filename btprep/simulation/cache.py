"""Where a policy's observations come from. Replay stores a bar's index, and the source turns it into inputs."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.data.instruments import Bars, as_instruments
from btprep.errors import DataError
from btprep.layers.features import one_channel
from btprep.market import Market
from btprep.market.broker import Bar
from btprep.market.panels import MarketData, Panel, available_columns, lay_out
from btprep.strategies.policies.policy import AccountObservation, Policy
from btprep.strategies.policies.streams import Stream
from btprep.timers import timer

LARGEST_FEATURE = 1e18  # its square still fits in float32


class Observations(NamedTuple):
    """All that is needed to decide a batch of sequences again, under the present weights."""

    segments: dict[str, np.ndarray]  # for each stream, [B, A, reach + bars, K]
    observations: AccountObservation
    memory: np.ndarray  # [B, A, S] before the first step

    def encodings(self, policy: Policy) -> dict[str, tf.Tensor]:
        return policy.encode(self.segments, steps=self.observations.start.shape[1])


class FeatureCache:
    """Some bars, with everything that has no trainable weight upstream computed once. Arrays are [N, A, ...].

    Instruments that are traded one at a time lie end to end. `spans` has the rows of each on which a policy can decide.
    """

    @timer("preprocessing")
    def __init__(self, policy: Policy, bars: Bars, market: Market) -> None:
        self.market, self.stride = market, market.decide_every
        self._market_data = market_data = MarketData(panels_for(policy, market, bars), policy.warmup)
        self.panels, self.assets, self.times, self.spans = (
            market_data.panels,
            market_data.assets,
            market_data.times,
            market_data.spans,
        )

        streams = policy.market_streams()
        self._volatility = market_data.lay_along(
            [policy.volatility.precompute(x) for x in market_data.views], blank=True
        )[..., 0]
        self._context = {name: stream.context for name, stream in streams.items()}
        self._caches = {
            name: market_data.lay_along([_cache(x, view) for view in market_data.views]) for name, x in streams.items()
        }

    def __len__(self) -> int:
        return len(self.times)

    def segments(self, first: np.ndarray, steps: int) -> dict[str, np.ndarray]:
        """What each stream needs to encode `steps` decisions from each of the rows `first` [B]."""
        bars = (steps - 1) * self.stride + 1
        return {
            name: self._caches[name].take(self._rows(first - context, context + bars), axis=0).swapaxes(1, 2)
            for name, context in self._context.items()
        }

    def bars(self, first: np.ndarray, count: int) -> Bar:
        return self._market_data.at(self._rows(first, count))

    def volatility(self, first: np.ndarray, steps: int) -> np.ndarray:
        return self._volatility[self._rows(first, steps * self.stride)[:, :: self.stride]]

    def observations(self, records: Mapping[str, np.ndarray]) -> Observations:
        bars = records["bar"]
        observations = AccountObservation(*(records[name] for name in AccountObservation._fields))
        return Observations(self.segments(bars[:, 0], bars.shape[1]), observations, records["memory"][:, 0])

    def returns_ahead(self, records: Mapping[str, np.ndarray], steps: int) -> np.ndarray:
        """What a long position would return over the next `steps` steps, [B, T, A]; NaN where its bars end first."""
        now, ends = records["bar"], np.array([span.stop for span in self.spans])
        later = now + steps * self.stride
        known = later < ends[np.searchsorted(ends, now, side="right")]
        close, future, hedge = (
            self._market_data.bars.close[now],
            self._market_data.bars.close[np.where(known, later, now)],
            self._market_data.bars.hedge[now],
        )
        if self.market.pair:
            gain, stake = (
                (x * y).sum(axis=-1, keepdims=True) for x, y in ((hedge, future - close), (abs(hedge), close))
            )
            return np.where(known[..., None], gain / stake, np.nan)
        return np.where(known[..., None] & self._market_data.bars.present[now], np.log(future / close), np.nan)

    def _rows(self, first: np.ndarray, count: int) -> np.ndarray:
        """[B, count]. The last row repeats past the end, so that a last chunk keeps its shape."""
        return np.minimum(first[:, None] + np.arange(count), len(self) - 1)


def panels_for(policy: Policy, market: Market, bars: Bars) -> list[Panel]:
    instruments = as_instruments(bars)
    require_columns(policy, available_columns(market, instruments))
    return lay_out(market, instruments, policy.columns, one_channel)


def require_columns(policy: Policy, available: Collection[str]) -> None:
    missing = [name for name in policy.columns if name not in available]
    if missing and "." in missing[0]:
        raise DataError(
            f"The policy reads {missing[0]!r}, a column of another instrument, which these bars lack. "
            "Pass it beside them, under the symbol that it had in training."
        )
    if missing:
        raise DataError(
            f"The policy reads the column {missing[0]!r}, but these bars have only "
            f"{', '.join(name for name in available if '.' not in name)}. "
            "Use bars with the columns that it was trained on."
        )


def _cache(stream: Stream, bars: pd.DataFrame) -> np.ndarray:
    values = stream.features.precompute(bars)
    if stream.cache_dtype == "float32" and max(values.max(initial=0), -values.min(initial=0)) > LARGEST_FEATURE:
        row, channel = np.argwhere(np.abs(values) > LARGEST_FEATURE)[0]
        raise DataError(
            f"The feature {stream.features.channel_names[channel]!r} is {values[row, channel]:.3g} at "
            f"{bars.index[row].isoformat()}, too large for a network. Bound it, as in clip(..., -10, 10)."
        )
    return values.astype(stream.cache_dtype, copy=False)
