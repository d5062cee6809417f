"""Runs a graph of expressions over a whole DataFrame, a chunk at a time.

Chunks run eagerly: nothing is traced or compiled, so a pass starts at once and Ctrl-C stops it.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.errors import DataError, suggest
from btprep.layers.base import TIME
from btprep.layers.expressions.faults import refuse_non_finite
from btprep.layers.expressions.nodes import Node
from btprep.layers.expressions.program import Program, Values, initial_state, run

CHUNK_VALUES = 2**23  # in all the nodes together
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 2**10, 2**18


def available_columns(bars: pd.DataFrame) -> list[str]:
    check_frame(bars)
    names = [name for name in bars.columns if isinstance(name, str) and name != TIME]
    return [*dict.fromkeys(names), TIME]


def as_array(bars: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """The columns as float64 `[N, len(columns)]`, with "time" in epoch seconds from the index."""
    check_frame(bars)
    array = np.empty((len(bars), len(columns)))
    for index, name in enumerate(columns):
        array[:, index] = _seconds(bars.index) if name == TIME else _numbers(bars, name)
    return array


def table(program: Program, nodes: Sequence[Node], bars: pd.DataFrame) -> np.ndarray:
    """The channels of `nodes`, float64 `[N, K]`. Every feature must be finite."""
    check_frame(bars)
    result = np.empty((len(bars), sum(node.width for node in nodes)))
    for rows, values in _chunks(program, program.nodes, bars):
        refuse_non_finite(program, values, bars.index[rows])
        np.concatenate([np.asarray(values[node])[0] for node in nodes], axis=1, out=result[rows])
    return result


def series(program: Program, node: Node, bars: pd.DataFrame) -> np.ndarray:
    """One node alone, `[N, C]`, with NaN during its warm-up."""
    result = np.empty((len(bars), node.width))
    for rows, values in _chunks(program, program.upstream(node), bars):
        result[rows] = np.asarray(values[node])[0]
    return blank_warmup(result, node.warmups)


def blank_warmup(values: np.ndarray, warmups: Sequence[int]) -> np.ndarray:
    for channel, warmup in enumerate(warmups):
        values[:warmup, channel] = np.nan
    return values


def _chunks(program: Program, nodes: Sequence[Node], bars: pd.DataFrame) -> Iterator[tuple[slice, Values]]:
    _check_order(bars)
    width = program.source.width + sum(node.width for node in nodes)
    length = max(min(CHUNK_VALUES // width, MAX_CHUNK_ROWS), MIN_CHUNK_ROWS, *(node.warmup for node in nodes))
    state = initial_state(nodes, 1, program.dtype)
    for start in range(0, len(bars), length):
        rows = slice(start, start + length)
        x = tf.constant(as_array(bars.iloc[rows], program.columns)[None], program.dtype)
        values, state = run(nodes, {program.source: x}, state)
        yield rows, values


def check_frame(bars: pd.DataFrame) -> None:
    if not isinstance(bars, pd.DataFrame):
        raise DataError(f"Bars must be a DataFrame, as read_bars gives, not a {type(bars).__name__}.")


def _check_order(bars: pd.DataFrame) -> None:
    check_frame(bars)
    if isinstance(bars.index, pd.DatetimeIndex) and not bars.index.is_monotonic_increasing:
        raise DataError("The bars are not in order of time, so features would see the future. Use bars.sort_index().")


def _seconds(index: pd.Index) -> np.ndarray:
    if not isinstance(index, pd.DatetimeIndex):
        raise DataError(f"The features use the time, but the bars have a {type(index).__name__}. Index them by time.")
    return ((index - pd.Timestamp(0, tz=index.tz)) / pd.Timedelta(seconds=1)).to_numpy()


def _numbers(bars: pd.DataFrame, name: str) -> np.ndarray:
    if name not in bars.columns:
        raise DataError(f"The bars have no column {name!r}. {suggest(name, available_columns(bars))}")
    column = bars[name]
    if column.ndim != 1:
        raise DataError(f"The bars have {column.shape[1]} columns called {name!r}. Keep one.")
    if not pd.api.types.is_numeric_dtype(column):
        raise DataError(f"The column {name!r} holds {column.dtype}, not numbers. Convert it with pd.to_numeric.")
    return column.to_numpy(np.float64, na_value=np.nan)
