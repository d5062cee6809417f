"""Bars and labels for an ordinary supervised Keras model that begins with `Features`."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.data.bars import with_history
from btprep.errors import ConfigError, DataError
from btprep.layers import arguments
from btprep.layers.expressions.program import as_array, check_frame
from btprep.layers.features import Features, check_expressions, compute_features, features_for

PREDICTED_ROWS = 2**18  # of input, in one batch


class ForecastData:
    """Cuts bars into float64 inputs with a lead-in, so that a model sees the values of `compute_features`.

    An input is `lead_in` bars for the model to crop after its features, and then a `window`. Its label is the
    `target` expression, `horizon` bars after the window's last. With `stretch`, an input holds that many consecutive
    windows and has a label for each, which an encoder under `AlongSeries` gets through in one pass.
    """

    def __init__(
        self, features: Features, *, window: int, target: str, horizon: int = 1, stretch: int | None = None
    ) -> None:
        if not isinstance(features, Features):
            raise arguments.refusal(self, "features", features, "the model's own Features layer")
        if math.isinf(features.lookback):
            raise ConfigError(
                "These features never forget, so no lead-in is long enough. Give ffill a limit, and leave out obv "
                "or add it to the bars as a column, with compute_features."
            )
        check_expressions(target)
        self.features, self.target = features, target
        self.window = arguments.whole(self, "window", window)
        self.horizon = arguments.whole(self, "horizon", horizon)
        self.stretch = None if stretch is None else arguments.whole(self, "stretch", stretch)
        self._target_layer: Features | None = None

    @property
    def lead_in(self) -> int:
        return int(self.features.lookback)

    def input(self) -> keras.KerasTensor:
        """The model's float64 Input."""
        return keras.Input((self._length, len(self.features.columns)), dtype="float64", name="bars")

    def training(self, bars: pd.DataFrame, *, batch_size: int = 32, seed: int = 0) -> tf.data.Dataset:
        """Shuffled `(inputs, labels)` for `model.fit`, after fitting any standardiser that is not yet fitted.

        No label lies past the end of `bars`, so none crosses into the test bars.
        """
        self.features.adapt(bars)
        self._target_for(bars).adapt(bars)
        return self._labelled(bars, None, batch_size, arguments.whole(self, "seed", seed, least=0, most=2**62))

    def testing(
        self, bars: pd.DataFrame, history: pd.DataFrame | None = None, *, batch_size: int = 32
    ) -> tf.data.Dataset:
        """`(inputs, labels)` in order, for `model.evaluate`. `history` holds earlier bars, for the lead-in alone."""
        return self._labelled(bars, history, batch_size, seed=None)

    def labels(self, bars: pd.DataFrame, history: pd.DataFrame | None = None) -> pd.DataFrame:
        """The label of each bar, or NaN where there is none."""
        joined = _joined(history, bars)
        return compute_features(joined, self._target_for(joined)).shift(-self.horizon).iloc[len(joined) - len(bars) :]

    def predict(self, model: keras.Model, bars: pd.DataFrame, history: pd.DataFrame | None = None) -> pd.DataFrame:
        """The model's forecast at the close of every bar that has enough bars before it, indexed by that bar's time."""
        joined = _joined(history, bars)
        first = self._first_row(joined, bars, 1)
        rows = np.arange(first, len(joined), self._steps)
        inputs = self._inputs(joined)
        batches = tf.data.Dataset.from_tensor_slices(rows).batch(max(1, PREDICTED_ROWS // self._length)).map(inputs)
        forecasts = model.predict(batches, verbose=0)
        if self.stretch and forecasts.shape[1:2] != (self.stretch,):
            raise ConfigError(
                f"The model gives {forecasts.shape[1:]} for a stretch of {self.stretch} windows. "
                "Wrap its encoder in AlongSeries, or leave out `stretch`."
            )
        forecasts = forecasts.reshape(len(rows) * self._steps, -1)[: len(joined) - first]
        names = self._target_for(joined).channel_names
        return pd.DataFrame(forecasts, joined.index[first:], names if len(names) == forecasts.shape[1] else None)

    @property
    def _steps(self) -> int:
        return self.stretch or 1

    @property
    def _length(self) -> int:
        return self.lead_in + self.window - 1 + self._steps

    def _target_for(self, bars: pd.DataFrame) -> Features:
        if self._target_layer is None:
            self._target_layer = features_for(bars, self.target)
        return self._target_layer

    def _first_row(self, joined: pd.DataFrame, bars: pd.DataFrame, after: int, least: int = 0) -> int:
        """The first of `bars` with a whole input behind it. It must leave `after` rows, itself included."""
        first = max(self.lead_in + self.window - 1, len(joined) - len(bars), least)
        if first + after > len(joined):
            raise DataError(
                f"The lead-in, window, stretch and horizon need {first + after:,} bars, but there are {len(joined):,}. "
                "Shorten one of them, or supply more bars or history."
            )
        return first

    def _inputs(self, bars: pd.DataFrame) -> Callable[[tf.Tensor], tf.Tensor]:
        """A function from the rows at which first windows end to their inputs. Past the end, the last bar repeats."""
        self.features.precompute(bars)  # for its errors, since a compiled model would carry NaN on in silence
        values = tf.constant(as_array(bars, self.features.columns))
        offsets = np.arange(self._length) - (self._length - self._steps)
        return lambda rows: tf.gather(values, tf.minimum(rows[:, None] + offsets, len(bars) - 1))

    def _labelled(
        self, bars: pd.DataFrame, history: pd.DataFrame | None, batch_size: int, seed: int | None
    ) -> tf.data.Dataset:
        joined = _joined(history, bars)
        needed = self._steps + self.horizon
        first = self._first_row(joined, bars, needed, least=self._target_for(joined).warmup - self.horizon)
        last = len(joined) - needed
        rows = np.union1d(np.arange(first, last, self._steps), [last])  # the last stretch may overlap the one before
        inputs, labels = self._inputs(joined), tf.constant(self.labels(joined).to_numpy())

        def pair(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return inputs(rows), tf.gather(labels, rows[:, None] + np.arange(self.stretch) if self.stretch else rows)

        dataset = tf.data.Dataset.from_tensor_slices(rows)
        if seed is not None:
            dataset = dataset.shuffle(len(rows), seed)
        return dataset.batch(arguments.whole(self, "batch_size", batch_size)).map(pair).prefetch(2)


@keras.saving.register_keras_serializable(package="btprep")
class AlongSeries(keras.layers.Layer):
    """An encoder's fast path as a layer: the encoding of every window, `[B, N, C] -> [B, N - W + 1, D]`."""

    def __init__(self, encoder: keras.Layer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not hasattr(encoder, "encode_series"):
            raise ConfigError(f"{type(encoder).__name__} has no encode_series. Train it on windows, with no `stretch`.")
        self.encoder = encoder

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if not self.encoder.built:
            self.encoder.build((input_shape[0], getattr(self.encoder, "window", None), input_shape[2]))

    def call(self, series: tf.Tensor) -> tf.Tensor:
        return self.encoder.encode_series(series)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"encoder": keras.saving.serialize_keras_object(self.encoder)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AlongSeries":
        return cls(**config | {"encoder": keras.saving.deserialize_keras_object(config["encoder"])})


def _joined(history: pd.DataFrame | None, bars: pd.DataFrame) -> pd.DataFrame:
    check_frame(bars)
    if history is None:
        return bars
    check_frame(history)
    return with_history(history, bars)
