"""An actor places its environments in the bars, rolls them out and writes down what happened."""

from typing import NamedTuple

import numpy as np

from btprep.market.episodes import rewards
from btprep.policies.sources import IndexedSource
from btprep.randomness import Purpose, stream
from btprep.workers.rollout import Rollout, Steps, Traders, restart

Record = dict[str, np.ndarray]


class Envs(NamedTuple):
    """Where B environments stand between rollouts."""

    bar: np.ndarray  # the index of the next close
    moving: np.ndarray  # true if the next rollout starts afresh, somewhere else
    traders: Traders

    @classmethod
    def unplaced(cls, rollout: Rollout, count: int) -> "Envs":
        return cls(np.zeros(count, np.int64), np.ones(count, bool), rollout.new_traders(count))


class Actor:
    """It keeps no state, so any thread may act for any environments, with the same result."""

    def __init__(self, rollout: Rollout, source: IndexedSource, unroll: int, seed: int) -> None:
        self._rollout, self._source, self._unroll, self._seed = rollout, source, unroll, seed

    def act(self, envs: Envs, indices: range, step: int) -> tuple[Envs, Record]:
        """One rollout of the environments numbered `indices`, when the agent has taken `step` steps."""
        rngs = [stream(self._seed, Purpose.ACTING, index, step) for index in indices]
        envs = self._place(envs, rngs)
        shape = self._unroll, envs.traders.memory.shape[1]
        noise = np.stack([self._rollout.policy.head.noise(rng, shape) for rng in rngs], dtype=np.float32)
        traders, steps, last_value = self._rollout(self._source, envs.bar, envs.traders, noise)
        return Envs(envs.bar + self._unroll, steps.final.any(axis=1), traders), _record(envs, steps, last_value)

    def _place(self, envs: Envs, rngs: list[np.random.Generator]) -> Envs:
        """Move those whose episode has ended, or whose bars would run out, to a random bar."""
        room = len(self._source) - self._unroll
        moving, bar = envs.moving | (envs.bar >= room), envs.bar.copy()
        for row in np.flatnonzero(moving):
            bar[row] = rngs[row].integers(self._source.first, room)
        return Envs(bar, moving, restart(np, moving, self._rollout.new_traders(1), envs.traders))


def _record(envs: Envs, steps: Steps, last_value: np.ndarray) -> Record:
    offsets = np.arange(steps.action.shape[1])
    return {
        "bar": envs.bar[:, None] + offsets,
        "jump": envs.moving[:, None] & (offsets == 0),
        **steps.situation._asdict(),
        "memory": steps.memory,
        "action": steps.action,
        "log_prob": steps.log_prob,
        "value": steps.decision.value,
        "next_value": np.column_stack([steps.decision.value[:, 1:], last_value]),
        "reward": rewards(steps.after),
        "terminated": steps.after.ruined[..., 0],
        "final": steps.final,
        "traded": (steps.fill.size != 0).any(axis=-1),
    }
