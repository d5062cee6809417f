"""Finds where the table is in a text file: its separator, its header and its first bar."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable

from btprep.data.io.format import Layout
from btprep.data.io.options import ReadOptions, option
from btprep.data.io.table import encoding_hint, is_number, refuse_too_wide
from btprep.data.io.times import is_clock, is_date_apart, is_stamp, is_written_date
from btprep.data.names import identifier, is_time_name, price_role, ranked_role
from btprep.errors import DataError, quoted

SEARCHED_LINES = 200
_SEPARATORS = "\t;|, "  # in a tie, the one that is least often part of a cell


def find_layout(text: Iterable[str], origin: str, options: ReadOptions, encoding: str) -> Layout:
    """Return the layout of a file that begins with these lines."""
    given = options.header_line
    lines = list(itertools.islice(text, SEARCHED_LINES + (0 if given == "auto" else given)))
    if given not in ("auto", 0) and not re.search(r"\w", "".join(lines[int(given) - 1 : int(given)])):
        raise DataError(f"{origin}: header_line is {given}, but that line has no names. Lines count from 1.")
    if not (best := _best_separator(lines, origin, options)):
        raise DataError(_why_no_bars(lines, origin) + encoding_hint("".join(lines), encoding))
    separator, rows, bars = best
    header = _find_header(rows[: bars[0]], rows[bars[0]], options) if given == "auto" else given - 1
    first = bars[0]
    # A damaged first bar must meet the same checks as any other, and not pass for a title.
    for at in range(bars[0] - 1, header, -1):
        if _is_damaged_bar(rows[at], rows[bars[0]]) or (header >= 0 and re.match(r"\d", "".join(rows[at]))):
            first = at
    for at in range(first if given == "auto" else 0):
        refuse_foreign_bar(lines[at], f"{origin}, line {at + 1}")
    width = max(_filled(rows[at]) for at in bars)
    date, symbols = date_position(rows[bars[0]], options.date_format) or 0, []
    if header < 0:
        names = [""] * width
    elif symbols := _find_symbols(rows[header], rows[max(header - 1, 0) : first], date, width):
        names = ["Date" if at == date else name for at, name in enumerate(_unmerged(rows[header])[: len(symbols)])]
    else:
        names = _align(rows[header], rows[bars[0]])
    return Layout(
        encoding=encoding,
        separator=separator,
        header_line=header + 1,
        first_line=first + 1,
        names=names,
        symbols=symbols,
    )


def split_line(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.strip(" \n")], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def date_position(row: list[str], date_format: str = "auto") -> int | None:
    """Return the position of the date, if the row looks like a bar: it has a date, and a number beside."""
    if len(row) < 2:
        return None
    stamps = [at for at, cell in enumerate(row) if not 50 < at < len(row) - 5 and is_stamp(cell, date_format)]
    date = min(stamps, key=lambda at: is_number(row[at]), default=None)
    if date is None or is_number(row[date]):
        apart = (at for at in range(min(len(row) - 2, 50 if date is None else date)) if is_date_apart(row[at : at + 3]))
        date = next(apart, date)
    return date if date is not None and any(is_number(cell) for at, cell in enumerate(row) if at != date) else None


def could_be_bar(line: str, options: ReadOptions) -> bool:
    """Return whether some separator makes a bar of the line. A title may hold a date, but is mostly words."""
    rows = [split_line(line, each) for each in (_SEPARATORS if options.separator == "auto" else options.separator)]
    dated = [[cell for cell in row if cell] for row in rows if date_position(row, options.date_format) is not None]
    return any(1 + sum(map(is_number, row)) >= len(row) / 2 for row in dated)


def refuse_foreign_bar(line: str, where: str) -> None:
    """Refuse a line that would be skipped as text, but is a bar in some other layout."""
    for separator in _SEPARATORS:
        cells = [cell for cell in split_line(line, separator) if cell]
        dated = any(is_written_date(cell) or re.fullmatch(r"\d{10,}", cell) for cell in cells)
        if dated and date_position(cells) is not None and sum(map(_is_value, cells)) > 0.7 * len(cells):
            raise DataError(
                f"{where} looks like a bar, but is laid out unlike the others: {quoted(line)}. Keep each layout in a "
                "file of its own, or give header_line (--header-line) to pass over all that is above the header."
            )


def _best_separator(
    lines: list[str], origin: str, options: ReadOptions
) -> tuple[str, list[list[str]], list[int]] | None:
    """Return the separator that makes the most lines into bars, the rows that it gives, and which are bars."""
    skip = 0 if options.header_line == "auto" else options.header_line
    found = []
    for separator in _SEPARATORS if options.separator == "auto" else options.separator:
        rows = [split_line(line, separator) for line in lines]
        refuse_too_wide(max(map(len, rows)), origin)
        dates = {at: date_position(rows[at], options.date_format) for at in range(skip, len(rows))}
        for position, _ in Counter(date for date in dates.values() if date is not None).most_common(1):
            bars = [at for at, date in dates.items() if date == position]
            # A wrong cut can leave a large number that passes for a time, but not a written date.
            written = any(map(is_written_date, rows[bars[0]]))
            found.append(((written, len(bars)), separator, rows, bars))
    return max(found, key=lambda each: each[0])[1:] if found else None


def _why_no_bars(lines: list[str], origin: str) -> str:
    """Write the error message for a file in which no line looks like a bar."""
    start = "".join(lines).lstrip()
    if kind := {"<!": "a web page", "<h": "a web page", "<?": "XML"}.get(start[:2].lower()):
        return f"{origin} is {kind}, not a table of bars. It begins {quoted(start)}. Export the prices as CSV."
    numbered = [(number, line) for number, line in enumerate(lines, 1) if len(re.findall(r"\d+", line)) > 1]
    if all(line.startswith('"') and len(split_line(line, ",")) == 1 and "," in line for line in lines if line):
        return f"{origin} has each whole line in quotes, as when a spreadsheet holds it in one column. Remove them."
    if not numbered:
        return f"{origin} has no bars: no line near its top has a date and a price. It begins {quoted(start)}."
    number, line = numbered[len(numbered) > 2]
    return (
        f"{origin}, line {number}: no date with a price beside it was found in {quoted(line.strip())} or the lines "
        f"around. If it is a bar, say how it is written, as with {option('date_format', '%d%m%Y')} "
        f"or {option('separator', ';')}."
    )


def _find_header(above: list[list[str]], bar: list[str], options: ReadOptions) -> int:
    """Return the row above the bars with the most known names, or else one with a name for each cell, or else -1."""
    given = {identifier(str(column)) for column in options.columns.values() if not str(column).isdigit()} - {""}

    def score(row: list[str]) -> int:
        if len(row) == len(bar) > 2 and is_time_name(row[0]) and all(cell.isdecimal() for cell in row[1:]):
            return 1  # symbols that are numbers
        if _is_damaged_bar(row, bar) or _filled(row) < 2:
            return 0
        known = {name for name in row if ranked_role(name) or is_time_name(name) or identifier(name) in given}
        as_wide = _filled(bar) - 1 <= _filled(row) <= max(_filled(bar) + 1, len(bar))
        full = as_wide and all(row[1 : _filled(row)]) and not any(map(_is_value, row))
        telling = any(map(price_role, known)) and (any(map(is_time_name, known)) or _filled(row) > _filled(bar) // 2)
        return 2 * len(known) + full if full or (len(known) > 1 and telling) else 0

    best, at = max(((score(row), at) for at, row in enumerate(above)), default=(0, -1))
    return at if best else -1


def _is_damaged_bar(row: list[str], bar: list[str]) -> bool:
    """Return whether the row resembles `bar` too closely to be a title or a header."""
    cells = [cell for cell in row if cell]
    if cells == [str(count) for count in range(len(cells))]:
        return False  # blank, or the names that pandas gives to columns without any
    pairs = [(cell, model) for cell, model in zip(row, bar, strict=False) if _is_value(model)]
    dated = any(is_written_date(model) and is_written_date(cell) for cell, model in pairs)
    alike = sum(_is_value(cell) for cell, _ in pairs) > len(pairs) / 2
    wide = _filled(row) > _filled(bar) // 2
    return (wide and (dated or alike)) or all(re.fullmatch(r"\d[\d\W]*", cell) for cell in cells)


def _align(header: list[str], bar: list[str]) -> list[str]:
    """Line the header up with a bar. One that is too short lacks the first names, if the rest then fit their cells."""
    names = header[: _filled(header)]
    shifted = [""] * (_filled(bar) - len(names)) + names
    return shifted if _names_fit(shifted, bar) and not _names_fit(names, bar) else names


def _names_fit(names: list[str], bar: list[str]) -> bool:
    """Return whether each name of a price is over a number, and each name of a time over a time."""
    return all(
        (is_number(cell) and not (at == 0 and is_stamp(cell)))
        if price_role(name)
        else is_stamp(cell) or is_clock(cell) or not is_time_name(name)
        for at, (name, cell) in enumerate(zip(names, bar, strict=False))
    )


def _find_symbols(header: list[str], near: list[list[str]], date: int, width: int) -> list[str]:
    """Return the symbol over each column, if a row `near` the header gives them, as yfinance writes."""
    prices = [role for at, name in enumerate(header) if at != date and (role := price_role(name))]
    for row in near:
        if row == header or not date < len(header) == len(row):
            continue
        symbols = ["" if at == date else cell for at, cell in enumerate(_unmerged(row))]
        repeated = len(set(prices)) < len(prices) and len(set(symbols) - {""}) > 1
        if repeated or row[date].lower() in ("ticker", "symbols"):
            return symbols[: max(_filled(header), _filled(row), width)]
    return []


def _unmerged(row: list[str]) -> list[str]:
    """Fill each blank cell from its left, since a spreadsheet has the text of merged cells only in the first."""
    return list(itertools.accumulate(row, lambda left, cell: str(cell or left)))


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_stamp(cell) or is_clock(cell)


def _filled(row: list[str]) -> int:
    """Return the length of the row without the blanks at its end."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1]), 0)
