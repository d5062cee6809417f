"""The commands `btprep predict`, `btprep replay` and `btprep export`."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from btprep.cli.arguments import AsJson, Code, Run, Symbols, split_symbols, with_read_options
from btprep.cli.loading import load_agent
from btprep.cli.terminal import say
from btprep.data.io.options import ReadOptions
from btprep.errors import ConfigError
from btprep.storage.folder import digest_of, read_manifest, require_run

if TYPE_CHECKING:
    from btprep.live.model import TradingModel

CHUNK_BYTES = 2**16


class ModelFile(NamedTuple):
    """What `predict` trades with: a run or an ONNX export. Only a run's `model` has to wait for TensorFlow."""

    reading: Mapping[str, Any]  # the options for reading bars that it was trained with
    digest: str
    bar_seconds: float
    model: Callable[[], "TradingModel"]


def _is_export(path: Path) -> bool:
    return not path.is_dir() and (path.is_file() or path.suffix.lower() == ".onnx")


def _open_run(run: Path, files: list[str], code: Path | None) -> ModelFile:
    from btprep.cli.jobs import inherited_options

    size = (read_manifest(run)["bars"] or {}).get("bar_seconds", 0)
    reading = inherited_options(run, files)
    return ModelFile(reading, digest_of(run), size, lambda: load_agent(run, code)._trading_model())


def _open_export(path: Path) -> ModelFile:
    from btprep.live.onnx.model import OnnxModel

    model = OnnxModel(path)
    return ModelFile(model.reading, model.digest, model.schema.bar_seconds if model.schema else 0, lambda: model)


def _of_the_account(text: str) -> Any:
    return typer.Option(help=text, metavar="NUMBER|COLUMN", rich_help_panel="A real account")


def _of_symbols(text: str) -> Any:
    return typer.Option(help=text, metavar="A,B")


def _of_files(text: str, default: str | bool = False) -> Any:
    return typer.Option(help=text, metavar="FILE", show_default=default)


@with_read_options
def predict(
    run: Annotated[Path, typer.Argument(help="The folder of a trained agent, or its export as a .onnx file.")],
    data: Annotated[list[str] | None, typer.Argument(help="Price files. With none, or -, standard input.")] = None,
    state: Annotated[Path | None, typer.Option(help="Go on from this file, and keep it. It is made if absent.")] = None,
    history: Annotated[list[str] | None, _of_files("Earlier bars to warm up on, which get no answer.")] = None,
    take_over: Annotated[Path | None, typer.Option(help="Another agent's state, whose account goes on.")] = None,
    skip_seen: Annotated[bool, typer.Option("--skip-seen", help="Pass over bars that are not after the last.")] = False,
    symbols: Symbols = None,
    add: Annotated[str | None, _of_symbols("Trade these too, warmed up on their bars in --history or DATA.")] = None,
    remove: Annotated[str | None, _of_symbols("Stop trading these, and order their sale.")] = None,
    code: Code = None,
    all_closed: Annotated[bool, typer.Option("--all-closed", help="No bar in the input is still forming.")] = False,
    restate: Annotated[list[str] | None, _of_files("Go on from this history, as after a split.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Trade again after a halt. Give it once.")] = False,
    confirm: Annotated[bool, typer.Option("--confirm", help="Believe the last bar, if doubted. Give it once.")] = False,
    journal: Annotated[Path | None, typer.Option(help="Add each bar, decision and order to this file.")] = None,
    units: Annotated[str | None, _of_the_account("The units held. For several symbols, as in eth=2,btc=0.")] = None,
    equity: Annotated[str | None, _of_the_account("The account's value at the close.")] = None,
    entry: Annotated[str | None, _of_the_account("The average price paid, which stops are measured from.")] = None,
    *,
    reading: dict[str, Any],
) -> None:
    """Print a JSON line with the target position and the order for each bar of a file or a pipe."""
    from btprep._runtime.locks import lock_beside, one_process
    from btprep.cli.jobs import merge_options
    from btprep.data.io.files import find_files
    from btprep.live.downloads import is_up_to_date
    from btprep.live.predicting import Predictor, RealAccount, needs_symbols
    from btprep.live.saving import read_state
    from btprep.live.trader import Trader

    files = [] if data in (None, ["-"]) else data or []
    source = _open_export(run) if _is_export(run) else _open_run(run, files, code)
    find_files(files)  # so that a wrong path is refused before TensorFlow loads
    if state and journal and state.resolve() == journal.resolve():
        raise ConfigError(f"--state and --journal both name {state}. Give each a file of its own.")
    joining, leaving = split_symbols(add) or [], split_symbols(remove) or []
    if both := set(joining) & set(leaving):
        raise ConfigError(f"--add and --remove both name {min(both)}. Choose one.")
    with ExitStack() as locks:
        for kept in filter(None, (state, journal)):
            refusal = f"Another btprep predict is using {kept}. Wait for it to end, or give this one its own file."
            locks.enter_context(one_process(lock_beside(kept), refusal))
        resuming = state is not None and state.exists()
        if resuming and take_over and state != take_over:
            raise ConfigError(f"{state} has an account of its own. Leave out --take-over, or name a new state file.")
        inherited = dict(source.reading)
        if not files or reading.get("symbol") or reading.get("join"):
            inherited.pop("all_symbols", None)
        given = merge_options(inherited, reading)
        account = RealAccount.from_flags(units=units, equity=equity, entry=entry)
        if state and resuming and files and skip_seen and not (restate or resume or confirm or add or remove):
            earlier, size = read_state(state), source.bar_seconds
            if earlier.header.run == source.digest and is_up_to_date(earlier, files, history or [], given, size):
                return
        model = source.model()
        if state and resuming and take_over and read_state(state).header.agent == model.identity:
            take_over = None  # an earlier start has done it
        saved = state if resuming and not take_over else None
        asked = split_symbols(symbols)
        trader = Trader(model, saved, symbols=asked, take_over=take_over, journal=journal, all_closed=all_closed)
        if needs_symbols(trader, asked) and not given.get("symbol"):
            given.setdefault("all_symbols", True)
        trader.notes.run, options = source.digest, ReadOptions(**given)
        predictor = Predictor(trader, state, options, skip_seen, partial(print, flush=True), account, confirm)
        if resume:
            trader.resume()
        predictor.change_symbols(joining, leaving, [history or [], files])
        if restate:
            predictor.restate(restate)
        if history:
            predictor.catch_up(history)
        if files:
            predictor.run_files(files)
        else:
            if sys.stdin.isatty():
                say("Reading bars from standard input, one to a line. End with Ctrl-D.")
            predictor.run_pipe(iter(partial(sys.stdin.buffer.read1, CHUNK_BYTES), b""))  # type: ignore[union-attr]


def replay(
    run: Run,
    journal: Annotated[Path, typer.Argument(help="What predict --journal, or a trader, has kept.")],
    code: Code = None,
    as_json: AsJson = False,
) -> None:
    """Backtest the bars in a journal, and show where the account parted from that."""
    require_run(run)
    agent = load_agent(run, code)
    from btprep.live.replaying import replay_journal

    found = replay_journal(agent._state.strategy, agent.market, journal)
    print(json.dumps(found.summary()) if as_json else found)


def export(
    run: Run,
    out: Annotated[
        Path | None, typer.Option(help="A .onnx file, or a folder for a SavedModel.", show_default="RUN/export")
    ] = None,
    symbols: Symbols = None,
    code: Code = None,
    check_on: Annotated[list[str] | None, _of_files("Price files to check an ONNX file on.", "made-up bars")] = None,
    all_inputs: Annotated[
        bool, typer.Option("--all-inputs", help="Make an ONNX file require its optional inputs, as for Node.js.")
    ] = False,
) -> None:
    """Write one model, from raw bars to an order, that runs without btprep: an ONNX file or a SavedModel."""
    from btprep.cli.jobs import FOR_ANY_FILE, inherited_options, read_like
    from btprep.live.onnx.file import is_onnx

    require_run(run)
    out, asked = out or run / "export", split_symbols(symbols)
    reading = {name: x for name, x in inherited_options(run, []).items() if name in FOR_ANY_FILE}
    bars = read_like(run, check_on, None, {"all_symbols": True} if asked else {})[1] if check_on else None
    load_agent(run, code)._export(out, asked, None, bars, all_inputs, reading)
    use = "Give it to btprep predict, or to any ONNX runtime." if is_onnx(out) else "Open it with tf.saved_model.load."
    say(f"Saved the model in {out}. {use}")
