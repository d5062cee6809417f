"""One live bar as a pure graph: advance the features, settle the account, and take the strategy's `step`.

It does for one row what `make_panels` and `FeatureCache` do for many, with the same layers and rules. The trader runs
it compiled, and the exported model is the same graph.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import to_numpy
from btprep._runtime.graphs import Nest, restart
from btprep._runtime.packing import Packing
from btprep.data.bar_rules import judge
from btprep.data.instruments import of_symbol
from btprep.data.names import PRICES
from btprep.layers.features import Features, columns_named
from btprep.live.doubts import CLOSE, HELD_UP, reasons_to_doubt, shows_a_split
from btprep.live.drift import range_names, watched_inputs
from btprep.live.model import LiveInputs, LiveOutputs
from btprep.live.settling import (
    Report,
    is_first,
    keeping_orders,
    noting_report,
    settle_live,
    with_orders,
    without_orders,
)
from btprep.live.state import Doubts, FeatureState, LiveAccount, LiveState, live_account, no_doubts, staked
from btprep.live.symbols import Requirements, SymbolLayout
from btprep.market import Market
from btprep.market.accounts import first_leg
from btprep.market.hours import DAY
from btprep.market.orders import is_forced
from btprep.market.panels import SHARES, TERMS, UNLISTED_PRICE, is_sound, make_bar
from btprep.market.state import Bar
from btprep.strategies.strategy import Input, RolloutState, StepInputs, Strategy, initial_state, is_due, step


class Check(NamedTuple):
    """A reason to refuse a bar. Checks are part of the graph, so that an exported model makes them too."""

    values: tf.Tensor
    sound: tf.Tensor  # for each value
    faults: Sequence[str]  # what to say of each that is not, with {} for the value


class Received(NamedTuple):
    """A bar has been taken in, and nothing yet decided."""

    state: LiveState
    bar: Bar
    channels: dict[str, tf.Tensor]  # [V, 1, C] each input's features on this bar
    traded: tf.Tensor  # [B, 1] bool: the account had a bar, and it was not one that another agent has traded already
    reported: tf.Tensor  # [B, 1] bool: and the user gave a real account with it
    doubted: tf.Tensor  # [B, A] bool
    checks: list[Check]


class LiveStep:
    """The graphs of one strategy on one set of symbols."""

    def __init__(self, strategy: Strategy, market: Market, traded: Sequence[str]) -> None:
        self.layout = layout = SymbolLayout(requirements_of(strategy, market), market, traded)
        self._strategy, self._market = strategy, market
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

    def __call__(self, inputs: LiveInputs) -> tuple[LiveOutputs, list[Check]]:
        before = self.states.unpack(inputs.state)
        received = self._receive(before, inputs.time, inputs.table, inputs.in_hours, inputs.report)
        after, check = self._decide(received)
        warm = after.live.opened & self._any_ready(after.features) & (inputs.time > before.live.time)
        targets = tnp.where(warm, first_leg(self._market, after.live.account.target), np.nan)
        checks = [*received.checks, check]
        unwatched = tf.reshape(is_forced(self._market, received.bar), [-1, 1])
        watched = [tnp.where(unwatched, np.nan, received.channels[name][:, 0]) for name in self._watched]
        watched = tf.concat([np.zeros((len(self.layout.owners), 0)), *watched], axis=1)
        state, halts = self.states.pack(after), tf.reduce_any(after.live.account.halted)
        doubted = tnp.where(tf.math.is_nan(inputs.table[:, CLOSE]), 0, after.doubts.reason)
        return LiveOutputs(state, tf.reshape(targets, [-1]), all_sound(checks), watched, halts, doubted), checks

    def warm_up(
        self, state: tf.Tensor, times: tf.Tensor, tables: tf.Tensor, count: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Take the first `count` rows, with no doubts or decisions. Return the state, and how many were sound."""

        def take(row: tf.Tensor, _: tf.Tensor, state: LiveState) -> tuple[tf.Tensor, tf.Tensor, LiveState]:
            state = state._replace(doubts=state.doubts._replace(confirmed=tf.ones_like(state.doubts.confirmed)))
            no_report = tf.constant(self.layout.no_report)
            received = self._receive(state, times[row], tables[row], tf.constant(False), no_report)
            live = noting_report(received.state.live, received.reported, received.traded, received.doubted)
            sound = all_sound(received.checks)
            return row + tf.cast(sound, tf.int32), sound, received.state._replace(live=live)

        start = tf.constant(0), tf.constant(True), self.states.unpack(state)
        taken, _, after = tf.while_loop(lambda row, sound, _: sound & (row < count), take, start)
        return self.states.pack(after), taken

    def _initial_state(self) -> LiveState:
        layout, count = self.layout, len(self.layout.owners)
        account, of_strategy = initial_state(self._strategy, self._market, *layout.accounts.shape)
        never, no, zeros = np.array(-np.inf), account.halted, account.size
        live = live_account(never, account, account.cash, opened=no, real=no, close=zeros + UNLISTED_PRICE, day=zeros)
        blank = np.full((len(layout.symbols), len(layout.columns)), np.nan)
        layers = to_numpy({name: x.features.initial_state(count) for name, x in self._inputs.items()})
        windows = {
            name: np.zeros((count, x.window, len(x.features.channel_names)))
            for name, x in self._inputs.items()
            if x.window
        }
        features = FeatureState(never, blank, blank, np.zeros(count), layers, windows)
        return LiveState(live, no_doubts(len(layout.symbols), layout.accounts.shape), features, of_strategy)

    def _receive(
        self, state: LiveState, time: tf.Tensor, table: tf.Tensor, in_hours: tf.Tensor, figures: tf.Tensor
    ) -> Received:
        live, layout, report = state.live, self.layout, Report(figures[0], figures[1][:, :1], figures[2])
        given = ~tf.reduce_all(tf.math.is_nan(table), axis=1)
        later = tf.math.is_finite(time) & (time > state.features.time)
        checks = [Check(time, later, ["The time is {}, but must be later than the last."])]
        checks += _check_bars(layout, table, given)

        doubts = self._doubts(state, table, report)
        doubted, given = tf.gather(doubts.reason != 0, layout.accounts), given & (doubts.reason == 0)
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
        settled = settle_live(self._market, live, bar, report, doubted)
        settled = settled._replace(time=(), close=bar.close, day=live.day + bar.days)
        live = without_orders(restart(tnp, traded, settled, live._replace(time=())))
        live = live._replace(time=tf.maximum(time, state.live.time))
        after = LiveState(live, doubts, features, state.strategy)
        return Received(after, bar, channels, traded, traded & report.given, doubted, checks)

    def _doubts(self, state: LiveState, table: tf.Tensor, report: Report) -> Doubts:
        """Judge this time's bars. The doubts that it returns are also the next state's."""
        before, live, layout, close = state.doubts, state.live, self.layout, table[:, CLOSE]

        def by_instrument(by_asset: tf.Tensor, other: float | bool) -> tf.Tensor:
            spare = len(layout.symbols) - len(layout.traded)
            return tf.concat([tf.reshape(by_asset, [-1]), tf.constant(other, by_asset.dtype, [spare])], axis=0)

        split = tf.cast(shows_a_split(tnp, live, tf.gather(close, layout.accounts), report.units), tf.float64)
        split = by_instrument(tnp.where(report.given, split, np.nan), np.nan)
        reason = reasons_to_doubt(tnp, before, state.features.latest[:, CLOSE], table[:, : len(PRICES)], split)

        # A first report has no earlier equity to fall back on, so a doubted price that moves it holds up the account.
        doubted = tf.gather(reason != 0, layout.accounts)
        unknown = is_first(live, report) & tf.reduce_any(doubted & (report.units != 0), axis=1, keepdims=True)
        held_up = by_instrument(unknown & ~doubted, False) & ~tf.math.is_nan(close)
        reason = tnp.where(held_up, HELD_UP, reason)

        units = tnp.where(report.given, report.units, live.orders.placed)
        return Doubts(
            reason=reason,
            close=tnp.where(reason == 0, np.nan, tnp.where(tf.math.is_nan(close), before.close, close)),
            units=tnp.where(tf.gather(reason != 0, layout.accounts), units, np.nan),
            confirmed=tf.zeros_like(before.confirmed),
        )

    def _advance(
        self, before: FeatureState, stepping: tf.Tensor, present: tf.Tensor
    ) -> tuple[FeatureState, dict[str, tf.Tensor]]:
        """One more row for the positions that are `stepping`, and each input's channels on it: 0 for the others.

        Those that are `present` have a bar of their own, and make up the cross-section.
        """
        cells = tf.concat([tf.reshape(before.latest, [-1]), before.time[None]], axis=0)
        channels, layers = {}, {}
        for name, each in self._inputs.items():
            row = tf.gather(cells, self.layout.cells(each.features.columns))[:, None]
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
        market, layout = self._market, self.layout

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
        (live, doubts, features, of_strategy), ready = received.state, self._ready(received.state.features)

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
        check = Check(decision.position, sound, [fault] * len(self.layout.owners))

        account = keeping_orders(account, live.account, received.doubted)
        live = with_orders(
            live._replace(account=account, opened=live.opened | acting), received.traded & ~received.doubted
        )
        live = noting_report(live, received.reported, received.traded, received.doubted)
        return LiveState(live, doubts, features, of_strategy), check

    def _ready(self, features: FeatureState) -> tf.Tensor:
        """[B, P]: whether each position is past the strategy's warm-up."""
        return tf.reshape(features.rows > self._strategy.warmup, self._positions)

    def _any_ready(self, features: FeatureState) -> tf.Tensor:
        return tf.reduce_any(self._ready(features), axis=1, keepdims=True)

    def _check_features(self, name: str, values: tf.Tensor) -> Check:
        faults = [
            f"The feature {channel!r}{of_symbol(self.layout.symbols[owner])} is {{}}, which a network cannot take. "
            "Mend the bar, or leave it out."
            for owner in self.layout.owners
            for channel in self._inputs[name].features.channel_names
        ]
        return Check(values, abs(values) <= np.float64(self._inputs[name].largest), faults)

    def _check_terms(self, bar: Bar) -> Iterator[Check]:
        market = self._market
        for name in [x for x in TERMS if getattr(market, x)] + [x for x in SHARES if x in market.expressions]:
            if tf.is_tensor(values := bar.setting(market, name)):
                sound, rule = is_sound(name, values, bar.close)
                what = f"{name} {market.expressions[name]!r}" if name in SHARES else name
                faults = [f"The {what}{of_symbol(symbol)} is {{}}, but {rule}." for symbol in self.layout.traded]
                yield Check(values, sound | ~bar.present, faults)


def requirements_of(strategy: Strategy, market: Market) -> Requirements:
    return Requirements(
        columns=strategy.columns,
        columns_read=strategy.columns_read,
        market_columns=tuple(name for text in market.expressions.values() for name in columns_named(text)),
        warmup=strategy.warmup,
        cross_sectional=any(each.features.cross_sectional for each in strategy.inputs.values()),
    )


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
