"""An agent that needs no TensorFlow, and a pool that needs no process."""

from concurrent.futures import Future
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pandas as pd

import btprep as bp
from btprep._runtime.settings import DEFAULT_STEPS
from btprep.errors import DataError
from tests.evaluation.strategies import trade

BARS = bp.synthetic.autocorrelated(400, correlation=0.6, volatility=0.01, seed=2)


class Follower:
    """It holds `sign` times the direction of the last `lag` bars, and stays out at random, by its seed.

    Its weights are the number of bars that it has trained on, and the sum of their closes.
    """

    workers = SimpleNamespace(tensorflow_threads=None)

    def __init__(self, seed, sign=1, lag=1):
        self.seed, self.sign, self.lag, self.steps, self.weights = seed, sign, lag, 0, np.zeros(2)

    policy = _state = property(lambda self: self)

    def start_afresh(self):
        pass

    def get_weights(self):
        return [self.weights]

    def set_weights(self, weights):
        (self.weights,) = weights

    def fit(self, bars, steps, progress, validation=None):
        closes = pd.concat(bars.values())["close"]
        if len(closes) <= self.lag:
            raise DataError(f"Training needs {self.lag + 1} bars.")
        if steps := DEFAULT_STEPS if steps is None else steps:
            self.steps, self.weights = self.steps + steps, self.weights + np.array([len(closes), closes.sum()])
        return self

    def backtest(self, bars, history):
        results = {symbol: self.trade(frame, history[symbol]) for symbol, frame in bars.items() if len(frame)}
        return results.get("", results)

    def trade(self, bars, history):
        closes = np.r_[np.full(self.lag, bars["close"].iloc[0]), history["close"], bars["close"]]
        moves = (closes[self.lag :] - closes[: -self.lag])[-len(bars) :]
        active = np.random.default_rng(self.seed).random(len(bars)) < 0.8
        return trade(bars, self.sign * np.sign(moves) * active)


class InlinePool(nullcontext):
    """Runs each task as it is given."""

    def __init__(self, shared, jobs):
        super().__init__(self)
        self._shared = shared

    def submit(self, task, *args):
        future = Future()
        future.set_result(task(self._shared, *args))
        return future
