import numpy as np
import pytest
import tensorflow as tf

import btprep as bp
from btprep.learning.optimiser import weighted_means
from btprep.learning.vtrace import transitions_of, vtrace_advantages
from btprep.strategies.policies.heads import Categorical


def steps_of(reward, discount, terminated=(), final=(), chances=0.5, action=0):
    at = np.arange(len(reward))
    fields = {"reward": reward, "terminated": np.isin(at, terminated), "final": np.isin(at, final)}
    fields |= {"start": np.isin(at - 1, final), "log_prob": np.log(chances + 0 * at, dtype=np.float32)}
    fields["action"] = (action + 0 * at)[:, None]
    return transitions_of({name: np.array([x]) for name, x in fields.items()}, discount)


def advantages_of(value, ratio, steps, trace_lambda):
    value, ratio = (tf.constant([x], tf.float32) for x in (value, ratio))
    return vtrace_advantages(value, ratio, tf.nest.map_structure(tf.constant, steps), trace_lambda).numpy()[0]


def test_the_loss_and_its_gradient_match_a_worked_example():
    # The ratios are 1.5, cut to 1, and 0.5. The third step is only there for its value.
    log_probs, value = tf.math.log([[[[0.75, 0.25]]] * 3]), tf.constant([[1.0, 2, 4]])
    steps = tf.nest.map_structure(tf.constant, steps_of([3, 1, 99], 0.5, action=np.array([0, 1, 0])))
    second = 0.5 * (1 + 0.5 * 4 - 2)
    first = 1 * (3 + 0.5 * 2 - 1 + 0.5 * 0.8 * second)
    entropy = -0.75 * np.log(0.75) - 0.25 * np.log(0.25)
    expected = -(first * np.log(0.75) + second * np.log(0.25)) / 2 + 0.3 * (first**2 + second**2) / 2 - 0.1 * entropy
    with tf.GradientTape() as tape:
        tape.watch(value)
        terms = bp.VTrace(value_weight=0.3).loss(Categorical(log_probs, value), steps, {"entropy": 0.1})
        loss = weighted_means(terms, terms["mask"])["loss"]
    assert float(loss) == pytest.approx(expected)
    np.testing.assert_allclose(tape.gradient(loss, value)[0], [-0.3 * first, -0.3 * second, 0], rtol=1e-6)


def test_the_targets_equal_the_papers_sum():
    rng = np.random.default_rng(0)
    (reward, value), ratio = rng.normal(size=(2, 9)), np.minimum(rng.lognormal(size=9), 1)
    errors = ratio[:-1] * (reward[:-1] + 0.9 * value[1:] - value[:-1])
    expected = [sum(0.9 ** (t - s) * np.prod(0.7 * ratio[s:t]) * errors[t] for t in range(s, 8)) for s in range(9)]
    np.testing.assert_allclose(advantages_of(value, ratio, steps_of(reward, 0.9), 0.7), expected, atol=1e-6)


@pytest.mark.parametrize(("terminated", "target"), [([], 10), ([0], 1)])
def test_only_a_time_limit_bootstraps_and_nothing_leaks_from_the_next_episode(terminated, target):
    steps = steps_of([1, 55, 100, 0], 0.9, terminated, final=[1])
    found = advantages_of([3, 10, 7, 0], [1] * 4, steps, trace_lambda=1)
    assert found[0] + 3 == pytest.approx(target)
    assert steps.weight.tolist() == [[1, 0, 1, 0]]
