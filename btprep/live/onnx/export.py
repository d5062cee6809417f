"""Writes the live step as an ONNX file, with what a trader needs in its metadata."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import CPU
from btprep._runtime.files import replacing
from btprep._runtime.internals import layers_in
from btprep._runtime.onnx_converting import Unconvertible, to_onnx
from btprep._version import __version__
from btprep.data.instruments import Bars
from btprep.data.schema import DataSchema
from btprep.errors import ConfigError
from btprep.live.export import NO_BAR, Outputs, PortableStep, has_a_bar, spec
from btprep.live.graph import Check, all_sound, fault_texts, first_failure
from btprep.live.model import LiveInputs
from btprep.live.onnx.checking import SelfCheck
from btprep.live.onnx.file import (
    FORMAT,
    FORMAT_KEY,
    MANIFEST_KEY,
    ONNX_EXPORT,
    Manifest,
    Mode,
    SavedLayout,
    with_checksum,
)
from btprep.live.step import identity
from btprep.market import Market
from btprep.strategies.strategy import StrategyProtocol


class OnnxExport:
    """One strategy's step on one set of symbols, traced with the inputs and outputs of the ONNX file."""

    def __init__(
        self, strategy: StrategyProtocol, market: Market, schema: DataSchema | None, symbols: Sequence[str] | None
    ) -> None:
        self._strategy, self._market, self._schema = strategy, market, schema
        asked = (market.symbols or None) if symbols is None else symbols
        self._portable = portable = PortableStep(strategy, market, schema, asked)
        rows, assets = len(portable.layout.symbols), len(portable.layout.traded)
        self._defaults = {
            "mode": np.array([Mode.DECIDE], float),
            "optional_bars": np.full((rows, len(portable.optional_columns)), np.nan),
            "real_units": np.full(assets, np.nan),
            "real_equity": np.full(len(portable.layout.accounts), np.nan),
            "real_entry": np.full(assets, np.nan),
        }
        specs = [spec("time"), spec("bars", rows, len(portable.columns)), spec("state", len(portable.states.initial))]
        specs += [spec(name, *x.shape) for name, x in self._defaults.items()]
        self._faults: list[str] = []  # known once the step is traced
        with tf.device(CPU):
            self._function = tf.function(self._step, autograph=False).get_concrete_function(*specs)

    def write(
        self, path: Path, overwrite: bool | None, check_on: Bars | None, all_inputs: bool, reading: Mapping[str, Any]
    ) -> None:
        """Convert the step, check the result against TensorFlow's, and only then write it."""
        check = SelfCheck(self._portable, self._function, self._defaults, self._faults, check_on)
        try:
            model = to_onnx(self._function, {} if all_inputs else self._defaults)
        except Unconvertible as error:
            raise ConfigError(self._explain(error)) from error
        model.producer_name, model.producer_version = "btprep", __version__
        onnx.helper.set_model_props(model, self._metadata(reading))
        content = with_checksum(model.SerializeToString())
        check.run(content, suspects=sorted({type(x).__name__ for x in self._parts() if _is_users(x)}))
        with replacing(path, ONNX_EXPORT, overwrite=overwrite) as draft:
            draft.write_bytes(content)

    def _step(
        self,
        time: tf.Tensor,
        bars: tf.Tensor,
        state: tf.Tensor,
        mode: tf.Tensor,
        optional_bars: tf.Tensor,
        *account: tf.Tensor,
    ) -> Outputs:
        """Take one step. ONNX can raise no error, so a refused bar gives a `fault` and an unchanged state."""
        portable, mode = self._portable, mode[0]
        before = tf.where(tf.reduce_all(state == 0), portable.states.initial, state)
        history, (in_hours, on_calendar) = mode == Mode.WARM_UP.value, portable.in_hours(time)
        report = tnp.where(history, np.nan, portable.report(*account))
        table = portable.as_table(tf.concat([bars, optional_bars], axis=1))
        confirmed = portable.confirm(before, mode == Mode.CONFIRM.value)
        stepped, checks = portable.graph(LiveInputs(confirmed, time, table, in_hours & ~history, report, history))

        reported = tf.reduce_any(~tf.math.is_nan(report[:2]), axis=[0, 2])[:, None]
        checks = [
            Check(mode, tf.reduce_any(mode == np.array(list(Mode), float)), ["The mode is {}, but must be 0, 1 or 2."]),
            *portable.report_checks(report, before, reported),
            *checks,
            on_calendar,
            Check(time, has_a_bar(bars) | (mode == Mode.NO_BAR.value), [NO_BAR]),
        ]
        self._faults[:] = ["", *fault_texts(checks)]
        sound, (at, value) = all_sound(checks), first_failure(checks)
        outputs = portable.shown(tf.where(sound, stepped.state, before), tnp.where(sound, stepped.targets, np.nan))
        outputs |= {
            "order": tnp.where(sound, outputs["order"], 0),
            "next_state": tf.where(sound, stepped.state, state),
            "fault": tnp.where(sound, 0, tf.cast(at + 1, tf.float64))[None],
            "fault_value": tnp.where(sound, 0, value)[None],
        }
        return outputs | ({"features": stepped.watched} if portable.graph.watched_names else {})

    def _metadata(self, reading: Mapping[str, Any]) -> dict[str, str]:
        portable = self._portable
        manifest = Manifest(
            identity=identity(self._strategy, self._market),
            market=self._market.model_dump(mode="json"),
            bars=self._schema,
            requirements=portable.graph.requirements,
            traded=portable.layout.traded,
            state=SavedLayout.of(portable.states),
            reading=reading,
        )
        entries = {
            "symbols": portable.layout.symbols,
            "columns": portable.columns,
            "optional_columns": portable.optional_columns,
            "features": portable.graph.watched_names,
            "faults": self._faults,
            "state_size": len(portable.states.initial),
            "warmup": self._strategy.warmup,
            FORMAT_KEY: FORMAT,
            MANIFEST_KEY: manifest.model_dump(mode="json"),
        }
        return {key: json.dumps(value) for key, value in entries.items()}

    def _parts(self) -> list[Any]:
        """List the layers, costs and sizers whose code is in the graph."""
        layers = [x for layer in self._strategy.layers for x in layers_in(layer)]
        return [*layers, *self._market.costs, *self._market.sizing]

    def _explain(self, error: Unconvertible) -> str:
        """Name the operation that cannot be converted, and the innermost layer whose code made it."""
        way_out = "Write it with simpler operations, or export a SavedModel, to a folder."
        if error.operation is None:
            return f"The agent cannot be converted to ONNX: {str(error)[:300]}. {way_out}"
        parts, frames = self._parts(), list(error.operation.traceback)[::-1]
        for candidates in (list(filter(_is_users, parts)), parts):
            owners = {(x.co_filename, line): part for part in candidates for x in _code_of(part) for line in _lines(x)}
            if frame := next((x for x in frames if (x.filename, x.lineno) in owners), None):
                part = owners[frame.filename, frame.lineno]
                return (
                    f"The {'layer' if isinstance(part, keras.Layer) else 'part'} {type(part).__name__} cannot be "
                    f"converted to ONNX. It uses the operation {_described(error.operation)} ({frame.filename}, line "
                    f"{frame.lineno}), for which there is no ONNX form that runs. {way_out}"
                )
        return f"The operation {_described(error.operation)} has no ONNX form that runs. {way_out}"


def _is_users(part: Any) -> bool:
    package = type(part).__module__.partition(".")[0]
    return package not in ("btprep", "keras", "networks") or isinstance(part, keras.layers.Lambda)


def _code_of(part: Any) -> Iterator[CodeType]:
    """Yield the code of the methods that a part has beyond those of any Keras layer, and of a Lambda's function."""
    classes = [kind for kind in type(part).__mro__ if kind not in keras.Model.__mro__]
    for member in [*(x for kind in classes for x in vars(kind).values()), getattr(part, "function", None)]:
        if inspect.isfunction(member):
            yield inspect.unwrap(member).__code__


def _lines(code: CodeType) -> set[int | None]:
    inner = [x for x in code.co_consts if isinstance(x, CodeType)]
    return {line for *_, line in code.co_lines()}.union(*map(_lines, inner))


def _described(operation: tf.Operation) -> str:
    return f"{operation.type} on {operation.inputs[0].dtype.name}" if operation.inputs else operation.type
