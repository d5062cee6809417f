"""What holds for every learner, on a portfolio of two assets, and what holds when the workers are asynchronous."""

import json
import time
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from btprep import timers
from btprep.config import Config, make_agent
from btprep.learning.trainer import FitJob
from tests.helpers import BARS, ROUND, small_agent, small_policy, weights_of

PORTFOLIO = {"a": BARS, "b": bp.synthetic.autocorrelated(1200, seed=2).iloc[100:]}
EVERY_TASK = bp.Auxiliary(value_replay=0.5, reward_prediction=0.5, return_prediction=0.5, oracle=0.5, oracle_steps=200)
SMALL = {"unroll": 8, "learning_rate": bp.Schedule(start=0.01, end=0.001, steps=6 * ROUND)}
ALGORITHMS = {  # each replay is full after three rounds
    "vtrace": bp.VTrace(**SMALL, minibatches=2, replay_steps=3 * ROUND, auxiliary=EVERY_TASK),
    "dqn": bp.DQN(**SMALL, batch_size=4, replay_ratio=2, replay_steps=3 * ROUND),
}


def agent_with(algorithm, market=None, **workers):
    market = market or bp.Market(episode_bars=20, portfolio=True)
    return bp.Agent(small_policy(), market, algorithm, bp.Workers(**{"envs": 4} | workers))


def state_of(agent):
    learner = agent._state.trainer.learner
    variables = {f"variable {index}": x.numpy() for index, x in enumerate(learner.variables)}
    return {"steps": agent.steps, "weights": weights_of(agent), **variables, **learner.replay.to_arrays()}


@contextmanager
def interrupted_after_the_next_commit(agent):
    learner = agent._state.trainer.learner

    def commit_then_interrupt(update):
        del learner.commit
        learner.commit(update)
        raise KeyboardInterrupt

    learner.commit = commit_then_interrupt
    with pytest.raises(KeyboardInterrupt):
        yield


@pytest.fixture(scope="module", params=ALGORITHMS)
def trained(request, tmp_path_factory):
    """An agent, its folder after four rounds, and its state after seven."""
    agent, folder = agent_with(ALGORITHMS[request.param]), tmp_path_factory.mktemp("run")
    agent.fit(PORTFOLIO, 4 * ROUND).save(folder)
    return agent, folder, state_of(agent.fit(PORTFOLIO, 3 * ROUND))


def test_a_saved_run_trains_on_bit_for_bit_even_past_an_interrupt(trained):
    agent, folder, unbroken = trained
    loaded = bp.load(folder)
    assert loaded.algorithm == agent.algorithm
    before = state_of(loaded.fit(PORTFOLIO, ROUND))
    with interrupted_after_the_next_commit(loaded):
        loaded.fit(PORTFOLIO, ROUND)
    np.testing.assert_equal(state_of(loaded), before)
    np.testing.assert_equal(state_of(loaded.fit(PORTFOLIO, 2 * ROUND)), unbroken)
    pd.testing.assert_frame_equal(*(x.learning_curve.iloc[:7, :-1] for x in (loaded, agent)))


def test_a_run_keeps_its_timers_and_replays_the_set_share_of_steps(trained):
    summary = json.loads((trained[1] / "timers.json").read_text())
    counts = {path: node["count"] for path, node in timers.walk(summary["timers"])}
    assert counts["act",] == counts["learn", "update"] == counts["learn", "storing"] == 4
    gauges = {name: x["max"] for name, x in summary["gauges"].items()}
    assert (gauges["updates"], gauges["batch_size"]) == (2, 4)  # 4 new and 4 replayed sequences, or 8 replayed
    assert (gauges["replay_steps"], gauges["staleness"]) == (3 * ROUND, 0)


def test_other_bars_empty_the_replay_and_nothing_compiles_again(trained):
    agent = trained[0].fit({symbol: bars.iloc[:300] for symbol, bars in PORTFOLIO.items()}, ROUND)
    assert len(agent._state.trainer.learner.replay) == ROUND
    assert len(agent._state.trainer.learner._updates._compiled._ready) == 1


def test_flat_prices_leave_the_weights_finite(trained):
    flat = BARS.assign(open=5.0, high=5.0, low=5.0, close=5.0)
    with pytest.warns(bp.BtprepWarning):
        assert np.isfinite(weights_of(trained[0].fit({"a": flat, "b": flat}, 2 * ROUND))).all()


class Watched:
    """A backend whose actor notes the weights before and after a pause in each rollout."""

    def __init__(self, agent):
        self.agent, self.inner, self.seen = agent, agent._state.prepare(BARS).work, []
        self.source, self.fingerprint, self.new_envs = self.inner.source, self.inner.fingerprint, self.inner.new_envs

    @contextmanager
    def actor(self, acting):
        @contextmanager
        def reading():
            with acting.reading():
                first = weights_of(self.agent)
                yield
                time.sleep(0.03)
                self.seen.append((first, weights_of(self.agent)))

        with self.inner.actor(acting._replace(reading=reading)) as actor:
            yield actor


@pytest.fixture(scope="module")
def asynchronous():
    algorithm = bp.VTrace(**SMALL, minibatches=2)
    return agent_with(algorithm, bp.Market(episode_bars=20), asynchronous=True, staleness=3).fit(BARS, ROUND)


def test_asynchronous_actors_follow_the_learner_and_see_only_whole_rounds_of_weights(asynchronous):
    backend, whole = Watched(asynchronous), [weights_of(asynchronous).tobytes()]
    with timers.record() as recording:
        asynchronous._state.trainer.run(
            FitJob({}, work=backend), 10 * ROUND, [lambda _: whole.append(weights_of(asynchronous).tobytes())]
        )
    assert all(np.array_equal(before, after) for before, after in backend.seen)
    assert max(whole.index(weights.tobytes()) for weights, _ in backend.seen) >= 10 - 1 - 3
    assert 1 <= recording.summary()["gauges"]["staleness"]["max"] <= 3


def test_an_interrupt_drops_the_rollouts_that_ran_ahead_and_no_actor_sees_the_round_it_undid(asynchronous):
    backend, before, bar = Watched(asynchronous), state_of(asynchronous), asynchronous._state.trainer.position.envs.bar
    with interrupted_after_the_next_commit(asynchronous):
        asynchronous._state.trainer.run(FitJob({}, work=backend), 10 * ROUND, [])
    np.testing.assert_equal(state_of(asynchronous), before)
    np.testing.assert_equal(asynchronous._state.trainer.position.envs.bar, bar)
    assert all(np.array_equal(weights, before["weights"]) for pair in backend.seen for weights in pair)


@pytest.mark.slow
def test_one_and_four_threads_train_the_callers_model_alike():
    algorithm = ALGORITHMS["dqn"]
    one, four = (agent_with(algorithm, bp.Market(), envs=32, threads=threads).fit(BARS, 0) for threads in (1, 4))
    untrained = weights_of(four)
    for agent in (one, four):
        agent.fit(BARS, 3 * 32 * 8)
    assert np.abs(weights_of(four) - untrained).max() > 0.01
    np.testing.assert_allclose(weights_of(four), weights_of(one), atol=1e-4)


@pytest.mark.slow
def test_every_side_task_works_with_continuous_positions_and_a_separate_critic():
    market = bp.Market(continuous=True, episode_bars=20, decide_every=2)
    agent = small_agent(small_policy(separate_critic=True), market=market, auxiliary=EVERY_TASK).fit(BARS, 2 * ROUND)
    assert (agent.learning_curve.filter(like="_loss").abs() > 0).sum().tolist() == [2] * 6


def test_a_config_names_its_learner_and_inherits_settings_only_from_the_same_one():
    donor = make_agent(Config(algorithm={"name": "vtrace", "replay_ratio": 3, "auxiliary": {"oracle": 0.5}}))
    assert donor.algorithm == bp.VTrace(replay_ratio=3, auxiliary=bp.Auxiliary(oracle=0.5))
    assert make_agent(Config(algorithm={"unroll": 5}), donor).algorithm.replay_ratio == 3
    assert make_agent(Config(algorithm={"name": "ppo"}), donor).algorithm == bp.PPO()
    assert make_agent(Config(algorithm={"name": "dqn", "epsilon": 0.1})).algorithm == bp.DQN(epsilon=0.1)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: bp.Agent(algorithm="dqn"), r"as in algorithm=btprep.Direct\(\)"),
        (lambda: bp.DQN(unroll=8, burn_in=7), "burn_in is 7"),
        (lambda: bp.DQN(epsilon=bp.Schedule(start=2, end=0, steps=9)), "is a chance"),
        (lambda: bp.DQN(auxiliary=bp.Auxiliary()), "no setting 'auxiliary'"),
        (lambda: bp.VTrace(unroll=1), "unroll = 1"),
        (lambda: bp.PPO(auxiliary={"orakle": 1}), "Did you mean 'oracle'"),
        (lambda: bp.Workers(staleness=0), "staleness = 0"),
        (lambda: agent_with(bp.VTrace(minibatches=9)), "a round has 8"),
        (lambda: agent_with(bp.DQN(), bp.Market(continuous=True)).fit(BARS), "these are continuous"),
        (lambda: agent_with(bp.DQN(replay_steps=10**13), bp.Market()).fit(BARS), "Lower replay_steps"),
        (lambda: bp.Agent(small_agent().fit(BARS, 0).policy, algorithm=bp.DQN()).fit(BARS), "built for PPO"),
    ],
)
def test_a_mistake_gets_one_clear_error(attempt, message):
    with pytest.raises(bp.ConfigError, match=message):
        attempt()
