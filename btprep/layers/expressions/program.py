"""Runs a graph of expressions: on tensors (`run`), or over a DataFrame (`table`), naming the cause of any NaN.

A DataFrame goes through in eager chunks: nothing is traced or compiled, so a pass starts at once and Ctrl-C stops it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.errors import ConfigError, DataError, suggest
from btprep.layers.base import TIME, State
from btprep.layers.expressions.nodes import MAX_CHANNELS, Graph, Node
from btprep.layers.expressions.syntax import blaming, parse_all
from btprep.layers.maths.guards import constant, finite_gradient, rounded
from btprep.layers.maths.shapes import Size, row_numbers, size

Values = dict[Node, tf.Tensor]

CHUNK_VALUES = 2**23  # in all the nodes together
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 2**10, 2**18

_FOR_A_BLANK = {
    "feature": "Carry the last one forward with ffill({}).",
    # Never ffill, which would give later bars an earlier one's label.
    "label": "Mark a missing one as NaN, and use no exponential average of it, which never recovers from a blank.",
}


class Split(NamedTuple):
    """The nodes divided into those that can be computed once and those that change with training."""

    cached: list[Node]  # fixed, and read by a live node or the output
    live: list[Node]  # trainable, or downstream of something that is
    lead_in: int


class Program:
    """A list of expressions as one graph over `columns`, with `nodes` in running order and one output for each."""

    def __init__(self, expressions: str | Sequence[str], columns: Sequence[str], dtype: str = "float64") -> None:
        graph = Graph(columns)
        self.columns, self.dtype = graph.columns, dtype
        self.texts: list[str] = []
        self.outputs: list[Node] = []
        for text, series in parse_all(expressions):
            with blaming(text):
                self.outputs.append(graph.add(series))
            self.texts.append(text)
            if sum(node.width for node in self.outputs) > MAX_CHANNELS:
                raise ConfigError(f"The features have over {MAX_CHANNELS:,} channels, which is the limit. Use fewer.")
        self.source, self.nodes, self.columns_read = graph.source, graph.nodes, graph.columns_read
        self.functions_used = graph.functions_used
        self.split = self.cut()

    @property
    def names(self) -> list[str]:
        """Each channel's name. An expression of one channel keeps its spelling, so that it finds its column."""
        pairs = zip(self.texts, self.outputs, strict=True)
        return [name for text, node in pairs for name in ([text] if node.width == 1 else node.names)]

    @property
    def warmups(self) -> list[int]:
        return [warmup for node in self.outputs for warmup in node.warmups]

    def upstream(self, node: Node) -> list[Node]:
        """The nodes that it takes to compute `node`, in order."""
        needed = {node}
        for each in reversed(self.nodes):
            if each in needed:
                needed.update(each.inputs)
        return [each for each in self.nodes if each in needed]

    def cut(self) -> Split:
        """Divides the nodes at the trainable layers."""
        leads: dict[Node, float] = {}
        for node in self.nodes:
            if (node.layer and node.layer._learns) or any(each in leads for each in node.inputs):
                # Layers wait out their input's warm-up on a segment too, which may begin at the very first bar.
                before = max(leads.get(each, each.warmup) for each in node.inputs)
                leads[node] = before + (node.layer.lookback if node.layer else 0)
                if math.isinf(leads[node]):
                    raise ConfigError(
                        f"{node.names[0]} never forgets, so it cannot follow a trainable layer: every update would "
                        "have to run it over all the bars. Put the trainable layer after it, or fix the period."
                    )
        if not leads:
            return Split(self.outputs, [], 0)
        needed = [*(each for node in leads for each in node.inputs), *self.outputs]
        cached = [node for node in dict.fromkeys(needed) if node not in leads]
        return Split(cached, list(leads), int(max(leads.values())))


def initial_state(nodes: Sequence[Node], batch_size: Size, dtype: str) -> State:
    """The count of bars seen, and each node's own state, before the first bar."""
    states = tuple(node.layer.initial_state(batch_size) if node.layer else () for node in nodes)
    return tf.zeros([batch_size, 1, 1], dtype), states


def run(nodes: Sequence[Node], given: Values, state: State) -> tuple[Values, State]:
    """The values of `nodes` on the next rows, from those of the nodes that they read."""
    seen, states = state
    values, new_states = dict(given), []
    may_be_blank = _hidden(nodes)
    for node, own in zip(nodes, states, strict=True):
        inputs = [rounded(values[each]) for each in node.inputs]
        # A branch that `where` does not take has a gradient of 0, but 0 times a blank in it would be NaN.
        value = node.combine(*(map(finite_gradient, inputs) if node in may_be_blank else inputs))
        if node.layer:
            value, own = node.layer.step(value, own)
            _check_width(node, value)
        values[node] = _finite_in_warmup(value, seen, node) if node.may_fail else value
        new_states.append(own)
    rows = size(next(iter(given.values())), 1)
    return values, (seen + tf.cast(rows, seen.dtype), tuple(new_states))


def gather(nodes: Sequence[Node], values: Values) -> tf.Tensor:
    """The channels of `nodes`, side by side."""
    return tf.concat([values[node] for node in nodes], axis=2)


def _hidden(nodes: Sequence[Node]) -> set[Node]:
    """The nodes whose blanks a later layer may keep from the output."""
    hidden: set[Node] = set()
    for node in reversed(nodes):
        if node in hidden or (node.layer and node.layer._hides_blanks):
            hidden.update(node.inputs)
    return hidden


def _check_width(node: Node, value: tf.Tensor) -> None:
    if value.shape[2] != node.width:
        raise ConfigError(
            f"{type(node.layer).__name__} gave {value.shape[2]} channels where {node.width} were expected. "
            "A layer with several results for each series names them in `parts`."
        )


def _finite_in_warmup(value: tf.Tensor, seen: tf.Tensor, node: Node) -> tf.Tensor:
    """Puts 0 for any value that is not finite during the node's warm-up."""
    # The first standard deviation is 0, for one, and its logarithm must not spoil what follows.
    if not node.warmup or (tf.executing_eagerly() and np.min(seen) >= node.warmup):
        return value
    ready = seen + row_numbers(value) >= constant(np.array(node.warmups, float), value)
    return tf.where(ready | tf.math.is_finite(value), value, constant(0, value))


def table(program: Program, nodes: Sequence[Node], bars: pd.DataFrame, excused: np.ndarray | None = None) -> np.ndarray:
    """The channels of `nodes`, float64 `[N, K]`. Every output must be finite, but for a label on `excused` rows."""
    check_frame(bars)
    result = np.empty((len(bars), sum(node.width for node in nodes)))
    for rows, values in _chunks(program, program.nodes, bars):
        refuse_non_finite(program, values, bars.index[rows], None if excused is None else excused[rows])
        np.concatenate([np.asarray(values[node])[0] for node in nodes], axis=1, out=result[rows])
    return result


def series(program: Program, node: Node, bars: pd.DataFrame) -> np.ndarray:
    """One node alone, `[N, C]`, with NaN during its warm-up."""
    result = np.empty((len(bars), node.width))
    for rows, values in _chunks(program, program.upstream(node), bars):
        result[rows] = np.asarray(values[node])[0]
    return blank_warmup(result, node.warmups)


def blank_warmup(values: np.ndarray, warmups: Sequence[int]) -> np.ndarray:
    """Sets each channel's warm-up to NaN, in place."""
    for channel, warmup in enumerate(warmups):
        values[:warmup, channel] = np.nan
    return values


def _chunks(program: Program, nodes: Sequence[Node], bars: pd.DataFrame) -> Iterator[tuple[slice, Values]]:
    """Yields each chunk's rows and the values of `nodes` on them."""
    _check_order(bars)
    width = program.source.width + sum(node.width for node in nodes)
    length = max(min(CHUNK_VALUES // width, MAX_CHUNK_ROWS), MIN_CHUNK_ROWS, *(node.warmup for node in nodes))
    state = initial_state(nodes, 1, program.dtype)
    for start in range(0, len(bars), length):
        rows = slice(start, start + length)
        x = tf.constant(as_array(bars.iloc[rows], program.columns)[None], program.dtype)
        values, state = run(nodes, {program.source: x}, state)
        yield rows, values


def available_columns(bars: pd.DataFrame) -> list[str]:
    """The names that an expression can read from these bars."""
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


def refuse_non_finite(
    program: Program, values: Values, places: Sequence[object], excused: np.ndarray | None = None
) -> None:
    """Raises a DataError for an output that is not finite. `places` has the time or the number of each row.

    With `excused` the outputs are labels, which may be blank on those rows.
    """
    noun = "feature" if excused is None else "label"
    for text, node in zip(program.texts, program.outputs, strict=True):
        if found := _first_fault(values[node] if excused is None else np.where(excused[:, None], 0, values[node])):
            culprit, (batch, row, channel) = _origin(node, found, values)
            when = places[row]
            place = when.isoformat() if isinstance(when, pd.Timestamp) else f"row {when}"
            given = [np.asarray(values[each])[batch, row] for each in culprit.inputs]
            raise DataError(f"The {noun} {text!r} fails at {place}: {_reason(culprit, channel, given, noun)}")


def _first_fault(value: np.ndarray) -> tuple[int, ...] | None:
    """The batch, row and channel of the earliest value that is not finite."""
    finite = np.isfinite(value)
    if finite.all():
        return None
    row = int(np.argmin(finite.all(axis=(0, 2))))
    batch, channel = np.argwhere(~finite[:, row])[0]
    return batch, row, channel


def _origin(node: Node, fault: tuple[int, ...], values: Values) -> tuple[Node, tuple[int, ...]]:
    """Follows a value that is not finite back to the node and the place where it arose."""
    row = fault[1]
    # The layer's own window first, since an older blank may be one that `where` passed over.
    for span in (node.layer.warmup, node.layer.lookback and row) if node.layer else (0,):
        start = max(row - int(span), 0)
        for each in node.inputs:
            if each.inputs and (found := _first_fault(values[each][:, start : row + 1])):
                return _origin(each, (found[0], start + found[1], found[2]), values)
    return node, fault


def _reason(node: Node, channel: int, given: list[np.ndarray], noun: str) -> str:
    """Why a node's value is not finite, and the way out."""
    name = node.names[channel]
    if not node.inputs[0].inputs:
        return f"the column {name} has no finite value there. {_FOR_A_BLANK[noun].format(name)}"
    found = ", ".join(f"{value:.10g}" for value in np.concatenate(given)[:6])
    if node.layer and node.layer._needs:
        return f"{name} is given {found}, but needs {node.layer._needs}."
    return f"{name} is given {found}, for which it is undefined or too large. Clip or rescale its input."
