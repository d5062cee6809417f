"""Auxiliary tasks that train an actor-critic's encoders and core while its rewards still say little."""

from typing import Annotated, Any

import keras
import numpy as np
import tensorflow as tf
from pydantic import Field

from btprep._docstrings import lists_its_fields
from btprep._runtime.graphs import Nest, dense
from btprep._runtime.settings import Count, Settings
from btprep.learning.algorithm import STATE, NonNegative
from btprep.learning.batches import Records, decide_again
from btprep.learning.optimiser import Terms, weighted_means
from btprep.learning.returns import RewardScale
from btprep.market import Market
from btprep.replay import NStep, RewardBalanced, SequenceReplay, Uniform, n_step_returns
from btprep.strategies.policies import Policy
from btprep.strategies.policies.heads import Distribution
from btprep.timers import timer

TASKS = "value_replay", "reward_prediction", "return_prediction", "oracle"
ROUNDS_KEPT, VALUE_STEPS, REWARD_STEPS = 8, 16, 3
SIGNS = 3  # a loss, nothing, a gain


@lists_its_fields
class Auxiliary(Settings):
    """The weight of each auxiliary task in the loss of `PPO` or `VTrace`. One whose weight is 0 costs nothing.

    Example:
        bp.PPO(auxiliary=bp.Auxiliary(return_prediction=0.5))
    """

    value_replay: NonNegative = 0.0
    """Fit the value function to replayed sequences too. Try 0.5."""
    reward_prediction: NonNegative = 0.0
    """Predict the sign of a replayed step's reward, with rewarded steps drawn half of the time. Try 0.1."""
    return_prediction: NonNegative = 0.0
    """Predict each asset's next return. Try 0.5."""
    oracle: NonNegative = 0.0
    """Imitate an oracle that sees ahead in the training bars. This is its weight at first. Try 0.5."""
    oracle_horizon: Annotated[Count, Field(le=1_000_000)] = 4
    """The steps that the oracle sees ahead."""
    oracle_steps: Count = 100_000
    """The agent's steps over which the oracle's weight falls to 0."""

    @property
    def tasks(self) -> list[str]:
        return [task for task in TASKS if getattr(self, task)]

    def weights_at(self, step: int) -> dict[str, float]:
        weights = {task: getattr(self, task) for task in self.tasks}
        return weights | ({"oracle": self.oracle * max(1 - step / self.oracle_steps, 0.0)} if self.oracle else {})

    def steps_kept(self, steps_in_a_round: int) -> int:
        return ROUNDS_KEPT * steps_in_a_round if self.value_replay or self.reward_prediction else 0


def value_replay_loss(value: tf.Tensor, ahead: NStep) -> tf.Tensor:
    """Return the mean of (V - n-step return)^2 over [B, T]. The return ends in values that are held fixed."""
    target = ahead.returns + ahead.discounts * tf.gather(value, ahead.bootstrap, batch_dims=1)
    return _mean(tf.square(value - tf.stop_gradient(target)), ahead.valid)


def reward_prediction_loss(logits: tf.Tensor, reward: tf.Tensor) -> tf.Tensor:
    """Return the cross-entropy of `logits` [B, SIGNS] against the sign of `reward` [B]."""
    sign = tf.one_hot(tf.cast(tf.sign(reward), tf.int32) + 1, SIGNS)
    return -tf.reduce_mean(tf.reduce_sum(sign * tf.nn.log_softmax(logits), axis=-1))


def return_prediction_loss(predicted: tf.Tensor, returns: tf.Tensor) -> tf.Tensor:
    """Huber's loss, since returns have fat tails: [B, T, A] -> []. A return of NaN is not known, and does not count."""
    known = tf.math.is_finite(returns)
    error = tf.abs(predicted - tf.where(known, returns, 0))
    inner = tf.minimum(error, 1)
    return _mean(inner * (error - inner / 2), known)


def oracle_loss(output: Distribution, advice: tf.Tensor, advised: tf.Tensor) -> tf.Tensor:
    """Return -log probability of the actions `advice` [B, T, A], over the steps that are `advised` [B, T]."""
    return _mean(-output.log_prob(advice), advised)


def oracle_advice(market: Market, returns: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Advise the highest position before a rise, the lowest before a fall, and otherwise the action `taken`."""
    lowest, highest = (-1, 1) if market.continuous else (np.argmin(market.positions), np.argmax(market.positions))
    return np.select([returns > 0, returns < 0], [highest, lowest], taken).astype(taken.dtype)


class AuxiliaryTasks:
    """The targets and losses of the auxiliary tasks. Their linear predictors belong to the learner alone."""

    def __init__(self, settings: Auxiliary, policy: Policy, market: Market, discount: float) -> None:
        self._settings, self._policy, self._market, self._discount = settings, policy, market, discount
        self._return_scale = RewardScale()
        self.scales = [self._return_scale.sums] if settings.return_prediction else []
        columns = {"reward_prediction": SIGNS * (policy.head.size + 1), "return_prediction": 1}
        self._kernels = {
            task: keras.Variable(tf.zeros([policy.trunks[0].width + 1, count]), name=task)
            for task, count in columns.items()
            if getattr(settings, task)
        }
        self.weights = list(self._kernels.values())

    def targets(
        self, sequences: Records, source: Any, replay: SequenceReplay | None, scale: float, rng: np.random.Generator
    ) -> dict[str, Nest]:
        """Make each task's arrays, with a row for each of the round's `sequences`."""
        settings, found = self._settings, dict[str, Nest]()
        count, length = sequences["reward"].shape
        if settings.value_replay:
            data = _draw(replay, count, min(length, VALUE_STEPS), rng, Uniform())
            scaled = data | {"reward": (data["reward"] / scale).astype(np.float32)}
            found["value_replay"] = source.observations(data), n_step_returns(scaled, VALUE_STEPS, self._discount)
        if settings.reward_prediction:
            steps = max(min(length - 1, REWARD_STEPS), 1)  # under a rollout, whose last record may be final
            data = _draw(replay, count, steps, rng, RewardBalanced())
            found["reward_prediction"] = source.observations(data), data["action"][:, -1], data["reward"][:, -1]
        if settings.return_prediction:
            returns = source.returns_ahead(sequences, 1)
            usual = self._return_scale.update(returns[np.isfinite(returns)])
            found["return_prediction"] = (returns / usual).astype(np.float32)
        if settings.oracle:
            returns = source.returns_ahead(sequences, settings.oracle_horizon)
            advised = (np.abs(returns) > 0).any(axis=-1) & ~sequences["final"]
            found["oracle"] = oracle_advice(self._market, returns, sequences["action"]), advised
        return found

    def losses(self, output: Distribution, core_output: tf.Tensor, targets: dict[str, Nest]) -> Terms:
        """Compute each task's loss from the policy's `output` and `core_output` [B, T, A, D] on the sequences."""
        terms = {}
        if "value_replay" in targets:
            batch, ahead = targets["value_replay"]
            terms["value_replay"] = value_replay_loss(decide_again(self._policy, batch)[0].value, ahead)
        if "reward_prediction" in targets:
            batch, action, reward = targets["reward_prediction"]
            terms["reward_prediction"] = reward_prediction_loss(self._sign_logits(batch, action), reward)
        if "return_prediction" in targets:
            predicted = self._predict("return_prediction", core_output)[..., 0]
            terms["return_prediction"] = return_prediction_loss(predicted, targets["return_prediction"])
        if "oracle" in targets:
            terms["oracle"] = oracle_loss(output, *targets["oracle"])
        return terms

    def _sign_logits(self, batch: Nest, action: tf.Tensor) -> tf.Tensor:
        """Predict the reward's sign. It depends on the action as much as on the market, so each action has its own."""
        by_action = self._predict("reward_prediction", decide_again(self._policy, batch)[1][:, -1])
        taken = _with_ones(self._policy.head.as_input(action))
        return tf.einsum("bak,baks->bs", taken, tf.reshape(by_action, [*taken.shape, SIGNS]))

    def _predict(self, task: str, core_output: tf.Tensor) -> tf.Tensor:
        return dense(_with_ones(core_output), self._kernels[task])


@timer("sampling")
def _draw(replay: Any, count: int, length: int, rng: np.random.Generator, sampler: Any) -> Records:
    return replay.sample(count, length, rng, state=STATE, sampler=sampler).data


def _with_ones(x: tf.Tensor) -> tf.Tensor:
    return tf.concat([x, tf.ones_like(x[..., :1])], axis=-1)


def _mean(term: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
    return weighted_means({"term": term}, tf.cast(counted, tf.float32))["term"]
