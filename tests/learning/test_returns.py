import numpy as np
import pytest

from btprep.learning.returns import RewardScale, advantages


def steps_of(reward, value, last_value=0, terminated=(), final=()):
    at = np.arange(len(reward))
    fields = {"reward": reward, "value": value, "next_value": [*value[1:], last_value]}
    fields |= {"terminated": np.isin(at, terminated), "final": np.isin(at, final)}
    return {name: np.array([x]) for name, x in fields.items()}


@pytest.mark.parametrize(("terminated", "target"), [([], 10), ([0], 1)])
def test_only_a_time_limit_bootstraps_and_nothing_leaks_from_the_next_episode(terminated, target):
    steps = steps_of(reward=[1, 55, 100], value=[3, 10, 7], terminated=terminated, final=[1])
    estimates = advantages(steps, discount=0.9, gae_lambda=1)[0]
    assert estimates[0] + 3 == pytest.approx(target)
    assert estimates[1] == 0


def test_advantages_are_discounted_sums_of_one_step_errors():
    reward, value = np.random.default_rng(0).normal(size=(2, 9))
    errors = reward + 0.9 * np.r_[value[1:], 2] - value
    expected = [np.sum(errors[t:] * 0.45 ** np.arange(9 - t)) for t in range(9)]
    np.testing.assert_allclose(advantages(steps_of(reward, value, last_value=2), 0.9, 0.5)[0], expected)


def test_the_reward_scale_covers_every_reward_so_far():
    scale = RewardScale()
    assert scale.update(np.zeros(2)) == 1
    assert scale.update(np.array([3e-9, -4e-9])) == pytest.approx(2.5e-9, abs=0, rel=1e-12)
