"""Bars and labels for an ordinary supervised Keras model that begins with `Features`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.data.bars import with_history
from btprep.data.instruments import Bars, Universe, as_given, by_symbol, is_lone
from btprep.data.schema import DataFingerprint, with_fingerprints
from btprep.errors import ConfigError, DataError, warn
from btprep.layers import arguments
from btprep.layers.expressions.tables import Tables, check_frame
from btprep.layers.features import Features
from btprep.layers.labels import LabelColumn, Target, as_target

PREDICTED_ROWS = 2**18  # of input, in one batch
LARGE_LEAD_IN = 0.2  # as a fraction of the bars


class BarsWithHistory(NamedTuple):
    """Some instruments' bars, each with its history in front."""

    universe: Universe
    history: dict[str, int]  # how many of each instrument's rows are history


class ForecastData:
    """Cuts bars into inputs and labels for a Keras model, so that it sees the values of `compute_features`.

    An input is `lead_in` bars for the model to crop after its features, and then a `window`. The label belongs to the
    window's last bar. Blank labels are left out.

    Each method also takes `{symbol: bars}`, as cross-sectional features and targets need. A data set then mixes the
    instruments, and `labels` and `predict` give `{symbol: DataFrame}`.

    Args:
        features: the model's own `Features` layer.
        window: the bars behind each forecast.
        target: a `ForwardReturn`, `Direction`, `TripleBarrier` or `LabelColumn`, or an expression, whose value
            `horizon` bars later is the label.
        horizon: how many bars ahead a label looks. The default is 1, but a `LabelColumn` needs it given.
        stretch: make each input hold this many consecutive windows, with a label for each. An encoder under
            `AlongSeries` gets through them in one pass.
        lead_in: in bars. The default is the features' lookback. A shorter one, down to their warm-up, spares bars at
            some cost in precision.

    Example:
        features = bp.layers.Features(["zscore(returns(close), 64)"], ["close"])
        data = bp.layers.ForecastData(features, window=32, target=bp.layers.ForwardReturn(60), horizon=5)
        inputs, labels = next(iter(data.training(train)))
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
        self.learnt_from: tuple[DataFingerprint, ...] = ()  # marks a backtest on these bars as unfair
        if lead_in is not None:
            features._chosen_lead_in = self._lead_in

    @property
    def lead_in(self) -> int:
        """The bars at the start of each input that are there only for the features to settle on."""
        return int(self.features.lookback) if self._lead_in is None else self._lead_in

    def get_config(self) -> dict[str, Any]:
        """Return the settings as JSON, for `ForecastData(features, **config)`. A target's standardiser is not kept."""
        return {
            "window": self.window,
            "target": self._target.get_config(),
            "horizon": self.horizon,
            "stretch": self.stretch,
            "lead_in": self._lead_in,
        }

    def input(self) -> keras.KerasTensor:
        """Make the model's input, which is float64 so that raw prices keep their digits.

        Returns:
            A `keras.Input` of the right length and width.
        """
        return keras.Input((self._length, self.features.input_width), dtype="float64", name="bars")

    def training(
        self, bars: Bars, history: Bars | None = None, *, batch_size: int = 32, seed: int = 0
    ) -> tf.data.Dataset:
        """Make a shuffled data set for `model.fit`, after fitting any standardiser that is not yet fitted.

        No label needs a bar past the end of `bars`, so none crosses into the test bars.

        Args:
            bars: the bars to learn from.
            history: earlier bars, for the lead-in alone.
            batch_size: the inputs in a batch.
            seed: the seed for shuffling.

        Returns:
            Batches of `(inputs, labels)`. If a stretch has blank labels, each has a third item: sample weights, which
            are 0 for those.
        """
        universe = _with_history(None, bars).universe
        self.features.adapt(universe)
        self._target.adapt(universe)
        dataset = self._labelled(bars, history, batch_size, arguments.whole(self, "seed", seed, least=0, most=2**62))
        dated = [x for x in universe.frames.values() if isinstance(x.index, pd.DatetimeIndex) and "close" in x]
        self.learnt_from = with_fingerprints(self.learnt_from, dated)
        return dataset

    def testing(self, bars: Bars, history: Bars | None = None, *, batch_size: int = 32) -> tf.data.Dataset:
        """Make a data set in the order of time, for `model.evaluate`.

        Args:
            bars: the bars to test on.
            history: earlier bars, for the lead-in alone.
            batch_size: the inputs in a batch.

        Returns:
            Batches of `(inputs, labels)`.
        """
        return self._labelled(bars, history, batch_size, seed=None)

    def labels(self, bars: Bars, history: Bars | None = None) -> Any:
        """Work out the label of each bar.

        Args:
            bars: the bars to label.
            history: earlier bars, for a label that needs some.

        Returns:
            A DataFrame on the bars' times, with NaN where there is no label.
        """
        universe, skipped = _with_history(history, bars)
        labels, frames = self._labels(universe), universe.frames
        whole = {name: pd.DataFrame(labels[name], x.index, self._target.names(x)) for name, x in frames.items()}
        return as_given({symbol: table.iloc[skipped[symbol] :] for symbol, table in whole.items()})

    def predict(self, model: keras.Model, bars: Bars, history: Bars | None = None) -> Any:
        """Run a model at the close of every bar that has enough bars before it.

        Args:
            model: a Keras model that takes these inputs.
            bars: the bars to forecast from.
            history: earlier bars, for the lead-in alone.

        Returns:
            A DataFrame of forecasts, by the bar at whose close each is made.
        """
        joined = _with_history(history, bars)
        firsts, frames = self._first_rows(joined, 1), joined.universe.frames
        forecasts = self._predict_from(model, self.features.evaluate(joined.universe, "inputs"), firsts)

        def table(x: np.ndarray, frame: pd.DataFrame) -> pd.DataFrame:
            names = self._target.names(frame)
            return pd.DataFrame(x, frame.index[len(frame) - len(x) :], names if len(names) == x.shape[1] else None)

        return as_given({symbol: table(x, frames[symbol]) for symbol, x in forecasts.items()})

    def _predict_from(self, model: keras.Model, values: Tables, firsts: Mapping[str, int] | None = None) -> Tables:
        """Forecast each row of `values` from `firsts` on, by default all that have a whole input. One row must."""
        firsts = firsts or dict.fromkeys(values, self._first_row)
        rows = {symbol: np.arange(firsts[symbol], len(x), self._steps) for symbol, x in values.items()}
        batches = tf.data.Dataset.from_tensor_slices(_flat_rows(values, rows))
        batches = batches.batch(max(1, PREDICTED_ROWS // self._length))
        forecasts = model.predict(batches.map(self._inputs(values)), verbose=0)
        self._check_output_shape(forecasts.shape[1:])
        ends = np.cumsum([len(x) * self._steps for x in rows.values()])
        parts = zip(values, np.split(forecasts.reshape(ends[-1], -1), ends[:-1]), strict=True)
        return {symbol: x[: max(len(values[symbol]) - firsts[symbol], 0)] for symbol, x in parts}

    def _check_output_shape(self, shape: tuple[int, ...]) -> None:
        """Raise a ConfigError unless a model's output for one input has a row for each window of a stretch."""
        if self.stretch and shape[:1] != (self.stretch,):
            raise ConfigError(
                f"The model gives {shape} for a stretch of {self.stretch} windows. "
                "Wrap its encoder in AlongSeries, or leave out `stretch`."
            )

    @property
    def _first_row(self) -> int:
        """The first row that has a lead-in and a whole window behind it."""
        return self.lead_in + self.window - 1

    @property
    def _steps(self) -> int:
        return self.stretch or 1

    @property
    def _length(self) -> int:
        return self._first_row + self._steps

    def _first_rows(self, joined: BarsWithHistory, after: int) -> dict[str, int]:
        """Return each instrument's first row with a whole input. Raise unless one has `after` rows from there on."""
        firsts = {symbol: max(self._first_row, rows) for symbol, rows in joined.history.items()}
        best = max(firsts, key=lambda symbol: len(joined.universe.frames[symbol]) - firsts[symbol])
        if (needed := firsts[best] + after) > (count := len(joined.universe.frames[best])):
            raise DataError(
                f"The lead-in, window, stretch and horizon need {needed:,} bars, but there are {count:,}. "
                f"Shorten one of them, or supply more bars or history. The lead-in is {self.lead_in:,} of them."
            )
        return firsts

    def _labels(self, universe: Universe) -> Tables:
        labels = {symbol: x.copy() for symbol, x in self._target.compute_each(universe, self.horizon).items()}
        for x in labels.values():
            # Blank even the labels that a barrier settles early, or the last bars would have only quick outcomes.
            x[max(len(x) - self.horizon, 0) :] = np.nan
        return labels

    def _inputs(self, values: Tables) -> Callable[[tf.Tensor], tf.Tensor]:
        """Return a function from `_flat_rows` to model inputs. Past an instrument's end, its last row repeats."""
        table = tf.constant(np.concatenate(list(values.values())))
        offsets = np.arange(self._length) - self._first_row
        return lambda rows: tf.gather(table, tf.minimum(rows[:, :1] + offsets, rows[:, 1:]))

    def _labelled(self, bars: Bars, history: Bars | None, batch_size: int, seed: int | None) -> tf.data.Dataset:
        """Make a data set of inputs and labels, which is shuffled if there is a `seed`."""
        joined = _with_history(history, bars)
        firsts = self._first_rows(joined, self._steps + self.horizon)
        values, labels = self.features.evaluate(joined.universe, "inputs"), self._labels(joined.universe)
        own_rows = {symbol: self._labelled_rows(x, firsts[symbol]) for symbol, x in labels.items()}
        inputs, rows, whole = self._inputs(values), _flat_rows(values, own_rows), np.concatenate(list(labels.values()))
        if not len(rows):
            raise DataError(
                f"No bar has a label once the first {min(firsts.values()):,} are set aside as history, lead-in and "
                "window. The target is blank or still warming up on the rest: supply more bars, or shorten its periods."
            )
        longest = max(values, key=lambda symbol: len(values[symbol]))
        self._warn_of_lead_in(len(values[longest]) - joined.history[longest], joined.history[longest])
        known, offsets = np.isfinite(whole).all(axis=1), np.arange(self._steps)
        tables = [tf.constant(np.where(known[:, None], whole, 0))]
        if (fraction := known[rows[:, :1] + offsets].mean()) < 1:
            # Keras divides by the count of all the labels, so this makes its loss the mean over the known ones.
            tables.append(tf.constant(known / fraction))

        def batch(rows: tf.Tensor) -> tuple[tf.Tensor, ...]:
            places = rows[:, :1] + offsets if self.stretch else rows[:, 0]
            return inputs(rows), *(tf.gather(each, places) for each in tables)

        dataset = tf.data.Dataset.from_tensor_slices(rows)
        if seed is not None:
            dataset = dataset.shuffle(len(rows), seed)
        return dataset.batch(arguments.whole(self, "batch_size", batch_size)).map(batch).prefetch(2)

    def _labelled_rows(self, labels: np.ndarray, first: int) -> np.ndarray:
        """Return the row, from `first` on, at which each input's first window ends. Unlabelled inputs are dropped."""
        known = np.isfinite(labels).all(axis=1)
        labelled = first + np.flatnonzero(known[first:])
        if not len(labelled) or first + self._steps + self.horizon > len(labels):
            return labelled[:0]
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
        warn(
            f"The lead-in takes {taken:,} of the {bars:,} bars ({taken / bars:.0%}), whose labels go unused. "
            f"To get them back, {ways}."
        )


@keras.saving.register_keras_serializable(package="btprep")
class AlongSeries(keras.layers.Layer):
    """An encoder's fast path as a layer: the encoding of every window, `[B, N, C] -> [B, N - W + 1, D]`.

    Args:
        encoder: a layer that has `encode_series`, such as `CausalConv`.
    """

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


def _with_history(history: Bars | None, bars: Bars) -> BarsWithHistory:
    frames, earlier = by_symbol(bars), {} if history is None else by_symbol(history)
    for frame in (*frames.values(), *earlier.values()):
        check_frame(frame)
    if not frames:
        raise DataError("There are no bars: the dict of instruments is empty.")
    if earlier and is_lone(earlier) != is_lone(frames):
        raise DataError("Of the history and the bars, only one is a dict of symbols. Give both in the same form.")
    whole = {symbol: with_history(earlier[symbol], x) if symbol in earlier else x for symbol, x in frames.items()}
    return BarsWithHistory(Universe.of(whole), {symbol: len(whole[symbol]) - len(x) for symbol, x in frames.items()})


def _flat_rows(values: Tables, rows: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return [n, 2]: each of the `rows` and its instrument's last row, as indices into the concatenated `values`."""
    parts, start = [], 0
    for symbol, x in values.items():
        parts.append(start + np.stack([rows[symbol], np.full_like(rows[symbol], len(x) - 1)], axis=1))
        start += len(x)
    return np.concatenate(parts)
