import numpy as np
import pytest
import tensorflow as tf

import btprep as bp
from btprep.learning import auxiliary
from btprep.replay import n_step_returns
from btprep.strategies.policies.heads import Categorical
from tests.helpers import BARS, ROUND, backend_of, small_agent, weights_of


def test_value_replay_matches_a_worked_example_and_holds_its_target_fixed():
    ahead, value = n_step_returns({"reward": np.float32([[1, 2, 99]])}, 5, 0.5), tf.constant([[1.0, 1, 8]])
    with tf.GradientTape() as tape:
        tape.watch(value)
        loss = auxiliary.value_replay_loss(value, ahead)
    assert float(loss) == pytest.approx(((1 + 1 + 2 - 1) ** 2 + (2 + 4 - 1) ** 2) / 2)
    assert tape.gradient(loss, value).numpy().tolist() == [[-3, -5, 0]]


def test_reward_prediction_matches_a_worked_example():
    logits = tf.math.log([[0.2, 0.3, 0.5]] * 4) + 7
    loss = auxiliary.reward_prediction_loss(logits, tf.constant([-1e-9, 0, 5, 1e-9], tf.float64))
    assert float(loss) == pytest.approx(-np.log(0.2 * 0.3 * 0.5 * 0.5) / 4)


def test_return_prediction_matches_a_worked_example_and_passes_over_unknown_returns():
    predicted = tf.constant([[[0.0], [1], [99]]])
    with tf.GradientTape() as tape:
        tape.watch(predicted)
        loss = auxiliary.return_prediction_loss(predicted, tf.constant([[[0.5], [-2], [np.nan]]]))
    assert float(loss) == pytest.approx((0.5**2 / 2 + 3 - 0.5) / 2)
    assert tape.gradient(loss, predicted).numpy().ravel().tolist() == [-0.25, 0.5, 0]


def test_the_oracles_loss_matches_a_worked_example():
    decision = Categorical(tf.math.log([[[[0.75, 0.25]]] * 3]), value=None)
    loss = auxiliary.oracle_loss(decision, tf.constant([[[0], [1], [1]]]), tf.constant([[True, True, False]]))
    assert float(loss) == pytest.approx(-np.log(0.75 * 0.25) / 2)


@pytest.mark.parametrize(("continuous", "expected"), [(False, [0, 1, 2, 2]), (True, [1, -1, 2, 2])])
def test_the_oracle_takes_the_side_of_the_move_and_otherwise_has_no_view(continuous, expected):
    market = bp.Market(positions=[1, -1, 0], continuous=continuous)
    assert auxiliary.oracle_advice(market, np.array([1e-9, -0.1, 0, np.nan]), np.full(4, 2)).tolist() == expected


def test_the_oracle_fades_out_and_the_others_stay():
    settings = bp.Auxiliary(oracle=0.8, oracle_steps=100, value_replay=0.5)
    assert [settings.weights_at(step) for step in (0, 75, 500)] == [
        {"value_replay": 0.5, "oracle": weight} for weight in (0.8, 0.2, 0)
    ]


def test_the_oracle_is_silent_where_its_view_would_pass_the_last_training_bar():
    agent = small_agent(auxiliary=bp.Auxiliary(oracle=1, oracle_horizon=3)).fit(BARS[:100], 0)
    records = {"bar": np.arange(92, 100)[None], "action": np.ones((1, 8, 1), np.int32)}
    records |= {"reward": np.zeros((1, 8)), "final": np.zeros((1, 8), bool)}
    source = backend_of(agent, BARS[:100]).source
    advice, advised = agent._state.trainer.learner._auxiliary.targets(records, source, None, 1, None)["oracle"]
    assert advised.tolist() == [[True] * 5 + [False] * 3]
    assert advice[0, :5, 0].tolist() == (2 * (BARS.close.diff(3).iloc[95:100] > 0)).tolist()


@pytest.mark.slow
def test_each_task_alone_trains_the_policy(monkeypatch):
    agent = small_agent(auxiliary=bp.Auxiliary(**dict.fromkeys(auxiliary.TASKS, 1))).fit(BARS, 2 * ROUND)
    learner, found = agent._state.trainer.learner, []

    def note_and_undo(update):
        found.append(update.optimiser_state.weights[: len(weights_of(agent))].numpy())
        raise InterruptedError

    monkeypatch.setattr(learner, "commit", note_and_undo)
    for task in [None, None, *auxiliary.TASKS]:
        weights = {name: float(name == task) for name in auxiliary.TASKS}
        monkeypatch.setattr(bp.Auxiliary, "weights_at", lambda *_, weights=weights: weights)
        with pytest.raises(InterruptedError):
            agent.fit(BARS, ROUND)
    assert [np.abs(weights - found[0]).max() > 1e-4 for weights in found[1:]] == [False, True, True, True, True]
