"""What the trainer needs of the place that it trains in, and that place made of bars."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from btprep.graphs import Nest
from btprep.policies.seen import Records, Source
from btprep.policies.sources import IndexedSource
from btprep.workers.actor import Actor, Envs, Noise
from btprep.workers.rollout import Rollout


class Acting(NamedTuple):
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


class World(Protocol):
    @property
    def source(self) -> Source: ...

    @property
    def fingerprint(self) -> str:
        """In a world with another, the replay is emptied and the environments start afresh."""

    def new_envs(self, count: int) -> Nest:
        """The arrays [B, ...] that are handed from one rollout to the next. Nothing else is saved or rolled back."""

    def actor(self, acting: Acting) -> AbstractContextManager[AnyActor]:
        """Its block ends after the workers have been joined."""


class BarWorld(NamedTuple):
    rollout: Rollout
    source: IndexedSource
    fingerprint: str

    def new_envs(self, count: int) -> Envs:
        return Envs.unplaced(self.rollout, count, self.source.assets)

    @contextmanager
    def actor(self, acting: Acting) -> Iterator[AnyActor]:
        yield BarActor(Actor(self.rollout, self.source, acting.unroll, acting.seed, acting.noise), acting.reading)


class BarActor(NamedTuple):
    """A rollout over bars is one compiled call, so it reads one set of weights from end to end."""

    actor: Actor
    reading: Callable[[], AbstractContextManager]

    def warm_up(self, envs: Envs, indices: range) -> None:
        self.actor.act(envs, indices, 0)

    def act(self, envs: Envs, indices: range, step: int) -> tuple[Envs, Records]:
        with self.reading():
            return self.actor.act(envs, indices, step)
