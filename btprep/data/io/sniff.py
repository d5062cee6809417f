"""Makes every guess about a table, once, and gives the answers as a `Format`."""

import contextlib
import re
from collections import Counter

from btprep.data.io.columns import ColumnFinder, UnclearColumns
from btprep.data.io.format import Columns, Format
from btprep.data.io.options import ReadOptions, option
from btprep.data.io.table import Table, decimal_marks
from btprep.data.io.times import find_date_order, has_open_order
from btprep.data.names import PRICES, names_no_price, names_prices, ranked_role, split_symbol
from btprep.errors import DataError, quoted


def sniff(table: Table, options: ReadOptions, known: Format, notes: list[str]) -> Format:
    """Return the table's format, and add to `notes` what the user should be told of the guesses.

    The options come first, then whatever is `known` from an earlier table with the same header, then the content.
    """
    if known.names and not any(table.names) and not options.columns:
        table.names = known.names
    by_symbol = bool(options.symbol or options.all_symbols)
    asked = repr((options.columns, options.date_format, bool(options.resample), by_symbol))
    decimal = known.decimal if options.decimal == "auto" else options.decimal
    order = known.date_order if options.date_order == "auto" else options.date_order
    finders = {} if asked == known.asked else _finders(table, options)
    groups = {symbol: finder.columns for symbol, finder in finders.items()} or known.groups
    numeric = tuple(sorted({at for x in finders.values() for at in x.numeric})) if finders else known.numeric
    decimal = decimal or _find_decimal(table, numeric)
    date = next(iter(groups.values())).date[0]
    if not order and "%" not in options.date_format and any(has_open_order(x[date]) for x in table.sample.values()):
        order = find_date_order(table.cells(numeric, decimal or ".")[date], table)
    if finders:
        groups = _groups(finders, Format(numeric=numeric, decimal=decimal or ".", date_order=order), options)
        numeric = tuple(at for at in numeric if not any(at in columns.key for columns in groups.values()))
        notes += [note for finder in finders.values() for note in finder.notes]
    layout = dict(table.layout) | {"names": table.names}
    return Format(**layout, groups=groups, numeric=numeric, decimal=decimal, date_order=order, asked=asked)


def _finders(table: Table, options: ReadOptions) -> dict[str, ColumnFinder]:
    """Make a finder for each symbol that has columns of its own, by a second header or by names such as "ABC Close"."""
    names, symbols = table.names, table.layout.symbols
    if not symbols and not options.columns:
        pairs = [split_symbol(name) for name in names]
        closes = {symbol for symbol, name in pairs if (ranked_role(name) or ("",))[0] in ("close", "adj_close")}
        if len(closes) > 1 and "" not in closes:
            symbols, names = zip(*pairs, strict=True)
    priced = [symbol for symbol, name in zip(symbols, names, strict=False) if symbol and ranked_role(name)]
    if not priced:
        return {"": ColumnFinder(table, dict(enumerate(table.names)), options)}
    return {
        symbol: ColumnFinder(table, {at: x for at, x in enumerate(names) if symbols[at] in ("", symbol)}, options)
        for symbol in dict.fromkeys(priced)
    }


def _groups(finders: dict[str, ColumnFinder], spelling: Format, options: ReadOptions) -> dict[str, Columns]:
    """Choose each symbol's columns. In a table of closes, each column of numbers is a symbol's."""
    if "" not in finders:
        return {symbol: finder.with_numbers(spelling) for symbol, finder in finders.items()}
    finder = finders[""]
    columns, names = finder.with_key(spelling), finder.names
    priced = {names[at]: at for at in finder.data if finder.cells[at] and names[at]}
    named = names_prices(list(names.values())) or any(map(names_no_price, priced))
    if not (options.symbol or options.all_symbols) or options.columns or columns.key or named or len(priced) < 2:
        return {"": finder.with_numbers(spelling)}
    if options.symbol not in priced and not all(map(str.isupper, priced)):
        with contextlib.suppress(UnclearColumns):  # the values may show one bar's prices, under foreign names
            if (bars := finder.with_numbers(spelling)).numbers.keys() >= set(PRICES):
                return {"": bars}
    return {name: columns.model_copy(update={"numbers": {"close": at}}) for name, at in priced.items()}


def _find_decimal(table: Table, positions: tuple[int, ...]) -> str:
    """Return the decimal mark of these columns, by the cells that can be read in only one way, or "" if none is."""
    cells = [(line, row[at]) for line, row in table.sample.items() for at in positions]
    votes = Counter(decimal_marks(cell) for _, cell in cells)
    if votes["."] or votes[","]:
        return "." if votes["."] >= votes[","] else ","
    # Prices with three decimals are common, so a point is in doubt only where a decimal comma is to be expected.
    doubtful = r"\d[,.]\d" if table.layout.separator == ";" else r"\d,\d"
    for line, cell in cells:
        if re.search(doubtful, cell) and decimal_marks(cell):
            raise DataError(
                f"{table.at(line)}: the mark in {quoted(cell)} could be for thousands or for decimals. "
                f"Give the decimal mark: {option('decimal', '.')} or {option('decimal', ',')}."
            )
    return ""
