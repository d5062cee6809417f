"""`StrategyModel`, the base class of the Keras models that an agent saves and trades by."""

import functools
from typing import Self

import keras

from btprep.data.schema import DataFingerprint
from btprep.market import Market
from btprep.strategies.strategy import StrategyProtocol


class StrategyModel(keras.Model):
    """A policy, a rule, a forecaster or an ensemble. Each registers its strategy with `as_strategy`."""

    learnt_from: tuple[DataFingerprint, ...] = ()  # kept with the weights, which another agent may be given
    _needs_learner = False  # true for a policy, whose outputs and training are those of an agent's algorithm

    def _knows_bars_from(self, moment: float) -> bool:
        """Tell whether any bar from this time on, in epoch seconds, has had a part in making the model."""
        return any(each.times[-1] >= moment for each in self.learnt_from)

    def _start_afresh(self) -> None:
        """Discard any training that the model came with, as each fold of a sweep must."""

    def _untrained(self) -> Self:
        """Discard everything learnt, as a walk-forward must if it has seen the test bars. Return the model to train."""
        self._start_afresh()
        self.learnt_from = ()
        return self


@functools.singledispatch
def as_strategy(model: StrategyModel, market: Market) -> StrategyProtocol:
    """Return the built `model` as the strategy that backtests and live traders run."""
    raise NotImplementedError(f"{type(model).__name__} has registered no strategy.")
