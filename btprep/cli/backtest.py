"""`btprep backtest` and `btprep report`"""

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
from btprep.cli.arguments import AsJson, Code, Fee, Start, with_read_options
from btprep.cli.loading import load_code, read_like_run
from btprep.cli.terminal import describe, say, summarise
from btprep.errors import ConfigError, DataError, quoted, suggest

if TYPE_CHECKING:
    from btprep.agent import Agent
    from btprep.market import Market

ENGINES = "simulator", "backtrader"
ENGINES_DIFFER = 1
CSV = FileKind("a backtest's CSV", matching(rb"\A[^,\n]*,target[^\n]*,equity"))
NAMED = re.compile(r"(\w[\w -]*)=(?!=)(.+)", re.DOTALL)  # no expression begins like this

RunUnlessRule = Annotated[
    str | None, typer.Argument(help="The folder of a trained agent. Leave it out with --rule.", show_default=False)
]
Rule = Annotated[str | None, typer.Option(help='Trade this in place of a run, as in "sign(close - sma(close, 50))".')]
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
Trials = Annotated[
    int,
    typer.Option(
        min=1, max=1_000_000, help="How many strategies you tried on these bars. The verdict allows for them."
    ),
]
Trusted = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Overrule a finding that this column looks ahead. Repeat for more."),
]


@with_read_options
def backtest(
    run: RunUnlessRule = None,
    data: Annotated[
        list[str] | None, typer.Argument(help="Price files, folders or patterns.", show_default=False)
    ] = None,
    rule: Rule = None,
    fee: Fee = None,
    baseline: Baselines = None,
    benchmark: Benchmark = None,
    trials: Trials = 1,
    trusted: Trusted = None,
    start: Start = None,
    engine: Annotated[str, typer.Option(help="What fills the orders: simulator or backtrader.")] = "simulator",
    audit: Annotated[bool, typer.Option("--audit", help="Run both engines, and find where they first differ.")] = False,
    csv: Annotated[Path | None, typer.Option(help="Write each bar's time, target and equity here.")] = None,
    code: Code = None,
    as_json: AsJson = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Trade some bars once with a trained agent or a rule."""
    folder, files = _run_and_files(run, data, rule)
    if not files:
        raise ConfigError(f"Name the bars to trade, as in: btprep backtest {folder} prices.csv")
    if engine not in ENGINES:
        raise ConfigError(f"There is no engine {engine!r}. {suggest(engine, ENGINES)}")
    if csv:
        require_replaceable(csv, CSV)
    history, traded = read_like_run(folder, files, start, reading)
    index = _read_benchmark(benchmark, reading)
    agent, others = _agents(folder or rule or "", baseline or [], fee, trusted or [], history, load_code(code))
    from btprep.data.instruments import for_each

    audits: Any = agent.audit(traded, history) if audit else {}
    result = for_each(attrgetter(engine), audits) if audit else agent.backtest(traded, history, engine=engine)
    result = for_each(partial(replace, trials=trials), result)
    baselines = _backtest_each(others, traded, history, engine)
    audited = {"audit": for_each(methodcaller("summary"), audits)} if audit else {}
    judged = result, baselines, index
    text = json.dumps(summarise(*judged) | audited) if as_json else describe("Backtest", *judged)
    if csv:
        _write_csv(result, baselines, csv)
    print(text)
    if audit:
        _conclude_audit(audits, say if as_json else print)


@with_read_options
def report(
    run: RunUnlessRule = None,
    data: Annotated[
        list[str] | None, typer.Argument(help="Price files, folders or patterns.", show_default="the bars held out")
    ] = None,
    rule: Rule = None,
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
    from btprep.data.instruments import for_each
    from btprep.evaluation.reports.page import PAGE

    folder, named = _run_and_files(run, data, rule)
    out = out or (folder or Path()) / "report.html"
    require_replaceable(out, PAGE)
    files = _own_files(folder) if folder and not named else named
    if folder and not (named or start or reading):
        history, bars = _held_out(folder)
    elif files:
        history, bars = read_like_run(folder, files, start, reading)
    else:
        raise ConfigError("The run has no price files for --start or a reading option to apply to. Name some.")
    index = _read_benchmark(benchmark, reading)
    agent, others = _agents(folder or rule or "", baseline or [], fee, trusted or [], history, load_code(code))

    found = for_each(partial(replace, trials=trials), agent.backtest(bars, history))
    baselines = _backtest_each(others, bars, history)
    names = [Path(file).name for file in files]  # a page gets passed on, and need not say where its author keeps things
    subject = f"the run {folder.resolve().name}" if folder else f"the rule {rule}"
    title = f"Backtest of {subject}{'' if files else ', on a synthetic market'}"
    agent._report(found, bars, history, title=title, files=names, baselines=baselines, benchmark=index).save(out)
    say(f"Wrote {out}")
    if as_json:
        print(json.dumps({"report": str(out), **summarise(found, baselines, index)}))
    else:
        print(describe("Backtest", found, baselines, index))


def _run_and_files(first: str | None, rest: list[str] | None, rule: str | None) -> tuple[Path | None, list[str]]:
    """Sort out the arguments: the first is a run, unless there is a rule, and all the others are price files."""
    from btprep.storage.folder import holds_run, require_run

    if first is None or (rule is None and not rest and Path(first).is_file()):
        raise ConfigError('Name a run and its price files, or a rule and some: --rule "sign(diff(close))" prices.csv')
    if rule is None:
        require_run(Path(first))
        return Path(first), rest or []
    if holds_run(Path(first)):
        raise ConfigError(f"--rule takes the place of the run {first}. To compare the two, give it as --baseline.")
    return None, [first, *(rest or [])]


def _read_benchmark(file: str | None, reading: dict[str, Any]) -> Any:
    """Read the bars of --benchmark, at the same size as the others. Their other options suit only their own files."""
    from btprep.data import read_bars

    return read_bars(file, resample=reading.get("resample", "")) if file else None


def _agents(
    subject: Path | str, baselines: list[str], fee: float | None, trusted: list[str], history: Any, code: Named
) -> "tuple[Agent, dict[str, Agent]]":
    """The agent of a run or a rule, and those of the --baseline flags by name, which pay the same costs."""
    from btprep.market import Market

    agent, others = _agent(subject, Market(), history, code), {}
    if fee is not None:
        agent._change_costs({"fee": fee})
    if trusted:
        agent._change_costs({"trusted": [*agent.market.trusted, *trusted]})
    for flag in baselines:
        named = None if _is_folder(flag) else NAMED.fullmatch(flag)
        name, text = map(str.strip, named.groups()) if named else (flag, flag)
        if name in others:
            raise ConfigError(f"Two baselines are called {quoted(name)}. Name each, as in --baseline slow=runs/a.")
        others[name] = _agent(Path(text) if _is_folder(text) else text, agent.market, history, code)
        others[name]._change_costs({key: getattr(agent.market, key) for key in agent.market.cost_settings})
    return agent, others


def _agent(source: Path | str, market: "Market", history: Any, code: Named) -> "Agent":
    """Load a run, or put a rule in `market` and fit any standardiser that it has on the history."""
    from btprep.agent import Agent, load
    from btprep.data.instruments import count_bars
    from btprep.strategies import rules

    if isinstance(source, Path):
        return load(source, code)
    agent = Agent(rule := rules.Rule(source), market)
    if rule.features.fitted:
        return agent
    if history is None or not count_bars(history):
        raise ConfigError(
            f"The rule {quoted(source)} has standardise, which must be fitted on earlier bars. Set some aside with "
            "--start, or use zscore."
        )
    return agent.fit(history)


def _is_folder(text: str) -> bool:
    return os.path.isdir(text)  # noqa: PTH112, as Path.is_dir raises for a rule too long to be a name


def _backtest_each(agents: "dict[str, Agent]", bars: Any, history: Any, engine: str = ENGINES[0]) -> dict[str, Any]:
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
    """The price files that the run was trained on."""
    from btprep.cli.jobs import JOB_FILE, Job

    if not (run / JOB_FILE).exists():
        raise DataError(f"{run} was saved from Python, so it does not know its bars. {_name_them(run)}")
    return list(Job.read(run).files)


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
