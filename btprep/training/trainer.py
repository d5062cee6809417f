"""Rounds of acting and then learning. A round happens whole or not at all."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from btprep.algorithms.ppo import PPO, PPOLearner
from btprep.errors import TrainingError
from btprep.market import Market
from btprep.policies import Policy
from btprep.policies.sources import IndexedSource
from btprep.randomness import Purpose, stream
from btprep.replay import SequenceReplay
from btprep.training.modes import MovingStatistics
from btprep.workers import Workers
from btprep.workers.actor import Actor, Envs
from btprep.workers.pool import WorkerPool
from btprep.workers.rollout import Rollout


@dataclass(frozen=True)
class Progress:
    """What a callback is told after each round."""

    steps: int
    """The agent's steps so far, over all calls of `fit`."""
    goal: int
    """Its steps when this call of `fit` ends."""
    metrics: dict[str, float]
    """The round's row of `Agent.learning_curve`."""


Callback = Callable[[Progress], object]


class Position(NamedTuple):
    """How far training has come. It is replaced in one assignment, so that an interrupt cannot leave half of it."""

    steps: int
    rounds: int
    envs: Envs
    fingerprint: str  # of the bars that the environments stand in


class Trainer:
    def __init__(self, policy: Policy, market: Market, algorithm: PPO, workers: Workers, seed: int) -> None:
        self._unroll, self._workers, self._seed = algorithm.unroll, workers, seed
        self._rollout = Rollout(policy, market, episodes=True)
        self.trainable = [weight.trainable for weight in policy.weights]
        self.learner = PPOLearner(algorithm, policy)
        self.position = Position(0, 0, Envs.unplaced(self._rollout, workers.envs), fingerprint="")
        self._statistics = MovingStatistics(policy)
        self.curve: list[dict[str, float]] = []
        self._variables = [*policy.weights, *self.learner.variables]
        self._read_variables = tf.function(
            lambda: [tf.identity(variable.value) for variable in self._variables], autograph=False
        ).get_concrete_function()

    def whole_rounds(self, steps: int) -> int:
        """`steps`, rounded up to what whole rounds take."""
        return steps + -steps % (self._workers.envs * self._unroll)

    def train(self, source: IndexedSource, fingerprint: str, steps: int, callbacks: Sequence[Callback]) -> None:
        if fingerprint != self.position.fingerprint:
            envs = Envs.unplaced(self._rollout, self._workers.envs)
            self.position = self.position._replace(envs=envs, fingerprint=fingerprint)
        goal = self.position.steps + self.whole_rounds(steps)
        replay = SequenceReplay(self._unroll, self._workers.envs)
        with WorkerPool(Actor(self._rollout, source, self._unroll, self._seed), replay, self._workers.threads) as pool:
            while self.position.steps < goal:
                with self._all_or_nothing():
                    self._round(pool, replay, source)
                for callback in callbacks:
                    callback(Progress(self.position.steps, goal, self.curve[-1]))

    def _round(self, pool: WorkerPool, replay: SequenceReplay, source: IndexedSource) -> None:
        began, before = time.perf_counter(), self.position
        envs = pool.collect(before.envs, before.steps)
        losses = self.learner.learn(replay, source, before.steps, stream(self._seed, Purpose.LEARNING, before.steps))
        records = replay.newest(self._unroll).data
        if self._statistics.variables:
            self._statistics.update(source.observations(records))
        if not all(np.isfinite(x).all() for x in [*losses.values(), *self._read_variables()]):
            raise TrainingError(
                f"The loss or the weights stopped being finite after {before.steps:,} steps. The agent is as it was "
                "before that round. Lower the learning rate, and check that the features stay near unit scale."
            )
        counted, taken = ~records["final"], records["final"].size
        metrics = {name: float(records[name][counted].sum() / max(counted.sum(), 1)) for name in ("reward", "traded")}
        speed = taken / (time.perf_counter() - began)
        self.curve.append({"steps": before.steps + taken, **metrics, **losses, "steps_per_second": speed})
        self.position = before._replace(steps=before.steps + taken, rounds=before.rounds + 1, envs=envs)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        position, values = self.position, self._read_variables()
        try:
            yield
        except BaseException:
            for variable, value in zip(self._variables, values, strict=True):
                variable.assign(value)
            self.position = position
            del self.curve[position.rounds :]
            raise
