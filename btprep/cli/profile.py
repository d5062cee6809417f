"""`btprep profile`, which trains briefly and shows the time and memory of each stage."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from btprep._runtime.files import FileKind, matching, replacing, require_replaceable
from btprep.cli.arguments import AsJson, Code, ConfigFile, DataOrSynthetic, Fee, with_read_options
from btprep.cli.loading import load_code
from btprep.cli.terminal import say
from btprep.errors import ConfigError

PLOT = FileKind("a plot", matching(rb"(?i)matplotlib"))
PICTURES = ".png", ".svg", ".pdf"


def _scan(what: str, example: str) -> Any:
    return typer.Option(help=f"Scan {what}, as in {example}.", metavar="N,N,...", show_default=False)


@with_read_options
def profile(
    data: DataOrSynthetic = None,
    config: ConfigFile = None,
    fee: Fee = None,
    rounds: Annotated[int | None, typer.Option(help="The rounds of training to time.", show_default="16")] = None,
    window: Annotated[str | None, _scan("the encoder's window", "32,128,512")] = None,
    episode_bars: Annotated[str | None, _scan("the length of an episode", "64,1024")] = None,
    threads: Annotated[str | None, _scan("the number of worker threads", "1,2,4")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw it all in this PNG, SVG or PDF file.")] = None,
    code: Code = None,
    as_json: AsJson = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Train briefly, and show the time and peak memory of each stage."""
    from btprep.cli.jobs import plan_job

    if plot and plot.suffix.lower() not in PICTURES:
        raise ConfigError(f"--plot is {plot}, but its name must end in one of {', '.join(PICTURES)}.")
    if plot:
        require_replaceable(plot, PLOT)
    scans = {"window": window, "episode_bars": episode_bars, "threads": threads}
    given: dict[str, Any] = {name: _numbers(name, text) for name, text in scans.items() if text is not None}
    job = plan_job(data, config, reading, fee)
    own = load_code(code)
    from btprep.config import make_agent
    from btprep.profiling.measuring import usage_of
    from btprep.profiling.profiler import ProfileOptions, profile_loaded

    options = ProfileOptions(**given | ({} if rounds is None else {"rounds": rounds}))
    agent = make_agent(job.config, code=own)
    agent._state.require_policy("profile")
    parts, cost = usage_of(job.load_bars)
    found = profile_loaded(agent._state.spec, parts.training, cost, options)
    print(json.dumps(found.summary()) if as_json else found)
    if plot:
        with replacing(plot, PLOT) as draft:
            found.plot().savefig(draft)
        say(f"Saved the plot in {plot}.")


def _numbers(name: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        flag = name.replace("_", "-")
        raise ConfigError(f"--{flag} is {text!r}, but must be whole numbers with commas between, as in 2,4.") from None
