"""A table in delimited text, read a block at a time so that the text is never held whole."""

import codecs
import contextlib
import csv
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from btprep.data.io.format import Layout
from btprep.data.io.layout import date_position, find_layout, split_line
from btprep.data.io.options import ReadOptions, option
from btprep.data.io.table import BLANKS, Table, refuse_mostly_empty, spread, to_numbers, without_empty_rows
from btprep.errors import DataError, quoted

MAX_LINE = 2**17
_THREADS = 3
_NUMBER_TYPES = (pa.float64(), pa.int64())
_ENCODINGS = {"utf_16": "utf-16", "utf_8": "utf-8", "cp1252": "cp1252", "latin_1": "latin-1"}


class Block(NamedTuple):
    """Some whole lines in UTF-8, with their numbers."""

    lines: Sequence[int]
    data: bytes


class _Numbers:
    """An array that grows a block at a time, where joining the blocks would need the room twice."""

    def __init__(self, expected: int, dtype: type = np.float64) -> None:
        self._room: np.ndarray = np.empty(expected, dtype)  # memory that is never written takes no room
        self.array = self._room[:0]

    def append(self, piece: np.ndarray) -> None:
        start, end = len(self.array), len(self.array) + len(piece)
        if end > len(self._room):
            self._room = np.empty(3 * end, self._room.dtype)
            self._room[:start] = self.array
        self._room[start:end], self.array = piece, self._room[:end]


class TextTable(Table):
    """A table in delimited text. `blocks` reads the text from its start, each time that it is called."""

    size = 0
    """The bytes of the file, from which the number of rows is estimated."""

    def __init__(self, blocks: Callable[[], Iterable[Block]], origin: str, layout: Layout, date_format: str) -> None:
        self._blocks, self._date_format = blocks, date_format
        super().__init__(origin, layout)
        head = next(self._body())
        self._line_length = len(head.data) / len(head.lines)
        rows = self._cells_of(head, {head.lines[at] for at in spread(len(head.lines), len(self.names))})
        self.sample = {line: row for line, row in rows.items() if self._is_bar(row)} or rows

    @classmethod
    def open(cls, text: Callable[[], Iterable[bytes]], origin: str, options: ReadOptions, encoding: str = "") -> Self:
        """Find the table in the first block of a text. `text` yields the chunks that `plain_text` gives."""
        head = next(_blocks(text(), origin), Block([], b"")).data
        if not head.strip():
            raise DataError(f"{origin} is empty.")
        layout = find_layout(map(bytes.decode, head.splitlines()), origin, options, encoding)
        return cls(lambda: _blocks(text(), origin), origin, layout, options.date_format)

    def rows(self, lines: Collection[int]) -> dict[int, list[str]]:
        blocks = itertools.takewhile(lambda block: block.lines[0] <= max(lines), self._body())
        found = (self._cells_of(block, set(lines)) for block in blocks if block.lines[-1] >= min(lines))
        return {line: row for rows in found for line, row in rows.items()}

    def _read(self, numeric: tuple[int, ...], decimal: str) -> pd.DataFrame:
        # Short text, such as a date or a symbol, takes few values, so it is held as categories.
        texts = set(range(len(self.names))) - set(numeric)
        short = {at for at in texts if all(len(row[at]) <= 12 for row in self.sample.values())}

        def convert(at: int, cells: pa.Array) -> Any:
            if at in texts:
                return cells.dictionary_encode() if at in short else cells
            return np.asarray(cells) if cells.type in _NUMBER_TYPES else to_numbers(cells.to_pandas(), decimal)

        def parse(block: Block) -> list:
            refuse_mostly_empty(len(block.lines) * len(self.names), len(block.data), self.at(block.lines[0]))
            lines, columns = self._parse_even(block, texts, decimal) or self._parse_uneven(block)
            return [*map(convert, range(len(self.names)), columns), pd.Index(lines).to_numpy()]

        expected = int(1.2 * self.size / self._line_length)
        columns: list[Any] = [[] if at in texts else _Numbers(expected) for at in range(len(self.names))]
        columns.append(_Numbers(expected, np.int32))  # the lines
        for pieces in _in_threads(parse, self._body()):
            for column, piece in zip(columns, pieces, strict=True):
                column.append(piece)
        *arrays, lines = (pa.chunked_array(x).to_pandas().array if isinstance(x, list) else x.array for x in columns)
        return without_empty_rows(pd.DataFrame(dict(enumerate(arrays)), pd.Index(lines, copy=False), copy=False))

    def _body(self) -> Iterator[Block]:
        """Yield the blocks from the first bar on."""
        for lines, data in self._blocks():
            if (above := max(self.layout.first_line - lines[0], 0)) < len(lines):
                yield Block(lines[above:], data.split(b"\n", above)[-1])

    def _parse_even(self, block: Block, texts: set[int], decimal: str) -> tuple[Sequence[int], list[pa.Array]] | None:
        """Parse a block with Arrow, if each row is one line with the same number of cells."""
        data, separator = block.data, self.layout.separator
        if b'"' in data and (data.count(b'"') % 2 or f'{separator} "'.encode() in data):  # Arrow skips no spaces
            return None
        if separator == " " and b'"' not in data:
            data = b"\n".join(b" ".join(line.split()) for line in data.split(b"\n"))
        width = max(len(self.names), len(split_line(data[: data.find(b"\n")].decode(), separator)))
        names = list(map(str, range(width)))
        types = dict.fromkeys(names[len(self.names) :], pa.null()) | {names[at]: pa.large_string() for at in texts}
        with contextlib.suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(  # any other column stays text too if a cell of it is no plain number
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=BLANKS, decimal_point=decimal),
            )
            return (block.lines, table.to_batches()[0].columns) if len(table) == len(block.lines) else None
        return None

    def _parse_uneven(self, block: Block) -> tuple[Sequence[int], list[pa.Array]]:
        """Split a block's lines as the sample's were, for footers, short rows and notes of several lines."""
        texts = [line.strip(" ") for line in block.data.decode().split("\n")]  # the last is empty
        reader, rows, start = csv.reader(texts, delimiter=self.layout.separator, skipinitialspace=True), {}, 0
        with contextlib.suppress(csv.Error):
            for row in itertools.takewhile(lambda _: reader.line_num < len(texts), reader):
                for at in range(start + 1, reader.line_num):
                    if self._is_bar(split_line(texts[at], self.layout.separator)):
                        where, other = self.at(block.lines[start]), block.lines[at]
                        raise DataError(f"{where} opens a quote that takes in the bar on line {other}. Close it.")
                rows[block.lines[start]], start = self._fitted(block.lines[start], row), reader.line_num
        if start < len(block.lines):
            raise DataError(f"{self.at(block.lines[start])} opens a quote and never closes it. Close it.")
        return list(rows), [pa.array(cells, pa.large_string()) for cells in zip(*rows.values(), strict=True)]

    def _cells_of(self, block: Block, lines: set[int]) -> dict[int, list[str]]:
        """Split those of the block's lines that are among `lines`."""
        texts = ((line, text) for line, text in zip(block.lines, block.data.splitlines(), strict=True) if line in lines)
        return {line: self._fitted(line, split_line(text.decode(), self.layout.separator)) for line, text in texts}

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

    def _is_bar(self, row: list[str]) -> bool:
        return date_position(row, self._date_format) is not None


def encoding_of(sample: bytes, given: str = "auto") -> str:
    """Return the encoding that is `given`, or else the first of the usual ones that fits the sample."""
    if given != "auto" or sample.isascii():
        return "utf-8" if given == "auto" else given
    whole = sample.rstrip(bytes(range(128, 256))).ljust(len(sample))  # a sample may end within a character
    if len(whole) % 2 and whole.endswith(b"\n"):
        whole += b" "  # a line of UTF-16 ends one byte after its line feed
    found = charset_normalizer.from_bytes(whole, cp_isolation=list(_ENCODINGS), threshold=math.inf)
    fitting = {name for match in found for name in match.could_be_from_charset}
    return next((name for key, name in _ENCODINGS.items() if key in fitting), "utf-8")


def plain_text(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Yield each chunk of a file or a pipe in UTF-8, with line feeds for line ends."""
    returned = False
    for chunk in _in_utf8(iter(chunks), encoding):
        # A pipe's line is answered at its carriage return, so the line feed may be in the next chunk.
        chunk, returned = chunk.removeprefix(b"\n" if returned else b""), chunk.endswith(b"\r")
        chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk
        yield chunk.replace(b"\x1a", b"")  # DOS's mark of a file's end


def _in_utf8(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """Decode from the first chunk that is not ASCII on. Files that were joined have byte-order marks inside too."""
    for chunk in chunks:
        if encoding == "auto" and chunk.isascii():
            yield chunk
        else:
            texts = codecs.iterdecode(itertools.chain([chunk], chunks), encoding_of(chunk, encoding), "replace")
            yield from (text.replace("\ufeff", "").encode(errors="replace") for text in texts)


def _blocks(chunks: Iterable[bytes], origin: str) -> Iterator[Block]:
    """Cut plain text into blocks at the ends of rows."""
    line, data = 1, b""
    for chunk, following in itertools.pairwise(itertools.chain(chunks, [None])):
        data += chunk or b""
        refuse_unreadable(data, origin, line)
        if following is None and not data.endswith(b"\n"):
            data += b"\n"
        end = data.rfind(b"\n") + 1
        if following and b'"' in data and data.count(b'"', 0, end) % 2:  # a cell of several lines may be open
            opening = data.replace(b'""', b"  ").rfind(b'"', max(end - MAX_LINE, 0), end)
            end = data.rfind(b"\n", 0, opening) + 1 if opening >= 0 else end
        if count := int(np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord("\n"))):
            yield Block(range(line, line := line + count), data[:end])
        data = data[end:]


def _in_threads(function: Callable[[Block], Any], blocks: Iterable[Block]) -> Iterator[Any]:
    """Map the blocks in order, with only a few read ahead."""
    with ThreadPoolExecutor(_THREADS) as pool:
        waiting = deque[Future]()
        for block in blocks:
            waiting.append(pool.submit(function, block))
            if len(waiting) > _THREADS:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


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
