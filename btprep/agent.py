"""The agent joins a policy, a market and a learner."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from btprep.algorithms import PPO
from btprep.data import as_bars, bar_size
from btprep.data.fingerprint import fingerprint
from btprep.errors import BtprepWarning, ConfigError, DataError, RunError
from btprep.evaluation import Result
from btprep.evaluation.backtest import Backtester
from btprep.layers.scales import warn_of_bad_scales
from btprep.market import Market
from btprep.policies import RecurrentPolicy
from btprep.policies.sources import IndexedSource, require_columns
from btprep.runs import open_run, write_run
from btprep.training import checks, state, threads
from btprep.training.monitors import progress_bar, tensorboard_logs
from btprep.training.seeding import keras_seeded, redraw_initialisers
from btprep.training.trainer import Callback, Trainer
from btprep.workers import Workers

DEFAULT_STEPS = 300_000

Part = TypeVar("Part")


class Agent:
    """A policy that learns to trade a market. The same seed, settings and bars give the same weights."""

    def __init__(
        self,
        policy: RecurrentPolicy | None = None,
        market: Market | None = None,
        algorithm: PPO | None = None,
        workers: Workers | None = None,
        seed: int = 0,
    ) -> None:
        self._policy = _or_default("policy", policy, RecurrentPolicy)
        self._market = _or_default("market", market, Market)
        self._algorithm = _or_default("algorithm", algorithm, PPO)
        self._workers = _or_default("workers", workers, Workers)
        self._seed = _whole_number("seed", seed)
        checks.check_minibatches(self._algorithm, self._workers)
        threads.ask_for_threads(self._workers.tensorflow_threads)
        self._bar_size: pd.Timedelta | None = None
        self._trainer: Trainer | None = None
        self._backtester: Backtester | None = None

    # Compiled functions hold the parts, so the parts cannot be swapped. To change one, give the policy to a new Agent.
    policy = property(lambda self: self._policy)
    market = property(lambda self: self._market)
    algorithm = property(lambda self: self._algorithm)
    workers = property(lambda self: self._workers)
    seed = property(lambda self: self._seed)

    @property
    def steps(self) -> int:
        """The steps that it has trained for."""
        return self._trainer.position.steps if self._trainer else 0

    @property
    def learning_curve(self) -> pd.DataFrame:
        """A row of metrics for each round of training, indexed by the steps taken."""
        return pd.DataFrame(self._trainer.curve if self.steps and self._trainer else {"steps": []}).set_index("steps")

    def fit(
        self,
        bars: pd.DataFrame,
        steps: int = DEFAULT_STEPS,
        *,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
        logs: str | PathLike | None = None,
    ) -> "Agent":
        """Train for `steps` more steps, rounded up to whole rounds of `envs * unroll`.

        Each of `callbacks` is called with a `Progress` after every round, and `logs` is a folder for TensorBoard.
        After an error or Ctrl-C, the agent is as it was when its last whole round ended.
        """
        steps, bars = _whole_number("steps", steps), as_bars(bars)
        source = self._prepare_training(bars)
        trainer = self._trainer = self._trainer or self._new_trainer()
        with ExitStack() as stack:
            monitors = []
            if logs is not None:
                monitors.append(stack.enter_context(tensorboard_logs(Path(logs), self._policy)))
            if progress and steps:
                monitors.append(stack.enter_context(progress_bar(self.steps, self.steps + trainer.whole_rounds(steps))))
            trainer.train(source, fingerprint(bars), steps, [*monitors, *callbacks])
        return self

    def backtest(self, bars: pd.DataFrame, history: pd.DataFrame | None = None, *, engine: str = "simulator") -> Result:
        """Trade `bars` once, taking the most likely action at each close.

        `history` holds earlier bars, which warm up the features and are not traded. Without it, the first bars do.
        `engine` is "simulator", or "backtrader" to have a real Cerebro fill the orders and keep the account.
        """
        bars = as_bars(bars)
        if not len(bars):
            raise DataError("There are no bars to trade. Hold some out with split(bars, test=0.2).")
        self._meet(bars)
        self._backtester = self._backtester or Backtester(self._policy, self._market)
        return self._backtester(bars, None if history is None or not len(history) else as_bars(history), engine)

    def save(self, path: str | PathLike) -> None:
        """Write all that it needs to trade and to train on, to the folder `path`, in place of any earlier save."""
        if not self._policy.built:
            raise RunError("The agent has seen no bars, so it has no weights to save. Call fit first.")
        manifest = {
            "seed": self._seed,
            "market": self._market.model_dump(mode="json"),
            "algorithm": self._algorithm.model_dump(mode="json"),
            "workers": self._workers.model_dump(mode="json")
            | {"tensorflow_threads": self._workers.tensorflow_threads or threads.tensorflow_threads()},
            "bar_seconds": None if self._bar_size is None else self._bar_size.total_seconds(),
        }
        write_run(Path(path), self._policy, manifest, state.to_arrays(self._trainer) if self._trainer else {})

    def _meet(self, bars: pd.DataFrame) -> None:
        """Build the policy for the first bars that it sees, and check later ones against them."""
        if not self._policy.built:
            checks.check_weights_fit(self._policy)
            with keras_seeded(self._seed):
                redraw_initialisers(self._policy)
                self._policy.build_for(list(bars.columns), len(self._market.positions))
        checks.check_actions(self._policy, self._market)
        require_columns(self._policy, bars)
        if self._bar_size is not None and len(bars) > 2 and (size := bar_size(bars)) != self._bar_size:
            warnings.warn(
                f"The agent was trained on bars of {self._bar_size}, but these are {size} apart. "
                "Its periods count bars, so they now span other lengths of time.",
                BtprepWarning,
                stacklevel=3,
            )

    def _prepare_training(self, bars: pd.DataFrame) -> IndexedSource:
        self._meet(bars)
        checks.check_enough_bars(self._policy, self._algorithm, len(bars))
        checks.check_round_fits(self._policy, self._algorithm, self._workers, len(bars))
        threads.warn_of_other_threads(self._workers.tensorflow_threads)
        features = [stream.features for stream in self._policy.streams.values()]
        for each in features:
            each.adapt(bars)
        source = IndexedSource(self._policy, bars)
        for each in features:
            warn_of_bad_scales(each, bars)
        self._bar_size = bar_size(bars)
        return source

    def _new_trainer(self) -> Trainer:
        return Trainer(self._policy, self._market, self._algorithm, self._workers, self._seed)


def load(path: str | PathLike, custom_objects: Mapping[str, Any] | None = None) -> Agent:
    """The agent saved in the folder `path`. `custom_objects` maps names to any classes of your own in its policy."""
    with open_run(Path(path)) as run:
        saved = run.manifest
        workers = Workers(**saved["workers"])
        threads.ask_for_threads(workers.tensorflow_threads)
        with keras_seeded(saved["seed"]):
            policy = run.load_policy(custom_objects)
        agent = Agent(policy, Market(**saved["market"]), PPO(**saved["algorithm"]), workers, saved["seed"])
        if saved["bar_seconds"] is not None:
            agent._bar_size = pd.Timedelta(seconds=saved["bar_seconds"])
        if run.arrays:
            agent._trainer = agent._new_trainer()
            state.restore(agent._trainer, run.arrays)
    return agent


def _or_default(name: str, part: Part | None, kind: type[Part]) -> Part:
    if part is None:
        return kind()
    if not isinstance(part, kind):
        raise ConfigError(f"{name} must be made by btprep.{kind.__name__}(...), but it is {part!r}.")
    return part


def _whole_number(name: str, value: float) -> int:
    if not isinstance(value, int | float | np.number) or not value >= 0 or value % 1 != 0:
        raise ConfigError(f"{name} is {value!r}, but must be a whole number, 0 or more.")
    return int(value)
