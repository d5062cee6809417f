"""The user's own Keras layers in training: those that behave differently in it, and those that cannot be saved.

PPO's ratio must start at 1, so acting and learning both run outside Keras's training mode. Dropout is therefore off,
and batch normalisation uses its moving statistics, which are updated between rounds.
"""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from btprep._runtime.compiling import Compiled
from btprep._runtime.graphs import Nest
from btprep._runtime.internals import layers_in
from btprep.encoders.probes import describe
from btprep.errors import BtprepWarning, ConfigError, first_cause
from btprep.layers.causality import example_input
from btprep.learning.batches import ObservationBatch
from btprep.strategies.parts import custom_objects_of, is_btprep
from btprep.strategies.policies import Policy

WAY_OUT = (
    "Derive each class from keras.layers.Layer, whose arguments Keras remembers; a keras.Model with arguments needs a "
    "get_config that returns them. Make weights with add_weight, in __init__ or build, and use no lambda."
)


def warn_of_dropout(policy: Policy) -> None:
    if found := {describe(layer) for layer, _ in _dropout_rates(policy)}:
        warnings.warn(
            f"Dropout and added noise are switched off in {', '.join(sorted(found))}: the learner must see the same "
            "probabilities that the actions were drawn from. Remove them to silence this.",
            BtprepWarning,
            stacklevel=4,
        )


class MovingStatistics:
    """Updates the moving statistics of a policy's batch normalisation from a round's observations."""

    def __init__(self, policy: Policy) -> None:
        normalisers = [x for x in layers_in(policy) if isinstance(x, keras.layers.BatchNormalization)]
        self.variables = [v for layer in normalisers for v in (layer.moving_mean, layer.moving_variance)]
        self._policy, self._next_values = policy, Compiled(self._look, xla=False)

    def update(self, batch: ObservationBatch) -> None:
        for variable, value in zip(
            self.variables, self._next_values(batch.segments, batch.recurrent_state), strict=True
        ):
            variable.assign(value)

    def _look(self, segments: dict[str, tf.Tensor], recurrent_state: tf.Tensor) -> list[tf.Tensor]:
        with keras.StatelessScope(), _without_dropout(self._policy):
            self._policy.train_statistics(segments, recurrent_state)
            return [tf.identity(variable.value) for variable in self.variables]


def _dropout_rates(policy: Policy) -> list[tuple[keras.Layer, str]]:
    """Each layer that adds noise in training, and its attribute that says how much."""
    noisy = keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout, keras.layers.GaussianNoise
    return [
        (layer, name)
        for layer in layers_in(policy)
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


def check_saveable(policy: Policy) -> None:
    """Save and load the policy once, so that one that would be lost is found before it is trained."""
    streams = policy.streams.values()
    held = [part for x in streams for part in (x.encoder, getattr(x, "preprocessor", None)) if part is not None]
    own = {*custom_objects_of(policy).values()}
    if all(map(is_btprep, held)) and all(x.__module__.startswith("btprep.") for x in own):
        return
    for layer in layers_in(policy):
        if loose := [name for name, value in vars(layer).items() if isinstance(value, tf.Variable)]:
            raise ConfigError(
                f"{describe(layer)} keeps a tf.Variable in {loose[0]!r}, which Keras 3 neither trains nor saves. "
                "Make it with self.add_weight."
            )
    names = sorted(x.__name__ for x in own if not x.__module__.startswith("btprep."))
    suspects = ", ".join(names or [describe(part) for part in held if not is_btprep(part)])
    inputs = _example_inputs(policy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = policy(inputs)
        try:
            found = _reloaded(policy)(inputs)
        except Exception as error:  # whatever the user's code raises
            raise ConfigError(f"The policy with {suspects} cannot be saved. {first_cause(error)} {WAY_OUT}") from error
    pairs = zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True)
    if not all(np.allclose(a, b, atol=1e-6, equal_nan=True) for a, b in pairs):
        raise ConfigError(f"The policy with {suspects} would decide differently after saving and loading. {WAY_OUT}")


def check_reloads(model: keras.Model) -> None:
    """Save and load a model once, so that one that would be lost is found before it is trained."""
    if all(each.__module__.startswith("btprep.") for each in custom_objects_of(model).values()):
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            _reloaded(model)
        except Exception as error:  # whatever the user's code raises
            raise ConfigError(f"{describe(model)} cannot be saved. {first_cause(error)} {WAY_OUT}") from error


def _reloaded(model: keras.Model) -> keras.Model:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.keras")
        model.save(path)
        return keras.saving.load_model(path, custom_objects_of(model), compile=False, safe_mode=True)


def _example_inputs(policy: Policy) -> Nest:
    rows = policy.warmup + 2
    inputs = {name: tf.ones([2, *spec.shape[1:]], spec.dtype) for name, spec in policy.input_specs(rows, 2).items()}
    columns = tf.constant(example_input([*policy.columns, "time"], rows)[:, None])
    return inputs | {"bars": columns[..., :-1], "time": columns[..., -1]}
