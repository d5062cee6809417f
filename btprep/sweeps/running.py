"""A sweep from start to end: plan it, run the trials that its folder lacks, and judge them."""

import dataclasses
import hashlib
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from btprep.data.aligning import Bars, as_instruments
from btprep.errors import BtprepWarning
from btprep.settings import Count, Settings
from btprep.sweeps import own_code
from btprep.sweeps.cluster import LOCAL, ray_pool, require_ray
from btprep.sweeps.dispatch import Dispatcher
from btprep.sweeps.folder import REPORT, SUMMARY, SweepFolder
from btprep.sweeps.folds import Folds
from btprep.sweeps.local import LocalPool, usual_jobs
from btprep.sweeps.plans import Plan, make_plan
from btprep.sweeps.pools import Pool
from btprep.sweeps.progress import progress_bar
from btprep.sweeps.recipes import Recipe
from btprep.sweeps.result import Sweep
from btprep.sweeps.trials import Supplies

if TYPE_CHECKING:
    from btprep.agent import Agent


class _Options(Settings, title="A sweep"):
    draws: Count | None
    jobs: Annotated[Count, Field(le=1024)] | None
    ray: Annotated[bool, Field(strict=True)] | Annotated[str, Field(min_length=1)]


def sweep(
    bars: Bars,
    agent: "Callable[..., Agent] | str | PathLike | Recipe | None" = None,
    settings: Mapping[str, Any] | None = None,
    *,
    draws: int | None = None,
    folds: Folds | int = 5,
    seeds: int | Sequence[int] = 3,
    steps: int | None = None,
    out: str | PathLike | None = None,
    jobs: int | None = None,
    ray: bool | str = False,
    progress: bool = True,
) -> Sweep:
    """Train an agent for each fold, seed and setting, choose settings on validation bars, and judge the test bars.

    Args:
        agent: a function that takes `seed` and each setting by name and returns an `Agent`, or a config file.
        settings: for each of the function's arguments, or for config keys such as "algorithm.entropy", a list of
            values or a range such as {"low": 1e-4, "high": 1e-2, "log": True}. "steps" may be among them.
        draws: try this many combinations at random, in place of them all.
        folds: how to walk forward, or just how many times.
        seeds: how many, or which.
        steps: how long each trial trains. The default is the config's.
        out: the sweep's folder, from which it resumes. The default is one in runs/ that is named for this sweep.
        jobs: the trials that run at once on this machine. The default is one for each core.
        ray: True to start Ray on this machine, or the address of a cluster to join.
    """
    options = _Options(draws=draws, jobs=jobs, ray=ray)
    if ray:
        require_ray()
    recipe = Recipe.of(agent)
    if steps is not None:
        recipe = dataclasses.replace(recipe, config=recipe.configure({"steps": steps}, recipe.config.seed))
    folds = folds if isinstance(folds, Folds) else Folds(folds)
    plan = make_plan(as_instruments(bars), recipe, {} if settings is None else settings, draws, folds, seeds)
    folder = SweepFolder(_named_for(plan) if out is None else Path(out).expanduser(), plan.identity)

    trials = plan.trials
    if unfinished := [trial for trial in trials if not folder.has_finished(trial)]:
        done = len(trials) - len(unfinished)
        with _open_pool(plan, options) as pool, progress_bar(done, len(trials), shown=progress) as advance:
            dispatcher = Dispatcher(plan, folder, pool)
            if not folder.begun:
                dispatcher.rehearse()
                folder.begin()  # only now, so that a mistake leaves no folder behind
            dispatcher.run(unfinished, advance)
    return _conclude(plan, folder)


def _named_for(plan: Plan) -> Path:
    return Path("runs", f"sweep-{hashlib.sha256(json.dumps(plan.identity).encode()).hexdigest()[:10]}")


def _open_pool(plan: Plan, options: _Options) -> AbstractContextManager[Pool]:
    supplies = Supplies(plan.bars, own_code.pack(plan.recipe, with_modules=bool(options.ray)))
    jobs = options.jobs or usual_jobs()
    if options.ray:
        return ray_pool(supplies, options.ray if isinstance(options.ray, str) else LOCAL, jobs)
    return LocalPool(supplies, jobs)


def _conclude(plan: Plan, folder: SweepFolder) -> Sweep:
    result = Sweep(plan, folder)
    folder.write_json(SUMMARY, result.summary())
    result.report().save(folder.path / REPORT)
    if failures := result.describe_failures():
        warnings.warn(failures, BtprepWarning, stacklevel=3)
    return result
