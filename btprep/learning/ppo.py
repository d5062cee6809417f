"""Proximal policy optimisation, on whole sequences."""

from typing import ClassVar, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from btprep._runtime.settings import Count, Fraction, Settings
from btprep.learning.actor_critic import ActorCritic
from btprep.learning.algorithm import NonNegative, Positive, Schedule, advantages
from btprep.learning.auxiliary import Auxiliary
from btprep.learning.batches import Records
from btprep.learning.optimiser import Terms, weighted_means
from btprep.strategies.policies.heads import Distribution, HeadKind


class PPO(Settings):
    """Each round, every environment takes `unroll` steps, and every epoch then visits each of those sequences once."""

    head: ClassVar[HeadKind] = "policy"

    name: Literal["ppo"] = "ppo"
    """The learner. "vtrace" and "dqn" have settings of their own, in place of those below."""
    learning_rate: NonNegative | Schedule = 1e-3
    """Adam's step size: a number, or a schedule such as { start = 1e-3, end = 1e-4, steps = 300000 }."""
    entropy: NonNegative | Schedule = 0.01
    """The weight of the bonus for trying other actions: a number or a schedule."""
    unroll: Count = 64
    """The steps that each environment takes in a round, and the length of a training sequence."""
    epochs: Count = 4
    """The passes over each round's sequences."""
    minibatches: Count = 4
    """The updates in each pass."""
    discount: Fraction = 0.95
    """The worth of a reward one step later."""
    gae_lambda: Fraction = 0.8
    """How far advantages trust later rewards over the value function."""
    clip: Positive = 0.2
    """How far from 1 an action's probability ratio may move and still gain."""
    value_weight: NonNegative = 0.5
    """The weight of the value function's squared error."""
    max_gradient_norm: Positive = 0.5
    """Longer gradients are scaled down to this length."""
    auxiliary: Auxiliary = Auxiliary()

    def steps_kept(self, envs: int) -> int:
        return self.auxiliary.steps_kept(envs * self.unroll)


class Targets(NamedTuple):
    """[B, T], and [B, T, A] for the action."""

    action: tf.Tensor
    log_prob: tf.Tensor
    advantage: tf.Tensor
    value: tf.Tensor
    weight: tf.Tensor  # 0 for an episode's final observation, otherwise 1


def ppo_loss(decision: Distribution, targets: Targets, settings: PPO, entropy_weight: float) -> Terms:
    """loss = -min(ratio * A, clip(ratio) * A) + value_weight * (V - target)^2 - entropy_weight * entropy."""
    log_ratio = decision.log_prob(targets.action) - targets.log_prob
    ratio = tf.exp(log_ratio)
    clipped = tf.clip_by_value(ratio, 1 - settings.clip, 1 + settings.clip)
    terms = {
        "policy_loss": -tf.minimum(ratio * targets.advantage, clipped * targets.advantage),
        "value_loss": tf.square(decision.value - targets.value),
        "entropy": decision.entropy(),
        "kl": ratio - 1 - log_ratio,
    }
    means = weighted_means(terms, targets.weight)
    loss = means["policy_loss"] + settings.value_weight * means["value_loss"] - entropy_weight * means["entropy"]
    return {"loss": loss, **means}


class PPOLearner(ActorCritic):
    def _sequences(self, records: Records, rng: np.random.Generator) -> tuple[Records, int]:
        return records, self._settings.epochs

    def _targets(self, sequences: Records) -> Targets:
        advantage = advantages(sequences, self._settings.discount, self._settings.gae_lambda)
        floats = advantage, advantage + sequences["value"], ~sequences["final"]
        return Targets(sequences["action"], sequences["log_prob"], *(x.astype(np.float32) for x in floats))

    def _main_loss(self, decision: Distribution, targets: Targets, entropy_weight: tf.Tensor) -> Terms:
        return ppo_loss(decision, targets, self._settings, entropy_weight)
