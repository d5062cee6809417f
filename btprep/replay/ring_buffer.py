"""The replay's storage: a ring buffer for each environment, in which a sequence is contiguous, and its saved form.

An environment's steps are numbered from 0, without wrapping. A sequence's key is its environment and its last step.
"""

from collections.abc import Callable, Mapping

import numpy as np

from btprep._runtime.settings import require_memory
from btprep.errors import RunError

FORMAT = 1  # of saved arrays
COUNTS = "format", "capacity", "written", "top_priority"
OVERHEAD_BYTES = 16  # of each step: its count since a jump, its priority and its leaf in a sum tree

Undo = Callable[[], None]


class RingBuffer:
    """Holds each environment's last `capacity` steps, in arrays with a row for each slot.

    It checks and locks nothing, which is the job of `SequenceReplay`.
    """

    def __init__(self, capacity: int, envs: int) -> None:
        self.capacity, self.envs = capacity, envs
        self._check_room(step_bytes=0)
        self.written = np.zeros(envs, np.int64)
        self.unbroken = np.zeros(envs * capacity, np.int32)  # the steps since a jump, with this one, up to `capacity`
        self.priorities = np.zeros(envs * capacity, np.float32)
        self.top_priority = 1.0
        self.fields: dict[str, np.ndarray] = {}

    @property
    def filled(self) -> int:
        """The most steps that any environment holds."""
        return min(max(self.written.tolist()), self.capacity)

    def slots(self, envs: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the slot that holds each of these steps."""
        return envs * self.capacity + steps % self.capacity

    def locate(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the environment and the step in each slot. An empty slot's step is negative."""
        envs = slots // self.capacity
        newest = self.written[envs] - 1
        return envs, newest - (newest - slots) % self.capacity

    def is_whole(self, envs: np.ndarray, last: np.ndarray, length: int) -> np.ndarray:
        """Return whether each sequence is held in full and crosses no jump."""
        age = self.written[envs] - last
        return (self.unbroken[self.slots(envs, last)] >= length) & (age > 0) & (age <= self.capacity - length + 1)

    def read(self, envs: np.ndarray, first: np.ndarray, lengths: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Copy [B, length, ...] of each field, from the steps `first` [B]. Each is one block copy, unless it wraps."""
        offsets = first % self.capacity
        slots = envs * self.capacity + offsets
        data = {name: _blocks(self.fields[name], slots, length) for name, length in lengths.items()}
        for row in (offsets > self.capacity - max(lengths.values())).nonzero()[0].tolist():
            slot = slots.item(row)
            origin = slot - slot % self.capacity
            count = origin + self.capacity - slot
            in_last_ring = origin + self.capacity == len(self.unbroken)
            for name, length in lengths.items():
                if length > count:
                    data[name][row, count:] = self.fields[name][origin : origin + length - count]
                    if in_last_ring:  # `_blocks` moved this block back, to stay within the array
                        data[name][row, :count] = self.fields[name][slot:]
        return data

    def allocate(self, record: Mapping[str, np.ndarray]) -> None:
        """Make an empty array for each field of `record`, if there is the memory."""
        self._check_room(step_bytes=sum(x[:1, :1].nbytes for x in record.values()))
        self.fields = {name: np.zeros((len(self.priorities), *x.shape[2:]), x.dtype) for name, x in record.items()}

    def next_steps(self, envs: np.ndarray, count: int) -> np.ndarray:
        """Return the numbers [B, count] that the next steps of `envs` [B, 1] will have."""
        return self.written[envs] + np.arange(count)

    def append(self, envs: np.ndarray, record: Mapping[str, np.ndarray], priorities: np.ndarray) -> None:
        """Write [B, T, ...] arrays after the newest steps of `envs` [B, 1]."""
        steps = self.next_steps(envs, priorities.shape[1])
        since = np.maximum(
            steps[:, :1] - self.unbroken[self.slots(envs, steps[:, :1] - 1)],
            np.maximum.accumulate(np.where(record.get("jump", False), steps, 0), axis=1),
        )
        kept = np.s_[:, -self.capacity :]
        slots = self.slots(envs, steps[kept])
        self.unbroken[slots] = np.minimum(steps - since + 1, self.capacity)[kept]
        self.prioritise(slots, priorities[kept])
        for name, values in record.items():
            self.fields[name][slots] = values[kept]
        self.written[envs] += steps.shape[1]

    def prioritise(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self.priorities[slots] = priorities
        self.top_priority = float(priorities.max(initial=self.top_priority))

    def snapshot(self, slots: np.ndarray) -> Undo:
        """Return a function that puts these slots, and the counts, back as they are now."""
        fields, top_priority, written = self.fields, self.top_priority, self.written.copy()
        saved = [(x, x[slots]) for x in (self.unbroken, self.priorities, *fields.values())]

        def undo() -> None:
            self.fields, self.top_priority, self.written = fields, top_priority, written
            for x, values in saved:
                x[slots] = values

        return undo

    def _check_room(self, step_bytes: int) -> None:
        what = f"A replay of {self.capacity:,} steps for each of {self.envs:,} environments"
        needed = self.envs * self.capacity * (step_bytes + OVERHEAD_BYTES)
        require_memory(needed, what, "Keep fewer steps or fewer environments.")


def to_arrays(ring: RingBuffer) -> dict[str, np.ndarray]:
    """Copy the filled part of a buffer into named arrays. The names are a saved format."""
    counts = FORMAT, ring.capacity, ring.written, ring.top_priority
    return {
        **{name: np.array(value) for name, value in zip(COUNTS, counts, strict=True)},
        **{name: x.copy() for name, x in _filled_parts(ring).items()},
    }


def from_arrays(arrays: Mapping[str, np.ndarray], capacity: int, envs: int) -> RingBuffer:
    """Rebuild a buffer from `to_arrays`, and refuse arrays that are damaged or of another size."""
    _check_counts(arrays, capacity, envs)
    ring = RingBuffer(capacity, envs)
    ring.written[:], ring.top_priority = arrays["written"], float(arrays["top_priority"])
    ring.allocate({name.removeprefix("field."): arrays[name] for name in arrays if name.startswith("field.")})
    for name, part in _filled_parts(ring).items():
        saved = arrays.get(name)
        if saved is None or saved.shape != part.shape:
            raise RunError(f"The saved replay is damaged: it has no {name!r} of shape {part.shape}. Use another save.")
        part[:] = saved
    return ring


def _blocks(x: np.ndarray, first: np.ndarray, length: int) -> np.ndarray:
    """Copy x[n : n + length] for each n of `first`, one block each. A block that would overrun is moved back."""
    windows = np.ndarray((len(x) - length + 1, length, *x.shape[1:]), x.dtype, x, strides=(x.strides[0], *x.strides))
    return windows[np.minimum(first, len(windows) - 1)]


def _filled_parts(ring: RingBuffer) -> dict[str, np.ndarray]:
    """Return views [envs, filled, ...] of the buffer's arrays, by their saved names."""
    flat = {"unbroken": ring.unbroken, "priorities": ring.priorities}
    flat |= {f"field.{name}": x for name, x in ring.fields.items()}
    return {name: x.reshape(ring.envs, ring.capacity, *x.shape[1:])[:, : ring.filled] for name, x in flat.items()}


def _check_counts(arrays: Mapping[str, np.ndarray], capacity: int, envs: int) -> None:
    if "format" in arrays and arrays["format"] > FORMAT:
        raise RunError(f"The saved replay has format {arrays['format']}, but this is format {FORMAT}. Upgrade btprep.")
    missing = [name for name in COUNTS if name not in arrays]
    if missing:
        raise RunError(f"These arrays are not a saved replay: they lack {missing[0]!r}. Pass what to_arrays gave.")
    saved = int(arrays["capacity"]), arrays["written"].size
    if saved != (capacity, envs):
        raise RunError(
            f"The saved replay has a capacity and environments of {saved}, but this one has {(capacity, envs)}. "
            f"Restore it into a SequenceReplay{saved}."
        )
