"""The live step as a SavedModel, which needs only TensorFlow."""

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
from btprep.strategies.strategy import Strategy

FORMAT = 2
CALENDAR = 0.0, 4_102_444_800.0  # 1970 to 2100: a graph knows no time zones, so the hours of these years are listed
SIGNATURES = "initial_state", "begin", "warm_up", "step", "step_real", "confirm"
EXPORT = FileKind(
    "an earlier export",
    lambda path: b"step_real" in (path / "saved_model.pb").read_bytes(),
    {"saved_model.pb", "fingerprint.pb", "variables", "assets"},
)

Outputs = dict[str, tf.Tensor]


def export(
    strategy: Strategy,
    market: Market,
    schema: DataSchema | None,
    path: Path,
    symbols: Sequence[str] | None,
    overwrite: bool | None = None,
) -> None:
    """Write the SavedModel to the folder `path`, in place of any earlier export."""
    if schema is None and market.hours:
        raise RunError("Trading hours depend on the size of the bars, but the agent has met none. Backtest it first.")
    schema = schema or DataSchema(bar_seconds=0, zoned=False, absent=())
    require_replaceable(path, EXPORT, overwrite=overwrite)
    model = Exported(strategy, market, schema, _symbols(strategy, market, schema, symbols))
    signatures = {name: getattr(model, name) for name in SIGNATURES}
    signatures[tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY] = model.step
    try:
        with replacing(path, EXPORT, overwrite=overwrite) as draft:
            tf.saved_model.save(model, str(draft), signatures)
    except tf.errors.OpError as error:
        raise RunError(f"Cannot write {path}: {error}. Choose another place, or make room.") from error


class Exported(tf.Module):
    """The module that is saved. It has only functions and variables, so it needs no class of btprep's or the user's."""

    def __init__(self, strategy: Strategy, market: Market, schema: DataSchema, traded: Sequence[str]) -> None:
        super().__init__()
        graph = LiveStep(strategy, market, traded)
        layout, ahead = graph.layout, MOST_AHEAD + FURTHEST_ZONE * (not schema.zoned)
        spans = hours.holding_spans(market.hours, *CALENDAR, schema.bar_seconds) if market.hours else None
        self.weights = [variable.value for layer in strategy.layers for variable in layer.variables]
        self.format = tf.Variable(FORMAT, trainable=False)
        columns = list(dict.fromkeys([*layout.columns, *schema.bookkeeping]))
        optional = [name for name in layout.fields if name not in columns]
        self.symbols, self.columns, self.optional_columns = (
            tf.Variable(names, dtype=tf.string, trainable=False) for names in (layout.symbols, columns, optional)
        )

        def as_table(bars: tf.Tensor) -> tf.Tensor:
            """Put the columns in the order of the layout, with blanks for the optional ones that were left off."""
            lacking, leading = len(layout.fields) - tf.shape(bars)[-1], [[0, 0]] * (len(bars.shape) - 1)
            sound = (lacking >= 0) & (lacking <= len(layout.fields) - len(layout.columns))
            lacking = _provided(sound, [f"The bars must have the columns {', '.join(layout.columns)}."], lacking)
            bars = tf.pad(bars, [*leading, [0, lacking]], constant_values=np.nan)
            return tf.gather(bars, list(map([*columns, *optional].index, layout.fields)), axis=-1)

        table = len(layout.symbols), None
        time, bars, state = _spec("time"), _spec("bars", *table), _spec("state", graph.states.size)
        assets, accounts = len(layout.traded), len(layout.accounts)

        @tf.function(input_signature=[time, bars, state, _spec("report", *layout.no_report.shape)], autograph=False)
        def advance(time: tf.Tensor, bars: tf.Tensor, state: tf.Tensor, report: tf.Tensor) -> Outputs:
            in_hours, on_calendar = _in_hours(spans, time)
            stepped, checks = graph(LiveInputs(state, time, as_table(bars), in_hours, report))
            checks = [*checks, on_calendar, Check(time, _has_a_bar(bars), ["Every value at the time {} is NaN."])]
            checks += [Check(time, time <= tf.timestamp() + ahead, ["The time is {}, which is in the future."])]
            live, doubts, *_ = graph.states.unpack(stepped.state)
            shown = positions(tnp, live, doubts) | {"equity": live.account.equity, "doubted": doubts.reason}
            shown |= {
                "halted": tf.cast(live.account.halted, tf.float64),
                "target": stepped.targets,
                "state": stepped.state,
            }
            shown |= resting_levels(tnp, market, live, doubts) if rests_orders(market) else {}
            outputs = {name: tf.reshape(x, [-1]) for name, x in shown.items()}
            return _provided(all_sound(checks), ["The bar is refused.", first_fault(checks)], outputs)

        def initial_state() -> Outputs:
            return {"state": tf.constant(graph.states.pack(graph.initial_state))}

        def warm_up(time: tf.Tensor, bars: tf.Tensor, state: tf.Tensor) -> Outputs:
            usable = _has_a_bar(bars) & ~(time > tf.timestamp() + ahead)
            with_bars = tf.reduce_sum(tf.math.cumprod(tf.cast(usable, tf.int32)))
            state, taken = graph.warm_up(state, time, as_table(bars), with_bars)
            message = ["The history is refused. Give step its faulty row to learn why. That row is", taken]
            return _provided(tf.equal(taken, tf.maximum(tf.size(time), tf.shape(bars)[0])), message, {"state": state})

        def begin(time: tf.Tensor, bars: tf.Tensor) -> Outputs:
            """For TensorFlow Serving, whose REST interface cannot call a signature that has no input."""
            return warm_up(time, bars, initial_state()["state"])

        def step(time: tf.Tensor, bars: tf.Tensor, state: tf.Tensor) -> Outputs:
            return advance(time, bars, state, layout.no_report)

        def step_real(
            time: tf.Tensor, bars: tf.Tensor, state: tf.Tensor, units: tf.Tensor, equity: tf.Tensor, entry: tf.Tensor
        ) -> Outputs:
            report = [tf.reshape(x, [accounts, -1]) + np.zeros(layout.accounts.shape) for x in (units, equity, entry)]
            finite = tf.reduce_all(tf.math.is_finite(report[:2]) & ~tf.math.is_inf(report[2]))
            known = tf.reduce_all((report[1] != 0) | graph.states.unpack(state).live.report.halted)
            outputs = _provided(known, [NO_EQUITY], advance(time, bars, state, tf.stack(report)))
            return _provided(finite, ["The units, equity and entry must be finite."], outputs)

        def confirm(state: tf.Tensor) -> Outputs:
            """Return the state in which the next bars are believed, whatever their prices."""
            before = graph.states.unpack(state)
            doubts = before.doubts._replace(confirmed=tf.ones_like(before.doubts.confirmed))
            return {"state": graph.states.pack(before._replace(doubts=doubts))}

        real = _spec("units", assets), _spec("equity", accounts), _spec("entry", assets)
        history = _spec("time", None), _spec("bars", None, *table)
        for function, specs in {
            initial_state: [],
            begin: [*history],
            warm_up: [*history, state],
            step: [time, bars, state],
            step_real: [time, bars, state, *real],
            confirm: [state],
        }.items():
            setattr(self, function.__name__, tf.function(function, input_signature=specs, autograph=False))


def _symbols(strategy: Strategy, market: Market, schema: DataSchema, asked: Sequence[str] | None) -> tuple[str, ...]:
    """The symbols to export for: by default those of training, or any one if each is traded alone."""
    alone = not (asked or market.one_account or any("." in name for name in strategy.columns))
    return symbols_to_trade(market, asked, ONE_INSTRUMENT if alone else schema.named_symbols)


def _in_hours(spans: tuple[np.ndarray, ...] | None, time: tf.Tensor) -> tuple[tf.Tensor, Check]:
    """`hours.may_hold`, and whether the table reaches that time."""
    known = (time >= CALENDAR[0]) & (time < CALENDAR[1]) | (spans is None)
    check = Check(time, known, ["The time is {}, but must be in epoch seconds, from 1970 to 2100."])
    if spans is None:
        return tf.constant(True), check
    opening, until = spans
    return time < tf.gather(until, tf.searchsorted(opening, time[None], side="right")[0] - 1), check


def _has_a_bar(bars: tf.Tensor) -> tf.Tensor:
    return ~tf.reduce_all(tf.math.is_nan(bars), axis=[-2, -1])


def _provided(sound: tf.Tensor, message: list, outputs: Any) -> Any:
    with tf.control_dependencies([tf.debugging.Assert(sound, message)]):
        return tf.nest.map_structure(tf.identity, outputs)


def _spec(name: str, *shape: int | None) -> tf.TensorSpec:
    return tf.TensorSpec(shape, tf.float64, name)
