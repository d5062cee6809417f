"""Deep policies under `Direct`: the linear path, the smoothed score, and what Keras users expect of their layers."""

import functools
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras.layers import BatchNormalization, Dense, Dropout, Embedding, Flatten

import btprep as bp
from benchmarks import faint_edges
from btprep.data.instruments import as_instruments
from btprep.learning.direct.members import Rates, TrainingBatch
from btprep.learning.trainer import FitJob
from btprep.strategies.policies.scores import LINEAR_PATH, SPANS, SmoothedScore
from networks.revin import RevIN
from tests.helpers import run_python
from tests.learning.test_direct import BARS, daily, same_weights, sharpe
from tests.strategies import test_every_kind as ways
from tests.test_docs import blocks

MOVE = ["100 * returns(close)"]
SMALL = {"members": 2, "patience": 5, "unroll": 32, "batch_size": 8}


def stack(*layers):
    return keras.Sequential(list(layers))


def test_the_score_is_a_sum_of_moving_averages_that_restarts_with_an_episode():
    rng, layer = np.random.default_rng(0), SmoothedScore()
    x, keep = rng.normal(size=(40, 1, 1, 3)).astype("f"), (np.arange(40) != 25).astype("f")[:, None, None]
    layer.build(x.shape)
    layer.centre.assign([0.1, 0.2, 0.3, 0.4])
    found, _ = layer(x, tf.ones([40, 1, 1, 1]), tf.zeros([1, 4]), keep)
    outputs = x[:, 0, 0] @ layer.kernel.numpy() - layer.centre.numpy()

    def averaged(part):
        series = (pd.Series([0, *part[:, k]]).ewm(span=span, adjust=False).mean()[1:] for k, span in enumerate(SPANS))
        return sum(each * span**0.5 for each, span in zip(series, SPANS, strict=True))

    np.testing.assert_allclose(np.ravel(found), [*averaged(outputs[:25]), *averaged(outputs[25:])], atol=1e-5)


def test_in_training_no_score_depends_on_a_later_step_of_its_own_sequence():
    layer, x = SmoothedScore(), np.random.default_rng(0).normal(size=(10, 2, 1, 3)).astype("f")
    later = x + 5.0 * (np.arange(10)[:, None] > [5, 99])[..., None, None].astype("f")
    rest = tf.ones([10, 2, 1, 1]), tf.zeros([2, 4]), tf.ones([10, 2, 1])
    first, second = (layer(each, *rest, training=True)[0].numpy() for each in (x, later))
    np.testing.assert_allclose(first[:6, 0], second[:6, 0], atol=1e-6)
    assert not np.allclose(first[:6, 1], second[:6, 1], atol=1e-3)


def built(policy, bars=BARS, **settings):
    return bp.Agent(policy, bp.Market(fee=0.0005), bp.Direct(**SMALL | settings)).fit(bars, 0)


def test_the_linear_path_reads_only_the_columns_that_the_features_read():
    bars = bp.synthetic.factor(600, columns=2, useful=0).bars

    def columns_of(*features, **settings):
        streams = built(bp.FeedForwardPolicy(features or None, "none", **settings), bars).policy.market_streams()
        return streams[LINEAR_PATH].features.columns_read if LINEAR_PATH in streams else None

    assert columns_of("x1", *MOVE) == ["close", "x1"]
    assert columns_of() == ["open", "high", "low", "close", "volume", "x0", "x1", "time"]
    assert columns_of("x1", linear_path=False) is None


def update_of(agent):
    """Return a function of a seed that takes one update, and gives each weight's move and the loss's terms."""
    trainer = agent._state.trainer
    members, blocks = trainer.members, trainer.prepare(FitJob(as_instruments(BARS))).work
    sequences, _, counted = blocks.batch(0, 0.5, np.ones(2, bool))
    (member,) = members.starting_from([members.policy_weights()])
    returns = np.ones((*counted.shape[1:], 1), np.float32)
    given = Rates(**dict.fromkeys(Rates._fields, 0.0) | {"learning_rate": 0.01, "risk": 0.01})
    update = tf.function(members._update, autograph=False)

    def run(seed):
        arguments = member, TrainingBatch(sequences, returns, np.int32(seed)), counted[0], given
        after, terms = update(*tf.nest.map_structure(tf.convert_to_tensor, arguments))
        moves = tf.split(after.optimiser.weights - member.optimiser.weights, members._adam.sizes)
        return dict(zip(map(id, agent.policy.trainable_weights), moves, strict=True)), terms

    return run


def small(encoder, kind=bp.FeedForwardPolicy, **settings):
    return kind(MOVE, encoder, window=3, linear_path=False, **settings)


@pytest.mark.parametrize("where", ["encoder", "cell"])
def test_dropout_follows_the_seed_in_training_and_is_off_in_a_backtest(where):
    encoder = stack(Flatten(), Dropout(0.5 * (where == "encoder")), norm := BatchNormalization(), Dense(4))
    cell = keras.layers.LSTMCell(4, dropout=0.3 * (where == "cell"), recurrent_dropout=0.3 * (where == "cell"))
    agent = built(small(encoder, bp.RecurrentPolicy, cell=cell))
    losses = [float(terms["loss"]) for _, terms in map(update_of(agent), [0, 1, 0])]
    assert losses[0] == losses[2] != losses[1]
    assert norm.trainable
    assert (norm.moving_variance.numpy() == 1).all()
    assert np.array_equal(*(agent.policy.streams["market"].encoder(np.ones((1, 3, 1))) for _ in range(2)))


class Adds7(keras.layers.Layer):
    def call(self, x):
        self.add_loss(7 + 0 * tf.reduce_sum(x))
        return x


def test_regularisers_enter_the_loss_and_a_layer_may_have_its_own_rate():
    first = Dense(4, name="first", kernel_regularizer=keras.regularizers.L2(1000))
    agent = built(small(stack(Flatten(), first, Adds7())), weight_decay=0, layer_rates={"first": 1e-3, "core": 0})
    moves, terms = update_of(agent)(0)
    kernel = first.kernel.numpy().ravel()
    assert float(terms["loss"]) == pytest.approx(1000 * (kernel**2).sum() + 7, abs=0.5)
    np.testing.assert_allclose(moves[id(first.kernel)], -1e-3 * np.sign(kernel), rtol=0.01)
    assert not any(np.any(moves[id(x)]) for x in agent.policy.trunks[0].core.weights)
    with pytest.raises(bp.ConfigError, match=r"layer_rates has 'encodr'.*encoder"):
        built(small(stack(Flatten(), Dense(2))), layer_rates={"encodr": 0})


def mean_loss(returns, mask):
    return -tf.reduce_sum(returns * mask) / tf.reduce_sum(mask)


def test_an_objective_of_the_users_gets_real_returns_and_is_saved_by_its_name(tmp_path):
    algorithm = bp.Direct(objective=mean_loss)
    assert float(algorithm.score(tf.constant([[1.0, 3, 99]]), tf.constant([[1.0, 1, 0]]), 0.01)) == pytest.approx(-0.02)
    bp.Agent(bp.SparsePolicy(MOVE), algorithm=algorithm).fit(BARS, 0).save(tmp_path)
    assert bp.load(tmp_path, custom_objects={"mean_loss": mean_loss}).algorithm == algorithm
    with pytest.raises(bp.ConfigError, match="your function 'mean_loss', and a run holds no code"):
        bp.load(tmp_path).algorithm.score(tf.ones([1, 2]), tf.ones([1, 2]), 1.0)
    with pytest.raises(bp.ConfigError, match="must give one number"):
        bp.Direct(objective=lambda returns, mask: returns).score(tf.ones([1, 2]), tf.ones([1, 2]), 1.0)


def test_an_embedding_passes_the_checks_and_a_normalising_encoder_takes_raw_prices():
    bars = BARS.assign(kind=np.arange(len(BARS)) % 100)
    bp.testing.check_encoder(stack(Embedding(3, 2), Flatten()), window=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", bp.BtprepWarning)
        built(bp.FeedForwardPolicy(["kind"], stack(Embedding(100, 2), Flatten()), window=2, linear_path=False), bars)
        built(bp.FeedForwardPolicy(["close"], RevIN(bp.encoders.CausalConv(4, 4)), linear_path=False))
    for activation in (None, "tanh"):
        with pytest.warns(bp.BtprepWarning, match="Badly scaled features: 'close'"):
            built(bp.FeedForwardPolicy(["close"], stack(Flatten(), Dense(4, activation)), window=4, linear_path=False))


def curved(seed):
    """Make daily bars that rise three bars after a large move of either sign, beside a plain autocorrelation."""
    bars, rng, returns = daily(0, seed), np.random.default_rng(seed), [0.0] * 3
    for shock in rng.normal(size=len(bars) - 3):
        returns.append(shock + 0.2 * returns[-1] + min(abs(returns[-3]), 2) * 0.7 - 0.6)
    close = 100 * np.exp(np.cumsum(returns) / 100)
    ends = np.array([np.r_[100, close[:-1]], close])
    return bars.assign(open=ends[0], high=ends.max(axis=0), low=ends.min(axis=0), close=close)


def deep_agent(**settings):
    encoder = stack(Flatten(), Dense(8, "elu"), Dropout(0.05))
    return bp.Agent(
        bp.FeedForwardPolicy(MOVE, encoder, window=3, units=[8]), ways.MARKET, bp.Direct(**SMALL | settings)
    )


@functools.cache
def trained():
    return deep_agent().fit(curved(0), progress=False)


@pytest.mark.slow
def test_the_network_adds_to_the_linear_path_and_a_cap_and_a_save_change_nothing(tmp_path):
    agent, test = deep_agent().fit(curved(0), 1, progress=False), curved(1)
    assert (agent.held_out.network, trained().held_out.network) == (False, True)
    assert "Its network added nothing" in str(agent.held_out)
    assert sharpe(trained().backtest(test)) > sharpe(agent.backtest(test)) > 0
    agent.fit(curved(0), 31 * 32 * 8, progress=False).save(tmp_path)
    assert same_weights(bp.load(tmp_path).fit(curved(0), progress=False), trained())


@pytest.mark.slow
@pytest.mark.parametrize("way", [ways.audited, ways.live, ways.exported, ways.in_onnx, ways.reported])
def test_it_decides_as_its_backtest_does(way, tmp_path):
    expected = trained().backtest(ways.TEST, ways.TRAIN).frame.target
    assert expected.nunique() > 20
    if (found := way(trained(), tmp_path)) is not None:
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_ppo_starts_from_both_the_network_and_the_linear_path():
    ppo = bp.Agent(trained().policy, bp.Market(continuous=True), bp.PPO(unroll=8), bp.Workers(envs=4))
    taught, found = (x.backtest(curved(1)).frame.target for x in (trained(), ppo))
    assert taught.corr(found) > 0.9
    assert ppo.fit(curved(1), 1, progress=False).steps


@pytest.mark.slow
def test_it_follows_an_objective_of_the_users_even_to_a_loss():
    agent = deep_agent(objective=mean_loss, stay_flat=False).fit(curved(0), progress=False)
    assert agent.backtest(curved(1)).total_return < -0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["interaction", "chain"])
def test_it_finds_most_of_a_faint_edge_from_raw_channels(name):
    found = faint_edges.measure(
        faint_edges.CASES[name]._replace(policy=lambda: faint_edges.deep_policy(name)), range(1)
    )
    assert (found["direct"] > 0.65 * found["best"]).all()


@pytest.mark.slow
def test_both_examples_of_the_guide_learn_at_the_default_fee(tmp_path):
    printed = run_python("\n".join(blocks("docs/guides/policy.md", "python")), cwd=tmp_path)
    assert "It trades on its network" in printed
    assert printed.count("An edge") == 2, printed
