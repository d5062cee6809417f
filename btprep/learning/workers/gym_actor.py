"""The backend and the actor for Gymnasium environments. Their records store the observations."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from btprep import timers
from btprep._runtime.graphs import Nest
from btprep._runtime.interrupts import POLL_SECONDS
from btprep._runtime.randomness import Purpose, rng_for
from btprep.learning.batches import Records, StoredSource
from btprep.learning.workers.actor import ActorSpec
from btprep.learning.workers.inference import InferenceStep
from btprep.learning.workers.spaces import Spaces
from btprep.learning.workers.vector_env import MakeEnv, SubprocVectorEnv, TimeStep, VectorEnv, each_new

GRACE_SECONDS = 1.0  # for a step that is under way when training stops


class GymBackend(NamedTuple):
    """Gymnasium environments, stepped in Python on threads or in processes."""

    make_env: MakeEnv
    spaces: Spaces
    inference: Callable[[int], InferenceStep]  # takes the number of environments
    pickled: bytes | None  # `make_env`, pickled, if worker processes are used
    fingerprint: str
    source: StoredSource = StoredSource()

    def new_envs(self, count: int) -> Nest:
        return ()  # live environments can be neither saved nor rolled back, so each fit makes its own

    @contextmanager
    def actor(self, spec: ActorSpec) -> Iterator["GymActor"]:
        groups: dict[range, EnvGroup] = {}
        make_env = each_new(self.make_env)
        try:
            for indices in spec.groups:
                vector_env = self._vector_env(make_env, indices, spec.stopping)
                groups[indices] = EnvGroup(vector_env, self.inference(len(indices)), indices, spec)
            opening = (group.thread.submit(group.vector_env.open) for group in groups.values())
            # Threads open one at a time, so that `make_env` is called in order and need not be thread-safe.
            for opened in list(opening) if self.pickled else opening:
                _wait_for(opened, spec.stopping)
            yield GymActor(groups, spec.stopping)
        finally:
            spec.stopping.set()
            _close(list(groups.values()))

    def _vector_env(self, make_env: MakeEnv, indices: range, stopping: threading.Event) -> VectorEnv | SubprocVectorEnv:
        if self.pickled:
            return SubprocVectorEnv(self.pickled, indices)
        return VectorEnv(make_env, self.spaces, indices, stopping)


class EnvGroup:
    """One thread's environments and the policy's state in them. No other thread touches either."""

    def __init__(
        self, vector_env: VectorEnv | SubprocVectorEnv, inference: InferenceStep, indices: range, spec: ActorSpec
    ) -> None:
        self.vector_env, self.inference, self._indices, self._spec = vector_env, inference, indices, spec
        self._state, self._returns = inference.initial_state, np.zeros(len(indices))
        self._timestep: TimeStep | None = None
        self.thread = WorkerThread()

    def roll_out(self, step: int) -> Records:
        spec, is_first = self._spec, self._timestep is None
        rngs = [rng_for(spec.seed, Purpose.ACTING, index, step) for index in self._indices]
        shape = spec.unroll, self.inference.action_size
        noise = np.stack([spec.noise(rng, shape, step) for rng in rngs], axis=1, dtype=np.float32)
        timestep = self._timestep or self.vector_env.reset([int(rng.integers(2**31)) for rng in rngs])
        steps = []
        for row in noise:
            self._state, decided = self._decide(timestep, row)
            before, timestep = timestep, self.vector_env.step(decided["action"])
            steps.append(decided | {"final": before.final} | self._outcome(timestep))
        self._timestep = timestep
        record = {name: np.stack([each[name] for each in steps], axis=1) for name in steps[0]}
        _, following = self._decide(timestep, noise[-1])  # only for its value: the next rollout decides again
        record["next_value"] = np.column_stack([record["value"][:, 1:], following["value"]])
        record["jump"] = np.zeros_like(record["start"])
        record["jump"][:, 0] = is_first
        return record

    def _decide(self, timestep: TimeStep, noise: np.ndarray) -> tuple[Nest, Records]:
        if self._spec.stopping.is_set():
            raise CancelledError
        with self._spec.reading():
            return self.inference(self._state, timestep, noise, self._indices)

    def _outcome(self, timestep: TimeStep) -> Records:
        self._returns = np.where(timestep.start, 0, self._returns + timestep.reward)
        episode_return = np.where(timestep.final, self._returns, np.nan)
        return {"reward": timestep.reward, "terminated": timestep.terminated, "episode_return": episode_return}


class GymActor(NamedTuple):
    """The actor for Gymnasium environments, whose records hold their observations."""

    groups: dict[range, EnvGroup]
    stopping: threading.Event

    def warm_up(self, envs: Nest, indices: range) -> None:
        self.groups[indices].inference.compile()

    def act(self, envs: Nest, indices: range, step: int) -> tuple[Nest, Records]:
        group = self.groups[indices]
        return envs, _wait_for(group.thread.submit(partial(group.roll_out, step)), self.stopping)


def _close(groups: Sequence[EnvGroup]) -> None:
    """Close the environments. A process stuck in a step is killed. A stuck thread closes its own if it returns."""
    idle = [group.thread.submit(lambda: None) for group in groups]
    closed = [group.thread.submit(group.vector_env.close) for group in groups]
    for group in groups:
        group.thread.end()
    wait(idle, GRACE_SECONDS)
    for group, idling in zip(groups, idle, strict=True):
        if isinstance(group.vector_env, SubprocVectorEnv) and not idling.done():
            group.vector_env.kill()
        elif not idling.done():
            continue
        group.thread.join()
    for closing in filter(Future.done, closed):
        closing.result()


class WorkerThread:
    """A thread that runs jobs in order. It is a daemon, so a step that never returns cannot keep the program alive."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future, Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="btprep-environments", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], Any]) -> Future:
        outcome: Future = Future()
        self._jobs.put((outcome, timers.carry(work)))
        return outcome

    def end(self) -> None:
        """Stop the thread once it has run the jobs already submitted."""
        self._jobs.put(None)

    def join(self) -> None:
        while self._thread.is_alive():
            self._thread.join(POLL_SECONDS)

    def _run(self) -> None:
        for outcome, work in iter(self._jobs.get, None):
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)


def _wait_for(outcome: Future, stopping: threading.Event) -> Any:
    """Wait for a future's result, but raise CancelledError once `stopping` is set."""
    while wait([outcome], POLL_SECONDS).not_done:
        if stopping.is_set():
            raise CancelledError
    return outcome.result()
