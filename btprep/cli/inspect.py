"""`btprep inspect`: how price files were understood, and what is odd about their bars."""

import json
from collections.abc import Iterator
from typing import Any

from btprep.cli.arguments import AsJson, Data, with_read_options
from btprep.data.io.options import ReadOptions
from btprep.errors import counted


@with_read_options
def inspect(data: Data, as_json: AsJson = False, *, reading: dict[str, Any]) -> None:
    """Show how price files are read: columns, dropped rows, bar size, gaps, jumps and padding."""
    from btprep.data.survey import survey  # pandas is slow to load, and --help does not need it

    found = survey(data, ReadOptions(**reading))
    print(json.dumps(found, allow_nan=False) if as_json else "\n".join(map(_printable, _lines(found))))


def _lines(found: dict[str, Any]) -> Iterator[str]:
    for file in found["files"]:
        yield from _section(file["file"], _file_rows(file))
    for series in found["series"]:
        yield from _section(series["symbol"], _series_rows(series))
    yield f"Dropped {counted(sum(drop['rows'] for drop in found['dropped']), 'row')} in all."
    yield from (f"  {warning}" for warning in found["warnings"])


def _section(title: str, rows: Iterator[tuple[str, str]]) -> Iterator[str]:
    yield title
    yield from (f"  {label:<10}{text}" for label, text in rows)
    yield ""


def _file_rows(file: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "separator" in file:
        header = f"header on line {file['header_line']}" if file["header_line"] else "no header"
        marks = f"separator {file['separator']!r}, decimal mark {file['decimal']!r}"
        yield "layout", f"{file['encoding'] or 'workbook'}, {marks}, {header}, bars from line {file['first_line']}"
    yield "columns", ", ".join(f"{role} = {name}" for role, name in file["columns"].items())
    if file["unused_columns"]:
        yield "unused", ", ".join(file["unused_columns"])
    yield "times", "written as dates, with any time of day" if file["times"] == "dates" else file["times"]


def _series_rows(series: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "bars", f"{series['bars']:,}, from {series['start']} to {series['end']}"
    yield "zone", series["timezone"] or "none: times are as written"
    yield "bar size", series["bar_size"] or "unknown"
    yield "close", f"{series['lowest_close']:g} to {series['highest_close']:g}"
    yield "gaps", f"{series['gaps']:,}"
    yield from (("", f"{gap['length']} after {gap['after']}") for gap in series["longest_gaps"])
    yield "jumps", f"{series['jumps']:,}"
    yield from (("", f"{jump['change']:+.1%} at {jump['time']}") for jump in series["largest_jumps"])
    yield "padded", f"{counted(series['padded_runs'], 'run')} of bars at one price with no volume"
    yield from (("", f"{run['bars']:,} bars from {run['start']}") for run in series["longest_padded_runs"])
    if change := series["volume_change"]:
        yield "volume", f"becomes {change['factor']:.3g} times as large at {change['time']}: has its unit changed?"


def _printable(line: str) -> str:
    """Escape control characters, since names come from the user's file and must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
