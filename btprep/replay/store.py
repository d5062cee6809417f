"""A ring of steps for each environment, laid out so that a sequence is contiguous in memory."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from btprep.errors import ConfigError, DataError
from btprep.memory import require_memory


@dataclass(frozen=True)
class Sequences:
    """Copies of stored steps. `data` maps each field to `[batch_size, length, ...]`."""

    data: dict[str, np.ndarray]


class SequenceReplay:
    """Keeps the last `capacity` steps of each of `envs` environments. Several threads may add and sample at once.

    A record may have a boolean field `jump`, true where a step does not follow the one before it. No sequence runs
    across a jump, or from the newest step round to the oldest. Other fields, `start` among them, are only data.
    """

    def __init__(self, capacity: int, envs: int) -> None:
        _check_counts(capacity=capacity, envs=envs)
        self.capacity, self.envs = capacity, envs
        self._check_room(step_bytes=0)
        self._fields: dict[str, np.ndarray] = {}
        self._written = np.zeros(envs, np.int64)
        self._unbroken_since = np.zeros((envs, capacity), np.int64)  # for each step, the last jump at or before it
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """The steps held, over all environments."""
        return int(np.minimum(self._written, self.capacity).sum())

    def add(self, record: Mapping[str, ArrayLike], envs: slice = slice(None)) -> None:
        """Append `[B, T, ...]` arrays to every environment, or to a slice of them."""
        arrays = {name: np.asarray(values) for name, values in record.items()}
        rows = np.arange(self.envs)[envs, None]
        with self._lock:
            count = self._check_record(arrays, len(rows))
            self._fields = self._fields or self._allocate(arrays)
            steps = self._written[rows] + np.arange(count)
            since = np.maximum(
                self._unbroken_since[rows, (steps[:, :1] - 1) % self.capacity],
                np.maximum.accumulate(np.where(arrays.get("jump", False), steps, 0), axis=1),
            )
            kept = np.s_[:, -self.capacity :]
            slots = rows, steps[kept] % self.capacity
            self._unbroken_since[slots] = since[kept]
            for name, values in arrays.items():
                self._fields[name][slots] = values[kept]
            self._written[rows] += count

    def sample(self, batch_size: int, length: int, rng: np.random.Generator | None = None) -> Sequences:
        """Sequences drawn with replacement, every unbroken one being as likely as any other."""
        _check_counts(batch_size=batch_size, length=length)
        rng = np.random.default_rng(rng)
        with self._lock:
            filled = min(self._written.max(), self.capacity)
            if length > filled:
                raise self._no_sequence(length)
            guesses = 2 * batch_size
            envs, ages = self._only_whole(rng.choice(self.envs, guesses), rng.choice(filled, guesses), length)
            if len(envs) < batch_size:  # whole sequences are rare, so list them in place of guessing
                envs, ages = np.indices((self.envs, filled)).reshape(2, -1)
                envs, ages = self._only_whole(envs, ages, length)
                if not len(envs):
                    raise self._no_sequence(length)
                picked = rng.integers(len(envs), size=batch_size)
                envs, ages = envs[picked], ages[picked]
            return self._gather(envs[:batch_size], ages[:batch_size], length)

    def newest(self, length: int) -> Sequences:
        """The last `length` steps of every environment, in the environments' order."""
        _check_counts(length=length)
        with self._lock:
            envs, ages = self._only_whole(np.arange(self.envs), np.zeros(self.envs, np.int64), length)
            if len(envs) < self.envs:
                raise self._no_sequence(length)
            return self._gather(envs, ages, length)

    def _only_whole(self, envs: np.ndarray, ages: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Of the sequences that end `ages` steps before the newest, those that are held in full and unbroken."""
        last = self._written[envs] - 1 - ages
        unbroken = last - length + 1 >= self._unbroken_since[envs, last % self.capacity]
        whole = unbroken & (ages + length <= self.capacity)
        return envs[whole], ages[whole]

    def _gather(self, envs: np.ndarray, ages: np.ndarray, length: int) -> Sequences:
        steps = (self._written[envs] - ages)[:, None] + np.arange(-length, 0)
        flat = envs[:, None] * self.capacity + steps % self.capacity
        slots = self.envs * self.capacity
        return Sequences({name: x.reshape(slots, *x.shape[2:]).take(flat, axis=0) for name, x in self._fields.items()})

    def _allocate(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        self._check_room(step_bytes=sum(x[:1, :1].nbytes for x in arrays.values()))
        return {name: np.zeros((self.envs, self.capacity, *x.shape[2:]), x.dtype) for name, x in arrays.items()}

    def _check_room(self, step_bytes: int) -> None:
        what = f"A replay of {self.capacity:,} steps for each of {self.envs:,} environments"
        require_memory(self.envs * self.capacity * (step_bytes + 8), what, "Keep fewer steps or fewer environments.")

    def _check_record(self, arrays: dict[str, np.ndarray], envs: int) -> int:
        """The record's count of steps. Everything is checked before anything is written."""
        shapes = {name: x.shape for name, x in arrays.items()}
        leading = {shape[:2] for shape in shapes.values()}
        first = next(iter(leading), ())
        if (
            len(leading) != 1
            or len(first) != 2
            or first[0] != envs
            or not first[1]
            or shapes.get("jump", first) != first
        ):
            raise DataError(f"A record's fields must all be [{envs}, T, ...], with one T, but they are {shapes}.")
        if self._fields and arrays.keys() != self._fields.keys():
            raise DataError(f"The record has fields {sorted(arrays)}, but the replay holds {sorted(self._fields)}.")
        for name, held in self._fields.items():
            new = arrays[name]
            if new.shape[2:] != held.shape[2:] or not np.can_cast(new.dtype, held.dtype, "same_kind"):
                raise DataError(
                    f"A step of {name!r} is {new.dtype} {new.shape[2:]}, but the replay holds {held.dtype} "
                    f"{held.shape[2:]}. Give every record the types and shapes of the first."
                )
        return first[1]

    def _no_sequence(self, length: int) -> DataError:
        return DataError(
            f"The replay has too few unbroken sequences of {length} steps: it holds {len(self)} steps for {self.envs} "
            f"environments, with room for {self.capacity} each. Add more steps or ask for shorter sequences."
        )


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ConfigError(f"{name} is {count!r}, but must be a whole number of at least 1.")
