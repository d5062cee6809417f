"""What the commands print. Results go to standard output, and everything else to standard error."""

import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from btprep.plugins import Named, run_file

if TYPE_CHECKING:
    from btprep.evaluation import Result

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Code = Annotated[Path | None, typer.Option(help="A Python file to run, with your own encoders, policies or layers.")]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def load_tensorflow() -> None:
    """Without its banner, which it writes straight to the file descriptor before any log level applies."""
    kept = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        importlib.import_module("tensorflow")
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def load_code(path: Path | None) -> Named:
    """TensorFlow, and then what the user's file defines."""
    load_tensorflow()
    return run_file(path) if path else {}


def describe(title: str, result: "Result") -> str:
    summary = result.summary()
    lines = [
        f"{title}: {summary['bars']:,} bars, {summary['start']} to {summary['end']}, net of costs",
        f"  agent         {result.total_return:+12,.2%}   trades: {summary['trades']:,}",
        f"  buy and hold  {result.buy_and_hold_return:+12,.2%}",
    ]
    if summary["ruined_at"]:
        lines.append(f"  The account was ruined at {summary['ruined_at']}, and stayed flat from then on.")
    return "\n".join(lines)
