"""Converts a table's cells to rows of times and numbers, one set for each symbol, and drops titles and footers."""

import contextlib
import dataclasses

import numpy as np
import pandas as pd

from btprep.data.io.columns import Columns, UnclearColumns
from btprep.data.io.layout import date_position, refuse_foreign_bar
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.table import WORDED, Table, is_blank, is_number, to_numbers
from btprep.data.io.times import ORDERS, Times, as_labels
from btprep.data.names import PRICES, bookkeeping_role, names_prices, price_role, ranked_role
from btprep.errors import DataError, quoted

_MAX_NOTES = 20_000


@dataclasses.dataclass
class Rows:
    """One symbol's rows in one table, in the table's order."""

    table: Table
    columns: Columns
    symbol: str
    """Empty if the table names none."""
    times: Times
    values: pd.DataFrame
    """Indexed by line number. NaN is a blank, and infinity a cell that is not a number."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[name].to_numpy()

    def drop(self, mask: np.ndarray) -> None:
        if mask.any():
            self.times, self.values = self.times[~mask], self.values[~mask]

    def line(self, mask: np.ndarray) -> int:
        """The line of the first row in the mask."""
        return int(self.values.index[mask.argmax()])

    def cell(self, line: int, name: str) -> str:
        """Quote a value as it was written, for a message."""
        return quoted(self.table.cell(line, self.columns.numbers[name]))

    def stamp(self, line: int) -> str:
        """Quote a line's time as it was written, for a message."""
        cells = next(self.table.rows([line]))[1]
        return quoted(" ".join(cells[at] for at in self.columns.time_columns))


def read_rows(
    table: Table, options: ReadOptions, report: ReadReport, groups: dict[str, Columns] | None = None
) -> list[Rows]:
    """Convert a table into each symbol's rows. `groups` are those of `column_groups`, if they are known already."""
    groups = groups or column_groups(table, options)
    decimal = next(iter(groups.values())).decimal
    parsed = table.cells({at for each in groups.values() if each.decimal == decimal for at in each.numeric}, decimal)
    found = []
    for symbol, columns in groups.items():
        report.warnings += columns.notes
        cells = _without_empty_rows(parsed, columns.date)
        if cells.empty:
            raise DataError(f"{table.origin} has no bars.")
        values = {name: _values(name, cells[at], columns.decimal) for name, at in columns.numbers.items()}
        times = columns.times(cells, options)
        rows = Rows(table, columns, symbol, times, pd.DataFrame(values, copy=False))
        rows.drop(notes := _find_notes(rows, report))
        found += [rows] if columns.symbol is None else _by_symbol(rows, as_labels(cells[columns.symbol])[~notes])
    report.files.append(_describe(found[0]))
    return found


def column_groups(table: Table, options: ReadOptions) -> dict[str, Columns]:
    """Each symbol's columns, in a table with a set for each, or with a column of closes named after each."""
    everything = list(range(len(table.names)))
    if symbols := [each for each, name in zip(table.symbols, table.names, strict=True) if each and ranked_role(name)]:
        return {
            each: Columns(table, [at for at in everything if table.symbols[at] in ("", each)], options)
            for each in dict.fromkeys(symbols)
        }
    if (options.symbol or options.all_symbols) and not options.columns and not names_prices(table.names):
        date = date_position(next(iter(table.sample.values())), options.date_format)
        priced = [at for at in everything if at != date and any(is_number(row[at]) for row in table.sample.values())]
        if date is not None and len(priced) > 1 and all(table.names[at] for at in priced):
            tickers = options.symbol in table.names or all(table.names[at].isupper() for at in priced)
            with contextlib.suppress(UnclearColumns):  # the values may show one bar's prices, under foreign names
                if not tickers and (columns := Columns(table, everything, options)).numbers.keys() >= set(PRICES):
                    return {"": columns}
            given = {at: options.model_copy(update={"columns": {"close": at + 1, "date": date + 1}}) for at in priced}
            return {table.names[at]: Columns(table, sorted([date, at]), given[at]) for at in priced}
    return {"": Columns(table, everything, options)}


def _values(name: str, cells: pd.Series, decimal: str) -> pd.Series:
    parse = WORDED.get(bookkeeping_role(name) or "")
    if parse is None or cells.dtype.kind in "iuf":
        return to_numbers(cells, decimal)
    labels = as_labels(cells)
    return pd.Series(
        np.array([np.nan if is_blank(x) else parse(x) for x in labels.categories])[labels.codes], cells.index
    )


def _without_empty_rows(cells: pd.DataFrame, date: int) -> pd.DataFrame:
    dates = cells[date]
    undated = ~(dates >= "!") if dates.dtype == "str" else dates.isna()  # empty, or begun with a space
    if not undated.any():
        return cells
    empty = cells[undated].apply(lambda column: column.astype("str").fillna("").str.strip() == "").all(axis=1)
    return cells.drop(empty.index[empty])


def _find_notes(rows: Rows, report: ReadReport) -> np.ndarray:
    """The rows that are not bars: they have no time, and either no prices or a place below the last bar."""
    undated = np.isnat(rows.times.wall)
    if not undated.any() or undated.all():
        return np.zeros_like(undated)
    table, lines = rows.table, rows.values.index
    priced = np.isfinite(rows.values.filter(PRICES).to_numpy()).any(axis=1)
    below = np.arange(len(lines)) > np.flatnonzero(~undated)[-1]
    notes = undated & (~priced | below)
    if notes.sum() > _MAX_NOTES:
        raise DataError(
            f"{table.at(rows.line(notes))} is the first of {notes.sum():,} lines that are not bars, "
            f"and the limit is {_MAX_NOTES:,}. Remove them."
        )
    for line, cells in table.rows(lines[notes]):
        _refuse_other_header(table, line, cells)
        if not priced[at := lines.get_loc(line)]:
            refuse_foreign_bar(",".join(filter(None, cells)), table.at(line))
        elif cells[rows.columns.date][:1].isdigit():
            notes[at] = False  # a last bar with a faulty date, and no row of totals
    if notes.any():
        line, cells = next(table.rows([rows.line(notes)]))
        report.drop(int(notes.sum()), "of text or totals", f"{table.at(line)} ({quoted(' '.join(cells).strip())})")
    return notes


def _refuse_other_header(table: Table, line: int, cells: list[str]) -> None:
    """Refuse a later header with other columns or symbols, as when unlike files were joined end to end."""
    roles, expected = (list(map(price_role, names)) for names in (cells, table.names))
    named = tuple(filter(None, roles))
    moved = len(named) > 1 and (roles != expected if any(expected) else named != PRICES[: len(named)])
    renamed = any(table.symbols) and cells[0].lower() == "ticker" and cells[1:] != table.symbols[1:]
    if moved or renamed:
        raise DataError(
            f"{table.at(line)} starts a table with other {'columns' if moved else 'symbols'}: "
            f"{quoted(', '.join(cells))}. Keep the tables in separate files, and name them all."
        )


def _by_symbol(rows: Rows, symbols: pd.Categorical) -> list[Rows]:
    named = [symbol for symbol in symbols.unique() if symbol]
    if len(named) <= 1:
        return [dataclasses.replace(rows, symbol="".join(named))]
    groups = pd.Series(symbols).groupby(symbols, observed=True).indices
    if "" in groups:
        raise DataError(
            f"{rows.table.at(rows.values.index[groups[''][0]])} has no symbol, and the file has several. "
            f"Fill it in or, if that column holds no symbols, set {option('columns', {'symbol': ''})}."
        )
    return [Rows(rows.table, rows.columns, name, rows.times[at], rows.values.iloc[at]) for name, at in groups.items()]


def _describe(rows: Rows) -> dict[str, object]:
    table, columns = rows.table, rows.columns
    used = {"date": columns.date, "time": columns.clock, "symbol": columns.symbol} | columns.numbers
    taken = {*used.values(), *columns.date_parts}
    unused = [at for at, name in enumerate(table.names) if at not in taken and name and not table.symbols[at]]
    names = {role: table.label(at) for role, at in used.items() if at is not None}
    return {
        "file": table.origin,
        **table.facts,
        "decimal": columns.decimal,
        "times": ORDERS.get(rows.times.spelling, rows.times.spelling),
        "columns": names | {"date": " + ".join(map(table.label, columns.date_parts or [columns.date]))},
        "unused_columns": [table.label(at) for at in unused],
    }
