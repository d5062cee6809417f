"""The round that PPO and V-trace share. They differ in their sequences, their targets and their loss."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import Nest
from btprep.learning.algorithm import Learner, Schedule, UpdateResult, means_of, replay_for, value_at
from btprep.learning.auxiliary import Auxiliary, AuxiliaryTasks
from btprep.learning.batches import Records, Source, decide_again
from btprep.learning.optimiser import Terms
from btprep.market import Market
from btprep.strategies.policies import Policy
from btprep.strategies.policies.heads import Distribution


class ActorCriticSettings(Protocol):
    learning_rate: float | Schedule
    entropy: float | Schedule
    unroll: int
    minibatches: int
    discount: float
    max_gradient_norm: float
    auxiliary: Auxiliary

    def steps_kept(self, envs: int) -> int: ...


class Rates(NamedTuple):
    """The scheduled settings' values for one round."""

    learning_rate: float
    entropy_weight: float
    auxiliary_weights: dict[str, float]


class ActorCritic(Learner):
    def __init__(self, settings: ActorCriticSettings, policy: Policy, market: Market, envs: int) -> None:
        self._auxiliary = AuxiliaryTasks(settings.auxiliary, policy, market, settings.discount)
        super().__init__(
            policy, settings.max_gradient_norm, self._auxiliary.weights, shards=not settings.auxiliary.tasks
        )
        self._settings: Any = settings
        self.variables += self._auxiliary.scales
        if steps := settings.steps_kept(envs):
            self.replay = replay_for(steps, envs, settings.unroll)

    def learn(self, records: Records, source: Source, step: int, rng: np.random.Generator) -> UpdateResult:
        settings, scale = self._settings, self._take_in(records, self._settings.discount)
        sequences, passes = self._sequences(records, rng)
        sequences = sequences | {"reward": sequences["reward"] / scale}
        orders = [rng.permutation(len(sequences["reward"])) for _ in range(passes)]
        picks = [picked for order in orders for picked in np.array_split(order, settings.minibatches)]
        auxiliary_targets = self._auxiliary.auxiliary_targets(sequences, source, self.replay, scale, rng)
        rates = value_at(settings.learning_rate, step), value_at(settings.entropy, step)
        batch = source.observations(sequences), self._targets(sequences), auxiliary_targets
        optimiser_state, terms = self._descend(picks, batch, Rates(*rates, settings.auxiliary.weights_at(step)))
        return UpdateResult(optimiser_state, means_of(terms) | {"learning_rate": rates[0], "entropy_weight": rates[1]})

    def _sequences(self, records: Records, rng: np.random.Generator) -> tuple[Records, int]:
        """What to learn from in this round, and how many times over."""
        raise NotImplementedError

    def _targets(self, sequences: Records) -> Nest:
        raise NotImplementedError

    def _main_loss(self, decision: Distribution, targets: Nest, entropy_weight: tf.Tensor) -> Terms:
        raise NotImplementedError

    def _loss(self, sequences: Nest, rates: Rates) -> Terms:
        seen, targets, auxiliary_targets = sequences
        decision, outputs = decide_again(self._policy, seen)
        terms = self._main_loss(decision, targets, rates.entropy_weight)
        for task, term in self._auxiliary.losses(decision, outputs, auxiliary_targets).items():
            terms |= {f"{task}_loss": term, "loss": terms["loss"] + rates.auxiliary_weights[task] * term}
        return terms
