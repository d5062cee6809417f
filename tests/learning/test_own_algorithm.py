"""A learner of the user's own: trained, saved, loaded, and named in a config."""

from importlib.metadata import EntryPoint, EntryPoints

import numpy as np
import pytest
import tensorflow as tf

import btprep as bp
from btprep._runtime import plugins
from btprep.config import Config, make_agent
from tests.helpers import BARS, ROUND, small_agent, small_policy, weights_of


class A2C(bp.Algorithm):
    entropy: float | bp.Schedule = 0.01

    def targets(self, rollouts):
        goal = rollouts["reward"] + self.discount * rollouts["next_value"] * ~rollouts["terminated"]
        return {"action": rollouts["action"], "goal": goal, "advantage": goal - rollouts["value"]}

    def loss(self, output, targets, rates):
        error, entropy = tf.square(output.value - targets["goal"]), output.entropy()
        loss = -targets["advantage"] * output.log_prob(targets["action"]) + error / 2 - rates["entropy"] * entropy
        return {"loss": loss, "entropy": entropy}


class Cautious(bp.PPO):
    clip: float = 0.05


class Greedy(bp.PPO):
    def loss(self, output, targets, rates):
        return super().loss(output, targets, rates | {"entropy": 0.0})


def agent_with(algorithm):
    return bp.Agent(small_policy(), bp.Market(episode_bars=20), algorithm, bp.Workers(envs=4))


def test_it_takes_the_steps_of_ppo_with_one_update_and_resumes_through_custom_objects(tmp_path):
    """At a ratio of 1, PPO's gradient is A2C's."""
    entropy = bp.Schedule(start=0.1, end=0, steps=3 * ROUND)
    own = agent_with(A2C(unroll=8, learning_rate=0.01, entropy=entropy)).fit(BARS, 2 * ROUND, progress=False)
    own.save(tmp_path)
    with pytest.raises(bp.RunError, match=r"learner.*'A2C'.*custom_objects"):
        bp.load(tmp_path)
    loaded = bp.load(tmp_path, {"A2C": A2C}).fit(BARS, 2 * ROUND, progress=False)
    assert loaded.algorithm == own.algorithm
    assert loaded.learning_curve["entropy_weight"].tolist() == pytest.approx([0.1, 0.2 / 3, 0.1 / 3, 0])
    ppo = small_agent(minibatches=1, gae_lambda=0, entropy=entropy).fit(BARS, 4 * ROUND, progress=False)
    np.testing.assert_allclose(weights_of(loaded), weights_of(ppo), atol=1e-4)


def test_a_package_offers_one_by_an_entry_point(tmp_path, monkeypatch):
    offer = EntryPoint("a2c", f"{__name__}:A2C", "btprep.algorithms")
    monkeypatch.setattr(plugins, "entry_points", lambda group: EntryPoints([offer]).select(group=group))
    monkeypatch.setattr(plugins, "_refuse_clash", lambda _: None)
    make_agent(Config(algorithm={"name": "a2c", "entropy": 0.5})).fit(BARS, 0).save(tmp_path)
    loaded = bp.load(tmp_path)
    assert loaded.algorithm == make_agent(Config(), loaded).algorithm == A2C(entropy=0.5)


def test_a_subclass_of_a_stock_learner_needs_its_class_only_if_it_learns_another_way(tmp_path):
    agent_with(Cautious()).fit(BARS, 0).save(tmp_path / "cautious")
    assert bp.load(tmp_path / "cautious").algorithm == bp.PPO(clip=0.05)
    agent_with(Greedy()).fit(BARS, 0).save(tmp_path / "greedy")
    with pytest.raises(bp.RunError, match="'Greedy'"):
        bp.load(tmp_path / "greedy")
    assert bp.load(tmp_path / "greedy", {"Greedy": Greedy}).algorithm == Greedy()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, "must define loss"),
        ({"loss": lambda self, output, *_: {"loss": tf.reduce_mean(output.value)}}, r"value for each step, \[4, 8\]"),
        ({"loss": lambda self, output, *_: output.value}, 'must return {"loss"'),
        ({"batches": lambda *_: []}, "one or more rows"),
    ],
)
def test_a_mistake_in_one_is_explained(methods, message):
    agent = agent_with(type("Mine", (bp.Algorithm,), {"__module__": __name__, **methods})(unroll=8))
    with pytest.raises(bp.ConfigError, match=message):
        agent.fit(BARS, ROUND, progress=False)
