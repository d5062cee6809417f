"""Runs a graph of expressions over a whole DataFrame, a chunk at a time.

Chunks run eagerly: nothing is traced or compiled, so a pass starts at once and Ctrl-C stops it.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.errors import DataError, suggest
from btprep.layers.expressions.nodes import Node
from btprep.layers.expressions.program import Program, Values, initial_state, run

TIME = "time"
CHUNK_VALUES = 2**21  # in all the nodes together
MIN_CHUNK_ROWS = 1_024


def available_columns(bars: pd.DataFrame) -> list[str]:
    _check_frame(bars)
    names = [name for name in bars.columns if isinstance(name, str) and name != TIME]
    return [*dict.fromkeys(names), TIME]


def as_array(bars: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """The columns as float64 `[N, len(columns)]`, with "time" in epoch seconds from the index."""
    _check_frame(bars)
    array = np.empty((len(bars), len(columns)))
    for index, name in enumerate(columns):
        array[:, index] = _seconds(bars.index) if name == TIME else _numbers(bars, name)
    return array


def chunks(program: Program, columns: Sequence[str], bars: pd.DataFrame, dtype: str) -> Iterator[tuple[int, Values]]:
    """The first row of each chunk, and the values of every node on it."""
    _check_order(bars)
    width = program.source.width + sum(node.width for node in program.nodes)
    rows = max(CHUNK_VALUES // width, MIN_CHUNK_ROWS, *(node.warmup for node in program.nodes))
    state = initial_state(program.nodes, 1, dtype)
    for start in range(0, len(bars), rows):
        x = tf.constant(as_array(bars.iloc[start : start + rows], columns)[None], dtype)
        values, state = run(program.nodes, {program.source: x}, state)
        yield start, values


def table(
    program: Program, nodes: Sequence[Node], columns: Sequence[str], bars: pd.DataFrame, dtype: str
) -> np.ndarray:
    """The channels of `nodes`, float64 `[N, K]`. Every feature must be finite."""
    result = np.empty((len(bars), sum(node.width for node in nodes)))
    for start, values in chunks(program, columns, bars, dtype):
        refuse_non_finite(program, values, bars.index[start:])
        rows = result[start : start + values[program.source].shape[1]]
        np.concatenate([np.asarray(values[node])[0] for node in nodes], axis=1, out=rows)
    return result


def refuse_non_finite(program: Program, values: Values, labels: Sequence[object]) -> None:
    """Raises a DataError that names the expression, the first bad bar and the part that is to blame."""
    for text, node in zip(program.texts, program.outputs, strict=True):
        finite = np.isfinite(values[node])
        if not finite.all():
            row = int(np.argmin(finite.all(axis=(0, 2))))
            label = labels[row]
            place = label.isoformat() if isinstance(label, pd.Timestamp) else f"row {label}"
            raise DataError(f"The feature {text!r} is not finite at {place}: {_cause(node, values, row)}")


def _cause(node: Node, values: Values, row: int) -> str:
    def bad(each: Node) -> np.ndarray:
        return ~np.isfinite(values[each][:, : row + 1]).all(axis=(0, 1))

    while culprits := [each for each in node.inputs if each.inputs and bad(each).any()]:
        node = culprits[0]
    name = node.names[int(np.argmax(bad(node)))]
    if not node.inputs[0].inputs:
        return f"the column {name} has no finite value there. Carry the last one forward with ffill({name})."
    least = min(np.min(values[each][:, : row + 1][:, -1]) for each in node.inputs)
    if least <= 0:
        return (
            f"{name} is given {least:g}. A logarithm needs a positive input, and a fractional power one that is "
            "not negative; diff and signed_log take any."
        )
    return f"{name} is undefined or overflows there."


def _check_frame(bars: pd.DataFrame) -> None:
    if not isinstance(bars, pd.DataFrame):
        raise DataError(f"Bars must be a DataFrame, as read_bars gives, not a {type(bars).__name__}.")


def _check_order(bars: pd.DataFrame) -> None:
    _check_frame(bars)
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
