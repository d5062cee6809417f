"""Numbers as people and vendors write them: 1.201,50, $1,201.50, 3.10K."""

import functools
import re
import unicodedata
from collections import Counter

import numpy as np
import pandas as pd

from btprep.data.options import option
from btprep.data.report import quoted
from btprep.data.table import Table
from btprep.errors import DataError

_BLANK_WORDS = "", "-", "--", "\u2013", "\u2014", ".", "NaN", "NaT", "Null", "None", "NA", "N/A", "#N/A", "<NA>", "\\N"
BLANKS = frozenset(spelling for word in _BLANK_WORDS for spelling in (word, word.lower(), word.upper()))

_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₽₩₺₿]|USDT?|EUR|GBP|JPY|CHF|CAD|AUD|CNY|INR|zł|kr\.?)"
_DRESS = rf"^\s*(-?){_CURRENCY}\s*|\s*(?:{_CURRENCY}|%)\s*$"
_POWERS = {"[kK]": "e3", "M": "e6", "B": "e9"}
_GROUP_MARKS = {".": "[,' \u2019]", ",": "[.' \u2019]"}
_NUMBER = {
    decimal: rf"[-+]?(?:(?:[0-9]+(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+| ?[kKMB])?"
    rf"|[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{2,3}})*{mark}[0-9]{{3}}(?:[{decimal}][0-9]*)?(?: ?[kKMB])?)"
    for decimal, mark in _GROUP_MARKS.items()
}


def is_blank(cell: str) -> bool:
    return cell.strip() in BLANKS


def is_number(cell: str) -> bool:
    return bool(_decimal_marks(cell))


def shows_decimal(cell: str) -> bool:
    """Whether the cell is a number with only one of the two decimal marks."""
    return len(_decimal_marks(cell)) == 1


def find_decimal(table: Table, positions: list[int]) -> str:
    """The decimal mark of these columns, by the cells that can be read in only one way."""
    cells = [(line, row[at]) for line, row in table.sample.items() for at in positions]
    votes = Counter(_decimal_marks(cell) for _, cell in cells)
    if votes["."] or votes[","]:
        return "." if votes["."] >= votes[","] else ","
    # Prices with three decimals are common, so a point is in doubt only where a decimal comma is to be expected.
    doubtful = r"\d[,.]\d" if table.facts.get("separator") == ";" else r"\d,\d"
    for line, cell in cells:
        if re.search(doubtful, cell) and is_number(cell):
            raise DataError(
                f"{table.at(line)}: the mark in {quoted(cell)} could be for thousands or for decimals. "
                f"Give the decimal mark: {option('decimal', '.')} or {option('decimal', ',')}."
            )
    return "."


def to_numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """float64 values, with NaN for a blank and infinity for a cell that is not a number."""
    if pd.api.types.is_any_real_numeric_dtype(cells):
        return cells.to_numpy(np.float64, na_value=np.nan)
    text = cells.astype("str").fillna("").str.normalize("NFKC").str.replace("\u2212", "-")
    text = text.str.replace(_DRESS, r"\1", regex=True).str.strip()
    readable = text.str.fullmatch(_NUMBER[decimal])
    plain = text[readable].str.replace(_GROUP_MARKS[decimal], "", regex=True).str.replace(",", ".")
    for suffix, power in _POWERS.items():
        plain = plain.str.replace(suffix, power, regex=True)
    values = np.where(text.isin(BLANKS), np.nan, np.inf)
    values[readable] = plain.astype("float64[pyarrow]")
    return values


@functools.lru_cache(maxsize=8192)
def _decimal_marks(cell: str) -> str:
    """The decimal marks with which the cell is a number: none, one or both."""
    text = re.sub(_DRESS, r"\1", unicodedata.normalize("NFKC", cell[:100]).replace("\u2212", "-")).strip()
    return "".join(decimal for decimal, pattern in _NUMBER.items() if re.fullmatch(pattern, text))
