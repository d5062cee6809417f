"""The `Trainer` protocol: all that an agent, and the storage of runs, know of the learner that they have."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from btprep.data.instruments import Instruments
from btprep.simulation.cache import FeatureCache

if TYPE_CHECKING:
    from btprep.learning.direct.held_out import HeldOut

Arrays = dict[str, np.ndarray]  # by name, as a run saves them. No name may ever change.
Curve = list[dict[str, float]]  # a row of metrics for each round


@dataclass(frozen=True)
class Progress:
    """What each callback of `Agent.fit` is given after a round of training.

    Attributes:
        steps: the agent's steps so far, over all calls of `fit`.
        goal: its steps when this call of `fit` ends.
        metrics: the round's row of `Agent.learning_curve`.
    """

    steps: int
    goal: int
    metrics: dict[str, float]


Callback = Callable[[Progress], object]


class Job(NamedTuple):
    """One call of `fit`: what the agent asks for, and then what its trainer has prepared."""

    bars: Instruments  # to train on; empty for an environment that has none
    environment: Any = None  # an `Environment` to train in, in place of the bars
    validation: Instruments = {}  # noqa: RUF012
    progress: bool = False
    fold: int | None = None  # its number in a walk forward, where only the first fit should compile
    cache: FeatureCache | None = None  # of the bars. A walk forward may bring one, and a policy's trainer makes one.
    work: Any = None  # the trainer's own


class Trainer(Protocol):
    """Trains one built policy. The actor-learners, `Direct` and Keras's `fit` each have one."""

    curve: Curve

    @property
    def steps(self) -> int:
        """The steps of all its runs so far."""
        return int(self.curve[-1]["steps"]) if self.curve else 0

    @property
    def held_out(self) -> "HeldOut | None":
        """The figures of any test that it makes of what it learnt."""
        return None

    def renewed(self) -> "Trainer":
        """Return itself, or a successor if freezing or thawing a layer has changed what there is to optimise."""
        return self

    def prepare(self, job: Job) -> Job:
        """Check that it can do the job, and return it with all that `run` will need. It trains nothing."""

    def rounds(self, job: Job, steps: int | None) -> range | None:
        """Return the steps at which the rounds of a run would start, or None if it has no rounds to watch."""

    def run(self, job: Job, steps: int | None, callbacks: Sequence[Callback]) -> None:
        """Train for so many steps, or by its own default. A round happens whole or not at all."""

    def state(self) -> Arrays:
        """Return all that it needs to train on, other than the policy's weights."""
        return {}

    def restore(self, arrays: Arrays) -> None:
        """Take up what `state` gave, in this release or an earlier one."""
        self.curve = curve_from_arrays(arrays)


def prefixed(prefix: str, values: Mapping[str, Any]) -> Arrays:
    return {prefix + name: np.asarray(x) for name, x in values.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def curve_to_arrays(curve: Curve) -> Arrays:
    return prefixed("curve.", {name: [row.get(name, np.nan) for row in curve] for name in dict.fromkeys(chain(*curve))})


def curve_from_arrays(arrays: Arrays) -> Curve:
    columns = {name: x.tolist() for name, x in under("curve.", arrays).items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
