"""Proximal policy optimisation, on whole sequences."""

from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from btprep._docstrings import lists_its_fields
from btprep._runtime.settings import Count, Fraction
from btprep.learning.actor_critic import ActorCritic
from btprep.learning.algorithm import Positive, Rates
from btprep.learning.batches import Records
from btprep.learning.optimiser import Terms
from btprep.learning.returns import advantages
from btprep.market.state import Array
from btprep.strategies.policies.heads import Distribution


class PPOTargets(NamedTuple):
    """The targets of PPO's loss. The action is [B, T, A], and the others are [B, T]."""

    action: Array
    log_prob: Array
    advantage: Array
    value: Array


@lists_its_fields
class PPO(ActorCritic):
    """Proximal policy optimisation. Each epoch visits every sequence of the round once.

    Example:
        bp.Agent(algorithm=bp.PPO(learning_rate=3e-4, entropy=0.02))
    """

    name: Literal["ppo"] = "ppo"
    """The learner's name in a config. "vtrace", "dqn" and "direct" have settings of their own."""
    epochs: Count = 4
    """The passes over each round's sequences."""
    gae_lambda: Fraction = 0.8
    """GAE's lambda: how far advantages trust later rewards over the value function."""
    clip: Positive = 0.2
    """How far from 1 an action's probability ratio may move and still gain."""

    def targets(self, rollouts: Records) -> PPOTargets:
        advantage = advantages(rollouts, self.discount, self.gae_lambda)
        return PPOTargets(rollouts["action"], rollouts["log_prob"], advantage, advantage + rollouts["value"])

    def loss(self, output: Distribution, targets: PPOTargets, rates: Rates) -> Terms:
        """Return -min(ratio * A, clip(ratio) * A) + value_weight * (V - target)^2 - entropy_weight * entropy."""
        log_ratio = output.log_prob(targets.action) - targets.log_prob
        ratio = tf.exp(log_ratio)
        clipped = tf.clip_by_value(ratio, 1 - self.clip, 1 + self.clip)
        terms = {
            "policy_loss": -tf.minimum(ratio * targets.advantage, clipped * targets.advantage),
            "value_loss": tf.square(output.value - targets.value),
            "entropy": output.entropy(),
            "kl": ratio - 1 - log_ratio,
        }
        return self._with_loss(terms, rates["entropy"])

    def batches(self, sequences: int, rng: np.random.Generator) -> list[np.ndarray]:
        return [rows for _ in range(self.epochs) for rows in ActorCritic.batches(self, sequences, rng)]
