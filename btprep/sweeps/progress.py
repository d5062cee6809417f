"""How many of a sweep's trials have ended."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import rich.console
import rich.progress

LINES_IN_A_LOG = 20
HOUR = 3600  # trials end too seldom for the bar's usual half minute to give a speed


@contextmanager
def progress_bar(done: int, total: int, *, shown: bool) -> Iterator[Callable[[bool], None]]:
    """A live bar on standard error, or a few plain lines where that is no terminal."""
    console = rich.console.Console(
        stderr=True, force_terminal=sys.stderr.isatty(), force_jupyter=False, quiet=not shown
    )
    columns = (
        rich.progress.BarColumn(),
        "{task.description}",
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    options: dict[str, Any] = {"disable": not console.is_terminal, "redirect_stdout": False}
    with rich.progress.Progress(*columns, console=console, speed_estimate_period=HOUR, **options) as bar:
        task, failures = bar.add_task(f"{done:,}/{total:,} trials", completed=done, total=total), 0

        def advance(failed: bool) -> None:
            nonlocal done, failures
            done, failures = done + 1, failures + failed
            text = f"{done:,}/{total:,} trials" + (f", {failures:,} failed" if failures else "")
            bar.update(task, advance=1, description=text)
            if bar.disable and LINES_IN_A_LOG * done // total > LINES_IN_A_LOG * (done - 1) // total:
                console.print(text, highlight=False)

        yield advance
