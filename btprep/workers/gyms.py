"""Gymnasium environments as a place to train in, and the actor that stores their observations."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from btprep.data.aligning import Instruments
from btprep.graphs import Nest
from btprep.policies.seen import Records
from btprep.policies.stored import StoredSource
from btprep.randomness import Purpose, rng_for
from btprep.workers.herds import Arrival, Herd, MakeEnv, each_new
from btprep.workers.lanes import Lane, result_of
from btprep.workers.player import Player
from btprep.workers.processes import RemoteHerd
from btprep.workers.spaces import Spaces
from btprep.workers.worlds import Acting

PATIENCE_SECONDS = 1.0  # for a step that is under way when training stops


class GymWorld(NamedTuple):
    make_env: MakeEnv
    spaces: Spaces
    player: Player
    pickled: bytes | None  # for worker processes, if there are to be any
    fingerprint: str
    bars: Instruments  # those that the environment trades, if it is one of btprep's
    source: StoredSource = StoredSource()

    def new_envs(self, count: int) -> Nest:
        return ()  # live environments can be neither saved nor rolled back, so each fit makes its own

    @contextmanager
    def actor(self, acting: Acting) -> Iterator["StoringActor"]:
        shares: dict[range, Share] = {}
        make_env = each_new(self.make_env)
        try:
            for indices in acting.shares:
                shares[indices] = Share(self._herd(make_env, indices, acting.stopping), self.player, indices, acting)
            opening = (share.lane.submit(share.herd.open) for share in shares.values())
            # Threads take turns, so that `make_env` is called in order and need not be safe for threads.
            for opened in list(opening) if self.pickled else opening:
                result_of(opened, acting.stopping)
            yield StoringActor(shares, self.player, acting.stopping)
        finally:
            acting.stopping.set()
            _close(list(shares.values()))

    def _herd(self, make_env: MakeEnv, indices: range, stopping: threading.Event) -> Herd | RemoteHerd:
        return RemoteHerd(self.pickled, indices) if self.pickled else Herd(make_env, self.spaces, indices, stopping)


class Share:
    """Some environments and the policy's state in them. Only its lane touches either."""

    def __init__(self, herd: Herd | RemoteHerd, player: Player, indices: range, acting: Acting) -> None:
        self.herd, self._player, self._indices, self._acting = herd, player, indices, acting
        self._minds, self._returns = player.new_minds(len(indices)), np.zeros(len(indices))
        self._arrival: Arrival | None = None
        self.lane = Lane()

    def roll_out(self, step: int) -> Records:
        acting, is_first = self._acting, self._arrival is None
        rngs = [rng_for(acting.seed, Purpose.ACTING, index, step) for index in self._indices]
        shape = acting.unroll, self._player.action_size
        noise = np.stack([acting.noise(rng, shape, step) for rng in rngs], axis=1, dtype=np.float32)
        arrival = self._arrival or self.herd.reset([int(rng.integers(2**31)) for rng in rngs])
        steps = []
        for row in noise:
            self._minds, decided = self._decide(arrival, row)
            before, arrival = arrival, self.herd.step(decided["action"])
            steps.append(decided | {"final": before.final} | self._outcome(arrival))
        self._arrival = arrival
        record = {name: np.stack([each[name] for each in steps], axis=1) for name in steps[0]}
        _, following = self._decide(arrival, noise[-1])  # only for its value: the next rollout decides again
        record["next_value"] = np.column_stack([record["value"][:, 1:], following["value"]])
        record["jump"] = np.zeros_like(record["start"])
        record["jump"][:, 0] = is_first
        return record

    def _decide(self, arrival: Arrival, noise: np.ndarray) -> tuple[Nest, Records]:
        if self._acting.stopping.is_set():
            raise CancelledError
        with self._acting.reading():
            return self._player(self._minds, arrival, noise, self._indices)

    def _outcome(self, arrival: Arrival) -> Records:
        self._returns = np.where(arrival.start, 0, self._returns + arrival.reward)
        whole = np.where(arrival.final, self._returns, np.nan)
        return {"reward": arrival.reward, "terminated": arrival.terminated, "episode_return": whole}


class StoringActor(NamedTuple):
    shares: dict[range, Share]
    player: Player
    stopping: threading.Event

    def warm_up(self, envs: Nest, indices: range) -> None:
        self.player.compile_for(len(indices))

    def act(self, envs: Nest, indices: range, step: int) -> tuple[Nest, Records]:
        share = self.shares[indices]
        return envs, result_of(share.lane.submit(partial(share.roll_out, step)), self.stopping)


def _close(shares: Sequence[Share]) -> None:
    """A process that is stuck in a step is killed. A thread cannot be, so it closes its environments when it can."""
    idle = [share.lane.submit(lambda: None) for share in shares]
    closed = [share.lane.submit(share.herd.close) for share in shares]
    for share in shares:
        share.lane.end()
    wait(idle, PATIENCE_SECONDS)
    for share, idling in zip(shares, idle, strict=True):
        if isinstance(share.herd, RemoteHerd) and not idling.done():
            share.herd.kill()
        elif not idling.done():
            continue
        share.lane.join()
    for closing in filter(Future.done, closed):
        closing.result()
