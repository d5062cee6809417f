"""Samplers, which choose among a ring buffer's whole sequences, and the sum trees that they draw from.

A sampler's `draw` picks `count` sequences of `length` steps, or gives None if there is none to pick.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from btprep._docstrings import lists_its_fields
from btprep._runtime.settings import Count, Fraction, Settings
from btprep.errors import DataError
from btprep.replay.ring_buffer import RingBuffer

MAX_TREES = 6

# Gives the priorities of sequences, from the slots and the numbers of their last steps.
PriorityFn = Callable[[np.ndarray, np.ndarray], np.ndarray]


class SampledIndices(NamedTuple):
    """The environment, last step and importance weight of each of B sampled sequences."""

    envs: np.ndarray
    last: np.ndarray
    weights: np.ndarray


class Uniform(Settings):
    """Samples every sequence with the same chance."""

    def draw(self, trees: "SumTreeCache", count: int, length: int, rng: np.random.Generator) -> SampledIndices | None:
        ring, weights = trees.ring, np.ones(count, np.float32)
        envs, last, whole = _propose(ring, count, length, rng)
        if whole.all():
            return SampledIndices(envs, last, weights)
        envs, last, whole = _propose(ring, 4 * count + 16, length, rng)
        if np.count_nonzero(whole) >= count:
            return SampledIndices(envs[whole][:count], last[whole][:count], weights)
        tree = trees.get("uniform", length, lambda slots, _: np.ones(len(slots)))  # whole sequences are too rare
        return SampledIndices(*ring.locate(tree.draw(count, rng)), weights) if tree.total() else None


@lists_its_fields
class Prioritised(Settings):
    """Samples a sequence with a chance in proportion to priority ** exponent. One of priority 0 is never drawn."""

    exponent: Fraction = 0.9
    """How much priorities count, from 0 for not at all to 1 for in proportion."""
    correction: Fraction = 0.6
    """Importance weights are chance ** -correction, so 1 undoes the whole bias."""
    stride: Count = 1
    """Sequences end only on every `stride`-th step, so that there are fewer priorities to keep up to date."""

    def draw(self, trees: "SumTreeCache", count: int, length: int, rng: np.random.Generator) -> SampledIndices | None:
        ring = trees.ring

        def priority_of(slots: np.ndarray, last: np.ndarray) -> np.ndarray:
            priorities = ring.priorities[slots].astype(np.float64)
            return priorities**self.exponent * ((priorities > 0) & ((last + 1) % self.stride == 0))

        tree = trees.get(("priority", self.exponent, self.stride), length, priority_of)
        if not tree.total():
            return None
        slots = tree.draw(count, rng)
        chances = tree.priorities[slots]
        return SampledIndices(*ring.locate(slots), ((chances.min() / chances) ** self.correction).astype(np.float32))


@lists_its_fields
class RewardBalanced(Settings):
    """Samples a set fraction of sequences that end on a rewarded step, however rare. None ends on a `final` record."""

    share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The chance that a sequence ends on a rewarded step, while there are sequences of both kinds."""
    threshold: Annotated[float, Field(ge=0)] = 0.0
    """A step is rewarded if its `reward` is further from 0 than this."""

    def draw(self, trees: "SumTreeCache", count: int, length: int, rng: np.random.Generator) -> SampledIndices | None:
        kinds = [self._tree(trees, length, rewarded) for rewarded in (False, True)]
        sizes = np.array([kind.total() for kind in kinds])
        if not sizes.any():
            return None
        fractions = np.array([1 - self.share, self.share]) if sizes.all() else np.sign(sizes)
        picked = (rng.random(count) < fractions[1]).astype(np.intp)
        slots = np.empty(count, np.int64)
        for index in sizes.nonzero()[0]:
            slots[picked == index] = kinds[index].draw(int(np.count_nonzero(picked == index)), rng)
        weights = sizes[picked] / fractions[picked]
        return SampledIndices(*trees.ring.locate(slots), (weights / weights.max()).astype(np.float32))

    def _tree(self, trees: "SumTreeCache", length: int, rewarded: bool) -> "SumTree":
        fields = trees.ring.fields
        if "reward" not in fields or fields["reward"].ndim != 1:
            raise DataError(
                f"RewardBalanced needs a field 'reward' of [B, T], but the replay's steps are "
                f"{ {name: x.shape[1:] for name, x in fields.items()} }. Add one, or use another sampler."
            )

        def priority_of(slots: np.ndarray, _: np.ndarray) -> np.ndarray:
            of_kind = (np.abs(fields["reward"][slots]) > self.threshold) == rewarded
            return of_kind & np.logical_not(fields["final"][slots]) if "final" in fields else of_kind

        return trees.get(("reward", self.threshold, rewarded), length, priority_of)


Sampler = Uniform | Prioritised | RewardBalanced


class SumTree:
    """Draws slots in proportion to their priorities. It has two wide levels, which suit NumPy better than many.

    A block's sum is always added up afresh. So rounding never builds up, and a slot of priority 0 is never drawn.
    """

    def __init__(self, slots: int) -> None:
        self._width = max(16, math.isqrt(slots // 64))
        self._blocks = np.zeros((-(-slots // self._width), self._width))
        self._sums = np.zeros(len(self._blocks))
        self.priorities = self._blocks.reshape(-1)

    def total(self) -> float:
        return float(self._sums.sum())

    def assign(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self.priorities[slots] = priorities
        blocks = slots // self._width
        blocks = np.concatenate([blocks[:1], blocks[1:][blocks[1:] != blocks[:-1]]])  # slots mostly come in runs
        self._sums[blocks] = self._blocks[blocks].sum(axis=1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `count` slots, with replacement. The total must be above 0."""
        coarse, fine = rng.random((2, count))
        edges = self._sums.cumsum()
        blocks = edges.searchsorted(coarse * edges[-1], side="right")
        edges = self._blocks[blocks].cumsum(axis=1)
        return blocks * self._width + (edges > fine[:, None] * edges[:, -1:]).argmax(axis=1)


@dataclass
class _Entry:
    """A cached sum tree, with what is needed to bring it up to date."""

    tree: SumTree
    priority_of: PriorityFn
    length: int
    written: np.ndarray  # the ring's counts when the tree was last updated


class SumTreeCache:
    """Keeps the latest sum trees up to date with a buffer. They can be rebuilt from it, so none is saved."""

    def __init__(self, ring: RingBuffer) -> None:
        self.ring = ring
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, key: Hashable, length: int, priority_of: PriorityFn) -> SumTree:
        """Return the tree of sequences of `length` steps, by last slot.

        A whole sequence has the priority that `priority_of` gives, and any other has 0. `key` identifies that function.
        """
        ring = self.ring
        entry = self._entries.pop((key, length), None)
        entry = entry or _Entry(SumTree(ring.envs * ring.capacity), priority_of, length, np.zeros_like(ring.written))
        self._catch_up(entry)
        self._entries[key, length] = entry
        if len(self._entries) > MAX_TREES:
            del self._entries[next(iter(self._entries))]
        return entry.tree

    def refresh(self, slots: np.ndarray) -> None:
        """Update every tree after the priorities of these slots have changed."""
        for entry in self._entries.values():
            self._update(entry, slots)

    def _catch_up(self, entry: _Entry) -> None:
        """Update a tree for the steps that were added since it was last used."""
        ring = self.ring
        added = ring.written - entry.written
        if added.any():
            envs = added.nonzero()[0][:, None]
            changed = min(added.max() + entry.length - 1, ring.capacity)  # the oldest sequences have lost first steps
            self._update(entry, ring.slots(envs, entry.written[envs] + np.arange(changed)).ravel())
            entry.written = ring.written.copy()

    def _update(self, entry: _Entry, slots: np.ndarray) -> None:
        envs, last = self.ring.locate(slots)
        entry.tree.assign(slots, entry.priority_of(slots, last) * self.ring.is_whole(envs, last, entry.length))


def _propose(
    ring: RingBuffer, count: int, length: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw sequences evenly, clear of the write head. Return their environments, last steps, and which are whole."""
    places = (rng.random(count) * (ring.envs * (ring.filled - length + 1))).astype(np.int64)
    ages = places // ring.envs
    envs = places - ages * ring.envs
    last = (ring.written - 1)[envs] - ages
    return envs, last, ring.unbroken[ring.slots(envs, last)] >= length
