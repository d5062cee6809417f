"""`btprep backtest`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from btprep.cli.reading import with_read_options
from btprep.cli.terminal import AsJson, Code, describe, load_code, say
from btprep.errors import ConfigError, DataError
from btprep.files import replacing


@with_read_options
def backtest(
    run: Annotated[Path, typer.Argument(help="The folder of a trained agent.")],
    data: Annotated[list[str], typer.Argument(help="Price files, folders or patterns.")],
    start: Annotated[str | None, typer.Option(help="The date to trade from. Earlier bars are history.")] = None,
    engine: Annotated[str, typer.Option(help="What fills the orders: simulator or backtrader.")] = "simulator",
    csv: Annotated[Path | None, typer.Option(help="Write each bar's time, target and equity here.")] = None,
    code: Code = None,
    as_json: AsJson = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Trade some bars once with a trained agent."""
    from btprep.data import split_at
    from btprep.data.files import find_files
    from btprep.data.report import Report
    from btprep.jobs import inherited_options, read_series
    from btprep.runs import require_run

    require_run(run)
    if csv and csv.resolve() in [file.resolve() for file in find_files(data, Report())]:
        raise ConfigError(f"--csv would overwrite the price file {csv}. Name another file.")
    inherited = {key: value for key, value in inherited_options(run, data).items() if key not in reading}
    if inherited:
        say(f"Reading with the run's options: {', '.join(f'{key}={value}' for key, value in inherited.items())}.")
    bars = read_series(data, inherited | reading)
    history, bars = split_at(bars, start) if start else (None, bars)
    if history is not None and not len(bars):
        raise DataError(f"--start {start} is after the last bar, at {history.index[-1].isoformat()}. Start earlier.")
    own = load_code(code)
    from btprep.agent import load

    result = load(run, own).backtest(bars, history, engine=engine)
    if csv:
        with replacing(csv) as draft:
            result.frame[["target", "equity"]].rename(lambda time: time.isoformat()).to_csv(draft)
    print(json.dumps(result.summary()) if as_json else describe("Backtest", result))
