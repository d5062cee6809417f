"""Ways in which rolling statistics and Keras layers have failed elsewhere, each with its right answer."""

import os
import random
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import btprep.layers as bl
from btprep.errors import DataError
from tests.helpers import cached


def apply(layer, values, dtype="float64"):
    return layer(np.array(values, dtype)[None, :, None]).numpy()[0, :, 0]


def test_large_close_float32_values_keep_their_variance():
    values = [40000, 40001, 40002, 40003]
    assert apply(bl.RollingVariance(4), values, "float32")[-1] == 1.25
    assert apply(bl.ZScore(4), values, "float32")[-1] == pytest.approx(1.34164, abs=1e-5)
    standardiser = bl.Standardiser()
    standardiser.adapt(np.float32(values)[None, :, None])
    np.testing.assert_allclose(apply(standardiser, values), [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-5)


@pytest.mark.parametrize("kind", [bl.RollingStd, bl.ZScore, bl.SMA, bl.WMA, bl.Slope])
def test_an_outlier_leaves_no_trace_once_out_of_the_window(kind):
    assert not apply(kind(10), [1000] + [0] * 999)[10:].any()


@pytest.mark.parametrize("kind", [bl.ZScore, bl.EWZScore, bl.RollingStd, bl.EWVariance])
def test_a_constant_that_binary_cannot_hold_has_no_spread(kind):
    assert not apply(kind(3), [0.1] * 50).any()


def test_a_product_stays_flat_under_xla():
    inner = "close * 3.3"
    expressions = [f"ewzscore({inner}, 9)", f"rsi({inner}) - 50", f"volscale({inner} - sma({inner}, 4), 5)"]
    flat = np.full((1, 3000, 1), 0.1)
    assert not tf.function(bl.Features(expressions, ["close"]), jit_compile=True)(flat).numpy().any()
    layer = bl.EWZScore(9)
    assert not tf.function(lambda x: layer(x * 3.3), jit_compile=True)(flat).numpy().any()


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_rsi_and_zscore_do_not_depend_on_the_price_scale(scale):
    prices = np.array([24, 24, 24, 24, 24, 23, 24, 24, 24, 24, 23]) * scale
    assert apply(bl.RSI(10), prices)[-1] == pytest.approx(100 / 3)
    assert apply(bl.ZScore(10), prices)[-1] == pytest.approx(-2)


@pytest.mark.parametrize(("prices", "expected"), [(range(1, 31), 100), (range(30, 0, -1), 0), ([7] * 30, 50)])
def test_rsi_when_prices_go_one_way_or_nowhere(prices, expected):
    assert (apply(bl.RSI(14), prices)[14:] == expected).all()


def test_a_nan_leaves_the_window():
    np.testing.assert_array_equal(apply(bl.SMA(3), [1, 2, np.nan, 4, 5, 6, 7])[2:], [np.nan] * 3 + [5, 6])


def test_an_ema_is_seeded_with_the_mean():
    np.testing.assert_allclose(apply(bl.EMA(3), [1, 2, 3, 4, 5]), [1, 1.5, 2, 3, 4], rtol=1e-15)


def test_negative_prices_keep_the_sign_of_a_move_and_refuse_a_log():
    assert apply(bl.Difference(), [10, -10, 10]).tolist() == [0, -20, 20]
    assert apply(bl.Return(), [10, -10, 10]).tolist() == [0, -2, 2]
    for layer in (bl.LogReturn(), bl.Log()):
        with pytest.raises(DataError, match=r"needs positive values.*row 1 of its input is \[-10.0\]"):
            apply(layer, [10, -10, 10])


def test_filling_never_copies_a_later_value():
    assert apply(bl.ForwardFill(), [1, np.nan, 3]).tolist() == [1, 1, 3]
    assert apply(bl.ForwardFill(), [np.nan, 2, np.nan]).tolist() == [0, 2, 2]


def test_vwap_without_volume_is_the_plain_mean():
    bars = pd.DataFrame({"high": [2.0, 5], "low": [0.0, 3], "close": [1.0, 4], "volume": 0.0})
    assert bl.compute_features(bars, "vwap(2)").iloc[1, 0] == 2.5


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(2, 40), st.integers(0, 2**32), st.sampled_from([1e-8, 1, 1e8]))
def test_spikes_and_flats_cost_a_window_no_precision(period, seed, scale):
    rng = np.random.default_rng(seed)
    x = np.repeat(1e6 + rng.normal(0, 0.01, 60), rng.integers(1, 6, 60)) * scale
    x[rng.integers(len(x), size=2)] *= 1e6
    windows = sliding_window_view(x, period)
    expected = (windows - windows[:, :1]).std(axis=1)
    np.testing.assert_allclose(apply(bl.RollingStd(period), x)[period - 1 :], expected, rtol=1e-10)


@pytest.mark.parametrize("period", [2, 700, 30_000])
def test_an_ema_over_many_blocks_equals_the_recurrence(period):
    x = 100 + np.random.default_rng(0).normal(size=70_001).cumsum()
    expected = pd.Series([x[:period].mean(), *x[period:]]).ewm(span=period, adjust=False).mean()
    np.testing.assert_allclose(apply(bl.EMA(period), x)[period - 1 :], expected, atol=1e-9)


def test_weights_and_arguments_survive_in_a_whole_model(tmp_path):
    features = bl.Features("ewzscore(close, [3, 5], learn=True, max_period=11)", ["close"])
    layers = [features, keras.layers.Conv1D(3, 2, padding="causal"), keras.layers.LSTM(2)]
    model = keras.Sequential([keras.Input((None, 1), dtype="float64"), *layers])
    model.set_weights([weight + 0.3 for weight in model.get_weights()])
    model.save(tmp_path / "model.keras")
    x = 100 + np.random.default_rng(0).normal(size=(1, 30, 1))
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(x), model(x))


def test_a_cent_survives_mixed_precision_and_a_reload(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        for layer in (bl.Difference(), bl.Features("diff(close)", ["close"])):
            keras.Sequential([keras.Input((None, 1), dtype="float64"), layer]).save(tmp_path / "model.keras")
            loaded = keras.saving.load_model(tmp_path / "model.keras")
            assert apply(loaded, [100000.00, 100000.01])[1] == pytest.approx(0.01, abs=1e-9)
    finally:
        keras.config.set_dtype_policy("float32")


def test_layers_leave_the_global_random_generators_alone(bars):
    before = random.getstate(), np.random.get_bit_generator().state["state"]["key"].tolist()
    features = bl.Features(["ema(close, 5, learn=True)", "standardise(close)"], ["close"])
    assert not features.weights
    features.adapt(bars)
    cached(features, bars)
    assert (random.getstate(), np.random.get_bit_generator().state["state"]["key"].tolist()) == before


def test_another_keras_backend_is_refused():
    command = [sys.executable, "-c", "import btprep.layers"]
    child = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "jax"}, capture_output=True, text=True)
    assert "ConfigError: btprep's layers run on TensorFlow, but Keras is set to use jax" in child.stderr
