"""What a policy knows of its assets as a group: a vector for each one's symbol or category, and a layer across them."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from btprep.data.instruments import Instruments, is_lone
from btprep.encoders import probes
from btprep.encoders.series import LastBar
from btprep.errors import ConfigError, DataError, suggest
from btprep.layers.expressions.syntax import column_expression
from btprep.strategies.parts import explained
from btprep.strategies.policies.streams import Stream, StreamPlan
from btprep.strategies.strategy import Input

SYMBOL = "symbol"
MAX_CODES = 10_000


def categories_in(names: Sequence[str], bars: Instruments) -> dict[str, list[Any]]:
    """Return the values that each category takes in the traded `bars`. A name is "symbol" or a column of codes."""
    if SYMBOL in names and is_lone(bars):
        raise ConfigError('embed has "symbol", but the bars have none. Give {symbol: bars}, or leave it out.')
    return {name: list(bars) if name == SYMBOL else _codes_in(name, bars) for name in names}


def _codes_in(column: str, bars: Instruments) -> list[float]:
    if lacking := [frame for frame in bars.values() if column not in frame]:
        raise DataError(
            f"embed has {column!r}, but not all the bars have such a column. {suggest(column, [SYMBOL, *lacking[0]])} "
            "A column of text is left out of bars, so give its codes, as pd.factorize does."
        )
    codes = np.unique(np.concatenate([frame[column].dropna() for frame in bars.values()]))
    if len(codes) > MAX_CODES or np.any(codes % 1):
        raise DataError(
            f"embed has {column!r}, which must hold whole numbers, and at most {MAX_CODES:,} different ones. Put a "
            "column that is a measurement among the features."
        )
    return codes.tolist()


class CategoryStream(Stream):
    """A stream whose encoding is a learned vector for each value of a category. A value that is new gets zeros."""

    def __init__(self, category: str, values: Sequence[Any], size: int) -> None:
        super().__init__(["1" if category == SYMBOL else column_expression(category)], LastBar(), name="embed")
        self.category, self.values, self.size = category, tuple(values), size

    def build_for(self, columns: Sequence[str], plan: StreamPlan | None, may_skip: bool = False) -> None:
        super().build_for(columns, StreamPlan(along_series=True))
        self.vectors = self.add_weight((len(self.values), self.size), keras.initializers.RandomNormal(0, 0.3))
        self.encoder_width = self.size

    @property
    def cache_dtype(self) -> str:
        return "float64"  # float32 would confuse codes of eight digits

    def as_input(self) -> Input:
        return super().as_input()._replace(explained=None, symbols=self.values if self.category == SYMBOL else ())

    def preprocess(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        """Turn codes [B, N, 1] into their places among the known values, from 1, or 0 for a new one."""
        if self.category != SYMBOL:
            places = np.arange(1.0, len(self.values) + 1)
            x = tf.reduce_sum(tf.cast(x == np.array(self.values, float), x.dtype) * places, axis=-1, keepdims=True)
        return tf.cast(x, tf.float32)

    def encode_channels(self, x: tf.Tensor) -> tf.Tensor:
        places = tf.clip_by_value(tf.cast(x[..., 0], tf.int32), 0, len(self.values))
        return tf.gather(tf.pad(self.vectors, [[1, 0], [0, 0]]), places)

    def copy(self, clones: dict[int, keras.Layer]) -> "CategoryStream":
        return CategoryStream(self.category, self.values, self.size)


def category_streams(sizes: Mapping[str, int], values: Mapping[str, Sequence[Any]]) -> dict[str, Stream]:
    """Return a stream for each category that is embedded, under a name that no stream of the user's can have."""
    if sizes.keys() - values.keys():
        raise ConfigError("embed needs the symbols or columns of bars, which an environment lacks. Fit it on bars.")
    return {f"embed {name}": CategoryStream(name, values[name], size) for name, size in sizes.items()}


def call_across(layer: keras.Layer, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Call a `cross_asset` layer on `x` [B, A, D], with zeros for the assets that the `mask` [B, A] leaves out."""
    y = _call_with_mask(layer, tf.where(mask[..., None], x, 0.0), mask)
    return tf.where(mask[..., None], tf.cast(y, tf.float32), 0.0)


def _call_with_mask(layer: keras.Layer, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Call a layer, with the mask if its `call` takes one."""
    return layer(x, mask=mask) if "mask" in inspect.signature(layer.call).parameters else layer(x)


def build_across(layer: keras.Layer, assets: int, width: int, *, check: bool) -> int:
    """Create the weights of a `cross_asset` layer, and return the width of its output."""
    x, name = probes.noise(width)(assets), f"The cross_asset layer {probes.describe(layer)}"
    everyone, wanted = np.ones(x.shape[:2], bool), f"must turn [B, {assets}, {width}] into [B, {assets}, D]"
    with explained(name, f"{wanted}, but fails on that input"):
        shape = list(_call_with_mask(layer, tf.constant(x), tf.constant(everyone)).shape)
    if len(shape) != 3 or shape[:2] != list(x.shape[:2]):
        raise ConfigError(f"{name} {wanted}, but it turns {list(x.shape)} into {shape}. Keep a row for each asset.")
    if check and (fault := _fault_across(layer, x)):
        raise ConfigError(f"{name} {fault}.")
    return shape[2]


def _fault_across(layer: keras.Layer, x: np.ndarray) -> str | None:
    """Say how the layer could see later bars, or would fail on a day when no asset has a bar."""

    def across(x: np.ndarray, present: int | None = None) -> tf.Tensor:
        mask = np.arange(x.shape[1]) < (x.shape[1] if present is None else present)
        return call_across(layer, tf.constant(x), tf.constant(np.broadcast_to(mask, x.shape[:2])))

    if fault := probes.batch_fault(layer, x, across):
        return fault
    with probes.as_if_trained(layer):
        with tf.GradientTape() as tape:
            tape.watch(sources := [tf.constant(x), *(weight.value for weight in layer.trainable_weights)])
            outputs = across(sources[0], present=0) + across(sources[0], present=1)
        gradients = tape.gradient(outputs, sources, unconnected_gradients="zero")
        if not all(np.isfinite(tf.convert_to_tensor(each)).all() for each in (outputs, *gradients)):
            return "is not finite when one asset or none has a bar. Mask with a large number, and not with infinity"
        try:
            without_last = across(x[:, :-1]) if x.shape[1] > 1 else None
        except (ValueError, tf.errors.InvalidArgumentError):  # it is made for one count of assets
            return None
        with_last_absent = across(x, present=x.shape[1] - 1)[:, :-1]
    if without_last is not None and not np.allclose(without_last, with_last_absent, rtol=1e-3, atol=1e-4):
        return (
            "is changed by an asset that has no bar, so it would know of assets that list later. Take the argument "
            "`mask`, bool [B, A], in its call, and leave out the assets where that is False"
        )
    return None
