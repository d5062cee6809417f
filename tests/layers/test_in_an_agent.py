import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from btprep.encoders import CausalConv
from btprep.layers import Rolling, register


@register("rose")
class Rose(Rolling):
    def compute(self, x, period):
        return tf.sign(x[:, period - 1 :] - x[:, : 1 - period])


@register("tomorrow")
class Tomorrow(Rolling):
    def compute(self, x, period):
        return tf.roll(x, -1, axis=1)


def agent_with(*features):
    policy = bp.RecurrentPolicy(features=features, encoder=CausalConv(window=2, filters=4), units=[4])
    return bp.Agent(policy, algorithm=bp.PPO(unroll=8, epochs=1, minibatches=1), workers=bp.Workers(envs=4, threads=1))


@pytest.fixture(scope="module")
def market():
    return bp.split(bp.synthetic.autocorrelated(3000), test=0.1)


@pytest.fixture(scope="module")
def trained(market):
    learned = ["ewzscore(close, 4, learn=True)", "(close - ema(close, 3, learn=True)) / atr(9)"]
    rules = ["where(diff(close) > 0, sqrt(diff(close)), -1)", "hold(rsi(close, 5) < 30, cross(close, open) > 0)"]
    agent = agent_with(*learned, *rules, "standardise(diff(close))", "time_of_day()", "rose(close, [2, 5])")
    return agent.fit(market[0], steps=320, progress=False)


def features_of(agent):
    return agent.policy.streams["market"].features


def test_periods_train_inside_a_policy(trained):
    periods = [layer.current_periods[0] for layer in features_of(trained).stages if getattr(layer, "learn", False)]
    assert (np.abs(np.subtract(periods, [4, 3])) > 1e-6).all()


def test_learned_fitted_and_own_layers_are_saved_with_the_agent(trained, market, tmp_path):
    train, test = market
    trained.save(tmp_path / "run")
    loaded = bp.load(tmp_path / "run")
    tables = (bp.compute_features(test, features_of(agent)) for agent in (loaded, trained))
    pd.testing.assert_frame_equal(*tables, check_exact=True)
    pd.testing.assert_frame_equal(loaded.backtest(test, train).frame, trained.backtest(test, train).frame)


def test_a_layer_that_looks_ahead_is_refused_before_training(market):
    with pytest.raises(bp.ConfigError, match="Tomorrow looks ahead"):
        agent_with("tomorrow(close, 2) - close").fit(market[0], steps=32, progress=False)
