"""The recurrent policy: one Keras model from raw bars to a decision."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from btprep.encoders import CausalConv
from btprep.errors import ConfigError
from btprep.graphs import swap_time
from btprep.layers import Features
from btprep.layers.features import columns_used
from btprep.market.series import AccountSeries
from btprep.policies.core import RecurrentCore
from btprep.policies.heads import CategoricalHead, Decision
from btprep.policies.settings import PolicySettings
from btprep.policies.streams import Stream
from btprep.settings import refuse_unknown

CELLS = {"lstm": keras.layers.LSTMCell, "gru": keras.layers.GRUCell}
PRICES = ("open", "high", "low", "close")
VOLATILITY = "sma(diff(log(close)) ** 2, 32) ** 0.5"
NO_ACTION = -1

_DEFAULTS = {name: field.default for name, field in PolicySettings.model_fields.items()}


class Situation(NamedTuple):
    """What the policy knows apart from the market, at one step [B, ...] or at many [B, T, ...]."""

    account: tf.Tensor  # [..., A, K] from `market.series.observe`
    last_action: tf.Tensor  # [..., A], or NO_ACTION
    start: tf.Tensor  # [...] true on an episode's first step


@keras.saving.register_keras_serializable(package="btprep")
class RecurrentPolicy(keras.Model):
    """Features, an encoder, LSTM or GRU cells, and a head that chooses a position.

    Args:
        features: expressions over the bars' columns.
        encoder: any Keras layer from `[B, W, C]` to `[B, D]`. The default is a `CausalConv`.
        window: `W`, for an encoder that has no `window` of its own.
        cell: "lstm" or "gru".
        units: the width of each cell in the stack.
        account: the account's series that the cells see, beside the last action and return.
        static_graph: unroll as a static graph in place of a compiled loop.

    It has no weights until an `Agent` first gives it bars.
    """

    def __init__(
        self,
        features: Sequence[str] = _DEFAULTS["features"],
        encoder: keras.Layer | None = None,
        *,
        window: int | None = None,
        cell: str = _DEFAULTS["cell"],
        units: Sequence[int] = _DEFAULTS["units"],
        account: Sequence[AccountSeries] = _DEFAULTS["account"],
        static_graph: bool = False,
        **kwargs: Any,
    ) -> None:
        refuse_unknown(kwargs, [*_DEFAULTS, "encoder", "name", "dtype", "trainable"], type(self).__name__)
        super().__init__(**{"name": "policy", "autocast": False} | kwargs)
        self.settings = PolicySettings(
            features=features, window=window, cell=cell, units=units, account=account, static_graph=static_graph
        )
        if encoder is None:
            encoder = CausalConv() if window is None else CausalConv(window)
        self.streams = {"market": Stream(self.settings.features, encoder, _window_of(encoder, window), name="market")}

    def build_for(self, available: Sequence[str], actions: int) -> None:
        """Create the weights. Of the `available` columns, the model keeps the prices and those that it reads."""
        expressions = [text for stream in self.streams.values() for text in stream.expressions]
        read = columns_used(expressions, [*available, "time"])
        self.columns = tuple(name for name in available if name in (*PRICES, *read))
        for stream in self.streams.values():
            stream.build_for([*self.columns, "time"])
        self.volatility = Features([VOLATILITY], ["close"], name="volatility")
        self.volatility(keras.Input((None, 1), dtype="float64"))

        cells = [CELLS[self.settings.cell](units) for units in self.settings.units]
        self.core = RecurrentCore(cells, static=self.settings.static_graph, name="core")
        self.core.build((None, sum(stream.width for stream in self.streams.values()) + self.account_size + actions))
        self.head = CategoricalHead(actions, name="head")
        self.head.build((None, self.core.output_size))
        self.built = True

    @property
    def account_size(self) -> int:
        return 1 + len(self.settings.account)

    @property
    def warmup(self) -> int:
        """The bars that pass before the first decision."""
        return max(self.volatility.warmup, *(stream.warmup for stream in self.streams.values()))

    @property
    def xla(self) -> bool:
        return not self.settings.static_graph  # XLA takes a minute over a static unroll, and then runs it slowly

    def call(self, inputs: Mapping[str, tf.Tensor]) -> tuple[Decision, tf.Tensor]:
        """The whole model with nothing cached, on the inputs of `input_specs`. It decides on the last T of N bars."""
        columns = _fold(tf.concat([inputs["bars"], inputs["time"][..., None]], axis=-1))
        steps = tf.shape(inputs["start"])[1]
        encodings = tf.concat([stream(columns)[:, -steps:] for stream in self.streams.values()], axis=-1)
        situations = Situation(*(inputs[name] for name in Situation._fields))
        return self.unroll(_unfold_assets(encodings, inputs["bars"].shape[1]), situations, inputs["memory"])

    def input_specs(self, bars: int, steps: int, assets: int = 1) -> dict[str, tf.TensorSpec]:
        specs = {
            "bars": ([assets, bars, len(self.columns)], tf.float64),
            "time": ([assets, bars], tf.float64),
            "account": ([steps, assets, self.account_size], tf.float32),
            "last_action": ([steps, assets], tf.int32),
            "start": ([steps], tf.bool),
            "memory": ([assets, self.core.memory_size], tf.float32),
        }
        return {name: tf.TensorSpec([None, *shape], dtype, name) for name, (shape, dtype) in specs.items()}

    def encode(self, stretches: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """The market's side of T steps, from each stream's cache: [B, A, reach + T, K] -> [B, T, A, D]."""
        encodings = [stream.encode(_fold(stretches[name])) for name, stream in self.streams.items()]
        return _unfold_assets(tf.concat(encodings, axis=-1), assets=tf.nest.flatten(stretches)[0].shape[1])

    def step(self, encoding: tf.Tensor, situation: Situation, memory: tf.Tensor) -> tuple[Decision, tf.Tensor]:
        """One decision and the next memory, from `encoding` [B, A, D] and `memory` [B, A, S]."""
        assets = memory.shape[1]
        x, start = _fold(self._core_input(encoding, situation)), tf.repeat(situation.start, assets, axis=0)
        output, memory = self.core.step(x, _fold(memory), start)
        return self.head(_unfold(output, assets), situation.last_action), _unfold(memory, assets)

    def unroll(self, encodings: tf.Tensor, situations: Situation, memory: tf.Tensor) -> tuple[Decision, tf.Tensor]:
        """`step` for each of T steps whose situations are known, as they are when learning."""
        assets = memory.shape[1]
        with tf.name_scope("core"):
            xs, starts = swap_time((self._core_input(encodings, situations), situations.start))
            outputs, memory = self.core.unroll(_fold(xs, axis=1), _fold(memory), tf.repeat(starts, assets, axis=1))
        decisions = self.head(_unfold(outputs, assets, axis=1), swap_time(situations.last_action))
        return swap_time(decisions), _unfold(memory, assets)

    def _core_input(self, encoding: tf.Tensor, situation: Situation) -> tf.Tensor:
        return tf.concat([encoding, situation.account, tf.one_hot(situation.last_action, self.head.actions)], axis=-1)

    def get_config(self) -> dict[str, Any]:
        encoder = keras.saving.serialize_keras_object(self.streams["market"].encoder)
        return {"name": self.name, "encoder": encoder, **self.settings.model_dump(mode="json")}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RecurrentPolicy":
        return cls(**config | {"encoder": keras.saving.deserialize_keras_object(config["encoder"])})

    def get_build_config(self) -> dict[str, Any] | None:
        return {"columns": list(self.columns), "actions": self.head.actions} if self.built else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.build_for(config["columns"], config["actions"])


def _window_of(encoder: keras.Layer, window: int | None) -> int:
    if not isinstance(encoder, keras.Layer):
        raise ConfigError(f"The encoder must be an instance of a Keras layer or model, but it is {encoder!r}.")
    own = getattr(encoder, "window", window)
    if own is None:
        raise ConfigError(f"The encoder {encoder.name!r} has no window of its own. Give the policy one: window=128.")
    if window not in (None, own):
        raise ConfigError(f"The policy has window={window}, but its encoder has window={own}. Leave the policy's out.")
    return own


def _fold(x: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """[B, A] -> [B * A], at `axis`: each asset is a sequence of its own."""
    return tf.reshape(x, [*x.shape[:axis], -1, *x.shape[axis + 2 :]])


def _unfold(x: tf.Tensor, assets: int, axis: int = 0) -> tf.Tensor:
    return tf.reshape(x, [*x.shape[:axis], -1, assets, *x.shape[axis + 1 :]])


def _unfold_assets(encodings: tf.Tensor, assets: int) -> tf.Tensor:
    """[B * A, T, D] -> [B, T, A, D]."""
    return tf.transpose(_unfold(encodings, assets), [0, 2, 1, 3])
