"""Written times as two coded columns, the date and the time of day.

Years of bars have few distinct ones of either, so the text need not be kept and each spelling is read only once.
"""

import re

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from btprep.data.dates import STAMP


def split_stamps(column: pd.Series) -> tuple[pa.DictionaryArray, pa.DictionaryArray]:
    text = _as_text(column)
    return _split_by_place(text) or _split_by_pattern(text)


def as_labels(column: pd.Series) -> pa.DictionaryArray:
    """Cells that take few values, such as symbols."""
    if column.dtype.kind == "f" and (column.dropna() % 1 == 0).all():
        column = column.map("{:.0f}".format, na_action="ignore")
    return _coded(_tidy(_as_text(column)))


def _split_by_place(text: pa.Array) -> tuple[pa.DictionaryArray, pa.DictionaryArray] | None:
    """If all the stamps have the length of the first and its separator in the same place, they can be cut there."""
    first = text[0].as_py() if len(text) else ""
    model = re.match(STAMP, first)
    if not model or first != first.strip() or not pc.all(pc.string_is_ascii(text)).as_py():
        return None
    try:
        fixed = text.cast(pa.binary(len(first)))
    except pa.ArrowInvalid:
        return None
    end, start = model.end("day"), model.start("clock") if model["clock"] else len(first)
    if start > end and len(pc.binary_slice(fixed, end, start).unique()) > 1:
        return None
    return _coded(pc.binary_slice(fixed, 0, end)), _coded(pc.binary_slice(fixed, start, len(first)))


def _split_by_pattern(text: pa.Array) -> tuple[pa.DictionaryArray, pa.DictionaryArray]:
    parts = pc.extract_regex(_tidy(text), STAMP)
    days, clocks = (_coded(pc.struct_field(parts, name).fill_null("")) for name in ("day", "clock"))
    return days, clocks


def _as_text(column: pd.Series) -> pa.Array:
    text = pa.array(column.astype("str"), pa.large_string())
    return (text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text).fill_null("")


def _tidy(text: pa.Array) -> pa.Array:
    """Without spaces at the ends, and with plain ones for no-break spaces."""
    plain = pc.all(pc.string_is_ascii(text)).as_py()
    return pc.utf8_trim_whitespace(text if plain else pc.utf8_normalize(text, "NFKC"))


def _coded(text: pa.Array) -> pa.DictionaryArray:
    coded = text.dictionary_encode()
    return pa.DictionaryArray.from_arrays(coded.indices, coded.dictionary.cast(pa.large_string()), safe=False)
