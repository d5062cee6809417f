"""Bars and labels for an ordinary supervised Keras model that begins with `Features`."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.data.bars import with_history
from btprep.data.schema import DataFingerprint, with_fingerprints
from btprep.errors import BtprepWarning, ConfigError, DataError
from btprep.layers import arguments
from btprep.layers.expressions.program import as_array, check_frame
from btprep.layers.features import Features
from btprep.layers.labels import LabelColumn, Target, as_target

PREDICTED_ROWS = 2**18  # of input, in one batch
LARGE_LEAD_IN = 0.2  # as a share of the bars


class ForecastData:
    """Cuts bars into inputs and labels for a Keras model, so that it sees the values of `compute_features`.

    An input is `lead_in` bars for the model to crop after its features, and then a `window`. The lead-in is the
    features' lookback by default. A shorter one, down to their warm-up, spares bars at some cost in precision.

    The label belongs to the window's last bar, and looks `horizon` bars ahead, 1 by default. `target` is a
    `ForwardReturn`, `Direction`, `TripleBarrier` or `LabelColumn`, or an expression, whose value `horizon` bars later
    is the label. Blank labels are left out.

    With `stretch`, an input holds that many consecutive windows and has a label for each, which an encoder under
    `AlongSeries` gets through in one pass.

        data = ForecastData(features, window=32, target=ForwardReturn(volatility_period=60), horizon=5)
        model.fit(data.training(train), shuffle=False)
    """

    def __init__(
        self,
        features: Features,
        *,
        window: int,
        target: str | Target | dict[str, Any],
        horizon: int | None = None,
        stretch: int | None = None,
        lead_in: int | None = None,
    ) -> None:
        if not isinstance(features, Features):
            raise arguments.refusal(self, "features", features, "the model's own Features layer")
        if lead_in is None and math.isinf(features.lookback):
            raise ConfigError(
                "These features never forget, so no lead-in is long enough. Give ffill a limit, and add obv, cross or "
                "hold to the bars as a column, with compute_features. Or set lead_in, to start them anew in each input."
            )
        self.features, self.target, self._target = features, target, as_target(target)
        if own := self._target if isinstance(self._target, LabelColumn) else None:
            _check_own_labels(own.name, features, horizon)
        self.window = arguments.whole(self, "window", window)
        self.horizon = arguments.whole(self, "horizon", 1 if horizon is None else horizon, least=0 if own else 1)
        self.stretch = None if stretch is None else arguments.whole(self, "stretch", stretch)
        self._lead_in = None if lead_in is None else arguments.whole(self, "lead_in", lead_in, least=features.warmup)
        self.learnt_from: tuple[DataFingerprint, ...] = ()  # so that a backtest on those bars is not taken for fair
        if lead_in is not None:
            features._chosen_lead_in = self._lead_in

    @property
    def lead_in(self) -> int:
        """The bars at the start of each input that are there only for the features to settle on."""
        return int(self.features.lookback) if self._lead_in is None else self._lead_in

    def get_config(self) -> dict[str, Any]:
        """The settings as JSON, for `ForecastData(features, **config)`. A target's standardiser is not kept."""
        return {
            "window": self.window,
            "target": self._target.get_config(),
            "horizon": self.horizon,
            "stretch": self.stretch,
            "lead_in": self._lead_in,
        }

    def input(self) -> keras.KerasTensor:
        """The model's float64 Input."""
        return keras.Input((self._length, len(self.features.columns)), dtype="float64", name="bars")

    def training(
        self, bars: pd.DataFrame, history: pd.DataFrame | None = None, *, batch_size: int = 32, seed: int = 0
    ) -> tf.data.Dataset:
        """Shuffled `(inputs, labels)` for `model.fit`, after fitting any standardiser that is not yet fitted.

        No label needs a bar past the end of `bars`, so none crosses into the test bars. If a stretch has blank labels,
        each batch has a third item: sample weights, which are 0 for those.
        """
        self.features.adapt(bars)
        self._target.adapt(bars)
        dataset = self._labelled(bars, history, batch_size, arguments.whole(self, "seed", seed, least=0, most=2**62))
        if isinstance(bars.index, pd.DatetimeIndex) and "close" in bars:
            self.learnt_from = with_fingerprints(self.learnt_from, [bars])
        return dataset

    def testing(
        self, bars: pd.DataFrame, history: pd.DataFrame | None = None, *, batch_size: int = 32
    ) -> tf.data.Dataset:
        """`(inputs, labels)` in order, for `model.evaluate`. `history` holds earlier bars, for the lead-in alone."""
        return self._labelled(bars, history, batch_size, seed=None)

    def labels(self, bars: pd.DataFrame, history: pd.DataFrame | None = None) -> pd.DataFrame:
        """The label of each bar, or NaN where there is none."""
        joined = _joined(history, bars)
        labels = pd.DataFrame(self._target.compute(joined, self.horizon), joined.index, self._target.names(joined))
        # Even those that a barrier settles early, or only the quick ones would be left.
        labels.iloc[max(len(joined) - self.horizon, 0) :] = np.nan
        return labels.iloc[len(joined) - len(bars) :]

    def predict(self, model: keras.Model, bars: pd.DataFrame, history: pd.DataFrame | None = None) -> pd.DataFrame:
        """The model's forecast at the close of every bar that has enough bars before it, indexed by that bar's time."""
        joined = _joined(history, bars)
        first = self._first_row(joined, bars, 1)
        forecasts = self._predict_from(model, self._values(joined), first)
        names = self._target.names(joined)
        return pd.DataFrame(forecasts, joined.index[first:], names if len(names) == forecasts.shape[1] else None)

    def _predict_from(self, model: keras.Model, values: np.ndarray, first: int | None = None) -> np.ndarray:
        """The forecasts for the rows of `values` from `first` on, which is by default the first that can have one."""
        first = self.lead_in + self.window - 1 if first is None else first
        rows = np.arange(first, len(values), self._steps)
        batches = tf.data.Dataset.from_tensor_slices(rows).batch(max(1, PREDICTED_ROWS // self._length))
        forecasts = model.predict(batches.map(self._inputs(values)), verbose=0)
        if self.stretch and forecasts.shape[1:2] != (self.stretch,):
            raise ConfigError(
                f"The model gives {forecasts.shape[1:]} for a stretch of {self.stretch} windows. "
                "Wrap its encoder in AlongSeries, or leave out `stretch`."
            )
        return forecasts.reshape(len(rows) * self._steps, -1)[: len(values) - first]

    @property
    def _steps(self) -> int:
        return self.stretch or 1

    @property
    def _length(self) -> int:
        return self.lead_in + self.window - 1 + self._steps

    def _first_row(self, joined: pd.DataFrame, bars: pd.DataFrame, after: int) -> int:
        """The first of `bars` with a whole input behind it. It must leave `after` rows, itself included."""
        first = max(self.lead_in + self.window - 1, len(joined) - len(bars))
        if first + after > len(joined):
            raise DataError(
                f"The lead-in, window, stretch and horizon need {first + after:,} bars, but there are {len(joined):,}. "
                f"Shorten one of them, or supply more bars or history. The lead-in is {self.lead_in:,} of them."
            )
        return first

    def _values(self, bars: pd.DataFrame) -> np.ndarray:
        """The columns that the model takes."""
        self.features.precompute(bars)  # for its errors, since a compiled model would carry NaN on in silence
        return as_array(bars, self.features.columns)

    def _inputs(self, values: np.ndarray) -> Callable[[tf.Tensor], tf.Tensor]:
        """A function from the rows at which first windows end to their inputs. Past the end, the last row repeats."""
        table, offsets = tf.constant(values), np.arange(self._length) - (self._length - self._steps)
        return lambda rows: tf.gather(table, tf.minimum(rows[:, None] + offsets, len(values) - 1))

    def _labelled(
        self, bars: pd.DataFrame, history: pd.DataFrame | None, batch_size: int, seed: int | None
    ) -> tf.data.Dataset:
        joined = _joined(history, bars)
        first = self._first_row(joined, bars, self._steps + self.horizon)
        inputs, values = self._inputs(self._values(joined)), self.labels(joined).to_numpy()
        known = np.isfinite(values).all(axis=1)
        rows = self._labelled_rows(known, first)
        self._warn_of_lead_in(len(bars), len(joined) - len(bars))
        offsets = np.arange(self._steps)
        tables = [tf.constant(np.where(known[:, None], values, 0))]
        if (share := known[rows[:, None] + offsets].mean()) < 1:
            # Keras divides by the count of all the labels, so this makes its loss the mean over the known ones.
            tables.append(tf.constant(known / share))

        def batch(rows: tf.Tensor) -> tuple[tf.Tensor, ...]:
            places = rows[:, None] + offsets if self.stretch else rows
            return inputs(rows), *(tf.gather(each, places) for each in tables)

        dataset = tf.data.Dataset.from_tensor_slices(rows)
        if seed is not None:
            dataset = dataset.shuffle(len(rows), seed)
        return dataset.batch(arguments.whole(self, "batch_size", batch_size)).map(batch).prefetch(2)

    def _labelled_rows(self, known: np.ndarray, first: int) -> np.ndarray:
        """The rows from `first` on at which inputs' first windows end, leaving out any input that has no label."""
        labelled = first + np.flatnonzero(known[first:])
        if not len(labelled):
            raise DataError(
                f"No bar has a label once the first {first:,} are set aside as history, lead-in and window. "
                "The target is blank or still warming up on the rest: supply more bars, or shorten its periods."
            )
        last = max(labelled[-1] - self._steps + 1, first)
        rows = np.union1d(np.arange(labelled[0], last, self._steps), [last])  # the last may overlap the one before
        return rows[known[rows[:, None] + np.arange(self._steps)].any(axis=1)]

    def _warn_of_lead_in(self, bars: int, history: int) -> None:
        if (taken := self.lead_in - history) <= LARGE_LEAD_IN * bars:
            return
        ways = "pass earlier bars as history=, or shorten the features' longest period"
        if self.lead_in > self.features.warmup:
            ways += (
                f", or give ForecastData a shorter lead_in, down to {self.features.warmup:,}, which leaves exponential "
                "averages less settled"
            )
        warnings.warn(
            f"The lead-in takes {taken:,} of the {bars:,} bars ({taken / bars:.0%}), whose labels go unused. "
            f"To get them back, {ways}.",
            BtprepWarning,
            stacklevel=4,
        )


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


def _check_own_labels(name: str, features: Features, horizon: int | None) -> None:
    if horizon is None:
        raise ConfigError(
            f"Say how many bars ahead the labels in {name!r} look at most, as in horizon=10. That many are left out "
            "before a split, so that no label comes from the test bars."
        )
    if name in features.columns_read:
        raise ConfigError(
            f"The features read the column {name!r}, which holds the labels and so tells the future. "
            "Take it out of their expressions."
        )


def _joined(history: pd.DataFrame | None, bars: pd.DataFrame) -> pd.DataFrame:
    check_frame(bars)
    if history is None:
        return bars
    check_frame(history)
    return with_history(history, bars)
