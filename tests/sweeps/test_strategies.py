"""Sweeps of rules and forecasters, and the agents that a sweep keeps."""

import pickle
import shutil

import keras
import numpy as np
import pandas as pd
import pytest

import btprep as bp
from btprep.config import Config
from btprep.layers import Features, ForecastData, ForwardReturn
from btprep.sweeps import user_code
from btprep.sweeps.plans import AgentFactory
from tests.evaluation.strategies import trade
from tests.sweeps.fakes import BARS, Follower
from tests.sweeps.processes import run_script

pytestmark = pytest.mark.usefixtures("ran", "no_charts")

FREE = bp.Market(fee=0)


def rule_config(expression):
    return AgentFactory(Config(policy={"name": "rule", "expression": expression}, market={"fee": 0}))


def sweep(*arguments, **options):
    return bp.sweep(*arguments, **{"out": "out", "progress": False} | options)


def test_a_rules_numbers_are_chosen_on_the_past_even_when_the_future_wants_others(ran):
    """Moves follow on in the first half, and reverse in the second."""
    halves = [bp.synthetic.autocorrelated(200, correlation=x, volatility=0.01).close.pct_change() for x in (0.7, -0.7)]
    close = 100 * np.cumprod(1 + pd.concat(halves).fillna(0).to_numpy())
    bars = pd.DataFrame({"open": np.r_[100, close[:-1]], "close": close}, BARS.index)
    bars = bars.assign(high=bars.max(axis=1), low=bars.min(axis=1))
    result = sweep(bars, rule_config("{side} * sign(diff(close))"), {"side": [-1, 1]}, folds=1)

    assert [(task.seed, len(bars.loc[slice(*task.fold.validation)])) for task in ran] == [(0, 160)] * 2
    assert result.folds.side.tolist() == [1]
    expected = trade(bars[200:], np.sign(bars.close.diff())[200:])
    assert result.results[0].total_return == pytest.approx(expected.total_return)
    assert result.verdict.total_return.high == pytest.approx(expected.verdict(trials=2).total_return.high)
    assert result.verdict.finding == "loss"


def test_a_value_is_written_into_a_rule_as_it_was_meant():
    config = rule_config("{x} ** 2 * {mean}(close, {n})").configure({"x": -1, "mean": "ema", "n": 8}, seed=0)
    assert config.policy["expression"] == "(-1) ** 2 * ema(close, 8)"


@pytest.mark.parametrize(
    ("expression", "settings", "message"),
    [
        ("sma(close, {n})", {}, "has {n}, which has no values"),
        ("sma(close, {fast})", {"fast": [2], "fats": [3]}, "no setting 'fats'. Did you mean 'fast'"),
        ("sma(close, {steps})", {"steps": [2]}, "steps is a key of the config"),
        ("sma(close, {n})", {"n": [2, -3]}, "cannot train with n=-3"),
    ],
)
def test_a_mistake_in_a_rules_numbers_stops_the_sweep_at_once(expression, settings, message, ran):
    with pytest.raises(bp.ConfigError, match=message):
        sweep(BARS, rule_config(expression), settings)
    assert not ran


def test_seeds_that_all_agree_count_as_one():
    def steady(seed):
        agent = Follower(0)
        agent.seed, agent.trade = seed, Follower(0).trade
        return agent

    one, three = (sweep(BARS, steady, folds=2, seeds=count, out=f"out{count}") for count in (1, 3))
    assert three.verdict == one.verdict
    assert "All 3 seeds gave the same curve" in str(three)


def test_what_has_no_weights_can_be_warm_started(monkeypatch):
    monkeypatch.setattr(Follower, "get_weights", lambda _: [])
    result = sweep(BARS, Follower, folds=bp.Folds(2, warm_start=True))
    assert result.trials.error.isna().all()


def trained_model():
    features = Features("standardise(diff(log(close)))", ["close"])
    data = ForecastData(features, window=1, target=ForwardReturn(volatility_period=10))
    layers = [data.input(), features, keras.layers.Cropping1D((data.lead_in, 0)), keras.layers.Flatten()]
    model = keras.Sequential([*layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.03), "mae")
    model.fit(data.training(BARS), shuffle=False, verbose=0)
    return model, data


@pytest.mark.parametrize("enclosed", ["model", "forecaster"])
def test_a_trained_model_reaches_the_worker_and_starts_afresh_from_the_trials_seed(enclosed):
    model, data = trained_model()
    forecaster = bp.Forecaster(model, data)
    makers = {
        "model": lambda seed: bp.Agent(bp.Forecaster(model, data), seed=seed),
        "forecaster": lambda seed: bp.Agent(forecaster, seed=seed),
    }
    packed, kernels = user_code.pack(makers[enclosed], with_modules=False), []
    for seed in (0, 0, 1):
        agent = pickle.loads(packed)(seed)
        assert agent.policy.data.features.fitted
        agent._state.start_afresh()
        fresh = agent.policy.model
        assert not agent.policy.data.features.fitted
        assert not agent.policy.learnt_from
        assert (fresh.loss, type(fresh.optimizer), int(fresh.optimizer.iterations)) == ("mae", keras.optimizers.SGD, 0)
        assert float(fresh.optimizer.learning_rate) == pytest.approx(0.03)
        kernels.append(fresh.layers[-1].kernel.numpy().item())
    assert model.layers[-1].kernel.numpy().item() != kernels[0] == kernels[1] != kernels[2]


def test_a_rule_that_came_fitted_is_fitted_again_in_each_fold():
    rule = bp.Agent(bp.Rule("standardise(close) / 10")).fit(BARS).policy
    result = sweep(BARS, lambda seed: bp.Agent(rule, FREE, seed=seed), folds=1, seeds=1)
    past, future = BARS.close[:200], BARS.close[200:]
    expected = (future - past.mean()) / past.std(ddof=0) / 10
    np.testing.assert_allclose(result.results[0].frame.target, expected, atol=1e-7)


def by_seed(seed, side):
    return bp.Agent(bp.Rule(f"{side} * sign(diff(close, {seed + 1}))"), FREE, seed=seed)


def test_kept_agents_are_the_chosen_ones_and_a_resumed_sweep_makes_only_those_that_it_lacks(ran):
    def run(keep_agents):
        return sweep(BARS, by_seed, {"side": [-1, 1]}, folds=1, seeds=2, keep_agents=keep_agents)

    shutil.rmtree(run(keep_agents=True).runs()[1])
    with pytest.raises(bp.RunError, match="kept no agents"):
        run(keep_agents=False).agent()
    result = run(keep_agents=True)
    assert len(ran) == 4 + 1

    past, future = BARS[:200], BARS[200:]
    assert result.agent(seed=1).policy.expression == "1 * sign(diff(close, 2))"
    assert result.agent().backtest(past[160:], past[:160]).trained_on == 1  # it was chosen on these
    mean = sum(x.frame.target for x in result.results.values()) / 2
    np.testing.assert_array_equal(result.ensemble().backtest(future, past).frame.target, mean)
    for arguments in [{"fold": 1}, {"seed": 2}]:
        with pytest.raises(bp.ConfigError, match="but must be"):
            result.agent(**arguments)


ON_RAY = """
import numpy as np
import btprep as bp
from tests.sweeps.test_strategies import BARS, trained_model

model, data = trained_model()
make = lambda seed: bp.Agent(bp.Forecaster(model, data, "clip(forecast, -1, 1)", epochs=1), seed=seed)
result = bp.sweep(BARS, make, folds=1, seeds=2, jobs=1, ray=True, keep_agents=True)
first, second = (x.frame.target for x in result.results.values())
assert not first.equals(second)
np.testing.assert_allclose(result.ensemble().backtest(BARS[200:], BARS[:200]).frame.target, (first + second) / 2, 1e-4)
print(result.verdict.trained_on, result.ensemble().backtest(BARS[:200]).trained_on)
"""


@pytest.mark.slow
def test_a_trained_model_goes_to_ray_and_its_fresh_clones_come_back(tmp_path):
    assert run_script(ON_RAY, tmp_path, isolated=True).splitlines()[-1] == "0.0 1.0"
