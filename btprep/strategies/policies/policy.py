"""A policy: one Keras model from raw bars to a decision."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import fold, map_rows, swap_time, unfold
from btprep._runtime.internals import layers_in
from btprep._runtime.settings import arguments_of, refuse_unknown
from btprep.data.instruments import Instruments
from btprep.data.names import PRICES
from btprep.encoders import probes
from btprep.errors import ConfigError
from btprep.layers import Features, saved_names
from btprep.layers.base import TIME, as_saved
from btprep.layers.features import columns_named, columns_used
from btprep.market import Market
from btprep.market.observation import ACCOUNT_SERIES, AccountSeries
from btprep.market.panels import available_columns
from btprep.market.state import traded_symbols
from btprep.strategies.model import StrategyModel
from btprep.strategies.parts import KERAS_KEYS, acceptable, clone, copy_of_design, require_layer
from btprep.strategies.policies.across_assets import categories_in, category_streams
from btprep.strategies.policies.core import Core, Trunk
from btprep.strategies.policies.default_features import default_signals, risk_expression
from btprep.strategies.policies.heads import HeadKind, HeadOutput, head_for
from btprep.strategies.policies.scores import LINEAR_PATH, LinearPath
from btprep.strategies.policies.settings import ACCOUNT, FEATURES, UNITS, PolicySettings
from btprep.strategies.policies.streams import AccountStream, Encoder, Stream, StreamPlan, pick
from btprep.strategies.policies.summary import summarise
from btprep.strategies.strategy import Input, encode_segments

VOLATILITY = "_sma(_diff(_log(close)) ** 2, 32) ** 0.5"
RISK = "the risk"  # the input that `Direct`'s head sizes positions by; no stream can have such a name
ACCOUNT_CHANNELS = 1 + len(ACCOUNT_SERIES)

Streams = Mapping[str, Stream | AccountStream]


class AccountObservation(NamedTuple):
    """What the policy knows apart from the market, at one step [B, ...] or at many [B, T, ...]."""

    account: tf.Tensor  # [..., A, SEEN] from `market.observation.observe`
    last_action: tf.Tensor  # [..., A]
    start: tf.Tensor  # [...] true on an episode's first step
    forced: tf.Tensor  # [..., A] true where the market leaves the policy no choice


@dataclass(frozen=True)
class FromBars:
    """What a policy settles when it first meets bars. It is saved, since the weights depend on it."""

    smoothed: bool = False  # whether it ends in a `SmoothedScore`
    linear_features: Sequence[str] = ()
    categories: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # the values of each that it embeds
    assets: int = 1  # in an account
    defaulted: Sequence[str] = ()  # the streams that were given default features
    extra: Sequence[str] = ()  # the user's own features among those


class Policy(StrategyModel):
    """The base of policies that learn by acting: one Keras model from raw bars to a position.

    Streams encode windows of features, a core joins them with the account, and a head chooses. It has no weights until
    an `Agent` first gives it bars. A subclass writes `make_cells`, and may change what they see in `join`.

    Args:
        features: expressions over the bars' columns, which should not depend on the scale of the price. Under `Direct`
            the default is the scaled return, the candle, the clock and every other column. Under other learners it is
            the scaled return and the distances from two averages.
        encoder: any Keras layer from `[B, W, C]` to `[B, D]`, or "none" for the newest bar's features as they are. The
            default is `CausalConv(window=32, filters=32)`.
        window: `W`, the bars behind each decision, for an encoder that has no `window` of its own.
        preprocessor: any causal Keras layer, `[B, N, C] -> [B, N, C']`, between the features and the encoder.
        streams: in place of those four, a `Stream` or an `AccountStream` under each of several names.
        units: the width of each layer of the core.
        account: the account's series that the core sees, from "position", "exposure", "unrealised", "bars_held",
            "realised" and "drawdown". The default is the first four, or under `Direct` none.
        cross_asset: a Keras layer from `[B, A, D]` to `[B, A, D']`, between the core and the head, through which a
            portfolio's assets see each other. Its `call` takes a `mask`, bool `[B, A]`, of the assets that have a bar.
        embed: the length of a learned vector for each value of a category, as in `{"symbol": 4, "sector": 2}`. Any
            name but "symbol" is a column of whole numbers. The core and `cross_asset` see the vectors.
        linear_path: under `Direct`, add the network's output to a `SparsePolicy`'s, on the columns that the features
            read. The network then counts only if it improves on that.
        separate_critic: give the value function its own copy of the streams and the core.
        static_graph: unroll as a static graph in place of a compiled loop. The results are the same, and it is slower.
        skip_connection: show the core the newest features too, beside what an encoder of your own makes of them.
    """

    _needs_learner = True
    risk_expression: str | None = None  # made of its first bars; a policy that 0.2.0 saved has none
    from_bars = FromBars()
    _chosen_until = -np.inf  # the time of the last bar that its default features were chosen from

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        policy = super().__new__(cls)
        object.__setattr__(policy, "_given", SimpleNamespace(args=list(args), kwargs=kwargs))
        return policy

    def __init__(
        self,
        features: Sequence[str] | None = None,
        encoder: Encoder = None,
        *,
        window: int | None = None,
        preprocessor: keras.Layer | None = None,
        streams: Streams | None = None,
        units: Sequence[int] = UNITS,
        account: Sequence[AccountSeries] | None = None,
        cross_asset: keras.Layer | None = None,
        embed: Mapping[str, int] | None = None,
        linear_path: bool = True,
        separate_critic: bool = False,
        static_graph: bool = False,
        skip_connection: bool = True,
        **kwargs: Any,
    ) -> None:
        refuse_unknown(kwargs, [*arguments_of(type(self)), *KERAS_KEYS], type(self).__name__)
        super().__init__(**{"name": "policy", "autocast": False} | kwargs)
        self.settings = PolicySettings(
            units=units,
            account=account,
            embed=embed or {},
            linear_path=linear_path,
            separate_critic=separate_critic,
            static_graph=static_graph,
            skip_connection=skip_connection,
        )
        only = {"features": features, "encoder": encoder, "window": window, "preprocessor": preprocessor}
        self.streams = _named_streams(streams, {key: value for key, value in only.items() if value is not None})
        if cross_asset is not None:
            require_layer("cross_asset", cross_asset)
        self.cross_asset = cross_asset

    def make_cells(self, units: Sequence[int], encoding_width: int) -> Sequence[keras.Layer]:
        """Make the core. A subclass writes this.

        Args:
            units: the policy's `units`.
            encoding_width: the channels that the streams give in all.

        Returns:
            New Keras RNN cells, which are stacked in that order.
        """
        raise NotImplementedError(f"{type(self).__name__} must define make_cells(units, encoding_width).")

    def join(
        self, encoding: tf.Tensor, last_return: tf.Tensor, account: tf.Tensor, last_action: tf.Tensor
    ) -> tf.Tensor:
        """Put together what the core sees at one step. Each argument is `[B, channels]`.

        Args:
            encoding: the streams' encodings, side by side.
            last_return: the last net return, in units of recent volatility.
            account: the series that `account` names.
            last_action: the last action, as the head encodes it.

        Returns:
            The first cell's input. By default it is all four, side by side.
        """
        return tf.concat([encoding, last_return, account, last_action], axis=-1)

    def summary(self) -> None:
        """Print each stage with its output's shape, its weights, its warm-up and how it runs."""
        if not self.built:
            raise ConfigError("The policy's shapes depend on the bars. Call agent.summary(bars), or fit it first.")
        summarise(self, self.trunks, self.head)

    def __str__(self) -> str:
        return f"{type(self).__name__}, {self.count_params():,} weights" if self.built else type(self).__name__

    # What follows is for btprep's other parts.

    def choose_features(self, market: Market, bars: Instruments, head: HeadKind) -> None:
        """Settle all that depends on the policy's first bars, before it is built."""
        traded = {symbol: bars[symbol] for symbol in traded_symbols(market, bars)[:: market.legs]}
        if self.cross_asset is not None and not market.portfolio:
            raise ConfigError("cross_asset looks across the assets of one account. Use Market(portfolio=True).")
        self.risk_expression = risk_expression(market, bars)
        categories = categories_in(list(self.settings.embed), traded)
        self.from_bars = FromBars(categories=categories, assets=len(traded) if market.portfolio else 1)
        waiting = self._default_streams()
        self._choose_for_head(market, bars, head)
        self.from_bars = replace(self.from_bars, defaulted=[x for x in waiting if x not in self._default_streams()])
        if self._has_default_features and not self.weights:  # choosing again would lose a pretrained layer's weights
            self._chosen_until = max((x.index[-1].timestamp() for x in bars.values() if len(x)), default=-np.inf)

    @property
    def _has_default_features(self) -> bool:
        return bool(self.from_bars.defaulted or self.from_bars.linear_features)

    def _default_streams(self) -> dict[str, Stream]:
        return {name: x for name, x in _of_market(self.streams).items() if x.expressions == FEATURES}

    def _choose_for_head(self, market: Market, bars: Instruments, head: HeadKind) -> None:
        """Under `Direct`, choose any default features, and those of the linear path."""
        if head != "direct":
            return
        signals, streams = default_signals(market, bars), _of_market(self.streams).values()
        for stream in streams:
            stream.default_to([text for signal in signals for text in signal.raw])
        available = [*available_columns(market, bars), TIME]
        read = {*columns_used([text for stream in streams for text in stream.expressions], available)}
        linear = [text for signal in signals for text in signal.expanded if read.issuperset(columns_named(text))]
        linear = linear if self.settings.linear_path else []
        self.from_bars = replace(self.from_bars, smoothed=True, linear_features=linear)

    def build_for(
        self,
        available: Sequence[str],
        choices: int | None,
        plans: Mapping[str, StreamPlan] | None = None,
        head: HeadKind = "policy",
        action_size: int | None = None,
    ) -> None:
        """Create the weights. Of the `available` columns, the model keeps the prices and those that it reads.

        `action_size` is the count of numbers in an action, for a policy whose environment is not a market.
        """
        self.head, self.action_size = head_for(choices, head, action_size), action_size
        streams = {**self.streams, **category_streams(self.settings.embed, self.from_bars.categories)}
        expressions = [text for stream in _of_market(streams).values() for text in stream.expressions]
        sized_by = [self.risk_expression] if self.risk_expression and head == "direct" else []
        self.columns_read = tuple(columns_used(expressions + sized_by, [*available, TIME]))
        kept = {*PRICES, *self.columns_read} - {TIME}  # the time comes from the index, even if a column has that name
        self.columns, self.choices = tuple(name for name in available if name in kept), choices
        self.volatility = Features([VOLATILITY], ["close"], name="volatility")
        self.volatility(keras.Input((None, 1), dtype="float64"))
        self.risk = Features(sized_by, columns_used(sized_by, [*available, TIME]), name="risk") if sized_by else None
        if self.risk:
            self.risk.initial_state(1)  # builds it
            self.head.sized = True

        self.trunks = [self._build_trunk("trunk", streams, self.cross_asset, plans or {})]
        if self.settings.separate_critic:
            clones = dict[int, keras.Layer]()
            copies = {f"critic-{name}": stream.copy(clones) for name, stream in streams.items()}
            same_plans = {copy: stream.plan for copy, stream in zip(copies, streams.values(), strict=True)}
            across = self.cross_asset and clone(self.cross_asset, clones)
            self.trunks.append(self._build_trunk("critic", copies, across, same_plans))
        self.head.build((None, self.trunks[0].width))
        self.built = True

    def _build_trunk(
        self, name: str, streams: Streams, cross_asset: keras.Layer | None, plans: Mapping[str, StreamPlan]
    ) -> Trunk:
        columns, may_skip = [*self.columns, TIME], self._is_stock and self.settings.skip_connection
        for key, stream in streams.items():
            stream.build_for(columns, plans.get(key), may_skip)
        encoding = tf.zeros([1, 1, sum(stream.width for stream in streams.values())])
        cells = self.make_cells(self.settings.units, encoding.shape[-1])
        core = Core(cells, static=self.settings.static_graph, name="core")
        no_action = tf.fill([1, self.action_size or 1], self.head.no_action)
        core.build(self._joined(encoding, tf.zeros([1, 1, ACCOUNT_CHANNELS]), no_action).shape)
        if not (self._is_stock or plans):
            self._check_join(encoding.shape[-1], no_action)
        if name == "trunk" and (features := self._linear_features()):
            streams = {**streams, LINEAR_PATH: LinearPath(features)}
            streams[LINEAR_PATH].build_for(columns, None)
        trunk = Trunk(streams, core, name=name)
        if cross_asset is not None:
            trunk.add_cross_asset(cross_asset, self.from_bars.assets, check=not plans)
        if self.from_bars.smoothed:
            trunk.add_score()
        return trunk

    def _linear_features(self) -> list[str]:
        """Return the features of the linear path: those made of its first bars, and the user's own that never change.

        The user's are clipped, since they may be raw prices that are meant for an encoder that normalises.
        """
        if not (self.from_bars.smoothed and self.settings.linear_path):
            return []
        made = self.from_bars.linear_features
        fixed = [x for x in _of_market(self.streams).values() if not (x.preprocessor or x.features.trainable_weights)]
        own = [f"clip({text}, -5, 5)" for stream in fixed for text in stream.expressions if text not in made]
        return list(dict.fromkeys([*made, *own]))

    def _check_join(self, width: int, no_action: tf.Tensor) -> None:
        """Refuse a `join` that mixes its rows. In training those are different steps, so it would see later bars."""

        def joined(rows: np.ndarray) -> tf.Tensor:
            encoding, series = tf.split(tf.constant(rows[None], tf.float32), [width, ACCOUNT_CHANNELS], axis=-1)
            return self._joined(encoding, series, tf.tile(no_action, [1, len(rows)]))[0]

        rows = probes.noise(width + ACCOUNT_CHANNELS)(1)[:, 0]
        if fault := probes.batch_fault(keras.layers.Lambda(lambda x: joined(np.asarray(x))), rows):
            raise ConfigError(f"{type(self).__name__}.join {fault}.")

    def all_streams(self) -> Streams:
        return {name: stream for trunk in self.trunks for name, stream in trunk.streams.items()}

    def market_streams(self) -> dict[str, Stream]:
        return _of_market(self.all_streams())

    @property
    def is_for_market(self) -> bool:
        """False for one that was built for a Gymnasium environment with no market."""
        return self.action_size is None

    @property
    def sees_account(self) -> bool:
        """False if its core's outputs follow from the bars alone, as under `Direct` with `account=()`."""
        of_account = len(self.streams) > len(_of_market(self.streams)) or bool(self._account_series)
        return of_account or self.head.kind != "direct"

    @property
    def _account_series(self) -> Sequence[AccountSeries]:
        default = () if self.from_bars.smoothed and self._is_stock else ACCOUNT
        return default if self.settings.account is None else self.settings.account

    @property
    def _is_stock(self) -> bool:
        """False for a subclass that shapes the core or its input, and so may count on the usual widths."""
        return all(x.__module__.startswith("btprep.") for x in (self.make_cells, self.join))

    @property
    def recurrent_size(self) -> int:
        return sum(trunk.recurrent_size for trunk in self.trunks)

    @property
    def warmup(self) -> int:
        """The bars that pass before the first decision."""
        of_account = self.volatility.warmup if self.is_for_market else 0
        return max(of_account, *(each.warmup for each in self.market_inputs().values()))

    @property
    def xla(self) -> bool:
        # XLA takes a minute over a static unroll, and then runs it slowly.
        return not self.settings.static_graph and all(stream.plan.xla for stream in self.all_streams().values())

    def call(self, inputs: Mapping[str, tf.Tensor]) -> tuple[HeadOutput, tf.Tensor]:
        """Run the whole model with nothing cached, on the inputs of `input_specs`, for the last T of N bars."""
        columns = fold(tf.concat([inputs["bars"], inputs["time"][..., None]], axis=-1))
        steps, assets = inputs["start"].shape[1], inputs["bars"].shape[1]
        encodings = {
            name: _by_asset(stream(columns, assets=assets)[:, -steps:], assets)
            for name, stream in self.market_streams().items()
        }
        if self.risk:
            own = tf.gather(columns, [[*self.columns, TIME].index(name) for name in self.risk.columns], axis=-1)
            present = unfold(tf.ones_like(own[..., 0], tf.bool), assets)
            risk, _ = self.risk.step(own, self.risk.initial_state(tf.shape(own)[0]), present)
            encodings[RISK] = _by_asset(risk[:, -steps:], assets)
        free = tf.zeros_like(inputs["account"][..., 0], tf.bool)
        observations = AccountObservation(inputs["account"], inputs["last_action"], inputs["start"], forced=free)
        return self.unroll(encodings, observations, inputs["memory"])

    def input_specs(self, bars: int, steps: int, assets: int = 1) -> dict[str, tf.TensorSpec]:
        specs = {
            "bars": ([assets, bars, len(self.columns)], tf.float64),
            "time": ([assets, bars], tf.float64),
            "account": ([steps, assets, ACCOUNT_CHANNELS], tf.float32),
            "last_action": ([steps, self.action_size or assets], self.head.no_action.dtype),
            "start": ([steps], tf.bool),
            "memory": ([assets, self.recurrent_size], tf.float32),
        }
        return {name: tf.TensorSpec([None, *shape], dtype, name) for name, (shape, dtype) in specs.items()}

    def market_inputs(self) -> dict[str, Input]:
        streams = {name: stream.as_input() for name, stream in self.market_streams().items()}
        return streams | ({RISK: Input(self.risk)} if self.risk else {})

    def encode(self, segments: Mapping[str, tf.Tensor], steps: int | None = None) -> dict[str, tf.Tensor]:
        """Encode cached segments of the market's streams, as `encode_segments` does."""
        return encode_segments(self.market_inputs(), segments, steps)

    def unroll(
        self, encodings: Mapping[str, tf.Tensor], observations: AccountObservation, recurrent_state: tf.Tensor
    ) -> tuple[HeadOutput, tf.Tensor]:
        """Return the head's output at T steps, and the next recurrent state [B, A, S]. Acting has T = 1."""
        decisions, _, recurrent_state = self.unroll_with_outputs(encodings, observations, recurrent_state)
        return decisions, recurrent_state

    def unroll_with_outputs(
        self, encodings: Mapping[str, tf.Tensor], observations: AccountObservation, recurrent_state: tf.Tensor
    ) -> tuple[Any, tf.Tensor, tf.Tensor]:
        """Return the head's output, the head's input [B, T, A, D] for a learner's losses, and the next state."""
        assets, observations = recurrent_state.shape[1], swap_time(observations)
        shown = 1 - tf.cast(observations.forced, tf.float32)[..., None]  # an asset with no bar has nothing to encode
        sizing = {"risk": tf.cast(swap_time(encodings[RISK])[..., 0], tf.float32)} if self.risk else {}
        encodings = {name: fold(swap_time(x) * shown, axis=1) for name, x in encodings.items() if name != RISK}
        series, last_action = fold(observations.account, axis=1), fold(observations.last_action, axis=1)
        keep = 1 - tf.cast(tf.repeat(observations.start, assets, axis=1), tf.float32)[..., None]

        join = partial(self._joined, series=series, last_action=last_action)
        outputs, recurrent_states = [], []
        for trunk, before in zip(self.trunks, self._split(recurrent_state), strict=True):
            output, after = trunk.unroll(encodings, series, join, before, keep, shown)
            outputs.append(output)
            recurrent_states.append(unfold(after, assets))
        critic = outputs[1] if self.settings.separate_critic else None
        decisions = self.head(outputs[0], critic, observations.last_action, **sizing)
        return *swap_time((decisions.unless(observations.forced), outputs[0])), tf.concat(recurrent_states, axis=-1)

    def _knows_bars_from(self, moment: float) -> bool:
        return super()._knows_bars_from(moment) or self._chosen_until >= moment

    def _untrained(self) -> Self:
        """Return the policy with new first weights, except in layers that are frozen.

        Default features were chosen from its first bars, so one that has any gives an unbuilt copy, to choose again.
        """
        frozen = {id(weight) for layer in layers_in(self) if not layer.trainable for weight in layer.weights}
        if self._has_default_features and not frozen:
            return self._copy_without_defaults()
        for weight, new in zip(self.weights, copy_of_design(self, built=True).weights, strict=True):
            if id(weight) not in frozen:
                weight.assign(new)
        self.learnt_from = self.learnt_from if frozen else ()
        return self

    def _copy_without_defaults(self) -> Self:
        copy = copy_of_design(self)
        for name in self.from_bars.defaulted:
            _of_market(copy.streams)[name].expressions = FEATURES
        return copy

    def train_statistics(self, segments: Mapping[str, tf.Tensor], recurrent_state: tf.Tensor) -> None:
        """Run the streams in training mode, so that batch normalisation follows its inputs."""
        for name, stream in self.market_streams().items():
            stream.train_statistics(fold(segments[name]))
        for trunk, of_trunk in zip(self.trunks, self._split(recurrent_state), strict=True):
            for name, of_stream in trunk.split(of_trunk)[0].items():
                trunk.streams[name].train_statistics(of_stream)

    def _split(self, recurrent_state: tf.Tensor) -> list[tf.Tensor]:
        """Cut the recurrent state [B, A, S] into each trunk's own, with the assets folded into B."""
        return tf.split(fold(recurrent_state), [trunk.recurrent_size for trunk in self.trunks], axis=-1)

    def _joined(self, encoding: tf.Tensor, series: tf.Tensor, last_action: tf.Tensor) -> tf.Tensor:
        last_return = series[..., : int(self.sees_account)]
        parts = encoding, last_return, pick(series, self._account_series), self.head.as_input(last_action)
        return map_rows(self.join, *parts)

    def get_config(self) -> dict[str, Any]:
        kind = type(self)
        if kind.get_config is Policy.get_config and not kind.__init__.__module__.startswith("btprep."):
            return {"given": vars(self._given)}  # a subclass's own constructor takes only its own arguments
        parts = {"streams": dict(self.streams), "cross_asset": self.cross_asset}
        return {"name": self.name, **parts, **self._settings_to_save()}

    def _settings_to_save(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Policy":
        config = keras.saving.deserialize_keras_object(acceptable(config))
        return cls(*config["given"]["args"], **config["given"]["kwargs"]) if "given" in config else cls(**config)

    def get_build_config(self) -> dict[str, Any] | None:
        if not self.built:
            return None
        plans = {name: stream.plan._asdict() for name, stream in self.streams.items()}
        actions = {"choices": self.choices, "head": self.head.kind, "action_size": self.action_size}
        # A subclass is rebuilt from its own arguments, which say nothing of the defaults that it was given since.
        features = {name: list(x.expressions) for name, x in _of_market(self.streams).items()}
        builtin = sorted({name for x in self.market_streams().values() for name in x.features.builtin_functions})
        return {
            "columns": list(self.columns),
            "plans": plans,
            "features": features,
            saved_names.KEY: builtin,
            "risk": self.risk_expression,
            "from_bars": json.dumps(asdict(self.from_bars)),  # as text, or Keras would rebuild the user's names in it
            **actions,
        }

    def build_from_config(self, config: dict[str, Any]) -> None:
        head, action_size = config.get("head", "policy"), config.get("action_size")
        for name, features in config.get("features", {}).items():
            _of_market(self.streams)[name].default_to(features, plain_encoder=action_size is not None)
        plans = {name: StreamPlan(**plan) for name, plan in config["plans"].items()}
        self.risk_expression, self.from_bars = config.get("risk"), FromBars(**json.loads(config.get("from_bars", "{}")))
        with as_saved(saved_names.builtin_functions_in(config)):
            self.build_for(config["columns"], config["choices"], plans, head, action_size)


def _named_streams(streams: Streams | None, only: dict[str, Any]) -> dict[str, Stream | AccountStream]:
    """Check and name the user's `streams`, or make one from `only`, the policy's arguments for a single stream."""
    if streams is None:
        return {"market": Stream(**only, name="market")}
    if only:
        raise ConfigError(f"The policy has streams, so {next(iter(only))} belongs to one of them: Stream(...).")
    named = dict(streams) if isinstance(streams, Mapping) else {}
    sound = all(str(name).isidentifier() and isinstance(x, Stream | AccountStream) for name, x in named.items())
    if not sound or not _of_market(named) or len(set(map(id, named.values()))) < len(named):
        raise ConfigError(
            'streams must map plain names to different streams, one or more of the market, as in {"fast": '
            f'Stream(...), "history": AccountStream(...)}}, but it is {streams!r}.'
        )
    for name, stream in named.items():
        stream.name = name
    return named


def _of_market(streams: Streams) -> dict[str, Stream]:
    return {name: stream for name, stream in streams.items() if isinstance(stream, Stream)}


def _by_asset(encodings: tf.Tensor, assets: int) -> tf.Tensor:
    """Give the assets their own axis, [B * A, T, D] -> [B, T, A, D]."""
    return tf.transpose(unfold(encodings, assets), [0, 2, 1, 3])
