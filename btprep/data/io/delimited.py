"""A table in delimited text, parsed a block of lines at a time so that the text is never all in memory."""

import csv
import itertools
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from btprep.data.io.layout import date_position, find_layout, split_line
from btprep.data.io.options import ReadOptions, option
from btprep.data.io.table import BLANKS, T, Table, sample_rows
from btprep.errors import DataError, quoted

BLOCK_BYTES = 2**22
MAX_LINE = 2**17

_LF, _CR, _QUOTE = b'\n\r"'

_MAX_EMPTY_CELLS = 2**23  # in a block
_THREADS = min(4, os.cpu_count() or 1)


@dataclass(frozen=True)
class Block:
    """A run of whole lines from a text."""

    data: bytes
    """In UTF-8. Lines may end in any of the three ways."""
    first_line: int
    length: int
    """In lines."""

    def lines(self) -> list[str]:
        return [line.decode(errors="replace") for line in self.data.splitlines()]

    def from_line(self, line: int) -> "Block":
        skipped = min(line - self.first_line, self.length)
        if skipped <= 0:
            return self
        start = sum(map(len, self.data[: skipped * (MAX_LINE + 2)].splitlines(keepends=True)[:skipped]))
        return Block(self.data[start:], line, self.length - skipped)


class TextTable(Table):
    """A table in delimited text. Each call of `chunks` gives the text from its start, in UTF-8."""

    def __init__(self, chunks: Callable[[], Iterable[bytes]], origin: str, options: ReadOptions, **facts: Any) -> None:
        self._chunks, self.origin, self._date_format = chunks, origin, options.date_format
        lines = self._head()
        layout = find_layout(lines, origin, options)
        self._separator, self._first_line = layout.separator, layout.first_line
        self.names, self.symbols = layout.names, layout.symbols
        self.facts = facts | {
            "separator": layout.separator,
            "header_line": layout.header_line,
            "first_line": layout.first_line,
        }
        self.sample = self._sample(lines)

    def map(self, convert: Callable[[pd.DataFrame], T], numbers: Collection[int], decimal: str) -> Iterator[T]:
        def work(block: Block) -> T:
            for typed in (numbers, ()):
                if (cells := self._parse_quickly(block, typed, decimal)) is not None:
                    return convert(cells)
            return convert(self._parse_slowly(block))

        jobs: deque[Future[T]] = deque()
        with ThreadPoolExecutor(_THREADS) as pool:
            for block in self._blocks():
                self._refuse_mostly_empty(block)
                jobs.append(pool.submit(work, block.from_line(self._first_line)))
                if len(jobs) > _THREADS:  # or reading would run ahead, and hold all the text
                    yield jobs.popleft().result()
            yield from (job.result() for job in jobs)

    def rows(self, lines: Collection[int]) -> Iterator[tuple[int, list[str]]]:
        wanted = np.sort(list(lines))
        for block in self._blocks():
            count = np.searchsorted(wanted, block.first_line + block.length)
            texts = block.lines() if count else []
            for line in wanted[:count].tolist():
                yield line, self._padded(split_line(texts[line - block.first_line], self._separator))
            if not len(wanted := wanted[count:]):
                return

    def _blocks(self) -> Iterator[Block]:
        return cut_into_blocks(self._chunks(), self.origin)

    def _head(self) -> list[str]:
        lines = next((block.lines() for block in self._blocks()), [])
        if not any(map(str.strip, lines)):
            raise DataError(f"{self.origin} is empty.")
        return lines

    def _sample(self, lines: list[str]) -> dict[int, list[str]]:
        """Pick the first bars, and more from all over the first block."""
        first, count = self._first_line, sample_rows(len(self.names))
        numbers = {*range(first, min(first + 20, len(lines) + 1)), *np.linspace(first, len(lines), count).astype(int)}
        rows = {int(line): split_line(lines[line - 1], self._separator) for line in sorted(numbers)}
        bars = {line: row for line, row in rows.items() if date_position(row, self._date_format) is not None}
        for line, row in bars.items():
            self._refuse_surplus(line, row)
        return {line: self._padded(row) for line, row in (bars or rows).items()}

    def _parse_quickly(self, block: Block, numbers: Collection[int], decimal: str) -> pd.DataFrame | None:
        """Parse with Arrow. Give None unless every line is one row of the right width whose `numbers` are plain."""
        if self._separator == " " or (b'"' in block.data and b' "' in block.data):
            return None  # Arrow does not skip the spaces before a cell
        width, end = len(self.names), self._separator.encode()
        trailing = block.data[-3:].rstrip(b"\r\n").endswith(end) and block.data.count(end) == width * block.length
        names = list(map(str, range(width + trailing)))
        types = {name: pa.float64() if int(name) in numbers else pa.large_string() for name in names}
        try:
            cells = pyarrow.csv.read_csv(
                pa.py_buffer(block.data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block.data) + 1),
                pyarrow.csv.ParseOptions(delimiter=self._separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=BLANKS, decimal_point=decimal),
            ).to_pandas(split_blocks=True, use_threads=False)
        except pa.ArrowInvalid:
            return None
        if len(cells) != block.length or (trailing and (cells.pop(names[-1]) != "").any()):
            return None
        return cells.set_axis(range(width), axis=1).set_axis(range(block.first_line, block.first_line + block.length))

    def _parse_slowly(self, block: Block) -> pd.DataFrame:
        """Parse the cells as text, whatever the shape of their rows."""
        first, lines = block.first_line, (line.strip(" ") + "\n" for line in block.lines())
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        rows, line = {}, first
        try:
            for row in reader:
                if any(row):
                    self._refuse_open_quote(line, row)
                    self._refuse_surplus(line, row)
                    rows[line] = self._padded(row)
                line = first + reader.line_num
        except csv.Error:
            raise DataError(f"{self.at(line)} opens a quote that is never closed. Remove it or close it.") from None
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), "int64"), range(len(self.names)), "str")

    def _refuse_mostly_empty(self, block: Block) -> None:
        """Refuse a block of short lines that, padded to the table's width, could take all the memory there is."""
        if block.length * len(self.names) > max(len(block.data), _MAX_EMPTY_CELLS):
            raise DataError(f"{self.at(block.first_line)} begins {block.length:,} nearly empty lines. Remove them.")

    def _refuse_open_quote(self, line: int, row: list[str]) -> None:
        """Refuse a stray quote that swallows bars. A quoted note may still run over lines."""
        for inner in itertools.chain.from_iterable(cell.split("\n")[1:] for cell in row if "\n" in cell):
            if date_position(split_line(inner, self._separator), self._date_format) is not None:
                raise DataError(f"{self.at(line)} opens a quote that takes in the next bars. Remove it or close it.")

    def _refuse_surplus(self, line: int, row: list[str]) -> None:
        """Refuse a bar with more cells than the table has columns."""
        if any(map(str.strip, row[len(self.names) :])) and date_position(row, self._date_format) is not None:
            raise DataError(
                f"{self.at(line)} has {len(row)} cells, but the table has {len(self.names)} columns: "
                f"{quoted(self._separator.join(row))}. Name every column, and put a cell in quotes "
                f"if it holds {self._separator!r}. If the wrong line was taken for the header, set header_line."
            )

    def _padded(self, row: list[str]) -> list[str]:
        return row[: len(self.names)] + [""] * (len(self.names) - len(row))


def cut_into_blocks(chunks: Iterable[bytes], origin: str) -> Iterator[Block]:
    line = 1
    for data in _whole_lines(chunks):
        refuse_unreadable(data, origin, line)
        if not data.isascii() or b"\x1a" in data:  # marks of a file's start and end, also left inside joined files
            data = data.replace("\ufeff".encode(), b"").replace(b"\x1a", b"")
        length = _count_lines(data)
        yield Block(data, line, length)
        line += length


def refuse_unreadable(data: bytes, origin: str, line: int) -> None:
    """Refuse text with zero bytes or an overlong line. `line` is the number of its first."""
    if (at := data.find(b"\0")) >= 0:
        raise DataError(
            f"{origin}, line {line + _count_lines(data[:at])} has zero bytes, so the file is binary or damaged. "
            "If it is packed, give it the right extension, such as .gz. If it is text, name its encoding, "
            f"as with {option('encoding', 'utf-16-le')}."
        )
    start = 0
    while len(data) - start > MAX_LINE:
        stop = start + MAX_LINE + 1
        if (end := data.rfind(b"\n", start, stop)) < 0 and (end := data.rfind(b"\r", start, stop)) < 0:
            raise DataError(
                f"{origin}, line {line + _count_lines(data[:start])} is longer than the limit of {MAX_LINE:,} bytes. "
                "Each bar needs a line of its own."
            )
        start = end + 1


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    data = b""
    for chunk in chunks:
        cut = _last_line_end(data) if len(data) > BLOCK_BYTES // 2 else 0
        if len(data) - cut > max(MAX_LINE, BLOCK_BYTES):
            cut = len(data)  # to be refused
        if cut:
            yield data[:cut]
        data = data[cut:] + chunk
    if data:
        yield data if data.endswith(b"\n") else data + b"\n"


def _last_line_end(data: bytes) -> int:
    """Just past the last line end, or a little earlier if that is inside a quoted note of several lines."""

    def end_before(stop: int) -> int:
        feed = data.rfind(b"\n", 0, stop) + 1
        return max(feed, data.rfind(b"\r", feed, stop - 1) + 1)

    cut = end_before(len(data))
    if b'"' in data and np.count_nonzero(np.frombuffer(data, np.uint8, cut) == _QUOTE) % 2:
        opened = end_before(data.rfind(b'"', 0, cut) + 1)
        return opened if opened and cut - opened < MAX_LINE // 2 else cut
    return cut


def _count_lines(data: bytes) -> int:
    codes = np.frombuffer(data, np.uint8)
    feeds = codes == _LF
    lone_returns = np.count_nonzero((codes[:-1] == _CR) > feeds[1:]) + data.endswith(b"\r") if b"\r" in data else 0
    return int(np.count_nonzero(feeds) + lone_returns)
