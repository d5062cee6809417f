"""An actor places its environments in the bars, rolls them out and writes down what happened."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from btprep._runtime.graphs import Nest, restart
from btprep._runtime.randomness import Purpose, rng_for
from btprep.learning.batches import Records, Source
from btprep.market.broker import Account, Fill
from btprep.market.episodes import EpisodeStarts
from btprep.market.rewards import rewards
from btprep.simulation.cache import FeatureCache
from btprep.simulation.rollout import Rollout, RolloutState, Steps
from btprep.timers import timer

Noise = Callable[[np.random.Generator, tuple[int, ...], int], np.ndarray]  # of this shape, at this count of steps


class EnvState(NamedTuple):
    """Where B environments stand between rollouts."""

    bar: np.ndarray  # the row of the next close
    moving: np.ndarray  # true if the next rollout starts afresh, somewhere else
    traders: RolloutState

    @classmethod
    def unplaced(cls, rollout: Rollout, count: int, assets: int = 1) -> "EnvState":
        return cls(np.zeros(count, np.int64), np.ones(count, bool), rollout.new_traders(count, assets))


class Actor:
    """It keeps no state, so any thread may act for any environments, with the same result."""

    def __init__(
        self, rollout: Rollout, source: FeatureCache, unroll: int, seed: int, noise: Noise | None = None
    ) -> None:
        self._rollout, self._source, self._unroll, self._seed = rollout, source, unroll, seed
        self._noise = noise or (lambda rng, shape, step: rollout.policy.head.noise(rng, shape))
        self._length = unroll * source.stride
        self._starts = EpisodeStarts(rollout.market, source.times, source.spans, self._length)
        self._fresh = rollout.new_traders(1, source.assets)

    def act(self, envs: EnvState, indices: range, step: int) -> tuple[EnvState, Records]:
        """One rollout of the environments numbered `indices`, when the agent has taken `step` steps."""
        rngs = [rng_for(self._seed, Purpose.ACTING, index, step) for index in indices]
        envs = self._place(envs, indices, rngs)
        shape = self._unroll, envs.traders.memory.shape[1]
        noise = np.stack([self._noise(rng, shape, step) for rng in rngs], dtype=np.float32)
        traders, steps, last_value = self._rollout(self._source, envs.bar, envs.traders, noise)
        return EnvState(envs.bar + self._length, steps.final.any(axis=1), traders), self._record(
            envs, steps, last_value
        )

    @timer("starting episodes")
    def _place(self, envs: EnvState, indices: range, rngs: list[np.random.Generator]) -> EnvState:
        """Move those whose episode has ended, or whose bars would run out, to a new start."""
        moving, bar = envs.moving | (self._starts.room(envs.bar) < self._length), envs.bar.copy()
        for row in np.flatnonzero(moving):
            bar[row] = self._starts.choose(rngs[row], indices[row], last=bar[row])
        return EnvState(bar, moving, restart(np, moving, self._fresh, envs.traders) if moving.any() else envs.traders)

    def _record(self, envs: EnvState, steps: Steps, last_value: np.ndarray) -> Records:
        offsets, value = np.arange(0, self._length, self._source.stride), steps.choice.decision.value
        after, fill = steps.ledger
        return {
            "bar": envs.bar[:, None] + offsets,
            "jump": envs.moving[:, None] & (offsets == 0),
            **steps.choice.observation._asdict(),
            "memory": steps.memory,
            "action": steps.choice.action,
            "log_prob": steps.log_prob,
            "value": value,
            "next_value": np.column_stack([value[:, 1:], last_value]),
            "reward": self._rewards(envs.traders.account, steps),
            "terminated": after.halted[:, :, -1, 0],
            "final": steps.final,
            "traded": (fill.size != 0).any(axis=(2, 3)),
        }

    @timer("rewards")
    def _rewards(self, first: Account, steps: Steps) -> np.ndarray:
        """Each step earns the sum over its bars."""
        count = len(steps.final)
        accounts, fills = ([x.reshape(count, self._length, -1) for x in part] for part in steps.ledger)
        after, fill = Account(*accounts), Fill(*fills)
        earlier = (np.concatenate([a[:, None], x[:, :-1]], axis=1) for a, x in zip(first, after, strict=True))
        before = Account(*map(partial(np.where, after.age == 1), self._fresh.account, earlier))
        return rewards(self._rollout.market, before, after, fill).reshape(count, self._unroll, -1).sum(axis=2)


class ActorSpec(NamedTuple):
    """The terms on which an actor works for one call of `fit`."""

    shares: list[range]  # the environments of each thread
    unroll: int
    seed: int
    noise: Noise
    reading: Callable[[], AbstractContextManager]  # no weight changes inside this block
    stopping: threading.Event  # once it is set, rollouts are thrown away, so a slow one should give up


class AnyActor(Protocol):
    def warm_up(self, envs: Nest, indices: range) -> None:
        """Compile for a share of this size, and change nothing."""

    def act(self, envs: Nest, indices: range, step: int) -> tuple[Nest, Records]:
        """One rollout of a share. The calls for a share come in order, all on one thread."""


class EnvBackend(Protocol):
    @property
    def source(self) -> Source: ...

    @property
    def fingerprint(self) -> str:
        """In a world with another, the replay is emptied and the environments start afresh."""

    def new_envs(self, count: int) -> Nest:
        """The arrays [B, ...] that are handed from one rollout to the next. Nothing else is saved or rolled back."""

    def actor(self, acting: ActorSpec) -> AbstractContextManager[AnyActor]:
        """Its block ends after the workers have been joined."""


class BarBackend(NamedTuple):
    rollout: Rollout
    source: FeatureCache
    fingerprint: str

    def new_envs(self, count: int) -> EnvState:
        return EnvState.unplaced(self.rollout, count, self.source.assets)

    @contextmanager
    def actor(self, acting: ActorSpec) -> Iterator[AnyActor]:
        yield BarActor(Actor(self.rollout, self.source, acting.unroll, acting.seed, acting.noise), acting.reading)


class BarActor(NamedTuple):
    """A rollout over bars is one compiled call, so it reads one set of weights from end to end."""

    actor: Actor
    reading: Callable[[], AbstractContextManager]

    def warm_up(self, envs: EnvState, indices: range) -> None:
        self.actor.act(envs, indices, 0)

    def act(self, envs: EnvState, indices: range, step: int) -> tuple[EnvState, Records]:
        with self.reading():
            return self.actor.act(envs, indices, step)
