"""Rounds of acting and learning. A round happens whole or not at all."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import Nest
from btprep._runtime.randomness import Purpose, rng_for
from btprep.errors import TrainingError
from btprep.learning.algorithm import Algorithm
from btprep.learning.batches import Records
from btprep.learning.own_layers import MovingStatistics
from btprep.learning.workers.actor import ActorSpec, EnvBackend
from btprep.learning.workers.pool import ActorPool, ReadWriteLock, Workers, shares_of
from btprep.market import Market
from btprep.simulation.rollout import Rollout
from btprep.strategies.policies import Policy
from btprep.strategies.policies.acting import PolicyStrategy
from btprep.timers import timer


@dataclass(frozen=True)
class Progress:
    """What each callback of `Agent.fit` is given after a round of training.

    Attributes:
        steps: the agent's steps so far, over all calls of `fit`.
        goal: its steps when this call of `fit` ends.
        metrics: the round's row of `Agent.learning_curve`.
    """

    steps: int
    goal: int
    metrics: dict[str, float]


Callback = Callable[[Progress], object]


class TrainState(NamedTuple):
    """How far training has come. It is replaced in one assignment, so that an interrupt cannot leave half of it."""

    steps: int
    rounds: int
    envs: Nest
    fingerprint: str  # of the backend that the environments stand in


class Trainer:
    """Takes turns between an agent's actors and its learner, and keeps the learning curve."""

    def __init__(self, policy: Policy, market: Market, algorithm: Algorithm, workers: Workers, seed: int) -> None:
        self._unroll, self._workers, self._seed = algorithm.unroll, workers, seed
        self.rollout = Rollout(PolicyStrategy(policy, market), market, episodes=True)
        self.trainable = [weight.trainable for weight in policy.weights]
        self.learner = algorithm._learner(policy, market, workers.envs)
        self.state = TrainState(0, 0, envs=(), fingerprint="")
        self._statistics, self._lock = MovingStatistics(policy), ReadWriteLock()
        self.curve: list[dict[str, float]] = []
        self._variables = [*policy.weights, *self.learner.variables]
        self._read_variables = tf.function(
            lambda: [tf.identity(variable.value) for variable in self._variables], autograph=False
        ).get_concrete_function()

    @property
    def steps(self) -> int:
        return self.state.steps

    def carry_on_from(self, old: "Trainer") -> None:
        """Take over from a trainer for which other weights were trainable."""
        self.state, self.curve, self.learner.replay = old.state, old.curve, old.learner.replay

    def rounds(self, backend: EnvBackend, steps: int) -> range:
        """The steps at which the rounds of a `run` start."""
        return range(self.steps, self.steps + self.whole_rounds(steps), self.whole_rounds(1))

    def whole_rounds(self, steps: int) -> int:
        """`steps`, rounded up to what whole rounds take."""
        return steps + -steps % (self._workers.envs * self._unroll)

    def run(self, backend: EnvBackend, steps: int, callbacks: Sequence[Callback]) -> None:
        workers = self._workers
        if backend.fingerprint != self.state.fingerprint:
            self.learner.forget()
            self.state = self.state._replace(envs=backend.new_envs(workers.envs), fingerprint=backend.fingerprint)
        if not steps:
            return
        starts = self.rounds(backend, steps)
        shares, stopping = shares_of(workers.envs, workers.threads), threading.Event()
        spec = ActorSpec(shares, self._unroll, self._seed, self.learner.noise, self._lock.reading, stopping)
        with backend.actor(spec) as actor, ActorPool(actor, shares, stopping) as pool:
            rollouts = pool.rounds(self.state.envs, starts, workers.rounds_ahead)
            for _ in starts:
                with self._all_or_nothing():
                    self._round(rollouts, backend)
                for callback in callbacks:
                    callback(Progress(self.state.steps, starts.stop, self.curve[-1]))

    def _round(self, rollouts: Iterator[tuple[Nest, Records]], backend: EnvBackend) -> None:
        began, before = time.perf_counter(), self.state
        with timer("act"):
            envs, records = next(rollouts)
        rng = rng_for(self._seed, Purpose.LEARNING, before.steps)
        with timer("learn"):
            update = self.learner.learn(records, backend.source, before.steps, rng)
        self._lock.acquire_write()
        self.learner.commit(update)
        if self._statistics.variables:
            self._statistics.update(backend.source.observations(records))
        if not all(np.isfinite(x).all() for x in [*update.metrics.values(), *self._read_variables()]):
            raise TrainingError(
                f"The loss or the weights stopped being finite after {before.steps:,} steps. The agent is as it was "
                "before that round. Lower the learning rate, and check that the features stay near unit scale."
            )
        steps = before.steps + records["final"].size
        speed = records["final"].size / (time.perf_counter() - began)
        self.curve.append({"steps": steps, **_outcomes(records), **update.metrics, "steps_per_second": speed})
        self.state = before._replace(steps=steps, rounds=before.rounds + 1, envs=envs)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Undo a round that fails. The lock opens only afterwards, so no actor sees weights that are taken back."""
        state, values, replay = self.state, self._read_variables(), self.learner.replay
        try:
            with nullcontext() if replay is None else replay.all_or_nothing():
                yield
        except BaseException:
            for variable, value in zip(self._variables, values, strict=True):
                variable.assign(value)
            self.state = state
            del self.curve[state.rounds :]
            raise
        finally:
            self._lock.release_write()


def _outcomes(records: Records) -> dict[str, float]:
    counted = ~records["final"]
    names: list[str] = [name for name in ("reward", "traded") if name in records]
    means = {name: float(records[name][counted].sum() / max(counted.sum(), 1)) for name in names}
    if "episode_return" in records:
        ended = records["episode_return"][~np.isnan(records["episode_return"])]
        means["episode_return"] = float(ended.mean()) if ended.size else np.nan
    return means
