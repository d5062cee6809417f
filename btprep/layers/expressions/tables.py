"""Runs a `Program` over DataFrames, and names the cause of any value that is not finite.

Bars go through in eager chunks, so that a pass starts at once. Only a very long frame is worth compiling for. Several
instruments go through as a batch, each from its own first bar. A cross-sectional node needs them aligned in time, so it
is computed first, and later passes take its values as inputs beside the columns.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import tensorflow as tf

from btprep._runtime.compiling import Compiled, one_ahead, refuse_if_forked
from btprep.data.instruments import Universe, of_symbol
from btprep.errors import DataError, suggest
from btprep.layers.base import TIME, State, is_stock
from btprep.layers.clock import Clocked
from btprep.layers.cross_sections import CrossSectional
from btprep.layers.expressions.batching import Place, channels_of
from btprep.layers.expressions.nodes import Node, initial_state
from btprep.layers.expressions.program import Program, Values, run

Tables = dict[str, np.ndarray]  # float64 [N, K] for each symbol
Step = Callable[[Values, State], tuple[Values, State]]

CHUNK_VALUES = 2**23  # in all the nodes together
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 2**10, 2**18
COMPILED_FROM, COMPILED_CHUNK_ROWS = 2**19, 2**16  # rows
SECTION_COPIES = 4  # how many copies of its values a cross-sectional layer holds at once

_FOR_A_BLANK = {
    "feature": "Carry the last one forward with ffill({}).",
    # Never ffill, which would give later bars an earlier one's label.
    "label": "Mark a missing one as NaN, and use no exponential average of it, which never recovers from a blank.",
}


def evaluate_checked(
    program: Program,
    nodes: Sequence[Node],
    universe: Universe,
    excused: Mapping[str, np.ndarray] | None = None,
    symbols: Collection[str] = (),
) -> Tables:
    """Compute the channels of `nodes` for the `symbols`, or all. Outputs must be finite, but for `excused` rows."""
    known = _cross_sections(program, program.cross_sections, universe)
    return _collect(program, nodes, universe.only(symbols or universe.frames), known, checked=True, excused=excused)


def evaluate_node(program: Program, node: Node, universe: Universe) -> list[np.ndarray]:
    """Compute one node, `[N, C]` for each instrument, with NaN during its warm-up."""
    known = _cross_sections(program, [x for x in program.upstream([node]) if x.is_cross_sectional], universe)
    return [blank_warmup(x, node.warmups) for x in _collect(program, [node], universe, known).values()]


def blank_warmup(values: np.ndarray, warmups: Sequence[int]) -> np.ndarray:
    """Set each channel's warm-up to NaN, in place."""
    for channel, warmup in enumerate(warmups):
        values[:warmup, channel] = np.nan
    return values


def require_several(program: Program, count: int) -> None:
    """Raise a DataError if there is a cross-sectional function but only one asset."""
    if program.cross_sections and count < 2:
        raise DataError(
            f"{program.cross_sections[0].names[0]} compares assets with each other, so it needs several, but there "
            "is only one. Pass {symbol: DataFrame}, or files of several symbols, and trade two or more of them."
        )


def require_zone(program: Program, zoned: bool) -> None:
    """Raise a DataError if a function reads a local clock but the times have no zone."""
    local = [node for node in program.nodes if isinstance(node.layer, Clocked) and node.layer.zone]
    if local and not zoned:
        raise DataError(
            f"{local[0].names[0]} has a time zone, but the bars' times have none. Say which zone they were written in, "
            'with the reading option timezone or bars.tz_localize("UTC"). If they are local already, leave out zone.'
        )


def _cross_sections(program: Program, nodes: Sequence[Node], universe: Universe) -> dict[Node, Tables]:
    """Compute cross-sectional nodes, each of which must come after any that it reads."""
    known: dict[Node, Tables] = {}
    for node in nodes:
        require_several(program, len(universe.frames))
        known[node] = _across(program, node, _collect(program, node.inputs, universe, known), universe)
    return known


def _across(program: Program, node: Node, inputs: Tables, universe: Universe) -> Tables:
    """Compute one cross-sectional node from the channels of its inputs."""
    assert isinstance(node.layer, CrossSectional)
    count, places, present = universe.alignment
    widths = [each.width for each in node.inputs]
    result = {name: np.empty((len(x), node.width)) for name, x in inputs.items()}
    length = max(CHUNK_VALUES // (SECTION_COPIES * len(inputs) * (node.width + sum(widths))), 1)
    for start in range(0, count, length):
        shape = len(inputs), min(length, count - start)
        x, counted = np.zeros((*shape, sum(widths))), np.zeros((*shape, node.width), bool)
        own = {name: np.arange(*np.searchsorted(places[name], [start, start + length])) for name in inputs}
        for asset, (name, rows) in enumerate(own.items()):
            at = asset, places[name][rows] - start
            x[at], counted[at] = inputs[name][rows], present[name][rows, None] & (rows[:, None] >= node.warmups)
        combined = node.combine(*tf.split(tf.constant(x, program.dtype), widths, axis=2))
        y = np.asarray(node.layer.across(combined, tf.constant(counted[None])))
        for asset, (name, rows) in enumerate(own.items()):
            result[name][rows] = y[asset, places[name][rows] - start]
    return result


def _collect(
    program: Program,
    nodes: Sequence[Node],
    universe: Universe,
    known: Mapping[Node, Tables],
    checked: bool = False,
    excused: Mapping[str, np.ndarray] | None = None,
    one_by_one: bool = False,
) -> Tables:
    """Compute the channels of `nodes`. If `checked`, run the whole program, and refuse an output that is not finite.

    The nodes run in batches, unless `one_by_one`, which keeps the values that it takes to find the cause of a fault.
    """
    refuse_if_forked()
    frames, needed = universe.frames, program.nodes if checked else program.upstream(nodes, known)
    for frame in frames.values():
        _check_times(program, frame)
    result = {name: np.empty((len(x), sum(node.width for node in nodes)), order="F") for name, x in frames.items()}
    known = {node: x for node, x in known.items() if node in needed}
    batched = program.batched(needed, known)

    def places_of(some: Sequence[Node]) -> list[Place]:
        return [place for node in some for place in (channels_of(node) if one_by_one else batched.places[node])]

    to_return = places_of(nodes)
    to_check = places_of(program.outputs) if checked and nodes != program.outputs else []  # else it is `to_return`
    wanted = list(dict.fromkeys(node for node, _ in to_return + to_check))
    compiles = not (one_by_one or known) and _is_worth_compiling(needed, frames)
    step = _compiled(program, batched.nodes, wanted) if compiles else None
    chunks = _chunks(program, needed if one_by_one else batched.nodes, frames, known, step)
    for names, rows, values in one_ahead(chunks) if step else chunks:
        arrays = {node: np.asarray(values[node]) for node in wanted}
        for at, name in enumerate(names):
            out, blanks = result[name][rows], None if excused is None else excused[name][rows]
            columns, outputs = ([arrays[node][at, : len(out), n] for node, n in x] for x in (to_return, to_check))
            np.stack(columns, out=out.T)
            finite = np.isfinite(outputs or out.T).all(axis=0) if checked else True
            if np.all(finite if blanks is None else finite | blanks):
                continue
            if not one_by_one:
                return _collect(program, nodes, universe, known, checked, excused, one_by_one=True)
            own = {node: np.asarray(x)[at : at + 1, : len(out)] for node, x in values.items()}
            refuse_non_finite(program, own, frames[name].index[rows], blanks, name)
    return result


def _is_worth_compiling(nodes: Sequence[Node], frames: Mapping[str, pd.DataFrame]) -> bool:
    """Tell whether the frames are long, and all layers are built in and weightless, so that their text is a key."""
    layers = [node.layer for node in nodes if node.layer]
    is_long = min(map(len, frames.values()), default=0) >= COMPILED_FROM
    return is_long and bool(layers) and all(is_stock(type(layer)) and not layer.variables for layer in layers)


def _compiled(program: Program, nodes: Sequence[Node], wanted: Sequence[Node]) -> Step:
    """Compile `run` on the columns, so that it returns only the values of the `wanted` nodes."""

    def step(columns: tf.Tensor, state: State) -> tuple[list[tf.Tensor], State]:
        values, state = run(nodes, {program.source: columns}, state)
        return [values[node] for node in wanted], state

    key = program.texts, program.columns, program.dtype, *([node.names for node in x] for x in (nodes, wanted))
    compiled = Compiled(step, xla=True, key=repr(key))

    def call(given: Values, state: State) -> tuple[Values, State]:
        values, state = compiled(given[program.source], state)
        return dict(zip(wanted, values, strict=True)), state

    return call


def _chunks(
    program: Program,
    nodes: Sequence[Node],
    frames: Mapping[str, pd.DataFrame],
    known: Mapping[Node, Tables],
    compiled: Step | None,
) -> Iterator[tuple[list[str], slice, Values]]:
    """Yield a batch's symbols, a slice of rows, and the values of `nodes` there. A short frame's last row repeats."""
    width = program.source.width + sum(node.width for node in {*nodes, *known})
    most = COMPILED_CHUNK_ROWS if compiled else MAX_CHUNK_ROWS
    length = max(min(CHUNK_VALUES // width, most), MIN_CHUNK_ROWS, *(node.warmup for node in nodes))
    waiting = sorted((name for name in frames if len(frames[name])), key=lambda name: -len(frames[name]))
    while waiting:
        longest = len(frames[waiting[0]])
        batch_size = max(length // longest, 1)
        names, waiting = waiting[:batch_size], waiting[batch_size:]
        state = initial_state(nodes, len(names), program.dtype)
        for start in range(0, longest, length):  # only a batch of one has several chunks
            rows, count = slice(start, start + length), length if compiled else min(length, longest - start)
            arrays = {program.source: [as_array(frames[name].iloc[rows], program.columns) for name in names]}
            arrays |= {node: [known[node][name][rows] for name in names] for node in known}
            given = {node: _stacked(x, count, program.dtype) for node, x in arrays.items()}
            values, state = compiled(given, state) if compiled else run(nodes, given, state)
            yield names, rows, values


def _stacked(arrays: Sequence[np.ndarray], count: int, dtype: str) -> tf.Tensor:
    """Stack arrays as `[B, count, C]`, repeating the last row of any that is short."""
    padded = [np.pad(x, [(0, count - len(x)), (0, 0)], "edge") if len(x) < count else x for x in arrays]
    return tf.constant(np.stack(padded) if len(padded) > 1 else padded[0][None], dtype)


def available_columns(bars: pd.DataFrame) -> list[str]:
    """List the names that an expression can read from these bars."""
    check_frame(bars)
    names = [name for name in bars.columns if isinstance(name, str) and name != TIME]
    return [*dict.fromkeys(names), TIME]


def as_array(bars: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """Return the columns as float64 `[N, len(columns)]`, with "time" in epoch seconds from the index."""
    check_frame(bars)
    array = np.empty((len(bars), len(columns)))
    for index, name in enumerate(columns):
        array[:, index] = _seconds(bars.index) if name == TIME else _numbers(bars, name)
    return array


def check_frame(bars: pd.DataFrame) -> None:
    if not isinstance(bars, pd.DataFrame):
        raise DataError(f"Bars must be a DataFrame, as read_bars gives, not a {type(bars).__name__}.")


def _check_times(program: Program, bars: pd.DataFrame) -> None:
    """Raise a DataError if the bars' times are out of order, or lack a zone that the program needs."""
    check_frame(bars)
    if not isinstance(bars.index, pd.DatetimeIndex) or not len(bars):
        return
    if not bars.index.is_monotonic_increasing:
        raise DataError("The bars are not in order of time, so features would see the future. Use bars.sort_index().")
    require_zone(program, bars.index.tz is not None)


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
    program: Program, values: Values, places: Sequence[object], excused: np.ndarray | None = None, symbol: str = ""
) -> None:
    """Raise a DataError for an output that is not finite. `places` has the time or the number of each row.

    With `excused` the outputs are labels, which may be blank on those rows.
    """
    noun = "feature" if excused is None else "label"
    for text, node in zip(program.texts, program.outputs, strict=True):
        if found := _first_fault(values[node] if excused is None else np.where(excused[:, None], 0, values[node])):
            culprit, (batch, row, channel) = _origin(node, found, values)
            when = places[row]
            place = when.isoformat() if isinstance(when, pd.Timestamp) else f"row {when}"
            given = [np.asarray(values[each])[batch, row] for each in culprit.inputs]
            raise DataError(
                f"The {noun} {text!r}{of_symbol(symbol)} fails at {place}: {_reason(culprit, channel, given, noun)}"
            )


def _first_fault(value: np.ndarray) -> tuple[int, ...] | None:
    """Return the batch, row and channel of the earliest value that is not finite, or None."""
    finite = np.isfinite(value)
    if finite.all():
        return None
    row = int(np.argmin(finite.all(axis=(0, 2))))
    batch, channel = np.argwhere(~finite[:, row])[0]
    return batch, row, channel


def _origin(node: Node, fault: tuple[int, ...], values: Values) -> tuple[Node, tuple[int, ...]]:
    """Follow a value that is not finite back to the node and the place where it arose."""
    row = fault[1]
    # The layer's own window first, since an older blank may be one that `where` passed over.
    for span in (node.layer.warmup, node.layer.lookback and row) if node.layer else (0,):
        start = max(row - int(span), 0)
        for each in node.inputs:
            if each.inputs and (found := _first_fault(values[each][:, start : row + 1])):
                return _origin(each, (found[0], start + found[1], found[2]), values)
    return node, fault


def _reason(node: Node, channel: int, given: list[np.ndarray], noun: str) -> str:
    """Explain why a node's value is not finite, and how to mend it."""
    name = node.names[channel]
    if not node.inputs[0].inputs:
        return f"the column {name} has no finite value there. {_FOR_A_BLANK[noun].format(name)}"
    found = ", ".join(f"{value:.10g}" for value in np.concatenate(given)[:6])
    if node.layer and node.layer._needs:
        return f"{name} is given {found}, but needs {node.layer._needs}."
    return f"{name} is given {found}, for which it is undefined or too large. Clip or rescale its input."
