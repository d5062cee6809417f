"""The progress bars of training, walk-forwards and sweeps."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeRemainingColumn

LINES_IN_A_LOG = 20  # of a count of jobs, where there is no terminal
HOUR = 3600  # jobs end too seldom for the bar's usual half minute to give a speed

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


@contextmanager
def count_jobs(jobs: str, done: int, total: int, *, shown: bool) -> Iterator[Callable[[str], None]]:
    """Show a count such as "3/8 fits". Yield a function to call as each job ends, with a remark to follow the count."""
    with open_bar(f"{done:,}/{total:,} {jobs}", done, total, quiet=not shown, speed_period=HOUR) as update:

        def advance(remark: str) -> None:
            nonlocal done
            done += 1
            log = LINES_IN_A_LOG * done // total > LINES_IN_A_LOG * (done - 1) // total
            update(done, f"{done:,}/{total:,} {jobs}{remark}", log)

        yield advance
