"""One live step as a pure graph: settle the bar, advance the features, choose, and order.

It does for one row what `lay_out`, `FeatureCache` and `Rollout` do for many, with the same layers and rules.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import Compiled, to_numpy
from btprep._runtime.graphs import restart
from btprep.data.names import PRICES
from btprep.data.spacing import epoch_seconds
from btprep.errors import DataError
from btprep.layers import Features
from btprep.live.state import Book, Mind, Packing, State, flat, settle_book, staked
from btprep.live.symbols import SymbolLayout, of_symbol, tables_of
from btprep.market import Column, Market
from btprep.market.broker import Bar
from btprep.market.hours import DAY
from btprep.market.orders import order
from btprep.market.panels import TERMS, is_sound
from btprep.simulation.cache import LARGEST_FEATURE
from btprep.simulation.rollout import Rollout, RolloutState, Sight
from btprep.strategies.policies import Policy

VOLATILITY, HEDGE = "the volatility", "the hedge ratio"  # no stream can have such a name

CHUNK = 4096  # bars of history to a compiled call


class Check(NamedTuple):
    """Three things of one size: the values, whether each is sound, and what to say, with {} for the value, if not."""

    values: tf.Tensor
    sound: tf.Tensor
    faults: Sequence[str]


class Seen(NamedTuple):
    """A bar has been taken in, and nothing yet decided."""

    state: State
    bar: Bar
    volatility: tf.Tensor  # [B, P]
    traded: tf.Tensor  # [B, 1] bool: the account had a bar, and it was not one that another agent has traded already
    checks: list[Check]


class Stepper:
    """States are flat vectors. Where a check fails, the new one is to be thrown away."""

    def __init__(self, policy: Policy, market: Market, layout: SymbolLayout) -> None:
        self._policy, self._market, self.layout = policy, market, layout
        self._streams = policy.market_streams()
        self._features = {name: x.features for name, x in self._streams.items()} | {VOLATILITY: policy.volatility}
        if isinstance(market.hedge_ratio, str):
            self._features[HEDGE] = Features(market.hedge_ratio, layout.hedge_columns)
        self.opening = self._opening()
        self.packing = Packing(self.opening)
        self.no_report = np.full((3, *layout.accounts.shape), np.nan)

    def step(
        self, state: tf.Tensor, time: tf.Tensor, table: tf.Tensor, in_hours: tf.Tensor, report: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, list[Check]]:
        """The next state, the targets [V], which are NaN during the warm-up, and the checks."""
        before = self.packing.unpack(state)
        seen = self._see(before, time, table, in_hours, report)
        after, check = self._decide(seen)
        warm = after.book.opened & self._any_ready(after.mind) & (time > before.book.time)
        targets = tnp.where(warm, after.book.account.target[:, : after.mind.memory.shape[1]], np.nan)
        return self.packing.pack(after), tf.reshape(targets, [-1]), [*seen.checks, check]

    def warm_up(
        self, state: tf.Tensor, times: tf.Tensor, tables: tf.Tensor, count: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The state after the first `count` rows, with no decisions, and how many came before one that failed."""

        def take(row: tf.Tensor, _: tf.Tensor, state: State) -> tuple[tf.Tensor, tf.Tensor, State]:
            seen = self._see(state, times[row], tables[row], tf.constant(False), tf.constant(self.no_report))
            sound = all_sound(seen.checks)
            return row + tf.cast(sound, tf.int32), sound, seen.state

        start = tf.constant(0), tf.constant(True), self.packing.unpack(state)
        taken, _, after = tf.while_loop(lambda row, sound, _: sound & (row < count), take, start)
        return self.packing.pack(after), taken

    def _opening(self) -> State:
        (count, assets), views = self.layout.accounts.shape, len(self.layout.owners)
        account, memory, last_action = Rollout(self._policy, self._market, episodes=False).new_traders(count, assets)
        never, no = np.array(-np.inf), account.halted
        # Before an asset lists, any positive price will do, since none of it is held.
        book = Book(never, account, account.cash, no, no, account.size + 1, account.size, last_action)
        blank = np.full((len(self.layout.symbols), len(self.layout.columns)), np.nan)
        features = to_numpy({name: layer.initial_state(views) for name, layer in self._features.items()})
        windows = {
            name: np.zeros((views, x.plan.lookback + x.window, len(x.features.channel_names)))
            for name, x in self._streams.items()
        }
        return State(book, Mind(never, blank, blank, np.zeros(views), features, windows, memory))

    def _see(self, state: State, time: tf.Tensor, table: tf.Tensor, in_hours: tf.Tensor, report: tf.Tensor) -> Seen:
        (book, mind), layout = state, self.layout
        given = ~tf.reduce_all(tf.math.is_nan(table), axis=1)
        later = tf.math.is_finite(time) & (time > mind.time)
        checks = [Check(time, later, ["The time is {}, but must be later than the last."])]
        checks += check_bars(layout, table, given)

        present = tf.gather(given, layout.accounts)
        moved = tf.reduce_any(present, axis=1, keepdims=True)
        mind = self._carried(mind, time, table, given)
        begun = tf.reduce_all(tf.gather(~tf.math.is_nan(mind.latest[:, 0]), layout.awaited), axis=1)
        stepping = begun & tf.repeat(moved[:, 0], mind.memory.shape[1])
        mind, channels = self._advanced(mind, stepping)
        checks += [self._check_features(name, values, stepping) for name, values in channels.items()]

        bar = self._bar(book, mind, present, in_hours, channels.get(HEDGE))
        checks += self._check_terms(bar)
        traded = moved & (time > book.time)
        settled = settle_book(self._market, book, bar, report)._replace(close=bar.close, day=book.day + bar.days)
        book = restart(tnp, traded, settled._replace(time=()), book._replace(time=()))
        book = book._replace(time=tf.maximum(time, state.book.time))
        volatility = tf.reshape(tnp.where(stepping, channels[VOLATILITY][:, 0], 0), mind.memory.shape[:2])
        return Seen(State(book, mind), bar, volatility, traded, checks)

    def _carried(self, mind: Mind, time: tf.Tensor, table: tf.Tensor, given: tf.Tensor) -> Mind:
        """As in `carry_forward`, a missing bar is flat at the last close, with no volume."""
        close = mind.latest[:, PRICES.index("close"), None]
        flat = tf.concat([*[close] * len(PRICES), tf.zeros_like(close), mind.latest[:, len(PRICES) + 1 :]], axis=1)
        filled = tnp.where(tf.math.is_nan(table), mind.filled, table)
        return mind._replace(time=time, latest=tnp.where(given[:, None], table, flat), filled=filled)

    def _advanced(self, mind: Mind, stepping: tf.Tensor) -> tuple[Mind, dict[str, tf.Tensor]]:
        """With one more row in the views that are `stepping`, and each layer's channels on it, [V, channels]."""
        cells = tf.concat([tf.reshape(mind.latest, [-1]), mind.time[None]], axis=0)
        channels, states = {}, {}
        for name, layer in self._features.items():
            row = tf.gather(cells, self.layout.cells(layer.columns))[:, None]
            channels[name], states[name] = layer.step(row, mind.features[name])
        windows = {name: tf.concat([x[:, 1:], channels[name]], axis=1) for name, x in mind.windows.items()}
        new, old = (mind.rows + 1, states, windows), (mind.rows, mind.features, mind.windows)
        rows, states, windows = restart(tnp, stepping, new, old)
        return mind._replace(rows=rows, features=states, windows=windows), {k: x[:, 0] for k, x in channels.items()}

    def _bar(self, book: Book, mind: Mind, present: tf.Tensor, in_hours: tf.Tensor, ratio: tf.Tensor | None) -> Bar:
        market, layout, nothing = self._market, self.layout, tf.zeros_like(book.close)

        def column(table: tf.Tensor, name: str) -> tf.Tensor:
            return tf.gather(table[:, layout.columns.index(name)], layout.accounts)

        def term(name: str) -> tf.Tensor:
            if not isinstance(setting := getattr(market, name), Column):
                return nothing + setting
            values = setting.scale * column(mind.latest if name == "funding" else mind.filled, layout.terms[name])
            return tnp.where(tf.math.is_nan(values), 0, values) if name == "funding" else values

        opens, high, low, close = (tnp.where(present, column(mind.latest, name), book.close) for name in PRICES)
        terms = {name: tnp.where(present, term(name), 0) for name in TERMS}
        day = tf.cast(tf.cast(tf.floor(mind.time), tf.int64) // DAY, tf.float64)  # XLA's float division is not exact
        in_hours, hedge = in_hours & self._ready(mind) & (nothing == 0), nothing + 1
        if ratio is not None:
            known = mind.rows[:, None] > self._features[HEDGE].warmup
            in_hours, hedge = in_hours & known, tf.concat([hedge[:, :1], tnp.where(known, -ratio, 0)], axis=1)
        elif market.pair:
            hedge = tf.constant([[1, -float(market.hedge_ratio)]], tf.float64)
        prices = opens, tf.maximum(high, opens), tf.minimum(low, opens), close
        days = tnp.where(present, day - book.day, 0)
        return Bar(*prices, **terms, days=days, hedge=hedge, present=present, in_hours=in_hours)

    def _decide(self, seen: Seen) -> tuple[State, Check]:
        (book, mind), ready = seen.state, self._ready(seen.state.mind)
        market = staked(self._market, book)
        encodings = {
            name: tf.reshape(x.encode_features(mind.windows[name]), [*ready.shape, x.width])
            for name, x in self._streams.items()
        }
        # A window that is not yet full may give NaN, which the policy's own mask would let through.
        sight = Sight({k: tnp.where(ready[..., None], x, 0) for k, x in encodings.items()}, seen.volatility, seen.bar)
        traders = RolloutState(book.account, mind.memory, book.last_action)
        chosen, choice = Rollout(self._policy, market, episodes=False).choose(traders, sight, noise=tf.zeros(1))

        acting = seen.traded & self._any_ready(mind)
        choosing = acting & (book.account.age % market.decide_every == 0)
        _, memory, last_action = restart(tnp, choosing, chosen, traders)
        account = restart(tnp, acting, order(tnp, market, book.account, choice.position, seen.bar), book.account)
        book = book._replace(account=account, opened=book.opened | acting, last_action=last_action)
        value = choice.decision.value
        fault = "The policy's output is {}. Its features are finite, so look at its preprocessor and its encoder."
        check = Check(value, tf.math.is_finite(value) | ~choosing[:, 0], [fault] * len(self.layout.accounts))
        return State(book, mind._replace(memory=memory)), check

    def _ready(self, mind: Mind) -> tf.Tensor:
        return tf.reshape(mind.rows > self._policy.warmup, mind.memory.shape[:2])

    def _any_ready(self, mind: Mind) -> tf.Tensor:
        return tf.reduce_any(self._ready(mind), axis=1, keepdims=True)

    def _check_features(self, name: str, values: tf.Tensor, stepping: tf.Tensor) -> Check:
        bounded = name in self._streams and self._streams[name].preprocessor is None
        sound = abs(values) <= LARGEST_FEATURE if bounded else tf.math.is_finite(values)
        faults = [
            f"The feature {channel!r}{of_symbol(self.layout.symbols[owner])} is {{}}, which a network cannot take. "
            "Mend the bar, or leave it out."
            for owner in self.layout.owners
            for channel in self._features[name].channel_names
        ]
        return Check(values, sound | ~stepping[:, None], faults)

    def _check_terms(self, bar: Bar) -> Iterator[Check]:
        for name in TERMS:
            if getattr(self._market, name):
                sound, rule = is_sound(name, getattr(bar, name), bar.close)
                faults = [f"The {name}{of_symbol(symbol)} is {{}}, but {rule}." for symbol in self.layout.traded]
                yield Check(getattr(bar, name), sound, faults)


def all_sound(checks: Sequence[Check]) -> tf.Tensor:
    return tf.reduce_all(_joined([check.sound for check in checks]))


def first_fault(checks: Sequence[Check]) -> tf.Tensor:
    """As a string. XLA has no strings, so a compiled step asks only `all_sound`."""
    at = tf.argmin(tf.cast(_joined([check.sound for check in checks]), tf.int32))
    halves = tf.constant([fault.rpartition("{}")[::2] for check in checks for fault in check.faults])[at]
    value = _joined([tf.cast(check.values, tf.float64) for check in checks])[at]
    return tf.strings.join([halves[0], tf.strings.as_string(value, precision=12, shortest=True), halves[1]])


def check_bars(layout: SymbolLayout, table: tf.Tensor, given: tf.Tensor) -> Iterator[Check]:
    """The rules of `as_bars`, for the rows of the table that are `given`."""
    columns = dict(zip(layout.columns, tf.unstack(table, axis=1), strict=True))

    def check(name: str, sound: tf.Tensor, rule: str) -> Check:
        faults = [f"The {name}{of_symbol(symbol)} is {{}}, but {rule}." for symbol in layout.symbols]
        return Check(columns[name], sound | ~given, faults)

    for name, values in columns.items():
        if name in PRICES:
            yield check(name, tf.math.is_finite(values) & (values > 0), "a price must be a positive number")
        elif name == "volume":
            yield check(name, tf.math.is_finite(values) & (values >= 0), "a volume must be a number, zero or more")
        else:
            yield check(name, ~tf.math.is_inf(values), "an extra column may hold only numbers and blanks")
    yield check("high", columns["high"] >= columns["low"], "that is below the bar's low")


def _joined(arrays: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(x, [-1]) for x in arrays], axis=0)


class RefusedBar(DataError):
    """The fault is this bar's alone, so the next may well be taken."""


class CompiledStep:
    def __init__(self, policy: Policy, market: Market, traded: tuple[str, ...]) -> None:
        self.layout = SymbolLayout(policy, market, traded)
        self.stepper = stepper = Stepper(policy, market, self.layout)
        self.opening = flat(stepper.opening)
        self.books = Packing(stepper.opening.book)
        given = Packing((self.opening, 0.0, stepper.opening.mind.latest, False, stepper.no_report))

        def step(arguments: tf.Tensor) -> tf.Tensor:  # one vector in and one out: TensorFlow is slow to check each
            state, targets, checks = stepper.step(*given.unpack(arguments))
            return tf.concat([state, targets, tf.cast(all_sound(checks), tf.float64)[None]], axis=0)

        self._step, self._warm_up = _compiled(step), _compiled(stepper.warm_up)

    def step(
        self, state: np.ndarray, time: pd.Timestamp, table: np.ndarray, in_hours: bool, report: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The next state and the targets."""
        found = self._step(np.concatenate([state, time.timestamp(), table, in_hours, report], axis=None)).numpy()
        if not found[-1]:
            raise self._refusal(time, state, table, in_hours, report)
        return found[: len(state)], found[len(state) : -1]

    def warm_up(self, state: np.ndarray, frames: Mapping[int, pd.DataFrame], times: pd.DatetimeIndex) -> np.ndarray:
        for chunk in (times[start : start + CHUNK] for start in range(0, len(times), CHUNK)):
            tables = tables_of(self.layout, frames, chunk)
            padded = [np.resize(x, (CHUNK, *x.shape[1:])) for x in (epoch_seconds(chunk), tables)]
            after, taken = self._warm_up(state, *padded, len(chunk))
            if (row := int(taken)) < len(chunk):
                before = self._warm_up(state, *padded, row)[0].numpy()
                raise self._refusal(chunk[row], before, tables[row], False, self.stepper.no_report)
            state = after.numpy()
        return state

    def _refusal(self, time: pd.Timestamp, state: np.ndarray, *rest: Any) -> RefusedBar:
        """The step again, uncompiled, to learn what failed."""
        *_, checks = self.stepper.step(*map(tf.constant, (state, np.float64(time.timestamp()), *rest)))
        return RefusedBar(f"The bar at {time.isoformat()} is refused. {first_fault(checks).numpy().decode()}")


compiled_step_for = functools.lru_cache(maxsize=8)(CompiledStep)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """With XLA, unless a user's layer turns out to be beyond it. Training never compiles those in the features."""
    compiled = Compiled(function, xla=True)

    def call(*arguments: Any) -> Any:
        nonlocal compiled
        try:
            return compiled(*arguments)
        except tf.errors.InvalidArgumentError:
            compiled = Compiled(function, xla=False)
            return compiled(*arguments)

    return call
