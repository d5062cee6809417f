"""The `Trainer` protocol, through which an agent and the storage of runs use any learner."""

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


class FitJob(NamedTuple):
    """One call of `fit`: the agent's request, to which the trainer's `prepare` adds what it needs."""

    bars: Instruments  # to train on; empty for an environment that has none
    environment: Any = None  # an `Environment` to train in, in place of the bars
    validation: Instruments = {}  # noqa: RUF012
    progress: bool = False
    fold: int | None = None  # the fit's number in a walk-forward, where only the first should compile
    cache: FeatureCache | None = None  # the features of `bars`, from a walk-forward or from `prepare`
    work: Any = None  # whatever `prepare` passes on to `run`


class Trainer(Protocol):
    """Trains one built policy. The actor-learners, `Direct` and Keras's `fit` each have one."""

    curve: Curve

    @property
    def steps(self) -> int:
        """The number of steps trained so far, over all runs."""
        return int(self.curve[-1]["steps"]) if self.curve else 0

    @property
    def held_out(self) -> "HeldOut | None":
        """The figures of the trainer's own held-out test, if it makes one."""
        return None

    def renewed(self) -> "Trainer":
        """Return this trainer, or a new one if freezing or unfreezing a layer has changed the trainable weights."""
        return self

    def prepare(self, job: FitJob) -> FitJob:
        """Validate the job, and return it with everything that `run` needs. Nothing is trained."""

    def rounds(self, job: FitJob, steps: int | None) -> range | None:
        """Return the steps at which the rounds of a run would start, or None if the trainer has no rounds."""

    def run(self, job: FitJob, steps: int | None, callbacks: Sequence[Callback]) -> None:
        """Train for `steps`, or the algorithm's default. A round happens whole or not at all."""

    def state(self) -> Arrays:
        """Return what is needed to resume training, other than the policy's weights. By default that is the curve."""
        names = dict.fromkeys(chain(*self.curve))
        return prefixed("curve.", {name: [row.get(name, np.nan) for row in self.curve] for name in names})

    def restore(self, arrays: Arrays) -> None:
        """Restore what `state` returned, in this release or an earlier one."""
        columns = {name: x.tolist() for name, x in under("curve.", arrays).items()}
        self.curve = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def prefixed(prefix: str, values: Mapping[str, Any]) -> Arrays:
    """Return the values as arrays, with `prefix` before each name."""
    return {prefix + name: np.asarray(x) for name, x in values.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose names start with `prefix`, with that prefix removed."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
