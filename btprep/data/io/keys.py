"""Finds the columns that name each row's instrument, by what they do: they make the table's times unique."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

_MOST_COLUMNS = 3
_SAMPLE_ROWS = 5_000
_SIDES = frozenset({"buy", "sell", "bid", "ask", "true", "false"})  # of trades, which may share a time


def find_key(
    cells: pd.DataFrame, times: Sequence[int], named: list[int], texts: list[int], others: list[int]
) -> list[int]:
    """Return the `named` columns and the fewest more that tell apart the rows of each time, or else just `named`.

    `texts` are columns of text, best first. `others` hold whole numbers or dates, and may tell rows apart by chance.
    So one of those counts only if many times repeat, it settles them all, and most of its values are in use at once.
    Of several such, the one with the fewest values is taken.
    """
    texts = [at for at in texts if cells[at].nunique() > 1]
    if not texts and not _often_repeat(cells[list(times)]):
        return named
    key, codes = list(named), np.zeros(len(cells), np.int64)
    for at in (*times, *named):
        codes, _ = _refined(codes, cells[at])
    at_once = np.bincount(codes).max(initial=0)
    first = left = _conflicts(codes, cells)
    while left and len(key) < _MOST_COLUMNS:
        tried = []
        for at in [at for at in texts + others * (left >= len(cells) / 4) if at not in key]:
            finer, values = _refined(codes, cells[at])
            remaining = _conflicts(finer, cells)
            if at in texts:
                is_key = len(values) <= max(len(cells) / 2, 2 * at_once) and not _are_sides(values)
            else:
                is_key = remaining <= left / 200 and len(values) <= 4 * at_once
            if is_key and remaining < left:
                tried.append(((remaining, 0 if at in texts else len(values)), at, finer))
            if is_key and not remaining and at in texts:
                break
        if not tried:
            break
        (left, _), at, codes = min(tried, key=lambda each: each[0])
        key.append(at)
    return sorted(key if left <= first / 10 else named)


def _often_repeat(times: pd.DataFrame) -> bool:
    """Return whether any of a sample of the times comes twice, which is far cheaper to tell than whether any does."""
    sample = times.iloc[:: len(times) // 50 + 1]
    return times[np.all([times[at].isin(sample[at]) for at in times], axis=0)].duplicated().any()


def _refined(codes: np.ndarray, column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Number the rows, alike only where both the codes and the cells are, and return the distinct cells too."""
    coded = column.dtype == "category"
    own, values = (column.array.codes, column.cat.categories) if coded else column.factorize(use_na_sentinel=False)
    codes = codes * len(values) + own
    return codes if codes.max(initial=0) < 4 * len(codes) else pd.factorize(codes)[0], values


def _conflicts(codes: np.ndarray, cells: pd.DataFrame) -> int:
    """Count the rows that have the code of an earlier row, and are no exact repeats."""
    counts = np.bincount(codes)
    if not len(repeated := np.flatnonzero(counts > 1)):
        return 0
    sample = repeated[:: int(counts[repeated].sum()) // _SAMPLE_ROWS + 1]
    some = cells[np.isin(codes, sample, kind="table")]
    conflicting = (len(some.drop_duplicates()) - len(sample)) / (len(some) - len(sample))
    return round((len(codes) - np.count_nonzero(counts)) * conflicting)


def _are_sides(values: Sequence[object]) -> bool:
    return len(values) <= 2 and {str(value).strip().lower() for value in values} <= _SIDES
