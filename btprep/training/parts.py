"""What an agent is made of, and the making of its policy's weights."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np

from btprep.algorithms.choice import Algorithm
from btprep.errors import ConfigError
from btprep.market import Market
from btprep.policies import Policy
from btprep.training import checks, threads
from btprep.training.modes import warn_of_dropout
from btprep.training.saveable import check_saveable
from btprep.training.seeding import keras_seeded, redraw_initialisers
from btprep.workers import Workers


class Parts(NamedTuple):
    """In the order of `Agent`'s arguments."""

    policy: Policy
    market: Market
    algorithm: Algorithm
    workers: Workers
    seed: int

    def checked(self) -> "Parts":
        _require("policy", self.policy, Policy)
        _require("market", self.market, Market)
        _require("algorithm", self.algorithm, *get_args(Algorithm))
        _require("workers", self.workers, Workers)
        checks.check_minibatches(self.algorithm, self.workers)
        return self._replace(seed=whole_number("seed", self.seed))

    def build(self, columns: Sequence[str], choices: int | None, action_size: int | None = None) -> None:
        """Give the policy its weights, from the seed alone."""
        checks.check_precision()
        checks.check_weights_fit(self.policy)
        with keras_seeded(self.seed):
            redraw_initialisers(self.policy)
            self.policy.build_for(columns, choices, head=self.algorithm.head, action_size=action_size)

    def check_trainable(self, first_time: bool) -> None:
        if first_time:
            checks.check_replay_fits(self.policy, self.algorithm, self.workers)
            with keras_seeded(self.seed):
                check_saveable(self.policy)
            warn_of_dropout(self.policy)
        threads.warn_of_other_threads(self.workers.tensorflow_threads)


def whole_number(name: str, value: float) -> int:
    if not isinstance(value, int | float | np.number) or not value >= 0 or value % 1 != 0:
        raise ConfigError(f"{name} is {value!r}, but must be a whole number, 0 or more.")
    return int(value)


def _require(name: str, part: object, *kinds: type) -> None:
    if not isinstance(part, kinds):
        wanted = " or ".join(f"btprep.{kind.__name__}" for kind in kinds)
        raise ConfigError(f"{name} must be a {wanted}, but it is {part!r}.")
