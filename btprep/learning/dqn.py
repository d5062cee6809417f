"""Recurrent, double, duelling Q-learning on prioritised sequences, after R2D2 (Kapturowski and others, 2019)."""

import math
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf
from pydantic import Field, model_validator

from btprep._docstrings import lists_its_fields
from btprep._runtime.graphs import Nest
from btprep._runtime.settings import Count, Fraction
from btprep.learning.algorithm import (
    STATE,
    Algorithm,
    Learner,
    NonNegative,
    Rates,
    Schedule,
    TwoOrMore,
    UpdateResult,
    metrics_of,
    value_at,
)
from btprep.learning.batches import Records, Source, decide_again
from btprep.learning.optimiser import Terms, weighted_means
from btprep.market import Market
from btprep.replay import NStep, Prioritised, SequenceReplay, Sequences, n_step_returns
from btprep.strategies.policies import Policy
from btprep.strategies.policies.heads import ActionValues, HeadKind
from btprep.timers import timer

RANDOM_ACTION_NOISE = 1e12  # large enough to decide the action, whatever the Q values
MAX_ERROR_WEIGHT, MIN_PRIORITY = 0.9, 1e-3


@lists_its_fields
class DQN(Algorithm):
    """Recurrent, double, duelling Q-learning, on sequences drawn from a replay by priority, for discrete actions.

    It does not use `targets` or `loss`.

    Example:
        bp.Agent(algorithm=bp.DQN(replay_steps=50_000))
    """

    head: ClassVar[HeadKind] = "q"

    name: Literal["dqn"] = "dqn"
    """The learner's name in a config."""
    learning_rate: NonNegative | Schedule = 3e-4
    """Adam's step size: a number or a schedule."""
    epsilon: Fraction | Schedule = Schedule(start=1, end=0.05, steps=50_000)
    """The chance of a random action in training: a number or a schedule."""
    unroll: TwoOrMore = 32
    """The steps that each environment takes in a round, and the length of a training sequence."""
    burn_in: Annotated[int, Field(ge=0, strict=True)] | None = None
    """The first steps of a sequence, which only bring its stored state up to date. The default is a quarter."""
    batch_size: Annotated[Count, Field(le=1_000_000)] = 16
    """The sequences in an update."""
    replay_ratio: Annotated[float, Field(gt=0, le=1000)] = 4.0
    """The replayed steps to learn from for each new step."""
    replay_steps: Count = 100_000
    """The capacity of the replay buffer, in steps over all environments."""
    priority_exponent: Fraction = 0.6
    """How much more often sequences with large errors are drawn. With 0, all are drawn alike."""
    priority_correction: Fraction = 0.6
    """The fraction of prioritised sampling's bias that importance weights undo (beta)."""
    n_steps: Count = 3
    """The rewards in a target, before the target network's value."""
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The fraction of the way that the target network moves to the policy after each round."""

    def steps_kept(self, envs: int) -> int:
        return self.replay_steps

    def _learner(self, policy: Policy, market: Market, envs: int) -> Learner:
        return DQNLearner(self, policy, envs)

    @model_validator(mode="after")
    def _check_burn_in_and_epsilon(self) -> Self:
        if (self.burn_in or 0) > self.unroll - 2:
            raise ValueError(
                f"burn_in is {self.burn_in}, but must leave two of a sequence's {self.unroll} steps to learn from. "
                "Shorten it, or lengthen unroll."
            )
        if isinstance(self.epsilon, Schedule) and max(self.epsilon.start, self.epsilon.end) > 1:
            raise ValueError(f"epsilon is {self.epsilon!r}, but is a chance. Keep its start and end from 0 to 1.")
        return self


class DQNTargets(NamedTuple):
    """The targets of DQN's loss."""

    action: tf.Tensor  # [B, T, A]
    ahead: NStep  # n-step returns. Only their `valid` steps are learnt from.
    importance: tf.Tensor  # [B]


def targets_of(drawn: Sequences, reward_scale: float, settings: DQN) -> DQNTargets:
    """Compute n-step targets. Burn-in ends at an episode's start, where the state is exact, so first steps count."""
    data = drawn.data | {"reward": (drawn.data["reward"] / reward_scale).astype(np.float32)}
    ahead = n_step_returns(data, settings.n_steps, settings.discount)
    ready = drawn.mask | np.logical_or.accumulate(data["start"], axis=1)
    return DQNTargets(data["action"], ahead._replace(valid=ahead.valid & ready), drawn.weights)


def dqn_loss(online: ActionValues, target: ActionValues, targets: DQNTargets) -> Terms:
    """Return loss = importance * (rewards + discount * Q_target(later, argmax Q(later)) - Q)^2 / 2.

    `priority` [B] mixes each sequence's worst and mean errors.
    """
    ahead, value = targets.ahead, online.of(targets.action)
    later = tf.gather(target.of(online.choose(0.0)), ahead.bootstrap, batch_dims=1)
    counted = tf.cast(ahead.valid, tf.float32)
    error = counted * tf.abs(tf.stop_gradient(ahead.returns + ahead.discounts * later) - value)
    mean = tf.reduce_sum(error, axis=1) / tf.maximum(tf.reduce_sum(counted, axis=1), 1)
    priority = MAX_ERROR_WEIGHT * tf.reduce_max(error, axis=1) + (1 - MAX_ERROR_WEIGHT) * mean + MIN_PRIORITY
    terms = {"loss": targets.importance[:, None] * error**2 / 2, "error": error, "value": value}
    return weighted_means(terms, counted) | {"priority": priority}


class DQNLearner(Learner):
    """Keeps the target network and the replay's priorities."""

    _algorithm: DQN
    replay: SequenceReplay

    def __init__(self, settings: DQN, policy: Policy, envs: int) -> None:
        super().__init__(settings, policy, envs)
        self._burn_in = settings.unroll // 4 if settings.burn_in is None else settings.burn_in
        self._minibatches = math.ceil(settings.replay_ratio * envs / settings.batch_size)
        # Sequences overlap by half, so that the burn-in steps of one sequence are learnt from in another.
        stride = 1 if settings.unroll % 2 else settings.unroll // 2
        self._sampler = Prioritised(
            exponent=settings.priority_exponent, correction=settings.priority_correction, stride=stride
        )
        self._target = keras.Variable(self._adam.begin().weights, trainable=False, name="target")
        self.variables.append(self._target)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...], step: int) -> np.ndarray:
        at_random = rng.random((*shape, 1)) < value_at(self._algorithm.epsilon, step)
        return RANDOM_ACTION_NOISE * at_random * self._policy.head.noise(rng, shape)

    def learn(self, records: Records, source: Source, step: int, rng: np.random.Generator) -> UpdateResult:
        """Run a round on replayed sequences. All are sampled at once, so priorities change only between rounds."""
        settings, scale, burn_in = self._algorithm, self._store(records), self._burn_in
        if not (start := self._adam.begin()).updates:  # the policy may have been given weights since it was built
            self._target.assign(start.weights)
        rows = np.arange(self._minibatches * settings.batch_size)
        with timer("sampling"):
            length = settings.unroll - burn_in
            drawn = self.replay.sample(rows.size, length, rng, burn_in=burn_in, state=STATE, sampler=self._sampler)
        rates = self._rates(step)
        batch = source.observations(drawn.data), targets_of(drawn, scale, settings)
        optimiser_state, terms = self._descend(np.split(rows, self._minibatches), batch, rates)
        priorities = terms.pop("priority")
        if np.isfinite(priorities).all():  # otherwise the trainer reports the loss as not finite
            with timer("sampling"):
                self.replay.update_priorities(drawn.keys, priorities)
        return UpdateResult(optimiser_state, metrics_of(terms, rates))

    def commit(self, update: UpdateResult) -> None:
        super().commit(update)
        self._target.assign_add(self._algorithm.target_rate * (update.optimiser_state.weights - self._target))

    def _loss(self, sequences: Nest, rates: Rates) -> Terms:
        seen, targets = sequences
        with self._adam.holding(self._target.value):
            target, _ = decide_again(self._policy, seen)
        return dqn_loss(decide_again(self._policy, seen)[0], target, targets)
