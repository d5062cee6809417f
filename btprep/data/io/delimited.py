"""A table in delimited text. Arrow parses it if all its lines are alike, and pandas if they are not."""

import functools
import io
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from btprep.data.io.layout import date_position, find_layout, split_line
from btprep.data.io.options import ReadOptions, option
from btprep.data.io.table import BLANKS, Table, refuse_mostly_empty
from btprep.errors import DataError, quoted

MAX_LINE = 2**17
_HEAD_BYTES = 2**22  # the layout and the sample come from these


class TextTable(Table):
    """A table in delimited text, given as UTF-8."""

    def __init__(self, data: bytes, origin: str, options: ReadOptions, **facts: str) -> None:
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if b"\xef" in data or b"\x1a" in data:  # marks of a file's start and end, also left inside joined files
            data = data.replace("\ufeff".encode(), b"").replace(b"\x1a", b"")
        refuse_unreadable(data, origin, 1)
        head = data[: data.find(b"\n", _HEAD_BYTES) + 1 or None].splitlines()
        if not any(line.strip() for line in head):
            raise DataError(f"{origin} is empty.")
        self._data, self.origin, self._date_format, self.facts = data, origin, options.date_format, dict(facts)
        layout = find_layout(map(bytes.decode, head), origin, options, facts.get("encoding", ""))
        self._separator, self._first_line = layout.separator, layout.first_line
        self._start = sum(len(line) + 1 for line in head[: layout.first_line - 1])
        self._stop = len(data) - len(tail := data[-MAX_LINE:]) + len(tail.rstrip(b"\n"))
        self.names, self.symbols = layout.names, layout.symbols
        self.facts |= {key: getattr(layout, key) for key in ("separator", "header_line", "first_line")}
        picks = self.sample_lines(layout.first_line, len(head))
        rows = {line: split_line(head[line - 1].decode(), self._separator) for line in picks}
        self._width = len(rows[layout.first_line])
        bars = {line: row for line, row in rows.items() if date_position(row, self._date_format) is not None}
        self.sample = {line: self._fitted(line, row) for line, row in (bars or rows).items()}

    def cells(self, numbers: Collection[int], decimal: str) -> pd.DataFrame:
        body = pa.py_buffer(self._data)[self._start : self._stop]
        try:
            cells = (self._parse_even if self._is_even() else self._parse_uneven)(body, numbers, decimal)
        except (pa.ArrowInvalid, pd.errors.ParserError):  # nothing else can trip either
            line = self._data.count(b"\n", 0, self._data.rfind(b'"')) + 1
            raise DataError(f"{self.at(line)}, or one above it, opens a quote and never closes it. Close it.") from None
        for at in cells.columns[len(self.names) :]:
            surplus = cells.pop(at).str.strip()
            for line, row in self._written(surplus.index[surplus > ""]):
                self._fitted(line, row)
        return cells

    def rows(self, lines: Collection[int]) -> Iterator[tuple[int, list[str]]]:
        return ((line, self._fitted(line, row)) for line, row in self._written(sorted(lines)))

    def _written(self, lines: Collection[int]) -> Iterator[tuple[int, list[str]]]:
        for line in lines:
            text = self._data[self._line_ends[line - 1] + 1 : self._line_ends[line]]
            yield line, split_line(text.decode(), self._separator)

    @functools.cached_property
    def _line_ends(self) -> np.ndarray:
        return np.r_[-1, np.flatnonzero(np.frombuffer(self._data, np.uint8) == ord("\n")), len(self._data)]

    def _is_even(self) -> bool:
        """Whether Arrow can parse the rows: each is one line, with the same separators and quotes as the first."""
        quote = self._data.find(b'"', self._start)
        if self._separator == " " or (quote >= 0 and self._data.find(b' "', self._start) >= 0):  # Arrow skips no spaces
            return False
        content = bytes(set(range(256)) - set(b'\n"' + self._separator.encode()))
        shapes, start = self._data.translate(None, content), len(self._data[: self._start].translate(None, content))
        first = shapes[start : start + MAX_LINE].partition(b"\n")[0]
        rest = len(shapes) - (len(self._data) - self._stop) - (start := start + len(first))
        alike = rest % (len(first) + 1) == 0 and shapes.startswith((b"\n" + first) * (rest // (len(first) + 1)), start)
        return alike and self._width >= len(self.names) and first.count(b'"') % 2 == 0

    def _parse_even(self, body: pa.Buffer, numbers: Collection[int], decimal: str) -> pd.DataFrame:
        names = list(map(str, range(self._width)))
        texts = {name: pa.large_string() for name in names if int(name) not in numbers}
        table = pyarrow.csv.read_csv(  # a column of `numbers` stays text if any of its cells is not a plain one
            body,
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=self._separator),
            pyarrow.csv.ConvertOptions(column_types=texts, null_values=BLANKS, decimal_point=decimal),
        )
        pa.default_memory_pool().release_unused()  # the parser's blocks, which are larger than the file
        lines = range(self._first_line, self._first_line + len(table))
        return table.to_pandas(split_blocks=True, self_destruct=True).rename(columns=int).set_axis(lines)

    def _parse_uneven(self, body: pa.Buffer, numbers: Collection[int], decimal: str) -> pd.DataFrame:
        lines, columns = len(self._line_ends) - self._first_line, range(len(self.names) + 1)  # one for any surplus
        refuse_mostly_empty(lines * len(columns), len(body), self.at(self._first_line))
        cells = pd.read_csv(
            io.BytesIO(self._separator.join(map(str, columns)).encode() + b"\n" + body),
            sep=self._separator,
            decimal=decimal,
            usecols=columns,
            index_col=False,
            dtype={at: "str" for at in columns if at not in numbers},
            na_values=dict.fromkeys(numbers, BLANKS),
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        ).rename(columns=int)
        heights = np.ones(len(cells), int)
        if b'"' in self._data:  # a quoted note may run over several lines
            heights += sum(text.str.count("\n").fillna(0).astype(int) for _, text in cells.select_dtypes("str").items())
        cells.index = self._first_line + np.cumsum(heights) - heights
        for first, height in zip(cells.index[heights > 1], heights[heights > 1], strict=True):
            for line, row in self._written(range(first + 1, first + height)):
                if date_position(row, self._date_format) is not None:
                    raise DataError(f"{self.at(first)} opens a quote that takes in the bar on line {line}. Close it.")
        return cells

    def _fitted(self, line: int, row: list[str]) -> list[str]:
        """Pad or cut a row to the table's width. A bar with more cells than that is refused."""
        if any(row[len(self.names) :]) and date_position(row, self._date_format) is not None:
            raise DataError(
                f"{self.at(line)} has {len(row)} cells, but the table has {len(self.names)} columns: "
                f"{quoted(self._separator.join(row))}. Name every column, and put a cell in quotes "
                f"if it holds {self._separator!r}. If the wrong line was taken for the header, set header_line."
            )
        return row[: len(self.names)] + [""] * (len(self.names) - len(row))


def refuse_unreadable(data: bytes, origin: str, line: int) -> None:
    """Refuse text with zero bytes or an overlong line. `line` is the number of its first."""
    if (start := data.find(b"\0")) >= 0:
        fault = (
            "has zero bytes, so the file is binary or damaged. If it is packed, give it the right extension, such as "
            f".gz. If it is text, name its encoding, as with {option('encoding', 'utf-16-le')}."
        )
    else:
        start, fault = 0, f"is longer than the limit of {MAX_LINE:,} bytes. Each bar needs a line of its own."
        while (end := data.rfind(b"\n", start, start + MAX_LINE + 1)) >= 0:
            start = end + 1
        if len(data) - start <= MAX_LINE:
            return
    line += data.count(b"\n", 0, start)
    raise DataError(f"{origin}, line {line} {fault}")
