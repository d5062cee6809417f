"""Users' own encoders and preprocessors."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras.layers import BatchNormalization, Conv1D, Dense, Dropout, Flatten

import btprep as bp
from btprep.encoders import SeriesEncoder, probes
from btprep.encoders.series import encode_windows
from btprep.layers import EMA, SMA, Difference, Log, ZScore
from btprep.testing import check_encoder
from tests.helpers import BARS, ROUND, assert_ratio_starts_at_one, small_agent, small_policy

pytestmark = pytest.mark.filterwarnings("error::btprep.BtprepWarning")

# The two rollouts are then one graph, which is compiled once.
AS_IN_THE_RATIO_CHECK = {"market": bp.Market(episode_bars=10), "workers": bp.Workers(envs=4, threads=1)}


class Apply(keras.layers.Layer):
    """A stateless layer, by a name that Keras can save."""

    def __init__(self, rule, **kwargs):
        super().__init__(**kwargs)
        self.rule = rule

    def call(self, x):
        return RULES[self.rule](x)


RULES = {
    "numpy": lambda x: tf.ensure_shape(tf.numpy_function(np.tanh, [x], tf.float32), x.shape),
    "position": lambda x: x + tf.sin(tf.range(tf.shape(x)[1], dtype=tf.float32))[:, None],
    "centre": lambda x: x - tf.reduce_mean(x, axis=1, keepdims=True),
    "across the batch": lambda x: x - tf.reduce_mean(x, axis=0),
    "random": lambda x: x + tf.random.normal(tf.shape(x)),
    "root": lambda x: tf.sqrt(x**2),
    "log": lambda x: tf.math.log(x**2),
    "stop": tf.argsort,
}


class Attend(keras.layers.Layer):
    def build(self, shape):
        self.attention = keras.layers.MultiHeadAttention(1, 4)
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x, use_causal_mask=True)


class Forgetful(keras.layers.Layer):
    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.gain = gain

    def call(self, x):
        return x[:, -1] * self.gain

    def get_config(self):
        return {"name": self.name}


class Loose(keras.layers.Layer):
    def build(self, shape):
        self.gain = tf.Variable(1.0)

    def call(self, x):
        return x[:, -1] * self.gain


class Subclassed(keras.Model):
    def __init__(self, units=2):
        super().__init__()
        self.dense = Dense(units)

    def call(self, x):
        return self.dense(x[:, -1])


class NoKeywords(keras.layers.Layer):
    def __init__(self, units):
        super().__init__()
        self.dense = Dense(units)

    def call(self, x):
        return self.dense(x[:, -1])


def stack(*layers):
    return keras.Sequential(layers)


def causal(*dilations, **options):
    return stack(
        *(Conv1D(4, 2, dilation_rate=d, activation="elu", **{"padding": "causal"} | options) for d in dilations)
    )


def built(**changes):
    return small_agent(small_policy(**changes)).fit(BARS, 0).policy.streams["market"]


@pytest.fixture
def probed(monkeypatch):
    """A stream with its plan, without the seconds that an agent takes to try XLA and to rehearse a save."""
    monkeypatch.setattr(probes, "xla_fault", lambda *_: None)

    def probed(features=("zscore(diff(log(close)), 8)",), **parts):
        stream = bp.Stream(features, **parts)
        stream.build_for(["close", "time"], plan=None)
        return stream

    return probed


def test_dropout_is_off_and_batch_norm_moves_between_rounds_so_the_ratio_starts_at_one():
    norm = BatchNormalization(momentum=0.5)
    encoder = stack(Flatten(), Dropout(0.9), norm, Dense(4))
    policy = small_policy(features=["zscore(diff(log(close)), 8) / 10 + 1"], encoder=encoder, window=5)
    agent = small_agent(policy, **AS_IN_THE_RATIO_CHECK)
    with pytest.warns(bp.BtprepWarning, match="switched off in Dropout"):
        agent.fit(BARS, 6 * ROUND)
    np.testing.assert_allclose(norm.moving_mean, 1, atol=0.15)
    assert np.max(norm.moving_variance) < 0.1  # with dropout on, it would be 9
    assert_ratio_starts_at_one(agent)


def test_an_encoder_that_xla_cannot_compile_still_trains_and_reloads(tmp_path):
    agent = small_agent(small_policy(encoder=stack(Apply("numpy"), Flatten(), Dense(3)), window=5))
    with pytest.warns(bp.BtprepWarning, match="XLA cannot compile"):
        agent.fit(BARS, 2 * ROUND).save(tmp_path)
    loaded = bp.load(tmp_path, custom_objects={"Apply": Apply})
    pd.testing.assert_frame_equal(loaded.backtest(BARS[:99]).frame, agent.backtest(BARS[:99]).frame)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (lambda: keras.layers.Lambda(lambda x: x[:, -1]), "cannot be saved"),
        (lambda: Forgetful(gain=9), "decide differently after saving"),
        (lambda: stack(Flatten(), Apply("across the batch")), "mixes the items of a batch"),
        (Loose, "add_weight"),
        (lambda: Subclassed(3), "Subclassed cannot be saved.*get_config"),
        (lambda: stack(keras.Input((7, 1)), Flatten(), Dense(2)), r"must turn \[B, 5, 1\] into \[B, D\], but fails"),
    ],
)
def test_an_unusable_encoder_is_reported_before_training(encoder, message):
    with pytest.raises(bp.ConfigError, match=message):
        built(encoder=encoder(), window=5)


@pytest.mark.filterwarnings("ignore:`build")
def test_plain_subclasses_reload_even_when_frozen_between_fits(tmp_path):
    encoders = {"model": Subclassed(), "layer": NoKeywords(3)}
    streams = {name: bp.Stream(["diff(log(close)) * 1000"], x, window=5) for name, x in encoders.items()}
    agent = small_agent(bp.FeedForwardPolicy(streams=streams, units=[4])).fit(BARS, ROUND)
    for encoder in encoders.values():
        encoder.trainable = False
    agent.save(tmp_path)
    loaded = bp.load(tmp_path, {"Subclassed": Subclassed, "NoKeywords": NoKeywords}).fit(BARS, ROUND)
    assert loaded.steps == 2 * ROUND
    for name, encoder in encoders.items():
        np.testing.assert_equal(loaded.policy.streams[name].encoder.get_weights(), encoder.get_weights())


def test_a_mixed_preprocessor_gets_raw_float64_prices_trains_and_keeps_the_fast_path(tmp_path):
    preprocessor = stack(Log(), Difference(1), ZScore(8), Conv1D(3, 3, padding="causal", dilation_rate=2))
    agent = small_agent(small_policy(features=["close"], preprocessor=preprocessor), **AS_IN_THE_RATIO_CHECK)
    tiny_moves = BARS.assign(**{name: BARS[name] + 1e7 for name in ("open", "high", "low", "close")})
    stream = agent.fit(tiny_moves, 0).policy.streams["market"]
    assert (stream.plan.lookback, stream.plan.along_series) == (1 + 7 + 4, True)

    scores = bp.compute_features(tiny_moves, ["zscore(diff(log(close)), 8)"]).fillna(0).to_numpy("float32")
    expected = stream.encoder.encode_series(preprocessor.layers[-1](scores[None]))[0]
    encodings = agent.read_out(tiny_moves).encodings["market"]
    np.testing.assert_allclose(encodings, expected[-len(encodings) :], atol=1e-4)

    before = preprocessor.get_weights()[0]
    agent.fit(BARS, 2 * ROUND).save(tmp_path)
    assert (preprocessor.get_weights()[0] != before).all()
    assert_ratio_starts_at_one(agent)
    pd.testing.assert_frame_equal(*(x.read_out(tiny_moves).encodings["market"] for x in (bp.load(tmp_path), agent)))


@pytest.mark.parametrize(
    ("preprocessor", "lookback"),
    [
        (lambda: Dense(2), 0),
        (lambda: SMA(300), 299),
        (lambda: causal(1, 2, 200, kernel_initializer="zeros"), 203),
        (lambda: stack(keras.layers.ZeroPadding1D((900, 0)), keras.layers.Cropping1D((0, 900))), 900),
        (lambda: EMA(10), EMA(10).lookback),
    ],
)
def test_a_preprocessors_lookback_is_declared_or_measured(preprocessor, lookback, probed):
    assert probed(preprocessor=preprocessor()).plan.lookback == lookback


def test_a_float32_input_is_a_warning_only_in_front_of_raw_prices(probed):
    probed(preprocessor=stack(keras.Input((None, 1)), ZScore(4)))
    with pytest.warns(bp.BtprepWarning, match='dtype="float64"'):
        probed(features=["close"], preprocessor=stack(keras.Input((None, 1)), ZScore(4)))


@pytest.mark.slow
def test_a_recurrent_preprocessor_needs_a_declared_lookback():
    preprocessor = keras.layers.GRU(3, return_sequences=True)
    with pytest.raises(bp.ConfigError, match="lookback = 256"):
        built(preprocessor=preprocessor)
    preprocessor.lookback = 40
    assert built(preprocessor=preprocessor, separate_critic=True).plan.lookback == 40


def test_a_large_channel_does_not_hide_a_look_ahead_in_a_small_one():
    x = keras.Input((None, 2))
    both = keras.layers.Concatenate()([Conv1D(2, 3, padding="same", name="peek")(x[..., :1]), x[..., 1:]])
    with pytest.raises(bp.ConfigError, match="'peek'"):
        built(features=["diff(log(close))", "volume * 1000"], preprocessor=keras.Model(x, both))


@pytest.mark.parametrize(
    ("preprocessor", "message"),
    [
        (lambda: stack(Dense(2), Conv1D(2, 3, padding="same", name="peek"), Dense(2)), "looks ahead.*Conv1D 'peek'"),
        (lambda: Conv1D(2, 2, padding="same", kernel_initializer="zeros", name="later"), "looks ahead.*'later'"),
        (lambda: stack(causal(1), Apply("centre", name="whole")), "looks ahead.*Apply 'whole'"),
        (lambda: Apply("across the batch"), "mixes the items of a batch"),
        (lambda: Conv1D(2, 3), "Keep every row"),
    ],
)
def test_an_unsound_preprocessor_is_refused_by_name(preprocessor, message):
    with pytest.raises(bp.ConfigError, match=message):
        built(preprocessor=preprocessor())


@pytest.mark.parametrize("padding", ["causal", "valid"])
def test_a_wrapped_causal_model_gets_the_fast_path(padding):
    stream = built(encoder=SeriesEncoder(causal(1, 2, 4, padding=padding), window=8))
    x = np.random.default_rng(0).normal(size=(2, 20, 1)).astype("float32")
    assert stream.plan.along_series
    np.testing.assert_allclose(stream.encode_features(x)[..., :4], encode_windows(stream.encoder, x, 8), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: causal(1, 2, 5), "further than the window"),
        (lambda: causal(1, 2, 5, kernel_initializer="zeros"), "further than the window"),
        (lambda: causal(1, 4, 64), "further than the window"),
        (lambda: keras.layers.GRU(2, return_sequences=True), "recurrent"),
        (Attend, "further than the window"),
        (lambda: stack(Apply("position"), Dense(2)), "position embedding"),
        (lambda: causal(2, padding="same"), "later bars"),
        (lambda: stack(keras.Input((8, 1)), keras.layers.Reshape((8, 1))), "cannot run on more bars"),
    ],
)
def test_one_that_would_differ_runs_per_window_and_says_why(model, reason, probed):
    with pytest.warns(bp.BtprepWarning, match=reason):
        stream = probed(encoder=SeriesEncoder(model(), window=8))
    rng = np.random.default_rng(0)
    for weight in stream.trainable_weights:
        weight.assign_add(rng.normal(0, 0.7, weight.shape))
    x = rng.normal(size=(2, 20, 1)).astype("float32")
    np.testing.assert_allclose(stream.encode_features(x)[:, 3], stream.encoder.model(x[:, 3:11])[:, -1], atol=1e-5)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (lambda: Dense(3), r"into \[B, D\], but it turns \[4, 6, 3\] into \[4, 6, 3\]"),
        (lambda: stack(Flatten(), Apply("across the batch")), "mixes the items"),
        (lambda: stack(Flatten(), Apply("random")), "another result"),
        (lambda: stack(Flatten(), Apply("log")), "not finite on zeros"),
        (lambda: stack(Flatten(), Apply("root")), "gradient that is not finite on zeros"),
        (lambda: stack(Flatten(), Dense(3, name="lost"), Apply("stop"), Dense(2)), "no gradient.*lost/kernel"),
        (lambda: stack(Flatten(), Apply("numpy")), "XLA cannot"),
        (lambda: SeriesEncoder(causal(9), window=6), "further than the window"),
        (lambda: Forgetful(gain=9), "after saving"),
    ],
)
def test_check_encoder_says_what_is_wrong(encoder, message):
    with pytest.raises(AssertionError, match=message):
        check_encoder(encoder(), window=6)


class Joining(bp.RecurrentPolicy):
    def join(self, encoding, last_return, account, last_action):
        return encoding


@pytest.mark.parametrize(
    ("kind", "settings", "skips"),
    [
        (bp.RecurrentPolicy, {}, True),
        (bp.RecurrentPolicy, {"skip_connection": False}, False),
        (bp.RecurrentPolicy, {"features": ["close"]}, False),
        (Joining, {}, False),
    ],
)
def test_the_newest_features_go_round_an_encoder_of_ones_own_unless_that_would_surprise(kind, settings, skips):
    settings = {"features": ["zscore(close, 4)"], "window": 3, "units": 2} | settings
    policy = kind(encoder=keras.Sequential([Flatten(), Dense(5)]), **settings)
    policy.build_for(["close"], choices=3)
    x = np.arange(5, dtype=np.float32).reshape(1, 5, 1) / 4
    encoded = policy.streams["market"].encode_channels(x)
    np.testing.assert_allclose(encoded[..., 5:], np.tanh(x[:, 2:, : int(skips)]), rtol=1e-6)
