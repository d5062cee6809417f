"""`explain`, and the signs of overfitting, on strategies whose workings are known."""

import keras
import numpy as np
import pandas as pd
import pytest

import btprep as bp
from btprep.evaluation import overfitting
from btprep.evaluation.explanation import _shuffled
from btprep.layers import Features, ForecastData
from tests.helpers import BARS, ROUND, small_agent, small_policy
from tests.market.markets import trade

FREE = bp.Market(fee=0)
RNG = np.random.default_rng(0)
WITH_COLUMNS = BARS.assign(useful=np.sign(BARS.close.diff().shift(-1)).fillna(0), noise=RNG.normal(size=len(BARS)))


def test_shuffling_moves_every_block_of_the_traded_rows_and_nothing_else():
    table = BARS[:230].assign(open=np.arange(230.0))
    values = _shuffled(table, [0], rows=200, seed=0)
    np.testing.assert_array_equal(values[:, 1:], table.iloc[:, 1:])
    assert values[:30, 0].tolist() == list(range(30))
    blocks = values[30:, 0].reshape(20, 10)
    assert (np.diff(blocks) == 1).all()
    assert sorted(blocks[:, 0]) == list(range(30, 230, 10))
    assert (blocks[:, 0] != np.arange(30, 230, 10)).all()


def test_of_an_ensemble_the_member_that_knows_comes_first_and_its_response_is_its_weight():
    rules = bp.Ensemble([bp.Rule("sign(noise)"), bp.Rule("useful")], weights=[1, 3])
    agent = bp.Agent(rules, FREE)
    found = agent.explain({"a": WITH_COLUMNS[600:], "b": WITH_COLUMNS[900:]}, history={"a": WITH_COLUMNS[:600]})
    assert found.importance.index.tolist() == ["useful", "sign(noise)"]
    assert found.importance["useful"] == pytest.approx(found.sharpe, rel=0.1)
    assert abs(found.importance["sign(noise)"]) < 0.1 * found.sharpe
    response = found.responses["useful"].set_index("value")["target"]
    traded = pd.concat([WITH_COLUMNS[600:], WITH_COLUMNS[900:]])
    expected = (0.75 * traded.useful + 0.25 * np.sign(traded.noise)).groupby(traded.useful).mean()
    assert response.to_dict() == pytest.approx(expected.to_dict())
    assert len(found.plot().axes) == 3


def test_a_forecasters_features_are_shuffled_inside_its_model():
    features = Features(["ema(noise, [2, 3])", "useful"], ["noise", "useful"])
    data = ForecastData(features, window=1, target="useful")
    layers = [features, keras.layers.Cropping1D((data.lead_in, 0)), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([data.input(), *layers])
    model.layers[-1].set_weights([np.array([[0], [0], [1]]), np.zeros(1)])
    agent = bp.Agent(bp.Forecaster(model, data), FREE)
    found = agent.explain(WITH_COLUMNS[:400], repeats=1)
    assert found.sharpe == agent.backtest(WITH_COLUMNS[:400]).statistics().loc["sharpe", "agent"]
    assert found.importance.to_dict() == {"useful": pytest.approx(found.sharpe, rel=0.2), "ema(noise, [2, 3])": 0}
    assert found.responses["ema(noise, [2, 3])"]["channel"].nunique() == 2


def test_a_policys_trainable_feature_that_it_ignores_changes_nothing():
    features = ["useful", "ema(noise, 2, learn=True, max_period=3)"]
    market = bp.Market(fee=0, trusted=["useful"])
    agent = small_agent(small_policy(features=features), market=market).fit(WITH_COLUMNS, 0)
    for weight in agent.policy.trainable_weights:
        if "kernel" in weight.name:
            weight.assign(RNG.normal(0, 20 if "head" in weight.path else 1, weight.shape))
    first = agent.policy.streams["market"].encoder.kernels[0]
    first.assign(first * np.array([1, 0, 1, 0])[:, None])
    importance = agent.explain(WITH_COLUMNS[:400], repeats=1).importance
    assert importance[features[1]] == 0
    assert importance["useful"] != 0


def test_many_passes_over_few_bars_get_a_warning_and_both_figures_are_reported(monkeypatch):
    monkeypatch.setattr(overfitting, "MAX_PASSES", 2)
    train, test = BARS[:62], BARS[62:200]
    agent = small_agent().fit(train, ROUND, progress=False)
    with pytest.warns(bp.BtprepWarning, match="96 steps are 3 passes over only 30 bars"):
        agent.fit(train, 2 * ROUND, progress=False)
    table = overfitting.side_by_side(
        overfitting.in_sample(agent._state.backtester, train), {"": agent.backtest(test, train)}
    )
    assert table.loc["bars"].tolist() == ["30", "138"]
    assert "Training and test" in agent.report(test, train).html
    assert not overfitting.in_sample(agent._state.backtester, test)
    assert agent.backtest(test).advice.startswith("The policy is still undecided")


@pytest.mark.parametrize(
    ("every", "in_training", "undecided"), [(600, 0.04, True), (60, 0.04, False), (600, 0.009, False)]
)
def test_a_policy_is_undecided_if_it_trades_a_tenth_as_often_as_in_training(every, in_training, undecided):
    result = trade(FREE, BARS, np.arange(len(BARS)) // every % 2 * 2 - 1)
    advice = overfitting.advice_if_undecided(result, in_training)
    assert bool(advice) == undecided
    assert not undecided or ("4.00% of its last steps" in advice and "0.17% here" in advice)


def test_long_expressions_that_differ_at_their_ends_can_be_told_apart_in_the_plot():
    names = [f"ema(clip(volscale(log_returns(close), 80), -5, 5), {period}) * {period**0.5:.3g}" for period in (34, 83)]
    response = pd.DataFrame({"channel": "x", "value": [0, 1], "target": [0, 1]})
    _, *small = bp.Explanation(1.0, pd.Series([0.2, 0.1], names), dict.fromkeys(names, response)).plot().axes
    assert [", 34)" in axes.get_xlabel() for axes in small] == [True, False]
