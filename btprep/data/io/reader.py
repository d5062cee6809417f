"""`read_bars`, the one way in for price data."""

import io
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import pandas as pd
import pyarrow as pa

from btprep._docstrings import lists_options
from btprep.data.io.checks import CheckedBars
from btprep.data.io.files import SUFFIXES, find_files, open_table
from btprep.data.io.joining import make_series, warn_of_splits
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.rows import Rows, read_rows
from btprep.data.io.table import FrameTable, Table, with_names
from btprep.data.io.times import MONTH_NUMBERS, ORDERS, AmbiguousDateOrder
from btprep.data.names import folded
from btprep.errors import BtprepWarning, DataError, listed


@runtime_checkable
class ArrowTable(Protocol):
    """Any table that can hand its columns to Arrow, as those of Polars and DuckDB can."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | pd.Series | ArrowTable

UNNAMED = "DataFrame"  # the symbol of a table that is no file
_WHOLE = (str, bytes, dict, io.IOBase, pd.Series, ArrowTable)  # iterable, but not lists of sources

# In a file's name, these tell one segment of a series from the next.
_SEGMENT = re.compile(r"(?:19|20)\d\d(?:[01]\d(?:[0-3]\d)?)?|(?:q|part)?\d{0,3}|part|to|copy", re.IGNORECASE)


@lists_options(ReadOptions)
def read_bars(source: Source | Iterable[Source], **options: Any) -> pd.DataFrame | dict[str, pd.DataFrame]:
    """Read price bars, working out the layout from the content. Whatever is dropped gets a `BtprepWarning`.

    Args:
        source: a file, a pattern or a folder; a pandas, Polars or Arrow table; or a list of those.
        **options: what the content leaves open, such as `date_order="dmy"` or `timezone="America/New_York"`, and what
            to make of it, such as `resample="1h"`, `adjusted=False` or `symbol="ABC"`.

    Returns:
        A DataFrame with a rising index `time` of each bar's start, and the float64 columns `open`, `high`, `low`,
        `close`, `volume` and any others of numbers. With `all_symbols=True`, `{symbol: DataFrame}`.

    Raises:
        DataError: where two readings fit or the bars make no sense. It names the option that settles the matter.

    Example:
        hourly = bp.read_bars("prices.csv", resample="1h")
    """
    settings = ReadOptions(**options)
    series, report = read_series(source, settings)
    for message in dict.fromkeys(report.warnings):
        warnings.warn(message, BtprepWarning, stacklevel=2)
    return series if settings.all_symbols else series.popitem()[1]


def read_series(
    source: Source | Iterable[Source], options: ReadOptions, names: Sequence[str] = ()
) -> tuple[dict[str, pd.DataFrame], ReadReport]:
    """Return the bars by symbol, and the report of how they were read. `names` are for a table with no header."""
    report = ReadReport()
    chosen = choose_series(_read_tables(_open_tables(source, options, report, names), options, report), options, report)
    series = {}
    for symbol in list(chosen):
        parts = [CheckedBars(rows, options, report) for rows in chosen.pop(symbol)]
        series[symbol] = make_series(symbol, parts, options, report)
        series[symbol].attrs = {} if symbol == UNNAMED else {"name": symbol}  # for a report's heading
        warn_of_splits(series[symbol], symbol, report)
    return series, report


def _open_tables(
    source: Source | Iterable[Source], options: ReadOptions, report: ReadReport, names: Sequence[str]
) -> list[tuple[str, Table]]:
    """Each table, with the symbol that its name suggests."""
    items = [source] if isinstance(source, _WHOLE) or not isinstance(source, Iterable) else list(source)
    for item in items:
        if not isinstance(item, str | os.PathLike | pd.Series | ArrowTable):
            raise DataError(f"Bars come from a path, a DataFrame or a list of those, not from {type(item).__name__}.")
    if not items:
        raise DataError("No files were given to read bars from.")
    frames = [_as_frame(item) for item in items if not isinstance(item, str | os.PathLike)]
    paths = find_files([item for item in items if isinstance(item, str | os.PathLike)], report)
    opened = [with_names(open_table(path, options), names, options) for path in paths]
    tables = list(zip(file_symbols(paths), opened, strict=True))
    for number, frame in enumerate(frames, 1):
        tables.append((UNNAMED, FrameTable(frame, f"DataFrame {number}" if len(frames) > 1 else "The DataFrame")))
    return tables


def _as_frame(table: pd.DataFrame | pd.Series | ArrowTable) -> pd.DataFrame:
    try:
        return pd.DataFrame(table) if isinstance(table, pd.DataFrame | pd.Series) else pa.table(table).to_pandas()
    except pa.ArrowException as error:
        raise DataError(f"The {type(table).__name__} is not a table of times and prices: {error}") from None


def _read_tables(tables: list[tuple[str, Table]], options: ReadOptions, report: ReadReport) -> list[tuple[str, Rows]]:
    """Read each table's rows.

    A file with only the first days of a month takes its order of day and month from the rest of its series.
    """
    found: dict[int, list[Rows]] = {}
    unsettled = {}
    for at, (_, table) in enumerate(tables):
        try:
            found[at] = read_rows(table, options, report)
        except AmbiguousDateOrder as error:
            unsettled[at] = str(error)
    for at, message in unsettled.items():
        symbol, table = tables[at]
        siblings = [other for other in found if tables[other][0] == symbol and tables[other][1].names == table.names]
        orders = {found[other][0].times.spelling for other in siblings} & ORDERS.keys()
        if len(orders) != 1:
            raise DataError(message)
        found[at] = read_rows(table, options.model_copy(update={"date_order": orders.pop()}), report)
    return [(tables[at][0], rows) for at in sorted(found) for rows in found[at]]


def file_symbols(paths: list[Path]) -> list[str]:
    """Guess symbols from paths, without dates and the folder that all share: "orcl" for data/orcl-1995-2014.txt."""
    paths = [path.absolute() for path in paths]
    root = Path(os.path.commonpath([path.parent for path in paths] or [Path()]))
    return [_without_segments(path.relative_to(root)) or root.name for path in paths]


def choose_series(found: list[tuple[str, Rows]], options: ReadOptions, report: ReadReport) -> dict[str, list[Rows]]:
    """Group the rows into the series to be read. They come paired with the symbol that their file's name gives."""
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


def _without_segments(path: Path) -> str:
    while path.suffix.lower() in SUFFIXES:
        path = path.with_suffix("")
    words = re.split(r"[-_ ()/\\]+|\.(?=\d)|(?<=[A-Za-z])(?=(?:19|20)\d\d)", str(path))
    kept = [word for word in words if not _SEGMENT.fullmatch(word)]
    return "_".join(kept[:1] + [word for word in kept[1:] if word.lower() not in MONTH_NUMBERS])
