"""`read_bars`, which runs the steps that turn files and DataFrames into bars."""

import contextlib
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
import pandas as pd
import pyarrow as pa

from btprep._docstrings import lists_options
from btprep.data.calendar import are_days
from btprep.data.io.files import SUFFIXES, find_files, open_table
from btprep.data.io.format import Format, recall, updated
from btprep.data.io.joining import make_series
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.parse import Rows, parse
from btprep.data.io.sniff import sniff
from btprep.data.io.table import FrameTable, Table
from btprep.data.io.times import MONTH_NUMBERS, AmbiguousDateOrder
from btprep.data.io.validate import validate
from btprep.data.names import folded
from btprep.errors import DataError, listed


@runtime_checkable
class ArrowTable(Protocol):
    """Any table that can hand its columns to Arrow, as those of Polars and DuckDB can."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | pd.Series | ArrowTable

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
        `close`, `volume` and any others of numbers. With `all_symbols=True`, `{symbol: DataFrame}`. Prices are adjusted
        for dividends, splits and rolls if the columns say how, and the traded close is then in `raw_close`.

    Raises:
        DataError: where two readings fit or the bars make no sense. It names the option that settles the matter.

    Example:
        hourly = bp.read_bars("prices.csv", resample="1h")
    """
    settings = ReadOptions(**options)
    series, report = read_series(source, settings)
    report.warn()
    return series if settings.all_symbols else series.popitem()[1]


def read_series(
    source: Source | Iterable[Source], options: ReadOptions, known: Sequence[Format] = (), daily: bool = False
) -> tuple[dict[str, pd.DataFrame], ReadReport]:
    """Return the bars by symbol, and the report of how they were read.

    A table with the header of a `known` format is read as that says. `daily` says that the bars last a day or more,
    which a single bar cannot show.
    """
    report = ReadReport()
    tables = _open_tables(source, options, report)
    formats = _sniff_all(tables, options, known, report)
    report.files = {table.origin: each for table, each in zip(tables, formats, strict=True)}
    report.formats = updated(known, formats)
    found = (rows for table in tables for rows in parse(table, report.files[table.origin], options, report))
    chosen, series = _choose_series(list(found), options), {}
    days = {symbol: _are_days(parts) for symbol, parts in chosen.items()}
    daily = daily or any(days.values())
    for symbol, own in days.items():
        local = (daily if own is None else own) and not options.utc_days
        series[symbol] = make_series(symbol, [validate(rows, local) for rows in chosen.pop(symbol)])
    return series, report


def _are_days(parts: list[Rows]) -> bool | None:
    """Return whether one symbol's rows are bars of a day or more, or None if there is only one."""
    times = np.concatenate([rows.times[:100] for rows in parts])
    return are_days(times) if len(times) > 1 else None


def _open_tables(source: Source | Iterable[Source], options: ReadOptions, report: ReadReport) -> list[Table]:
    items = [source] if isinstance(source, _WHOLE) or not isinstance(source, Iterable) else list(source)
    for item in items:
        if not isinstance(item, str | os.PathLike | pd.Series | ArrowTable):
            raise DataError(f"Bars come from a path, a DataFrame or a list of those, not from {type(item).__name__}.")
    if not items:
        raise DataError("No files were given to read bars from.")
    frames = [_as_frame(item) for item in items if not isinstance(item, str | os.PathLike)]
    paths = find_files([item for item in items if isinstance(item, str | os.PathLike)], report)
    tables = [open_table(path, options) for path in paths]
    for table, symbol in zip(tables, _file_symbols(paths), strict=True):
        table.symbol = symbol
    for number, frame in enumerate(frames, 1):
        tables.append(FrameTable(frame, f"DataFrame {number}" if len(frames) > 1 else "The DataFrame"))
    return tables


def _as_frame(table: pd.DataFrame | pd.Series | ArrowTable) -> pd.DataFrame:
    try:
        return pd.DataFrame(table) if isinstance(table, pd.DataFrame | pd.Series) else pa.table(table).to_pandas()
    except pa.ArrowException as error:
        raise DataError(f"The {type(table).__name__} is not a table of times and prices: {error}") from None


def _sniff_all(tables: list[Table], options: ReadOptions, known: Sequence[Format], report: ReadReport) -> list[Format]:
    """Find each table's format. Tables with one header help each other.

    A file with only the first days of a month takes its order of dates from the rest of its series, and one in which
    a symbol alone makes the times unique takes the longer key that another needs.
    """
    found = {}
    for table in tables:
        with contextlib.suppress(AmbiguousDateOrder):
            found[table] = sniff(table, options, recall(known, table.layout), report.warnings)
    for table in [table for table in tables if table not in found]:
        siblings = [each for other, each in found.items() if other.symbol == table.symbol]
        found[table] = sniff(table, options, recall(siblings, table.layout), report.warnings)
    keyed = {x.names: x for x in sorted(found.values(), key=Format.key_length) if x.key_length()}
    for table, each in found.items():
        if each.key_length() < (best := keyed.get(each.names, each)).key_length():
            found[table] = each.model_copy(update={"groups": best.groups, "numeric": best.numeric})
    return [found[table] for table in tables]


def _file_symbols(paths: list[Path]) -> list[str]:
    """Guess symbols from paths, without dates and the folder that all share: "orcl" for data/orcl-1995-2014.txt."""
    paths = [path.absolute() for path in paths]
    root = Path(os.path.commonpath([path.parent for path in paths] or [Path()]))
    return [_without_segments(path.relative_to(root)) or root.name for path in paths]


def _choose_series(found: list[Rows], options: ReadOptions) -> dict[str, list[Rows]]:
    """Group the rows into the series to be read."""
    series = defaultdict(list)
    for rows in found:
        series[rows.name].append(rows)
    if options.all_symbols:
        return dict(series)
    if options.symbol:
        return {(symbol := _pick(series, options.symbol)): series[symbol]}
    named = list(dict.fromkeys(rows.symbol for rows in found if rows.symbol))
    if len(named) > 1 and not options.join:
        origins = list(dict.fromkeys(rows.table.origin for rows in found))
        from_a_column = found[0].columns.key
        unless = f" If those are no symbols, set {option('columns', {'symbol': ''})}." if from_a_column else ""
        raise DataError(
            f"{origins[0] + ' has' if len(origins) == 1 else 'The files have'} the symbols {listed(named)}. "
            f"Pick one, as with {option('symbol', named[0])}, or read each apart with {option('all_symbols')}.{unless}"
        )
    return {next(iter(named or series)): found}


def _pick(series: dict[str, list[Rows]], symbol: str) -> str:
    """Return the name that is the symbol or, failing that, the file's name or long key that has it as a word."""
    names = list(series)
    compound = [name for name in names if not (rows := series[name][0]).symbol or len(rows.columns.key) > 1]
    matches = [name for name in names if name == symbol] or [name for name in names if folded(name) == folded(symbol)]
    matches = matches or [name for name in compound if f"_{folded(symbol)}_" in f"_{folded(name)}_"]
    if len(matches) != 1:
        problem = "matches several symbols" if matches else "is not among the symbols"
        raise DataError(f"{symbol!r} {problem}: {listed(matches or names)}. Set symbol (--symbol) to one of them.")
    return matches[0]


def _without_segments(path: Path) -> str:
    """Return a path's words without its extensions, dates and part numbers."""
    while path.suffix.lower() in SUFFIXES:
        path = path.with_suffix("")
    words = re.split(r"[-_ ()/\\]+|\.(?=\d)|(?<=[A-Za-z])(?=(?:19|20)\d\d)", str(path))
    kept = [word for word in words if not _SEGMENT.fullmatch(word)]
    return "_".join(kept[:1] + [word for word in kept[1:] if word.lower() not in MONTH_NUMBERS])
