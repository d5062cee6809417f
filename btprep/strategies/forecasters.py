"""A forecaster: a supervised Keras model, and an expression that turns its forecast into a position."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.graphs import Nest, tree_where
from btprep._runtime.internals import layers_in, output_within, replace_layer
from btprep._runtime.settings import Count, Settings
from btprep.data.instruments import Universe
from btprep.data.schema import DataFingerprint, with_fingerprints
from btprep.errors import ConfigError
from btprep.layers import Features, ForecastData
from btprep.layers.expressions.program import Stage
from btprep.layers.expressions.tables import Tables
from btprep.market import Market
from btprep.strategies.model import StrategyModel, as_strategy
from btprep.strategies.parts import clone, explained
from btprep.strategies.rules import SignalStrategy, position_layer
from btprep.strategies.strategy import Input

FORECAST = "forecast"


class ForecasterSettings(Settings, title="The forecaster"):
    epochs: Count
    batch_size: Count


@keras.saving.register_keras_serializable(package="btprep")
class Forecaster(StrategyModel):
    """A policy that trades the forecasts of a Keras model. The model may come trained, and `Agent.fit` trains it.

    Args:
        model: takes the inputs of `data`. Unless it is compiled, it is trained by Adam on the squared error.
        data: the model's `ForecastData`.
        position: an expression of the bars' columns and of `forecast`, the model's output. Several outputs are
            `forecast_0`, `forecast_1` and so on.
        epochs: the passes over the training bars in one `fit`.
        batch_size: the inputs in one update.

    Example:
        features = bp.layers.Features(["zscore(returns(close), 64)"], ["close"])
        data = bp.layers.ForecastData(features, window=4, target=bp.layers.ForwardReturn(volatility_period=64))
        crop = keras.layers.Cropping1D((data.lead_in, 0))
        model = keras.Sequential([data.input(), features, crop, keras.layers.Flatten(), keras.layers.Dense(1)])
        bp.Agent(bp.Forecaster(model, data, position="clip(forecast, -1, 1)", epochs=2)).fit(train)
    """

    def __init__(
        self,
        model: keras.Model,
        data: ForecastData,
        position: str | Features = f"sign({FORECAST})",
        *,
        epochs: int = 10,
        batch_size: int = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "forecaster"} | kwargs)
        if not isinstance(model, keras.Model) or not isinstance(data, ForecastData):
            raise ConfigError(f"Forecaster takes a Keras model and its ForecastData, not {model!r} and {data!r}.")
        data = _bound_to(model, data)
        self.settings = ForecasterSettings(epochs=epochs, batch_size=batch_size)
        self.model, self.data, self.position = model, data, position_layer("A forecaster's position", position)
        self.outputs_named = _output_names(model, data, self.position)
        self.built = True

    @property
    def learnt_from(self) -> tuple[DataFingerprint, ...]:
        """The bars from which `data` has made a training set, in `fit` or at the user's own call."""
        return self.data.learnt_from

    @learnt_from.setter
    def learnt_from(self, fingerprints: tuple[DataFingerprint, ...]) -> None:
        self.data.learnt_from = with_fingerprints(fingerprints, ())

    def summary(self) -> None:
        self.model.summary()
        print(f"{self}. The first decision needs {ForecastFeatures(self).warmup:,} earlier bars.")

    def __str__(self) -> str:
        return f"Forecaster: {self.position.expressions[0]}, of a model with {self.model.count_params():,} weights"

    def _start_afresh(self) -> None:
        model, place = clone(self.model, {}), _features_in(self.model).index(self.data.features)
        replace_layer(self, "model", model)
        replace_layer(self, "position", position_layer("A forecaster's position", clone(self.position, {})))
        self.data = ForecastData(_features_in(model)[place], **self.data.get_config())

    def get_config(self) -> dict[str, Any]:
        data = {"features": _features_in(self.model).index(self.data.features), **self.data.get_config()}
        return {"name": self.name, "model": self.model, "data": data, "position": self.position, **dict(self.settings)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Forecaster":
        config = keras.saving.deserialize_keras_object(config)
        data = dict(config.pop("data"))
        return cls(data=ForecastData(_features_in(config["model"])[data.pop("features")], **data), **config)


class ForecastFeatures:
    """A forecaster's position as a `FeatureLayer`: from raw bars, through the model, to one channel.

    The position's expression begins at the first bar that has a forecast, so no placeholder enters its state.
    """

    lead_in = 0
    columns: Sequence[str]
    columns_read: Sequence[str]
    expressions: Sequence[str]
    channel_names: Sequence[str]

    def __init__(self, forecaster: Forecaster) -> None:
        self._model, self._data, self._position = forecaster.model, forecaster.data, forecaster.position
        self._outputs, self._first = list(forecaster.outputs_named), self._data._first_row
        own = [name for name in self._position.columns if name not in self._outputs]
        self.columns = list(dict.fromkeys([*self._data.features.columns, *own]))
        self.columns_read = [name for name in self.columns if name in (*self._data.features.columns_read, *own)]
        self.expressions = [*self._data.features.expressions, *self._position.expressions]
        self.channel_names, self.warmup = self._position.channel_names, self._first + self._position.warmup
        self.cross_sectional = self._data.features.cross_sectional or self._position.cross_sectional

    def with_forecasts(self, universe: Universe, channels: Tables | None = None) -> Universe:
        """Return the bars that have a forecast, with the forecast as extra columns. At least one bar must have one.

        With `channels`, the model is given those values in place of its own features' output.
        """
        if channels is None:
            forecasts = self._data._predict_from(self._model, self._data.features.evaluate(universe, "inputs"))
        else:
            forecasts = self._data._predict_from(self._after_features, channels)
        columns = {name: dict(zip(self._outputs, x.T.astype(float), strict=True)) for name, x in forecasts.items()}
        return universe.map(lambda symbol, bars: bars[self._first :].assign(**columns[symbol]))

    def evaluate(self, universe: Universe, stage: Stage) -> Tables:
        return self.positions(universe)

    def positions(self, universe: Universe, channels: Tables | None = None) -> Tables:
        """Compute the position at each bar, `[N, 1]`, which is 0 until there is a forecast and the warm-up is over."""
        positions = {symbol: np.zeros((len(bars), 1)) for symbol, bars in universe.frames.items()}
        if max(map(len, positions.values())) > self._first:
            for symbol, table in self._position.tables_of(self.with_forecasts(universe, channels)).items():
                positions[symbol][self._first :] = table.fillna(0)
        return positions

    def require_several(self, assets: int) -> None:
        self._data.features.require_several(assets)
        self._position.require_several(assets)

    def require_zone(self, zoned: bool) -> None:
        self._data.features.require_zone(zoned)
        self._position.require_zone(zoned)

    @functools.cached_property
    def _after_features(self) -> keras.Model:
        """The part of the model after its features. It starts from their output in this model's own graph."""
        with explained(self._model, "must be a Sequential or functional model whose features alone read its input"):
            return keras.Model(output_within(self._model, self._data.features), self._model.outputs[0])

    def finish(self, segment: tf.Tensor) -> tf.Tensor:
        return segment

    def initial_state(self, batch_size: int) -> Nest:
        """Return the count of bars seen, the newest bars, and the states of the position and of any cross-sections."""
        features, newest = self._data.features, tf.zeros([batch_size, *self._data.input().shape[1:]], tf.float64)
        section_state = features.initial_state(batch_size) if features.cross_sectional else ()
        return tf.zeros([batch_size], tf.int32), newest, self._position.initial_state(batch_size), section_state

    def step(self, x: tf.Tensor, state: Nest, present: tf.Tensor | None = None) -> tuple[tf.Tensor, Nest]:
        """Take one bar, [B, 1, columns]. The model gets the same input as in `ForecastData.predict`, up to this bar."""
        seen, newest, before, section_state = state
        columns = dict(zip(self.columns, tf.unstack(x, axis=2), strict=True))
        row = tf.stack([columns[name] for name in self._data.features.columns], 2)
        if self._data.features.cross_sectional:
            row, section_state = self._data.features.step(row, section_state, present, "inputs")
        newest = tf.concat([newest[:, 1:], row], 1)
        steps, length = self._data._steps, newest.shape[1]
        place = (seen - self._first) % steps  # the index of this bar's window within one input
        rows = tf.minimum(tf.range(length) + (steps - 1 - place)[:, None], length - 1)
        outputs = self._model(tf.gather(newest, rows, batch_dims=1), training=False)
        outputs = tf.gather(tf.reshape(tf.cast(outputs, tf.float64), [x.shape[0], steps, -1]), place, batch_dims=1)
        columns |= dict(zip(self._outputs, tf.unstack(outputs[:, None], axis=2), strict=True))
        row, begun = tf.stack([columns[name] for name in self._position.columns], 2), seen >= self._first
        present = None if present is None else present & tf.reshape(begun, present.shape)
        position, after = self._position.step(row, before, present)
        position, after = tree_where(tnp, begun, (position, after), (tf.zeros_like(position), before))
        return position, (seen + 1, newest, after, section_state)


@as_strategy.register(Forecaster)
class ForecastStrategy(SignalStrategy):
    """Holds the position that a forecaster's expression makes of its model's output."""

    model: Forecaster

    def __init__(self, forecaster: Forecaster, market: Market) -> None:
        self._features = features = ForecastFeatures(forecaster)
        position = Input(features, explained=forecaster.data.features, from_explained=features.positions)
        super().__init__(forecaster, position)

    @property
    def design(self) -> Any:
        return [super().design, self.model.data.get_config()]

    def features_shown(self, universe: Universe, symbol: str, rows: int) -> dict[str, pd.DataFrame]:
        features = self.model.data.features
        peers = universe if features.cross_sectional else universe.only([symbol])
        forecasts = self._features.with_forecasts(peers).frames[symbol][list(self.model.outputs_named)]
        return {FORECAST: forecasts.tail(rows), "features": features.tables_of(peers, [symbol])[symbol].tail(rows)}


def _features_in(model: keras.Model) -> list[Features]:
    return [layer for layer in layers_in(model) if isinstance(layer, Features)]


def _bound_to(model: keras.Model, data: ForecastData) -> ForecastData:
    """Return `data` bound to the model's own features. A loaded or unpickled model has a copy of that layer."""
    held, wanted = _features_in(model), data.features
    if wanted in held:
        return data
    copies = [x for x in held if (x.expressions, x.columns) == (wanted.expressions, wanted.columns)]
    if len(copies) != 1:
        raise ConfigError("The model does not hold data.features. Give the model and ForecastData the same layer.")
    bound = ForecastData(copies[0], **data.get_config())
    bound.learnt_from = data.learnt_from
    return bound


def _output_names(model: keras.Model, data: ForecastData, position: Features) -> tuple[str, ...]:
    """Return the names by which the position's expression reads the model's outputs."""
    with explained(model, "cannot take data.input()"):
        shape = model(data.input()).shape[1:]
    data._check_output_shape(shape)
    count = math.prod(shape) // data._steps
    names = (FORECAST,) if count == 1 else tuple(f"{FORECAST}_{index}" for index in range(count))
    if not set(names) & set(position.columns):
        offered = names[0] if count == 1 else f"any of its {count:,} outputs, {names[0]} to {names[-1]}"
        text = position.expressions[0]
        raise ConfigError(f"The position {text!r} ignores the model. Write it in terms of {offered}.")
    return names
