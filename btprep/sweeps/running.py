"""A sweep from start to end: plan it, run the trials that its folder lacks, and judge them."""

import dataclasses
import hashlib
import json
import queue
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from btprep._runtime.interrupts import POLL_SECONDS, uninterrupted
from btprep._runtime.locks import one_writer
from btprep._runtime.progress import count_jobs
from btprep._runtime.settings import Count, Settings
from btprep.data.folds import Folds
from btprep.data.instruments import Bars, as_instruments, count_bars
from btprep.data.splitting import split
from btprep.errors import ConfigError, DataError, warn
from btprep.evaluation.verdict import MAX_TRIALS
from btprep.sweeps import user_code
from btprep.sweeps.folder import PLAN, REPORT, SUMMARY, SweepFolder, TrialFiles, TrialRecord, TrialResult
from btprep.sweeps.plans import AgentFactory, Plan, Trial, describe_setting, make_plan
from btprep.sweeps.pools import LOCAL, LocalPool, Pool, default_jobs, ray_pool, require_ray
from btprep.sweeps.trials import (
    DryRunFailure,
    SharedInputs,
    TrialSpec,
    capture_warnings,
    dry_run,
    error_line,
    run_trial,
)

if TYPE_CHECKING:
    from btprep.agent import Agent
    from btprep.sweeps.result import Sweep


class _Options(Settings, title="A sweep"):
    """The plain arguments of `sweep`, checked."""

    draws: Count | None
    jobs: Annotated[Count, Field(le=1024)] | None
    ray: Annotated[bool, Field(strict=True)] | Annotated[str, Field(min_length=1)]
    keep_agents: Annotated[bool, Field(strict=True)]
    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None


def sweep(
    bars: Bars,
    agent: "Callable[..., Agent] | str | PathLike | AgentFactory | None" = None,
    settings: Mapping[str, Any] | None = None,
    *,
    draws: int | None = None,
    folds: Folds | int = 5,
    seeds: int | Sequence[int] | None = None,
    steps: int | None = None,
    trials: int | None = None,
    out: str | PathLike | None = None,
    keep_agents: bool = False,
    jobs: int | None = None,
    ray: bool | str = False,
    progress: bool = True,
) -> "Sweep":
    """Train an agent for each fold, seed and setting, choose settings on validation bars, and judge the test bars.

    Args:
        bars: a DataFrame of bars, or a dict of them by symbol.
        agent: a function that takes `seed` and each setting by name and returns an `Agent`, or a config file. Any
            `test` bars that the config sets are left out of the sweep.
        settings: for each of the function's arguments, or for config keys such as "algorithm.entropy", a list of
            values or a range such as {"low": 1e-4, "high": 1e-2, "log": True}. "steps" may be among them, and so may
            the names that a config's rule has in braces, as in "sign(close - sma(close, {period}))".
        draws: try this many combinations at random, in place of them all.
        folds: how to walk forward, or just how many times.
        seeds: how many, or which. The default is 3, or 1 for a config's rule, which has no randomness.
        steps: how long each trial trains. The default is the config's.
        trials: how many settings have been tried on these bars in all, with those of earlier sweeps. The verdict allows
            for them. The default is this sweep's count.
        out: the sweep's folder, from which it resumes. The default is one in runs/ that is named for this sweep.
        keep_agents: save every trial's agent in that folder, for the result's `agent` and `ensemble`.
        jobs: the trials that run at once on this machine. The default is one for each core.
        ray: True to start Ray on this machine, or the address of a cluster to join.
        progress: whether to show progress on standard error.

    Returns:
        A `Sweep`, with the verdict, the out-of-sample curves, and tables of the folds, seeds, settings and trials.

    Example:
        def crossover(seed, fast):
            return bp.Agent(bp.Rule(f"sign(ema(close, {fast}) - ema(close, 48))"), seed=seed)

        print(bp.sweep(bars, crossover, {"fast": [8, 12]}, folds=2, seeds=1, jobs=1).verdict)
    """
    options = _Options(draws=draws, jobs=jobs, ray=ray, keep_agents=keep_agents, trials=trials)
    if ray:
        require_ray()
    factory = AgentFactory.of(agent)
    test = factory.config.test if "test" in factory.config.model_fields_set else 0
    if steps is not None:
        factory = dataclasses.replace(factory, config=factory.configure({"steps": steps}, factory.config.seed))
    folds = folds if isinstance(folds, Folds) else Folds(folds)

    def planned(bars: Bars) -> tuple[Plan, Path]:
        plan = make_plan(as_instruments(bars), factory, {} if settings is None else settings, draws, folds, seeds)
        return plan, _default_folder(plan) if out is None else Path(out).expanduser()

    plan, path = planned(bars)
    as_released = _was_begun_by_0_2_0(path)  # which swept all the bars, in a market with other defaults
    if test and not as_released:  # a choice made on the test bars would spoil the final test
        plan, path = planned(split(bars, test)[0])
    if (tried := options.trials or len(plan.settings)) < len(plan.settings):
        raise ConfigError(f"trials is {tried}, but this sweep alone has {len(plan.settings):,} settings. Count them.")

    with one_writer(path, "sweep"):
        folder = SweepFolder(path, plan.identity)
        count = len(plan.trials)
        if unfinished := [trial for trial in plan.trials if not folder.has_finished(trial, with_agent=keep_agents)]:
            bar = count_jobs("trials", count - len(unfinished), count, shown=progress)
            with _open_pool(plan, options, as_released) as pool, bar as advance:
                runner = TrialRunner(plan, folder, pool, keep_agents)
                if not folder.begun:
                    runner.dry_run()
                    folder.begin()  # only now, so that a mistake leaves no folder behind
                runner.run(unfinished, advance)
        return _conclude(plan, folder, tried)


class TrialRunner:
    """Submits a plan's trials to a pool, and saves each result in the sweep's folder as it arrives."""

    def __init__(self, plan: Plan, folder: SweepFolder, pool: Pool, keep_agents: bool) -> None:
        self._plan, self._folder, self._pool, self._keep_agents = plan, folder, pool, keep_agents
        self._running: dict[Future, Trial] = {}
        self._completed: queue.SimpleQueue[Future] = queue.SimpleQueue()
        self._warned: set[str] = set()

    def dry_run(self) -> None:
        """Build each setting's agent for the fold with the fewest bars, so that a mistake stops the sweep at once.

        An error that is not btprep's own is left for the trials to record, unless every setting has one.
        """
        plan = self._plan
        for seed in dict.fromkeys([plan.seeds[-1], plan.seeds[0]]):  # the last shows if the seed is ignored
            if len(failures := self._dry_run_with(seed)) < len(plan.settings):
                return
        raise ConfigError(f"No agent could be made, so nothing was trained. {failures[0].traceback.strip()}")

    def run(self, trials: Collection[Trial], advance: Callable[[str], None]) -> None:
        """Run the trials. `advance` is called as each ends, with a remark on those that have failed."""
        waiting, failures = set(trials), 0
        try:
            for trial in sorted(trials, key=lambda x: (x.setting, x.seed)):  # neighbours reuse compiled graphs
                if not self._plan.warm_start or trial._replace(fold=trial.fold - 1) not in waiting:
                    self._start(trial)
            for trial, future in self._as_completed():
                self._save(trial, future)
                failures += self._folder.record(trial).error is not None
                advance(f", {failures:,} failed" if failures else "")
                if self._plan.warm_start and (following := trial._replace(fold=trial.fold + 1)) in waiting:
                    self._start(following)
        except KeyboardInterrupt:
            with uninterrupted():
                for future, trial in self._running.items():
                    if future.done() and not future.exception():
                        self._save(trial, future)
            raise

    def _dry_run_with(self, seed: int) -> list[DryRunFailure]:
        plan, failures = self._plan, []
        sizes = [count_bars(fold.train.cut(plan.bars)) for fold in plan.folds]
        for setting in range(len(plan.settings)):
            self._submit(Trial(sizes.index(min(sizes)), seed, setting), dry_run)
        for trial, future in self._as_completed():
            error = future.exception()
            if failure := DryRunFailure(None, str(error)) if error else self._value_of(future):
                self._raise_user_error(trial, failure)
                failures.append(failure)
        return failures

    def _start(self, trial: Trial) -> None:
        """Submit a trial, with the previous fold's weights if the sweep warm-starts."""
        plan = self._plan
        inherits, previous = plan.warm_start and trial.fold > 0, trial._replace(fold=trial.fold - 1)
        if inherits and self._folder.record(previous).weights is None:
            refused: Future = Future()
            refused.set_exception(ConfigError(f"It starts from the weights of fold {trial.fold - 1}, which failed."))
            self._watch(trial, refused)
        else:
            start = self._folder.weights(previous) if inherits else []
            keeps_weights = plan.warm_start and trial.fold + 1 < len(plan.folds)
            self._submit(trial, run_trial, start, keeps_weights, self._keep_agents)

    def _submit(self, trial: Trial, work: Callable[..., Any], *args: Any) -> None:
        task = TrialSpec(self._plan.folds[trial.fold], trial.seed, self._plan.settings[trial.setting])
        self._watch(trial, self._pool.submit(capture_warnings, work, task, *args))

    def _watch(self, trial: Trial, future: Future) -> None:
        self._running[future] = trial
        future.add_done_callback(self._completed.put)

    def _as_completed(self) -> Iterator[tuple[Trial, Future]]:
        """Yield trials as they end. Each counts as running until the caller has dealt with it."""
        while self._running:
            with suppress(queue.Empty):
                future = self._completed.get(timeout=POLL_SECONDS)
                yield self._running[future], future
                del self._running[future]

    def _save(self, trial: Trial, future: Future) -> None:
        if error := future.exception():
            self._folder.keep(trial, TrialFiles(TrialResult(TrialRecord(error=error_line(error))).to_bytes()))
        else:
            self._folder.keep(trial, self._value_of(future))

    def _value_of(self, future: Future) -> Any:
        """Return a task's result, and give those of its warnings that are new."""
        value, messages = future.result()
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warn(message)
        return value

    def _raise_user_error(self, trial: Trial, failure: DryRunFailure) -> None:
        if mistake := failure.mistake:
            setting = describe_setting(self._plan.settings[trial.setting])
            in_fold = f" in fold {trial.fold}" if isinstance(mistake, DataError) else ""
            with_setting = f" with {setting}" if setting else ""
            raise type(mistake)(f"The sweep cannot train{in_fold}{with_setting}. {mistake}")


def _default_folder(plan: Plan) -> Path:
    """Name a folder after the plan, so that the same sweep resumes from it."""
    return Path("runs", f"sweep-{hashlib.sha256(json.dumps(plan.identity).encode()).hexdigest()[:10]}")


def _was_begun_by_0_2_0(path: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):  # `SweepFolder` explains a damaged one
        return bool(json.loads((path / PLAN).read_bytes())["format"] <= 2)
    return False


def _open_pool(plan: Plan, options: _Options, as_released: bool) -> AbstractContextManager[Pool]:
    shared = SharedInputs(plan.bars, user_code.pack(plan.factory, with_modules=bool(options.ray)), as_released)
    jobs = options.jobs or default_jobs()
    if options.ray:
        return ray_pool(shared, options.ray if isinstance(options.ray, str) else LOCAL, jobs)
    return LocalPool(shared, jobs)


def _conclude(plan: Plan, folder: SweepFolder, tried: int) -> "Sweep":
    """Judge the trials, write the summary and the report, and warn of any failures."""
    from btprep.sweeps.result import Sweep  # it loads Matplotlib, which the workers must not wait for

    result = Sweep(plan, folder, tried)
    folder.write_json(SUMMARY, result.summary())
    result.report().save(folder.path / REPORT)
    if failures := result.describe_failures():
        warn(failures)
    return result
