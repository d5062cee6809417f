"""The agent: the public object that joins a policy, a market and a learner."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import gymnasium as gym
import numpy as np
import pandas as pd

from btprep._runtime.devices import ask_for_threads
from btprep._runtime.files import require_replaceable
from btprep.data.folds import walking_folds
from btprep.data.instruments import Bars, Instruments, all_times, as_instruments, for_each
from btprep.data.splitting import Date
from btprep.errors import ConfigError, RunError, warn
from btprep.evaluation import Audit, Result, overfitting
from btprep.evaluation.backtest import Each
from btprep.evaluation.explanation import Explanation, explain
from btprep.learning import environments
from btprep.learning.agent_state import AgentState
from btprep.learning.algorithm import Algorithm
from btprep.learning.direct.held_out import HeldOut
from btprep.learning.preparation import AgentSpec, default_algorithm, whole_number
from btprep.learning.readout import Readout, read_out
from btprep.learning.trainer import Callback
from btprep.learning.walking import Walk
from btprep.learning.workers.pool import Workers
from btprep.learning.workers.vector_env import MakeEnv
from btprep.live.export import export
from btprep.live.onnx.file import ONNX_EXPORT, is_onnx, needing_the_extra
from btprep.live.step import CompiledModel
from btprep.live.trader import Trader
from btprep.market import Market
from btprep.storage.runs import read_run, write_run
from btprep.strategies.model import StrategyModel, as_strategy
from btprep.strategies.policies.heads import AimHead

if TYPE_CHECKING:
    from btprep.evaluation.reports import Page
    from btprep.profiling import Profile


class Agent:
    """Trains, backtests and runs a strategy in a market. The same seed, settings and bars give the same weights.

    Its parts cannot be swapped once it is made. To change one, give its policy to a new Agent.

    Args:
        policy: what chooses the position: a `Policy`, which learns by acting, or a `Rule`, `Strategy`, `Forecaster` or
            `Ensemble`. The default is `SparsePolicy()` for `Direct`, and `RecurrentPolicy()` for the other learners.
        market: the rules and costs of trading. The default is `Market()`.
        algorithm: how a `Policy` learns: `Direct`, `PPO`, `VTrace`, `DQN` or your own `Algorithm`. The default is
            `Direct()`. It is `PPO()` in an environment, with `workers`, with a reward other than the log return, and
            for a policy that another learner has built.
        workers: how many environments and threads it trains with. The default is `Workers()`.
        seed: decides the first weights and every random choice in training.

    Example:
        agent = bp.Agent(market=bp.Market(fee=0.0001), seed=0).fit(train)
        print(agent.backtest(test, history=train).verdict())
    """

    def __init__(
        self,
        policy: StrategyModel | None = None,
        market: Market | None = None,
        algorithm: Algorithm | None = None,
        workers: Workers | None = None,
        seed: int = 0,
    ) -> None:
        given = {"policy": policy, "market": market, "algorithm": algorithm}
        algorithm = default_algorithm(policy, market, workers) if algorithm is None else algorithm
        spec = AgentSpec(
            algorithm.default_policy() if policy is None and isinstance(algorithm, Algorithm) else policy,
            Market() if market is None else market,
            algorithm,
            Workers() if workers is None else workers,
            seed,
        ).checked()
        ask_for_threads(spec.workers.tensorflow_threads)
        self._state = AgentState(spec, left_out=[name for name, part in given.items() if part is None])
        self._walk: Walk | None = None  # a walk-forward that was interrupted, and can resume

    @property
    def policy(self) -> StrategyModel:
        """What chooses the position, as a Keras model with the present weights."""
        return self._state.spec.policy

    @property
    def market(self) -> Market:
        """The rules and costs that it trades under."""
        return self._state.spec.market

    @property
    def algorithm(self) -> Algorithm:
        """The learner and its settings. A rule, a forecaster and an ensemble do not use it."""
        return self._state.spec.algorithm

    @property
    def workers(self) -> Workers:
        """The settings of the environments and threads that it trains with."""
        return self._state.spec.workers

    @property
    def seed(self) -> int:
        """The seed of its first weights and of its training."""
        return self._state.spec.seed

    @property
    def steps(self) -> int:
        """The steps that it has trained for, over all calls of `fit`."""
        return self._state.steps

    @property
    def learning_curve(self) -> pd.DataFrame:
        """A row of metrics for each round of training, indexed by the steps taken."""
        return pd.DataFrame(self._state.curve if self.steps else {"steps": []}).set_index("steps")

    @property
    def validation_curve(self) -> pd.Series:
        """The return on the validation bars at each check, indexed by the steps taken."""
        returns = self._state.validation.checkpoints.returns
        return pd.Series(returns, dtype=float, name="validation_return").rename_axis("steps")

    @property
    def held_out(self) -> HeldOut | None:
        """How `Direct` did on the blocks that it held out, and whether it stays flat. None for any other learner."""
        return self._state.held_out

    def trade_anyway(self) -> "Agent":
        """Trade what `Direct` learnt, though its held-out profit could be luck. More training decides afresh.

        Returns:
            This agent.
        """
        if not isinstance(getattr(self.policy, "head", None), AimHead):
            raise RunError("Only an agent that Direct has trained can stay flat, so there is nothing to override.")
        self.policy.head.flat.assign(0.0)
        return self

    def fit(
        self,
        bars: Bars | MakeEnv,
        steps: int | None = None,
        *,
        validation: Bars | None = None,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
        logs: str | PathLike | None = None,
    ) -> "Agent":
        """Train on some bars, going on from the present weights.

        After an error or Ctrl-C, the agent is as it was when its last whole round ended.

        A `Forecaster` trains for its own epochs unless `steps` is 0, and an `Ensemble` trains each of its members.
        Those have no rounds, so they call no callback and write no logs.

        Args:
            bars: a DataFrame of bars, `{symbol: DataFrame}`, or a function that makes a Gymnasium environment.
            steps: how many more decisions to learn from, rounded up to whole rounds of `envs * unroll`. The default is
                300,000. `Direct` stops by itself, so for it this is a cap, and by default there is none.
            validation: later bars, which are backtested now and then. It ends with the weights that did best on them.
            callbacks: functions that are each called with a `Progress` after every round.
            progress: whether to show a progress bar on standard error.
            logs: a folder to write TensorBoard's events to.

        Returns:
            This agent.

        Example:
            bp.Agent(algorithm=bp.PPO()).fit(train, 5_000, callbacks=[lambda progress: print(progress.steps)])
        """
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise ConfigError(f"callbacks must be a list of functions, but it is {callbacks!r}.")
        if environments.is_environment(bars):
            self._state.default_to_ppo()
        self._walk = None
        self._state.fit(bars, steps, validation=validation, progress=progress, callbacks=callbacks, logs=logs)
        return self

    @overload
    def walk_forward(self, bars: Instruments, start: Date | None = ..., **options: Any) -> Each[Result]: ...
    @overload
    def walk_forward(self, bars: pd.DataFrame, start: Date | None = ..., **options: Any) -> Result: ...
    def walk_forward(  # type: ignore[misc]
        self,
        bars: Bars,
        start: Date | None = None,
        *,
        every: int | str = "1Y",
        window: int | str | None = None,
        steps: int | None = None,
        progress: bool = True,
    ) -> Each[Result]:
        """Fit on the past, trade the next period, and repeat, with one account that runs through every refit.

        An agent that has already learnt from bars after `start` first forgets its training. It ends with its last fit.
        After Ctrl-C, the same call goes on from the fit that was stopped.

        Args:
            bars: all the bars, to learn from and to trade.
            start: the date of the first bar to trade. The default is after `window`, or else half way.
            every: how long each fit trades: a duration such as "2Y" or "3M", or a number of bars.
            window: how much of the past each fit is given, in the same form. The default is all of it.
            steps: for each fit, as `fit` takes them.
            progress: whether to show a progress bar on standard error.

        Returns:
            A `Result`, or one by symbol as from `backtest`. Its `fits` has a row for each fit.

        Example:
            result = bp.Agent().walk_forward(bars, every=len(bars) // 4)
            print(result.fits, result.verdict(), sep="\\n")
        """
        instruments = as_instruments(bars)
        folds = walking_folds(all_times(instruments.values()), start, every, window)
        if not (self._walk and self._walk.is_of(instruments, folds)):
            self._state.forget_from(folds[0].test.first)
            self._walk = Walk(self._state, instruments, folds)
        result = self._walk.run(steps, progress)
        self._walk = None
        return result

    def play(self, env: gym.Env | MakeEnv, episodes: int = 10, *, seed: int = 0) -> np.ndarray:
        """Play whole episodes of a Gymnasium environment, taking the most likely action at each step.

        Args:
            env: an environment, or a function that makes one.
            episodes: how many to play.
            seed: episode n is reset with `seed + n`.

        Returns:
            The total reward of each episode.
        """
        self._state.default_to_ppo()
        first = whole_number("seed", seed)
        seeds = range(first, first + whole_number("episodes", episodes))
        with nullcontext(env) if isinstance(env, gym.Env) else environments.open_env(env) as made:
            return environments.play(self.policy, self._state.meet_env(made), made, seeds)

    @overload
    def backtest(self, bars: Instruments, history: Bars | None = ..., *, engine: str = ...) -> Each[Result]: ...
    @overload
    def backtest(self, bars: pd.DataFrame, history: Bars | None = ..., *, engine: str = ...) -> Result: ...
    def backtest(self, bars: Bars, history: Bars | None = None, *, engine: str = "simulator") -> Each[Result]:
        """Trade some bars once, taking the most likely action at each close.

        Args:
            bars: the bars to trade: a DataFrame, or `{symbol: DataFrame}`.
            history: earlier bars, which warm up the features and are not traded. Without any, the first of `bars` do.
            engine: "simulator", or "backtrader" to have a real Cerebro fill the orders and keep the account.

        Returns:
            A `Result`. Several instruments give `{symbol: Result}`, unless the market holds them as a portfolio or a
            pair.

        Example:
            result = agent.backtest(test, history=train)
            print(result.statistics(), result.verdict(), sep="\\n")
        """
        bars = self._state.meet(bars)
        advised = partial(overfitting.with_advice, curve=self._state.curve)
        return for_each(advised, self._state.backtester(bars, history, engine))

    @overload
    def audit(self, bars: Instruments, history: Bars | None = ...) -> Each[Audit]: ...
    @overload
    def audit(self, bars: pd.DataFrame, history: Bars | None = ...) -> Audit: ...
    def audit(self, bars: Bars, history: Bars | None = None) -> Each[Audit]:
        """Run a backtest through both the simulator and backtrader, and compare the two bar by bar.

        Args:
            bars: the bars to trade.
            history: earlier bars, which only warm up the features.

        Returns:
            An `Audit`, or one by symbol where `backtest` gives a result by symbol.
        """
        bars = self._state.meet(bars)
        return self._state.backtester.audit(bars, history)

    @overload
    def read_out(self, bars: Instruments, history: Bars | None = ...) -> Each[Readout]: ...
    @overload
    def read_out(self, bars: pd.DataFrame, history: Bars | None = ...) -> Readout: ...
    def read_out(self, bars: Bars, history: Bars | None = None) -> Each[Readout]:
        """Record the features, encodings, probabilities and values behind each decision that a `Policy` makes.

        Args:
            bars: the bars to trade.
            history: earlier bars, which only warm up the features.

        Returns:
            A `Readout`, or one by symbol where `backtest` gives a result by symbol.
        """
        self._state.require_policy("read_out")
        bars = self._state.meet(bars)
        backtester = self._state.backtester
        return backtester.for_each_account(bars, history, partial(read_out, self._state.strategy, backtester))

    def explain(self, bars: Bars, history: Bars | None = None, *, repeats: int = 3) -> Explanation:
        """Measure how much a backtest's Sharpe ratio depends on each feature, by shuffling one at a time.

        Args:
            bars: the bars to trade.
            history: earlier bars, which only warm up the features.
            repeats: how many times each feature is shuffled in blocks of time, with a backtest for each.

        Returns:
            An `Explanation`, with each feature's importance and how the position answers to it.

        Example:
            print(agent.explain(test, history=train).importance)
        """
        if not whole_number("repeats", repeats):
            raise ConfigError("repeats is 0, but each feature must be shuffled at least once. Try 3.")
        bars = self._state.meet(bars)
        if self.held_out and self.held_out.flat:
            warn("The agent stays flat, so no feature changes its result. Call agent.trade_anyway() first.")
        return explain(self._state.backtester, bars, history, int(repeats))

    def report(
        self, bars: Bars, history: Bars | None = None, *, baselines: Mapping[str, Each[Result]] | None = None
    ) -> "Page":
        """Backtest some bars, and make one HTML page of the verdict, the statistics and the charts.

        Args:
            bars: the bars to trade.
            history: earlier bars, which only warm up the features.
            baselines: other strategies' backtests of the same bars, by name, to set beside this one.

        Returns:
            The page, which shows in a notebook, and has `save(path)` and `html`.

        Example:
            agent.report(test, history=train).save("report.html")
        """
        return self._report(self.backtest(bars, history), bars, history, baselines=baselines)

    def profile(self, bars: Any, **options: Any) -> "Profile":
        """Measure the time and peak memory of each stage of training. It trains copies, so the agent stays as it is.

        Args:
            bars: what `fit` takes, or price files to read.
            **options: `rounds` is how many rounds to time, 16 by default. `window`, `episode_bars` and `threads` are
                lists of values to scan, each of which gets a profile of its own. `progress=False` keeps it quiet.

        Returns:
            A `Profile`, to print or plot.
        """
        from btprep.profiling.profiler import ProfileOptions, profile

        self._state.require_policy("profile")
        if environments.is_environment(bars):
            self._state.default_to_ppo()
        return profile(self._state.spec, bars, ProfileOptions(**options))

    def live(
        self,
        state: str | PathLike | None = None,
        *,
        symbols: Sequence[str] | None = None,
        take_over: Trader | str | PathLike | None = None,
        journal: str | PathLike | None = None,
        all_closed: bool = False,
    ) -> Trader:
        """Make a trader, which takes one bar at a time and gives the position and the order for each.

        Args:
            state: a file that one of this agent's traders saved, to go on from.
            symbols: which of several instruments to trade. The default is the market's, or else those of its first
                bars.
            take_over: any agent's trader or saved state, whose account goes on under this agent.
            journal: a file to add each bar, decision and order to.
            all_closed: true if the feed never sends a bar that is still forming.

        Returns:
            A `Trader`, with the weights that the agent has now.

        Example:
            trader = agent.live().warm_up(train)
            print(trader.step(test.iloc[0]), trader.order)
        """
        model = self._trading_model()
        return Trader(model, state, symbols=symbols, take_over=take_over, journal=journal, all_closed=all_closed)

    def export(
        self,
        path: str | PathLike,
        *,
        symbols: Sequence[str] | None = None,
        overwrite: bool = False,
        check_on: Bars | None = None,
        all_inputs: bool = False,
    ) -> None:
        """Write one model, from raw bars to an order, which runs without btprep: an ONNX file or a SavedModel.

        An ONNX file is written only if it decides as the agent does on some bars. It needs the extra `onnx`.

        Args:
            path: a file whose name ends in ".onnx", or a folder for a TensorFlow SavedModel.
            symbols: which of several instruments it trades. The default is those of training, or any one instrument
                if each is traded alone.
            overwrite: whether to replace a model that btprep did not write.
            check_on: the bars to check an ONNX file on. The default is made-up bars.
            all_inputs: whether an ONNX file requires its optional inputs too, as Node.js needs for a real account.

        Example:
            agent.export("model.onnx")
        """
        self._export(Path(path), symbols, overwrite, check_on, all_inputs)

    def summary(self, bars: Bars | None = None) -> None:
        """Print the policy's stages, with their shapes, weights and warm-up.

        Args:
            bars: some bars to work the shapes out from. They are needed only if the agent has seen none.
        """
        if bars is not None:
            self._state.meet(bars)
        self.policy.summary()

    def save(self, path: str | PathLike, *, overwrite: bool = False) -> None:
        """Write all that it needs to trade and to train on, for `load`. A crash leaves the earlier save whole.

        Args:
            path: the run's folder. A run there is replaced only if this agent wrote it or was loaded from it.
            overwrite: whether to replace another agent's run.
        """
        if not self.policy.built:
            raise RunError("The agent has seen no bars, so it has no weights to save. Call fit first.")
        write_run(Path(path), self._state, overwrite=overwrite)

    def _trading_model(self) -> CompiledModel:
        """Compile the live step, with the weights that the policy has now."""
        return CompiledModel(*self._state.tradable(), in_market=lambda market: as_strategy(self.policy, market))

    def _export(
        self,
        path: Path,
        symbols: Sequence[str] | None,
        overwrite: bool | None,
        check_on: Bars | None,
        all_inputs: bool,
        reading: Mapping[str, Any] = {},
    ) -> None:
        """Export as `export` does. An ONNX file keeps the options for `reading` bars, for `btprep predict`."""
        if not is_onnx(path):
            if check_on is not None or all_inputs:
                raise ConfigError(f"check_on and all_inputs are for an ONNX file, but {path} does not end in .onnx.")
            export(*self._state.tradable(), path, symbols, overwrite)
            return
        with needing_the_extra():
            from btprep.live.onnx.export import OnnxExport
        require_replaceable(path, ONNX_EXPORT, overwrite=overwrite)
        OnnxExport(*self._state.tradable(), symbols).write(path, overwrite, check_on, all_inputs, reading)

    def _report(self, found: Each[Result], bars: Bars, history: Bars | None, **heading: Any) -> "Page":
        """Make the page for the results that a backtest of these bars `found`."""
        from btprep.evaluation.reports.agents import Subject, page_of  # Matplotlib loads only when asked for
        from btprep.evaluation.reports.sections import changes

        facts, learns = {"Policy": str(self.policy)}, self.policy._needs_learner
        if learns:
            learner = f"{type(self.algorithm).__name__}, {changes(self.algorithm, always=set()) or 'as by default'}"
            facts |= {"Learner": learner, "Training": f"{self.steps:,} steps, seed {self.seed}"}
            facts |= {"Held out": str(self.held_out or "")}
        subject = Subject(self._state.backtester, self.learning_curve, self.validation_curve, learns, facts)
        return page_of(subject, found, bars, history, **heading)


def load(path: str | PathLike, custom_objects: Mapping[str, Any] | None = None) -> Agent:
    """Open a run that `Agent.save` or `btprep train` wrote, in this release or an earlier one.

    Args:
        path: the run's folder.
        custom_objects: any classes or functions of your own in it, by name. A run holds no code.

    Returns:
        The `Agent`, ready to backtest, to trade or to train on.

    Raises:
        RunError: if the folder holds no run that can be loaded.

    Example:
        agent.save("runs/first")
        print(bp.load("runs/first").backtest(test, history=train))
    """
    state = read_run(Path(path), custom_objects or {})
    agent = Agent(*state.spec)
    agent._state = state
    return agent
