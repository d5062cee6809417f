"""Forecasters, beyond what every kind of strategy does."""

import keras
import numpy as np
import pytest

import btprep as bp
from btprep.layers import Features
from tests.strategies.kinds import TEST, TRAIN, agent_of, forecaster


def test_its_position_is_the_expression_of_the_models_own_forecasts_from_the_first():
    policy = agent_of("forecaster").policy
    forecasts = policy.data.predict(policy.model, TEST).iloc[:, 0].astype(float)
    seeded = forecasts[1:].copy()
    seeded.iloc[0] = forecasts[:2].mean()
    expected = seeded.ewm(span=2, adjust=False).mean().clip(-1, 1)
    found = bp.Agent(policy, bp.Market()).backtest(TEST).frame.target
    assert found.index.equals(expected.index)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_with_stretches_a_short_lead_in_and_two_outputs_it_is_the_same_live():
    """A short lead-in makes a forecast depend on where its stretch began."""
    policy = forecaster(stretch=5, lead_in=8, outputs=2, position="forecast_1 - forecast_0 * (close > open)")
    policy.data.features.adapt(TRAIN)
    agent = bp.Agent(policy, bp.Market())
    expected, trader = agent.backtest(TEST).frame.target, agent.live()
    found = [trader.step(bar) for bar in TEST.itertuples()]
    assert found[:11] == [None] * 11
    np.testing.assert_allclose(found[11:], expected, atol=1e-5)


def test_it_learns_a_planted_pattern_from_several_instruments_and_keeps_its_best_epoch():
    bars = {name: bp.synthetic.autocorrelated(900, correlation=0.6, seed=n) for n, name in enumerate("ab")}
    train, validation = bp.split(bars | {"short": bars["a"][-200:][:10]}, 0.3)
    policy = forecaster(position="sign(forecast)")
    policy.model.compile(keras.optimizers.Adam(0.02), "mae")
    agent = bp.Agent(policy, bp.Market(fee=0, symbols=["a", "b"])).fit(train, validation=validation, progress=False)
    assert agent.backtest(validation)["a"].trained_on == 1
    unseen = bp.synthetic.autocorrelated(900, correlation=0.6, seed=5)
    assert agent.backtest(unseen).verdict().edge


def test_a_model_that_comes_trained_counts_its_training_bars():
    policy = forecaster()
    policy.data.training(TRAIN)
    assert bp.Agent(policy, agent_of("forecaster").market).backtest(TRAIN).trained_on == 1


def test_mistakes_are_explained():
    policy = forecaster()
    other = bp.layers.ForecastData(Features("close", ["close"]), window=4, target="close")
    for arguments, message in [
        ((policy.model, other), "does not hold data.features"),
        ((policy.model, policy.data, "sign(close)"), "ignores the model"),
        ((policy.data, policy.model), "takes a Keras model and its ForecastData"),
    ]:
        with pytest.raises(bp.ConfigError, match=message):
            bp.Forecaster(*arguments)
    for members, weights, message in [
        ([], None, "one or more"),
        ([policy], [1, 2], "must be 1"),
        ([policy], [-1], "-1"),
    ]:
        with pytest.raises(bp.ConfigError, match=message):
            bp.Ensemble(members, weights)
    with pytest.raises(bp.ConfigError, match="must be an Agent"):
        bp.Ensemble([bp.RecurrentPolicy()])
