"""The `btprep` command: arguments and printing only."""

import sys

import typer

from btprep.errors import BtprepError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """Train recurrent trading agents on price bars."""


def main() -> None:
    try:
        app()
    except BtprepError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
