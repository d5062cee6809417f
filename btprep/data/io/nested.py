"""Finds the tables in JSON and JSON Lines: rows as arrays or records, or columns, wherever they are nested."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from btprep.data.io.table import refuse_mostly_empty, refuse_too_wide
from btprep.errors import DataError

START = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*["}]|\[\s*[\[\]{]|\[\d{9})')
MAX_DEPTH = 8
MAX_TABLES = 1_000
_BETWEEN = re.compile(r"[\s\ufeff]*")


def json_frames(text: str, origin: str) -> dict[str, pd.DataFrame]:
    """Each table in the text, by the keys that lead to it."""
    try:
        values = list(_values(text))
        frames = {}
        for keys, rows in _tables(values[0] if len(values) == 1 else values, ()):
            if len(frames) == MAX_TABLES:
                raise DataError(f"{origin} holds over {MAX_TABLES:,} tables. Save the one with the bars by itself.")
            frames[".".join(keys)] = _frame(rows, len(text), origin)
        return frames or {"": _frame(values, len(text), origin)}  # JSON Lines with one line
    except json.JSONDecodeError as error:
        raise DataError(f"{origin}, line {error.lineno} is not valid JSON: {error.msg}. Is it cut short?") from None
    except RecursionError:
        raise DataError(f"{origin} is nested too deeply. Bars may lie {MAX_DEPTH} levels down at most.") from None


def _values(text: str) -> Iterator[Any]:
    """The values that follow one another: one in JSON, and one for each line in JSON Lines."""
    decoder, at = json.JSONDecoder(), 0
    while (space := _BETWEEN.match(text, at)) and space.end() < len(text):
        value, at = decoder.raw_decode(text, space.end())
        yield value


def _tables(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if len(keys) > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, list) and value:
        if len(value) == 1 and (inner := list(_tables(value[0], (*keys, "0")))):
            yield from inner
        elif all(isinstance(row, list) for row in value) or all(isinstance(row, dict) for row in value):
            yield keys, value
    elif isinstance(value, dict):
        if _is_table(value):
            yield keys, value
        else:
            for key, inner in value.items():
                yield from _tables(inner, (*keys, key))


def _is_table(value: dict[str, Any]) -> bool:
    """Whether the object has times for keys, or several columns of plain cells, or is what pandas calls split."""
    columns = [x for x in value.values() if _is_by_time(x) or (isinstance(x, list) and x)]
    firsts = [next(iter(x.values())) if isinstance(x, dict) else x[0] for x in columns]
    plain = sum(not isinstance(first, list | dict) for first in firsts)
    return _is_by_time(value) or plain > 1 or {"columns", "data"} <= value.keys()


def _is_by_time(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(re.fullmatch(r"[-+\d/.:TZ ]+", key) for key in value)


def _frame(rows: Any, size: int, origin: str) -> pd.DataFrame:
    index, names, by_column = None, None, False
    if isinstance(rows, dict) and {"columns", "data"} <= rows.keys():
        index, names, rows = rows.get("index"), rows["columns"], rows["data"]
    elif isinstance(rows, dict):
        by_column = not _is_by_time(rows)
        parts = {key: x for key, x in rows.items() if isinstance(x, list | dict)} or rows
        index, rows = list(parts), list(parts.values())
    if any(isinstance(row, dict) for row in rows[:1]):
        rows = list(map(_flattened, rows)) if any(isinstance(x, dict) for x in rows[0].values()) else rows
        length = len(set().union(*rows))
    else:
        length = max((len(row) for row in rows if isinstance(row, list)), default=1)
    refuse_too_wide(len(rows) if by_column else length, origin)
    refuse_mostly_empty(len(rows) * length, size, origin)
    if by_column:
        return pd.DataFrame(dict(zip(parts, map(pd.Series, rows), strict=True)))
    return pd.DataFrame(rows, index, names)


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Lift the cells of inner records, as in {"mid": {"c": 5}}. If there are several, their keys join the names."""
    inner = {key: x for key, x in record.items() if isinstance(x, dict)}
    lifted = {f"{key} {name}" if len(inner) > 1 else name: cell for key, x in inner.items() for name, cell in x.items()}
    return lifted | {key: x for key, x in record.items() if key not in inner}
