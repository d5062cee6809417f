"""Every kind of strategy goes through every part of the pipeline, and decides as its backtest does."""

import functools
import json
from unittest.mock import patch

import backtrader as bt
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from btprep.data.calendar import epoch_seconds
from btprep.sweeps import running
from tests.cli.commands import btprep
from tests.strategies.kinds import MARKET, TEST, TRAIN, agent_of, untrained
from tests.sweeps.fakes import InlinePool

KINDS = ["rule", "forecaster", "ensemble"]


def audited(agent, folder):
    audit = agent.audit(TEST, TRAIN)
    assert audit.agrees
    return audit.backtrader.frame.target


def reported(agent, folder):
    assert "Equity and drawdown" in agent.report(TEST, TRAIN).html


def across_a_restart(make_trader, folder, train, test):
    trader = make_trader().warm_up(train)
    first = [trader.step(bar) for bar in test[:51].itertuples()]
    trader.save(folder / "state")
    trader = make_trader(folder / "state")
    return first + [trader.step(bar) for bar in test[51:].itertuples()]


def live(agent, folder, train=TRAIN, test=TEST):
    return across_a_restart(agent.live, folder, train, test)


def in_onnx(agent, folder, train=TRAIN, test=TEST):
    agent.export(folder / "model.onnx")
    return across_a_restart(functools.partial(bp.load_trader, folder / "model.onnx"), folder, train, test)


def saved_and_predicted(agent, folder):
    agent.save(folder / "run")
    TRAIN.to_csv(folder / "train.csv")
    TEST.to_csv(folder / "test.csv")
    assert bp.load(folder / "run").policy.learnt_from == agent.policy.learnt_from
    done = btprep("predict", folder / "run", folder / "test.csv", "--history", folder / "train.csv")
    assert done.status == 0, done.said
    return [json.loads(line)["target"] for line in done.printed.splitlines()]


def exported(agent, folder, train=TRAIN, test=TEST):
    agent.export(folder / "model")
    model, targets = tf.saved_model.load(folder / "model"), []
    history, bars = (x.to_numpy()[:, None, :5] for x in (train, test))
    state = model.warm_up(epoch_seconds(train.index), history, model.initial_state()["state"])["state"]
    for time, bar in zip(epoch_seconds(test.index), bars, strict=True):
        out = model.step(time, bar, state)
        state, targets = out["state"], [*targets, out["target"][0]]
    return targets


def in_a_cerebro(agent, folder):
    class Noting(bp.AgentStrategy):
        def next(self):
            super().next()
            targets.append(self.target)

    cerebro, targets = bt.Cerebro(stdstats=False), []
    cerebro.adddata(bt.feeds.PandasData(dataname=TEST))
    cerebro.broker.setcash(MARKET.cash)
    cerebro.broker.setcommission(commission=MARKET.fee, leverage=1024)
    cerebro.addstrategy(Noting, agent=agent, history=TRAIN)
    cerebro.run()
    return targets


def swept(agent, folder):
    """A fold trains an agent of its own, so its decisions are held to the backtest of the one that it kept."""
    make = functools.partial(untrained, type(agent.policy).__name__.lower())
    options = {"folds": bp.Folds(train=len(TRAIN), test=len(TEST)), "seeds": 1, "steps": 32, "keep_agents": True}
    with patch.object(running, "LocalPool", InlinePool):
        result = bp.sweep(pd.concat([TRAIN, TEST]), make, out=folder, progress=False, **options)
    kept = result.agent()
    pd.testing.assert_frame_equal(result.results[0].frame, kept.backtest(TEST, TRAIN).frame, check_freq=False)
    assert kept.backtest(TRAIN).trained_on == agent.backtest(TRAIN).trained_on


@functools.cache
def backtested(kind):
    return agent_of(kind).backtest(TEST, TRAIN)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


WAYS = [audited, reported, live, saved_and_predicted, exported, in_onnx, in_a_cerebro, swept]
COSTLY_WAYS = exported, in_onnx, in_a_cerebro, swept


@pytest.mark.parametrize(
    ("kind", "way"),
    [slow(kind, way) if way in COSTLY_WAYS and kind != "rule" else (kind, way) for kind in KINDS for way in WAYS],
)
def test_it_decides_as_its_backtest_does(kind, way, tmp_path):
    expected = backtested(kind).frame.target
    assert (expected.diff() != 0).sum() > 10
    if (found := way(agent_of(kind), tmp_path)) is not None:
        np.testing.assert_allclose(found, expected, atol=0 if kind == "rule" else 1e-5)


@functools.cache
def default_agent():
    """Return the default policy on hourly bars, with a weight on every term, and its bars to train and to test on."""
    bars = bp.synthetic.autocorrelated(700, volatility=0.004)
    rng = np.random.default_rng(0)
    bars = bars.assign(high=bars.high * rng.uniform(1, 1.004, 700), low=bars.low * rng.uniform(0.996, 1, 700))
    train, test = bp.split(bars.set_axis(pd.date_range("2023-01-02", periods=700, freq="h")), test=0.15)
    agent = bp.Agent(market=MARKET).fit(train, 0)
    (cell,) = agent.policy.trunks[0].core.cells
    for weight in cell.trainable_weights:
        weight.assign(rng.normal(0, 0.1, weight.shape))
    return agent, train, test


@pytest.mark.parametrize("way", [live, slow(exported), slow(in_onnx)])
def test_so_does_the_default_policy_with_its_clock_and_its_candles(way, tmp_path):
    agent, train, test = default_agent()
    features = " ".join(agent.policy.streams["market"].expressions)
    assert all(name in features for name in ("time_of_day", "candle"))
    expected = agent.backtest(test, train).frame.target
    assert (expected.diff() != 0).sum() > 10
    np.testing.assert_allclose(way(agent, tmp_path, train, test), expected, atol=1e-5)


@pytest.mark.parametrize(("kind", "share"), [("rule", 0), ("forecaster", 1), ("ensemble", 1)])
def test_only_bars_that_something_was_fitted_on_count_as_trained_on(kind, share):
    assert (agent_of(kind).backtest(TRAIN).trained_on, backtested(kind).trained_on) == (share, 0)


def test_an_ensemble_holds_the_weighted_mean_of_its_members_and_each_sees_its_own_account():
    """With no stop, a member's target is its position. The policy's differs from what it holds in the ensemble."""
    agents = list(map(agent_of, ["rule", "forecaster", "policy"]))
    alone = [bp.Agent(x.policy, x.market.model_copy(update={"stop_loss": None})) for x in agents]
    targets = pd.concat([agent.backtest(TEST, TRAIN).frame.target for agent in alone], axis=1)
    found = bp.Agent(bp.Ensemble(agents, [1, 2, 1]), alone[0].market).backtest(TEST, TRAIN).frame.target
    assert set(targets.iloc[:, 2]) == {-0.5, 0, 1}
    np.testing.assert_allclose(found, targets @ np.array([0.25, 0.5, 0.25]), atol=1e-12)


def test_fitting_an_ensemble_trains_each_member_and_a_loaded_one_says_what_it_cannot(tmp_path):
    agent = untrained("ensemble").fit(TRAIN, 0)
    before = [member.get_weights()[-1] for member in agent.policy.members[1:]]
    agent.fit(TRAIN, 32, progress=False).save(tmp_path)
    for old, member in zip(before, agent.policy.members[1:], strict=True):
        assert not np.array_equal(old, member.get_weights()[-1])
    with pytest.raises(bp.ConfigError, match="saved without its learner"):
        bp.load(tmp_path).fit(TRAIN, 32, progress=False)
