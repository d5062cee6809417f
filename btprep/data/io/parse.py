"""Converts a table's cells, as its format says, to each symbol's times and numbers, and drops titles and footers."""

import dataclasses
import datetime as dt

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks

from btprep.data.bar_rules import COLUMNS
from btprep.data.io.format import Columns, Format
from btprep.data.io.layout import refuse_foreign_bar
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.table import WORDED, Table, is_blank, to_numbers
from btprep.data.io.times import as_labels, read_times
from btprep.data.names import COLUMNS_OF_MIDPOINTS, EVENTS, PRICES, bookkeeping_role, price_role
from btprep.errors import DataError, counted, quoted

_MAX_NOTES = 20_000
_MUST_BE_NUMBERS = (*PRICES, "volume", "ask", "raw_close", *EVENTS)


@dataclasses.dataclass
class Rows:
    """One symbol's rows, with the table and the line that each came from. Each step changes them in place."""

    options: ReadOptions
    report: ReadReport
    columns: Columns
    decimal: str
    symbol: str  # empty if the table names none
    tables: list[Table]
    sources: np.ndarray  # which of the `tables` each row is from
    lines: np.ndarray
    times: np.ndarray  # as each row's own clock showed them, or in UTC once there is a `zone`
    zones: pd.Categorical  # the name of each row's zone, empty for none
    values: dict[str, np.ndarray]  # NaN is a blank, and infinity a cell that is not a number
    zone: dt.tzinfo | None = None  # the one that the times were written in
    given: tuple[str, ...] = ()  # the columns that the table itself had

    @property
    def table(self) -> Table:
        return self.tables[0]

    @property
    def name(self) -> str:
        return self.symbol or self.table.symbol

    @property
    def index(self) -> pd.DatetimeIndex:
        dtype = "datetime64[us, UTC]" if self.zone else "datetime64[us]"
        return pd.DatetimeIndex(self.times.view(np.int64), dtype=dtype, name="time", copy=False)

    def frame(self) -> pd.DataFrame:
        """Return the rows as a DataFrame, with no copy, and several times faster than its constructor would."""
        blocks = [(np.require(x, None, ["C", "W"])[None], np.array([at])) for at, x in enumerate(self.values.values())]
        return create_dataframe_from_blocks(blocks, self.index, pd.Index(list(self.values), dtype="str"))

    def where(self, row: int | np.integer) -> str:
        return self.tables[self.sources[row]].at(self.lines[row])

    def cell(self, row: int, name: str) -> str:
        """Quote a value as it was written, for a message."""
        return quoted(self.table.row(self.lines[row])[self.columns.numbers.get(name, self.columns.numbers["close"])])

    def stamp(self, row: int) -> str:
        """Quote a row's time as it was written, for a message."""
        cells = self.table.row(self.lines[row])
        return quoted(" ".join(cells[at] for at in self.columns.times))

    def keep(self, rows: np.ndarray | slice) -> "Rows":
        self.sources, self.lines = self.sources[rows], self.lines[rows]
        self.times, self.zones = self.times[rows], self.zones[rows]
        for name, values in self.values.items():
            self.values[name] = values[rows]
        return self

    def drop(self, mask: np.ndarray, reason: str, detail: str = "") -> None:
        """Drop the rows in `mask`, and report them. `detail` follows the place of the first."""
        if mask.all():
            raise DataError(f"{self.table.origin} has only rows {reason}{of_symbol(self.symbol)}.")
        if mask.any():
            self.report.drop(int(mask.sum()), reason, self.where(mask.argmax()) + detail)
            self.keep(~mask)


def of_symbol(symbol: str) -> str:
    return f" for {symbol!r}" if symbol else ""


def parse(table: Table, format: Format, options: ReadOptions, report: ReadReport) -> list[Rows]:
    """Convert a table into each symbol's rows, with no guess. The table then lets go of its cells."""
    found = _parse_groups(table, format, options, report)
    return [own for rows, symbols in found for own in ([rows] if symbols is None else _by_symbol(rows, symbols))]


def _parse_groups(
    table: Table, format: Format, options: ReadOptions, report: ReadReport
) -> list[tuple[Rows, pd.Categorical | None]]:
    """Return the rows of each group of columns, and the symbol of each row if there is a key."""
    decimal, found, times = format.decimal or ".", [], {}
    cells = table.cells(format.numeric, decimal)
    table.cells.cache_clear()
    if cells.empty:
        raise DataError(f"{table.origin} has no bars.")
    sources, lines = np.zeros(len(cells), np.int8), cells.index.to_numpy()
    for symbol, columns in format.groups.items():
        if columns.times not in times:
            times[columns.times] = read_times(cells, columns, decimal, format.date_order, options.date_format)
        values = {name: _values(name, cells[at], decimal) for name, at in columns.numbers.items()}
        for name in values.keys() & COLUMNS:
            values[name].flags.writeable = True  # the table has let go of them, so they need no copy
        if table.names[columns.numbers["close"]].lower() in COLUMNS_OF_MIDPOINTS:
            values["close"] = np.abs(values["close"])
        rows = Rows(options, report, columns, decimal, symbol, [table], sources, lines, *times[columns.times], values)
        bars = _drop_notes(rows)
        _mend_blanks(rows)
        found.append((rows, _symbols(cells, columns.key)[bars] if columns.key else None))
    return found


def _values(name: str, cells: pd.Series, decimal: str) -> np.ndarray:
    read = WORDED.get(bookkeeping_role(name) or "")
    if read is None or cells.dtype.kind in "iuf":
        return to_numbers(cells, decimal)
    labels = as_labels(cells)
    return np.array([np.nan if is_blank(label) else read(label) for label in labels.categories])[labels.codes]


def _mend_blanks(rows: Rows) -> None:
    """Make a bar's blank volume 0, and text in an extra column blank."""
    volume, report = rows.values.get("volume", np.zeros(0)), rows.report
    if (blank := np.isnan(volume) | (volume == -1)).any():  # -1 is Interactive Brokers' blank
        rows.values["volume"] = np.where(blank, 0.0, volume)
        if len(lines := rows.lines[blank & ~np.isnan(rows.values["close"])]):
            report.warnings.append(f"Read {counted(len(lines), 'blank volume')} as 0, from {rows.table.at(lines[0])}.")
    for name, values in rows.values.items():
        if (bookkeeping_role(name) or name) not in _MUST_BE_NUMBERS and (unreadable := np.isinf(values)).any():
            row, rows.values[name] = int(unreadable.argmax()), np.where(unreadable, np.nan, values)
            report.warnings.append(
                f"{rows.where(row)}: {name} is {rows.cell(row, name)}, which is not a number. "
                f"Left {counted(unreadable.sum(), 'such cell')} blank."
            )


def _drop_notes(rows: Rows) -> np.ndarray | slice:
    """Drop the rows that have no time, and either no prices or a place below the last bar. Return which are left."""
    undated, table, lines = np.isnat(rows.times), rows.table, rows.lines
    if not undated.any() or undated.all():
        return slice(None)
    priced = np.any([np.isfinite(rows.values[name]) for name in PRICES if name in rows.values], axis=0)
    notes = undated & (~priced | (lines > lines[~undated][-1]))
    if notes.sum() > _MAX_NOTES:
        raise DataError(
            f"{table.at(lines[notes][0])} is the first of {notes.sum():,} lines that are not bars, "
            f"and the limit is {_MAX_NOTES:,}. Remove them."
        )
    written = table.rows(lines[notes]) if notes.any() else {}
    for at, (line, cells) in zip(np.flatnonzero(notes), written.items(), strict=True):
        _refuse_other_header(table, line, cells)
        if not priced[at]:
            refuse_foreign_bar(",".join(filter(None, cells)), table.at(line))
        elif cells[rows.columns.date[0]][:1].isdigit():
            notes[at] = False  # a last bar with a faulty date, and no row of totals
    if notes.any():
        rows.drop(notes, "of text or totals", f" ({quoted(' '.join(written[lines[notes][0]]).strip())})")
    return ~notes


def _refuse_other_header(table: Table, line: int, cells: list[str]) -> None:
    """Refuse a later header with other columns or symbols, as when unlike files were joined end to end."""
    roles, expected = (list(map(price_role, names)) for names in (cells, table.names))
    named = tuple(filter(None, roles))
    moved = len(named) > 1 and (roles != expected if any(expected) else named != PRICES[: len(named)])
    renamed = cells[0].lower() == "ticker" and table.layout.symbols[1:] not in ((), tuple(cells[1:]))
    if moved or renamed:
        raise DataError(
            f"{table.at(line)} starts a table with other {'columns' if moved else 'symbols'}: "
            f"{quoted(', '.join(cells))}. Keep the tables in separate files, and name them all."
        )


def _symbols(cells: pd.DataFrame, key: tuple[int, ...]) -> pd.Categorical:
    """Name each row's instrument by its cells in the key's columns, as in "ABC_EQ"."""
    symbols, *others = (as_labels(cells[at]) for at in key)
    for other in others:
        count = len(other.categories)
        codes, pairs = pd.factorize(symbols.codes.astype(np.int64) * count + other.codes)
        parts = zip(symbols.categories[pairs // count], other.categories[pairs % count], strict=True)
        symbols = pd.Categorical(["_".join(filter(None, pair)) for pair in parts])[codes]
    return symbols


def _by_symbol(rows: Rows, symbols: pd.Categorical) -> list[Rows]:
    """Split a long table's rows by their symbols."""
    codes = pd.unique(symbols.codes)  # in the order of their first rows
    named = {name: code for name, code in zip(symbols.categories[codes].tolist(), codes, strict=True) if name}
    if len(named) <= 1:
        return [dataclasses.replace(rows, symbol="".join(named))]
    if len(named) < len(codes):
        raise DataError(
            f"{rows.where((symbols == '').argmax())} has no symbol, and the file has several. "
            f"Fill it in or, if that column holds no symbols, set {option('columns', {'symbol': ''})}."
        )
    order, ends = np.argsort(symbols.codes, kind="stable"), np.cumsum(counts := np.bincount(symbols.codes))
    rows.keep(order)
    own = {name: slice(ends[code] - counts[code], ends[code]) for name, code in named.items()}
    return [dataclasses.replace(rows, symbol=name, values=dict(rows.values)).keep(own[name]) for name in named]
