"""The one way in for price data."""

import io
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import pandas as pd

from btprep.data.checks import check_rows
from btprep.data.dates import ORDERS
from btprep.data.files import find_files, open_table
from btprep.data.joining import join_parts
from btprep.data.jumps import warn_of_splits
from btprep.data.options import ReadOptions
from btprep.data.report import Report
from btprep.data.rows import Rows, read_rows
from btprep.data.spacing import bar_size
from btprep.data.symbols import choose_series, file_symbols
from btprep.data.table import FrameTable, Table, with_names
from btprep.data.times import UnsettledOrder
from btprep.errors import BtprepWarning, DataError

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | pd.Series

_WHOLE = (str, bytes, dict, io.IOBase, pd.DataFrame, pd.Series)  # iterable, but not lists of sources


def read_bars(source: Source | Iterable[Source], **options: Any) -> pd.DataFrame | dict[str, pd.DataFrame]:
    """Read price bars from a file, a pattern, a folder, a DataFrame, or a list of those.

    The result has a rising index named `time`, then float64 `open`, `high`, `low`, `close`, `volume` and any other
    columns of numbers. With `all_symbols=True` it is a `{symbol: DataFrame}`. The layout is worked out from the
    content, and `options` are the fields of `btprep.data.ReadOptions`.

    Raises DataError where two readings fit or the bars make no sense. Whatever is dropped gets a BtprepWarning.
    """
    settings = ReadOptions(**options)
    series, report = read_series(source, settings)
    for message in dict.fromkeys(report.warnings):
        warnings.warn(message, BtprepWarning, stacklevel=2)
    return series if settings.all_symbols else series.popitem()[1]


def read_series(
    source: Source | Iterable[Source], options: ReadOptions, names: Sequence[str] = ()
) -> tuple[dict[str, pd.DataFrame], Report]:
    """The bars by symbol, and the account of how they were read. `names` are for a table with no header."""
    report = Report()
    chosen = choose_series(_read_tables(_open_tables(source, options, report, names), options, report), options, report)
    series = {}
    for symbol in list(chosen):
        parts = [check_rows(rows, options, report) for rows in chosen.pop(symbol)]
        bars = join_parts(parts, options, report)
        if options.times_at_end:
            bars = bars.set_axis((bars.index - bar_size(bars)).as_unit("us"))
        warn_of_splits(bars, symbol, report)
        series[symbol] = bars
    return series, report


def _open_tables(
    source: Source | Iterable[Source], options: ReadOptions, report: Report, names: Sequence[str]
) -> list[tuple[str, Table]]:
    """Each table, with the symbol that its name suggests."""
    items = [source] if isinstance(source, _WHOLE) or not isinstance(source, Iterable) else list(source)
    for item in items:
        if not isinstance(item, str | os.PathLike | pd.DataFrame | pd.Series):
            raise DataError(f"Bars come from a path, a DataFrame or a list of those, not from {type(item).__name__}.")
    if not items:
        raise DataError("No files were given to read bars from.")
    frames = [pd.DataFrame(item) for item in items if isinstance(item, pd.DataFrame | pd.Series)]
    paths = find_files([item for item in items if isinstance(item, str | os.PathLike)], report)
    opened = [with_names(open_table(path, options), names, options) for path in paths]
    tables = list(zip(file_symbols(paths), opened, strict=True))
    for number, frame in enumerate(frames, 1):
        tables.append(("DataFrame", FrameTable(frame, f"DataFrame {number}" if len(frames) > 1 else "The DataFrame")))
    return tables


def _read_tables(tables: list[tuple[str, Table]], options: ReadOptions, report: Report) -> list[tuple[str, Rows]]:
    """A file with only the first days of a month takes its order of day and month from the rest of its series."""
    found: dict[int, list[Rows]] = {}
    unsettled = {}
    for at, (_, table) in enumerate(tables):
        try:
            found[at] = read_rows(table, options, report)
        except UnsettledOrder as error:
            unsettled[at] = str(error)
    for at, message in unsettled.items():
        symbol, table = tables[at]
        siblings = [other for other in found if tables[other][0] == symbol and tables[other][1].names == table.names]
        orders = {found[other][0].times.spelling for other in siblings} & ORDERS.keys()
        if len(orders) != 1:
            raise DataError(message)
        found[at] = read_rows(table, options.model_copy(update={"date_order": orders.pop()}), report)
    return [(tables[at][0], rows) for at in sorted(found) for rows in found[at]]
