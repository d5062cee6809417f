"""A table of cells whose meaning is not yet known, and the numbers in them as people write them: 1.201,50, 3.10K."""

import contextlib
import functools
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from btprep.data.io.format import Layout
from btprep.data.io.options import option
from btprep.data.names import contract_number, price_role
from btprep.errors import DataError

MAX_COLUMNS = 10_000
_SAMPLE_CELLS = 3_000
_FREE_CELLS = 2**23
UNNAMED = "DataFrame"  # the symbol of a table that is no file

_BLANK_WORDS = "|-|--|---|\u2013|\u2014|.|NaN|NaT|Null|None|NA|N/A|#N/A|#N/A N/A|<NA>|\\N"
BLANKS = frozenset(spelling for word in _BLANK_WORDS.split("|") for spelling in (word, word.lower(), word.upper()))

_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₽₩₺₫₿円元원株股]|USDT?|EUR|GBP|JPY|CHF|CAD|AUD|CNY|INR|zł|Rs\.?|Rp|TL|kr\.?)"
_UNIT_MARKS = rf"^\s*(-?){_CURRENCY}\s*|\s*(?:{_CURRENCY}|%)\s*$"
_POWERS = {"[kK千천]": 3, "[万萬만]": 4, "Lakhs?|L": 5, r"Mio\.?": 6, "Cr": 7, "[億亿억]": 8, r"Mrd\.?|B": 9, "M": 6}
_POWER = f" ?(?:{'|'.join(_POWERS)})"
_GROUP_MARKS = {".": "[,' \u2019]", ",": "[.' \u2019]"}
_NUMBER = {
    decimal: rf"[-+]?(?:(?:[0-9]+(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+|{_POWER})?"
    rf"|[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{2,3}})*{mark}[0-9]{{3}}(?:[{decimal}][0-9]*)?(?:{_POWER})?)"
    for decimal, mark in _GROUP_MARKS.items()
}


class Table(ABC):
    """The cells of a file or a DataFrame, before it is known what the columns mean."""

    sample: dict[int, list[str]]
    """Some rows as text, by line number."""
    symbol = UNNAMED
    """The symbol that the file's name suggests."""

    def __init__(self, origin: str, layout: Layout) -> None:
        self.origin, self.layout, self.names = origin, layout, layout.names
        self.cells = functools.lru_cache(1)(self._read)  # `sniff` and `parse` mostly ask for the same

    @abstractmethod
    def _read(self, numeric: tuple[int, ...], decimal: str) -> pd.DataFrame:
        """Return the rows that are not empty, by line number. The `numeric` columns may come parsed."""

    @abstractmethod
    def rows(self, lines: Collection[int]) -> dict[int, list[str]]:
        """Return the cells of these rising lines as they were written."""

    def row(self, line: int) -> list[str]:
        return self.rows([line])[line]

    def at(self, line: int) -> str:
        """Name a line for a message."""
        return f"{self.origin}, {'line' if self.layout.separator else 'row'} {line}"

    def label(self, position: int) -> str:
        return self.names[position] or f"column {position + 1}"


class FrameTable(Table):
    """A table over a DataFrame. The index counts as columns, unless it only numbers the rows."""

    def __init__(self, frame: pd.DataFrame, origin: str) -> None:
        if frame.empty:
            raise DataError(f"{origin} is empty.")
        refuse_too_wide(frame.shape[1], origin)
        names, symbols = _names_and_symbols(frame.columns)
        levels = [] if _is_row_count(frame.index) else list(range(frame.index.nlevels))
        names = [str(frame.index.names[level] or "") for level in levels] + names
        super().__init__(origin, Layout(names=names, symbols=symbols and [""] * len(levels) + symbols))
        columns = [frame.index.get_level_values(level).to_series() for level in levels]
        columns += [column for _, column in frame.items()]
        self._frame = pd.DataFrame(dict(enumerate(map(_with_plain_type, columns))), copy=False)
        self._frame.index += 1
        self.sample = self.rows(spread(*self._frame.shape) + 1)

    def _read(self, numeric: tuple[int, ...], decimal: str) -> pd.DataFrame:
        return without_empty_rows(self._frame).copy()  # whose arrays become the bars' own

    def rows(self, lines: Collection[int]) -> dict[int, list[str]]:
        rows = self._frame.loc[list(lines)].itertuples(name=None)
        return {line: [str(cell).strip() for cell in cells] for line, *cells in rows}


def spread(count: int, width: int) -> np.ndarray:
    """Pick a sample of a table's rows: the first few, and more from all over it."""
    return np.union1d(range(min(20, count)), np.linspace(0, count - 1, max(20, _SAMPLE_CELLS // width)).astype(int))


def without_empty_rows(cells: pd.DataFrame) -> pd.DataFrame:
    empty = True
    for _, column in cells.items():
        empty &= column.isna() if column.dtype.kind in "iufM" else column.isna() | (column == "")
        if not empty.any():
            return cells
    return cells[~empty]


def encoding_hint(text: str, encoding: str) -> str:
    """Return a sentence for a message if the text looks garbled, or else "". Western words are mostly ASCII."""
    letters = re.sub(r"[\s\d,;|\"'./:-]", "", text, flags=re.ASCII)
    foreign = len(re.findall(r"[^\0-\x7f]" if encoding in ("cp1252", "latin-1") else "\ufffd", letters))
    if foreign < max(3, 0.4 * len(letters)):
        return ""
    return (
        f" The text may be in another encoding than {encoding}: name it, as with {option('encoding', 'shift_jis')}, "
        "gbk, big5, cp949 or cp1251."
    )


def refuse_mostly_empty(cells: int, size: int, where: str) -> None:
    """Refuse `size` bytes of short rows that, padded to the table's width, could take all the memory there is."""
    if cells > max(2 * size, _FREE_CELLS):
        raise DataError(f"{where} begins nearly empty lines that would make {cells:,} cells. Remove them.")


def refuse_too_wide(width: int, where: str) -> None:
    if width > MAX_COLUMNS:
        raise DataError(f"{where} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Leave out those not needed.")


def is_blank(cell: str) -> bool:
    return cell.strip() in BLANKS


def is_number(cell: str) -> bool:
    return bool(decimal_marks(cell))


@functools.lru_cache(maxsize=8192)
def decimal_marks(cell: str) -> str:
    """Return the decimal marks with which the cell is a number: none, one or both."""
    text = re.sub(_UNIT_MARKS, r"\1", unicodedata.normalize("NFKC", cell[:100]).replace("\u2212", "-")).strip()
    return "".join(decimal for decimal, pattern in _NUMBER.items() if re.fullmatch(pattern, text))


def to_numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """Parse cells as float64, with NaN for a blank and infinity for a cell that is not a number."""
    if pd.api.types.is_any_real_numeric_dtype(cells):
        return cells.to_numpy(np.float64, na_value=np.nan)
    text = cells.astype("str").fillna("")
    with contextlib.suppress(ValueError):  # plain numbers need none of the slow steps
        plain = text if decimal == "." else text.str.replace(".", "_").str.replace(",", ".")
        return np.array(plain.replace("", None).astype("float64[pyarrow]"), np.float64)
    normal = pc.replace_substring(pc.utf8_normalize(pa.array(text), "NFKC"), "\u2212", "-")  # pandas's is far slower
    text = pc.replace_substring_regex(normal, _UNIT_MARKS, r"\1").to_pandas().str.strip()
    readable = text.str.fullmatch(_NUMBER[decimal])
    digits = text[readable].str.replace(_GROUP_MARKS[decimal], "", regex=True).str.replace(",", ".")
    for suffix, power in _POWERS.items() if digits.str.contains(_POWER).any() else ():
        digits = digits.str.replace(suffix, f"e{power}", regex=True)
    values = np.where(text.isin(BLANKS), np.nan, np.inf)
    values[readable] = digits.astype("float64[pyarrow]")
    return values


def _split_ratio(text: str) -> float:
    """Parse a split that is written as "3:2", "3/2" or "3-for-2", or as a number."""
    new, *old = re.split(r"\s*(?:[:/]|-?for-?)\s*", text.replace(",", "."), maxsplit=1)
    try:
        return float(new) / float(*old or [1])
    except (ValueError, ZeroDivisionError):
        return np.inf


WORDED = {"contract": contract_number, "split": _split_ratio}  # the columns of numbers that may be written as text


def _is_row_count(index: pd.Index) -> bool:
    return index.name is None and pd.api.types.is_integer_dtype(index) and index.max() < max(10**7, len(index))


def _names_and_symbols(columns: pd.Index) -> tuple[list[str], list[str]]:
    """Return each column's name and, if there are two levels of names, its symbol."""
    levels = [[str(name) for name in columns.get_level_values(level)] for level in range(columns.nlevels)]
    if pd.api.types.is_integer_dtype(columns):
        levels = [[""] * len(columns)]
    levels.sort(key=lambda names: -sum(price_role(name) is not None for name in names))
    if len(levels) == 1:
        return levels[0], []
    # `reset_index` leaves the date's name on the top level, whichever that is.
    pairs = [(name, symbol) if name else (symbol, "") for name, symbol in zip(*levels[:2], strict=True)]
    return [name for name, _ in pairs], [symbol for _, symbol in pairs]


def _with_plain_type(column: pd.Series) -> pd.Series:
    column = column.reset_index(drop=True)
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.start_time
    if column.dtype == "category":
        return pd.Series(np.asarray(column))
    is_float = pd.api.types.is_bool_dtype(column) or pd.api.types.is_float_dtype(column)
    return column.astype("float64") if is_float else column
