"""From a table's cells to rows of times and numbers, one set for each symbol. Titles and footers end here."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from btprep.data.columns import Columns, find_columns
from btprep.data.dates import ORDERS
from btprep.data.layout import date_position
from btprep.data.names import PRICES, price_role, ranked_role
from btprep.data.numbers import is_number, to_numbers
from btprep.data.options import ReadOptions, option
from btprep.data.report import Report, quoted
from btprep.data.stamps import as_labels
from btprep.data.table import Table
from btprep.data.times import Times, condense, read_times
from btprep.errors import DataError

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
        return quoted(self.table.cell(line, self.columns.numbers[name]))

    def stamp(self, line: int) -> str:
        cells = next(self.table.rows([line]))[1]
        return quoted(" ".join(cells[at] for at in (self.columns.date, self.columns.clock) if at is not None))


def read_rows(table: Table, options: ReadOptions, report: Report) -> list[Rows]:
    found = []
    for symbol, positions in _side_by_side(table, options).items():
        columns = find_columns(table, positions, options)
        rows, symbols = _convert(table, columns, symbol, options)
        notes = _find_notes(rows, report)
        rows = rows.without(notes)
        found += [rows] if symbols is None else _by_symbol(rows, symbols[~notes])
    report.files.append(_describe(found[0]))
    return found


def _side_by_side(table: Table, options: ReadOptions) -> dict[str, list[int]]:
    """Each symbol's columns, in a table with a set for each, or with a column of closes named after each."""
    everything = list(range(len(table.names)))
    symbols = list(dict.fromkeys(filter(None, table.symbols)))
    if symbols:
        picked = [symbol for symbol in symbols if symbol.casefold() == options.symbol.casefold()] or symbols
        return {each: [at for at in everything if table.symbols[at] in ("", each)] for each in picked}
    if (options.symbol or options.all_symbols) and not options.columns and not any(map(ranked_role, table.names)):
        date = date_position(next(iter(table.sample.values())), options.date_format)
        priced = [at for at in everything if at != date and any(is_number(row[at]) for row in table.sample.values())]
        shared = [at for at in everything if at not in priced]
        if len(priced) > 1 and all(table.names[at] for at in priced):
            return {table.names[at]: sorted([*shared, at]) for at in priced}
    return {"": everything}


def _convert(table: Table, columns: Columns, symbol: str, options: ReadOptions) -> tuple[Rows, pd.Series | None]:
    def convert(cells: pd.DataFrame) -> _Converted:
        cells = _without_empty_rows(cells, columns.date)
        dates = cells[columns.date]
        if columns.counted_dates:
            dates = pd.Series(to_numbers(dates, columns.decimal), copy=False)
        labels = condense(dates, cells.get(columns.clock), options.date_format)
        if columns.symbol is not None:
            labels["symbol"] = as_labels(cells[columns.symbol])
        values = {name: to_numbers(cells[at], columns.decimal) for name, at in columns.numbers.items()}
        return cells.index, values, labels

    numbers = {*columns.numbers.values(), *([columns.date] if columns.counted_dates else [])}
    values, labels = _stack(table.map(convert, numbers, columns.decimal))
    if values.empty:
        raise DataError(f"{table.origin} has no bars.")
    return Rows(table, columns, symbol, read_times(labels, table, options), values), labels.get("symbol")


def _stack(blocks: Iterable[_Converted]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each column of values grows in place, so that no value is ever held twice."""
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
    blank = block[undated].astype("str").fillna("").apply(lambda column: column.str.strip() == "")
    return block.drop(blank.index[blank.all(axis=1)])


def _find_notes(rows: Rows, report: Report) -> np.ndarray:
    """The rows that are not bars: they have no time, and either no prices or a place below the last bar."""
    undated = np.isnat(rows.times.wall)
    if not undated.any() or undated.all():
        return np.zeros_like(undated)
    table, lines = rows.table, rows.values.index
    priced = np.isfinite(rows.values.filter(PRICES).to_numpy()).any(axis=1)
    below = np.arange(len(lines)) > np.flatnonzero(~undated)[-1]
    notes = undated & (~priced | below)
    for line, cells in table.rows(lines[notes]):
        _refuse_other_header(table, line, cells)
        at = lines.get_loc(line)
        if priced[at] and cells[rows.columns.date][:1].isdigit():
            notes[at] = False  # a last bar with a faulty date, and no row of totals
    if notes.any():
        line, cells = next(table.rows([rows.line(notes)]))
        report.drop(int(notes.sum()), "of text or totals", f"{table.at(line)} ({quoted(' '.join(cells).strip())})")
    return notes


def _refuse_other_header(table: Table, line: int, cells: list[str]) -> None:
    """Files joined end to end must agree on their columns and their symbol."""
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
