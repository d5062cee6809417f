"""The `Strategy` protocol, and `step`, which joins a strategy to the market's rules at one close.

A training rollout, a backtest on either engine, the live trader and the exported model are all loops over `step`. They
differ in where the features come from and in who fills the orders, and know nothing else of the strategy.

Axes: B accounts, P positions in each, N bars, C channels of features, D channels of their encoding.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import pandas as pd
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.graphs import Nest, fold, restart, unfold
from btprep.data.instruments import Universe
from btprep.data.schema import DataFingerprint
from btprep.layers import Features
from btprep.layers.base import TIME
from btprep.market import Market
from btprep.market.orders import order
from btprep.market.state import Account, Array, Bar, open_accounts

State = dict[str, Nest]  # arrays [B, ...] that a strategy carries from one decision to the next


class FeatureLayer(Protocol):
    """What the loops need of `Features`, which documents each member: channels of the bars, in bulk or bar by bar."""

    columns: Sequence[str]
    columns_read: Sequence[str]
    expressions: Sequence[str]
    channel_names: Sequence[str]
    warmup: int
    lead_in: int
    cross_sectional: bool

    def precompute_each(self, universe: Universe) -> dict[str, Array]: ...

    def require_several(self, assets: int) -> None: ...

    def require_zone(self, zoned: bool) -> None: ...

    def finish(self, segment: tf.Tensor) -> tf.Tensor: ...

    def initial_state(self, batch_size: int) -> Nest: ...

    def step(self, x: tf.Tensor, state: Nest, present: tf.Tensor | None = None) -> tuple[tf.Tensor, Nest]: ...


class Input(NamedTuple):
    """Something that a strategy reads from the market: features of the bars, and perhaps an encoder of their windows.

    Neither may depend on the account. That is what lets a backtest work them out along the whole series at once.
    """

    features: Features | FeatureLayer
    window: int = 0
    """The rows of features that `encode` needs for one bar. With 0 there is no encoder, and no row is kept."""
    encode: Callable[[tf.Tensor], tf.Tensor] = tf.identity
    """[B, window - 1 + N, C] -> [B, N, D]."""
    dtype: str = "float64"
    """In which the features are cached."""
    largest: float = sys.float_info.max
    """A bar with a feature beyond this size is refused."""
    explained: Features | None = None
    """The features that the user wrote, which `explain` shuffles: `features` itself, a layer inside them, or none."""
    from_explained: Callable[[Universe, dict[str, Array]], dict[str, Array]] = lambda universe, channels: channels
    """From other values for each instrument's channels of `explained` to those of `features`."""
    symbols: tuple[str, ...] = ()
    """If given, each asset's channels are multiplied by `symbol_number`, which is how a strategy tells assets apart."""

    def symbol_number(self, symbol: str) -> int:
        """Return a symbol's place among `symbols`, from 1, or 0 if it is not one of them."""
        return self.symbols.index(symbol) + 1 if symbol in self.symbols else 0

    @property
    def context(self) -> int:
        """The cached rows that come before the first bar to be encoded."""
        return self.features.lead_in + max(self.window - 1, 0)

    @property
    def warmup(self) -> int:
        """The bars before the first whose encoding owes nothing to a warm-up."""
        return self.context + max(self.features.warmup - self.features.lead_in, 0)

    def finish(self, cached: tf.Tensor) -> tf.Tensor:
        """The trainable part of the features, which `precompute` leaves: [B, N, K] -> [B, N - lead_in, C]."""
        return self.features.finish(cached)[:, self.features.lead_in :]


class Observation(NamedTuple):
    """What a strategy is shown at a close."""

    encodings: Mapping[str, tf.Tensor]  # [B, P, D] for each of its inputs
    account: Account
    bar: Bar
    market: Market  # whose `cash` is the account's own at its start
    noise: tf.Tensor | None  # to explore with, in training


class Decision(NamedTuple):
    """What a strategy answers."""

    position: tf.Tensor  # [B, P] float64, before leverage and the market's other rules
    state: State
    extras: Nest = ()  # [B, ...] whatever else it wants recorded, as for a learner


class Strategy(Protocol):
    """Chooses positions from bars and an account. A subclass needs only `inputs` and `decide`."""

    inputs: Mapping[str, Input]
    stride: int = 1
    """The bars from one call of `decide` to the next: 1, or the market's `decide_every`."""
    xla: bool = True
    """Whether XLA can compile it."""
    static: bool = False
    """Whether loops over it are unrolled in the graph."""
    signal: str = ""
    """The input whose cached channel is the position, if nothing else decides it. A backtest then needs no model."""
    transferable: tuple[str, ...] = ()
    """The parts of its state that a live trader hands to another strategy along with the account."""

    def initial_state(self, batch_size: int, positions: int) -> State:
        """As NumPy arrays."""
        return {}

    def decide(self, observation: Observation, state: State) -> Decision:
        """A pure function, which is traced into a graph."""

    @property
    def warmup(self) -> int:
        """The bars that pass before the first decision."""
        return max(each.warmup for each in self.inputs.values())

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the bars must have."""
        names = (name for each in self.inputs.values() for name in each.features.columns)
        return tuple(name for name in dict.fromkeys(names) if name != TIME)

    @property
    def columns_read(self) -> tuple[str, ...]:
        """Those that its features use, and "time" if they use that."""
        return tuple(dict.fromkeys(name for each in self.inputs.values() for name in each.features.columns_read))

    @property
    def layers(self) -> Sequence[keras.Layer]:
        """Between them, they hold all its variables."""
        return [each.features for each in self.inputs.values()]

    @property
    def design(self) -> Any:
        """What sets it apart from other strategies with the same weights, ready for JSON."""
        return {name: [each.window, *each.features.expressions] for name, each in self.inputs.items()}

    @property
    def learnt_from(self) -> Sequence[DataFingerprint]:
        """The bars on which a test of it would not be fair."""
        return ()

    def features_shown(self, universe: Universe, symbol: str, rows: int) -> dict[str, pd.DataFrame]:
        """What it decides on, over the last `rows` of one position's frame, for a report."""
        layers = {name: x.features for name, x in self.inputs.items() if isinstance(x.features, Features)}
        return {name: features.table_of(universe, symbol).tail(rows) for name, features in layers.items()}


class RolloutState(NamedTuple):
    """What B accounts, and the strategy that trades them, carry from one close to the next."""

    account: Account
    strategy: State


class StepInputs(NamedTuple):
    """What one step takes from outside its loop."""

    encodings: Mapping[str, Array]
    bar: Bar
    noise: Array | None = None


def initial_state(strategy: Strategy, market: Market, count: int, assets: int = 1) -> RolloutState:
    return RolloutState(open_accounts(market, count, assets), strategy.initial_state(count, assets // market.legs))


def step(strategy: Strategy, market: Market, state: RolloutState, inputs: StepInputs) -> tuple[RolloutState, Decision]:
    """At a close, the strategy decides and the market's rules turn that into an order. The caller has it filled."""
    account, bar = state.account, inputs.bar
    decision = strategy.decide(Observation(inputs.encodings, account, bar, market, inputs.noise), state.strategy)
    if strategy.stride > 1:
        decision = decision._replace(state=restart(tnp, is_due(strategy, account), decision.state, state.strategy))
    return RolloutState(order(tnp, market, account, decision.position, bar), decision.state), decision


def is_due(strategy: Strategy, account: Account) -> tf.Tensor:
    """[B, 1]: whether this close is one at which the strategy decides. At any other, `step` ignores its answer."""
    return account.age % strategy.stride == 0


def encode_segments(
    inputs: Mapping[str, Input], segments: Mapping[str, Array], steps: int | None = None
) -> dict[str, tf.Tensor]:
    """Cached rows [B, P, context + N, K] for some of the inputs -> their encodings [B, N, P, D].

    With `steps`, it keeps that many of the N, evenly spaced from the first to the last.
    """

    def encoded(name: str, segment: Array) -> tf.Tensor:
        x = inputs[name].encode(inputs[name].finish(fold(segment)))
        x = x if steps in (None, 1) else x[:, :: (x.shape[1] - 1) // (steps - 1)]
        return tf.transpose(unfold(x, segment.shape[1]), [0, 2, 1, 3])

    return {name: encoded(name, segment) for name, segment in segments.items()}
