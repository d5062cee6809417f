"""A table in delimited text, read a block at a time so that the text is never all in memory."""

import csv
import io
import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any, TextIO

import numpy as np
import pandas as pd

from btprep.data.layout import date_position, find_layout, split_line
from btprep.data.numbers import BLANKS
from btprep.data.options import ReadOptions, option
from btprep.data.report import quoted
from btprep.data.table import Table, sample_rows
from btprep.errors import DataError

MAX_LINE = 2**17
BLOCK = 2**22
_MAX_BLOCK_CELLS = 2**24


class TextTable(Table):
    def __init__(
        self, open_text: Callable[[], AbstractContextManager[TextIO]], origin: str, options: ReadOptions, **facts: Any
    ) -> None:
        self._open_text, self.origin, self._date_format = open_text, origin, options.date_format
        head = next(self._texts(1), (1, ""))[1]
        if not head.strip():
            raise DataError(f"{origin} is empty.")
        lines = head.split("\n")
        layout = find_layout(lines, origin, options)
        self._separator, self._first_line = layout.separator, layout.first_line
        self.names, self.symbols = layout.names, layout.symbols
        self.sample = self._sample(lines)
        self.facts = facts | {
            "separator": layout.separator,
            "header_line": layout.header_line,
            "first_line": layout.first_line,
        }

    def blocks(self, as_text: Collection[int], decimal: str) -> Iterator[pd.DataFrame]:
        for line, text in self._texts(self._first_line):
            block = self._parse_quickly(line, text, as_text, decimal)
            yield self._parse_slowly(line, text) if block is None else block

    def rows(self, lines: Collection[int]) -> Iterator[tuple[int, list[str]]]:
        wanted = np.sort(list(lines))
        for first, text in self._texts(1):
            count = np.searchsorted(wanted, first + text.count("\n"))
            texts = text.split("\n") if count else []
            for line in wanted[:count].tolist():
                yield line, self._padded(split_line(texts[line - first], self._separator))
            if not len(wanted := wanted[count:]):
                return

    def _texts(self, line: int) -> Iterator[tuple[int, str]]:
        """Blocks of whole lines from this line on, each with the number of its first."""
        with self._open_text() as stream:
            for _ in range(line - 1):
                stream.readline()
            while text := stream.read(BLOCK) + stream.readline(MAX_LINE + 1):
                if '"' in text and text.count('"') % 2:  # the cut may be inside a note of several lines
                    text += _rest_of_quote(stream)
                self._refuse_unreadable(line, text)
                text += "" if text.endswith("\n") else "\n"
                yield line, text.replace("\ufeff", "").replace("\x1a", "")  # left where files were joined
                line += text.count("\n")

    def _refuse_unreadable(self, line: int, text: str) -> None:
        if (at := text.find("\0")) >= 0:
            where = self.at(line + text.count("\n", 0, at))
            raise DataError(
                f"{where} has zero bytes, so the file is binary or damaged. If it is packed, give it the right "
                f"extension, such as .gz. If it is text, name its encoding, as with {option('encoding', 'utf-16-le')}."
            )
        start = 0
        while len(text) - start > MAX_LINE:
            if (end := text.rfind("\n", start, start + MAX_LINE + 1)) < 0:
                where = self.at(line + text.count("\n", 0, start))
                raise DataError(f"{where} is longer than the limit of {MAX_LINE:,} characters. Put one bar on a line.")
            start = end + 1

    def _sample(self, lines: list[str]) -> dict[int, list[str]]:
        """The first bars, and more from all over the first block."""
        first, count = self._first_line, sample_rows(len(self.names))
        numbers = {*range(first, min(first + 20, len(lines))), *np.linspace(first, len(lines), count).astype(int)}
        rows = {int(line): split_line(lines[line - 1], self._separator) for line in sorted(numbers)}
        bars = {line: row for line, row in rows.items() if date_position(row, self._date_format) is not None}
        for line, row in bars.items():
            self._refuse_surplus(line, row)
        return {line: self._padded(row) for line, row in (bars or rows).items()}

    def _parse_quickly(self, line: int, text: str, as_text: Collection[int], decimal: str) -> pd.DataFrame | None:
        """The block with its plain numbers converted, or None unless every line is one row that fits."""
        width, count = len(self.names) + 1, text.count("\n")  # one to spare, for a separator that ends each line
        if width * count > _MAX_BLOCK_CELLS or decimal == self._separator:
            return None
        # pandas takes the width from the first row, so it is given one of the right width.
        ruler = self._separator.join(map(str, range(width))) + "\n"
        try:
            block = pd.read_csv(
                io.BytesIO((ruler + ruler + text).encode()),
                sep=self._separator,
                decimal=decimal,
                dtype={str(at): "str" for at in as_text},
                na_values={str(at): [""] if at in as_text else BLANKS for at in range(width)},
                keep_default_na=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
            ).iloc[1:]
        except (pd.errors.ParserError, OverflowError):
            return None
        if len(block) != count or block.iloc[:, -1].notna().any():
            return None
        return block.iloc[:, :-1].set_axis(range(width - 1), axis=1).set_axis(range(line, line + count))

    def _parse_slowly(self, first: int, text: str) -> pd.DataFrame:
        """The block as text, whatever the shape of its rows."""
        lines = (line.strip(" ") + "\n" for line in text.split("\n")[:-1])
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        rows, line = {}, first
        try:
            for row in reader:
                if any(row):
                    self._refuse_open_quote(line, row)
                    self._refuse_surplus(line, row)
                    rows[line] = self._padded(row)
                if len(rows) * len(self.names) > _MAX_BLOCK_CELLS:
                    raise DataError(f"{self.at(line)}: most lines up to here have far fewer cells than the header.")
                line = first + reader.line_num
        except csv.Error:
            raise DataError(f"{self.at(line)} opens a quote that is never closed. Remove it or close it.") from None
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), "int64"), range(len(self.names)), "str")

    def _refuse_open_quote(self, line: int, row: list[str]) -> None:
        """A note may run over lines, but a stray quote must not swallow bars."""
        for inner in itertools.chain.from_iterable(cell.split("\n")[1:] for cell in row if "\n" in cell):
            if date_position(split_line(inner, self._separator), self._date_format) is not None:
                raise DataError(f"{self.at(line)} opens a quote that takes in the next bars. Remove it or close it.")

    def _refuse_surplus(self, line: int, row: list[str]) -> None:
        if any(map(str.strip, row[len(self.names) :])) and date_position(row, self._date_format) is not None:
            raise DataError(
                f"{self.at(line)} has {len(row)} cells, but the table has {len(self.names)} columns: "
                f"{quoted(self._separator.join(row))}. Name every column, and put a cell in quotes "
                f"if it holds {self._separator!r}."
            )

    def _padded(self, row: list[str]) -> list[str]:
        return row[: len(self.names)] + [""] * (len(self.names) - len(row))


def _rest_of_quote(stream: TextIO) -> str:
    rest = ""
    while len(rest) < MAX_LINE and (line := stream.readline(MAX_LINE + 1)):
        rest += line
        if line.count('"') % 2:
            break
    return rest
