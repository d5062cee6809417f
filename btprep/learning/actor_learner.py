"""The trainer of PPO, V-trace and DQN: rounds of acting and learning. A round happens whole or not at all."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import Nest
from btprep._runtime.randomness import Purpose, rng_for
from btprep.data.instruments import fingerprint
from btprep.errors import TrainingError
from btprep.evaluation.overfitting import warn_of_many_passes
from btprep.learning.batches import IndexedSource, Records
from btprep.learning.environments import gym_backend
from btprep.learning.own_layers import MovingStatistics
from btprep.learning.preparation import (
    AgentSpec,
    check_enough_bars,
    check_round_fits,
    panels_to_train_on,
    training_cache,
)
from btprep.learning.trainer import Arrays, Callback, Curve, FitJob, Progress, Trainer, prefixed, under
from btprep.learning.workers.actor import ActorSpec, BarBackend, EnvBackend, EnvState
from btprep.learning.workers.pool import ActorPool, ReadWriteLock, split_envs
from btprep.market.state import account_from_arrays, account_to_arrays
from btprep.simulation.rollout import Rollout
from btprep.strategies.policies.acting import PolicyStrategy
from btprep.strategies.strategy import RolloutState
from btprep.timers import timer

ENVS, STRATEGY, ACCOUNT = "position.envs.", "position.envs.traders.", "position.envs.traders.account."


class TrainState(NamedTuple):
    """The progress of training. It is replaced in one assignment, so an interrupt cannot leave it half updated."""

    steps: int
    rounds: int
    envs: Nest
    fingerprint: str  # of the backend that `envs` belongs to


class ActorLearner(Trainer):
    """Alternates between an agent's actors and its learner, and keeps the learning curve."""

    def __init__(self, spec: AgentSpec) -> None:
        policy, market, algorithm, workers, seed = self._spec = spec
        self._unroll, self._workers, self._seed = algorithm.unroll, workers, seed
        self.rollout = Rollout(PolicyStrategy(policy, market), market, episodes=True)
        self._trainable = [weight.trainable for weight in policy.weights]
        self.learner = algorithm._learner(policy, market, workers.envs)
        self.position = TrainState(0, 0, envs=(), fingerprint="")
        self._statistics, self._lock = MovingStatistics(policy), ReadWriteLock()
        self.curve: Curve = []
        self._variables = [*policy.weights, *self.learner.variables]
        self._read_variables = tf.function(
            lambda: [tf.identity(variable.value) for variable in self._variables], autograph=False
        ).get_concrete_function()

    @property
    def steps(self) -> int:
        return self.position.steps

    def renewed(self) -> Trainer:
        if self._trainable == [weight.trainable for weight in self._spec.policy.weights]:
            return self
        successor = ActorLearner(self._spec)
        successor.position, successor.curve, successor.learner.replay = self.position, self.curve, self.learner.replay
        return successor

    def prepare(self, job: FitJob) -> FitJob:
        policy, market, algorithm, workers, _ = spec = self._spec
        if job.environment:
            return job._replace(work=gym_backend(spec, job.environment))
        panels = job.cache.data.panels if job.cache else panels_to_train_on(spec, job.bars)
        check_enough_bars(policy, algorithm, market, panels)
        check_round_fits(policy, algorithm, workers, market, panels)
        cache = job.cache or training_cache(PolicyStrategy(policy, market), market, job.bars, panels)
        source = IndexedSource(cache, list(policy.market_streams()), market)
        return job._replace(cache=cache, work=BarBackend(self.rollout, source, fingerprint(job.bars)))

    def rounds(self, job: FitJob, steps: int | None) -> range:
        """Return the steps at which the rounds of a run start. `steps` is rounded up to whole rounds."""
        size = self._workers.envs * self._unroll
        steps = (self._spec.algorithm.default_steps or 0) if steps is None else steps
        return range(self.steps, self.steps + steps + -steps % size, size)

    def run(self, job: FitJob, steps: int | None, callbacks: Sequence[Callback]) -> None:
        workers, backend, starts = self._workers, job.work, self.rounds(job, steps)
        if backend.fingerprint != self.position.fingerprint:
            self.learner.forget()
            self.position = self.position._replace(envs=backend.new_envs(workers.envs), fingerprint=backend.fingerprint)
        if not starts:
            return
        if job.cache and not job.validation:
            decisions = sum(map(len, job.cache.data.spans)) // job.cache.stride
            warn_of_many_passes(starts.stop, max(decisions, 1))
        groups, stopping = split_envs(workers.envs, workers.threads), threading.Event()
        spec = ActorSpec(groups, self._unroll, self._seed, self.learner.noise, self._lock.reading, stopping)
        with backend.actor(spec) as actor, ActorPool(actor, groups, stopping) as pool:
            rollouts = pool.rounds(self.position.envs, starts, workers.rounds_ahead)
            for _ in starts:
                with self._rollback_on_error():
                    self._round(rollouts, backend)
                for callback in callbacks:
                    callback(Progress(self.position.steps, starts.stop, self.curve[-1]))

    def state(self) -> Arrays:
        position, replay = self.position, self.learner.replay
        counts = {"steps": position.steps, "rounds": position.rounds, "fingerprint": position.fingerprint}
        arrays = {
            **prefixed("position.", counts),
            **{f"learner.{index}": variable.numpy() for index, variable in enumerate(self.learner.variables)},
            **prefixed("replay.", {} if replay is None else replay.to_arrays()),
        }
        if envs := position.envs:  # Gymnasium environments have no state to save
            arrays |= prefixed(ENVS, {"bar": envs.bar, "moving": envs.moving})
            arrays |= account_to_arrays(envs.state.account, ACCOUNT) | prefixed(STRATEGY, envs.state.strategy)
        return arrays | super().state()

    def restore(self, arrays: Arrays) -> None:
        steps, rounds, digest = (arrays[f"position.{name}"].item() for name in ("steps", "rounds", "fingerprint"))
        self.position = TrainState(steps, rounds, self._envs_from(arrays) if ENVS + "bar" in arrays else (), digest)
        for index, variable in enumerate(self.learner.variables):
            variable.assign(arrays[f"learner.{index}"])
        if self.learner.replay is not None:
            self.learner.replay.restore(under("replay.", arrays))
        super().restore(arrays)

    def _envs_from(self, arrays: Arrays) -> EnvState:
        blank = self.rollout.strategy.initial_state(1, 1)
        state = RolloutState(account_from_arrays(arrays, ACCOUNT), {name: arrays[STRATEGY + name] for name in blank})
        return EnvState(arrays[ENVS + "bar"], arrays[ENVS + "moving"], state)

    def _round(self, rollouts: Iterator[tuple[Nest, Records]], backend: EnvBackend) -> None:
        began, before = time.perf_counter(), self.position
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
        self.curve.append({"steps": steps, **_reward_metrics(records), **update.metrics, "steps_per_second": speed})
        self.position = before._replace(steps=steps, rounds=before.rounds + 1, envs=envs)

    @contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        """Undo a round that fails. The lock is released only afterwards, so no actor sees the discarded weights."""
        state, values, replay = self.position, self._read_variables(), self.learner.replay
        try:
            with nullcontext() if replay is None else replay.all_or_nothing():
                yield
        except BaseException:
            for variable, value in zip(self._variables, values, strict=True):
                variable.assign(value)
            self.position = state
            del self.curve[state.rounds :]
            raise
        finally:
            self._lock.release_write()


def _reward_metrics(records: Records) -> dict[str, float]:
    counted = ~records["final"]
    names: list[str] = [name for name in ("reward", "traded") if name in records]
    means = {name: float(records[name][counted].sum() / max(counted.sum(), 1)) for name in names}
    if "episode_return" in records:
        ended = records["episode_return"][~np.isnan(records["episode_return"])]
        means["episode_return"] = float(ended.mean()) if ended.size else np.nan
    return means
