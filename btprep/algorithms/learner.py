"""What every learner has in common: a round of updates on minibatches of whole sequences."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import keras
import numpy as np
from pydantic import Field

from btprep.algorithms.adam import Adam, Descent, Terms
from btprep.algorithms.returns import RewardScale, running_returns
from btprep.algorithms.updates import Updates
from btprep.compiling import cores
from btprep.graphs import Nest
from btprep.policies import Policy
from btprep.policies.seen import Records, Source
from btprep.replay import SequenceReplay
from btprep.settings import Count
from btprep.timers import gauge, timer

Positive = Annotated[float, Field(gt=0)]
TwoOrMore = Annotated[Count, Field(ge=2)]

STATE = ["memory"]  # a replayed sequence needs it at the first step only


class Lesson(NamedTuple):
    """The outcome of a round of updates, which has yet to take effect."""

    descent: Descent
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

    def learn(self, records: Records, source: Source, step: int, rng: np.random.Generator) -> Lesson:
        """One round of updates, given the newest rollout of every environment."""
        raise NotImplementedError

    def commit(self, lesson: Lesson) -> None:
        self._adam.commit(lesson.descent)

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
    def _descend(self, picks: Sequence[np.ndarray], batch: Nest, rates: Nest) -> tuple[Descent, Terms]:
        """An update for each of `picks`, at `rates.learning_rate`, and all the values of each term."""
        gauge("updates", len(picks))
        gauge("batch_size", len(picks[0]))
        return self._updates(picks, batch, rates)


def replay_for(steps: int, envs: int, unroll: int) -> SequenceReplay:
    """With room for `steps` in all, rounded up to whole rounds."""
    return SequenceReplay(unroll * -(-steps // (envs * unroll)), envs)


def means_of(terms: Terms) -> dict[str, float]:
    return {name: float(np.mean(values)) for name, values in terms.items()}
