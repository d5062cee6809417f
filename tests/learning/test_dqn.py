import numpy as np
import pytest
import tensorflow as tf

import btprep as bp
from btprep.learning.dqn import dqn_loss, targets_of
from btprep.replay import SequenceReplay
from btprep.strategies.policies.heads import ActionValues, QHead
from tests.helpers import BARS, small_policy, weights_of


def values_of(table):
    """From Q [T, actions], for one sequence and one asset."""
    table = tf.constant(table, tf.float32)[None]
    best = tf.reduce_max(table, axis=-1)
    return ActionValues((table - best[..., None])[:, :, None], best)


def targets_for(reward, action, burn_in=0, flags=None, **settings):
    at, replay = np.arange(len(reward)), SequenceReplay(len(reward), 1)
    record = {name: np.isin(at, (flags or {}).get(name, ())) for name in ("start", "terminated", "final")}
    record |= {"reward": 2.0 * np.array(reward), "action": np.array(action)[:, None]}
    replay.add({name: x[None] for name, x in record.items()})
    targets = targets_of(replay.sample(1, len(reward) - burn_in, burn_in=burn_in), 2.0, bp.DQN(**settings))
    return tf.nest.map_structure(tf.constant, targets)


def test_the_loss_and_the_priority_match_a_worked_example():
    # The policy picks the later action, the first, and the target network values it, though it prefers the second.
    online, target = values_of([[9, 9], [1, 2], [3, 5], [7, 6]]), values_of([[9, 9], [9, 9], [9, 9], [8, 40]])
    targets = targets_for([99, 4, 2, 99], [0, 1, 0, 0], burn_in=1, discount=0.5, n_steps=2)
    errors = np.array([4 + 0.5 * 2 + 0.25 * 8 - 2, 2 + 0.5 * 8 - 3])
    terms = dqn_loss(online, target, targets._replace(importance=tf.constant([0.4])))
    assert float(terms["loss"]) == pytest.approx(0.4 * np.mean(errors**2 / 2))
    assert terms["priority"].numpy() == pytest.approx([0.9 * 5 + 0.1 * 4 + 0.001])


@pytest.mark.parametrize(("terminated", "target"), [([], 10), ([0], 1)])
def test_only_a_time_limit_bootstraps_and_nothing_leaks_from_the_next_episode(terminated, target):
    values = values_of([[0, 0], [10, 0], [100, 0], [0, 0]])
    flags = {"terminated": terminated, "final": [1], "start": [2]}
    terms = dqn_loss(values, values, targets_for([1, 55, 100, 0], [0] * 4, flags=flags, discount=0.9))
    assert float(terms["error"]) == pytest.approx(target / 2)  # of the two steps that count, the other has no error


def test_the_burn_in_ends_early_where_an_episode_starts():
    valid = targets_for([0] * 7, [0] * 7, burn_in=4, flags={"final": [1], "start": [2]}).ahead.valid
    assert valid.numpy().tolist() == [[False, False, True, True, True, True, False]]


def test_the_head_duels_and_adds_up_the_advantages_of_several_assets():
    head, features = QHead(3), np.random.default_rng(0).normal(size=(1, 2, 4)).astype(np.float32)
    head.build((None, 4))
    head.kernel.assign(np.eye(4))  # three scores and a value for each of two assets
    values = head(features, None, tf.zeros([1, 2], tf.int32))
    scores = features[0, :, :3] - features[0, :, :3].mean(axis=1, keepdims=True)
    expected = features[0, :, 3].mean() + scores[0, 2] + scores[1, 0]
    assert float(values.of([[2, 0]])[0]) == pytest.approx(expected, abs=1e-6)
    assert values.choose(0.0).numpy().tolist() == [scores.argmax(axis=1).tolist()]


@pytest.fixture(scope="module")
def agent():
    algorithm = bp.DQN(unroll=8, batch_size=4, learning_rate=0.01, epsilon=bp.Schedule(start=0.9, end=0, steps=100))
    return bp.Agent(small_policy(), algorithm=algorithm, workers=bp.Workers(envs=4, threads=1)).fit(BARS, 0)


@pytest.mark.parametrize(("step", "epsilon"), [(0, 0.9), (50, 0.45), (100, 0)])
def test_a_share_epsilon_of_the_actions_is_uniformly_random(agent, step, epsilon):
    noise = agent._state.trainer.learner.noise(np.random.default_rng(0), (20_000, 1), step).astype(np.float32)
    chosen = values_of([[500, 0, -500]]).choose(noise).numpy()
    assert np.bincount(chosen.ravel(), minlength=3)[1:] / 20_000 == pytest.approx([epsilon / 3] * 2, abs=0.01)


def test_a_round_explores_moves_the_target_part_of_the_way_and_sets_priorities(agent):
    agent.policy.set_weights([x + 0.1 for x in agent.policy.get_weights()])  # as a warm start does
    before, learner = weights_of(agent), agent._state.trainer.learner
    after = weights_of(agent.fit(BARS, 1))
    assert agent.learning_curve["traded"].item() > 0.3
    assert np.abs(after - before).max() > 0.01
    np.testing.assert_allclose(learner._target.numpy(), before + 0.3 * (after - before), atol=1e-6)
    assert len(np.unique(learner.replay.sample(50, 8, sampler=learner._sampler).weights)) == 4


def test_the_read_out_has_the_value_of_each_position(agent):
    readout = agent.read_out(BARS[:100])
    np.testing.assert_allclose(readout.probabilities.max(axis=1), readout.values, atol=1e-6)
    assert readout.probabilities.idxmax(axis=1).tolist() == agent.backtest(BARS[:100]).frame.target.tolist()
