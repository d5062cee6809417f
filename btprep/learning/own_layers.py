"""The user's own Keras layers in training: those that behave differently in it, and those that cannot be saved.

`Direct` learns in Keras's training mode, so dropout and regularisers work. PPO's ratio must start at 1, so the other
learners stay outside that mode. Batch normalisation always uses its moving statistics, since a batch holds later bars.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from btprep._runtime.compiling import Compiled
from btprep._runtime.graphs import Nest
from btprep._runtime.internals import layers_in
from btprep.encoders.probes import any_index, describe, patched
from btprep.errors import ConfigError, first_cause, warn
from btprep.layers.causality import example_input
from btprep.learning.batches import ObservationBatch
from btprep.strategies.parts import custom_objects_of, is_btprep
from btprep.strategies.policies import Policy

WAY_OUT = (
    "Derive each class from keras.layers.Layer, whose arguments Keras remembers; a keras.Model with arguments needs a "
    "get_config that returns them. Make weights with add_weight, in __init__ or build, and use no lambda."
)


def in_training_mode(policy: Policy, seed: tf.Tensor, forward: Callable[[], Nest]) -> Nest:
    """Call `forward` with the policy's layers in training mode. Their noise follows from the `seed` alone."""
    layers, draws = layers_in(policy), count()
    held = (x for layer in layers for x in vars(layer).values())
    with ExitStack() as stack:
        for generator in (x for x in held if isinstance(x, keras.random.SeedGenerator)):
            stack.enter_context(patched(generator, "next", lambda ordered=True: tf.stack([seed, next(draws)])))
        for layer in (x for x in layers if isinstance(x, keras.layers.BatchNormalization)):
            stack.callback(setattr, layer, "trainable", layer.trainable)
            layer.trainable = False  # which is how Keras keeps it to its moving statistics
        return _Caller(forward)(seed, training=True)


class _Caller(keras.layers.Layer):
    """Calls a function as a layer, since Keras hands a layer's mode on to all the layers that are called within it."""

    def __init__(self, function: Callable[[], Nest]) -> None:
        super().__init__(name="training", autocast=False)
        self.function, self.built = function, True

    def call(self, _: tf.Tensor, training: bool = False) -> Nest:
        return self.function()


def regularisation(policy: Policy, scope: keras.StatelessScope) -> tf.Tensor:
    """Return the sum of the weights' regularisers, and of the losses that layers have added within the `scope`."""
    of_weights = [x.regularizer(x.value) for x in policy.trainable_weights if x.regularizer]
    added = [x for x in scope.losses if x.graph is tf.compat.v1.get_default_graph()]  # a loop's cannot leave it
    return sum((tf.cast(tf.reduce_sum(x), tf.float32) for x in of_weights + added), tf.constant(0.0))


def warn_of_dropout(policy: Policy) -> None:
    if found := {describe(layer) for layer, _ in _dropout_rates(policy)}:
        warn(
            f"Dropout and added noise are switched off in {', '.join(sorted(found))}: the learner must see the same "
            "probabilities that the actions were drawn from. Remove them, or learn with Direct."
        )


class MovingStatistics:
    """Updates the moving statistics of a policy's batch normalisation from a round's observations."""

    def __init__(self, policy: Policy) -> None:
        normalisers = [x for x in layers_in(policy) if isinstance(x, keras.layers.BatchNormalization)]
        self.variables = [v for layer in normalisers for v in (layer.moving_mean, layer.moving_variance)]
        self._policy, self._next_values = policy, Compiled(self._updated_values, xla=False)

    def update(self, batch: ObservationBatch) -> None:
        values = self._next_values(batch.segments, batch.recurrent_state)
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)

    def _updated_values(self, segments: dict[str, tf.Tensor], recurrent_state: tf.Tensor) -> list[tf.Tensor]:
        with keras.StatelessScope(), _without_dropout(self._policy):
            self._policy.train_statistics(segments, recurrent_state)
            return [tf.identity(variable.value) for variable in self.variables]


def _dropout_rates(policy: Policy) -> list[tuple[keras.Layer, str]]:
    """List each layer that adds noise in training, and its attribute that says how much."""
    noisy = keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout, keras.layers.GaussianNoise
    return [
        (layer, name)
        for layer in layers_in(policy)
        for name in (("rate", "stddev") if isinstance(layer, noisy) else ("dropout", "recurrent_dropout"))
        if isinstance(vars(layer).get(name), float) and vars(layer)[name] > 0
    ]


@contextmanager
def _without_dropout(policy: Policy) -> Iterator[None]:
    with ExitStack() as stack:
        for layer, name in _dropout_rates(policy):
            stack.enter_context(patched(layer, name, 0.0))
        yield


def check_saveable(policy: Policy) -> None:
    """Refuse a policy with the user's own layers, before it trains, unless it decides the same after a save."""
    streams = policy.streams.values()
    held = [part for x in streams for part in (x.encoder, getattr(x, "preprocessor", None)) if part is not None]
    held += [policy.cross_asset] if policy.cross_asset else []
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
        with any_index(policy):
            expected = policy(inputs)
        try:
            with any_index(reloaded := _reloaded(policy)):
                found = reloaded(inputs)
        except Exception as error:  # whatever the user's code raises
            raise ConfigError(f"The policy with {suspects} cannot be saved. {first_cause(error)} {WAY_OUT}") from error
    pairs = zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True)
    if not all(np.allclose(a, b, atol=1e-6, equal_nan=True) for a, b in pairs):
        raise ConfigError(f"The policy with {suspects} would decide differently after saving and loading. {WAY_OUT}")


def check_reloads(model: keras.Model) -> None:
    """Refuse a model with the user's own layers, before it trains, unless it can be saved and loaded."""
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
    rows, assets = policy.warmup + 2, policy.from_bars.assets if policy.cross_asset else 1
    specs = policy.input_specs(rows, 2, assets)
    inputs = {name: tf.ones([2, *spec.shape[1:]], spec.dtype) for name, spec in specs.items()}
    columns = tf.repeat(example_input([*policy.columns, "time"], rows)[:, None], assets, axis=1)
    return inputs | {"bars": columns[..., :-1], "time": columns[..., -1]}
