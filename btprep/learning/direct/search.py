"""How far `Direct` has come on one set of bars, and the arrays in which a run saves that."""

from typing import Any, NamedTuple

import numpy as np

from btprep.learning.direct.held_out import Figures
from btprep.learning.direct.members import Member
from btprep.learning.optimiser import OptimiserState
from btprep.learning.trainer import Arrays, prefixed, under

OF_MEMBER = "weights", "mean", "square", "updates", "smoothed"  # its optimiser's state, then its moving average


class Checkpoint(NamedTuple):
    """The weights to trade after a round, and how the members did on their blocks."""

    weights: np.ndarray
    score: float
    figures: Figures

    @classmethod
    def untested(cls, weights: np.ndarray) -> "Checkpoint":
        return cls(weights, -np.inf, Figures())


class Search(NamedTuple):
    """The state of `Direct`'s training on one set of bars: its members, its checkpoints and its early stop."""

    fingerprint: str
    start: np.ndarray  # the policy's weights before it had learnt anything here
    members: list[Member]
    updates: int
    best: Checkpoint  # of the whole rounds
    kept: Checkpoint  # what the policy holds: that, or a better one from a round that a cap cut short
    stale: int  # rounds since the score last rose
    current: np.ndarray  # [members] bool: the blocks in which the present edge held, which are all that count
    features: dict[str, float]  # as `HeldOut` has them
    linear: Checkpoint  # the linear path alone, with the score that a network must beat

    def to_arrays(self) -> Arrays:
        members = zip(*([*member.optimiser, member.smoothed] for member in self.members), strict=True)
        plain = {name: getattr(self, name) for name in ("fingerprint", "start", "updates", "stale", "current")}
        arrays = prefixed("", plain) | prefixed("members.", dict(zip(OF_MEMBER, members, strict=True)))
        arrays |= prefixed("features.", {"names": list(self.features), "weights": list(self.features.values())})
        for name, (weights, score, figures) in {"best.": self.best, "kept.": self.kept, "linear.": self.linear}.items():
            arrays |= prefixed(name, {"weights": weights, "score": score, **figures._asdict()})
        return arrays

    @classmethod
    def from_arrays(cls, saved: Arrays) -> "Search":
        """Read what `to_arrays` gave. 0.2.0 saved no features, and counted every block."""

        def checkpoint(prefix: str) -> Checkpoint:
            own: dict[str, Any] = {name: x if x.ndim else x.item() for name, x in under(prefix, saved).items()}
            return Checkpoint(own.pop("weights"), own.pop("score"), Figures(**own))

        rows = zip(*(saved[f"members.{name}"] for name in OF_MEMBER), strict=True)
        members = [Member(OptimiserState(*row[:-1]), row[-1]) for row in rows]
        fingerprint, updates, stale = (saved[name].item() for name in ("fingerprint", "updates", "stale"))
        current = saved.get("current", np.ones(len(members), bool))
        names, weights = (saved.get(f"features.{key}", np.zeros(0)).tolist() for key in ("names", "weights"))
        features = dict(zip(names, weights, strict=True))
        best, kept = checkpoint("best."), checkpoint("kept.")
        linear = checkpoint("linear.") if under("linear.", saved) else Checkpoint.untested(saved["start"])
        return cls(fingerprint, saved["start"], members, updates, best, kept, stale, current, features, linear)
