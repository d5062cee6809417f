"""The commands `btprep backtest` and `btprep report`."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from btprep._runtime.files import FileKind, matching, replacing, require_replaceable
from btprep._runtime.plugins import Named
from btprep.cli.arguments import DATA_HELP, AsJson, Code, Fee, Start, Trials, rule_table, with_read_options
from btprep.cli.loading import load_code
from btprep.cli.terminal import describe, say, summarise
from btprep.errors import ConfigError, DataError, quoted
from btprep.storage.folder import holds_run, require_run

if TYPE_CHECKING:
    from btprep.agent import Agent
    from btprep.config import Config

ENGINES_DIFFER = 1  # the exit status
CSV = FileKind("a backtest's CSV", matching(rb"\A[^,\n]*,target[^\n]*,equity"))
NAMED = re.compile(r"(\w[\w -]*)=(?!=)(.+)", re.DOTALL)  # no expression begins like this

RunUnlessRule = Annotated[
    str | None,
    typer.Argument(help="The folder of a trained agent. Leave it out with --rule or --config.", show_default=False),
]
Rule = Annotated[str | None, typer.Option(help='Trade this in place of a run, as in "sign(close - sma(close, 50))".')]
RuleConfig = Annotated[
    Path | None,
    typer.Option(help="A TOML file with the market and any rule, as `btprep init` writes, in place of a run."),
]
Refit = Annotated[
    str | None,
    typer.Option(
        metavar="LENGTH",
        help="Walk forward from --start or half way, fitting anew this often, as in 2Y. The default learner is direct.",
    ),
]
Window = Annotated[
    str | None,
    typer.Option(metavar="LENGTH", help="With --refit, learn from only this much of the past.", show_default="all"),
]
Baselines = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[NAME=]RULE|RUN", help="A rule or a run to set beside it, at the same costs. Repeat for more."
    ),
]
Benchmark = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Prices to measure alpha, beta and tracking against, such as an index."),
]
Trusted = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Overrule a finding that this column looks ahead. Repeat for more."),
]


@with_read_options
def backtest(
    run: RunUnlessRule = None,
    data: Annotated[list[str] | None, typer.Argument(help=DATA_HELP, show_default=False)] = None,
    rule: Rule = None,
    config: RuleConfig = None,
    fee: Fee = None,
    baseline: Baselines = None,
    benchmark: Benchmark = None,
    trials: Trials = 1,
    trusted: Trusted = None,
    start: Start = None,
    refit: Refit = None,
    window: Window = None,
    engine: Annotated[str, typer.Option(help="What fills the orders: simulator or backtrader.")] = "simulator",
    audit: Annotated[bool, typer.Option("--audit", help="Run both engines, and find where they first differ.")] = False,
    csv: Annotated[Path | None, typer.Option(help="Write each bar's time, target and equity here.")] = None,
    code: Code = None,
    as_json: AsJson = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Trade some bars once with a trained agent or a rule, or walk a learner forward with --refit."""
    from btprep.cli.jobs import read_like
    from btprep.data.instruments import by_symbol, for_each
    from btprep.evaluation.accounting import require_engine

    subject, files = _subject_and_files(run, data, rule, config, reading, refits=bool(refit))
    if not files:
        raise ConfigError(f"Name the bars to trade, as in: btprep backtest {subject} prices.csv")
    require_engine(engine)
    if window and not refit:
        raise ConfigError("--window is how much each fit learns from, so it needs --refit, as in --refit 2Y.")
    if refit and (audit or engine != "simulator"):
        raise ConfigError("--refit trades in the simulator alone. Leave out --audit and --engine.")
    if csv:
        require_replaceable(csv, CSV)
    history, bars = read_like(subject, files, None if refit else start, reading)
    history, traded = _split_at_first_fold(bars, start, refit, window) if refit else (history, bars)
    index = _read_benchmark(benchmark, reading)
    agent, others = _agents(subject, baseline or [], fee, trusted or [], history, load_code(code))

    baselines = _backtest_each(others, traded, history, engine)  # first, so that a mistake need not wait for the fits
    audits: Any = agent.audit(traded, history) if audit else {}
    if refit:
        steps = None if isinstance(subject, Path) else subject.steps
        result = _walk_forward(agent, bars, start, every=refit, window=window, steps=steps)
    else:
        result = for_each(attrgetter(engine), audits) if audit else agent.backtest(traded, history, engine=engine)
    result = for_each(partial(replace, trials=trials), result)
    fits = next(iter(by_symbol(result).values())).fits
    if as_json:
        more = {"audit": for_each(methodcaller("summary"), audits)} if audit else {}
        more |= {"fits": json.loads(fits.to_json(orient="records", date_format="iso"))} if refit else {}
        text = json.dumps(summarise(result, baselines, index) | more)
    else:
        text = fits.to_string(float_format="{:.2f}".format) + "\n" if refit else ""
        text += describe("Walk forward" if refit else "Backtest", result, baselines, index)
    if csv:
        _write_csv(result, baselines, csv)
    print(text)
    if audit:
        _conclude_audit(audits, say if as_json else print)


@with_read_options
def report(
    run: RunUnlessRule = None,
    data: Annotated[list[str] | None, typer.Argument(help=DATA_HELP, show_default="the bars held out")] = None,
    rule: Rule = None,
    config: RuleConfig = None,
    fee: Fee = None,
    baseline: Baselines = None,
    benchmark: Benchmark = None,
    trials: Trials = 1,
    trusted: Trusted = None,
    out: Annotated[
        Path | None, typer.Option(help="The page to write.", show_default="report.html, in RUN if there is one")
    ] = None,
    start: Start = None,
    code: Code = None,
    as_json: AsJson = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Backtest a trained agent or a rule, and write one HTML page that judges it."""
    from btprep.cli.jobs import read_like
    from btprep.data.instruments import for_each
    from btprep.evaluation.reports.page import PAGE

    subject, named = _subject_and_files(run, data, rule, config, reading)
    folder = subject if isinstance(subject, Path) else None
    out = out or (folder or Path()) / "report.html"
    require_replaceable(out, PAGE)
    files = _own_files(folder) if folder and not named else named
    if folder and not (named or start or reading):
        history, bars = _held_out(folder)
    elif files:
        history, bars = read_like(subject, files, start, reading)
    else:
        raise ConfigError("The run has no price files for --start or a reading option to apply to. Name some.")
    index = _read_benchmark(benchmark, reading)
    agent, others = _agents(subject, baseline or [], fee, trusted or [], history, load_code(code))

    found = for_each(partial(replace, trials=trials), agent.backtest(bars, history))
    baselines = _backtest_each(others, bars, history)
    names = [Path(file).name for file in files]  # a page gets passed on, and need not say where its author keeps things
    if isinstance(subject, Path):
        name = f"the run {subject.resolve().name}"
    else:
        name = f"the rule {subject.policy['expression']}"
    title = f"Backtest of {name}{'' if files else ', on a synthetic market'}"
    agent._report(found, bars, history, title=title, files=names, baselines=baselines, benchmark=index).save(out)
    say(f"Wrote {out}")
    if as_json:
        print(json.dumps({"report": str(out), **summarise(found, baselines, index)}))
    else:
        print(describe("Backtest", found, baselines, index))


def _subject_and_files(
    first: str | None,
    rest: list[str] | None,
    rule: str | None,
    config: Path | None,
    reading: dict[str, Any],
    refits: bool = False,
) -> "tuple[Path | Config, list[str]]":
    """Sort out the arguments: a run or else the config of a strategy, and the price files."""
    from btprep.cli.jobs import plan_job

    has_no_run = rule is not None or config or (refits and first and not holds_run(Path(first)))
    if first is None or (not has_no_run and not rest and Path(first).is_file()):
        raise ConfigError('Name a run and its price files, or a rule and some: --rule "sign(diff(close))" prices.csv')
    if not has_no_run:
        require_run(Path(first))
        return Path(first), rest or []
    if holds_run(Path(first)):
        flag = "--config" if rule is None else "--rule"
        raise ConfigError(f"{flag} takes the place of the run {first}. To compare the two, give it as --baseline.")
    planned = plan_job(None, config, reading, policy=rule_table(rule)).config
    if planned.policy.get("name") != "rule" and not refits:
        raise ConfigError(f"{config} has no rule to trade. Give --rule, or train it: btprep train DATA --config FILE")
    if not (planned.policy or planned.algorithm):
        planned = planned.model_copy(update={"algorithm": {"name": "direct"}})  # which stops by itself
    return planned, [first, *(rest or [])]


def _split_at_first_fold(bars: Any, start: str | None, every: str, window: str | None) -> tuple[Any, Any]:
    """Split the bars into the history of a walk forward and the part that it trades."""
    from btprep.data.folds import walking_folds
    from btprep.data.instruments import all_times, as_instruments
    from btprep.data.splitting import split_at

    folds = walking_folds(all_times(as_instruments(bars).values()), start, every, window)
    return split_at(bars, folds[0].test.first)


def _walk_forward(agent: "Agent", bars: Any, start: str | None, **options: Any) -> Any:
    """Walk an agent forward. If that is interrupted, tell of the folds that it finished."""
    try:
        return agent.walk_forward(bars, start, **options)
    except KeyboardInterrupt:
        if found := agent._walk and agent._walk.so_far():
            say(describe("Walked so far", found))
        raise


def _read_benchmark(file: str | None, reading: dict[str, Any]) -> Any:
    """Read the bars of --benchmark, at the same size as the others. Their other options suit only their own files."""
    from btprep.data import read_bars

    return read_bars(file, resample=reading.get("resample", "")) if file else None


def _agents(
    subject: "Path | Config", baselines: list[str], fee: float | None, trusted: list[str], history: Any, code: Named
) -> "tuple[Agent, dict[str, Agent]]":
    """Make the agent of a run or a config, and those of the --baseline flags by name, which pay the same costs."""
    from btprep.agent import Agent, load
    from btprep.config import make_agent
    from btprep.strategies import rules

    agent = load(subject, code) if isinstance(subject, Path) else _fitted(make_agent(subject, code=code), history)
    others: dict[str, Agent] = {}
    if fee is not None:
        agent._state.change_market({"fee": fee})
    if trusted:
        agent._state.change_market({"trusted": [*agent.market.trusted, *trusted]})
    for flag in baselines:
        named = None if _is_folder(flag) else NAMED.fullmatch(flag)
        name, text = map(str.strip, named.groups()) if named else (flag, flag)
        if name in others:
            raise ConfigError(f"Two baselines are called {quoted(name)}. Name each, as in --baseline slow=runs/a.")
        others[name] = load(text, code) if _is_folder(text) else _fitted(Agent(rules.Rule(text), agent.market), history)
        others[name]._state.change_market({key: getattr(agent.market, key) for key in agent.market.cost_settings})
    return agent, others


def _fitted(agent: "Agent", history: Any) -> "Agent":
    """Return the agent. If it is a rule with a standardiser, fit that on the history."""
    from btprep.data.instruments import count_bars
    from btprep.strategies import rules

    if not isinstance(rule := agent.policy, rules.Rule) or rule.features.fitted:
        return agent
    if history is None or not count_bars(history):
        raise ConfigError(
            f"The rule {quoted(rule.expression)} has standardise, which must be fitted on earlier bars. Set some "
            "aside with --start, or use zscore."
        )
    return agent.fit(history)


def _is_folder(text: str) -> bool:
    return os.path.isdir(text)  # noqa: PTH112, as Path.is_dir raises for a rule too long to be a name


def _backtest_each(agents: "dict[str, Agent]", bars: Any, history: Any, engine: str = "simulator") -> dict[str, Any]:
    results = {}
    for name, agent in agents.items():
        try:
            results[name] = agent.backtest(bars, history, engine=engine)
        except (ConfigError, DataError) as error:  # a mistyped folder, such as runs/b, reads as a rule
            raise type(error)(f"Cannot trade the baseline {quoted(name)} ({agent.policy}). {error}") from error
    return results


def _conclude_audit(audits: Any, tell: Callable[[str], None]) -> None:
    """Print each audit, and exit with ENGINES_DIFFER if any found a difference."""
    labelled = {f"Audit of {s}": x for s, x in audits.items()} if isinstance(audits, dict) else {"Audit": audits}
    for label, audit in labelled.items():
        tell(f"{label}: {audit}")
    if not all(audit.agrees for audit in labelled.values()):
        raise typer.Exit(ENGINES_DIFFER)


def _write_csv(found: Any, baselines: dict[str, Any], path: Path) -> None:
    """Write each bar's target and equity, and then each baseline's.

    Symbols and rules go into the names of columns, behind a prefix, so that no spreadsheet can take one for a formula.
    """
    import pandas as pd

    from btprep.data.instruments import by_symbol

    prefixed = {"": found} | {f"baseline_{name}_": other for name, other in baselines.items()}
    tables = [
        result.frame.filter(regex="^(target|equity)").add_prefix(prefix).add_suffix(symbol and f"_{symbol}")
        for prefix, each in prefixed.items()
        for symbol, result in by_symbol(each).items()
    ]
    with replacing(path, CSV) as draft:
        pd.concat(tables, axis=1, sort=True).rename(lambda time: time.isoformat()).to_csv(draft)


def _own_files(run: Path) -> list[str]:
    """Return the price files that the run was trained on."""
    from btprep.cli.jobs import Job

    if not (job := Job.find(run)):
        raise DataError(f"{run} was saved from Python, so it does not know its bars. {_name_them(run)}")
    return list(job.files)


def _held_out(run: Path) -> tuple[Any, Any]:
    """Read the run's own files again, and return the history and the test bars."""
    from btprep.cli.jobs import Job
    from btprep.data.instruments import count_bars, fingerprint

    job = Job.read(run)
    try:
        parts = job.load_bars()
    except DataError as error:
        raise DataError(f"Cannot read the run's own bars. {error} {_name_them(run)}") from error
    if not count_bars(parts.test):
        raise DataError(f"The run held out no bars. {_name_them(run)}")
    if fingerprint(parts.history) != job.fingerprint:
        raise DataError(f"The run's price files have changed, so the bars it held out are unknown. {_name_them(run)}")
    return parts.history, parts.test


def _name_them(run: Path) -> str:
    return f"Name the bars to test on, as in: btprep report {run} prices.csv --start 2024-01-01"
