"""Converts a table's cells to rows of times and numbers, one set for each symbol, and drops titles and footers."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from btprep.data.io.columns import Columns, find_columns
from btprep.data.io.layout import date_position, refuse_foreign_bar
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.table import Table, is_number, to_numbers
from btprep.data.io.times import ORDERS, Times, as_labels, compact_times, read_times
from btprep.data.names import PRICES, names_prices, price_role, ranked_role
from btprep.errors import DataError, quoted

_MAX_NOTES = 20_000
_Converted: TypeAlias = tuple[pd.Index, dict[str, np.ndarray], dict[str, pa.Array]]  # lines, values, times and symbol


@dataclass(frozen=True)
class Rows:
    """One symbol's rows in one table, in the table's order and not yet checked."""

    table: Table
    columns: Columns
    symbol: str
    """Empty if the table names none."""
    times: Times
    values: pd.DataFrame
    """Indexed by line number. NaN is a blank, and infinity a cell that is not a number."""

    def __getitem__(self, rows: np.ndarray) -> "Rows":
        return dataclasses.replace(self, times=self.times[rows], values=self.values.iloc[rows])

    def without(self, mask: np.ndarray) -> "Rows":
        return self[~mask] if mask.any() else self

    def line(self, mask: np.ndarray) -> int:
        """The line of the first row in the mask."""
        return int(self.values.index[mask.argmax()])

    def cell(self, line: int, name: str) -> str:
        """Quote a value as it was written, for a message."""
        return quoted(self.table.cell(line, self.columns.numbers[name]))

    def stamp(self, line: int) -> str:
        """Quote a line's time as it was written, for a message."""
        cells = next(self.table.rows([line]))[1]
        return quoted(" ".join(cells[at] for at in (self.columns.date, self.columns.clock) if at is not None))


def read_rows(
    table: Table, options: ReadOptions, report: ReadReport, groups: dict[str, Columns] | None = None
) -> list[Rows]:
    """Convert a table into each symbol's rows. `groups` are those of `column_groups`, if they are known already."""
    groups = groups or column_groups(table, options)
    found = []
    for (symbol, columns), blocks in zip(groups.items(), _convert(table, list(groups.values()), options), strict=True):
        values, labels = _stack(blocks)
        if values.empty:
            raise DataError(f"{table.origin} has no bars.")
        rows = Rows(table, columns, symbol, read_times(labels, table, options), values)
        notes = _find_notes(rows, report)
        rows = rows.without(notes)
        found += _by_symbol(rows, labels["symbol"][~notes]) if "symbol" in labels else [rows]
    report.files.append(_describe(found[0]))
    return found


def column_groups(table: Table, options: ReadOptions) -> dict[str, Columns]:
    """Each symbol's columns, in a table with a set for each, or with a column of closes named after each."""
    everything = list(range(len(table.names)))
    if symbols := [each for each, name in zip(table.symbols, table.names, strict=True) if each and ranked_role(name)]:
        return {
            each: find_columns(table, [at for at in everything if table.symbols[at] in ("", each)], options)
            for each in dict.fromkeys(symbols)
        }
    if (options.symbol or options.all_symbols) and not options.columns and not names_prices(table.names):
        date = date_position(next(iter(table.sample.values())), options.date_format)
        priced = [at for at in everything if at != date and any(is_number(row[at]) for row in table.sample.values())]
        if date is not None and len(priced) > 1 and all(table.names[at] for at in priced):
            given = {at: options.model_copy(update={"columns": {"close": at + 1, "date": date + 1}}) for at in priced}
            return {table.names[at]: find_columns(table, sorted([date, at]), given[at]) for at in priced}
    return {"": find_columns(table, everything, options)}


def _convert(table: Table, groups: list[Columns], options: ReadOptions) -> list[Iterator[_Converted]]:
    """The converted blocks of each group of columns. However many groups there are, the table is parsed once."""
    converters = [functools.partial(_convert_block, columns, options.date_format) for columns in groups]
    decimal = groups[0].decimal
    numbers = {at for columns in groups if columns.decimal == decimal for at in columns.numbers.values()}
    numbers |= {groups[0].date} if groups[0].counted_dates else set()
    if len(groups) == 1:
        return [table.map(converters[0], numbers, decimal)]
    blocks = list(table.map(lambda cells: cells, numbers, decimal))
    return [map(convert, blocks) for convert in converters]


def _convert_block(columns: Columns, date_format: str, cells: pd.DataFrame) -> _Converted:
    cells = _without_empty_rows(cells, columns.date)
    dates = cells[columns.date]
    if columns.counted_dates:
        dates = pd.Series(to_numbers(dates, columns.decimal), copy=False)
    labels = compact_times(dates, cells.get(columns.clock), date_format)
    if columns.symbol is not None:
        labels["symbol"] = as_labels(cells[columns.symbol])
    return cells.index, {name: to_numbers(cells[at], columns.decimal) for name, at in columns.numbers.items()}, labels


def _stack(blocks: Iterable[_Converted]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Join blocks into a frame of values and one of labels. Values grow in place, so that none is ever held twice."""
    indexes, labels, buffers = [], [], defaultdict[str, bytearray](bytearray)
    for index, block_values, block_labels in blocks:
        indexes.append(index)
        labels.append(pa.table(block_labels))
        for name, column in block_values.items():
            buffers[name] += np.ascontiguousarray(column).data
    lines = indexes[0].append(indexes[1:])
    values = pd.DataFrame({name: np.frombuffer(buffer) for name, buffer in buffers.items()}, lines, copy=False)
    return values, pa.concat_tables(labels).to_pandas().set_axis(lines)


def _without_empty_rows(block: pd.DataFrame, date: int) -> pd.DataFrame:
    dates = block[date]
    undated = ~(dates >= "!") if dates.dtype == "str" else dates.isna()  # empty, or begun with a space
    if not undated.any():
        return block
    for _, cells in block.items():
        undated &= cells.fillna("").str.strip() == "" if cells.dtype == "str" else cells.isna()
    return block[~undated]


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
    moved = sum(map(bool, roles)) > 1 and roles != (expected if any(expected) else _usual_order(roles))
    renamed = any(table.symbols) and cells[0].lower() == "ticker" and cells[1:] != table.symbols[1:]
    if moved or renamed:
        raise DataError(
            f"{table.at(line)} starts a table with other {'columns' if moved else 'symbols'}: "
            f"{quoted(', '.join(cells))}. Keep the tables in separate files, and name them all."
        )


def _usual_order(roles: list[str | None]) -> list[str | None]:
    usual = iter(PRICES)
    return [role and next(usual, None) for role in roles]


def _by_symbol(rows: Rows, symbols: pd.Series) -> list[Rows]:
    named = [symbol for symbol in symbols.unique() if symbol]
    if len(named) <= 1:
        return [dataclasses.replace(rows, symbol="".join(named))]
    groups = symbols.groupby(symbols, observed=True).indices
    if "" in groups:
        raise DataError(
            f"{rows.table.at(symbols.index[groups[''][0]])} has no symbol, and the file has several. "
            f"Fill it in or, if that column holds no symbols, set {option('columns', {'symbol': ''})}."
        )
    return [dataclasses.replace(rows[at], symbol=symbol) for symbol, at in groups.items()]


def _describe(rows: Rows) -> dict[str, object]:
    table, columns = rows.table, rows.columns
    used = {"date": columns.date, "time": columns.clock, "symbol": columns.symbol} | columns.numbers
    unused = [at for at, name in enumerate(table.names) if at not in used.values() and name and not table.symbols[at]]
    return {
        "file": table.origin,
        **table.facts,
        "decimal": columns.decimal,
        "times": ORDERS.get(rows.times.spelling, rows.times.spelling),
        "columns": {role: table.label(at) for role, at in used.items() if at is not None},
        "unused_columns": [table.label(at) for at in unused],
    }
