"""The check of an encoder."""

import warnings

import keras
import numpy as np
import tensorflow as tf

from btprep.encoders import probes
from btprep.errors import BtprepWarning, ConfigError
from btprep.learning.own_layers import check_saveable
from btprep.strategies.policies import RecurrentPolicy


def check_encoder(encoder: keras.Layer, window: int | None = None, channels: int = 3) -> None:
    """Check an encoder of your own, as btprep's are checked.

    It must turn `[B, window, channels]` into `[B, D]`; treat each window on its own, the same way every time; give
    finite values and gradients on flat and large inputs; and be the same after saving and loading. So must it have none
    of the faults that an agent only warns of: an operation that XLA lacks, or an `encode_series` that differs from
    encoding each window.

    Args:
        encoder: the Keras layer. The check builds it.
        window: the bars in a window, for an encoder that has no `window` of its own.
        channels: the width of its input. To train this same encoder afterwards, give that of your features.

    Raises:
        AssertionError: which says what is wrong.

    Example:
        bp.testing.check_encoder(keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(8)]), window=16)
    """
    columns = [f"x{index}" for index in range(channels)]
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", BtprepWarning)
            policy = RecurrentPolicy([f"diff(log({name})) * 100" for name in columns], encoder, window=window)
            policy.build_for(["close", *columns], choices=2)
        x = probes.noise(channels)(policy.streams["market"].window)
        with probes.any_index(encoder):
            faults = [f"{probes.describe(encoder)} {fault}." for fault in _faults(encoder, x)]
        faults += [str(warning.message) for warning in caught if warning.category is BtprepWarning]
        if not faults:
            check_saveable(policy)
    except ConfigError as error:
        raise AssertionError(str(error)) from error
    if faults:
        raise AssertionError("\n".join(faults))


def _faults(encoder: keras.Layer, x: np.ndarray) -> list[str]:
    """List the ways in which the encoder's values or gradients are not finite, or are missing."""
    faults = []
    cases = {"ordinary inputs": x, "zeros": 0 * x, "a flat window": 0 * x + 1, "large inputs": 100 * x}
    for name, values in cases.items():
        inputs = tf.constant(values)
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = encoder(inputs)
        gradients = tape.gradient(outputs, [inputs, *encoder.trainable_weights])
        if not np.isfinite(outputs).all():
            faults.append(f"is not finite on {name}")
        elif not all(np.isfinite(tf.convert_to_tensor(each)).all() for each in gradients if each is not None):
            faults.append(f"has a gradient that is not finite on {name}")
    pairs = zip(encoder.trainable_weights, gradients[1:], strict=True)
    return faults + [f"gives no gradient to its weight {weight.path}" for weight, each in pairs if each is None]
