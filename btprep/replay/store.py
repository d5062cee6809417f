"""`SequenceReplay`, the replay store. It checks its input, and lets one thread at a time use the ring buffer."""

import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from btprep._runtime.settings import check_counts, require_memory
from btprep.errors import ConfigError, DataError, suggest
from btprep.replay.ring_buffer import RingBuffer, Undo, from_arrays, to_arrays
from btprep.replay.samplers import SampledIndices, Sampler, SumTreeCache, Uniform

LARGEST_PRIORITY = 1e30
LARGE_BATCH = 2**28  # bytes; asking how much memory is free takes longer than drawing a small batch


@dataclass(frozen=True)
class Sequences:
    """A batch of B sequences, copied from a replay.

    Attributes:
        data: each field, `[B, burn_in + length, ...]`. A field of recurrent state has only its first step.
        weights: `[B]` importance weights, which offset the sampler's bias. The greatest is 1.
        keys: `[B]` names of the sequences, for `update_priorities`.
        burn_in: the leading steps, which are there only to bring the recurrent state up to date.
    """

    data: dict[str, np.ndarray]
    weights: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    burn_in: int = 0

    @property
    def mask(self) -> np.ndarray:
        """[B, burn_in + length], true on the steps to learn from: those past the burn-in that are not `final`."""
        shape = max(x.shape[:2] for x in self.data.values())
        return (np.arange(shape[1]) >= self.burn_in) & np.logical_not(self.data.get("final", np.zeros(shape)))


class SequenceReplay:
    """Stores the latest steps of some environments, and gives them back as sequences. Threads may share it.

    A record may have a boolean field `jump`, true where a step does not follow the one before it. No sequence runs
    across a jump, or from the newest step round to the oldest. It may cross a `start`. A call that is refused changes
    nothing.

    Args:
        capacity: the steps kept of each environment.
        envs: how many environments there are.
        sampler: how sequences are drawn: `Uniform()`, which is the default, `Prioritised` or `RewardBalanced`.

    Example:
        replay = bp.replay.SequenceReplay(capacity=1000, envs=4)
        replay.add({"reward": np.zeros((4, 64))})
        print(replay.sample(batch_size=16, length=8).data["reward"].shape)
    """

    def __init__(self, capacity: int, envs: int, sampler: Sampler | None = None) -> None:
        check_counts(capacity=capacity, envs=envs)
        self.capacity, self.envs = int(capacity), int(envs)
        self.sampler = _checked_sampler(sampler, Uniform())
        self._use(RingBuffer(self.capacity, self.envs))
        self._journal: list[Undo] | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """Count the steps held, over all environments."""
        return int(np.minimum(self._ring.written, self.capacity).sum())

    def add(
        self, record: Mapping[str, ArrayLike], envs: slice = slice(None), priorities: ArrayLike | None = None
    ) -> None:
        """Append T steps to each of B environments.

        Args:
            record: arrays `[B, T, ...]` by name. The first record fixes the names, types and shapes.
            envs: which environments they belong to. The default is all.
            priorities: `[B, T]`, of the sequences that end on each step. By default they are the greatest so far.
        """
        arrays = {name: np.asarray(values) for name, values in record.items()}
        rows = np.arange(self.envs)[envs, None]
        with self._lock:
            ring = self._ring
            shape = _check_shapes(arrays, len(rows))
            _check_like(arrays, ring.fields)
            given = np.full(shape, ring.top_priority) if priorities is None else _checked_priorities(priorities, shape)
            self._journal_slots(ring.slots(rows, ring.next_steps(rows, min(shape[1], self.capacity))))
            if not ring.fields:
                ring.allocate(arrays)
            ring.append(rows, arrays, given)

    def sample(
        self,
        batch_size: int,
        length: int,
        rng: np.random.Generator | None = None,
        *,
        burn_in: int = 0,
        state: Collection[str] = (),
        sampler: Sampler | None = None,
    ) -> Sequences:
        """Draw unbroken sequences of `burn_in + length` steps, with replacement.

        Args:
            batch_size: how many sequences.
            length: the steps to learn from in each.
            rng: a generator, to make the draw repeatable.
            burn_in: the steps before those, which only bring the recurrent state up to date.
            state: the fields of recurrent state, of which only the first step is returned.
            sampler: a sampler to use in place of the replay's own.

        Returns:
            The `Sequences`.

        Raises:
            DataError: if there is no such sequence.
        """
        check_counts(batch_size=batch_size, length=length)
        check_counts(least=0, burn_in=burn_in)
        sampler, steps = _checked_sampler(sampler, self.sampler), burn_in + length
        with self._lock:
            draw = self._draw(sampler, batch_size, steps, np.random.default_rng(rng))
            if draw is None:
                raise self._no_sequence(steps, sampler)
            return self._gather(draw, steps, burn_in, [state] if isinstance(state, str) else state)

    def can_sample(self, length: int, sampler: Sampler | None = None) -> bool:
        """Find out whether `sample` has anything to draw.

        Args:
            length: the steps in a sequence, burn-in included.
            sampler: a sampler to use in place of the replay's own.

        Returns:
            True if there is such a sequence.
        """
        check_counts(length=length)
        with self._lock:
            return self._draw(_checked_sampler(sampler, self.sampler), 1, length, np.random.default_rng(0)) is not None

    def newest(self, length: int) -> Sequences:
        """Copy the last steps of every environment.

        Args:
            length: how many steps.

        Returns:
            `Sequences`, in the environments' order.
        """
        check_counts(length=length)
        with self._lock:
            draw = SampledIndices(np.arange(self.envs), self._ring.written - 1, np.ones(self.envs, np.float32))
            if length > self.capacity or not self._ring.is_whole(draw.envs, draw.last, length).all():
                raise self._no_sequence(length, Uniform())
            return self._gather(draw, length, burn_in=0, state=())

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of some sampled sequences. Any that have since been overwritten are skipped.

        Args:
            keys: `[B]`, from the sampled `Sequences`.
            priorities: `[B]`, each 0 or more.
        """
        keys = np.asarray(keys)
        if keys.dtype.kind not in "iu" or (keys < 0).any():
            raise DataError(f"The keys are {keys!r}, but must be the `keys` of sampled sequences.")
        priorities = _checked_priorities(priorities, keys.shape)
        last, envs = np.divmod(keys.astype(np.int64), self.envs)
        with self._lock:
            held = self._ring.is_whole(envs, last, 1)
            slots = self._ring.slots(envs, last)[held]
            self._journal_slots(slots)
            self._ring.prioritise(slots, priorities[held])
            self._trees.refresh(slots)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Copy the contents, for saving.

        Returns:
            Named arrays, for `numpy.savez` and `restore`.
        """
        with self._lock:
            return to_arrays(self._ring)

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Replace the contents with saved ones. Draws then go on as they would have.

        Args:
            arrays: what `to_arrays` gave, for a replay of the same size.
        """
        ring = from_arrays(arrays, self.capacity, self.envs)
        with self._lock:
            self._use(ring)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Guard a `with` block: if it raises, undo what any thread has added or reprioritised since it began."""
        with self._lock:
            outer = self._journal
            journal = self._journal = [] if outer is None else outer
            mark = len(journal)
        try:
            yield
        except BaseException:
            with self._lock:
                while len(journal) > mark:
                    journal.pop()()
                self._use(self._ring)
            raise
        finally:
            self._journal = outer

    def _use(self, ring: RingBuffer) -> None:
        self._ring, self._trees = ring, SumTreeCache(ring)

    def _journal_slots(self, slots: np.ndarray) -> None:
        """Within `all_or_nothing`, note how to undo a change to these slots."""
        if self._journal is not None:
            self._journal.append(self._ring.snapshot(slots))

    def _draw(self, sampler: Sampler, count: int, length: int, rng: np.random.Generator) -> SampledIndices | None:
        if length > self._ring.filled:
            return None
        needed = int(count) * (int(length) * sum(x.strides[0] for x in self._ring.fields.values()) + 100)
        if needed > LARGE_BATCH:
            require_memory(needed, f"A batch of {count:,} sequences of {length:,} steps", "Draw fewer at a time.")
        return sampler.draw(self._trees, count, length, rng)

    def _gather(self, draw: SampledIndices, length: int, burn_in: int, state: Collection[str]) -> Sequences:
        ring = self._ring
        for name in state:
            if name not in ring.fields:
                raise ConfigError(f"The replay has no field {name!r} to give as state. {suggest(name, ring.fields)}")
        lengths = {name: 1 if name in state else length for name in ring.fields}
        data = ring.read(draw.envs, draw.last - (length - 1), lengths)
        return Sequences(data, draw.weights, draw.last * self.envs + draw.envs, burn_in)

    def _no_sequence(self, length: int, sampler: Sampler) -> DataError:
        which = "" if isinstance(sampler, Uniform) else f" that {sampler!r} gives a chance"
        return DataError(
            f"The replay has too few unbroken sequences of {length} steps{which}: it holds {len(self)} steps for "
            f"{self.envs} environments, with room for {self.capacity} each. Add more steps or ask for shorter ones."
        )


def _checked_sampler(sampler: Sampler | None, default: Sampler) -> Sampler:
    if sampler is not None and not isinstance(sampler, Sampler):
        raise ConfigError(f"sampler is {sampler!r}, but must be a Uniform(), a Prioritised() or a RewardBalanced().")
    return default if sampler is None else sampler


def _checked_priorities(priorities: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(priorities)
    if values.shape != shape or values.dtype.kind not in "biuf":
        raise DataError(f"The priorities are {values.dtype} {values.shape}, but must be numbers of shape {shape}.")
    usable = (values >= 0) & (values <= np.float64(LARGEST_PRIORITY))
    if not usable.all():
        raise DataError(
            f"A priority is {values[~usable][0]}, but each must be finite, from 0 to {LARGEST_PRIORITY:g}. The replay "
            "is unchanged. Pass the size of each error, and check that the loss is finite."
        )
    return values.astype(np.float32)


def _check_shapes(record: Mapping[str, np.ndarray], envs: int) -> tuple[int, ...]:
    """Check that the record's fields share one [B, T], and return it."""
    shapes = {name: x.shape for name, x in record.items()}
    leading = {shape[:2] for shape in shapes.values()}
    first = next(iter(leading), ())
    if len(leading) != 1 or len(first) != 2 or first[0] != envs or not all(first) or shapes.get("jump", first) != first:
        raise DataError(f"A record's fields must all be [{envs}, T, ...], with one T, but they are {shapes}.")
    return first


def _check_like(record: Mapping[str, np.ndarray], fields: Mapping[str, np.ndarray]) -> None:
    """Check that the record has the fields, shapes and types that the replay holds."""
    if fields and record.keys() != fields.keys():
        raise DataError(f"The record has fields {sorted(record)}, but the replay holds {sorted(fields)}.")
    for name, held in fields.items():
        new = record[name]
        if new.shape[2:] != held.shape[1:] or not np.can_cast(new.dtype, held.dtype, "same_kind"):
            raise DataError(
                f"A step of {name!r} is {new.dtype} {new.shape[2:]}, but the replay holds {held.dtype} "
                f"{held.shape[1:]}. Give every record the types and shapes of the first."
            )
