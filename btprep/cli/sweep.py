"""`btprep sweep`, which turns its flags into a call of `btprep.sweep`."""

import json
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from btprep.cli.arguments import (
    USUAL_STEPS,
    AlgorithmName,
    AsJson,
    Code,
    Command,
    ConfigFile,
    Data,
    Fee,
    rule_table,
    with_read_options,
)
from btprep.cli.loading import load_code
from btprep.cli.terminal import say
from btprep.errors import ConfigError, TrainingError

ADDRESS = re.compile(r"auto|local|ray://.+|[^/\\]+:\d+")


class SweepCommand(Command):
    """Reads a bare --ray as --ray=local, since Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = zip(args, [*args[1:], ""], strict=False)
        filled = ["--ray=local" if x == "--ray" and not ADDRESS.fullmatch(after) else x for x, after in pairs]
        return super().parse_args(ctx, filled)


def _fold_option(text: str, default: str | bool = False, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=default, rich_help_panel="Folds")


@with_read_options
def sweep(
    data: Data,
    config: ConfigFile = None,
    rule: Annotated[
        str | None, typer.Option(help='A rule, with names for --set: "sign(close - sma(close, {period}))".')
    ] = None,
    algorithm: AlgorithmName = None,
    fee: Fee = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUES",
            help="A config key, or a name in the rule, and values to try: policy.cell=lstm,gru or period=20,50 or "
            "algorithm.entropy={low=0.001,high=0.1}.",
        ),
    ] = None,
    draws: Annotated[int | None, typer.Option(help="Try this many settings at random, in place of all.")] = None,
    seeds: Annotated[
        int | None, typer.Option(help="How many seeds, counting up from the config's.", show_default="3; 1 for a rule")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="Each trial's steps.", show_default=USUAL_STEPS)] = None,
    trials: Annotated[
        int | None,
        typer.Option(help="All the settings tried on these bars, for the verdict.", show_default="this sweep's"),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The folder to resume from.", show_default="one in runs/")] = None,
    keep_agents: Annotated[bool, typer.Option("--keep-agents", help="Save each trial's agent as a run.")] = False,
    folds: Annotated[int | None, _fold_option("How many.", "5, or with --train and --test all that fit")] = None,
    train: Annotated[str | None, _fold_option("What a fold learns from: bars, or a duration such as 1y.")] = None,
    test: Annotated[str | None, _fold_option("A test period: bars, or a duration such as 1M.")] = None,
    gap: Annotated[str | None, _fold_option("What to skip before each test period.", "0")] = None,
    validation: Annotated[
        str | None, _fold_option("The part of --train that settings are chosen on.", "0.2; 0.8 for a rule")
    ] = None,
    expand: Annotated[
        bool | None, _fold_option("Learn from the first bar on, or move.", "slide with --train", "--expand/--slide")
    ] = None,
    warm_start: Annotated[bool, _fold_option("Start from the last fold's weights.", False, "--warm-start")] = False,
    jobs: Annotated[int | None, typer.Option(help="Trials at once on this machine.", show_default="the cores")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Start Ray on this machine, or join the cluster there.")
    ] = None,
    code: Code = None,
    as_json: AsJson = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Train and test over walk-forward folds, seeds and settings, and judge the whole."""
    from btprep import sweeps
    from btprep.cli.jobs import plan_job, read_for_market
    from btprep.sweeps.folder import REPORT
    from btprep.sweeps.plans import AgentFactory

    lengths = {"train": train, "test": test, "gap": gap, "validation": validation}
    given = {name: length for name, length in lengths.items() if length is not None}
    walk = sweeps.Folds(folds, expand=expand, warm_start=warm_start, **given)
    settings, job = _read_settings(vary or []), plan_job(data, config, reading, fee, policy=rule_table(rule))
    base = (job.with_algorithm(algorithm) if algorithm else job).config
    bars, _ = read_for_market(data, base.data, base.market)
    factory = AgentFactory(base, load_code(code) if code else {})
    try:
        result = sweeps.sweep(
            bars,
            factory,
            settings,
            draws=draws,
            folds=walk,
            seeds=seeds,
            steps=steps,
            trials=trials,
            out=out,
            keep_agents=keep_agents,
            jobs=jobs,
            ray=ray or False,
        )
    except KeyboardInterrupt:
        say("Stopped. The trials that had finished are kept, and the same command goes on from them.")
        raise
    print(json.dumps(result.summary()) if as_json else result)
    say(f"The report is {result.out / REPORT}")
    if not result.verdict:
        raise TrainingError("Every chosen trial failed. The report lists their errors.")
    if keep_agents and not result.describe_failures():
        say(f"The last fold chose: {', '.join(map(str, result.runs().values()))}")


def _read_settings(flags: list[str]) -> dict[str, Any]:
    """Parse the --set flags into the `settings` of `btprep.sweep`."""
    settings = {}
    for flag in flags:
        key, _, text = map(str.strip, flag.partition("="))
        if not text or key in settings:
            raise ConfigError(f"--set {flag} must give a key once, with all its values, as in policy.cell=lstm,gru.")
        values = _read_values(key, text)
        is_range = len(values) == 1 and isinstance(values[0], dict) and values[0].keys() & {"low", "high"}
        settings[key] = values[0] if is_range else values
    return settings


def _read_values(key: str, text: str) -> list[Any]:
    """Parse TOML values between commas, among which a plain name needs no quotes."""
    if re.fullmatch(r"\w+( *, *\w+)*", text):
        text = re.sub(r"\b(?!(?:true|false)\b)[A-Za-z_]\w*", r'"\g<0>"', text)
    try:
        return tomllib.loads(f"values = [{text}]")["values"]
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(
            f"--set {key} has the values {text}, but they must be written as in a config, with commas between them: "
            "0.001,0.0003 or [32],[64,64] or lstm,gru."
        ) from error
