import threading

import numpy as np
import pytest

import btprep as bp
from tests.helpers import (
    BARS,
    UNROLL,
    actor_of,
    assert_ratio_starts_at_one,
    backend_of,
    collect,
    lively,
    small_agent,
    small_policy,
)


def acting(bars=BARS, policy=None, **market):
    return backend_of(lively(small_agent(policy, market=bp.Market(**market)), bars), bars)


@pytest.fixture(scope="module")
def short_episodes():
    return acting(episode_bars=10, fee=0.001)


@pytest.fixture(scope="module")
def records(short_episodes):
    return collect(short_episodes, rounds=3)


def test_a_final_observation_follows_each_episode_and_then_the_account_restarts(records):
    steps = np.arange(3 * UNROLL)
    assert (records["final"] == (steps == 10)).all()
    assert (records["start"] == np.isin(steps, [0, 11, 16])).all()
    assert not records["terminated"].any()
    assert not records["account"][records["start"]].any()
    assert (records["last_action"][records["start"]] == -1).all()


def test_an_environment_moves_only_between_rollouts_after_its_episode_has_ended(records):
    assert (records["jump"] == np.isin(np.arange(3 * UNROLL), [0, 16])).all()
    assert ((np.diff(records["bar"]) != 1) == records["jump"][:, 1:]).all()


def test_the_next_value_is_that_of_the_next_observation_across_rollouts_too(records):
    np.testing.assert_allclose(records["next_value"][:, :15], records["value"][:, 1:16], atol=1e-5)


def test_the_first_reward_is_the_next_bars_return_net_of_the_fee(records):
    target, bar = records["action"][:, 0, 0] - 1, BARS.iloc[records["bar"][:, 0] + 1]
    assert target.any()
    np.testing.assert_allclose(
        records["reward"][:, 0], np.log1p(target * (bar.close / bar.open - 1) - abs(target) * 1e-3)
    )


@pytest.mark.parametrize(
    "changes",
    [{}, {"cell": "gru", "units": [6, 5], "separate_critic": True}, {"cell": "mingru"}, {"static_graph": True}],
)
def test_learning_sees_what_acting_saw_so_the_ratio_starts_at_one(changes):
    assert_ratio_starts_at_one(lively(small_agent(small_policy(**changes))))


def test_ruin_terminates_an_episode():
    backend = acting(fee=0.2, ruin=0.5)
    record = collect(backend, envs=16)
    ruin = (record["terminated"] & ~record["final"])[:, :-2]
    assert ruin.any()
    assert record["final"][:, 1:-1][ruin].all()
    assert record["start"][:, 2:][ruin].all()


def test_rollouts_stay_between_the_warm_up_and_the_last_bar():
    backend = acting(BARS[:44])
    bars = collect(backend, rounds=20)["bar"]
    assert (bars.min(), bars.max()) == (backend.source.cache.data.spans[0].start, 42)


def test_one_and_four_threads_choose_the_same_actions(short_episodes):
    one, four = (collect(short_episodes, envs=64, threads=threads, rounds=2) for threads in (1, 4))
    assert len(np.unique(one["action"])) == 3
    for name in ("bar", "action", "reward"):
        np.testing.assert_array_equal(one[name], four[name])


def test_a_workers_error_reaches_the_caller_and_every_thread_is_joined(short_episodes):
    actor = actor_of(short_episodes)

    class Failing:
        warm_up = actor.warm_up

        def act(self, envs, indices, step):
            if 2 in indices and step == 3:
                raise ZeroDivisionError("planted")
            return actor.act(envs, indices, step)

    with pytest.raises(ZeroDivisionError, match="environments 2 to 3"):
        collect(short_episodes, Failing(), threads=2, rounds=5)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("btprep")]
