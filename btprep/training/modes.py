"""Layers that behave differently in training. PPO's ratio must start at 1, so acting and learning both run without it.

Dropout is therefore off, and batch normalisation uses its moving statistics, which are updated between rounds.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import keras
import tensorflow as tf

from btprep.compiling import Compiled
from btprep.encoders.probes import describe
from btprep.errors import BtprepWarning
from btprep.policies import Policy
from btprep.policies.seen import Seen


def warn_of_dropout(policy: Policy) -> None:
    if found := {describe(layer) for layer, _ in _dropout_rates(policy)}:
        warnings.warn(
            f"Dropout and added noise are switched off in {', '.join(sorted(found))}: the learner must see the same "
            "probabilities that the actions were drawn from. Remove them to silence this.",
            BtprepWarning,
            stacklevel=4,
        )


class MovingStatistics:
    def __init__(self, policy: Policy) -> None:
        normalisers = [x for x in policy._flatten_layers() if isinstance(x, keras.layers.BatchNormalization)]
        self.variables = [v for layer in normalisers for v in (layer.moving_mean, layer.moving_variance)]
        self._policy, self._next_values = policy, Compiled(self._look, xla=False)

    def update(self, seen: Seen) -> None:
        for variable, value in zip(self.variables, self._next_values(seen.stretches, seen.memory), strict=True):
            variable.assign(value)

    def _look(self, stretches: dict[str, tf.Tensor], memory: tf.Tensor) -> list[tf.Tensor]:
        with keras.StatelessScope(), _without_dropout(self._policy):
            self._policy.train_statistics(stretches, memory)
            return [tf.identity(variable.value) for variable in self.variables]


def _dropout_rates(policy: Policy) -> list[tuple[keras.Layer, str]]:
    """Each layer that adds noise in training, and its attribute that says how much."""
    noisy = keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout, keras.layers.GaussianNoise
    return [
        (layer, name)
        for layer in policy._flatten_layers()
        for name in (("rate", "stddev") if isinstance(layer, noisy) else ("dropout", "recurrent_dropout"))
        if isinstance(vars(layer).get(name), float) and vars(layer)[name] > 0
    ]


@contextmanager
def _without_dropout(policy: Policy) -> Iterator[None]:
    rates = [(layer, name, getattr(layer, name)) for layer, name in _dropout_rates(policy)]
    try:
        for layer, name, _ in rates:
            setattr(layer, name, 0.0)
        yield
    finally:
        for layer, name, rate in rates:
            setattr(layer, name, rate)
