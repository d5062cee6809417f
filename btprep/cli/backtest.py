"""`btprep backtest`"""

import json
from collections.abc import Callable
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Annotated, Any

import typer

from btprep.cli.arguments import AsJson, Code, Data, Run, Start
from btprep.cli.loading import load_agent, read_as_run_did
from btprep.cli.reading import with_read_options
from btprep.cli.terminal import describe, say, summarise
from btprep.errors import ConfigError, suggest
from btprep.files import replacing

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
    from btprep.data.files import find_files
    from btprep.runs import require_run

    require_run(run)
    if engine not in ENGINES:
        raise ConfigError(f"There is no engine {engine!r}. {suggest(engine, ENGINES)}")
    if csv and csv.resolve() in [file.resolve() for file in find_files(data)]:
        raise ConfigError(f"--csv would overwrite the price file {csv}. Name another file.")
    history, traded = read_as_run_did(run, data, start, reading)
    agent = load_agent(run, code)
    from btprep.evaluation.backtest import for_each

    audits: Any = agent.audit(traded, history) if audit else {}
    result = for_each(attrgetter(engine), audits) if audit else agent.backtest(traded, history, engine=engine)
    if csv:
        _write_csv(result, csv)
    audited = {"audit": for_each(methodcaller("summary"), audits)} if audit else {}
    print(json.dumps(summarise(result) | audited) if as_json else describe("Backtest", result))
    if audit:
        _conclude_audit(audits, say if as_json else print)


def _conclude_audit(audits: Any, tell: Callable[[str], None]) -> None:
    labelled = {f"Audit of {s}": x for s, x in audits.items()} if isinstance(audits, dict) else {"Audit": audits}
    for label, audit in labelled.items():
        tell(f"{label}: {audit}")
    if not all(audit.agrees for audit in labelled.values()):
        raise typer.Exit(ENGINES_DIFFER)


def _write_csv(found: Any, path: Path) -> None:
    """Symbols go into the names of columns, behind a prefix, so that a spreadsheet cannot take one for a formula."""
    import pandas as pd

    results = {f"_{symbol}": x for symbol, x in found.items()} if isinstance(found, dict) else {"": found}
    tables = [result.frame.filter(regex="^(target|equity)").add_suffix(suffix) for suffix, result in results.items()]
    with replacing(path) as draft:
        pd.concat(tables, axis=1, sort=True).rename(lambda time: time.isoformat()).to_csv(draft)
