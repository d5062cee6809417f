"""Advantage actor-critic, corrected by V-trace for actions that older weights chose (Espeholt and others, 2018)."""

from typing import Annotated, Literal, NamedTuple

import numpy as np
import tensorflow as tf
from pydantic import Field

from btprep._docstrings import lists_its_fields
from btprep._runtime.graphs import scan, swap_time
from btprep._runtime.settings import Count, Fraction
from btprep.learning.actor_critic import ActorCritic
from btprep.learning.algorithm import Positive, Rates, TwoOrMore
from btprep.learning.batches import Records
from btprep.learning.optimiser import Terms
from btprep.replay import n_step_returns
from btprep.strategies.policies.heads import Distribution


class Transitions(NamedTuple):
    """The targets of V-trace's loss. The action is [B, T, A], and the others are [B, T]."""

    action: tf.Tensor
    log_prob: tf.Tensor  # under the weights that acted
    reward: tf.Tensor
    discount: tf.Tensor  # 0 on a termination
    weight: tf.Tensor  # 0 for a step that is only there for its value: a final observation, or the sequence's last


def transitions_of(sequences: Records, discount: float) -> Transitions:
    step = n_step_returns(sequences, 1, discount)
    floats = step.returns, step.discounts, step.valid
    return Transitions(sequences["action"], sequences["log_prob"], *(x.astype(np.float32) for x in floats))


def vtrace_advantages(value: tf.Tensor, ratio: tf.Tensor, steps: Transitions, trace_lambda: float) -> tf.Tensor:
    """Return A[t] = ratio[t] * (r + discount * V[t + 1] - V[t] + discount * lambda * A[t + 1]), [B, T].

    V + A is V-trace's target for the value. `ratio` is already truncated.
    """

    def earlier(later: tf.Tensor, row: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        error, carried = row
        return error + carried * later, error + carried * later

    ratio *= steps.weight
    errors = steps.reward + steps.discount * tf.pad(value[:, 1:], [(0, 0), (0, 1)]) - value
    rows = swap_time((ratio * errors, ratio * steps.discount * trace_lambda))
    return swap_time(scan(earlier, tf.zeros_like(value[:, 0]), rows, reverse=True)[1])


@lists_its_fields
class VTrace(ActorCritic):
    """An actor-critic learner with V-trace's importance weights, which suits asynchronous workers.

    It learns once a round, from every environment's newest sequence mixed with replayed ones.

    Example:
        bp.Agent(algorithm=bp.VTrace(replay_ratio=2), workers=bp.Workers(asynchronous=True))
    """

    name: Literal["vtrace"] = "vtrace"
    """The learner's name in a config."""
    unroll: TwoOrMore = 32
    """The steps that each environment takes in a round, and the length of a training sequence."""
    minibatches: Count = 8
    """The updates in each round."""
    replay_ratio: Annotated[float, Field(ge=0, le=1000)] = 1.0
    """The replayed steps to learn from for each new step. With 0, no replay is kept."""
    replay_steps: Count = 20_000
    """The capacity of the replay buffer, in steps over all environments."""
    trace_lambda: Fraction = 0.8
    """How far advantages trust later rewards over the value function."""
    max_ratio: Positive = 1.0
    """The cap on a step's importance weight, when its action has become more likely since it was taken."""

    def targets(self, rollouts: Records) -> Transitions:
        return transitions_of(rollouts, self.discount)

    def loss(self, output: Distribution, targets: Transitions, rates: Rates) -> Terms:
        """Return -A * log probability + value_weight * (V - target)^2 - entropy_weight * entropy."""
        log_prob = output.log_prob(targets.action)
        value, log_ratio = tf.stop_gradient(output.value), tf.stop_gradient(log_prob) - targets.log_prob
        ratio = tf.minimum(tf.exp(log_ratio), self.max_ratio)
        advantage = vtrace_advantages(value, ratio, targets, self.trace_lambda)
        terms = {
            "policy_loss": -advantage * log_prob,
            "value_loss": tf.square(output.value - (value + advantage)),
            "entropy": output.entropy(),
            "ratio": ratio,
        }
        return self._with_loss(terms, rates["entropy"]) | {"mask": targets.weight}

    def sequences_replayed(self, envs: int) -> int:
        return round(self.replay_ratio * envs)

    def steps_kept(self, envs: int) -> int:
        return self.replay_steps if self.replay_ratio else super().steps_kept(envs)
