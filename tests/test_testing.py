"""`check_layer` passes sound layers, and catches each fault that it claims to."""

import importlib
import random

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from btprep.errors import ConfigError
from btprep.layers import EMA, SMA, CausalLayer, Rolling, compute_features, register
from btprep.testing import check_layer

OWN_MODULE = """
import tensorflow as tf
from btprep.layers import Features, Rolling, register
from btprep.testing import check_layer

@register("channel")
class Channel(Rolling):
    parts = ("then", "now")

    def __init__(self, period, gain=1.0, **kwargs):
        super().__init__(period, **kwargs)
        self.gain = gain

    def compute(self, x, period):
        return self.gain * x[:, : 1 - period], x

check_layer(Features("channel(close, [2, 4], gain=3).then", ["close"]))
"""


def stateless(function):
    class Own(CausalLayer):
        def step(self, x, state):
            return function(x), state

    return Own()


class Centred(Rolling):
    def compute(self, x, period):
        return (x + tf.roll(x, -1, axis=1)) / 2


class HastyEMA(EMA):
    lookback = 30


class HastySMA(SMA):
    lookback = 3


class Forgetful(CausalLayer):
    lookback = np.inf

    def step(self, x, state):
        return tf.cumsum(x, axis=1), state


class Scaled(Rolling):
    def __init__(self, period, gain=1.0, **kwargs):
        super().__init__(period, **kwargs)
        self.gain = gain

    def compute(self, x, period):
        return self.gain * x


class LosesItsGain(Scaled):
    def get_config(self):
        return super().get_config() | {"gain": 1.0}


@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        (Centred(3), "looks ahead"),
        (keras.layers.Conv1D(2, 3, padding="same"), "looks ahead"),
        (stateless(lambda x: x / (x + 1e-6 * tf.reduce_max(x))), "looks ahead"),
        (stateless(lambda x: x + 0 * tf.reduce_sum(x, axis=1, keepdims=True)), "looks ahead.*a NaN"),
        (stateless(lambda x: x - x[:1]), "taken out of its batch"),
        (stateless(lambda x: x[:, 1:]), "keep every row"),
        (stateless(lambda x: tf.concat([x, x], axis=2)), "4 channels, not 2"),
        (stateless(lambda x: x / (x - x[..., ::-1])), "is not finite on flat prices"),
        (stateless(lambda x: tf.sqrt((x - x[..., ::-1]) ** 2)), "gradient that is not finite on flat prices"),
        (stateless(lambda x: x + (0 if tf.executing_eagerly() else 1)), "under XLA"),
        (HastyEMA(10), "lookback is too short"),
        (HastySMA(5), "warmup <= lookback"),
        (stateless(lambda x: x - tf.concat([x[:, :1], x[:, :-1]], axis=1)), "warm-up or lookback is too short"),
        (Forgetful(), "stepped bar by bar"),
        (LosesItsGain(2, gain=3.0), "after saving and loading"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_caught(layer, fault):
    with pytest.raises(AssertionError, match=fault):
        check_layer(layer)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 8])
def test_a_causal_keras_model_passes(seed):
    """These seeds saturate the GRU, so that its output is tiny beside its rounding."""
    random.seed(seed)
    layers = [SMA(2), keras.layers.Conv1D(2, 3, padding="causal"), keras.layers.GRU(2, return_sequences=True)]
    check_layer(keras.Sequential([keras.Input((None, 3), dtype="float64"), *layers]), reload=False)


def test_a_users_module_that_checks_its_own_layer_passes_in_a_new_process(tmp_path, monkeypatch):
    (tmp_path / "own_layers.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("own_layers")
    table = compute_features(pd.DataFrame({"close": [1.0, 2, 4]}), "channel(close, 2, 10)")
    assert table.iloc[-1].to_dict() == {"channel(close, 2, 10).then": 20, "channel(close, 2, 10).now": 4}


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("col", Scaled, "part of the syntax"),
        ("my layer", Scaled, "cannot be the name"),
        ("a", keras.layers.Dense, "neither"),
    ],
)
def test_a_bad_registration_is_refused(name, kind, message):
    with pytest.raises(ConfigError, match=message):
        register(name)(kind)
