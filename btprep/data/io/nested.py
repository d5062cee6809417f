"""Finds the tables in JSON and JSON Lines: rows as arrays or records, or columns, wherever they are nested."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from btprep.data.io.table import refuse_mostly_empty, refuse_too_wide
from btprep.errors import DataError

START = re.compile(rb'\s*(?:\{\s*["}]|\[\s*[\[\]{]|\["?\d{4}[^\]\n]*,[^\]\n]*\]\s*(?:\[|$))')
MAX_DEPTH = 8
MAX_TABLES = 1_000
_NEXT_VALUE = re.compile(r"\S")


def json_frames(text: str, origin: str) -> dict[str, pd.DataFrame]:
    """Return each table in the text, by the keys that lead to it. With none, the text's values are the rows."""
    try:
        values, decoder, at = [], json.JSONDecoder(), 0
        while start := _NEXT_VALUE.search(text, at):  # JSON has one value, and JSON Lines one to a line
            value, at = decoder.raw_decode(text, start.start())
            values.append(value)
        tables = list(itertools.islice(_tables(values[0] if len(values) == 1 else values, [], {}), MAX_TABLES + 1))
    except json.JSONDecodeError as error:
        raise DataError(f"{origin}, line {error.lineno} is not valid JSON: {error.msg}. Is it cut short?") from None
    except RecursionError:
        raise DataError(f"{origin} is nested too deeply: bars may lie {MAX_DEPTH} levels down at most.") from None
    if len(tables) > MAX_TABLES:
        raise DataError(f"{origin} holds over {MAX_TABLES:,} tables. Save the one with the bars by itself.")
    frames, cells = {}, 0
    for keys, rows, index, names in tables or [([], values, None, None)]:
        width = len(set().union(*rows)) if isinstance(rows[0], dict) else max(map(len, rows))
        refuse_too_wide(width, origin)
        refuse_mostly_empty(cells := cells + width * len(rows), len(text), origin)
        frames[".".join(keys)] = pd.DataFrame(rows, index, names)
    return frames


def _tables(value: Any, keys: list[str], beside: dict[str, Any]) -> Iterator[tuple[list[str], list[Any], Any, Any]]:
    """Yield each table's keys and rows, and any index and names. `beside` has the arrays of the objects around it."""
    if len(keys) > MAX_DEPTH:
        raise RecursionError
    if _all_of(list | dict, value) and len(value) == 1 and (inner := list(_tables(value[0], [*keys, "0"], beside))):
        yield from inner
    elif _all_of(list, value):
        names = (x for key, x in beside.items() if key != "index" and _all_of(str, x) and len(x) == len(value[0]))
        yield keys, value, beside.get("index") if "columns" in beside else None, next(names, None)
    elif _all_of(dict, value):
        nests = any(isinstance(x, dict) for x in value[0].values())
        yield keys, list(map(_flattened, value)) if nests else value, None, None
    elif _is_by_time(value):
        yield keys, [x if isinstance(x, list | dict) else [x] for x in value.values()], list(value), None
    elif isinstance(value, dict):
        columns = {key: x for key, x in value.items() if _is_by_time(x) or _all_of(str | int | float | None, x)}
        if len(columns) > 1 and len(set(map(len, columns.values()))) == 1 and not _all_of(list, value.get("data")):
            first = next(iter(columns.values()))
            cells = [x if isinstance(x, list) else list(map(x.get, first)) for x in columns.values()]
            times = list(first) if isinstance(first, dict) else beside.get("timestamp")  # where Yahoo keeps them
            yield keys, list(zip(*cells, strict=True)), times if isinstance(times, list) else None, list(columns)
        else:
            beside = beside | {key: x for key, x in value.items() if isinstance(x, list)}
            yield from (table for key, x in value.items() for table in _tables(x, [*keys, key], beside))


def _all_of(kind: Any, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _is_by_time(value: Any) -> bool:
    """Return whether the value is an object whose keys are times or row numbers."""
    return isinstance(value, dict) and bool(value) and all(re.fullmatch(r"[-+\d/.:TZ ]*\dZ?", key) for key in value)


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Lift the cells of inner records, as in {"mid": {"c": 5}}. If there are several, their keys join the names."""
    inner = {key: x for key, x in record.items() if isinstance(x, dict)}
    lifted = {f"{key} {name}" if len(inner) > 1 else name: cell for key, x in inner.items() for name, cell in x.items()}
    return lifted | {key: x for key, x in record.items() if key not in inner}
