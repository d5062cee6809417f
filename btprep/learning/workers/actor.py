"""The `Actor` and `EnvBackend` protocols that the trainer uses, and their implementation for bars."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import optree

from btprep._runtime.graphs import Nest, tree_where
from btprep._runtime.randomness import Purpose, rng_for
from btprep.learning.batches import IndexedSource, Records, Source, records_of
from btprep.market.episodes import EpisodeStarts
from btprep.market.rewards import rewards
from btprep.market.state import Account
from btprep.simulation.cache import FeatureCache
from btprep.simulation.rollout import Rollout, Trajectory
from btprep.strategies.strategy import RolloutState
from btprep.timers import timer

Noise = Callable[[np.random.Generator, tuple[int, ...], int], np.ndarray]  # (rng, shape, step) -> exploration noise


class ActorSpec(NamedTuple):
    """The settings of an actor for one call of `fit`."""

    groups: list[range]  # the indices of each thread's environments
    unroll: int
    seed: int
    noise: Noise
    reading: Callable[[], AbstractContextManager]  # a context in which no weight changes
    stopping: threading.Event  # once set, rollouts are discarded, so a slow rollout should stop


class Actor(Protocol):
    """Runs the policy in some environments, and records what happens."""

    def warm_up(self, envs: Nest, indices: range) -> None:
        """Compile for a group of this size, without side effects."""

    def act(self, envs: Nest, indices: range, step: int) -> tuple[Nest, Records]:
        """Run one rollout of the environments `indices`, when the agent has taken `step` steps.

        The calls for one group come in order, all on one thread.
        """


class EnvBackend(Protocol):
    """A kind of environment to train in: bars, or Gymnasium environments."""

    @property
    def source(self) -> Source: ...

    @property
    def fingerprint(self) -> str:
        """A digest of the environments. When it changes, the replay is emptied and the environments are reset."""

    def new_envs(self, count: int) -> Nest:
        """Return the arrays [B, ...] that pass from one rollout to the next. Only these are saved or rolled back."""

    def actor(self, spec: ActorSpec) -> AbstractContextManager[Actor]:
        """Return a context that yields an actor. It must be left only after the workers have been joined."""


class EnvState(NamedTuple):
    """The state of B environments on bars between two rollouts."""

    bar: np.ndarray  # the row of the next close
    moving: np.ndarray  # true if the next rollout starts afresh, somewhere else
    state: RolloutState


class BarBackend(NamedTuple):
    """Environments that are accounts on some bars, stepped inside the compiled rollout."""

    rollout: Rollout
    source: IndexedSource
    fingerprint: str

    def new_envs(self, count: int) -> EnvState:
        state = self.rollout.initial_state(count, self.source.cache.data.assets)
        return EnvState(np.zeros(count, np.int64), np.ones(count, bool), state)

    def actor(self, spec: ActorSpec) -> AbstractContextManager[Actor]:
        return nullcontext(BarActor(self.rollout, self.source.cache, spec))


class BarActor:
    """Places environments in the bars and rolls them out. It is stateless, so any thread may act for any group."""

    def __init__(self, rollout: Rollout, cache: FeatureCache, spec: ActorSpec) -> None:
        self._rollout, self._cache, self._spec, data = rollout, cache, spec, cache.data
        self._length = spec.unroll * cache.stride
        self._starts = EpisodeStarts(rollout.market, data.times, data.spans, self._length)
        self._fresh = rollout.initial_state(1, data.assets)
        self._noise_shape = spec.unroll, data.assets // rollout.market.legs

    def warm_up(self, envs: EnvState, indices: range) -> None:
        self.act(envs, indices, 0)

    def act(self, envs: EnvState, indices: range, step: int) -> tuple[EnvState, Records]:
        spec = self._spec
        rngs = [rng_for(spec.seed, Purpose.ACTING, index, step) for index in indices]
        envs = self._place(envs, indices, rngs)
        noise = np.stack([spec.noise(rng, self._noise_shape, step) for rng in rngs], dtype=np.float32)
        with spec.reading():
            state, trajectory, last = self._rollout(self._cache, envs.bar, envs.state, spec.unroll, noise)
        after = EnvState(envs.bar + self._length, trajectory.final.any(axis=1), state)
        return after, self._record(envs, trajectory, last.output.value)

    @timer("starting episodes")
    def _place(self, envs: EnvState, indices: range, rngs: list[np.random.Generator]) -> EnvState:
        """Move each environment whose episode has ended, or whose bars would run out, to a new start."""
        moving, bar = envs.moving | (self._starts.room(envs.bar) < self._length), envs.bar.copy()
        for row in np.flatnonzero(moving):
            bar[row] = self._starts.choose(rngs[row], indices[row], last=bar[row])
        return EnvState(bar, moving, tree_where(np, moving, self._fresh, envs.state) if moving.any() else envs.state)

    def _record(self, envs: EnvState, trajectory: Trajectory, last_value: np.ndarray) -> Records:
        offsets, records = np.arange(0, self._length, self._cache.stride), records_of(trajectory.extras)
        return {
            "bar": envs.bar[:, None] + offsets,
            "jump": envs.moving[:, None] & (offsets == 0),
            **records,
            "next_value": np.column_stack([records["value"][:, 1:], last_value]),
            "reward": self._rewards(envs.state.account, trajectory),
            "terminated": trajectory.ledger.after.halted[:, :, -1, 0],
            "final": trajectory.final,
            "traded": np.any([fill.size for fill in trajectory.ledger.fills.values()], axis=(0, 3, 4)),
        }

    @timer("rewards")
    def _rewards(self, first: Account, trajectory: Trajectory) -> np.ndarray:
        """Return each step's reward, which is the sum over the step's bars."""
        count = len(trajectory.final)
        ledger = optree.tree_map(lambda x: x.reshape(count, self._length, -1), trajectory.ledger)
        after = ledger.after
        earlier = optree.tree_map(lambda a, x: np.concatenate([a[:, None], x[:, :-1]], axis=1), first, after)
        before = optree.tree_map(partial(np.where, after.age == 1), self._fresh.account, earlier)
        return rewards(self._rollout.market, before, ledger).reshape(count, self._spec.unroll, -1).sum(axis=2)
