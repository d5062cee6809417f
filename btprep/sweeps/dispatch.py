"""Handing trials to a pool, and keeping each outcome as it arrives."""

import queue
import warnings
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from btprep.data.aligning import count_bars
from btprep.errors import BtprepWarning, ConfigError, DataError
from btprep.sweeps.folder import SweepFolder
from btprep.sweeps.grid import in_words
from btprep.sweeps.interrupts import uninterrupted
from btprep.sweeps.outcomes import Outcome, Record
from btprep.sweeps.plans import Plan, Trial
from btprep.sweeps.pools import Pool
from btprep.sweeps.trials import Fault, Task, in_a_line, rehearse, run_trial, with_warnings
from btprep.waiting import POLL_SECONDS


class Dispatcher:
    def __init__(self, plan: Plan, folder: SweepFolder, pool: Pool) -> None:
        self._plan, self._folder, self._pool = plan, folder, pool
        self._running: dict[Future, Trial] = {}
        self._arrivals: queue.SimpleQueue[Future] = queue.SimpleQueue()
        self._warned: set[str] = set()

    def rehearse(self) -> None:
        """Build each setting's agent for the fold with the fewest bars, so that a mistake stops the sweep at once.

        Any other error is left for the trials to record, unless nothing that is tried is free of one.
        """
        plan = self._plan
        for seed in dict.fromkeys([plan.seeds[-1], plan.seeds[0]]):  # the last shows if the seed is ignored
            if len(faults := self._rehearse_with(seed)) < len(plan.settings):
                return
        raise ConfigError(f"No agent could be made, so nothing was trained. {faults[0].traceback.strip()}")

    def run(self, trials: Collection[Trial], advance: Callable[[bool], None]) -> None:
        """`advance` is told of each trial that ends, and whether it failed."""
        waiting = set(trials)
        try:
            for trial in sorted(trials, key=lambda x: (x.setting, x.seed)):  # neighbours share their compiled graphs
                if not self._plan.warm_start or trial._replace(fold=trial.fold - 1) not in waiting:
                    self._start(trial)
            for trial, future in self._as_they_end():
                self._keep(trial, future)
                advance(self._folder.record(trial).error is not None)
                if self._plan.warm_start and (following := trial._replace(fold=trial.fold + 1)) in waiting:
                    self._start(following)
        except KeyboardInterrupt:
            with uninterrupted():
                for future, trial in self._running.items():
                    if future.done() and not future.exception():
                        self._keep(trial, future)
            raise

    def _rehearse_with(self, seed: int) -> list[Fault]:
        plan, faults = self._plan, []
        sizes = [count_bars(fold.train.cut(plan.bars)) for fold in plan.folds]
        for setting in range(len(plan.settings)):
            self._submit(Trial(sizes.index(min(sizes)), seed, setting), rehearse)
        for trial, future in self._as_they_end():
            error = future.exception()
            if fault := Fault(None, str(error)) if error else self._value_of(future):
                self._raise_any_mistake(trial, fault)
                faults.append(fault)
        return faults

    def _start(self, trial: Trial) -> None:
        plan = self._plan
        inherits = plan.warm_start and trial.fold > 0
        start = self._folder.weights(trial._replace(fold=trial.fold - 1)) if inherits else []
        if inherits and not start:
            refused: Future = Future()
            refused.set_exception(ConfigError(f"It starts from the weights of fold {trial.fold - 1}, which failed."))
            self._watch(trial, refused)
        else:
            self._submit(trial, run_trial, start, plan.warm_start and trial.fold + 1 < len(plan.folds))

    def _submit(self, trial: Trial, work: Callable[..., Any], *args: Any) -> None:
        task = Task(self._plan.folds[trial.fold], trial.seed, self._plan.settings[trial.setting])
        self._watch(trial, self._pool.submit(with_warnings, work, task, *args))

    def _watch(self, trial: Trial, future: Future) -> None:
        self._running[future] = trial
        future.add_done_callback(self._arrivals.put)

    def _as_they_end(self) -> Iterator[tuple[Trial, Future]]:
        """A trial counts as running until it has been dealt with."""
        while self._running:
            with suppress(queue.Empty):
                future = self._arrivals.get(timeout=POLL_SECONDS)
                yield self._running[future], future
                del self._running[future]

    def _keep(self, trial: Trial, future: Future) -> None:
        if error := future.exception():
            self._folder.keep(trial, Outcome(Record(error=in_a_line(error))).to_bytes())
        else:
            self._folder.keep(trial, self._value_of(future))

    def _value_of(self, future: Future) -> Any:
        value, messages = future.result()
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, BtprepWarning, stacklevel=2)
        return value

    def _raise_any_mistake(self, trial: Trial, fault: Fault) -> None:
        if mistake := fault.mistake:
            setting = in_words(self._plan.settings[trial.setting])
            in_fold = f" in fold {trial.fold}" if isinstance(mistake, DataError) else ""
            with_setting = f" with {setting}" if setting else ""
            raise type(mistake)(f"The sweep cannot train{in_fold}{with_setting}. {mistake}")
