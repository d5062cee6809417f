"""A rehearsal of saving and loading, so that a policy that would be lost is found before it is trained."""

import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from btprep.encoders.probes import describe
from btprep.errors import ConfigError
from btprep.graphs import Nest
from btprep.layers.causality import example_input
from btprep.policies import Policy
from btprep.policies.parts import custom_objects_of, is_btprep
from btprep.runs import first_cause

WAY_OUT = (
    "Derive each class from keras.layers.Layer, whose arguments Keras remembers; a keras.Model with arguments needs a "
    "get_config that returns them. Make weights with add_weight, in __init__ or build, and use no lambda."
)


def check_saveable(policy: Policy) -> None:
    streams = policy.streams.values()
    held = [part for x in streams for part in (x.encoder, getattr(x, "preprocessor", None)) if part is not None]
    own = {*custom_objects_of(policy).values()}
    if all(map(is_btprep, held)) and all(x.__module__.startswith("btprep.") for x in own):
        return
    for layer in policy._flatten_layers():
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
