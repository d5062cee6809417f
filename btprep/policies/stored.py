"""The source for environments that are stepped in Python. Each record holds the rows that its decision was made on."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from btprep.graphs import fold, unfold
from btprep.policies.policy import Policy, Situation

WINDOW = "window."  # with a stream's name, the field of a record that holds its cached rows, [B, T, A, reach + 1, K]


class StoredObservations(NamedTuple):
    stretches: dict[str, np.ndarray]  # [B, T * A, reach + 1, K]: each window is encoded on its own, as an asset is
    situations: Situation
    memory: np.ndarray  # [B, A, S] before the first step

    def encodings(self, policy: Policy) -> dict[str, tf.Tensor]:
        assets = self.memory.shape[1]
        return {name: unfold(fold(x, axis=1), assets, axis=1) for name, x in policy.encode(self.stretches).items()}


class StoredSource:
    def observations(self, records: Mapping[str, np.ndarray]) -> StoredObservations:
        windows = {
            name.removeprefix(WINDOW): x.reshape(len(x), -1, *x.shape[3:])
            for name, x in records.items()
            if name.startswith(WINDOW)
        }
        situations = Situation(*(records[name] for name in Situation._fields))
        return StoredObservations(windows, situations, records["memory"][:, 0])
