"""The `btprep` command: arguments and printing only. Each command imports what it needs when it runs."""

import os
import sys
import warnings
from typing import Annotated

import typer

from btprep._version import __version__
from btprep.cli.backtest import backtest, report
from btprep.cli.inspect import inspect
from btprep.cli.predict import export, predict, replay
from btprep.cli.profile import profile
from btprep.cli.sweep import SweepCommand, sweep
from btprep.cli.terminal import say
from btprep.cli.train import init, train
from btprep.errors import BtprepError

USER_ERROR, INTERRUPTED = 2, 130

app = typer.Typer(
    help="Train, backtest and run trading agents on price bars.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for panel, commands in {
    "Research": (inspect, train, backtest, report, sweep),
    "Live bars": (predict, replay, export),
    "Settings and speed": (init, profile),
}.items():
    for command in commands:
        app.command(cls=SweepCommand if command is sweep else None, rich_help_panel=panel)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"btprep {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Typer takes the flags that belong to no command from this signature."""


def main() -> None:
    """Run the command line, with btprep's errors and warnings as single lines on standard error."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    try:
        app()
    except BtprepError as error:
        say(f"error: {error}")
        sys.exit(USER_ERROR)
    except SystemExit as stop:
        if stop.code == INTERRUPTED:  # all is saved, and Python's own exit would wait for the compiler
            sys.stdout.flush()
            os._exit(INTERRUPTED)
        raise
