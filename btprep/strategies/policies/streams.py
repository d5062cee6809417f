"""A policy's inputs: windows of the market's features or of the account's history, each through an encoder."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import Nest, scan, unfold
from btprep._runtime.internals import layers_in
from btprep._runtime.settings import arguments_of, refuse_unknown
from btprep.encoders import CausalConv, probes
from btprep.encoders.series import LastBar, encode_windows
from btprep.errors import ConfigError, warn
from btprep.layers import Features
from btprep.layers.base import State, Step
from btprep.layers.causality import example_input
from btprep.market.observation import ACCOUNT_SERIES, AccountSeries
from btprep.strategies.parts import KERAS_KEYS, clone, explained, is_btprep, require_layer
from btprep.strategies.policies.settings import FEATURES, AccountStreamSettings, StreamSettings
from btprep.strategies.strategy import Input

Encoder: TypeAlias = keras.Layer | Literal["none"] | None  # None is the default, a `CausalConv`

PLAIN_FILTERS = 64
LARGEST_FEATURE = 1e18  # its square still fits in float32

PROBED_ROWS = 4096
LARGEST_SKIPPED = 10.0  # a channel that is larger on example bars is a raw price, which is the encoder's to normalise


class StreamPlan(NamedTuple):
    """What the checks found out about a stream. It is saved, so a loaded policy runs exactly as it was trained."""

    lookback: int = 0  # the preprocessor's
    along_series: bool = False
    xla: bool = True
    skip: bool = False  # whether the newest row of channels goes round the encoder too


class WindowStream(keras.layers.Layer):
    """The base of both kinds of stream: an encoder, over windows of `window` rows."""

    def __init__(self, encoder: Encoder, window: int | None, **kwargs: Any) -> None:
        refuse_unknown(kwargs, [*arguments_of(type(self)), *KERAS_KEYS], type(self).__name__)
        super().__init__(autocast=False, **kwargs)
        if encoder is None:
            encoder = CausalConv() if window is None else CausalConv(window)
        elif isinstance(encoder, str) and encoder == "none":
            encoder = LastBar()
        require_layer("encoder", encoder)
        own = getattr(encoder, "window", 0)
        if not own and not window:
            raise ConfigError(
                f"The encoder {probes.describe(encoder)} has no window of its own. It must turn [B, W, C] into [B, D]: "
                "say how many bars W is, as in window=128."
            )
        if own and window and own != window:
            raise ConfigError(f"window is {window}, but the encoder has window={own}. Give it only to the encoder.")
        self.encoder: keras.Layer = encoder
        self.window: int = window or own

    @property
    def width(self) -> int:
        """The channels that the built stream gives the core."""
        return self.encoder_width + self.plan.skip * self.channels

    def _build_encoder(self, channels: int) -> None:
        wanted = f"must turn [B, {self.window}, {channels}] into [B, D]"
        windows = probes.noise(channels)(self.window)
        with explained(self.encoder, f"{wanted}, but fails on that input"):
            encodings = self.encoder(keras.Input(windows.shape[1:]) if is_btprep(self.encoder) else windows)
        shape = list(getattr(encodings, "shape", ()))
        if len(shape) != 2 or shape[0] not in (None, len(windows)):
            raise ConfigError(
                f"The encoder {probes.describe(self.encoder)} {wanted}, but it turns {list(windows.shape)} into "
                f"{shape}. End it with pooling or Flatten, or wrap a causal model in btprep.encoders.SeriesEncoder."
            )
        self.channels, self.encoder_width = channels, shape[1]

    def _check_encoder(self) -> None:
        windows = probes.noise(self.channels)(self.window)
        if not is_btprep(self.encoder) and (fault := probes.batch_fault(self.encoder, windows)):
            raise ConfigError(f"The encoder {probes.describe(self.encoder)} {fault}.")

    def _compiles(self, network: probes.Network, examples: probes.Examples, rows: int) -> bool:
        """Tell whether XLA can compile `network`, and warn if it cannot."""
        fault = None if is_btprep(self) else probes.xla_fault(network, examples(rows), self.trainable_weights)
        if fault:
            warn(f"XLA cannot compile the stream of {probes.describe(self.encoder)}, so training is slower: {fault}.")
        return not fault

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WindowStream":
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable(package="btprep")
class Stream(WindowStream):
    """What a policy sees of the market: features along the bars, an optional preprocessor, then an encoder.

    Args:
        features: expressions over the bars' columns.
        encoder: any Keras layer from `[B, W, C]` to `[B, D]`, or "none" for the newest bar's features as they are. The
            default is a `CausalConv`.
        window: `W`, for an encoder that has no `window` of its own.
        preprocessor: any causal Keras layer, `[B, N, C] -> [B, N, C']`, between the features and the encoder.

    Example:
        fast, slow = (bp.Stream([f"zscore(diff(log(close), {lag}), 256)"], window=16) for lag in (1, 60))
        bp.RecurrentPolicy(streams={"fast": fast, "slow": slow})
    """

    def __init__(
        self,
        features: Sequence[str] = FEATURES,
        encoder: Encoder = None,
        *,
        window: int | None = None,
        preprocessor: keras.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        settings = StreamSettings(features=features, window=window)
        super().__init__(encoder, settings.window, **kwargs)
        if preprocessor is not None:
            require_layer("preprocessor", preprocessor)
        self.expressions, self.preprocessor = settings.features, preprocessor
        self.chose_encoder = encoder is not None or window is not None

    def default_to(self, features: Sequence[str], *, plain_encoder: bool = False) -> None:
        """Before it is built, replace the default features, and for a Gymnasium environment the default encoder."""
        if self.expressions == FEATURES:
            self.expressions = tuple(features)
        if plain_encoder and not self.chose_encoder:
            del self.encoder  # or Keras goes on counting it as a layer
            self.encoder, self.window = CausalConv(window=1, filters=PLAIN_FILTERS), 1

    def build_for(self, columns: Sequence[str], plan: StreamPlan | None, may_skip: bool = False) -> None:
        """Create the weights, and without a `plan`, check the user's parts and make one."""
        self.features = Features(self.expressions, columns, name="features")
        channels = self.features(keras.Input((None, self.features.input_width), dtype="float64")).shape[2]
        with probes.any_index(self):
            if self.preprocessor is not None:
                channels = build_preprocessor(self.preprocessor, channels, self._example_features)
            self._build_encoder(channels)
            self.plan = plan or self._make_plan(may_skip)
        self.built = True

    def as_input(self) -> Input:
        """Describe the built stream as a strategy's `Input`."""
        rows = self.plan.lookback + self.window
        plain = Input(self.features, rows, self.encode_features, self.cache_dtype, explained=self.features)
        return plain._replace(largest=LARGEST_FEATURE) if self.preprocessor is None else plain

    @property
    def context(self) -> int:
        """The cached rows that come before the first bar to be encoded."""
        return self.as_input().context

    @cached_property
    def needs_unit_scale(self) -> bool:
        """False if a preprocessor may be there to scale the features, or the encoder does that itself."""
        if self.preprocessor is not None:
            return False
        windows = probes.noise(self.channels)(self.window)
        return is_btprep(self.encoder) or not probes.takes_any_scale(self.encoder, windows)

    @property
    def cache_dtype(self) -> str:
        """float64 if the features have yet to pass through another layer, since they may be raw prices."""
        return "float64" if self.features.lead_in or self.preprocessor is not None else "float32"

    def call(self, columns: tf.Tensor, assets: int = 1) -> tf.Tensor:
        """Encode raw columns, [B, N, C] -> [B, N - lookback - W + 1, D]. B holds groups of `assets`."""
        with tf.name_scope("features"):
            present = unfold(tf.ones_like(columns[..., 0], tf.bool), assets)
            channels, _ = self.features.step(columns, self.features.initial_state(tf.shape(columns)[0]), present)
        return self.encode_features(channels)

    def encode_features(self, features: tf.Tensor) -> tf.Tensor:
        """Preprocess and encode features, [B, N, C] -> [B, N - lookback - W + 1, D]."""
        return self.encode_channels(self.preprocess(features))

    def preprocess(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        """Turn features [B, N, C] into the encoder's channels [B, N - lookback, C']."""
        if self.preprocessor is not None:
            with tf.name_scope("preprocessor"):
                mode = {} if training is None else {"training": training}  # or the calling layer's
                x = self.preprocessor(x, **mode)[:, self.plan.lookback :]
        return tf.cast(x, tf.float32)

    def encode_channels(self, x: tf.Tensor) -> tf.Tensor:
        """Encode every window of the channels, [B, N, C'] -> [B, N - W + 1, D]."""
        with tf.name_scope("encoder"):
            if self.plan.along_series:
                encoding = tf.cast(self.encoder.encode_series(x), tf.float32)
            else:
                encoding = tf.cast(encode_windows(self.encoder, x, self.window), tf.float32)
        return tf.concat([encoding, tf.tanh(x[:, self.window - 1 :])], axis=-1) if self.plan.skip else encoding

    def cache_step(self, columns: tf.Tensor, state: State) -> Step:
        """Compute the features' cached stage for rows that arrive a few at a time."""
        cached, state = self.features.step(columns, state, stage="cached")
        return tf.cast(cached, self.cache_dtype), state

    def train_statistics(self, cached: tf.Tensor) -> None:
        """Show batch normalisation the last window of each segment."""
        channels = self.preprocess(self.as_input().finish(cached), training=True)
        self.encoder(channels[:, -self.window :], training=True)

    def copy(self, clones: dict[int, keras.Layer]) -> "Stream":
        preprocessor = None if self.preprocessor is None else clone(self.preprocessor, clones)
        return Stream(self.expressions, clone(self.encoder, clones), window=self.window, preprocessor=preprocessor)

    def get_config(self) -> dict[str, Any]:
        parts = {"encoder": self.encoder, "preprocessor": self.preprocessor}
        return {"name": self.name, "features": list(self.expressions), "window": self.window, **parts}

    def _example_features(self, rows: int) -> np.ndarray:
        bars = example_input(self.features.columns, self.features.warmup + rows)
        present = tf.ones([1, *bars.shape[:2]], tf.bool)
        channels, _ = self.features.step(tf.constant(bars), self.features.initial_state(2), present)
        return np.nan_to_num(channels[:, -rows:])

    def _make_plan(self, may_skip: bool) -> StreamPlan:
        self._check_encoder()
        lookback = 0 if self.preprocessor is None else check_preprocessor(self.preprocessor, self._example_features)
        # The last check runs the stream, which follows the plan so far.
        self.plan = StreamPlan(lookback, hasattr(self.encoder, "encode_series") and self._fast_path_is_sound())
        xla = self._compiles(self.encode_features, self._example_features, lookback + self.window + 1)
        return self.plan._replace(xla=xla, skip=may_skip and self._needs_skip_connection())

    def _needs_skip_connection(self) -> bool:
        """Tell whether the core should also see the newest features.

        A new encoder blurs the newest bar with the rest of its window, and a policy gradient is slow to undo that.
        `CausalConv` starts out passing that bar on.
        """
        if is_btprep(self.encoder) or self.window == 1:
            return False
        channels = self.preprocess(self._example_features(self.plan.lookback + self.window))
        return bool(np.median(np.abs(channels), axis=(0, 1)).max() < LARGEST_SKIPPED)

    def _fast_path_is_sound(self) -> bool:
        if type(self.encoder) is CausalConv:
            return True
        if fault := probes.fast_path_fault(self.encoder, self.window, probes.noise(self.channels)):
            warn(f"The encoder {probes.describe(self.encoder)} will run on each window, which is slower: {fault}.")
        return not fault


@keras.saving.register_keras_serializable(package="btprep")
class AccountStream(WindowStream):
    """What a policy sees of its account's past: a window of its series, through an encoder.

    Rows from before the episode began are zero.

    Args:
        series: any of "position", "exposure", "unrealised", "realised", "drawdown" and "bars_held". The default is all.
        encoder: any Keras layer from `[B, W, C]` to `[B, D]`. The default is a `CausalConv`.
        window: `W`, in steps, for an encoder that has no `window` of its own.
    """

    def __init__(
        self,
        series: Sequence[AccountSeries] = ACCOUNT_SERIES,
        encoder: Encoder = None,
        *,
        window: int | None = None,
        **kwargs: Any,
    ) -> None:
        settings = AccountStreamSettings(series=series, window=window)
        super().__init__(encoder, settings.window, **kwargs)
        self.series = settings.series
        self.recurrent_size = self.window * len(self.series)

    def build_for(self, columns: Sequence[str], plan: StreamPlan | None, may_skip: bool = False) -> None:
        self._build_encoder(len(self.series))
        if plan is None:
            self._check_encoder()
        self.plan = plan or StreamPlan(xla=self._compiles(self.encoder, probes.noise(self.channels), self.window))
        self.built = True

    def unroll(self, account: tf.Tensor, recurrent_state: tf.Tensor, keep: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Encode `account` [T, B, K] as [T, B, D]. The next state is the last window, flattened."""

        def shift_in(window: tf.Tensor, row: Nest) -> tuple[tf.Tensor, tf.Tensor]:
            newest, kept = row
            window = tf.concat([window[:, self.channels :] * kept, newest], axis=1)
            return window, window

        recurrent_state, windows = scan(shift_in, recurrent_state, (pick(account, self.series), keep))
        encodings = self.encoder(tf.reshape(windows, [-1, self.window, self.channels]))
        return tf.reshape(tf.cast(encodings, tf.float32), [account.shape[0], -1, self.width]), recurrent_state

    def train_statistics(self, recurrent_state: tf.Tensor) -> None:
        self.encoder(tf.reshape(recurrent_state, [-1, self.window, self.channels]), training=True)

    def copy(self, clones: dict[int, keras.Layer]) -> "AccountStream":
        return AccountStream(self.series, clone(self.encoder, clones), window=self.window)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "series": list(self.series), "window": self.window, "encoder": self.encoder}


def pick(account: tf.Tensor, series: Sequence[AccountSeries]) -> tf.Tensor:
    """Select the named channels of what `market.observation.observe` gives."""
    return tf.gather(account, tf.constant([1 + ACCOUNT_SERIES.index(name) for name in series], tf.int32), axis=-1)


def build_preprocessor(preprocessor: keras.Layer, channels: int, examples: probes.Examples) -> int:
    """Create a preprocessor's weights, and return the channels of its output."""
    for part in layers_in(preprocessor):
        if any(layer.compute_dtype == "float64" for layer in layers_in(part, itself=False)):
            part.autocast = False  # or Keras rounds the prices to float32 before a float64 layer inside sees them

    wanted = f"must turn [B, N, {channels}] into [B, N, C] for any N"
    with explained(preprocessor, f"{wanted}, but fails on that input"), probes.short_inputs_allowed():
        preprocessor(keras.Input((None, channels), dtype="float64"))
        shapes = {rows: list(preprocessor(examples(rows)).shape) for rows in (63, 64)}
    for rows, shape in shapes.items():
        if len(shape) != 3 or shape[1] != rows:
            raise ConfigError(
                f"The preprocessor {probes.describe(preprocessor)} {wanted}, but it turns {rows} rows into {shape}. "
                'Keep every row, as padding="causal" does.'
            )
    return shape[2]


def check_preprocessor(preprocessor: keras.Layer, examples: probes.Examples) -> int:
    """Refuse a preprocessor that cannot run along the series, or return its lookback."""
    name, x = probes.describe(preprocessor), examples(probes.rows_to_probe(preprocessor, PROBED_ROWS))
    if culprit := probes.part_that_looks_ahead(preprocessor, x):
        raise ConfigError(
            f"The preprocessor looks ahead: the output of {culprit} depends on later bars. A row may depend on "
            'earlier rows only: use padding="causal", and mask any attention.'
        )
    if fault := probes.batch_fault(preprocessor, x):
        raise ConfigError(f"The preprocessor {name} {fault}.")
    lookback = getattr(preprocessor, "lookback", None)
    if lookback is None:
        lookback = probes.measure_lookback(preprocessor, x)
    if math.isinf(lookback):
        raise ConfigError(
            f"The preprocessor {name} is recurrent, or still depends on where its input began after "
            f"{PROBED_ROWS // 2:,} bars. Training runs it on stretches of bars, so put it in the encoder, or say how "
            "many bars it needs: preprocessor.lookback = 256."
        )
    takes_prices = np.abs(x).mean(axis=(0, 1)).max() > 10
    if takes_prices and any(each.dtype != "float64" for each in getattr(preprocessor, "inputs", None) or ()):
        warn(
            f"The preprocessor {name} takes raw values through a float32 input, which rounds small moves away. "
            'Start it with keras.Input((None, channels), dtype="float64") and btprep\'s own layers.'
        )
    return int(lookback)
