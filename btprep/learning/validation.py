"""Backtests on held-out bars as training goes, to keep the weights that did best there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import keras
import numpy as np

from btprep.data.instruments import Instruments, by_symbol, count_bars, fingerprint
from btprep.data.schema import DataFingerprint, fraction_covered
from btprep.errors import DataError
from btprep.evaluation import Result
from btprep.evaluation.backtest import Backtester, Each
from btprep.learning.trainer import Callback

MIN_ROUNDS = 5  # between validation runs


class Checkpoints(NamedTuple):
    """The validation scores and the best weights. They are replaced together, so an interrupt cannot part them."""

    fingerprint: str  # of the validation bars
    returns: dict[int, float]  # by the agent's count of steps
    best: list[np.ndarray]


class Validation:
    """Scores a policy on held-out bars at intervals, across any number of calls of `fit`."""

    def __init__(self) -> None:
        self.checkpoints = Checkpoints("", {}, [])

    @contextmanager
    def keeping_the_best(
        self, policy: keras.Model, backtester: Backtester, training: Instruments, bars: Instruments, rounds: range
    ) -> Iterator[Callback]:
        """Yield a callback for a fit whose rounds start at these steps. On success, restore the best weights."""
        history = history_for(bars, training)
        if fingerprint(bars) != self.checkpoints.fingerprint:
            self.checkpoints = Checkpoints(fingerprint(bars), {}, [])
        # Counted from the agent's first step, so that a resumed run checks the same weights as an unbroken one.
        interval = rounds.step * max(MIN_ROUNDS, -(-count_bars(bars) // rounds.step))

        def check(steps: int, goal: int | None) -> None:
            if steps and steps not in self.checkpoints.returns and (steps % interval == 0 or steps == goal):
                self._record(steps, backtester(bars, history, "simulator"), policy.get_weights())

        backtester.require_tradable(bars, history)
        check(rounds.start, goal=None if rounds else rounds.start)
        yield lambda progress: check(progress.steps, progress.goal)
        if self.checkpoints.best:
            policy.set_weights(self.checkpoints.best)

    def _record(self, steps: int, found: Each[Result], weights: list[np.ndarray]) -> None:
        score = float(np.mean([x.total_return for x in by_symbol(found).values()]))
        digest, returns, best = self.checkpoints
        better = score >= max(returns.values(), default=-np.inf)
        self.checkpoints = Checkpoints(digest, returns | {steps: score}, weights if better else best)


def history_for(bars: Instruments, training: Instruments) -> Instruments:
    """Return the training bars that precede the validation `bars`. Raise if the two overlap."""
    pairs = {symbol: (training[symbol], x) for symbol, x in bars.items() if len(x) and len(training.get(symbol, ()))}
    for earlier, later in pairs.values():
        if fraction := fraction_covered([DataFingerprint.of(earlier)], later[["close"]]):
            raise DataError(
                f"{fraction:.0%} of the validation bars are training bars too, so they cannot tell learning from "
                "memorising. Cut them off first: train, validation = split(train, 0.2)."
            )
    return {symbol: earlier for symbol, (earlier, later) in pairs.items() if earlier.index[-1] < later.index[0]}
