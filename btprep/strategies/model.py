"""The base of whatever an agent trades by: a Keras model, which is what is saved, and which gives a `Strategy`."""

import functools

import keras

from btprep.data.schema import DataFingerprint
from btprep.market import Market
from btprep.strategies.strategy import Strategy


class StrategyModel(keras.Model):
    """A policy, a rule, a forecaster or an ensemble. Each registers its `Strategy` with `as_strategy`."""

    learnt_from: tuple[DataFingerprint, ...] = ()  # It stays with the weights, which another agent may be given.
    _stands_alone = True  # it needs no agent to say what its outputs mean or how it learns

    def _start_afresh(self) -> None:
        """Forget what it may have come trained on, as each fold of a sweep must."""

    def _forget_training(self) -> None:
        """Forget all that it has learnt, as a walk forward must if that includes the bars that it will trade."""
        self._start_afresh()
        self.learnt_from = ()


@functools.singledispatch
def as_strategy(model: StrategyModel, market: Market) -> Strategy:
    """The built `model` as backtests and live traders take it."""
    raise NotImplementedError(f"{type(model).__name__} has registered no strategy.")
