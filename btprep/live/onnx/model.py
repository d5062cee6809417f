"""The `TradingModel` that ONNX Runtime runs, and `load_trader`. Nothing here loads TensorFlow."""

import json
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from btprep.data.instruments import is_lone
from btprep.errors import ConfigError, RunError, listed
from btprep.live.doubts import CLOSE
from btprep.live.model import LiveInputs, LiveOutputs, StepFunction
from btprep.live.onnx.file import (
    DIGITS,
    FORMAT,
    FORMAT_KEY,
    MANIFEST_KEY,
    Manifest,
    Mode,
    needing_the_extra,
    read_model,
)
from btprep.live.symbols import SymbolLayout
from btprep.live.trader import Trader
from btprep.market.settings import market_from

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

ERRORS_ONLY = 3  # or ONNX Runtime warns of each optional input


def load_trader(
    path: str | PathLike,
    state: str | PathLike | None = None,
    *,
    symbols: Sequence[str] | None = None,
    take_over: Trader | str | PathLike | None = None,
    journal: str | PathLike | None = None,
    all_closed: bool = False,
) -> Trader:
    """Make a trader from an ONNX export, as `Agent.live` does from the agent. It needs no TensorFlow.

    The two kinds of trader go on from each other's states and journals.

    Args:
        path: the file that `agent.export("model.onnx")` wrote.
        state: a file that one of the agent's traders saved, to go on from.
        symbols: the symbols that the file was exported for, so as to pass over the bars of any others.
        take_over: any agent's trader or saved state, whose account goes on under this agent.
        journal: a file to add each bar, decision and order to.
        all_closed: true if the feed never sends a bar that is still forming.

    Returns:
        A `Trader`, which cannot `add` a symbol that the file was not exported for.

    Raises:
        RunError: if the file is damaged, or btprep did not write it.

    Example:
        agent.export("model.onnx")
        trader = bp.load_trader("model.onnx").warm_up(train)
        print(trader.step(test.iloc[0]), trader.order)
    """
    model = OnnxModel(Path(path))
    return Trader(model, state, symbols=symbols, take_over=take_over, journal=journal, all_closed=all_closed)


def open_session(content: bytes, optimised: bool = False) -> "InferenceSession":
    """Load a model to run on one thread. Optimising it takes longer than the rest of the start, and saves nothing."""
    with needing_the_extra():
        import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, ERRORS_ONLY
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class OnnxModel:
    """An exported agent, read from its file."""

    def __init__(self, path: Path) -> None:
        content = read_model(path)
        self._path, self.digest = path, json.loads(content[-DIGITS:])
        try:
            self._session = open_session(content)
        except ConfigError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise RunError(f"ONNX Runtime cannot load {path}: {error}. Upgrade it, or export again.") from error
        self._metadata = self._session.get_modelmeta().custom_metadata_map
        if int(self._metadata[FORMAT_KEY]) > FORMAT:
            raise RunError(f"{path} was written by a newer btprep. Upgrade to read it.")
        self._manifest = manifest = Manifest(**json.loads(self._metadata[MANIFEST_KEY]))
        self.market, self.schema = market_from(manifest.market, {}), manifest.bars
        self.identity, self.requirements, self.reading = manifest.identity, manifest.requirements, manifest.reading
        self.symbols = () if is_lone(manifest.traded) else manifest.traded

    def released(self) -> None:
        """Return None, since the market's rules are fixed in the graph."""

    def step_for(self, traded: tuple[str, ...]) -> "OnnxStep":
        if (sorted(traded) != sorted(self.symbols)) if self.symbols else len(traded) > 1:
            own = listed(list(self.symbols)) or "any one instrument"
            raise ConfigError(
                f"{self._path} was exported for {own}, so it cannot trade {listed(list(traded))}. Export the agent "
                "again, with those as its symbols (--symbols)."
            )
        layout = SymbolLayout(self.requirements, self.market, self.symbols or traded)
        return OnnxStep(self._session, self._metadata, self._manifest, layout)


class OnnxStep(StepFunction):
    """Turns a trader's arrays into the inputs of the exported graph, and its outputs back.

    The graph looks the trading hours up for itself.
    """

    def __init__(
        self, session: "InferenceSession", metadata: Mapping[str, str], manifest: Manifest, layout: SymbolLayout
    ) -> None:
        self.layout, self.states = layout, manifest.state.restored()
        self.watched_names = json.loads(metadata["features"])
        self._session, self._faults = session, metadata["faults"]
        self._columns = list(map(layout.fields.index, json.loads(metadata["columns"])))
        self._optional_columns = list(map(layout.fields.index, json.loads(metadata["optional_columns"])))
        self._outputs = ["next_state", "target", "fault", "halted", "doubted"] + ["features"] * bool(self.watched_names)

    def __call__(self, inputs: LiveInputs) -> LiveOutputs:
        state, targets, fault, halted, doubted, *features = self._session.run(self._outputs, self._feed(inputs))
        watched = features[0] if features else np.zeros((len(targets), 0))
        doubted = np.where(np.isnan(inputs.table[:, CLOSE]), 0, doubted)
        return LiveOutputs(state, targets, not fault.item(), watched, halted.any(), doubted)

    def fault(self, inputs: LiveInputs) -> str:
        fault, value = self._session.run(["fault", "fault_value"], self._feed(inputs))
        before, _, after = json.loads(self._faults)[int(fault.item())].rpartition("{}")
        return f"{before}{value.item():.12g}{after}"

    def _feed(self, inputs: LiveInputs) -> dict[str, np.ndarray]:
        units, equity, entry = inputs.report
        mode = Mode.WARM_UP if inputs.history else Mode.NO_BAR if np.isnan(inputs.table).all() else Mode.DECIDE
        return {
            "time": np.array(inputs.time, float),
            "bars": inputs.table[:, self._columns],
            "state": inputs.state,
            "mode": np.array([mode], float),
            "optional_bars": inputs.table[:, self._optional_columns],
            "real_units": np.where(np.isnan(equity), np.nan, units).ravel(),  # a removed symbol's account has no equity
            "real_equity": equity[:, 0],
            "real_entry": entry.ravel(),
        }
