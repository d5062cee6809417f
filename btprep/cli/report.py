"""`btprep report`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from btprep.cli.arguments import AsJson, Code, Run, Start
from btprep.cli.loading import load_agent, read_as_run_did
from btprep.cli.reading import with_read_options
from btprep.cli.terminal import describe, say, summarise
from btprep.errors import ConfigError, DataError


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
    from btprep.runs import require_run

    require_run(run)
    out = out or run / "report.html"
    if out.exists() and (out.is_dir() or out.suffix.lower() not in (".html", ".htm")):
        raise ConfigError(f"--out would overwrite {out}, which is not a page. Name a file that ends in .html.")
    files = data or _own_files(run)
    if data or start or reading:
        if not files:
            raise ConfigError("The run has no price files for --start or a reading option to apply to. Name some.")
        history, bars = read_as_run_did(run, files, start, reading)
    else:
        history, bars = _held_out(run)
    agent = load_agent(run, code)
    from btprep.reports.agents import page_of

    found = agent.backtest(bars, history)
    names = [Path(file).name for file in files]  # a page gets passed on, and need not say where its author keeps things
    title = f"Backtest of the run {run.resolve().name}{'' if files else ', on a synthetic market'}"
    page_of(agent, found, bars, history, title, names).save(out)
    say(f"Wrote {out}")
    print(json.dumps({"report": str(out), **summarise(found)}) if as_json else describe("Backtest", found))


def _own_files(run: Path) -> list[str]:
    from btprep.jobs import JOB_FILE, Job

    if not (run / JOB_FILE).exists():
        raise DataError(f"{run} was saved from Python, so it does not know its bars. {_name_them(run)}")
    return list(Job.read(run).files)


def _held_out(run: Path) -> tuple[Any, Any]:
    from btprep.data.aligning import count_bars
    from btprep.data.fingerprint import fingerprint
    from btprep.jobs import Job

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
