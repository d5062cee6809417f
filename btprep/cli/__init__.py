"""The `btprep` command: arguments and printing only. Each command imports what it needs when it runs."""

import os
import sys
import warnings
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from btprep._runtime.interrupts import stopping_gracefully
from btprep._version import __version__
from btprep.cli.arguments import Command, Group
from btprep.cli.backtest import backtest, report
from btprep.cli.inspect import inspect
from btprep.cli.predict import export, predict, replay
from btprep.cli.profile import profile
from btprep.cli.sweep import SweepCommand, sweep
from btprep.cli.terminal import say
from btprep.cli.train import init, train
from btprep.errors import BtprepError

READER_GONE, USER_ERROR = 1, 2
KILLED_BY = 128  # as in a shell, the status after a signal is 128 plus its number

app = typer.Typer(
    help="Train, backtest and run trading agents on price bars.",
    cls=Group,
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
        app.command(cls=SweepCommand if command is sweep else Command, rich_help_panel=panel)(command)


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
    with stopping_gracefully() as signals:
        try:
            try:
                app()
            finally:
                print(end="", flush=True)  # here, where a failure can be explained
        except BtprepError as error:
            _fail(str(error))
        except MemoryError:
            _fail("The memory is full. Use fewer bars, smaller batches or a smaller model.")
        except BrokenPipeError:  # the reader has had enough, as `head` does
            _discard_output()
            sys.exit(READER_GONE)
        except OSError as error:
            _discard_output()
            place = error.filename or "the output"
            _fail(f"Cannot use {place}: {error.strerror or error}.")
        except (SystemExit, KeyboardInterrupt):
            if signals:  # all is saved, and Python's own exit would wait for the compiler
                os._exit(KILLED_BY + signals[0])
            raise


def _fail(message: str) -> NoReturn:
    with suppress(OSError):  # standard error may be as full as the output
        say(f"error: {message}")
    sys.exit(USER_ERROR)


def _discard_output() -> None:
    """Drop what standard output cannot take, or Python would try again as it exits and print a traceback."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
