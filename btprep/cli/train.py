"""`btprep train`, which trains, saves and tests an agent, and `btprep init`, which writes its config."""

import dataclasses
import json
import os
import textwrap
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from btprep._runtime.files import FileKind, replacing
from btprep._runtime.processes import as_typed
from btprep._runtime.settings import DEFAULT_STEPS
from btprep.cli.arguments import (
    USUAL_STEPS,
    AlgorithmName,
    AsJson,
    Code,
    ConfigFile,
    DataOrSynthetic,
    Fee,
    Trials,
    rule_table,
    with_read_options,
)
from btprep.cli.loading import load_agent, load_code
from btprep.cli.terminal import describe, say, summarise
from btprep.errors import ConfigError, RunError
from btprep.storage.folder import holds_run, require_run

if TYPE_CHECKING:
    from btprep.agent import Agent
    from btprep.cli.jobs import Job, JobBars
    from btprep.evaluation import Result


@with_read_options
def train(
    data: DataOrSynthetic = None,
    config: ConfigFile = None,
    steps: Annotated[int | None, typer.Option(help="The run's total of steps.", show_default=USUAL_STEPS)] = None,
    fee: Fee = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same weights.", show_default="0")] = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder.", show_default="a new one in runs/")] = None,
    algorithm: AlgorithmName = None,
    rule: Annotated[
        str | None, typer.Option(help='Make a run of this, to trade live, as in "sign(close - sma(close, 50))".')
    ] = None,
    test: Annotated[
        str | None,
        typer.Option(help="What to hold out: a fraction (0 for none), date or duration.", show_default="0.2"),
    ] = None,
    validation: Annotated[
        str | None, typer.Option(help="Hold out this much more, and keep the checkpoint that does best on it.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish the run in --out.")] = False,
    pretrained: Annotated[Path | None, typer.Option("--from", help="Start a new run from this run's weights.")] = None,
    trials: Trials = 1,
    code: Code = None,
    as_json: AsJson = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Train an agent, save it, and test it on the bars held out."""
    from btprep._runtime.locks import one_writer
    from btprep.cli.jobs import Job, plan_job

    folder = _choose_folder(out, resume, pretrained)
    with one_writer(folder, "btprep train"):
        if holds_run(folder) and not resume:
            raise RunError(f"{folder} already holds a run. Add --resume to finish it, or choose another --out.")
        flags = {"steps": steps, "seed": seed, "test": test, "validation": validation, "policy": rule_table(rule)}
        job = plan_job(data, config, reading, fee, **flags)
        job = job.with_algorithm(algorithm) if algorithm else job
        if resume:
            job = Job.read(folder).resumed(job.files, job.config)
        elif pretrained:
            job = job.with_options_of(pretrained)
        parts = job.load_bars()
        job = job.bound_to(parts)
        agent = load_agent(folder, code) if resume else _new_agent(job, pretrained, code)

        _announce(job, parts, "Training" if agent.policy._needs_learner else "Setting up the strategy")
        try:
            job.train(agent, parts, folder)
        except KeyboardInterrupt:
            _tell_how_to_resume(agent, folder, code)
            raise
    _test_and_print(agent, parts, folder, trials, as_json)


def _test_and_print(agent: "Agent", parts: "JobBars", folder: Path, trials: int, as_json: bool) -> None:
    """Say where the run is, and print its test."""
    from btprep.data.instruments import by_symbol, count_bars, for_each
    from btprep.evaluation.overfitting import figures, in_sample, side_by_side
    from btprep.evaluation.wording import strict

    learns = agent.policy._needs_learner
    hint = f"To see its curves: tensorboard --logdir {folder}" if learns else f"To trade it: btprep predict {folder}"
    if count_bars(parts.test):
        hint = f"For a page of its test: {as_typed('btprep', 'report', folder)}"
    say(f"Saved the run in {folder}. {hint}")
    if agent.held_out and not agent.held_out.flat:  # a warning has told of one that stays flat
        say(str(agent.held_out))
    if len(checks := agent.validation_curve):
        say(f"Kept the weights of step {checks[::-1].idxmax():,}, which returned {checks.max():+.2%} in validation.")

    result = None
    if count_bars(parts.test):
        result = for_each(partial(dataclasses.replace, trials=trials), agent.backtest(parts.test, parts.history))
    trained = in_sample(agent._state.backtester, parts.training)
    if as_json:
        report = {"run": str(folder), "steps": agent.steps, "steps_per_second": _steps_per_second(agent)}
        report |= {"held_out": agent.held_out.summary()} if agent.held_out else {}
        report["training"] = strict(figures(trained)) if trained else None
        report["test"] = summarise(result) if result else None
        print(json.dumps(report))
    elif result:
        if trained:
            table = side_by_side(trained, by_symbol(result)).to_string(col_space=10)
            print(f"Training beside the test, net of costs\n{textwrap.indent(table, '  ')}")
        print(describe("Held out", result))
        if not agent.held_out:  # Direct has its own reasons to keep one position
            _advise_if_brief(agent, result, folder)


def init(
    file: Annotated[Path | None, typer.Argument(help="Where to write it. The default is to print it.")] = None,
) -> None:
    """Write a config file with every setting, its default and what it does."""
    from btprep.config import template

    if file is None:
        print(template(), end="")
        return
    if file.exists():
        raise ConfigError(f"{file} already exists. Name another file, or delete that one first.")
    with replacing(file, FileKind("an empty file", lambda _: False)) as draft:
        draft.write_text(template(), encoding="utf-8")
    say(f"Wrote {file}. Use it with: btprep train DATA --config {file}")


def _advise_if_brief(agent: "Agent", result: "Result | dict[str, Result]", folder: Path) -> None:
    results = result.values() if isinstance(result, dict) else [result]
    brief = agent.steps < DEFAULT_STEPS and agent.policy._needs_learner
    if brief and all(len(each.trades) <= 1 for each in results):
        more = as_typed("--resume", "--out", folder, "--steps", DEFAULT_STEPS)
        say(f"A briefly trained agent often keeps one position. To train it further, use {more}")


def _choose_folder(out: Path | None, resume: bool, pretrained: Path | None) -> Path:
    if resume and (pretrained or not out):
        raise ConfigError("--resume finishes the run in --out, so it needs --out and cannot go with --from.")
    if pretrained:
        require_run(pretrained)
    return out or Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


def _new_agent(job: "Job", pretrained: Path | None, code: Path | None) -> "Agent":
    own = load_code(code)
    from btprep.agent import load
    from btprep.config import make_agent

    if pretrained:
        return make_agent(job.config_without_repeats(pretrained), load(pretrained, own), own)
    return make_agent(job.config, code=own)


def _announce(job: "Job", parts: "JobBars", doing: str) -> None:
    from btprep.data.instruments import count_bars

    where = "" if job.files else " of a synthetic market with a planted pattern"
    if isinstance(parts.training, dict):
        where = f" of {len(parts.training):,} instruments"
    checking = "" if parts.validation is None else f"{count_bars(parts.validation):,} for validation and "
    say(f"{doing} on {count_bars(parts.training):,} bars{where}, with {checking}{count_bars(parts.test):,} held out.")


def _tell_how_to_resume(agent: "Agent", folder: Path, code: Path | None) -> None:
    if holds_run(folder):
        command = ["btprep", "train", "--resume", "--out", str(folder), *(["--code", str(code)] if code else [])]
        say(f"Stopped and saved at {agent.steps:,} steps. To go on: {as_typed(*command)}")


def _steps_per_second(agent: "Agent") -> float | None:
    """Return the steps a second of the median round, which leaves out compiling."""
    return float(agent.learning_curve["steps_per_second"].median()) if agent.steps else None
