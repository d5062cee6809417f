"""The check that an ONNX export makes of itself: ONNX Runtime and TensorFlow must agree on some bars.

At each bar both start from the same state, so a difference in rounding cannot grow from one bar to the next.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import tensorflow as tf

from btprep._runtime.compiling import CPU
from btprep.data.calendar import DAY, epoch_seconds
from btprep.data.instruments import Bars, all_times, as_instruments, by_symbol, is_lone
from btprep.errors import RunError
from btprep.live.export import PortableStep
from btprep.live.onnx.file import Mode
from btprep.live.onnx.model import open_session
from btprep.live.symbols import SymbolLayout, tables_of
from btprep.market import hours

DECISIONS = 160  # bars that are compared after the warm-up
REPORTED = range(80, 100)  # the decisions that come with a real account
START = 1_609_718_400.0  # a Monday, in epoch seconds
TOLERANCE, FLOAT32_TOLERANCE = 1e-8, 1e-4  # as fractions of a value's greatest size
NEAR_TIES = 3  # bars on which float32 rounding may tip one choice the other way
BEFORE_ORDERS = "target", "equity", "held", "features"  # outputs that no rounding to whole lots can change

Arrays = dict[str, np.ndarray]


class Series(NamedTuple):
    """Bars to check on."""

    times: np.ndarray  # [N] in epoch seconds
    tables: np.ndarray  # [N, I, F] as `SymbolLayout` has them


class SelfCheck:
    """Compares a converted step with the traced `function`, on the user's `bars` or else on made-up ones."""

    def __init__(
        self, step: PortableStep, function: Any, defaults: Arrays, faults: Sequence[str], bars: Bars | None
    ) -> None:
        self._step, self._function, self._defaults, self._faults = step, function, defaults, faults
        self._warmup = step.graph.requirements.warmup
        self._given = None if bars is None else _series_of(step.layout, bars, self._warmup + DECISIONS)
        self._float32 = _outputs_through_float32(function)

    def run(self, model: bytes, suspects: Sequence[str]) -> None:
        """Raise a RunError unless they agree. `suspects` are the names of the user's own layers."""
        plain, optimised = open_session(model), open_session(model, optimised=True)
        for series in [self._given] if self._given else self._made_up():
            feeds = list(self._feeds(plain, series))
            with tf.device(CPU):
                expected = _stacked([self._function(*map(tf.constant, feed.values())) for feed in feeds])
            for session in (plain, optimised):  # a trader runs the first, and other programs the second
                if difference := self._difference(_stacked([_run(session, feed) for feed in feeds]), expected):
                    whose = f" Look first at your own {', '.join(suspects)}." if suspects else ""
                    raise RunError(
                        f"Nothing was written, because ONNX Runtime and TensorFlow differ: {difference}.{whose} A "
                        "SavedModel, which is exported to a folder, needs no conversion."
                    )
            if np.isfinite(expected["target"]).any(axis=1).mean() > 0.5:
                return
        at = int(np.bincount(codes := expected["fault"][:, 0].astype(int)).argmax())  # the commonest
        fault = self._faults[at].replace("{}", f"{expected['fault_value'][codes == at][0, 0]:g}")
        raise RunError(
            f"Nothing was written, because the export could not be checked: the agent made too few decisions on "
            f"{'those' if self._given else 'made-up'} bars. {fault} Give {self._warmup + DECISIONS:,} or more "
            "real bars as check_on (--check-on)."
        )

    def _feeds(self, session: Any, series: Series) -> Iterator[Arrays]:
        """Run ONNX Runtime along the bars, and yield the inputs of each step that is to be compared."""
        step, fields = self._step, self._step.layout.fields
        own, optional = (list(map(fields.index, names)) for names in (step.columns, step.optional_columns))
        out = {"next_state": np.zeros_like(step.states.initial)}
        for row, (time, table) in enumerate(zip(*series, strict=True), -self._warmup):
            feed = {"time": np.array(time), "bars": table[:, own], "state": out["next_state"]} | self._defaults
            feed |= {"optional_bars": table[:, optional], "mode": np.array([Mode.WARM_UP * (row < -2)], float)}
            if row in REPORTED:
                feed |= {"real_units": out["wanted"], "real_equity": out["equity"]}
            if row >= -4 or row == -self._warmup:
                yield feed
            if row == 0:  # bars to doubt and to refuse
                yield from (feed | {"bars": feed["bars"] * factor} for factor in (3, -1, np.nan))
            out = _run(session, feed)

    def _difference(self, found: Arrays, expected: Arrays) -> str | None:
        """Describe the first output in which the two versions differ, if there is one."""
        same_choice: Any = np.isclose(found["target"], expected["target"], 1e-12, 0, equal_nan=True).all(axis=1)
        for name in sorted(expected, key=lambda name: (name != "features", name != "fault", name != "target")):
            ours, theirs = found[name], expected[name]
            size = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max(axis=0)
            rough = name in self._float32 and name != "fault"
            tolerance = (FLOAT32_TOLERANCE if rough else TOLERANCE) * (size + 0.1)
            differs = ~np.isclose(ours, theirs, 0, tolerance, equal_nan=True)
            # A target that differs by rounding alone may still come to another number of lots.
            differs &= same_choice[:, None] | (self._memory() if name == "next_state" else name in BEFORE_ORDERS)
            if (counts := differs.sum(axis=0)).max() > NEAR_TIES * rough:
                at = differs[:, counts.argmax()].argmax(), counts.argmax()
                names = self._step.graph.watched_names
                what = f"the feature {names[at[1] % len(names)]!r}" if name == "features" else f"the output {name}"
                return f"{what} is {ours[at]:.9g} and not {theirs[at]:.9g}, on {counts.max()} of {len(ours)} bars"
        return None

    def _memory(self) -> np.ndarray:
        """Mark what the features and any network remember, in a packed state."""
        state = self._step.states.unpack(self._step.states.initial)
        marks = optree.tree_map(lambda x: np.full(x.shape, x.dtype == np.float32), state)
        features = optree.tree_map(np.ones_like, marks.features)
        return self._step.states.pack(marks._replace(features=features)) > 0

    def _made_up(self) -> Iterator[Series]:
        """Yield random walks, each with another guess at the size of the bars and of the user's own columns."""
        step, rows = self._step, np.arange(-self._warmup, DECISIONS)
        for scale, days in [(1.0, 1), (0.01, 7), (1000.0, 1)]:
            size, start = step.schema.bar_seconds or days * DAY, START
            if step.market.hours:
                opening = hours.holding_spans(step.market.hours, start, start, size)[0]
                start = opening[opening >= start].min(initial=start + 7 * DAY)
            yield Series(start + size * rows, _random_tables(step.layout, len(rows), scale))


def _outputs_through_float32(function: Any) -> set[str]:
    """Name the outputs of a traced function that depend on any float32 value, as a network's do."""
    rounded: set[tf.Operation] = set()
    for operation in function.graph.get_operations():
        if any(x.dtype in (tf.float32, tf.float16) or x.op in rounded for x in operation.inputs):
            rounded.add(operation)
    outputs = zip(sorted(function.structured_outputs), function.outputs, strict=True)
    return {name for name, x in outputs if x.op in rounded}


def _series_of(layout: SymbolLayout, bars: Bars, count: int) -> Series:
    """Lay out the last `count` times of a user's bars. A file for any one instrument is checked on the longest."""
    instruments = as_instruments(bars)
    if is_lone(layout.traded):
        instruments = by_symbol(max(instruments.values(), key=len))
    frames = layout.for_trader(named=True, removed=()).place(instruments)
    times = all_times(frames.values())[-count:] if frames else ()
    if len(times) < count:
        raise RunError(f"The export needs {count:,} bars to check on, but was given {len(times):,}. Give more.")
    return Series(epoch_seconds(times), tables_of(layout, frames, times))


def _random_tables(layout: SymbolLayout, count: int, scale: float) -> np.ndarray:
    """Make up [N, I, F] bars. A column that btprep does not know gets a few whole multiples of `scale`."""
    rng, shape = np.random.default_rng(0), (count, len(layout.symbols))
    close = 100 * np.exp(np.cumsum(rng.normal(0, 0.01, shape), axis=0))
    open_, wicks = close * np.exp(rng.normal(0, 0.01, shape)), 1 + rng.uniform(0, 0.005, (2, *shape))
    columns = {name: scale * rng.integers(1, 4, shape) for name in layout.columns}
    columns |= {name: rng.uniform(0.001, 0.002, shape) for name in layout.terms.values()}
    known = {"raw_close": close, "adj_close": close, "ask": close + 0.01, "spread": 0.01, "contract": 1.0}
    known |= {"dividend": 0.0, "split": 0.0, "delisting_return": np.nan}
    columns |= {name: x for name, x in known.items() if name in columns}
    columns |= {"open": open_, "close": close, "volume": rng.uniform(1e3, 1e4, shape).round()}
    columns |= {"high": np.maximum(open_, close) * wicks[0], "low": np.minimum(open_, close) / wicks[1]}
    tables = np.stack([np.broadcast_to(columns.get(name, np.nan), shape) for name in layout.fields], axis=2)
    tables[-10, 1::2] = np.nan  # some symbols miss a bar
    return tables


def _run(session: Any, feed: Arrays) -> Arrays:
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, feed), strict=True))


def _stacked(outputs: Sequence[Mapping[str, Any]]) -> Arrays:
    """Join the outputs of N steps, each as [N, size]."""
    return {name: np.array([np.ravel(x[name]) for x in outputs]) for name in outputs[0]}
