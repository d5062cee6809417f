"""`Algorithm`, the base class of the learning algorithms, and the `Learner` that runs one on a policy."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args

import keras
import numpy as np
import optree
import tensorflow as tf
from pydantic import Field, model_validator

from btprep._docstrings import lists_its_fields
from btprep._runtime.devices import cores
from btprep._runtime.graphs import Nest
from btprep._runtime.settings import DEFAULT_STEPS, Count, Fraction, Settings
from btprep.errors import ConfigError
from btprep.learning.batches import ObservationBatch, Records, Source, decide_again
from btprep.learning.optimiser import Adam, OptimiserState, Terms, Updates, weighted_means
from btprep.learning.returns import RewardScale, running_returns
from btprep.market import Market
from btprep.replay import SequenceReplay
from btprep.strategies.policies import Policy, RecurrentPolicy
from btprep.strategies.policies.acting import RECURRENT_STATE
from btprep.strategies.policies.heads import HeadKind
from btprep.timers import gauge, timer

NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
TwoOrMore = Annotated[Count, Field(ge=2)]
Rates = dict[str, Any]  # the scheduled settings' values for one round

STATE = [RECURRENT_STATE]  # a replayed sequence needs the recurrent state only at its first step
TARGETS = "action", "log_prob", "value", "next_value", "reward", "start", "terminated", "final"


@lists_its_fields
class Schedule(Settings):
    """A learner's setting that moves from `start` to `end` over the agent's first `steps` steps, and then stays there.

    It depends on the agent's count of steps alone, so it carries on across `fit` calls, saves and resumes.

    Example:
        bp.PPO(learning_rate=bp.Schedule(start=1e-3, end=1e-4, steps=300_000))
    """

    start: NonNegative
    """The value at step 0."""
    end: NonNegative
    """The value from `steps` on."""
    steps: Count
    """How many of the agent's steps the move takes."""
    shape: Literal["linear", "cosine", "exponential"] = "linear"
    """The path between the two: "linear", "cosine" or "exponential"."""

    @model_validator(mode="after")
    def _avoid_zero(self) -> Self:
        if self.shape == "exponential" and 0 in (self.start, self.end):
            raise ValueError("An exponential schedule cannot start or end at 0. Use a small number, or another shape.")
        return self

    def __call__(self, step: int) -> float:
        done = min(step / self.steps, 1)
        if self.shape == "exponential":
            return self.start * (self.end / self.start) ** done
        if self.shape == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return self.start * (1 - done) + self.end * done


def value_at(setting: float | Schedule, step: int) -> float:
    return setting(step) if isinstance(setting, Schedule) else setting


@lists_its_fields
class Algorithm(Settings):
    """The base of every learner, and of one of your own.

    In each round, every environment takes `unroll` steps, and Adam then descends `loss` on those sequences. A subclass
    declares its settings as fields and writes `loss`. It may also write `targets` and `batches`.

    Example:
        class Reinforce(bp.Algorithm):
            def loss(self, output, targets, rates):
                return {"loss": -targets["reward"] * output.log_prob(targets["action"])}
    """

    head: ClassVar[HeadKind] = "policy"
    default_steps: ClassVar[int | None] = DEFAULT_STEPS  # None for an algorithm that stops by itself

    learning_rate: NonNegative | Schedule = 1e-3
    """Adam's step size: a number, or a schedule such as { start = 1e-3, end = 1e-4, steps = 300000 }."""
    unroll: Count = 64
    """The steps that each environment takes in a round, and the length of a training sequence."""
    discount: Fraction = 0.95
    """The discount factor (gamma): the weight of a reward that comes one step later."""
    max_gradient_norm: Positive = 0.5
    """Gradients are clipped to this global norm."""
    weight_decay: NonNegative = 0.0
    """Each update shrinks the kernels by this times the learning rate, as AdamW does. Biases and periods are spared."""

    def targets(self, rollouts: Records) -> Nest:
        """Compute what `loss` needs from a round, once and in NumPy. By default, return the rollouts unchanged.

        Args:
            rollouts: arrays [B, T, ...] for B sequences of T steps. They are the `action`, its `log_prob` and the
                `value` when it was taken, the `next_value`, the `reward` at about unit scale, and three flags: `start`
                on an episode's first step, `terminated` on a step with no future, and `final` on the observation
                that follows an episode's last step.

        Returns:
            Arrays [B, ...] in tuples or dicts. Floats reach `loss` as float32.
        """
        return {name: rollouts[name] for name in TARGETS}

    def loss(self, output: Any, targets: Nest, rates: Rates) -> Mapping[str, tf.Tensor]:
        """Compute the loss at each step. It is traced into a graph, so write it in TensorFlow or `keras.ops`.

        Args:
            output: the policy's output at its current weights: `log_prob(action)`, `entropy()` and `value`, [B, T].
            targets: these sequences' rows of what `targets` gave.
            rates: by name, the present value of each setting that may be a `Schedule`.

        Returns:
            Terms [B, T] by name. The mean of "loss" is descended, and the mean of each is in the learning curve. Final
            observations do not count, nor do steps at which a term named "mask" is 0.
        """
        raise ConfigError(f"{type(self).__name__} must define loss(self, output, targets, rates).")

    def batches(self, sequences: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Divide a round among its updates. By default there is one update, on all of it.

        Args:
            sequences: the number of sequences in the round.
            rng: a seeded generator, for shuffling.

        Returns:
            For each update, the indices of the sequences to learn from.
        """
        return [np.arange(sequences)]

    # The methods below are internal to btprep.

    def default_policy(self) -> Policy:
        """Return the policy that an agent trains if it is given none."""
        return RecurrentPolicy()

    def choices(self, market: Market) -> int | None:
        """Return how many positions the policy chooses among, or None if they are continuous."""
        return market.choices

    def steps_kept(self, envs: int) -> int:
        """Return the capacity of the replay buffer, in steps."""
        return 0

    def _check(self, envs: int) -> None:
        """Refuse settings that cannot work with this many environments."""

    def _learner(self, policy: Policy, market: Market, envs: int) -> "Learner":
        return Learner(self, policy, envs)


class LossInputs(NamedTuple):
    """A round's sequences, in the form that the loss takes."""

    observations: ObservationBatch
    targets: Nest
    counted: np.ndarray  # [B, T], 0 for an episode's final observation


class UpdateResult(NamedTuple):
    """The outcome of a round of updates, before it is committed."""

    optimiser_state: OptimiserState
    metrics: dict[str, float]


class Learner:
    """Runs an algorithm on a policy. Only `commit` changes the policy, so actors can keep acting during `learn`."""

    def __init__(
        self,
        algorithm: Algorithm,
        policy: Policy,
        envs: int,
        own_weights: Sequence[keras.Variable] = (),
        shards: bool = True,
    ) -> None:
        """Set `shards` to False for a loss whose terms average over different steps, as shards would not add up."""
        self._algorithm, self._policy, self._reward_scale = algorithm, policy, RewardScale()
        weights = [*policy.trainable_weights, *own_weights]
        self._adam = Adam(weights, algorithm.max_gradient_norm, algorithm.weight_decay)
        self._updates = Updates(self._adam, self._loss, cores=cores() if shards else 1, xla=policy.xla)
        # The learner's state, other than the policy's weights and the replay. The order is part of the run format.
        self.variables = [self._reward_scale.sums, *self._adam.variables, *own_weights]
        rounds_kept = math.ceil(algorithm.steps_kept(envs) / (envs * algorithm.unroll))
        self.replay = SequenceReplay(rounds_kept * algorithm.unroll, envs) if rounds_kept else None

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...], step: int) -> np.ndarray:
        """Draw the exploration noise for the actors."""
        return self._policy.head.noise(rng, shape)

    def learn(self, records: Records, source: Source, step: int, rng: np.random.Generator) -> UpdateResult:
        """Run one round of updates, given the newest rollout of every environment."""
        scale, sequences = self._store(records), self._sequences(records, rng)
        sequences = sequences | {"reward": sequences["reward"] / scale}
        minibatches, rates = self._algorithm.batches(len(sequences["reward"]), rng), self._rates(step)
        if not len(minibatches) or not all(map(len, minibatches)):
            raise ConfigError(f"{type(self._algorithm).__name__}.batches must give one or more rows for each update.")
        optimiser_state, terms = self._descend(minibatches, self._batch(sequences, source, scale, rng), rates)
        return UpdateResult(optimiser_state, metrics_of(terms, rates))

    def commit(self, update: UpdateResult) -> None:
        self._adam.commit(update.optimiser_state)

    def forget(self) -> None:
        """Empty the replay."""
        if self.replay is not None:
            self.replay = SequenceReplay(self.replay.capacity, self.replay.envs)

    def _store(self, records: Records) -> float:
        """Add the new steps to the replay, if there is one, and return the updated reward scale."""
        if self.replay is not None:
            with timer("storing"):
                self.replay.add(records)
            gauge("replay_steps", len(self.replay))
        # Market rewards nearly cancel. Elsewhere, scale by returns, or the value loss could drown the policy loss.
        sizes = records["reward"] if self._policy.is_for_market else running_returns(records, self._algorithm.discount)
        return self._reward_scale.update(sizes[~records["final"]])

    def _sequences(self, records: Records, rng: np.random.Generator) -> Records:
        """Return the sequences to learn from in this round."""
        return records

    def _batch(self, sequences: Records, source: Source, scale: float, rng: np.random.Generator) -> Nest:
        """Build the arrays [B, ...] from which each minibatch takes its rows."""
        targets = optree.tree_map(np.asarray, self._algorithm.targets(sequences))
        targets = optree.tree_map(lambda x: x.astype(np.float32) if x.dtype.kind == "f" else x, targets)
        return LossInputs(source.observations(sequences), targets, (~sequences["final"]).astype(np.float32))

    def _rates(self, step: int) -> Rates:
        """Return the learning rate, and every other setting that may be a `Schedule`, at this step."""
        fields = type(self._algorithm).model_fields
        names = [name for name, field in fields.items() if Schedule in (field.annotation, *get_args(field.annotation))]
        return {name: value_at(getattr(self._algorithm, name), step) for name in ("learning_rate", *names)}

    def _loss(self, sequences: Nest, rates: Rates) -> Terms:
        """Return the loss and its terms for one minibatch, as `weighted_means` gives them."""
        return self._mean_loss(decide_again(self._policy, sequences.observations)[0], sequences, rates)

    def _mean_loss(self, output: Any, batch: LossInputs, rates: Rates) -> Terms:
        """Call the algorithm's loss, check that it has a value for each step, and average over those that count."""
        terms, shape = self._algorithm.loss(output, batch.targets, rates), batch.counted.shape
        by_name = terms if isinstance(terms, Mapping) else {}
        shapes = {name: list(tf.convert_to_tensor(x).shape) for name, x in by_name.items()}
        if "loss" not in shapes or any(each != list(shape) for each in shapes.values()):
            raise ConfigError(
                f'{type(self._algorithm).__name__}.loss must return {{"loss": ..., ...}} with a value for each step, '
                f"{list(shape)}, but it gave {shapes or type(terms).__name__}. Leave the means to the learner."
            )
        terms = {name: tf.cast(x, tf.float32) for name, x in terms.items()}
        counted = batch.counted * terms.pop("mask", 1.0)
        return weighted_means(terms, counted)

    @timer("update")
    def _descend(self, minibatches: Sequence[np.ndarray], batch: Nest, rates: Rates) -> tuple[OptimiserState, Terms]:
        """Run one update for each minibatch, and return the optimiser's state and every value of each term."""
        gauge("updates", len(minibatches))
        gauge("batch_size", len(minibatches[0]))
        return self._updates(minibatches, batch, rates)


def metrics_of(terms: Terms, rates: Rates) -> dict[str, float]:
    """Return a round's row of the learning curve. A rate with a term's name, such as `entropy`, gets "_weight"."""
    numbers = {name: x for name, x in rates.items() if isinstance(x, int | float)}
    means = {name: float(np.mean(values)) for name, values in terms.items()}
    return means | {f"{name}_weight" if name in terms else name: x for name, x in numbers.items()}
