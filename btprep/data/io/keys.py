"""Finds the columns that name each row's instrument, by what they do: they make the table's times unique."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

_MOST_COLUMNS = 3
_SIDES = frozenset({"buy", "sell", "bid", "ask", "true", "false"})  # of trades, which may share a time


def find_key(
    cells: pd.DataFrame, times: Sequence[int], named: list[int], texts: list[int], others: list[int]
) -> list[int]:
    """Return the `named` columns and the fewest more that tell apart the rows of each time, or else just `named`.

    `texts` are columns of text, best first. `others` hold whole numbers or dates, and may tell rows apart by chance.
    So one of those counts only if many times repeat, it settles them all, and most of its values are in use at once.
    """
    key, codes = list(named), np.zeros(len(cells), np.int64)
    for at in (*times, *named):
        codes = _refined(codes, cells[at])
    at_once = np.bincount(codes).max(initial=0)
    first = left = _conflicts(codes, cells)
    while left and len(key) < _MOST_COLUMNS:
        tried = []
        for at in [at for at in texts + others * (left >= len(cells) / 4) if at not in key]:
            values, finer = cells[at].unique(), _refined(codes, cells[at])
            remaining = _conflicts(finer, cells)
            if at in texts:
                is_key = len(values) <= max(len(cells) / 2, 2 * at_once) and not _are_sides(values)
            else:
                is_key = remaining <= left / 200 and len(values) <= 4 * at_once
            if is_key and remaining < left:
                tried.append((remaining, at, finer))
            if is_key and not remaining:
                break
        if not tried:
            break
        left, at, codes = min(tried, key=lambda each: each[0])
        key.append(at)
    return sorted(key if left <= first / 10 else named)


def _refined(codes: np.ndarray, column: pd.Series) -> np.ndarray:
    """Number the rows from 0, so that two have one number only if they have the same code and the same cell."""
    own, values = column.factorize(use_na_sentinel=False)
    return pd.factorize(codes * len(values) + own)[0] if codes.any() else own


def _conflicts(codes: np.ndarray, cells: pd.DataFrame) -> int:
    """Count the rows that have the code of an earlier row, and are no exact repeats."""
    if codes.max(initial=-1) + 1 == len(codes):
        return 0
    repeated = np.flatnonzero(np.bincount(codes)[codes] > 1)
    some = repeated[np.isin(codes[repeated], codes[repeated[:100]])]  # a sample of codes, each with all its rows
    count, distinct = len(np.unique(codes[some])), len(cells.iloc[some].drop_duplicates())
    return round((len(codes) - codes.max() - 1) * (distinct - count) / (len(some) - count))


def _are_sides(values: Sequence[object]) -> bool:
    return len(values) <= 2 and {str(value).strip().lower() for value in values} <= _SIDES
