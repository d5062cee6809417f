"""Turns what actors recorded back into a policy's inputs, so that a learner can evaluate those steps again."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import fold, unfold
from btprep.market import Market
from btprep.market.state import per_position, rows_of
from btprep.simulation.cache import FeatureCache
from btprep.strategies.policies.acting import LAST_ACTION, RECURRENT_STATE, PolicyStep
from btprep.strategies.policies.policy import AccountObservation, Policy

Records = dict[str, np.ndarray]  # B sequences of T steps, [B, T, ...]. The keys are part of a saved replay's format.

OBSERVED = "account", LAST_ACTION, "start", "forced"  # the records of an AccountObservation's fields, in order
WINDOW = "window."  # with a stream's name, the record of its cached rows, [B, T, A, context + 1, K]


def records_of(step: PolicyStep) -> Records:
    """Return the fields that every actor records of the policy's step."""
    chosen = {RECURRENT_STATE: step.recurrent_state, "action": step.action, "log_prob": step.log_prob}
    return dict(zip(OBSERVED, step.observation, strict=True)) | chosen | {"value": step.output.value}


class ObservationBatch(NamedTuple):
    """All that a policy needs to decide B sequences of T steps."""

    segments: dict[str, np.ndarray]  # for each stream, [B, A, context + bars, K], or [B, T * A, context + 1, K]
    observations: AccountObservation
    recurrent_state: np.ndarray  # [B, A, S] before the first step

    @classmethod
    def of(cls, segments: dict[str, np.ndarray], records: Mapping[str, np.ndarray]) -> "ObservationBatch":
        return cls(segments, AccountObservation(*(records[name] for name in OBSERVED)), records[RECURRENT_STATE][:, 0])

    def encodings(self, policy: Policy) -> dict[str, tf.Tensor]:
        """Return [B, T, A, D] for each stream, from either a segment for each asset or a window for each step."""
        steps, assets = self.observations.start.shape[1], self.recurrent_state.shape[1]
        if all(x.shape[1] == assets for x in self.segments.values()):
            return policy.encode(self.segments, steps)
        return {name: unfold(fold(x, axis=1), assets, axis=1) for name, x in policy.encode(self.segments).items()}


def decide_again(policy: Policy, batch: ObservationBatch) -> tuple[Any, tf.Tensor]:
    """Run the policy at its current weights, and return the head's output and the core's, [B, T, A, D]."""
    return policy.unroll_with_outputs(batch.encodings(policy), batch.observations, batch.recurrent_state)[:2]


class Source(Protocol):
    """Finds the market features of recorded steps."""

    def observations(self, records: Mapping[str, np.ndarray]) -> ObservationBatch: ...


class StoredSource:
    """The source for Gymnasium environments, where each record holds the windows that it was decided on."""

    def observations(self, records: Mapping[str, np.ndarray]) -> ObservationBatch:
        windows = {
            name.removeprefix(WINDOW): x.reshape(len(x), -1, *x.shape[3:])
            for name, x in records.items()
            if name.startswith(WINDOW)
        }
        return ObservationBatch.of(windows, records)


class IndexedSource(NamedTuple):
    """The source for bars, where a record holds only a row of the `cache` in which to look up the `streams`."""

    cache: FeatureCache
    streams: Sequence[str]
    market: Market

    def observations(self, records: Mapping[str, np.ndarray]) -> ObservationBatch:
        rows = records["bar"]
        return ObservationBatch.of(self.cache.segments(rows[:, 0], rows.shape[1], self.streams), records)

    def returns_ahead(self, records: Mapping[str, np.ndarray], steps: int) -> np.ndarray:
        """Return a long position's return over the next `steps` steps, [B, T, P], or NaN where the bars end first."""
        now, bars, market = records["bar"], self.cache.data.bars, self.market
        later, ends = now + steps * self.cache.stride, np.array([span.stop for span in self.cache.data.spans])
        known = later < ends[np.searchsorted(ends, now, side="right")]
        at, ahead = rows_of(bars, now), rows_of(bars, np.where(known, later, now))
        close, future, hedge = at.close, ahead.adjusted_close * at.scale, at.hedge
        if market.legs > 1:  # a spread's price may pass through 0, so it has no logarithm
            gain, stake = per_position(market, hedge * (future - close)), per_position(market, abs(hedge) * close)
            return np.where(known[..., None], gain / stake, np.nan)
        return np.where(known[..., None] & bars.present[now], np.log(future / close), np.nan)
