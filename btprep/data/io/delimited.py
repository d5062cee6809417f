"""A table in delimited text, read a block at a time so that the text is never held whole."""

import contextlib
import csv
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from btprep.data.io.format import Layout
from btprep.data.io.layout import date_position, find_layout, split_line
from btprep.data.io.options import ReadOptions, option
from btprep.data.io.table import BLANKS, Table, parse_numbers, refuse_mostly_empty
from btprep.errors import DataError, quoted

MAX_LINE = 2**17
BLOCK = 2**20  # characters, or more for long lines. The layout and the sample come from the first block.
_THREADS = 3
_LONGEST_NOTE = 100  # lines of one quoted cell that a block is never cut within

Opener = Callable[[], contextlib.AbstractContextManager[IO[str]]]


class Block(NamedTuple):
    """Some whole lines in UTF-8, each ended by a line feed."""

    lines: Sequence[int]
    data: bytes

    def since(self, line: int) -> "Block":
        count = int(np.searchsorted(self.lines, line)) if self.lines[0] < line else 0
        return Block(self.lines[count:], self.data.split(b"\n", count)[-1])


class TextTable(Table):
    """A table in delimited text. `blocks` reads the text from its start, each time that it is called."""

    def __init__(self, blocks: Callable[[], Iterable[Block]], origin: str, layout: Layout, date_format: str) -> None:
        self._blocks, self._date_format = blocks, date_format
        super().__init__(origin, layout)
        head = next(self._body())
        texts = head.data.splitlines()
        rows = {head.lines[at]: split_line(texts[at].decode(), layout.separator) for at in self.spread(len(texts))}
        bars = {line: row for line, row in rows.items() if self._is_bar(row)}
        self.sample = {line: self._fitted(line, row) for line, row in (bars or rows).items()}

    @classmethod
    def open(cls, text: Opener, origin: str, options: ReadOptions, encoding: str = "") -> Self:
        """Find the table in the stream that `text` opens."""
        head = next(_blocks(text, origin), Block([], b"")).data
        if not head.strip():
            raise DataError(f"{origin} is empty.")
        layout = find_layout(map(bytes.decode, head.splitlines()), origin, options, encoding)
        return cls(lambda: _blocks(text, origin), origin, layout, options.date_format)

    def rows(self, lines: Collection[int]) -> Iterator[tuple[int, list[str]]]:
        wanted = sorted(lines, reverse=True)
        for block in self._body():
            texts = block.data.splitlines() if wanted and wanted[-1] <= block.lines[-1] else []
            while wanted and (line := wanted[-1]) <= block.lines[-1]:
                text = texts[block.lines.index(int(wanted.pop()))].decode()
                yield line, self._fitted(line, split_line(text, self.layout.separator))

    def _read(self, numbers: Collection[int], decimal: str) -> pd.DataFrame:
        # Short text, such as a date or a symbol, takes few values, so it is held as categories.
        texts = set(range(len(self.names))) - set(numbers)
        short = {at for at in texts if all(len(row[at]) <= 12 for row in self.sample.values())}

        def parse(block: Block) -> list:
            refuse_mostly_empty(len(block.lines) * len(self.names), len(block.data), self.at(block.lines[0]))
            lines, cells = self._parse_even(block, texts, decimal) or self._parse_uneven(block)
            cells = [x.dictionary_encode() if at in short else x for at, x in enumerate(cells[: len(self.names)])]
            cells = [x.chunks if at in texts else parse_numbers(x, decimal).data for at, x in enumerate(cells)]
            return [*cells, lines.astype(np.int32).data]

        # Numbers grow in place, where joining arrays would need the room twice.
        columns: list[Any] = [[] if at in texts else bytearray() for at in range(len(self.names) + 1)]
        for parsed in _in_threads(parse, self._body()):
            for column, more in zip(columns, parsed, strict=True):
                column += more
        lines = pd.Index(np.frombuffer(columns.pop(), np.int32), copy=False)
        arrays = [
            pa.chunked_array(x).to_pandas().array if at in texts else np.frombuffer(x) for at, x in enumerate(columns)
        ]
        return pd.DataFrame(dict(enumerate(arrays)), lines, copy=False)

    def _body(self) -> Iterator[Block]:
        first = self.layout.first_line
        return (block.since(first) for block in self._blocks() if block.lines[-1] >= first)

    def _parse_even(self, block: Block, texts: Collection[int], decimal: str) -> tuple[np.ndarray, list] | None:
        """Parse a block with Arrow, if each of its rows is one line with the same number of cells."""
        data, separator = block.data, self.layout.separator
        if b'"' in data and (data.count(b'"') % 2 or f'{separator} "'.encode() in data):  # Arrow skips no spaces
            return None
        if separator == " " and b'"' not in data:
            data = b"\n".join(b" ".join(line.split()) for line in data.split(b"\n"))
        types = {f"f{at}": pa.large_string() for at in texts}
        with contextlib.suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(  # any other column stays text too if a cell of it is no plain number
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(autogenerate_column_names=True, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=separator),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=BLANKS, decimal_point=decimal),
            )
            lines = np.arange(len(block.lines)) + block.lines[0] if isinstance(block.lines, range) else block.lines
            if len(table) != len(lines):
                ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
                lines = np.asarray(lines)[np.diff(ends, prepend=-1) > 1]
            surplus = any(column.null_count < len(table) for column in table.columns[len(self.names) :])
            if len(table) == len(lines) and table.num_columns >= len(self.names) and not surplus:
                return np.asarray(lines), table.columns
        return None

    def _parse_uneven(self, block: Block) -> tuple[np.ndarray, list]:
        """Split a block's lines as the sample's were, for footers, short rows and notes of several lines."""
        texts = [line.strip(" ") for line in block.data.decode().split("\n")]  # the last is empty
        reader, rows, start = csv.reader(texts, delimiter=self.layout.separator, skipinitialspace=True), {}, 0
        with contextlib.suppress(csv.Error):
            for row in reader:
                if reader.line_num == len(texts):
                    break
                for at in range(start + 1, reader.line_num):
                    if self._is_bar(split_line(texts[at], self.layout.separator)):
                        where, other = self.at(block.lines[start]), block.lines[at]
                        raise DataError(f"{where} opens a quote that takes in the bar on line {other}. Close it.")
                rows[block.lines[start]], start = self._fitted(block.lines[start], row), reader.line_num
        if start < len(block.lines):
            raise DataError(f"{self.at(block.lines[start])} opens a quote and never closes it. Close it.")
        columns = [pa.chunked_array([cells], pa.large_string()) for cells in zip(*rows.values(), strict=True)]
        return np.array(list(rows)), columns

    def _is_bar(self, row: list[str]) -> bool:
        return date_position(row, self._date_format) is not None

    def _fitted(self, line: int, row: list[str]) -> list[str]:
        """Pad or cut a row to the table's width. A bar with more cells than that is refused."""
        width, separator = len(self.names), self.layout.separator
        if len(row) > width and "".join(row[width:]).strip() and self._is_bar(row):
            raise DataError(
                f"{self.at(line)} has {len(row)} cells, but the table has {width} columns: "
                f"{quoted(separator.join(row))}. Name every column, and put a cell in quotes "
                f"if it holds {separator!r}. If the wrong line was taken for the header, set header_line."
            )
        return row if len(row) == width else (row + [""] * width)[:width]


def _in_threads(function: Callable[[Block], Any], blocks: Iterable[Block]) -> Iterator[Any]:
    """Map the blocks in order, with only a few read ahead."""
    with ThreadPoolExecutor(_THREADS) as pool:
        waiting = deque[Future]()
        for block in blocks:
            waiting.append(pool.submit(function, block))
            if len(waiting) > _THREADS:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


def _blocks(text: Opener, origin: str) -> Iterator[Block]:
    with text() as stream:
        line, size = 1, BLOCK
        while some := stream.read(size) + stream.readline(MAX_LINE + 1):
            for _ in range(_LONGEST_NOTE if '"' in some and some.count('"') % 2 else 0):
                some += (more := stream.readline(MAX_LINE + 1))
                if more.count('"') % 2:
                    break
            # The marks of a file's start and end are also left inside files that were joined.
            data = (some if some.isascii() and "\x1a" not in some else re.sub("[\ufeff\x1a]", "", some)).encode()
            data += b"" if data.endswith(b"\n") else b"\n"
            refuse_unreadable(data, origin, line)
            count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            yield Block(range(line, line := line + count), data)
            size = min(max(BLOCK, 2_000 * len(data) // count), 16 * BLOCK)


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
