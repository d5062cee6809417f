import keras
import numpy as np
import pytest
import tensorflow as tf

from btprep.layers import EMA, EWZScore, Features
from tests.helpers import cached

COLUMNS = ["high", "low", "close"]
EXPRESSIONS = [
    "zscore(close, 20)",
    "sma(ewzscore(diff(close, [1, 9]), 5, learn=True), 3)",
    "(close - ema(close, 4, True)) / atr(9)",
]


@pytest.mark.parametrize(("kind", "first", "planted"), [(EMA, 10, 30), (EMA, 40, 6), (EWZScore, 10, 25)])
def test_model_fit_recovers_a_planted_period(kind, first, planted):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, 500, 1)).cumsum(axis=1)
    y = kind(planted)(x) + rng.normal(0, 0.2, x.shape)
    layer = kind(first, learn=True)
    model = keras.Sequential([keras.Input((500, 1), dtype="float64"), layer, keras.layers.Cropping1D((200, 0))])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    model.fit(tf.data.Dataset.from_tensors((x, y[:, 200:])).repeat(150), verbose=0, shuffle=False)
    assert layer.current_periods == [pytest.approx(planted, rel=0.1)]


@pytest.mark.parametrize(("shift", "period"), [(-1e4, 1), (1e4, 40)])
@pytest.mark.parametrize("kind", [EMA, EWZScore])
def test_a_period_stays_in_bounds_with_finite_gradients(kind, shift, period):
    layer, x = kind(10, learn=True), np.random.default_rng(0).normal(size=(1, 100, 1))
    layer.build(x.shape)
    layer.shifts.assign([shift])
    with tf.GradientTape() as tape:
        y = layer(x)
    assert layer.current_periods == [pytest.approx(period, abs=0.01)]
    assert np.isfinite(tape.gradient(y, layer.trainable_weights)).all()


@pytest.mark.parametrize("start", [0, 3, 500])
def test_finishing_a_stretch_of_the_cache_equals_a_full_pass(bars, start):
    features = Features(EXPRESSIONS, COLUMNS)
    cache = cached(features, bars)
    for weight in features.trainable_weights:  # the cache must outlast training, up to the longest periods
        weight.assign(weight + 9)
    whole = features(bars[COLUMNS].to_numpy()[None])[0]
    first, stop = start + features.lead_in, start + features.lead_in + 50
    stretch = tf.function(features.finish, jit_compile=True)(cache[None, start:stop])
    np.testing.assert_allclose(stretch[0, features.lead_in :], whole[first:stop], atol=1e-7)


def test_gradients_through_the_cache_are_those_of_a_full_pass(bars):
    features = Features(EXPRESSIONS, COLUMNS)
    cache = cached(features, bars)

    def gradients(run, x):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(run(x)[:, -50:] ** 2)
        return tape.gradient(total, features.trainable_weights)

    fast = tf.function(gradients, jit_compile=True)(features.finish, cache[None, -features.lead_in - 50 :])
    slow = gradients(features, bars[COLUMNS].to_numpy()[None])
    assert np.abs(slow).min() > 0.1
    np.testing.assert_allclose(fast, slow, rtol=1e-5)
