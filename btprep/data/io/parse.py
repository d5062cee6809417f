"""Converts a table's cells, as its format says, to each symbol's times and numbers, and drops titles and footers."""

import dataclasses

import numpy as np
import pandas as pd

from btprep.data.bar_rules import COLUMNS
from btprep.data.io.format import Columns, Format
from btprep.data.io.layout import refuse_foreign_bar
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.table import WORDED, Table, is_blank, lacks_text, to_numbers
from btprep.data.io.times import Times, as_labels, read_times
from btprep.data.names import COLUMNS_OF_MIDPOINTS, EVENTS, PRICES, bookkeeping_role, price_role
from btprep.errors import DataError, counted, quoted

_MAX_NOTES = 20_000
_MUST_BE_NUMBERS = (*PRICES, "volume", "ask", "raw_close", *EVENTS)


@dataclasses.dataclass
class Rows:
    """One symbol's rows in one table, in the table's order."""

    table: Table
    columns: Columns
    decimal: str
    symbol: str
    """Empty if the table names none."""
    lines: np.ndarray
    times: Times
    values: dict[str, np.ndarray]
    """NaN is a blank, and infinity a cell that is not a number."""

    @property
    def name(self) -> str:
        return self.symbol or self.table.symbol

    def keep(self, rows: np.ndarray | slice) -> "Rows":
        self.lines, self.times = self.lines[rows], self.times[rows]
        for name, values in self.values.items():
            self.values[name] = values[rows]
        return self

    def cell(self, row: int, name: str) -> str:
        """Quote a value as it was written, for a message."""
        return quoted(self.table.row(self.lines[row])[self.columns.numbers.get(name, self.columns.numbers["close"])])

    def stamp(self, row: int) -> str:
        """Quote a row's time as it was written, for a message."""
        cells = self.table.row(self.lines[row])
        return quoted(" ".join(cells[at] for at in self.columns.times))


def parse(table: Table, format: Format, options: ReadOptions, report: ReadReport) -> list[Rows]:
    """Convert a table into each symbol's rows, with no guess. The table then lets go of its cells."""
    found = _parse_groups(table, format, options, report)
    return [own for rows, symbols in found for own in ([rows] if symbols is None else _by_symbol(rows, symbols))]


def _parse_groups(
    table: Table, format: Format, options: ReadOptions, report: ReadReport
) -> list[tuple[Rows, pd.Categorical | None]]:
    """Return the rows of each group of columns, and the symbol of each row if there is a key."""
    decimal, found, times = format.decimal or ".", [], {}
    cells = _without_empty_rows(table.take_cells(format.numeric, decimal), next(iter(format.groups.values())).date[0])
    if cells.empty:
        raise DataError(f"{table.origin} has no bars.")
    for symbol, columns in format.groups.items():
        if columns.times not in times:
            times[columns.times] = read_times(cells, columns, decimal, format.date_order, options.date_format)
        values = {name: _values(name, cells[at], decimal) for name, at in columns.numbers.items()}
        for name in values.keys() & COLUMNS:
            values[name].flags.writeable = True  # the table has let go of them, so they need no copy
        if table.names[columns.numbers["close"]].lower() in COLUMNS_OF_MIDPOINTS:
            values["close"] = np.abs(values["close"])
        rows = Rows(table, columns, decimal, symbol, cells.index.to_numpy(), times[columns.times][:], values)
        notes = _find_notes(rows, report)
        bars = ~notes if notes.any() else slice(None)
        _mend_blanks(rows.keep(bars), report)
        found.append((rows, _symbols(cells, columns.key)[bars] if columns.key else None))
    return found


def _values(name: str, cells: pd.Series, decimal: str) -> np.ndarray:
    read = WORDED.get(bookkeeping_role(name) or "")
    if read is None or cells.dtype.kind in "iuf":
        return to_numbers(cells, decimal)
    labels = as_labels(cells)
    return np.array([np.nan if is_blank(label) else read(label) for label in labels.categories])[labels.codes]


def _mend_blanks(rows: Rows, report: ReadReport) -> None:
    """Make a bar's blank volume 0, and text in an extra column blank."""
    volume = rows.values.get("volume", np.zeros(0))
    if (blank := np.isnan(volume) | (volume == -1)).any():  # -1 is Interactive Brokers' blank
        rows.values["volume"] = np.where(blank, 0.0, volume)
        if len(lines := rows.lines[blank & ~np.isnan(rows.values["close"])]):
            report.warnings.append(f"Read {counted(len(lines), 'blank volume')} as 0, from {rows.table.at(lines[0])}.")
    for name, values in rows.values.items():
        if (bookkeeping_role(name) or name) not in _MUST_BE_NUMBERS and (unreadable := np.isinf(values)).any():
            row, rows.values[name] = int(unreadable.argmax()), np.where(unreadable, np.nan, values)
            report.warnings.append(
                f"{rows.table.at(rows.lines[row])}: {name} is {rows.cell(row, name)}, which is not a number. "
                f"Left {counted(unreadable.sum(), 'such cell')} blank."
            )


def _without_empty_rows(cells: pd.DataFrame, date: int) -> pd.DataFrame:
    if not (undated := lacks_text(cells[date])).any():
        return cells
    empty = cells[undated].apply(lambda column: column.astype("str").fillna("").str.strip() == "").all(axis=1)
    return cells.drop(empty.index[empty])


def _find_notes(rows: Rows, report: ReadReport) -> np.ndarray:
    """The rows that are not bars: they have no time, and either no prices or a place below the last bar."""
    undated = np.isnat(rows.times.wall)
    if not undated.any() or undated.all():
        return np.zeros_like(undated)
    table, lines = rows.table, rows.lines
    priced = np.any([np.isfinite(rows.values[name]) for name in PRICES if name in rows.values], axis=0)
    below = np.arange(len(lines)) > np.flatnonzero(~undated)[-1]
    notes = undated & (~priced | below)
    if notes.sum() > _MAX_NOTES:
        raise DataError(
            f"{table.at(lines[notes][0])} is the first of {notes.sum():,} lines that are not bars, "
            f"and the limit is {_MAX_NOTES:,}. Remove them."
        )
    for at, (line, cells) in zip(np.flatnonzero(notes), table.rows(lines[notes]), strict=True):
        _refuse_other_header(table, line, cells)
        if not priced[at]:
            refuse_foreign_bar(",".join(filter(None, cells)), table.at(line))
        elif cells[rows.columns.date[0]][:1].isdigit():
            notes[at] = False  # a last bar with a faulty date, and no row of totals
    if notes.any():
        text = quoted(" ".join(table.row(line := lines[notes][0])).strip())
        report.drop(int(notes.sum()), "of text or totals", f"{table.at(line)} ({text})")
    return notes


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
    codes = pd.unique(symbols.codes)  # in the order of their first rows
    named = {name: code for name, code in zip(symbols.categories[codes].tolist(), codes, strict=True) if name}
    if len(named) <= 1:
        return [dataclasses.replace(rows, symbol="".join(named))]
    if len(named) < len(codes):
        raise DataError(
            f"{rows.table.at(rows.lines[symbols == ''][0])} has no symbol, and the file has several. "
            f"Fill it in or, if that column holds no symbols, set {option('columns', {'symbol': ''})}."
        )
    order, ends = np.argsort(symbols.codes, kind="stable"), np.cumsum(counts := np.bincount(symbols.codes))
    values = {name: rows.values.pop(name).take(order) for name in list(rows.values)}
    rows.keep(order)
    own = {name: slice(ends[code] - counts[code], ends[code]) for name, code in named.items()}
    return [dataclasses.replace(rows, symbol=name, values=dict(values)).keep(own[name]) for name in named]
