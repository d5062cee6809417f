import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import stats

import btprep as bp
from btprep.encoders import CausalConv
from btprep.strategies.policies.heads import Gaussian
from tests.helpers import BARS, ROUND, assert_ratio_starts_at_one, decide, lively, small_agent, small_policy, weights_of

FEATURES = ["zscore(diff(log(close)), 8)"]


class MarketOnly(bp.FeedForwardPolicy):
    def join(self, encoding, last_return, account, last_action):
        return encoding


class Preset(bp.RecurrentPolicy):
    def __init__(self, width, **settings):
        super().__init__(FEATURES, CausalConv(4, width), cell="gru", **settings)


def several_streams(**settings):
    shared = CausalConv(4, filters=3)
    streams = {
        "fast": bp.Stream(FEATURES, shared),
        "slow": bp.Stream(["zscore(diff(log(close), 6), 20)"], shared),
        "history": bp.AccountStream(["position", "drawdown"], keras.layers.Flatten(), window=3),
    }
    return bp.RecurrentPolicy(streams=streams, units=[5], **settings)


KINDS = {
    "feed-forward": (lambda: bp.FeedForwardPolicy(FEATURES, window=5, units=[6, 4]), {}),
    "streams and a critic": (lambda: several_streams(cell="layer_norm_lstm", separate_critic=True), {}),
    "a Keras cell and a continuous position": (
        lambda: bp.RecurrentPolicy(FEATURES, window=5, cell=keras.layers.SimpleRNNCell(5)),
        {"positions": [-0.5, 2], "continuous": True},
    ),
}


@pytest.mark.parametrize(
    ("make", "market"),
    [pytest.param(*x, id=name, marks=[pytest.mark.slow] * ("critic" in name)) for name, x in KINDS.items()],
)
def test_each_kind_trains_every_weight_reloads_and_agrees_with_backtrader(make, market, tmp_path):
    # With the ratio check's episodes and threads, the two rollouts are one graph, which is compiled once.
    market, workers = bp.Market(episode_bars=10, **market), bp.Workers(envs=4, threads=1)
    agent = lively(small_agent(make(), market=market, workers=workers))
    assert_ratio_starts_at_one(agent)
    before = agent.policy.get_weights()
    agent.fit(BARS, 2 * ROUND).save(tmp_path)
    assert all((new != old).any() for new, old in zip(agent.policy.get_weights(), before, strict=True))
    frame = agent.backtest(BARS[:200]).frame
    assert frame.target.nunique() > 1
    assert frame.target.between(min(agent.market.positions), max(agent.market.positions)).all()
    pd.testing.assert_frame_equal(bp.load(tmp_path).backtest(BARS[:200], engine="backtrader").frame, frame, atol=1e-4)


def test_one_encoder_passed_twice_stays_one_after_loading_and_the_critic_has_its_own(tmp_path):
    small_agent(several_streams(separate_critic=True)).fit(BARS, 0).save(tmp_path)
    encoders = {name: stream.encoder for name, stream in bp.load(tmp_path).policy.market_streams().items()}
    assert encoders["fast"] is encoders["slow"]
    assert encoders["critic-fast"] is encoders["critic-slow"] is not encoders["fast"]
    assert (encoders["critic-fast"].get_weights()[0] != encoders["fast"].get_weights()[0]).all()


def test_a_separate_critic_sends_no_gradient_to_the_actor():
    policy = lively(small_agent(small_policy(separate_critic=True))).policy
    specs = policy.input_specs(policy.warmup + 2, steps=2)
    with tf.GradientTape() as tape:
        value = policy({name: tf.ones([1, *spec.shape[1:]], spec.dtype) for name, spec in specs.items()})[0].value
    weights = [[weight.value for weight in trunk.trainable_weights] for trunk in policy.trunks]
    actor, critic = tape.gradient(value, weights, unconnected_gradients="zero")
    assert not any(np.any(gradient) for gradient in actor)
    assert any(np.any(gradient) for gradient in critic)


def test_an_account_window_slides_and_empties_at_an_episodes_start():
    stream = bp.AccountStream(["exposure"], keras.layers.Flatten(), window=3)
    stream.build_for([], plan=None)
    seen = tf.constant(np.arange(1.0, 5)[:, None, None] * (np.arange(7) == 2), tf.float32)
    windows, memory = stream.unroll(seen, tf.constant([[7.0, 8, 9]]), keep=tf.constant([1.0, 1, 0, 1])[:, None, None])
    assert windows[:, 0].numpy().tolist() == [[8, 9, 1], [9, 1, 2], [0, 0, 3], [0, 3, 4]]
    assert memory.numpy().tolist() == [[0, 3, 4]]


def test_the_gaussian_matches_scipy():
    decision = Gaussian(tf.constant([[0.2, -1.0]]), tf.math.log([[0.5, 2.0]]), value=None)
    normal = stats.norm([0.2, -1], [0.5, 2])
    assert float(decision.log_prob([[1.0, 0.0]])[0]) == pytest.approx(normal.logpdf([1, 0]).sum())
    assert float(decision.entropy()[0]) == pytest.approx(normal.entropy().sum())
    np.testing.assert_allclose(decision.choose(tf.constant([[[2.0], [0.0]]])), [[1.2, -1]])


def test_a_subclass_overrides_one_stage(tmp_path):
    agent = lively(small_agent(MarketOnly(FEATURES, window=5, units=[4])))
    values = agent.read_out(BARS[:200]).values
    np.testing.assert_allclose(agent.read_out(BARS[100:200], history=BARS[:100]).values, values[-100:], atol=1e-5)
    agent.save(tmp_path)
    np.testing.assert_array_equal(weights_of(bp.load(tmp_path, {"MarketOnly": MarketOnly})), weights_of(agent))


@pytest.mark.parametrize("algorithm", [bp.Direct(), bp.PPO()])
def test_a_join_that_mixes_steps_is_refused(algorithm):
    class Centred(bp.FeedForwardPolicy):
        def join(self, encoding, last_return, account, last_action):
            return encoding - keras.ops.mean(encoding, axis=0)

    with pytest.raises(bp.ConfigError, match=r"Centred\.join mixes the items of a batch, which hold later bars"):
        bp.Agent(Centred(FEATURES, window=2, units=[2]), algorithm=algorithm).fit(BARS, 0)


def test_a_subclass_with_its_own_constructor_reloads(tmp_path):
    agent = lively(small_agent(Preset(3, units=[2])))
    agent.save(tmp_path)
    assert decide(bp.load(tmp_path, {"Preset": Preset})) == decide(agent)


def test_the_read_out_explains_the_backtest():
    agent = lively(small_agent())
    readout, frame = agent.read_out(BARS), agent.backtest(BARS).frame
    pd.testing.assert_series_equal(readout.probabilities.idxmax(axis=1).astype(float), frame.target, check_names=False)
    np.testing.assert_allclose(readout.probabilities.sum(axis=1), 1, atol=1e-5)
    pd.testing.assert_frame_equal(readout.features["market"], bp.compute_features(BARS, FEATURES).loc[frame.index])
    last_window = readout.features["market"].to_numpy("float32")[None, -5:]
    expected = agent.policy.streams["market"].encoder(last_window)[0]
    np.testing.assert_allclose(readout.encodings["market"].iloc[-1], expected, atol=1e-5)


def test_the_summary_has_each_stage_with_its_shape_weights_warm_up_and_path(capsys):
    agent = small_agent(several_streams(cell="gru"))
    with pytest.raises(bp.ConfigError, match=r"summary\(bars\)"):
        agent.summary()
    agent.summary(BARS)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:8]] == [
        "fast features Features [B, T, 1] 0 8 fast path: once, then cached",
        "fast encoder CausalConv [B, T, 3] 30 3 fast path: along the series",
        "slow features Features [B, T, 1] 0 25 fast path: once, then cached",
        "slow encoder CausalConv [B, T, 3] shared 3 fast path: along the series",
        "history encoder Flatten [B, T, 6] 0 0 per window, inside the loop",
        "trunk core GRUCell [B, T, 5] 405 step by step",
        "head CategoricalHead [B, T, 4] 24 all steps at once",
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bp.RecurrentPolicy(FEATURES, streams={"a": bp.Stream()}), "features belongs to one of them"),
        (lambda: bp.RecurrentPolicy(streams={"a": bp.AccountStream()}), "one or more of the market"),
        (lambda: bp.RecurrentPolicy(streams=[bp.Stream()]), "must map"),
        (lambda: bp.RecurrentPolicy(streams={"a": bp.Stream(windw=3)}), "Did you mean 'window'"),
        (lambda: bp.RecurrentPolicy(cell=keras.layers.GRUCell(3), units=[4]), "leave units out"),
        (lambda: bp.RecurrentPolicy(cell=keras.layers.GRU(3)), "Pass its .cell"),
        (lambda: bp.RecurrentPolicy(cell=keras.layers.Dense(3)), "must be a Keras RNN cell"),
        (lambda: bp.FeedForwardPolicy(cell="gru"), "no setting 'cell'"),
        (
            lambda: bp.RecurrentPolicy(
                streams={"a": bp.Stream(FEATURES, c := CausalConv()), "b": bp.Stream(encoder=c)}
            ),
            r"must turn \[B, 32, 3\]",
        ),
    ],
)
def test_a_mistake_is_explained(make, message):
    with pytest.raises(bp.ConfigError, match=message):
        small_agent(make()).fit(BARS, 0)
