"""The base of PPO and V-trace: an entropy bonus, a value loss, minibatches and auxiliary tasks."""

import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import Nest
from btprep._runtime.settings import Count
from btprep.errors import ConfigError
from btprep.learning.algorithm import STATE, Algorithm, Learner, NonNegative, Rates, Schedule
from btprep.learning.auxiliary import Auxiliary, AuxiliaryTasks
from btprep.learning.batches import Records, Source, decide_again
from btprep.learning.optimiser import Terms
from btprep.market import Market
from btprep.strategies.policies import Policy
from btprep.timers import timer


class ActorCritic(Algorithm):
    """The settings of an algorithm that learns a policy and its value function."""

    entropy: NonNegative | Schedule = 0.01
    """The weight of the bonus for trying other actions: a number or a schedule."""
    minibatches: Count = 4
    """The gradient updates in each epoch."""
    value_weight: NonNegative = 0.5
    """The weight of the value function's squared error."""
    auxiliary: Auxiliary = Auxiliary()
    """The auxiliary tasks to add to the loss, with their weights."""

    def batches(self, sequences: int, rng: np.random.Generator) -> list[np.ndarray]:
        return np.array_split(rng.permutation(sequences), self.minibatches)

    def sequences_replayed(self, envs: int) -> int:
        """Return how many replayed sequences are added to each round's new ones."""
        return 0

    def steps_kept(self, envs: int) -> int:
        return self.auxiliary.steps_kept(envs * self.unroll)

    def _with_loss(self, terms: Terms, entropy_weight: tf.Tensor) -> Terms:
        loss = terms["policy_loss"] + self.value_weight * terms["value_loss"] - entropy_weight * terms["entropy"]
        return {"loss": loss, **terms}

    def _check(self, envs: int) -> None:
        if self.minibatches > (sequences := envs + self.sequences_replayed(envs)):
            raise ConfigError(
                f"minibatches is {self.minibatches}, but each takes at least one sequence, and a round has "
                f"{sequences} as envs is {envs}. Use fewer minibatches or more environments."
            )

    def _learner(self, policy: Policy, market: Market, envs: int) -> Learner:
        return ActorCriticLearner(self, policy, market, envs)


class ActorCriticLearner(Learner):
    """Adds replayed sequences and the auxiliary tasks' losses to a round."""

    _algorithm: ActorCritic

    def __init__(self, algorithm: ActorCritic, policy: Policy, market: Market, envs: int) -> None:
        self._auxiliary = AuxiliaryTasks(algorithm.auxiliary, policy, market, algorithm.discount)
        super().__init__(algorithm, policy, envs, self._auxiliary.weights, shards=not algorithm.auxiliary.tasks)
        self.variables += self._auxiliary.scales

    def _sequences(self, records: Records, rng: np.random.Generator) -> Records:
        envs, length = records["reward"].shape
        if self.replay is None or not (count := self._algorithm.sequences_replayed(envs)):
            return records
        with timer("sampling"):
            old = self.replay.sample(count, length, rng, state=STATE).data
        return {name: np.concatenate([records[name][:, : x.shape[1]], x]) for name, x in old.items()}

    def _batch(self, sequences: Records, source: Source, scale: float, rng: np.random.Generator) -> Nest:
        auxiliary = self._auxiliary.targets(sequences, source, self.replay, scale, rng)
        return super()._batch(sequences, source, scale, rng), auxiliary

    def _rates(self, step: int) -> Rates:
        return super()._rates(step) | {"auxiliary": self._algorithm.auxiliary.weights_at(step)}

    def _loss(self, sequences: Nest, rates: Rates) -> Terms:
        batch, auxiliary = sequences
        output, core_output = decide_again(self._policy, batch.observations)
        terms = self._mean_loss(output, batch, rates)
        for task, term in self._auxiliary.losses(output, core_output, auxiliary).items():
            terms |= {f"{task}_loss": term, "loss": terms["loss"] + rates["auxiliary"][task] * term}
        return terms
