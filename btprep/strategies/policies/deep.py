"""The two deep policies: `RecurrentPolicy` and `FeedForwardPolicy`."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import keras

from btprep.errors import ConfigError
from btprep.strategies.parts import clone, require_layer
from btprep.strategies.policies.core import DenseCell, LayerNormLSTMCell
from btprep.strategies.policies.fused_cells import MinGRUCell
from btprep.strategies.policies.policy import Policy
from btprep.strategies.policies.settings import CellSettings
from btprep.strategies.policies.streams import Encoder

CELLS = {
    "lstm": keras.layers.LSTMCell,
    "gru": keras.layers.GRUCell,
    "mingru": MinGRUCell,
    "layer_norm_lstm": LayerNormLSTMCell,
}


@keras.saving.register_keras_serializable(package="btprep")
class RecurrentPolicy(Policy):
    """A `Policy` whose core is a stack of recurrent cells, so that it remembers more than its window.

    Args:
        features: expressions over the bars' columns, as for `Policy`.
        encoder: any Keras layer from `[B, W, C]` to `[B, D]`, or "none". The default is
            `CausalConv(window=32, filters=32)`.
        cell: a cell's name, "lstm", "gru", "mingru" or "layer_norm_lstm", with one cell for each of `units`. It may
            also be any Keras RNN cell, or a list of them, of which the policy trains its own copy.
        **settings: the other arguments of `Policy`, such as `units`, `window` and `streams`.

    Example:
        encoder = bp.encoders.CausalConv(window=128)
        bp.Agent(bp.RecurrentPolicy(["zscore(diff(log(close)), 256)"], encoder, cell="gru", units=[64]))
    """

    def __init__(
        self,
        features: Sequence[str] | None = None,
        encoder: Encoder = None,
        *,
        cell: str | keras.Layer | Sequence[keras.Layer] = "lstm",
        **settings: Any,
    ) -> None:
        super().__init__(features, encoder, **settings)
        if isinstance(cell, str):
            self._cell: Any = CellSettings(cell=cell).cell
            return
        if isinstance(cell, keras.layers.RNN):
            raise ConfigError(f"{type(cell).__name__} is a whole RNN, but the policy needs its cell. Pass its .cell.")
        cells = list(cell) if isinstance(cell, Sequence) else list(getattr(cell, "cells", [cell]))
        for each in cells or [cell]:
            require_layer("cell", each)
        if "units" in settings:
            raise ConfigError("units goes with a cell's name. A Keras cell has its own size, so leave units out.")
        self._cell = SimpleNamespace(cells=cells)  # out of Keras's sight, since they are no part of the model

    def make_cells(self, units: Sequence[int], encoding_width: int) -> Sequence[keras.Layer]:
        if isinstance(self._cell, str):
            return [CELLS[self._cell](width) for width in units]
        return [clone(cell, {}) for cell in self._cell.cells]

    def _settings_to_save(self) -> dict[str, Any]:
        config = super()._settings_to_save()
        if isinstance(self._cell, str):
            return config | {"cell": self._cell}
        del config["units"]
        return config | {"cell": self._cell.cells}


@keras.saving.register_keras_serializable(package="btprep")
class FeedForwardPolicy(Policy):
    """A `Policy` whose core is dense layers of the widths `units`. It remembers nothing but its windows.

    It takes the arguments of `Policy`.

    Example:
        bp.Agent(bp.FeedForwardPolicy(["zscore(diff(log(close)), 256)"], units=[32, 32]))
    """

    def make_cells(self, units: Sequence[int], encoding_width: int) -> Sequence[keras.Layer]:
        return [DenseCell(width, activation="tanh") for width in units]
