"""Settings that change as training goes on."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, Self

import keras
import numpy as np
from pydantic import Field, model_validator

from btprep._runtime.compiling import cores
from btprep._runtime.graphs import Nest
from btprep._runtime.settings import Count, Settings
from btprep.learning.batches import Records, Source
from btprep.learning.optimiser import Adam, OptimiserState, Terms, Updates
from btprep.replay import SequenceReplay
from btprep.strategies.policies import Policy
from btprep.timers import gauge, timer

NonNegative = Annotated[float, Field(ge=0)]

Positive = Annotated[float, Field(gt=0)]
TwoOrMore = Annotated[Count, Field(ge=2)]

STATE = ["memory"]  # a replayed sequence needs it at the first step only


class Schedule(Settings):
    """Moves from `start` to `end` over the agent's first `steps` steps, and then stays there.

    It depends on the agent's count of steps alone, so it carries on across `fit` calls, saves and resumes.
    """

    start: NonNegative
    end: NonNegative
    steps: Count
    shape: Literal["linear", "cosine", "exponential"] = "linear"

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


def advantages(steps: Mapping[str, np.ndarray], discount: float, gae_lambda: float) -> np.ndarray:
    """Generalised advantage estimates, [B, T]: A[t] = r + discount * V[t + 1] - V[t] + discount * lambda * A[t + 1].

    V[t + 1] is 0 after a termination. After a time limit it is the value of the `final` observation, whose own
    advantage is 0, so nothing runs on from one episode into the last.
    """
    errors = steps["reward"] + discount * np.where(steps["terminated"], 0, steps["next_value"]) - steps["value"]
    estimates, later = np.empty(errors.shape), np.zeros(len(errors))
    for t in reversed(range(errors.shape[1])):
        later = estimates[:, t] = np.where(steps["final"][:, t], 0, errors[:, t] + discount * gae_lambda * later)
    return estimates


def running_returns(steps: Mapping[str, np.ndarray], discount: float) -> np.ndarray:
    """R[t] = r + discount * R[t - 1] within an episode, [B, T]. It is of the size of the values to be learnt."""
    sums, earlier = np.empty(steps["reward"].shape), np.zeros(len(steps["reward"]))
    for t in range(steps["reward"].shape[1]):
        earlier = sums[:, t] = steps["reward"][:, t] + discount * np.where(steps["start"][:, t], 0, earlier)
    return sums


class RewardScale:
    """The root mean square of every reward so far.

    It never forgets, or an agent that has learnt to stay flat would see its few small rewards grow without bound.
    """

    def __init__(self) -> None:
        self.sums = keras.Variable(np.zeros(2), dtype="float64", trainable=False, name="reward_sums")

    def update(self, rewards: np.ndarray) -> float:
        count, squares = sums = self.sums.numpy() + np.array([rewards.size, np.square(rewards).sum()])
        self.sums.assign(sums)
        return float(np.sqrt(squares / count)) if squares else 1.0


class UpdateResult(NamedTuple):
    """The outcome of a round of updates, which has yet to take effect."""

    optimiser_state: OptimiserState
    metrics: dict[str, float]


class Learner:
    """Only `commit` changes the policy, so actors can go on while it learns."""

    replay: SequenceReplay | None = None

    def __init__(
        self, policy: Policy, max_gradient_norm: float, own_weights: Sequence[keras.Variable] = (), shards: bool = True
    ) -> None:
        """`shards` is false for a loss whose terms are means over different steps, as its shards would not add up."""
        self._policy, self._reward_scale = policy, RewardScale()
        self._adam = Adam([*policy.trainable_weights, *own_weights], max_gradient_norm)
        self._updates = Updates(self._adam, self._loss, cores=cores() if shards else 1, xla=policy.xla)
        # All of its state, beside the policy's weights and the replay. The order is part of the run format.
        self.variables = [self._reward_scale.sums, *self._adam.variables, *own_weights]

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...], step: int) -> np.ndarray:
        """What makes the actors try other actions."""
        return self._policy.head.noise(rng, shape)

    def learn(self, records: Records, source: Source, step: int, rng: np.random.Generator) -> UpdateResult:
        """One round of updates, given the newest rollout of every environment."""
        raise NotImplementedError

    def commit(self, update: UpdateResult) -> None:
        self._adam.commit(update.optimiser_state)

    def forget(self) -> None:
        if self.replay is not None:
            self.replay = SequenceReplay(self.replay.capacity, self.replay.envs)

    def _loss(self, sequences: Nest, rates: Nest) -> Terms:
        """The loss and its terms, from `weighted_means`, on some rows of the batch that `_descend` was given."""
        raise NotImplementedError

    def _take_in(self, records: Records, discount: float) -> float:
        """Keep the new steps, if there is a replay. Returns the scale of rewards."""
        if self.replay is not None:
            with timer("storing"):
                self.replay.add(records)
            gauge("replay_steps", len(self.replay))
        # A market's rewards all but cancel. Others may add up to values whose loss would drown the policy's.
        sizes = records["reward"] if self._policy.is_for_market else running_returns(records, discount)
        return self._reward_scale.update(sizes[~records["final"]])

    @timer("update")
    def _descend(self, picks: Sequence[np.ndarray], batch: Nest, rates: Nest) -> tuple[OptimiserState, Terms]:
        """An update for each of `picks`, at `rates.learning_rate`, and all the values of each term."""
        gauge("updates", len(picks))
        gauge("batch_size", len(picks[0]))
        return self._updates(picks, batch, rates)


def replay_for(steps: int, envs: int, unroll: int) -> SequenceReplay:
    """With room for `steps` in all, rounded up to whole rounds."""
    return SequenceReplay(unroll * -(-steps // (envs * unroll)), envs)


def means_of(terms: Terms) -> dict[str, float]:
    return {name: float(np.mean(values)) for name, values in terms.items()}
