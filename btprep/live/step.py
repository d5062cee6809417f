"""One live bar as a pure graph: advance the features, settle the account, and take the strategy's `step`.

It does for one row what `make_panels` and `FeatureCache` do for many, with the same layers and rules. The trader runs
it compiled, and the exported model is the same graph.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import Compiled, Snapshot, to_numpy
from btprep._runtime.graphs import Nest, restart
from btprep._runtime.packing import Packing
from btprep._runtime.tracing import Recipe
from btprep.data.bar_rules import judge
from btprep.data.instruments import of_symbol
from btprep.data.names import PRICES
from btprep.data.spacing import epoch_seconds
from btprep.errors import DataError
from btprep.layers.features import Features, columns_named
from btprep.live.drift import range_names, watched_inputs
from btprep.live.settling import settle_live, staked
from btprep.live.state import FeatureState, LiveAccount, LiveState
from btprep.live.symbols import SymbolLayout, tables_of
from btprep.market import Market
from btprep.market.accounts import first_leg
from btprep.market.hours import DAY
from btprep.market.orders import is_forced
from btprep.market.panels import SHARES, TERMS, UNLISTED_PRICE, is_sound, make_bar
from btprep.market.state import Array, Bar
from btprep.strategies.strategy import Input, RolloutState, StepInputs, Strategy, initial_state, is_due, recipe_of, step

CHUNK = 4096  # bars of history to a compiled call


class RefusedBar(DataError):
    """Raised for one unusable live bar. The trader's state is unchanged, so the next may well be taken."""


class Check(NamedTuple):
    """A reason to refuse a bar. Checks are part of the graph, so that an exported model makes them too."""

    values: tf.Tensor
    sound: tf.Tensor  # for each value
    faults: Sequence[str]  # what to say of each that is not, with {} for the value


class LiveInputs(NamedTuple):
    """What one live step is given."""

    state: Array  # a packed `LiveState`
    time: Array  # the bar's start, in epoch seconds
    table: Array  # [I, C] as `SymbolLayout` has it
    in_hours: Array
    report: Array  # [3, B, A] a real account's units, equity and entry prices, or NaN


class LiveOutputs(NamedTuple):
    state: Array
    targets: Array  # [V], NaN during the warm-up
    sound: Array  # if not, the new state is to be thrown away
    watched: Array  # [V, K] the features that are watched for drift, or NaN where the strategy had no say
    halts: Array  # whether any account is halted


class Received(NamedTuple):
    """A bar has been taken in, and nothing yet decided."""

    state: LiveState
    bar: Bar
    channels: dict[str, tf.Tensor]  # [V, 1, C] each input's features on this bar
    traded: tf.Tensor  # [B, 1] bool: the account had a bar, and it was not one that another agent has traded already
    checks: list[Check]


class LiveStep:
    """The graphs of one strategy on one set of symbols."""

    def __init__(self, strategy: Strategy, market: Market, layout: SymbolLayout) -> None:
        self._strategy, self._market, self._layout = strategy, market, layout
        self._watched = watched_inputs(strategy)
        self.watched_names = range_names(self._watched)
        self._inputs = self._watched | dict(strategy.inputs)
        for name, text in market.expressions.items():
            self._inputs[_input_for(name)] = Input(Features(text, columns_named(text) or ["close"]))
        for each in self._inputs.values():
            each.features.require_several(len(layout.owners))
        self._positions = len(layout.accounts), len(layout.owners) // len(layout.accounts)  # B and P
        self.initial_state = self._initial_state()
        self.states = Packing(self.initial_state)
        self.no_report = np.full((3, *layout.accounts.shape), np.nan)

    def __call__(self, inputs: LiveInputs) -> tuple[LiveOutputs, list[Check]]:
        before = self.states.unpack(inputs.state)
        received = self._receive(before, inputs.time, inputs.table, inputs.in_hours, inputs.report)
        after, check = self._decide(received)
        warm = after.live.opened & self._any_ready(after.features) & (inputs.time > before.live.time)
        targets = tnp.where(warm, first_leg(self._market, after.live.account.target), np.nan)
        checks = [*received.checks, check]
        unwatched = tf.reshape(is_forced(self._market, received.bar), [-1, 1])
        watched = [tnp.where(unwatched, np.nan, received.channels[name][:, 0]) for name in self._watched]
        watched = tf.concat([np.zeros((len(self._layout.owners), 0)), *watched], axis=1)
        state, halts = self.states.pack(after), tf.reduce_any(after.live.account.halted)
        return LiveOutputs(state, tf.reshape(targets, [-1]), all_sound(checks), watched, halts), checks

    def warm_up(
        self, state: tf.Tensor, times: tf.Tensor, tables: tf.Tensor, count: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The state after the first `count` rows, with no decisions, and how many came before one that failed."""

        def take(row: tf.Tensor, _: tf.Tensor, state: LiveState) -> tuple[tf.Tensor, tf.Tensor, LiveState]:
            received = self._receive(state, times[row], tables[row], tf.constant(False), tf.constant(self.no_report))
            sound = all_sound(received.checks)
            return row + tf.cast(sound, tf.int32), sound, received.state

        start = tf.constant(0), tf.constant(True), self.states.unpack(state)
        taken, _, after = tf.while_loop(lambda row, sound, _: sound & (row < count), take, start)
        return self.states.pack(after), taken

    def _initial_state(self) -> LiveState:
        layout, count = self._layout, len(self._layout.owners)
        account, of_strategy = initial_state(self._strategy, self._market, *layout.accounts.shape)
        never, no, zeros = np.array(-np.inf), account.halted, account.size
        live = LiveAccount(never, account, account.cash, opened=no, real=no, close=zeros + UNLISTED_PRICE, day=zeros)
        blank = np.full((len(layout.symbols), len(layout.columns)), np.nan)
        layers = to_numpy({name: x.features.initial_state(count) for name, x in self._inputs.items()})
        windows = {
            name: np.zeros((count, x.window, len(x.features.channel_names)))
            for name, x in self._inputs.items()
            if x.window
        }
        return LiveState(live, FeatureState(never, blank, blank, np.zeros(count), layers, windows), of_strategy)

    def _receive(
        self, state: LiveState, time: tf.Tensor, table: tf.Tensor, in_hours: tf.Tensor, report: tf.Tensor
    ) -> Received:
        live, layout = state.live, self._layout
        given = ~tf.reduce_all(tf.math.is_nan(table), axis=1)
        later = tf.math.is_finite(time) & (time > state.features.time)
        checks = [Check(time, later, ["The time is {}, but must be later than the last."])]
        checks += _check_bars(layout, table, given)

        present = tf.gather(given, layout.accounts)
        moved = tf.reduce_any(present, axis=1, keepdims=True)
        features = _with_table(state.features, time, table, given)
        begun = tf.reduce_all(tf.gather(~tf.math.is_nan(features.latest[:, 0]), layout.awaited), axis=1)
        stepping = begun & tf.repeat(moved[:, 0], self._positions[1])
        features, channels = self._advance(features, stepping, stepping & tf.gather(given, layout.owners))
        checks += [self._check_features(name, values) for name, values in channels.items()]

        bar = self._bar(live, features, present, in_hours, channels)
        checks += self._check_terms(bar)
        traded = moved & (time > live.time)
        settled = settle_live(self._market, live, bar, report)._replace(close=bar.close, day=live.day + bar.days)
        live = restart(tnp, traded, settled._replace(time=()), live._replace(time=()))
        live = live._replace(time=tf.maximum(time, state.live.time))
        return Received(LiveState(live, features, state.strategy), bar, channels, traded, checks)

    def _advance(
        self, before: FeatureState, stepping: tf.Tensor, present: tf.Tensor
    ) -> tuple[FeatureState, dict[str, tf.Tensor]]:
        """One more row for the positions that are `stepping`, and each input's channels on it: 0 for the others.

        Those that are `present` have a bar of their own, and make up the cross-section.
        """
        cells = tf.concat([tf.reshape(before.latest, [-1]), before.time[None]], axis=0)
        channels, layers = {}, {}
        for name, each in self._inputs.items():
            row = tf.gather(cells, self._layout.cells(each.features.columns))[:, None]
            values, layers[name] = each.features.step(row, before.layers[name], present[None, :, None])
            channels[name] = tnp.where(stepping[:, None, None], values, 0)
        windows = {name: tf.concat([x[:, 1:], channels[name]], axis=1) for name, x in before.windows.items()}
        new, old = (before.rows + 1, layers, windows), (before.rows, before.layers, before.windows)
        rows, layers, windows = restart(tnp, stepping, new, old)
        return before._replace(rows=rows, layers=layers, windows=windows), channels

    def _bar(
        self, live: LiveAccount, features: FeatureState, present: tf.Tensor, in_hours: tf.Tensor, channels: Nest
    ) -> Bar:
        """As `read_term` has it, a blank in a column of funding is 0, and in any other the last value stands."""
        market, layout = self._market, self._layout

        def column(table: tf.Tensor, name: str) -> tf.Tensor:
            return tf.gather(table[:, layout.columns.index(name)], layout.accounts)

        columns = {name: column(features.latest, name) for name in PRICES}
        blanks_as_zero = tnp.where(tf.math.is_nan(features.latest), 0, features.latest)
        for term, name in layout.terms.items():
            table = blanks_as_zero if term == "funding" else features.filled
            columns[term] = getattr(market, term).scale * column(table, name)

        def reading(name: str) -> tf.Tensor:
            values = tnp.where(features.rows > self._inputs[name].warmup, channels[name][:, 0, 0], np.nan)
            return tf.reshape(values, self._positions)

        day = tf.cast(tf.cast(tf.floor(features.time), tf.int64) // DAY, tf.float64)  # XLA's float division is inexact
        return make_bar(
            tnp,
            market,
            columns,
            present=present,
            last_close=live.close,
            days=day - live.day,
            in_hours=in_hours & self._ready(features),
            readings={name: reading(_input_for(name)) for name in market.expressions},
        )

    def _decide(self, received: Received) -> tuple[LiveState, Check]:
        (live, features, of_strategy), ready = received.state, self._ready(received.state.features)

        def encoded(name: str, each: Input) -> tf.Tensor:
            x = each.encode(features.windows.get(name, received.channels[name]))
            x = tf.reshape(x, [*self._positions, -1])
            return tnp.where(ready[..., None] | tf.math.is_finite(x), x, 0)  # a window that is not full may give NaN

        inputs = StepInputs({name: encoded(name, each) for name, each in self._strategy.inputs.items()}, received.bar)
        before = RolloutState(live.account, of_strategy)
        after, decision = step(self._strategy, staked(self._market, live), before, inputs)

        acting = received.traded & self._any_ready(features)
        account, of_strategy = restart(tnp, acting, after, before)
        fault = "The policy's output is {}. Its features are finite, so look at its preprocessor and its encoder."
        sound = tf.math.is_finite(decision.position) | ~(acting & is_due(self._strategy, before.account))
        check = Check(decision.position, sound, [fault] * len(self._layout.owners))
        return LiveState(live._replace(account=account, opened=live.opened | acting), features, of_strategy), check

    def _ready(self, features: FeatureState) -> tf.Tensor:
        """[B, P]: whether each position is past the strategy's warm-up."""
        return tf.reshape(features.rows > self._strategy.warmup, self._positions)

    def _any_ready(self, features: FeatureState) -> tf.Tensor:
        return tf.reduce_any(self._ready(features), axis=1, keepdims=True)

    def _check_features(self, name: str, values: tf.Tensor) -> Check:
        faults = [
            f"The feature {channel!r}{of_symbol(self._layout.symbols[owner])} is {{}}, which a network cannot take. "
            "Mend the bar, or leave it out."
            for owner in self._layout.owners
            for channel in self._inputs[name].features.channel_names
        ]
        return Check(values, abs(values) <= np.float64(self._inputs[name].largest), faults)

    def _check_terms(self, bar: Bar) -> Iterator[Check]:
        market = self._market
        for name in [x for x in TERMS if getattr(market, x)] + [x for x in SHARES if x in market.expressions]:
            if tf.is_tensor(values := bar.setting(market, name)):
                sound, rule = is_sound(name, values, bar.close)
                what = f"{name} {market.expressions[name]!r}" if name in SHARES else name
                faults = [f"The {what}{of_symbol(symbol)} is {{}}, but {rule}." for symbol in self._layout.traded]
                yield Check(values, sound | ~bar.present, faults)


class CompiledStep:
    """A `LiveStep` for a trader: compiled, on NumPy arrays, and raising its refusals.

    It holds no state, and runs on the `weights` that each call is given, so traders share it.
    """

    def __init__(self, strategy: Strategy, market: Market, traded: tuple[str, ...]) -> None:
        self.layout = SymbolLayout(strategy, market, traded)
        self.graph = graph = LiveStep(strategy, market, self.layout)
        self.initial_state = state = graph.states.pack(graph.initial_state)
        self.accounts = Packing(graph.initial_state.live)  # with which a packed state begins
        self._inputs = Packing(LiveInputs(state, 0.0, graph.initial_state.features.latest, False, graph.no_report))
        watched = np.zeros((len(self.layout.owners), len(graph.watched_names)))
        self._outputs = Packing(LiveOutputs(state, np.zeros(len(watched)), False, watched, False))
        recipe = functools.partial(recipe_of, strategy, market, traded)
        self._step = _compiled(lambda x: self._outputs.pack(graph(self._inputs.unpack(x))[0]), recipe("live step"))
        self._warm_up = _compiled(graph.warm_up, recipe("warm-up"))
        self._fault = Compiled(lambda inputs: first_fault(graph(self._inputs.unpack(inputs))[1]), xla=False)

    def step(
        self,
        weights: Snapshot,
        state: np.ndarray,
        time: pd.Timestamp,
        table: np.ndarray,
        in_hours: bool,
        report: np.ndarray,
    ) -> LiveOutputs:
        inputs = LiveInputs(state, np.float64(time.timestamp()), table, in_hours, report)
        outputs = self._outputs.unpack(self._step(self._inputs.pack(inputs), weights=weights).numpy())
        if not outputs.sound:
            raise self._refusal(weights, time, inputs)
        return outputs

    def warm_up(
        self, weights: Snapshot, state: np.ndarray, frames: Mapping[int, pd.DataFrame], times: pd.DatetimeIndex
    ) -> np.ndarray:
        for chunk in (times[start : start + CHUNK] for start in range(0, len(times), CHUNK)):
            seconds, tables = epoch_seconds(chunk), tables_of(self.layout, frames, chunk)
            padded = [np.resize(x, (CHUNK, *x.shape[1:])) for x in (seconds, tables)]
            after, taken = self._warm_up(state, *padded, len(chunk), weights=weights)
            if (row := int(taken)) < len(chunk):
                before = self._warm_up(state, *padded, row, weights=weights)[0].numpy()
                inputs = LiveInputs(before, seconds[row], tables[row], False, self.graph.no_report)
                raise self._refusal(weights, chunk[row], inputs)
            state = after.numpy()
        return state

    def _refusal(self, weights: Snapshot, time: pd.Timestamp, inputs: LiveInputs) -> RefusedBar:
        """The step again, without XLA, to learn what failed."""
        fault = self._fault(self._inputs.pack(inputs), weights=weights).numpy().decode()
        return RefusedBar(f"The bar at {time.isoformat()} is refused. {fault}")


compiled_step_for: Callable[..., CompiledStep] = functools.lru_cache(maxsize=8)(CompiledStep)


def all_sound(checks: Sequence[Check]) -> tf.Tensor:
    return tf.reduce_all(_joined([check.sound for check in checks]))


def first_fault(checks: Sequence[Check]) -> tf.Tensor:
    """What the first check that failed says. XLA has no strings, so a compiled step asks only `all_sound`."""
    at = tf.argmin(tf.cast(_joined([check.sound for check in checks]), tf.int32))
    halves = tf.constant([fault.rpartition("{}")[::2] for check in checks for fault in check.faults])[at]
    value = _joined([tf.cast(check.values, tf.float64) for check in checks])[at]
    return tf.strings.join([halves[0], tf.strings.as_string(value, precision=12, shortest=True), halves[1]])


def _input_for(setting: str) -> str:
    """The name of one of the market's expressions, beside those of the strategy's inputs. Saved states sort by it."""
    return f"the {setting.replace('_', ' ')}"


def _check_bars(layout: SymbolLayout, table: tf.Tensor, given: tf.Tensor) -> Iterator[Check]:
    """The rules for any bar's values, on the rows of the table that are `given`."""
    columns = dict(zip(layout.columns, tf.unstack(table, axis=1), strict=True))
    for name, sound, rule in judge(columns):
        faults = [f"The {name}{of_symbol(symbol)} is {{}}, but {rule}." for symbol in layout.symbols]
        yield Check(columns[name], sound | ~given, faults)


def _with_table(before: FeatureState, time: tf.Tensor, table: tf.Tensor, given: tf.Tensor) -> FeatureState:
    """With this time's bars as the latest. As in `carry_forward`, a missing one is flat at the last close."""
    close = before.latest[:, PRICES.index("close"), None]
    flat = tf.concat([*[close] * len(PRICES), tf.zeros_like(close), before.latest[:, len(PRICES) + 1 :]], axis=1)
    filled = tnp.where(tf.math.is_nan(table), before.filled, table)
    return before._replace(time=time, latest=tnp.where(given[:, None], table, flat), filled=filled)


def _joined(arrays: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(x, [-1]) for x in arrays], axis=0)


def _compiled(function: Callable[..., Any], recipe: Recipe | None) -> Callable[..., Any]:
    """With XLA, unless a user's layer turns out to be beyond it. Training never compiles those in the features."""
    compiled = Compiled(function, xla=True, recipe=recipe)

    def call(*arguments: Any, weights: Snapshot | None = None) -> Any:
        nonlocal compiled
        try:
            return compiled(*arguments, weights=weights)
        except tf.errors.InvalidArgumentError:
            compiled = Compiled(function, xla=False)
            return compiled(*arguments, weights=weights)

    return call
