"""What a learner needs of any source: records, turned back into the policy's inputs."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from btprep.policies.policy import Policy, Situation

Records = dict[str, np.ndarray]  # of B sequences of T steps, [B, T, ...]


class Seen(Protocol):
    """A nest of arrays [B, ...]."""

    @property
    def stretches(self) -> dict[str, np.ndarray]: ...

    @property
    def situations(self) -> Situation: ...

    @property
    def memory(self) -> np.ndarray: ...

    def encodings(self, policy: Policy) -> dict[str, tf.Tensor]: ...


class Source(Protocol):
    def observations(self, records: Mapping[str, np.ndarray]) -> Seen: ...


def decide_again(policy: Policy, seen: Seen) -> tuple[Any, tf.Tensor]:
    """The decisions under the present weights, and the core's outputs [B, T, A, D]."""
    decisions, outputs, _ = policy.unroll_with_outputs(seen.encodings(policy), seen.situations, seen.memory)
    return decisions, outputs
