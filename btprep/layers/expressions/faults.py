"""Traces a feature that is not finite back to the part of its expression, and the bar, that made it so."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from btprep.errors import DataError
from btprep.layers.expressions.nodes import Node
from btprep.layers.expressions.program import Program, Values


def refuse_non_finite(program: Program, values: Values, labels: Sequence[object]) -> None:
    """`labels` has the time or the number of each row."""
    for text, node in zip(program.texts, program.outputs, strict=True):
        if found := _first_fault(values[node]):
            culprit, (batch, row, channel) = _origin(node, found, values)
            label = labels[row]
            place = label.isoformat() if isinstance(label, pd.Timestamp) else f"row {label}"
            given = [np.asarray(values[each])[batch, row] for each in culprit.inputs]
            raise DataError(f"The feature {text!r} fails at {place}: {_reason(culprit, channel, given)}")


def _first_fault(value: np.ndarray) -> tuple[int, ...] | None:
    """The batch, row and channel of the earliest value that is not finite."""
    finite = np.isfinite(value)
    if finite.all():
        return None
    row = int(np.argmin(finite.all(axis=(0, 2))))
    batch, channel = np.argwhere(~finite[:, row])[0]
    return batch, row, channel


def _origin(node: Node, fault: tuple[int, ...], values: Values) -> tuple[Node, tuple[int, ...]]:
    for each in node.inputs:
        if each.inputs and (earlier := _first_fault(values[each][:, : fault[1] + 1])):
            return _origin(each, earlier, values)
    return node, fault


def _reason(node: Node, channel: int, given: list[np.ndarray]) -> str:
    name = node.names[channel]
    if not node.inputs[0].inputs:
        return f"the column {name} has no finite value there. Carry the last one forward with ffill({name})."
    found = ", ".join(f"{value:.10g}" for value in np.concatenate(given)[:6])
    if node.layer and node.layer._needs:
        return f"{name} is given {found}, but needs {node.layer._needs}."
    return f"{name} is given {found}, for which it is undefined or too large. Clip or rescale its input."
