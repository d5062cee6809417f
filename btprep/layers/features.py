"""Feature expressions as one Keras layer, `Features`, and as a table, `compute_features`.

It also has the helpers that find the columns that an expression reads, and the warnings about badly formed input.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, overload

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.data.instruments import Bars, Instruments, Universe, as_given, as_instruments, cross_asset_columns
from btprep.errors import ConfigError, warn
from btprep.layers import saved_names
from btprep.layers.base import FUNCTIONS, STOCK, CausalLayer, Channel, State, Step, as_saved, is_stock
from btprep.layers.causality import refuse_look_ahead
from btprep.layers.expressions import tables
from btprep.layers.expressions.program import Program, Stage, gather, run
from btprep.layers.expressions.syntax import columns_in, parse
from btprep.layers.expressions.tables import Tables
from btprep.layers.maths.shapes import Size, origin, size
from btprep.layers.scaling import Standardiser

SAMPLE_BARS = 8_192  # on which the scale of each channel is judged
LARGEST_SIZE = 20.0  # root mean square
SMALLEST_SPREAD = 0.01  # standard deviation
MOST_NAMED = 5  # channels in one warning


@keras.saving.register_keras_serializable(package="btprep")
class Features(CausalLayer):
    """Computes feature expressions: raw bars `[B, N, len(columns)]` to their channels, side by side.

    A column called "time" holds each bar's start in epoch seconds. A batch of windows holds no cross-section, so if the
    expressions have cross-sectional functions, it is called on the columns and then those functions' channels, as
    `ForecastData` gives them.

    Beside a call, it can be run in three ways: `evaluate` on whole DataFrames, `step` on bars that arrive a few at a
    time, and `finish` on cached rows.
    """

    def __init__(self, expressions: str | Sequence[str], columns: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.columns = _checked_columns(columns)
        self._program = Program(expressions, self.columns, self.compute_dtype)
        self.expressions = list(self._program.texts)
        self.stages = [node.layer for node in self._program.nodes if node.layer]
        for layer in self.stages:
            layer.dtype_policy = self.dtype_policy
        self._checked = False
        self._chosen_lead_in: int | None = None  # set by a ForecastData that is told to use less than the lookback

    @property
    def builtin_functions(self) -> list[str]:
        """The function names in the expressions that mean btprep's own layers."""
        return sorted(name for name, kind in self._program.functions_used.items() if kind is STOCK.get(name))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | {saved_names.KEY: self.builtin_functions}
        return config if self._chosen_lead_in is None else config | {"chosen_lead_in": self._chosen_lead_in}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Features":
        lead_in, extras = config.get("chosen_lead_in"), ("chosen_lead_in", saved_names.KEY, saved_names.EARLIER_KEY)
        with as_saved(saved_names.builtin_functions_in(config)):
            features = super().from_config({key: value for key, value in config.items() if key not in extras})
        features._chosen_lead_in = lead_in
        return features

    @property
    def channel_names(self) -> list[str]:
        return self._program.names

    def channels_of(self, expression: str) -> list[int]:
        """List the channels that come from one of the `expressions`."""
        sources = [text for text, node in zip(self.expressions, self._program.outputs, strict=True) for _ in node.names]
        return [channel for channel, text in enumerate(sources) if text == expression]

    @property
    def columns_read(self) -> list[str]:
        """The `columns` that the expressions use."""
        return [name for name in self.columns if name in self._program.columns_read]

    @property
    def cross_sectional(self) -> bool:
        """Whether an asset's channels depend on the other assets."""
        return bool(self._program.cross_sections)

    @property
    def input_width(self) -> int:
        """The number of channels that the layer is called on."""
        return sum(node.width for node in self._program.stage("inputs"))

    @property
    def warmup(self) -> int:
        return max(self._program.warmups)

    @property
    def lookback(self) -> float:
        return max(node.lookback for node in self._program.outputs)

    def build(self, input_shape: Sequence[int | None]) -> None:
        super().build(input_shape)
        for node in self._program.nodes:
            if node.layer and not node.layer.built:
                node.layer.build((None, None, len(node.layer._input_warmups)))
        self._program.split = self._program.split_at_trainable()  # a user's layer shows its weights only once built

    def initial_state(self, batch_size: Size) -> State:
        self._ensure_built()
        batched = self._program.batched(self._program.nodes, one_row=True)
        return batched.join_state(batched.initial_state(batch_size))

    def step(self, x: tf.Tensor, state: State, present: tf.Tensor | None = None, stage: Stage = "outputs") -> Step:
        """Advance by any number of bars, `[B, n, len(columns)]`, and return a stage's channels and the new state.

        Cross-sectional functions need `present`, bool `[G, A, n]`: the batch is G sets of A assets, and it says which
        of them have a bar.
        """
        if stage == "cached":
            with tf.init_scope():
                self._ensure_usable()
        x, nodes = tf.cast(x, self.compute_dtype), self._program.stage(stage)
        if x.shape[1] == 0:
            return tf.zeros([size(x, 0), 0, sum(node.width for node in nodes)], x.dtype), state
        batched = self._program.batched(self._program.nodes, one_row=x.shape[1] == 1)
        values, after = run(batched.nodes, {self._program.source: x}, batched.split_state(state), present)
        return batched.gather(nodes, values), batched.join_state(after)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        _warn_of_float32(x)
        _warn_of_no_lead_in(x, self.warmup, self.lookback if self._chosen_lead_in is None else self._chosen_lead_in)
        values = self._program.run_from("inputs", self._program.nodes, tf.cast(x, self.compute_dtype))
        if tf.executing_eagerly() and np.isfinite(x).all():
            tables.refuse_non_finite(self._program, values, range(x.shape[1]))
        return gather(self._program.outputs, values)

    @property
    def fitted(self) -> bool:
        """Whether every standardiser in the expressions has been fitted."""
        return not self._unfitted()

    def adapt(self, bars: Bars | list[pd.DataFrame] | Universe) -> None:
        """Fit the standardisers that are not yet fitted. Pass training bars only, of one instrument or more."""
        if isinstance(bars, Mapping) and not self.fitted:
            bars = Universe.side_by_side(as_instruments(bars), self.columns)
        for node in self._unfitted():
            inputs = tables.evaluate_node(self._program, node.inputs[0], Universe.of(bars))
            node.layer.adapt(np.concatenate(inputs)[None])

    def evaluate(self, universe: Universe, stage: Stage = "outputs", symbols: Collection[str] = ()) -> Tables:
        """Compute a stage on the bars of the `symbols`, or of all, as float64 `[N, K]`. Refuse any faulty output."""
        self._ensure_usable()
        return tables.evaluate_checked(self._program, self._program.stage(stage), universe, symbols=symbols)

    def tables_of(self, universe: Universe, symbols: Collection[str] = ()) -> Instruments:
        """Label the outputs of `evaluate` with their times and names, and make each channel's warm-up NaN."""
        found, names = self.evaluate(universe, symbols=symbols), self.channel_names
        blanked = {symbol: tables.blank_warmup(x, self._program.warmups) for symbol, x in found.items()}
        return {name: pd.DataFrame(x, universe.frames[name].index, names, copy=False) for name, x in blanked.items()}

    def require_several(self, assets: int) -> None:
        """Raise a DataError if there is a cross-sectional function but only one asset."""
        tables.require_several(self._program, assets)

    def require_zone(self, zoned: bool) -> None:
        """Raise a DataError if a function reads a local clock but the times have no zone."""
        tables.require_zone(self._program, zoned)

    def finish(self, segment: tf.Tensor) -> tf.Tensor:
        """Run the trainable layers on cached rows, `[B, n, K]`. The result equals a full pass from row `lead_in` on."""
        self._ensure_built()
        program = self._program
        if not program.split.trainable:
            return segment
        values = program.run_from("cached", program.split.trainable, tf.cast(segment, self.compute_dtype))
        return gather(program.outputs, values)

    @property
    def lead_in(self) -> int:
        """The leading rows of a segment that `finish` needs. It is 0 when nothing is trainable."""
        return self._program.split.lead_in

    def _channels(self, width: int) -> list[Channel]:
        return [Channel(tuple(range(width)), warmup) for warmup in self._program.warmups]

    def _check_width(self, width: int) -> None:
        if not self.cross_sectional:
            super()._check_width(width)
        elif width != self.input_width:
            raise ConfigError(
                f"{self._program.cross_sections[0].names[0]} compares assets, which a batch of windows cannot do. So "
                f"Features takes it ready-made after the columns, {self.input_width} channels in all, but its input "
                f"has {width}. Feed the model from btprep.layers.ForecastData, or use compute_features."
            )

    def _ensure_built(self) -> None:
        if not self.built:
            with tf.init_scope():
                self.build((None, None, self.input_width))

    def _unfitted(self) -> list[Any]:
        """List the nodes whose standardiser has yet to be fitted."""
        self._ensure_built()
        return [node for node in self._program.nodes if isinstance(node.layer, Standardiser) and not node.layer.fitted]

    def _ensure_usable(self) -> None:
        """Raise an error for an unfitted standardiser, or for a user's layer that looks ahead."""
        if unfitted := self._unfitted():
            raise ConfigError(f"{unfitted[0].names[0]} is not fitted yet. Call features.adapt(training_bars) first.")
        if not self._checked:
            for layer in self.stages:
                if not is_stock(type(layer)):
                    refuse_look_ahead(layer)
            self._checked = True


@overload
def compute_features(bars: Instruments, expressions: str | Sequence[str] | Features) -> Instruments: ...
@overload
def compute_features(bars: pd.DataFrame, expressions: str | Sequence[str] | Features) -> pd.DataFrame: ...
def compute_features(bars: Bars, expressions: str | Sequence[str] | Features) -> pd.DataFrame | Instruments:
    """Compute the features of `bars` as a float64 table, with a column for each channel and NaN during its warm-up.

    `{symbol: bars}` gives `{symbol: table}`, each on its own bars' times. The instruments are set side by side as in a
    portfolio, so a bar that one lacks counts as flat at its last close, and is left out of any cross-section.

    Pass a `Features` layer in place of expressions to see it with its fitted and trained weights.
    """
    if several := isinstance(bars, Mapping):
        bars = as_instruments(bars)
    else:
        tables.check_frame(bars)
    cross_asset = cross_asset_columns(bars) if several else ()
    features = expressions if isinstance(expressions, Features) else _shared_features(bars, expressions, cross_asset)
    universe = Universe.side_by_side(bars, features.columns) if several else Universe.of(bars)
    if features is not expressions and not features.fitted:
        raise ConfigError(
            "standardise must be fitted on earlier bars, or early rows would reflect later ones. Use zscore, or make "
            "a Features layer, call its adapt on the training bars, and pass that to compute_features."
        )
    found = features.tables_of(universe)
    return {symbol: x.reindex(bars[symbol].index) for symbol, x in found.items()} if several else as_given(found)


def one_channel(universe: Universe, expression: str) -> Tables:
    """Evaluate an expression with one number at each bar, such as a hedge ratio: `[N]`, NaN during its warm-up."""
    features = _shared_features(universe.frames, expression)
    if len(features.channel_names) != 1 or not features.fitted or features.weights:
        raise ConfigError(
            f"{expression!r} must give one number at each bar, and have nothing to fit or learn. "
            "Use one period, and zscore in place of standardise."
        )
    return {symbol: x.to_numpy()[:, 0] for symbol, x in features.tables_of(universe).items()}


def features_for(bars: Bars, expressions: str | Sequence[str], cross_asset: Collection[str] = ()) -> Features:
    """Make a layer over just the columns that the expressions read, of the bars' own and the `cross_asset` ones."""
    return Features(expressions, columns_used(expressions, _available_columns(bars, cross_asset)))


def _shared_features(bars: Bars, expressions: str | Sequence[str], cross_asset: Collection[str] = ()) -> Features:
    """Return a cached `features_for`, which the caller must not change. Making one can take longer than running it."""
    texts = [expressions] if isinstance(expressions, str) else expressions
    plain = isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts)
    if not plain or FUNCTIONS != STOCK:  # a user's layer may have changed since
        return features_for(bars, expressions, cross_asset)
    return _stock_features(tuple(texts), _available_columns(bars, cross_asset))


@functools.lru_cache(maxsize=16)
def _stock_features(expressions: tuple[str, ...], available: tuple[str, ...]) -> Features:
    return Features(expressions, columns_used(expressions, available))


def _available_columns(bars: Bars, cross_asset: Collection[str]) -> tuple[str, ...]:
    """List the columns that all the instruments have, and then the `cross_asset` ones, such as `eth.close`."""
    first, *others = map(tables.available_columns, Universe.of(bars).frames.values())
    return *(name for name in first if all(name in each for each in others)), *cross_asset


def columns_used(expressions: str | Sequence[str], available: Sequence[str]) -> list[str]:
    """List the `available` columns that the expressions read, once each and in the same order.

    Constants read none, and are given the close or else the first column, by which to count the bars.
    """
    read = Program(expressions, available).columns_read or {"close"} & set(available) or set(available[:1])
    return [name for name in dict.fromkeys(available) if name in read]


def columns_named(expression: str) -> list[str]:
    """List the columns that an expression reads, without any bars to look at. A pattern is taken as a name."""
    return list(dict.fromkeys(column.name for column in columns_in(parse(expression))))


def _checked_columns(columns: Sequence[str]) -> list[str]:
    names = [] if isinstance(columns, str) else list(columns)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ConfigError(f'columns must list different names, such as ["close", "volume"], not {columns!r:.200}.')
    return names


def _warn_of_float32(x: tf.Tensor) -> None:
    """Warn if the bars are float32, or were cast to it on their way here."""
    # Keras casts arrays down in `fit` and `predict`, and a float64 Input casts them back, so the graph must tell.
    x = origin(x)
    if tf.is_symbolic_tensor(x) and x.op.type == "Cast":
        x = min(x, x.op.inputs[0], key=lambda each: each.dtype.size)
    if x.dtype.is_floating and x.dtype != tf.float64:
        warn(
            f"The bars reached Features as {x.dtype.name}, which rounds off small moves and times. Keras does this to "
            'arrays in fit, evaluate and predict, and at an Input without dtype="float64". '
            "Use a float64 Input, and feed it from btprep.layers.ForecastData or any tf.data.Dataset."
        )


def _warn_of_no_lead_in(x: tf.Tensor, warmup: int, lookback: float) -> None:
    """Warn if the input is so short that all of it is warm-up."""
    rows = x.shape[1]
    # A single series may be a short history. A batch of them, or a model's input, is a set of windows.
    needed = warmup if x.shape[0] == 1 or math.isinf(lookback) else lookback
    if rows is not None and rows <= needed:
        warn(
            f"Features was given {rows} bars, but needs {needed} before its first proper row, so it is all warm-up. "
            "Cut each window with a lead-in of features.lookback bars, as btprep.layers.ForecastData does."
        )


def warn_of_bad_scales(features: Features, bars: Bars | Universe) -> None:
    """Warn once of all the channels that are far from unit scale on the longest instrument's first bars."""
    universe = Universe.of(bars)
    symbol, frame = max(universe.frames.items(), key=lambda each: len(each[1]))
    if len(frame) > (rows := features.warmup + SAMPLE_BARS):
        universe = universe.map(lambda _, x: x[x.index < frame.index[rows]])
    sample = features.evaluate(universe, symbols=[symbol])[symbol][features.warmup :]
    if len(sample) < 2:
        return
    described = zip(features.channel_names, map(_scale_fault, sample.T), strict=True)
    faults = [f"{name!r} {fault}" for name, fault in described if fault]
    if faults:
        more = f"; and {len(faults) - MOST_NAMED} more" if len(faults) > MOST_NAMED else ""
        warn(
            f"Badly scaled features: {'; '.join(faults[:MOST_NAMED])}{more}. A network learns best from values of "
            "about 1 in size. Wrap each in zscore(..., 256) or standardise(...), or divide it by its usual size."
        )


def _scale_fault(values: np.ndarray) -> str | None:
    """Describe what is wrong with a channel's scale, or return None."""
    if (magnitude := np.sqrt(np.mean(np.square(values)))) > LARGEST_SIZE:
        return f"is about {magnitude:.3g} in size"
    if np.ptp(values) == 0:
        return f"is {values[0]:.3g} on all of the first {len(values):,} bars"
    if (spread := np.std(values)) < SMALLEST_SPREAD:
        return f"varies by only {spread:.2g}"
    return None
