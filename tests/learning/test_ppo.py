import numpy as np
import pytest
import tensorflow as tf

import btprep as bp
from btprep.learning.optimiser import weighted_means
from btprep.learning.ppo import PPOTargets
from btprep.strategies.policies.heads import Categorical
from tests.helpers import BARS, small_agent, weights_of


def test_the_loss_matches_a_worked_example():
    # Ratios of 1.5 and 0.5, each with an advantage of either sign, and then a final observation that must not count.
    decision = Categorical(tf.math.log([[[[0.75, 0.25]]] * 5]), value=tf.constant([[1.0, 1, 1, 1, 1]]))
    targets = PPOTargets(
        action=tf.constant([[[0], [0], [1], [1], [0]]]),
        log_prob=tf.math.log([[0.5] * 5]),
        advantage=tf.constant([[2.0, -2, 1, -1, 99]]),
        value=tf.constant([[0.0, 1, 2, 3, 99]]),
    )
    gain = (1.2 * 2 + 1.5 * -2 + 0.5 * 1 + 0.8 * -1) / 4
    entropy = -0.75 * np.log(0.75) - 0.25 * np.log(0.25)
    terms = bp.PPO(clip=0.2, value_weight=0.5).loss(decision, targets, {"entropy": 0.1})
    loss = weighted_means(terms, tf.constant([[1.0, 1, 1, 1, 0]]))["loss"]
    assert float(loss) == pytest.approx(-gain + 0.5 * 6 / 4 - 0.1 * entropy)


def test_each_epoch_visits_every_sequence_once_in_uneven_minibatches():
    agent = small_agent(workers=bp.Workers(envs=5, threads=1), epochs=3, minibatches=2).fit(BARS, 0)
    learner, visits = agent._state.trainer.learner, []

    def note(picks, *_):
        visits.extend(picks)
        return learner._adam.begin(), {"loss": np.zeros(1)}

    learner._updates = note
    agent.fit(BARS, 1)
    assert [len(picked) for picked in visits] == [3, 2] * 3
    assert np.sort(np.concatenate(visits).reshape(3, 5)).tolist() == [[0, 1, 2, 3, 4]] * 3


def test_weights_stay_finite_on_minibatches_of_one_step_with_no_reward_or_only_a_final_observation():
    flat = BARS.assign(open=5.0, high=5.0, low=5.0, close=5.0)
    market, workers = bp.Market(fee=0, episode_bars=1), bp.Workers(envs=2)
    with pytest.warns(bp.BtprepWarning):
        agent = small_agent(market=market, workers=workers, unroll=1).fit(flat, 8)
    assert not agent.learning_curve["reward"].any()
    assert np.isfinite(weights_of(agent)).all()
