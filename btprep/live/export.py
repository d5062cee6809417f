"""Writes the live step as a SavedModel, which needs only TensorFlow. An ONNX file holds the same `PortableStep`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.files import FileKind, replacing, require_replaceable
from btprep.data.instruments import ONE_INSTRUMENT
from btprep.data.schema import DataSchema
from btprep.errors import RunError
from btprep.live.feed import FURTHEST_ZONE, MOST_AHEAD
from btprep.live.graph import Check, LiveStep, all_sound, first_fault
from btprep.live.inputs import NO_EQUITY
from btprep.live.levels import positions, resting_levels
from btprep.live.model import LiveInputs
from btprep.live.symbols import symbols_to_trade
from btprep.market import Market, hours
from btprep.market.state import rests_orders
from btprep.strategies.strategy import StrategyProtocol

FORMAT = 2
CALENDAR = 0.0, 4_102_444_800.0  # 1970 to 2100: a graph knows no time zones, so the hours of these years are listed
SIGNATURES = "initial_state", "begin", "warm_up", "step", "step_real", "confirm"
EXPORT = FileKind(
    "an earlier export",
    lambda path: b"step_real" in (path / "saved_model.pb").read_bytes(),
    {"saved_model.pb", "fingerprint.pb", "variables", "assets"},
)
NO_BAR = "Every value at the time {} is NaN."

Outputs = dict[str, tf.Tensor]


def export(
    strategy: StrategyProtocol,
    market: Market,
    schema: DataSchema | None,
    path: Path,
    symbols: Sequence[str] | None,
    overwrite: bool | None = None,
) -> None:
    """Write the SavedModel to the folder `path`, in place of any earlier export."""
    require_replaceable(path, EXPORT, overwrite=overwrite)
    model = Exported(strategy, PortableStep(strategy, market, schema, symbols))
    signatures = {name: getattr(model, name) for name in SIGNATURES}
    signatures[tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY] = model.step
    try:
        with replacing(path, EXPORT, overwrite=overwrite) as draft:
            tf.saved_model.save(model, str(draft), signatures)
    except tf.errors.OpError as error:
        raise RunError(f"Cannot write {path}: {error}. Choose another place, or make room.") from error


class PortableStep:
    """The live step as an export has it: with the columns in a user's order, and the checks that a trader makes."""

    def __init__(
        self, strategy: StrategyProtocol, market: Market, schema: DataSchema | None, symbols: Sequence[str] | None
    ) -> None:
        if schema is None and market.hours:
            raise RunError(
                "Trading hours depend on the size of the bars, but the agent has met none. Backtest it first."
            )
        self.market, self.schema = market, schema or DataSchema(bar_seconds=0, zoned=False, absent=())
        self.graph = LiveStep(strategy, market, _symbols(strategy, market, self.schema, symbols))
        self.layout, self.states = self.graph.layout, self.graph.states
        self.columns = list(dict.fromkeys([*self.layout.columns, *self.schema.bookkeeping]))
        self.optional_columns = [name for name in self.layout.fields if name not in self.columns]
        self._spans = hours.holding_spans(market.hours, *CALENDAR, self.schema.bar_seconds) if market.hours else None

    def as_table(self, bars: tf.Tensor) -> tf.Tensor:
        """Put the `columns` and then the `optional_columns` in the order of the layout's fields."""
        return tf.gather(bars, list(map([*self.columns, *self.optional_columns].index, self.layout.fields)), axis=-1)

    def in_hours(self, time: tf.Tensor) -> tuple[tf.Tensor, Check]:
        """Look `hours.may_hold` up in a table, and check that the table reaches that time."""
        known = (time >= CALENDAR[0]) & (time < CALENDAR[1]) | (self._spans is None)
        check = Check(time, known, ["The time is {}, but must be in epoch seconds, from 1970 to 2100."])
        if self._spans is None:
            return tf.constant(True), check
        opening, until = self._spans
        return time < tf.gather(until, tf.searchsorted(opening, time[None], side="right")[0] - 1), check

    def report(self, units: tf.Tensor, equity: tf.Tensor, entry: tf.Tensor) -> tf.Tensor:
        """Lay a real account out as `LiveInputs.report`."""
        shape = self.layout.accounts.shape
        return tf.stack([tf.reshape(x, [shape[0], -1]) + np.zeros(shape) for x in (units, equity, entry)])

    def report_checks(self, report: tf.Tensor, state: tf.Tensor, given: tf.Tensor) -> list[Check]:
        """Check the accounts that are `given`, [B, 1]."""
        units, equity, entry = tf.unstack(report)
        answered = (equity != 0) | self.states.unpack(state).live.report.halted
        cases = [
            (units, tf.math.is_finite(units), "The units are {}, but must be finite."),
            (equity, tf.math.is_finite(equity), "The equity is {}, but must be finite."),
            (entry, ~tf.math.is_inf(entry), "The entry is {}, but must be finite, or NaN if it is not known."),
            (equity, answered, NO_EQUITY.replace("0", "{}", 1)),
        ]
        return [Check(values, sound | ~given, [fault] * self.layout.accounts.size) for values, sound, fault in cases]

    def confirm(self, state: tf.Tensor, where: tf.Tensor | bool = True) -> tf.Tensor:
        """Return the state in which the next bars are believed, whatever their prices."""
        before = self.states.unpack(state)
        doubts = before.doubts._replace(confirmed=before.doubts.confirmed | where)
        return self.states.pack(before._replace(doubts=doubts))

    def shown(self, state: tf.Tensor, targets: tf.Tensor) -> Outputs:
        """Return what a user is told after a step, as vectors."""
        live, doubts, *_ = self.states.unpack(state)
        shown = {"target": targets} | positions(tnp, live, doubts) | {"equity": live.account.equity}
        shown |= {"halted": tf.cast(live.account.halted, tf.float64), "doubted": doubts.reason}
        shown |= resting_levels(tnp, self.market, live, doubts) if rests_orders(self.market) else {}
        return {name: tf.reshape(x, [-1]) for name, x in shown.items()}


class Exported(tf.Module):
    """The module that is saved. It has only functions and variables, so it needs no class of btprep's or the user's."""

    def __init__(self, strategy: StrategyProtocol, portable: PortableStep) -> None:
        super().__init__()
        graph, layout = portable.graph, portable.layout
        ahead = MOST_AHEAD + FURTHEST_ZONE * (not portable.schema.zoned)
        self.weights = [variable.value for layer in strategy.layers for variable in layer.variables]
        self.format = tf.Variable(FORMAT, trainable=False)
        self.symbols, self.columns, self.optional_columns = (
            tf.Variable(names, dtype=tf.string, trainable=False)
            for names in (layout.symbols, portable.columns, portable.optional_columns)
        )

        def as_table(bars: tf.Tensor) -> tf.Tensor:
            """Put the columns in the order of the layout, with blanks for the optional ones that were left off."""
            lacking, leading = len(layout.fields) - tf.shape(bars)[-1], [[0, 0]] * (len(bars.shape) - 1)
            sound = (lacking >= 0) & (lacking <= len(layout.fields) - len(layout.columns))
            lacking = _guarded(sound, [f"The bars must have the columns {', '.join(layout.columns)}."], lacking)
            return portable.as_table(tf.pad(bars, [*leading, [0, lacking]], constant_values=np.nan))

        table = len(layout.symbols), None
        time, bars, state = spec("time"), spec("bars", *table), spec("state", len(graph.states.initial))
        assets, accounts = len(layout.traded), len(layout.accounts)

        @tf.function(input_signature=[time, bars, state, spec("report", *layout.no_report.shape)], autograph=False)
        def advance(time: tf.Tensor, bars: tf.Tensor, state: tf.Tensor, report: tf.Tensor) -> Outputs:
            in_hours, on_calendar = portable.in_hours(time)
            stepped, checks = graph(LiveInputs(state, time, as_table(bars), in_hours, report))
            checks = [*checks, on_calendar, Check(time, has_a_bar(bars), [NO_BAR])]
            checks += [Check(time, time <= tf.timestamp() + ahead, ["The time is {}, which is in the future."])]
            outputs = portable.shown(stepped.state, stepped.targets) | {"state": stepped.state}
            return _guarded(all_sound(checks), ["The bar is refused.", first_fault(checks)], outputs)

        def initial_state() -> Outputs:
            return {"state": tf.constant(graph.states.initial)}

        def warm_up(time: tf.Tensor, bars: tf.Tensor, state: tf.Tensor) -> Outputs:
            usable = has_a_bar(bars) & ~(time > tf.timestamp() + ahead)
            with_bars = tf.reduce_sum(tf.math.cumprod(tf.cast(usable, tf.int32)))
            state, taken = graph.warm_up(state, time, as_table(bars), with_bars)
            message = ["The history is refused. Give step its faulty row to learn why. That row is", taken]
            return _guarded(tf.equal(taken, tf.maximum(tf.size(time), tf.shape(bars)[0])), message, {"state": state})

        def begin(time: tf.Tensor, bars: tf.Tensor) -> Outputs:
            """For TensorFlow Serving, whose REST interface cannot call a signature that has no input."""
            return warm_up(time, bars, initial_state()["state"])

        def step(time: tf.Tensor, bars: tf.Tensor, state: tf.Tensor) -> Outputs:
            return advance(time, bars, state, layout.no_report)

        def step_real(
            time: tf.Tensor, bars: tf.Tensor, state: tf.Tensor, units: tf.Tensor, equity: tf.Tensor, entry: tf.Tensor
        ) -> Outputs:
            report = portable.report(units, equity, entry)
            checks = portable.report_checks(report, state, tf.constant(True))
            return _guarded(all_sound(checks), [first_fault(checks)], advance(time, bars, state, report))

        def confirm(state: tf.Tensor) -> Outputs:
            return {"state": portable.confirm(state)}

        real = spec("units", assets), spec("equity", accounts), spec("entry", assets)
        history = spec("time", None), spec("bars", None, *table)
        for function, specs in {
            initial_state: [],
            begin: [*history],
            warm_up: [*history, state],
            step: [time, bars, state],
            step_real: [time, bars, state, *real],
            confirm: [state],
        }.items():
            setattr(self, function.__name__, tf.function(function, input_signature=specs, autograph=False))


def _symbols(
    strategy: StrategyProtocol, market: Market, schema: DataSchema, asked: Sequence[str] | None
) -> tuple[str, ...]:
    """Choose the symbols to export for: by default those of training, or any one if nothing tells them apart."""
    by_symbol = any(isinstance(term.given, dict) for term in market.terms.values())
    by_symbol |= any(each.symbols or each.features.cross_sectional for each in strategy.inputs.values())
    alone = not (asked or market.one_account or by_symbol or any("." in name for name in strategy.columns))
    return symbols_to_trade(market, asked, ONE_INSTRUMENT if alone else schema.named_symbols)


def has_a_bar(bars: tf.Tensor) -> tf.Tensor:
    return ~tf.reduce_all(tf.math.is_nan(bars), axis=[-2, -1])


def _guarded(sound: tf.Tensor, message: list, outputs: Any) -> Any:
    """Return the outputs behind an assertion, which fails with this message unless all is `sound`."""
    with tf.control_dependencies([tf.debugging.Assert(sound, message)]):
        return tf.nest.map_structure(tf.identity, outputs)


def spec(name: str, *shape: int | None) -> tf.TensorSpec:
    return tf.TensorSpec(shape, tf.float64, name)
