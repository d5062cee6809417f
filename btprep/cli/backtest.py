"""`btprep backtest` and `btprep report`"""

import json
from collections.abc import Callable
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Annotated, Any

import typer

from btprep._runtime.files import replacing
from btprep.cli.arguments import AsJson, Code, Data, Run, Start, with_read_options
from btprep.cli.loading import load_agent, read_like_run
from btprep.cli.terminal import describe, say, summarise
from btprep.errors import ConfigError, DataError, suggest

ENGINES = "simulator", "backtrader"
ENGINES_DIFFER = 1


@with_read_options
def backtest(
    run: Run,
    data: Data,
    start: Start = None,
    engine: Annotated[str, typer.Option(help="What fills the orders: simulator or backtrader.")] = "simulator",
    audit: Annotated[bool, typer.Option("--audit", help="Run both engines, and find where they first differ.")] = False,
    csv: Annotated[Path | None, typer.Option(help="Write each bar's time, target and equity here.")] = None,
    code: Code = None,
    as_json: AsJson = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Trade some bars once with a trained agent."""
    from btprep.data.io.files import find_files
    from btprep.storage.folder import require_run

    require_run(run)
    if engine not in ENGINES:
        raise ConfigError(f"There is no engine {engine!r}. {suggest(engine, ENGINES)}")
    if csv and csv.resolve() in [file.resolve() for file in find_files(data)]:
        raise ConfigError(f"--csv would overwrite the price file {csv}. Name another file.")
    history, traded = read_like_run(run, data, start, reading)
    agent = load_agent(run, code)
    from btprep.data.instruments import for_each

    audits: Any = agent.audit(traded, history) if audit else {}
    result = for_each(attrgetter(engine), audits) if audit else agent.backtest(traded, history, engine=engine)
    if csv:
        _write_csv(result, csv)
    audited = {"audit": for_each(methodcaller("summary"), audits)} if audit else {}
    print(json.dumps(summarise(result) | audited) if as_json else describe("Backtest", result))
    if audit:
        _conclude_audit(audits, say if as_json else print)


@with_read_options
def report(
    run: Run,
    data: Annotated[
        list[str] | None, typer.Argument(help="Price files, folders or patterns.", show_default="the bars held out")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The page to write.", show_default="RUN/report.html")] = None,
    start: Start = None,
    code: Code = None,
    as_json: AsJson = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Backtest a trained agent, and write one HTML page that judges it."""
    from btprep.storage.folder import require_run

    require_run(run)
    out = out or run / "report.html"
    if out.exists() and (out.is_dir() or out.suffix.lower() not in (".html", ".htm")):
        raise ConfigError(f"--out would overwrite {out}, which is not a page. Name a file that ends in .html.")
    files = data or _own_files(run)
    if data or start or reading:
        if not files:
            raise ConfigError("The run has no price files for --start or a reading option to apply to. Name some.")
        history, bars = read_like_run(run, files, start, reading)
    else:
        history, bars = _held_out(run)
    agent = load_agent(run, code)

    found = agent.backtest(bars, history)
    names = [Path(file).name for file in files]  # a page gets passed on, and need not say where its author keeps things
    title = f"Backtest of the run {run.resolve().name}{'' if files else ', on a synthetic market'}"
    agent._report(found, bars, history, title=title, files=names).save(out)
    say(f"Wrote {out}")
    print(json.dumps({"report": str(out), **summarise(found)}) if as_json else describe("Backtest", found))


def _conclude_audit(audits: Any, tell: Callable[[str], None]) -> None:
    """Print each audit, and exit with ENGINES_DIFFER if any found a difference."""
    labelled = {f"Audit of {s}": x for s, x in audits.items()} if isinstance(audits, dict) else {"Audit": audits}
    for label, audit in labelled.items():
        tell(f"{label}: {audit}")
    if not all(audit.agrees for audit in labelled.values()):
        raise typer.Exit(ENGINES_DIFFER)


def _write_csv(found: Any, path: Path) -> None:
    """Write each bar's target and equity.

    Symbols go into the names of columns, behind a prefix, so that a spreadsheet cannot take one for a formula.
    """
    import pandas as pd

    results = {f"_{symbol}": x for symbol, x in found.items()} if isinstance(found, dict) else {"": found}
    tables = [result.frame.filter(regex="^(target|equity)").add_suffix(suffix) for suffix, result in results.items()]
    with replacing(path) as draft:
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
