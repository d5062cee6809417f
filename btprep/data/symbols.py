"""Which rows belong to which instrument, and which of them the user asked for."""

import os
import re
from collections import defaultdict
from pathlib import Path

from btprep.data.dates import MONTH_NUMBERS
from btprep.data.files import SUFFIXES
from btprep.data.names import folded
from btprep.data.options import ReadOptions, option
from btprep.data.report import Report, listed
from btprep.data.rows import Rows
from btprep.errors import DataError

# In a file's name, these tell one stretch of a series from the next.
_STRETCH = re.compile(r"(?:19|20)\d\d(?:[01]\d(?:[0-3]\d)?)?|(?:q|part)?\d{0,3}|part|to|copy", re.IGNORECASE)


def file_symbols(paths: list[Path]) -> list[str]:
    """What is left of each path without dates and what all share: "orcl" for data/orcl-1995-2014.txt."""
    paths = [path.absolute() for path in paths]
    root = Path(os.path.commonpath([path.parent for path in paths] or [Path()]))
    return [_without_stretches(path.relative_to(root)) or root.name for path in paths]


def choose_series(found: list[tuple[str, Rows]], options: ReadOptions, report: Report) -> dict[str, list[Rows]]:
    """The rows of each series to be read. They come paired with the symbol that their file's name gives."""
    series = defaultdict(list)
    for from_file, rows in found:
        series[rows.symbol or from_file].append(rows)
    if options.all_symbols:
        return dict(series)
    if options.symbol:
        return _pick(series, options.symbol)
    named = list(dict.fromkeys(rows.symbol for _, rows in found if rows.symbol))
    if len(named) > 1 and not options.join:
        origins = list(dict.fromkeys(rows.table.origin for _, rows in found))
        raise DataError(
            f"{origins[0] + ' has' if len(origins) == 1 else 'The files have'} the symbols {listed(named)}. "
            f"Pick one, as with {option('symbol', named[0])}, or read each apart with {option('all_symbols')}."
        )
    if len(series) > 1 and not options.join:
        report.warnings.append(
            f"Joined {listed(list(series))} into one series, though their names differ. If they are one instrument, "
            f"say so with {option('join')}; if not, set {option('all_symbols')}."
        )
    return {next(iter(named or series)): [rows for _, rows in found]}


def _pick(series: dict[str, list[Rows]], symbol: str) -> dict[str, list[Rows]]:
    exact = [name for name in series if name == symbol] or [name for name in series if folded(name) == folded(symbol)]
    in_file_name = [
        name for name in series if not series[name][0].symbol and f"_{folded(symbol)}_" in f"_{folded(name)}_"
    ]
    matches = exact or in_file_name
    if len(matches) != 1:
        problem = "matches several symbols" if matches else "is not among the symbols"
        raise DataError(
            f"{symbol!r} {problem}: {listed(matches or list(series))}. Set symbol (--symbol) to one of them."
        )
    return {matches[0]: series[matches[0]]}


def _without_stretches(path: Path) -> str:
    while path.suffix.lower() in SUFFIXES:
        path = path.with_suffix("")
    words = re.split(r"[-_ ()/\\]+|\.(?=\d)|(?<=[A-Za-z])(?=(?:19|20)\d\d)", str(path))
    kept = [word for word in words if not _STRETCH.fullmatch(word)]
    return "_".join(kept[:1] + [word for word in kept[1:] if word.lower() not in MONTH_NUMBERS])
