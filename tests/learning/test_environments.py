from functools import partial
from pathlib import Path

import backtrader as bt
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import btprep as bp
from btprep.learning.returns import running_returns
from tests.helpers import BARS, lively, small_agent, small_policy, weights_of
from tests.learning.gyms import Counter, Recall, Spaced

SAMPLE = Path(__file__).parents[1] / "samples" / "gym-2"


def cartpole():
    return gym.make("CartPole-v1")


def mixed():
    return Spaced(Dict(gear=Discrete(2), speed=Box(-4, 4, (1,))), Box(0, 1, (2,)))


def test_a_policy_given_nothing_reads_every_column_of_the_latest_observation():
    stream = bp.Agent().fit(cartpole, 0).policy.streams["market"]
    assert (stream.features.columns[:4], stream.window) == (["obs_0", "obs_1", "obs_2", "obs_3"], 1)
    assert len(stream.features.channel_names) == 4


def test_a_subclass_with_its_own_arguments_keeps_those_defaults_when_loaded(tmp_path):
    class Small(bp.RecurrentPolicy):
        def __init__(self, width):
            super().__init__(cell="gru", units=[width])

    agent = bp.Agent(Small(3)).fit(cartpole, 0)
    agent.save(tmp_path)
    loaded = bp.load(tmp_path, custom_objects={"Small": Small})
    assert loaded.policy.streams["market"].expressions == agent.policy.streams["market"].expressions
    np.testing.assert_array_equal(weights_of(loaded), weights_of(agent))


def test_an_agent_plays_and_trains_on_alike_after_saving_and_loading(tmp_path):
    agent = small_agent(bp.RecurrentPolicy(units=[4])).fit(mixed, 32, progress=False, logs=tmp_path / "logs")
    agent.save(tmp_path)
    loaded, env = bp.load(tmp_path), mixed()
    returns = agent.play(env, 3, seed=5)
    assert (len(env.shown), env.closed, len(set(returns))) == (3, 0, 3)
    np.testing.assert_array_equal(loaded.play(mixed, 2, seed=6), returns[1:])
    np.testing.assert_array_equal(*(weights_of(each.fit(mixed, 32, progress=False)) for each in (agent, loaded)))


def test_the_saved_sample_still_plays():
    agent = bp.load(SAMPLE)
    np.testing.assert_allclose(agent.play(mixed, 2), np.loadtxt(SAMPLE / "returns.txt"), rtol=1e-5)
    assert agent.steps == len(agent._state.trainer.learner.replay) == 16


@pytest.mark.parametrize(
    "algorithm",
    [
        bp.DQN(unroll=4, batch_size=4, replay_steps=64),
        pytest.param(
            bp.VTrace(unroll=4, auxiliary=bp.Auxiliary(value_replay=0.5, reward_prediction=0.1)), marks=pytest.mark.slow
        ),
    ],
    ids=["dqn", "vtrace"],
)
def test_a_replay_is_kept_for_the_same_environment_and_emptied_for_another(algorithm):
    workers = bp.Workers(envs=4, asynchronous=True)
    agent = bp.Agent(bp.FeedForwardPolicy(units=[4]), algorithm=algorithm, workers=workers).fit(Recall, 0)
    before, sizes = weights_of(agent), []
    for delay in (2, 2, 3):
        sizes.append(len(agent.fit(partial(Recall, delay), 16, progress=False)._state.trainer.learner.replay))
    assert sizes == [16, 32, 16]
    assert (weights_of(agent) != before).any()


def test_standardise_is_fitted_once_on_random_play():
    agent = small_agent(small_policy(features=["standardise(obs)"])).fit(Counter, 0)
    (layer,) = agent.fit(lambda: gym.wrappers.TimeLimit(Counter(), 1), 0).policy.streams["market"].features.stages
    np.testing.assert_allclose([layer.mean[0], layer.std[0]], [1, np.std([0, 1, 2])])


def test_rewards_are_scaled_by_sums_that_restart_with_each_episode():
    steps = {"reward": np.array([[1.0, 2, 4, 8]]), "start": np.array([[False, False, True, False]])}
    assert running_returns(steps, 0.5).tolist() == [[1, 2.5, 4, 10]]


@pytest.mark.parametrize(
    ("name", "symbols", "market"),
    [
        ("Backtrader", None, {"decide_every": 2, "hours": ["Mon-Sun 00:20-01:10"]}),
        pytest.param("Trading", "ab", {"portfolio": True}, marks=pytest.mark.slow),
        pytest.param("Trading", "ab", {"pair": ("a", "b"), "continuous": True}, marks=pytest.mark.slow),
    ],
)
def test_an_episode_in_btpreps_environments_is_a_backtest(name, symbols, market):
    other = bp.synthetic.autocorrelated(120, seed=2)
    bars = dict(zip(symbols, [BARS[:120], other], strict=True)) if symbols else BARS[:121]
    market = bp.Market(episodes="ordered", **market)
    env = gym.make(f"btprep/{name}-v0", bars=bars, market=market, window=2)
    other_close = "b.close" if market.pair else "close"
    features = ["zscore(diff(log(close)), 8)", f"({other_close} - ema({other_close}, 4)) / atr(4)"]
    agent = lively(bp.Agent(small_policy(features=features)), lambda: env)
    agent.policy.head.inertia = -20.0  # so that it keeps changing its mind
    result = agent.backtest(bars)
    assert agent.market == market
    assert len(result.trades) > 3
    assert agent.play(env, 1) == pytest.approx(np.log1p(result.total_return), rel=1e-6)


class Averaged(bt.Strategy):
    def __init__(self):
        self.mean = bt.ind.SMA(period=4)

    def get_observation(self):
        return {"mean": self.mean[0]}


def test_a_strategys_lines_are_columns_and_its_bars_are_remembered():
    def make_env():
        return gym.make("btprep/Backtrader-v0", bars=BARS[:200], window=2, strategy=Averaged)

    agent = small_agent(small_policy(features=["standardise(close - mean)"])).fit(make_env, 32, progress=False)
    (layer,) = agent.policy.streams["market"].features.stages
    bars = BARS.assign(mean=BARS.close.rolling(4).mean())[4:400]
    assert float(layer.std[0]) == pytest.approx((bars.close - bars["mean"])[:200].std(), rel=0.1)
    assert 0.3 < agent.backtest(bars).trained_on < 0.6
    with pytest.raises(bp.DataError, match="reads the column 'mean'"):
        agent.backtest(BARS)


@pytest.mark.slow
def test_an_agent_trained_on_backtrader_runs_live_as_it_backtests():
    agent = lively(small_agent(), lambda: gym.make("btprep/Backtrader-v0", bars=BARS))
    targets, trader = agent.backtest(BARS[:150]).frame.target, agent.live()
    live = {bar.Index: trader.step(bar) for bar in BARS[:150].itertuples()}
    assert targets.nunique() > 1
    assert [live[time] for time in targets.index] == targets.tolist()


def trading(**market):
    return lambda: gym.make("btprep/Trading-v0", bars=BARS, market=bp.Market(**market))


def test_a_policy_that_is_handed_on_takes_the_market_of_its_first_environment():
    policy = small_agent().fit(BARS, 0).policy
    assert bp.Agent(policy).fit(trading(fee=0.01), 0).fit(trading(fee=0.02), 0).market.fee == 0.01


def test_a_refused_environment_leaves_nothing_behind():
    agent = bp.Agent(algorithm=bp.DQN())
    for make_env in (mixed, trading(continuous=True)):
        with pytest.raises(bp.ConfigError, match="DQN chooses among a few actions"):
            agent.fit(make_env)
    assert agent.market == bp.Market()
    assert agent.policy.streams["market"].expressions == bp.Stream().expressions


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: bp.Agent().fit(cartpole()), "needs a function that makes an environment"),
        (lambda: bp.Agent().play("CartPole-v1"), "needs a function that makes an environment"),
        (lambda: bp.Agent().fit(lambda: gym.make_vec("CartPole-v1", 2)), r"must make one gymnasium.Env.*envs="),
        (lambda: bp.Agent(bp.RecurrentPolicy(["obs_9"])).fit(cartpole), "no column 'obs_9'. Did you mean"),
        (lambda: bp.Agent(bp.RecurrentPolicy(["time"])).fit(cartpole), "'time', which the environment's observations"),
        (lambda: bp.Agent(algorithm=bp.PPO(auxiliary={"oracle": 1})).fit(Spaced), "oracle needs the bars ahead"),
        (lambda: bp.Agent().fit(Spaced, 0).fit(mixed), "a choice of 2 actions, but .* actions of 2 numbers"),
        (lambda: bp.Agent().fit(cartpole, 0).play(Spaced), "reads the column 'obs_2'"),
        (lambda: bp.Agent().fit(Spaced, 0).backtest(BARS), r"cannot trade bars.*agent.play"),
        (lambda: bp.Agent().fit(Spaced, validation=BARS), "cannot trade bars"),
        (lambda: small_agent().fit(trading(decide_every=3)), "decide_every = 1, but the environment's has 3"),
        (lambda: bp.Agent(workers=bp.Workers(envs=10**9)).fit(Spaced), "GB of memory"),
        (
            lambda: bp.Agent(bp.RecurrentPolicy(streams={"a": bp.Stream(), "b": bp.AccountStream()})).fit(Spaced),
            "has no account",
        ),
    ],
)
def test_a_mistake_is_refused_before_training(mistake, message):
    with pytest.raises(bp.ConfigError, match=message):
        mistake()


@pytest.mark.slow
def test_the_default_agent_solves_cartpole():
    returns = bp.Agent().fit(cartpole, 100_000, progress=False).play(cartpole, 100)
    assert returns.mean() >= gym.spec("CartPole-v1").reward_threshold


@pytest.mark.slow
def test_only_a_recurrent_policy_solves_a_memory_task():
    def score(kind):
        return bp.Agent(kind()).fit(Recall, 60_000, progress=False).play(Recall, 400).mean()

    assert score(bp.RecurrentPolicy) > 0.95
    assert abs(score(bp.FeedForwardPolicy)) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [bp.VTrace(), bp.DQN()], ids=["vtrace", "dqn"])
def test_the_other_learners_solve_it_too(algorithm):
    assert bp.Agent(algorithm=algorithm).fit(Recall, 60_000, progress=False).play(Recall, 400).mean() > 0.95
