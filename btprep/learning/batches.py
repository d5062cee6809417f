"""What a learner needs of any source: records, turned back into the policy's inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import fold, unfold
from btprep.strategies.policies.policy import AccountObservation, Policy

Records = dict[str, np.ndarray]  # of B sequences of T steps, [B, T, ...]

WINDOW = "window."  # with a stream's name, the field of a record that holds its cached rows, [B, T, A, reach + 1, K]


class Seen(Protocol):
    """A nest of arrays [B, ...]."""

    @property
    def segments(self) -> dict[str, np.ndarray]: ...

    @property
    def observations(self) -> AccountObservation: ...

    @property
    def memory(self) -> np.ndarray: ...

    def encodings(self, policy: Policy) -> dict[str, tf.Tensor]: ...


class Source(Protocol):
    def observations(self, records: Mapping[str, np.ndarray]) -> Seen: ...


def decide_again(policy: Policy, seen: Seen) -> tuple[Any, tf.Tensor]:
    """The decisions under the present weights, and the core's outputs [B, T, A, D]."""
    decisions, outputs, _ = policy.unroll_with_outputs(seen.encodings(policy), seen.observations, seen.memory)
    return decisions, outputs


class StoredObservations(NamedTuple):
    segments: dict[str, np.ndarray]  # [B, T * A, reach + 1, K]: each window is encoded on its own, as an asset is
    observations: AccountObservation
    memory: np.ndarray  # [B, A, S] before the first step

    def encodings(self, policy: Policy) -> dict[str, tf.Tensor]:
        assets = self.memory.shape[1]
        return {name: unfold(fold(x, axis=1), assets, axis=1) for name, x in policy.encode(self.segments).items()}


class StoredSource:
    def observations(self, records: Mapping[str, np.ndarray]) -> StoredObservations:
        windows = {
            name.removeprefix(WINDOW): x.reshape(len(x), -1, *x.shape[3:])
            for name, x in records.items()
            if name.startswith(WINDOW)
        }
        observations = AccountObservation(*(records[name] for name in AccountObservation._fields))
        return StoredObservations(windows, observations, records["memory"][:, 0])
