"""Threads that each act for a share of the environments and fill the replay."""

from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Self

import numpy as np
import tensorflow as tf

from btprep.compiling import POLL_SECONDS
from btprep.replay import SequenceReplay
from btprep.workers.actor import Actor, Envs


class WorkerPool:
    """Use it in a `with` block, whose end joins the threads."""

    def __init__(self, actor: Actor, replay: SequenceReplay, threads: int) -> None:
        self._actor, self._replay = actor, replay
        threads = min(threads, replay.envs)
        self._shares = [range(*ends) for ends in pairwise(replay.envs * n // threads for n in range(threads + 1))]
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix="btprep-worker")
        self._compiled = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def collect(self, envs: Envs, step: int) -> Envs:
        """One rollout of every environment. A worker's error is raised here."""
        if not self._compiled:  # on this thread, since a worker that waits for the compiler could not be joined
            for share in {len(share): share for share in self._shares}.values():
                self._actor.act(_share_of(envs, share), share, step)
            self._compiled = True

        pending = futures = [self._executor.submit(self._work, envs, share, step) for share in self._shares]
        while pending:
            done, waiting = wait(pending, POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            pending = list(waiting)
        return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *(future.result() for future in futures))

    def _work(self, envs: Envs, share: range, step: int) -> Envs:
        try:
            moved, record = self._actor.act(_share_of(envs, share), share, step)
            self._replay.add(record, slice(share.start, share.stop))
        except Exception as error:
            error.add_note(f"Raised in the worker for environments {share[0]} to {share[-1]}.")
            raise
        return moved


def _share_of(envs: Envs, share: range) -> Envs:
    return tf.nest.map_structure(lambda x: x[share.start : share.stop], envs)
