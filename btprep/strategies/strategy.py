"""`StrategyProtocol`, and `step`, which joins a strategy to the market's rules at one close.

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

from btprep._runtime.graphs import Nest, fold, tree_where, unfold
from btprep.data.instruments import Universe
from btprep.data.schema import DataFingerprint
from btprep.layers import Features
from btprep.layers.base import TIME
from btprep.layers.expressions.program import Stage
from btprep.market import Market
from btprep.market.orders import order
from btprep.market.state import Account, Array, Bar, open_accounts

State = dict[str, Nest]  # arrays [B, ...] that a strategy carries from one decision to the next


class FeatureLayer(Protocol):
    """The members of `Features` that the loops use, to compute channels in bulk or bar by bar. See that class."""

    columns: Sequence[str]
    columns_read: Sequence[str]
    expressions: Sequence[str]
    channel_names: Sequence[str]
    warmup: int
    lead_in: int
    cross_sectional: bool

    def evaluate(self, universe: Universe, stage: Stage) -> dict[str, Array]: ...

    def require_several(self, assets: int) -> None: ...

    def require_zone(self, zoned: bool) -> None: ...

    def finish(self, segment: tf.Tensor) -> tf.Tensor: ...

    def initial_state(self, batch_size: int) -> Nest: ...

    def step(self, x: tf.Tensor, state: Nest, present: tf.Tensor | None = None) -> tuple[tf.Tensor, Nest]: ...


class Input(NamedTuple):
    """One of a strategy's market inputs: features of the bars, and optionally an encoder of their windows.

    An input must not depend on the account, so that a backtest can compute it along the whole series at once.
    """

    features: Features | FeatureLayer
    window: int = 0
    """The rows of features that `encode` needs for one bar. With 0 there is no encoder, and no row is kept."""
    encode: Callable[[tf.Tensor], tf.Tensor] = tf.identity
    """The encoder, applied to every window: [B, window - 1 + N, C] -> [B, N, D]."""
    dtype: str = "float64"
    """The type in which the features are cached."""
    largest: float = sys.float_info.max
    """A bar with a feature beyond this size is refused."""
    explained: Features | None = None
    """The features that the user wrote, which `explain` shuffles: `features` itself, a layer inside them, or none."""
    from_explained: Callable[[Universe, dict[str, Array]], dict[str, Array]] = lambda universe, channels: channels
    """Maps each instrument's shuffled channels of `explained` to its channels of `features`."""
    symbols: tuple[str, ...] = ()
    """If given, each asset's channels are multiplied by `symbol_number`, which is how a strategy tells assets apart."""

    def symbol_number(self, symbol: str) -> int:
        """Return a symbol's place among `symbols`, from 1, or 0 if it is not one of them."""
        return self.symbols.index(symbol) + 1 if symbol in self.symbols else 0

    @property
    def context(self) -> int:
        """The number of cached rows that are needed before the first bar to be encoded."""
        return self.features.lead_in + max(self.window - 1, 0)

    @property
    def warmup(self) -> int:
        """The number of bars before the first encoding whose whole window is past the features' warm-up."""
        return self.context + max(self.features.warmup - self.features.lead_in, 0)

    def finish(self, cached: tf.Tensor) -> tf.Tensor:
        """Apply the trainable part of the features, which is not cached: [B, N, K] -> [B, N - lead_in, C]."""
        return self.features.finish(cached)[:, self.features.lead_in :]


class Observation(NamedTuple):
    """The inputs of one decision: the encodings, the account and the bar at a close."""

    encodings: Mapping[str, tf.Tensor]  # [B, P, D] for each of its inputs
    account: Account
    bar: Bar
    market: Market  # its `cash` is this account's starting equity
    noise: tf.Tensor | None  # for exploration, in training only


class Decision(NamedTuple):
    """The outputs of one decision."""

    position: tf.Tensor  # [B, P] float64, before leverage and the market's other rules
    state: State
    extras: Nest = ()  # [B, ...] other values to record, such as a learner's log-probabilities


class StrategyProtocol(Protocol):
    """The internal protocol of anything that chooses positions. A subclass needs only `inputs` and `decide`.

    Users subclass the smaller `btprep.Strategy`, in own.py, which is adapted to this protocol.
    """

    inputs: Mapping[str, Input]
    model: Any = None
    """The `StrategyModel` that holds its variables, if it has any besides those of its features."""
    stride: int = 1
    """The bars from one call of `decide` to the next: 1, or the market's `decide_every`."""
    xla: bool = True
    """Whether XLA can compile `decide` and the encoders."""
    static: bool = False
    """Whether loops over `decide` are unrolled in the graph."""
    signal: str = ""
    """The name of an input whose cached channel is the position itself, if any. A backtest then skips `decide`."""
    transferable: tuple[str, ...] = ()
    """The keys of the state that a live trader passes to another strategy when that takes over the account."""

    def initial_state(self, batch_size: int, positions: int) -> State:
        """Return the state before the first decision, as NumPy arrays."""
        return {}

    def decide(self, observation: Observation, state: State) -> Decision:
        """Choose the positions and the next state. The method is traced into a graph, so it must be pure."""

    @property
    def warmup(self) -> int:
        """The number of bars that pass before the first decision."""
        return max(each.warmup for each in self.inputs.values())

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the bars must have."""
        names = (name for each in self.inputs.values() for name in each.features.columns)
        return tuple(name for name in dict.fromkeys(names) if name != TIME)

    @property
    def columns_read(self) -> tuple[str, ...]:
        """The columns that the features actually read, including "time" if they read the clock."""
        return tuple(dict.fromkeys(name for each in self.inputs.values() for name in each.features.columns_read))

    @property
    def layers(self) -> Sequence[keras.Layer]:
        """The Keras layers that together hold all the strategy's variables."""
        return [each.features for each in self.inputs.values()] if self.model is None else [self.model]

    @property
    def design(self) -> Any:
        """JSON that tells this strategy from others with the same weights. A trader's state holds its digest."""
        return {name: [each.window, *each.features.expressions] for name, each in self.inputs.items()}

    @property
    def learnt_from(self) -> Sequence[DataFingerprint]:
        """The fingerprints of the bars that the strategy was trained or validated on."""
        return () if self.model is None else self.model.learnt_from

    def features_shown(self, universe: Universe, symbol: str, rows: int) -> dict[str, pd.DataFrame]:
        """Return each input's features over the last `rows` bars of one symbol, for a report."""
        layers = {name: x.features for name, x in self.inputs.items() if isinstance(x.features, Features)}
        return {name: features.tables_of(universe, [symbol])[symbol].tail(rows) for name, features in layers.items()}


class RolloutState(NamedTuple):
    """The state of B accounts and of their strategy, carried from one close to the next."""

    account: Account
    strategy: State


class StepInputs(NamedTuple):
    """The inputs of one step that do not depend on earlier steps."""

    encodings: Mapping[str, Array]
    bar: Bar
    noise: Array | None = None


def initial_state(strategy: StrategyProtocol, market: Market, count: int, assets: int = 1) -> RolloutState:
    """Return `count` new accounts, and the strategy's state for them."""
    return RolloutState(open_accounts(market, count, assets), strategy.initial_state(count, assets // market.legs))


def step(
    strategy: StrategyProtocol, market: Market, state: RolloutState, inputs: StepInputs
) -> tuple[RolloutState, Decision]:
    """Let the strategy decide at a close, and turn its positions into orders. The caller fills the orders."""
    account, bar = state.account, inputs.bar
    decision = strategy.decide(Observation(inputs.encodings, account, bar, market, inputs.noise), state.strategy)
    if strategy.stride > 1:
        decision = decision._replace(state=tree_where(tnp, is_due(strategy, account), decision.state, state.strategy))
    return RolloutState(order(tnp, market, account, decision.position, bar), decision.state), decision


def is_due(strategy: StrategyProtocol, account: Account) -> tf.Tensor:
    """Return whether the strategy decides at this close, [B, 1]. Where it does not, `step` ignores the decision."""
    return account.age % strategy.stride == 0


def encode_segments(
    inputs: Mapping[str, Input], segments: Mapping[str, Array], steps: int | None = None
) -> dict[str, tf.Tensor]:
    """Encode the cached rows of some inputs: [B, P, context + N, K] -> [B, N, P, D].

    With `steps`, keep only that many of the N rows, evenly spaced from the first to the last.
    """

    def encoded(name: str, segment: Array) -> tf.Tensor:
        x = inputs[name].encode(inputs[name].finish(fold(segment)))
        x = x if steps in (None, 1) else x[:, :: (x.shape[1] - 1) // (steps - 1)]
        return tf.transpose(unfold(x, segment.shape[1]), [0, 2, 1, 3])

    return {name: encoded(name, segment) for name, segment in segments.items()}
