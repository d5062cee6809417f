"""One live bar as a pure graph: advance the features, settle the account, and take the strategy's `step`.

It does for one row what `make_panels` and `FeatureCache` do for many, with the same layers and rules. The trader runs
it compiled, and the exported model is the same graph.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import optree
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import to_numpy
from btprep._runtime.graphs import tree_where, unjoined
from btprep._runtime.packing import Packing
from btprep.data.bar_rules import COLUMNS, PRICE_RULE, is_price, judge
from btprep.data.instruments import of_symbol
from btprep.data.names import PRICES
from btprep.errors import DataError
from btprep.layers.features import Features, columns_named
from btprep.live.doubts import CLOSE, HELD_UP, reasons_to_doubt, shows_a_split
from btprep.live.events import adjust_bars
from btprep.live.model import LiveInputs, LiveOutputs, StateLayout
from btprep.live.settling import (
    Report,
    clear_orders,
    is_first,
    mark_unreported,
    place_orders,
    record_report,
    settle_live,
    settle_on_paper,
    undo_decision,
)
from btprep.live.state import (
    Doubts,
    FeatureState,
    LiveAccount,
    LiveState,
    live_account,
    no_adjustments,
    no_doubts,
    with_stake,
)
from btprep.live.symbols import Requirements, SymbolLayout
from btprep.market import Market
from btprep.market.bars import UNLISTED_PRICE, Quotes, make_bar
from btprep.market.orders import is_forced
from btprep.market.settings import OPTIONAL_COLUMNS
from btprep.market.state import Array, Bar, first_leg
from btprep.simulation.ranges import range_names, watched_inputs
from btprep.strategies.strategy import Input, RolloutState, StepInputs, StrategyProtocol, initial_state, is_due, step

UNIVERSE = "universe"

Columns = Mapping[str, tf.Tensor]


class Check(NamedTuple):
    """A reason to refuse a bar. Checks are part of the graph, so that an exported model makes them too."""

    values: tf.Tensor
    sound: tf.Tensor  # whether each value passes
    faults: Sequence[str]  # the message for each value if it fails, with {} for that value


class Received(NamedTuple):
    """What is known once a bar has been taken in, and before anything is decided."""

    state: LiveState
    bar: Bar
    channels: dict[str, tf.Tensor]  # [V, 1, C] each input's features on this bar
    traded: tf.Tensor  # [B, 1] bool: the account had a bar, and it was not one that another agent has traded already
    doubted: tf.Tensor  # [B, A] bool
    checks: list[Check]


class LiveStep:
    """Builds the TensorFlow graphs of one strategy on one set of symbols: a step, and a loop over history."""

    def __init__(self, strategy: StrategyProtocol, market: Market, traded: Sequence[str]) -> None:
        self.requirements = requirements_of(strategy, market)
        self.layout = layout = SymbolLayout(self.requirements, market, traded)
        self._strategy, self._market, self._symbols = strategy, market, np.array(traded)[layout.accounts]
        self._watched = watched_inputs(strategy)
        self.watched_names = range_names(self._watched)
        self._inputs = self._watched | dict(strategy.inputs)
        for name, text in market.expressions.items():
            self._inputs[_input_for(name)] = Input(Features(text, columns_named(text) or ["close"]))
        for each in self._inputs.values():
            each.features.require_several(len(layout.position_rows))
        self._positions = len(layout.accounts), len(layout.position_rows) // len(layout.accounts)  # B and P
        initial = self._initial_state()
        self.states = StateLayout(initial, strategy.transferable, _private_places(initial, strategy))

    def __call__(self, inputs: LiveInputs) -> tuple[LiveOutputs, list[Check]]:
        before = self.states.unpack(inputs.state)
        report = None
        if inputs.report.shape[0]:
            report = Report(inputs.report[0], inputs.report[1][:, :1], inputs.report[2])
        history = tf.convert_to_tensor(inputs.history)
        received = self._receive(before, inputs.time, inputs.table, inputs.in_hours, report, history)
        after, check = self._decide(received, report, received.traded & ~history)
        warm = after.live.opened & self._any_ready(after.features) & (inputs.time > before.live.time) & ~history
        targets = tnp.where(warm, first_leg(self._market, after.live.account.target), np.nan)
        checks = [*received.checks, check]
        unwatched = tf.reshape(is_forced(self._market, received.bar), [-1, 1])
        watched = [tnp.where(unwatched, np.nan, received.channels[name][:, 0]) for name in self._watched]
        watched = tf.concat([np.zeros((len(self.layout.position_rows), 0)), *watched], axis=1)
        state, halts = self.states.pack(after), tf.reduce_any(after.live.account.halted)
        doubted = tnp.where(tf.math.is_nan(inputs.table[:, CLOSE]), 0, after.doubts.reason)
        return LiveOutputs(state, tf.reshape(targets, [-1]), all_sound(checks), watched, halts, doubted), checks

    def warm_up(
        self, state: tf.Tensor, times: tf.Tensor, tables: tf.Tensor, count: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Take the first `count` rows, with no doubts or decisions. Return the state, and how many were sound."""

        def take(row: tf.Tensor, _: tf.Tensor, state: LiveState) -> tuple[tf.Tensor, tf.Tensor, LiveState]:
            received = self._receive(state, times[row], tables[row], tf.constant(False), None, None)
            live = mark_unreported(received.state.live, received.traded)
            sound = all_sound(received.checks)
            return row + tf.cast(sound, tf.int32), sound, received.state._replace(live=live)

        start = tf.constant(0), tf.constant(True), self.states.unpack(state)
        taken, _, after = tf.while_loop(lambda row, sound, _: sound & (row < count), take, start)
        return self.states.pack(after), taken

    def _initial_state(self) -> LiveState:
        layout, count = self.layout, len(self.layout.position_rows)
        account, of_strategy = initial_state(self._strategy, self._market, *layout.accounts.shape)
        never, no, zeros = np.array(-np.inf), account.halted, account.size
        memory = dict.fromkeys(self._memory_keys(), zeros + np.nan)
        close = zeros + UNLISTED_PRICE
        live = live_account(never, account, account.cash, opened=no, real=no, close=close, memory=memory)
        blank = np.full((len(layout.symbols), len(layout.columns)), np.nan)
        layers = to_numpy({name: x.features.initial_state(count) for name, x in self._inputs.items()})
        windows = {
            name: np.zeros((count, x.window, len(x.features.channel_names)))
            for name, x in self._inputs.items()
            if x.window
        }
        features = FeatureState(never, blank, np.zeros(count), layers, windows)
        doubts = no_doubts(len(layout.symbols), layout.accounts.shape)
        return LiveState(live, doubts, no_adjustments(len(layout.symbols)), features, of_strategy)

    def _memory_keys(self) -> set[str]:
        """List what the market's rules remember of earlier bars, by running them once."""
        names, ones = {"time"}, np.ones(self.layout.accounts.shape)

        def remember(name: str, values: Array) -> Array:
            names.add(name)
            return ones

        readings = dict.fromkeys(self._market.expressions, np.ones(self._positions))
        quotes = self._quotes(ones[:, :1], ones > 0, dict.fromkeys(self.layout.fields, ones), readings)
        make_bar(np, self._market, quotes, ones[:, :1] > 0, remember)
        return names - {"close", "scale"}  # `_bar` works these two out from the features' scale

    def _receive(
        self,
        state: LiveState,
        time: tf.Tensor,
        table: tf.Tensor,
        in_hours: tf.Tensor,
        report: Report | None,
        history: tf.Tensor | None,
    ) -> Received:
        """Take in one time's bars, which are believed if they are `history`.

        With no `report` the graph leaves out the rules for a real account. With no `history` flag, all is history.
        """
        live, layout = state.live, self.layout
        given = ~tf.reduce_all(tf.math.is_nan(table), axis=1)
        later = tf.math.is_finite(time) & (time > state.features.time)
        checks = [Check(time, later, ["The time is {}, but must be later than the last."])]
        columns = dict(zip(layout.fields, tf.unstack(table, axis=1), strict=True))
        checks += _check_bars(layout, columns, given)

        columns, ratio, adjustments = adjust_bars(tnp, state.adjustments, state.features.latest[:, CLOSE], columns)
        rule = "is {}, which is more than its last close. A dividend is money for one unit."
        faults = [f"The dividend{of_symbol(symbol)} {rule}" for symbol in layout.symbols]
        checks.append(Check(columns["dividend"], ~(ratio <= 0), faults))
        doubts = self._clear_doubts(state.doubts, given)
        if history is not None:
            doubts = tree_where(tnp, history, doubts, self._doubts(state, columns, ratio, report))
        doubted, given = tf.gather(doubts.reason != 0, layout.accounts), given & (doubts.reason == 0)
        adjustments = tree_where(tnp, given, adjustments, state.adjustments)

        present = tf.gather(given, layout.accounts) & ~live.removed
        leaving = live.removed & ((live.account.size != 0) | (live.account.ordered != 0))
        moved = tf.reduce_any(present | leaving, axis=1, keepdims=True)
        features = _with_bars(state.features, time, tf.stack([columns[x] for x in layout.columns], axis=1), given)
        begun = tf.reduce_all(tf.gather(~tf.math.is_nan(features.latest[:, 0]), layout.required_rows), axis=1)
        stepping = begun & tf.repeat(moved[:, 0], self._positions[1])
        by_asset = {name: tf.gather(tnp.where(given, x, np.nan), layout.accounts) for name, x in columns.items()}
        features, channels = self._advance(features, stepping, present, by_asset, live.memory)
        checks += [self._check_features(name, values) for name, values in channels.items()]

        scale = adjustments.traded / features.latest[:, CLOSE]
        last_scale = tf.gather(tnp.where(given, scale / ratio, scale), layout.accounts)
        readings = {name: self._reading(name, features, channels) for name in self._market.expressions}
        quotes = self._quotes(tf.fill([len(layout.accounts), 1], time), present, by_asset, readings)
        bar, memory, of_terms = self._bar(live, quotes, last_scale, in_hours & self._ready(features))
        bar = bar.plus(ratio=tnp.where(present, tf.gather(ratio, layout.accounts), 1))  # exactly 1 with no event

        traded = moved & (time > live.time)
        if report:
            settled = settle_live(self._market, live, bar, report, doubted)
        else:
            settled = settle_on_paper(self._market, live, bar)
        settled = settled._replace(time=(), close=bar.close, memory=memory)
        live = clear_orders(tree_where(tnp, traded, settled, live._replace(time=())))
        live = live._replace(time=tf.maximum(time, state.live.time))
        after = LiveState(live, doubts, adjustments, features, state.strategy)
        return Received(after, bar, channels, traded, doubted, [*checks, *of_terms])

    def _clear_doubts(self, before: Doubts, given: tf.Tensor) -> Doubts:
        """End any doubt about the instruments that are `given`."""
        units = tnp.where(tf.gather(given, self.layout.accounts), np.nan, before.units)
        reason, close = tnp.where(given, 0, before.reason), tnp.where(given, np.nan, before.close)
        return Doubts(reason, close, units, before.confirmed)

    def _doubts(self, state: LiveState, columns: Columns, ratio: tf.Tensor, report: Report | None) -> Doubts:
        """Decide which of this time's bars to doubt. The result is also part of the next state."""
        before, live, layout, close = state.doubts, state.live, self.layout, columns["close"]

        def by_instrument(by_asset: tf.Tensor, other: float | bool) -> tf.Tensor:
            spare = len(layout.symbols) - len(layout.traded)
            return tf.concat([tf.reshape(by_asset, [-1]), tf.constant(other, by_asset.dtype, [spare])], axis=0)

        split, units = tf.fill(close.shape, np.float64(np.nan)), live.orders.placed
        if report:
            traded, announced = (tf.gather(x, layout.accounts) for x in (columns["raw_close"], ratio))
            shown = tf.cast(shows_a_split(tnp, live, traded, announced, report.units), tf.float64)
            split = by_instrument(tnp.where(report.given, shown, np.nan), np.nan)
            units = tnp.where(report.given, report.units, units)
        prices = tf.stack([columns[name] for name in PRICES], axis=1)
        reason = reasons_to_doubt(tnp, before, state.features.latest[:, CLOSE], prices, split)
        reason = tnp.where(abs(columns["delisting_return"]) > 0, 0, reason)  # no later bar could confirm its last

        if report:
            # A first report has no earlier equity to fall back on, so a doubted price in it holds up the account.
            doubted = tf.gather(reason != 0, layout.accounts)
            unknown = is_first(live, report) & tf.reduce_any(doubted & (report.units != 0), axis=1, keepdims=True)
            held_up = by_instrument(unknown & ~doubted, False) & ~tf.math.is_nan(close)
            reason = tnp.where(held_up, HELD_UP, reason)

        return Doubts(
            reason=reason,
            close=tnp.where(reason == 0, np.nan, tnp.where(tf.math.is_nan(close), before.close, close)),
            units=tnp.where(tf.gather(reason != 0, layout.accounts), units, np.nan),
            confirmed=tf.zeros_like(before.confirmed),
        )

    def _advance(
        self, before: FeatureState, stepping: tf.Tensor, present: tf.Tensor, columns: Columns, memory: Columns
    ) -> tuple[FeatureState, dict[str, tf.Tensor]]:
        """Give one more row to the positions that are `stepping`, and return each input's channels: 0 for the others.

        The cross-section is of those that are `present` [B, A], with a bar of their own, and in the market's universe.
        """
        cells = tf.concat([tf.reshape(before.latest, [-1]), before.time[None]], axis=0)
        after, channels, layers = before._replace(rows=before.rows + 1), {}, {}

        def advance(name: str, compared: tf.Tensor) -> None:
            features = self._inputs[name].features
            row = tf.gather(cells, self.layout.cells(features.columns))[:, None]
            compared = stepping & tf.reshape(first_leg(self._market, compared), [-1])
            values, layers[name] = features.step(row, before.layers[name], compared[None, :, None])
            if (each := self._inputs[name]).symbols:
                numbers = [each.symbol_number(self.layout.symbols[owner]) for owner in self.layout.position_rows]
                values *= np.array(numbers, float)[:, None, None]
            channels[name] = tnp.where(stepping[:, None, None], values, 0)

        if universe := self._market.terms.get(UNIVERSE):
            readings = {}
            if UNIVERSE in self._market.expressions:
                advance(_input_for(UNIVERSE), present)
                readings[UNIVERSE] = self._reading(UNIVERSE, after, channels)
            values = universe.values(self._symbols, columns, readings)
            values = tnp.where(tnp.isnan(values), memory.get(UNIVERSE, np.nan), values)
            present &= abs(values) > 0
        for name in [name for name in self._inputs if name not in channels]:
            advance(name, present)

        windows = {name: tf.concat([x[:, 1:], channels[name]], axis=1) for name, x in before.windows.items()}
        new, old = (after.rows, layers, windows), (before.rows, before.layers, before.windows)
        rows, layers, windows = tree_where(tnp, stepping, new, old)
        return before._replace(rows=rows, layers=layers, windows=windows), channels

    def _reading(self, setting: str, features: FeatureState, channels: Columns) -> tf.Tensor:
        """Return one of the market's expressions for each position, [B, P], or NaN during its warm-up."""
        name = _input_for(setting)
        values = tnp.where(features.rows > self._inputs[name].warmup, channels[name][:, 0, 0], np.nan)
        return tf.reshape(values, self._positions)

    def _quotes(self, time: Array, present: Array, columns: Columns, readings: Columns) -> Quotes:
        names = *COLUMNS, *OPTIONAL_COLUMNS, *self.layout.terms.values()
        return Quotes(self._symbols, time, present, {name: columns[name] for name in names}, readings)

    def _bar(
        self, live: LiveAccount, quotes: Quotes, last_scale: tf.Tensor, ready: tf.Tensor
    ) -> tuple[Bar, dict[str, tf.Tensor], list[Check]]:
        """Make the broker's bar, and return it with what its rules now remember, and their checks.

        `last_scale` is the last traded price over the features' close. The account does not keep it, since an agent
        that takes the account over has features on a scale of their own.
        """
        listed, memory = ~tf.math.is_nan(live.memory["time"]), dict(live.memory)
        last_scale = tnp.where(tf.math.is_nan(last_scale), 1, last_scale)
        last_close = tnp.where(listed, live.close / last_scale, np.nan)
        last = {"scale": tnp.where(listed, last_scale, np.nan), "close": last_close}

        def remember(name: str, values: tf.Tensor) -> tf.Tensor:
            if name in last:
                return last[name]
            memory[name] = tnp.where(tf.math.is_nan(values), live.memory[name], values)
            return live.memory[name]

        remember("time", tnp.where(quotes.present, quotes.time, np.nan))
        bar, checks = make_bar(tnp, self._market, quotes, ready & ~live.removed, remember)
        kept = {name: bar.varying.get(name, True) & ~live.removed for name in ("listed", "member")}
        bar = bar.plus(**{name: x for name, x in kept.items() if name == "listed" or bar.has(name)})

        def named(what: str, values: tf.Tensor, sound: tf.Tensor, rule: str) -> Check:
            faults = [f"The {what}{of_symbol(symbol)} is {{}}, but {rule}." for symbol in self.layout.traded]
            shape = self._symbols.shape
            return Check(tf.broadcast_to(values, shape), tf.broadcast_to(sound, shape), faults)

        return bar, memory, [named(*check) for check in checks]

    def _decide(self, received: Received, report: Report | None, deciding: tf.Tensor) -> tuple[LiveState, Check]:
        """Let the strategy choose for the accounts that are `deciding` [B, 1], and give their orders."""
        (live, _, _, features, of_strategy), ready = received.state, self._ready(received.state.features)

        def encoded(name: str, each: Input) -> tf.Tensor:
            x = each.encode(features.windows.get(name, received.channels[name]))
            x = tf.reshape(x, [*self._positions, -1])
            return tnp.where(ready[..., None] | tf.math.is_finite(x), x, 0)  # a window that is not full may give NaN

        inputs = StepInputs({name: encoded(name, each) for name, each in self._strategy.inputs.items()}, received.bar)
        before = RolloutState(live.account, of_strategy)
        after, decision = step(self._strategy, with_stake(self._market, live), before, inputs)

        acting = deciding & self._any_ready(features)
        account, of_strategy = tree_where(tnp, acting, after, before)
        fault = (
            "The policy's output is {}. Its features are finite, so look at its preprocessor, its encoder or its "
            "decide method."
        )
        sound = tf.math.is_finite(decision.position) | ~(acting & is_due(self._strategy, before.account))
        check = Check(decision.position, sound, [fault] * len(self.layout.position_rows))

        account = undo_decision(account, live.account, received.doubted)
        live = place_orders(live._replace(account=account, opened=live.opened | acting), deciding & ~received.doubted)
        live = mark_unreported(live, received.traded)
        live = record_report(live, received.traded & report.given, received.doubted) if report else live
        return received.state._replace(live=live, strategy=of_strategy), check

    def _ready(self, features: FeatureState) -> tf.Tensor:
        """Mark the positions [B, P] that are past the warm-up of the strategy."""
        return tf.reshape(features.rows > self._strategy.warmup, self._positions)

    def _any_ready(self, features: FeatureState) -> tf.Tensor:
        return tf.reduce_any(self._ready(features), axis=1, keepdims=True)

    def _check_features(self, name: str, values: tf.Tensor) -> Check:
        faults = [
            f"The feature {channel!r}{of_symbol(self.layout.symbols[owner])} is {{}}, which a network cannot take. "
            "Mend the bar, or leave it out."
            for owner in self.layout.position_rows
            for channel in self._inputs[name].features.channel_names
        ]
        return Check(values, abs(values) <= np.float64(self._inputs[name].largest), faults)


def requirements_of(strategy: StrategyProtocol, market: Market) -> Requirements:
    zone_error = ""
    try:
        for each in strategy.inputs.values():
            each.features.require_zone(False)
    except DataError as error:
        zone_error = str(error)
    return Requirements(
        columns=strategy.columns,
        columns_read=strategy.columns_read,
        market_columns=tuple(name for text in market.expressions.values() for name in columns_named(text)),
        warmup=strategy.warmup,
        cross_sectional=any(each.features.cross_sectional for each in strategy.inputs.values()),
        term_columns={name: term.column for name, term in market.terms.items() if term.column},
        zone_error=zone_error,
    )


def all_sound(checks: Sequence[Check]) -> tf.Tensor:
    return tf.reduce_all(_joined([check.sound for check in checks]))


def first_failure(checks: Sequence[Check]) -> tuple[tf.Tensor, tf.Tensor]:
    """Find the first value that fails a check. Return its index in `fault_texts`, and the value."""
    at = tf.argmin(tf.cast(_joined([check.sound for check in checks]), tf.int32))
    return at, tf.gather(_joined([tf.cast(check.values, tf.float64) for check in checks]), at)


def fault_texts(checks: Sequence[Check]) -> list[str]:
    return [fault for check in checks for fault in check.faults]


def first_fault(checks: Sequence[Check]) -> tf.Tensor:
    """Return the message of the first check that fails. XLA has no strings, so a compiled step asks `all_sound`."""
    at, value = first_failure(checks)
    halves = tf.constant([fault.rpartition("{}")[::2] for fault in fault_texts(checks)])[at]
    return tf.strings.join([halves[0], tf.strings.as_string(value, precision=12, shortest=True), halves[1]])


def _private_places(state: LiveState, strategy: StrategyProtocol) -> np.ndarray:
    """Return the indices in a packed state of what no other agent can take over, in the order of a state file."""
    places = Packing(state).places()
    private = places.features, {name: x for name, x in places.strategy.items() if name not in strategy.transferable}
    return np.concatenate(optree.tree_leaves(unjoined(private)), axis=None)


def _input_for(setting: str) -> str:
    """Name the input for one of the market's expressions. Saved states are sorted by these names."""
    return f"the {setting.replace('_', ' ')}"


def _check_bars(layout: SymbolLayout, columns: Columns, given: tf.Tensor) -> Iterator[Check]:
    """Apply the rules for any bar's values to the instruments that are `given`. A `raw_close` may be blank."""
    others, raw = dict(columns), columns["raw_close"]
    blank = tf.math.is_nan(others.pop("raw_close"))
    others["adj_close"] = tnp.where(blank, others["adj_close"], np.nan)
    for name, sound, rule in [*judge(others), ("raw_close", blank | is_price(raw), PRICE_RULE)]:
        faults = [f"The {name}{of_symbol(symbol)} is {{}}, but {rule}." for symbol in layout.symbols]
        yield Check(columns[name], sound | ~given, faults)


def _with_bars(before: FeatureState, time: tf.Tensor, bars: tf.Tensor, given: tf.Tensor) -> FeatureState:
    """Make this time's bars the latest. As in `carry_forward`, a missing one is flat at the last close."""
    close = before.latest[:, CLOSE, None]
    flat = tf.concat([*[close] * len(PRICES), tf.zeros_like(close), before.latest[:, len(PRICES) + 1 :]], axis=1)
    return before._replace(time=time, latest=tnp.where(given[:, None], bars, flat))


def _joined(arrays: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(x, [-1]) for x in arrays], axis=0)
