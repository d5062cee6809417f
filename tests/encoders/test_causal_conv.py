import keras
import numpy as np
import pytest
import tensorflow as tf

from btprep.encoders import CausalConv
from btprep.encoders.series import encode_windows
from btprep.errors import ConfigError


def built(window, channels=3, filters=4):
    """With large random weights, so that every level matters."""
    encoder, rng = CausalConv(window, filters), np.random.default_rng(window)
    encoder.build((None, window, channels))
    encoder.set_weights([rng.normal(0, 0.4, w.shape) for w in encoder.weights])
    return encoder


def series(bars, channels=3):
    return np.random.default_rng(0).normal(size=(2, bars, channels)).astype("float32")


def by_recursion(encoder, window):
    """One window, [W, C], from the definition."""
    if len(window) == 1:
        return window[0]
    half = 2 ** ((len(window) - 1).bit_length() - 1)
    level = half.bit_length() - 1
    older, newer = by_recursion(encoder, window[:half]), by_recursion(encoder, window[-half:])
    z = np.concatenate([older, newer]) @ encoder.kernels[level].numpy() + encoder.biases[level].numpy()
    merged = np.where(z > 0, z, np.expm1(np.minimum(z, 0)))
    return newer + merged if level else merged


@pytest.mark.parametrize("window", [2, 3, 8, 11, 100])
def test_a_window_matches_the_definition(window):
    encoder, x = built(window), series(window)
    np.testing.assert_allclose(encoder(x), [by_recursion(encoder, one) for one in x], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("window", [1, 2, 3, 7, 16, 33, 100])
@pytest.mark.parametrize("steps", [1, 4, 5, 70])
def test_along_the_series_equals_per_window_in_values_and_gradients(window, steps):
    encoder, x = built(window), tf.constant(series(window + steps - 1))
    with tf.GradientTape(persistent=True) as tape:
        fast, slow = encoder.encode_series(x), encode_windows(encoder, x, window)
        losses = [tf.reduce_mean(tf.square(y)) for y in (fast, slow)]
    assert fast.shape == (2, steps, 4)
    np.testing.assert_allclose(fast, slow, rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(*(tape.gradient(loss, encoder.weights) for loss in losses), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize(("shape", "xla"), [((None, None, 3), False), ((None, 30, 3), True)])
def test_the_series_may_have_unknown_sizes(shape, xla):
    encoder, x = built(27), series(30)
    compiled = tf.function(encoder.encode_series, input_signature=[tf.TensorSpec(shape)], jit_compile=xla)
    np.testing.assert_allclose(compiled(x), encoder.encode_series(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("window", [1, 6, 8, 13])
def test_an_encoding_sees_every_bar_of_its_window_and_no_other(window):
    encoder, x = built(window), series(3 * window)
    spoiled = x.copy()
    spoiled[:, window] = np.nan
    touched = np.isnan(encoder.encode_series(spoiled)).any(axis=(0, 2))
    assert list(np.flatnonzero(touched)) == list(range(1, window + 1))


def test_it_saves_inside_a_keras_model(tmp_path):
    model = keras.Sequential([keras.Input((6, 3)), CausalConv(6, filters=5)])
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(series(6)), model(series(6)))


@pytest.mark.parametrize("settings", [{"window": 0}, {"window": 2.5}, {"filters": -1}])
def test_a_bad_size_is_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        CausalConv(**settings)


def test_the_wrong_number_of_bars_is_refused():
    with pytest.raises(ConfigError, match="encode_series"):
        built(8)(series(9))
    with pytest.raises(ConfigError, match="fewer than one window"):
        built(8).encode_series(series(7))
