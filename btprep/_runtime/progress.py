"""The progress bar of training and of sweeps."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeRemainingColumn

UpdateBar = Callable[[int, str, bool], None]


@contextmanager
def open_bar(
    text: str, done: int, total: int | None, *, quiet: bool = False, speed_period: float = 30
) -> Iterator[UpdateBar]:
    """Show a live bar on standard error, and yield `update(done, text, log)` to move it.

    If standard error is not a terminal there is no bar, and updates with `log` set are printed as plain lines. The time
    left is estimated from the last `speed_period` seconds.
    """
    is_tty = sys.stderr.isatty()
    console = Console(stderr=True, force_terminal=is_tty, force_jupyter=False, highlight=False, quiet=quiet)
    columns = BarColumn(), "{task.description}", TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(
        *columns, console=console, disable=not is_tty, redirect_stdout=False, speed_estimate_period=speed_period
    ) as bar:
        task = bar.add_task(text, completed=done, total=total)

        def update(done: int, text: str, log: bool) -> None:
            bar.update(task, completed=done, description=text)
            if log and not is_tty:
                console.print(text, soft_wrap=True)

        yield update
