"""Runs a graph of expressions: the whole of it, or only the part that training changes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from btprep.errors import ConfigError
from btprep.layers.base import State
from btprep.layers.expressions.nodes import MAX_CHANNELS, Graph, Node
from btprep.layers.expressions.syntax import blaming, parse_all
from btprep.layers.maths.guards import constant, rounded
from btprep.layers.maths.shapes import Size, row_numbers, size

Values = dict[Node, tf.Tensor]


class Split(NamedTuple):
    """The graph, cut where training begins to matter."""

    cached: list[Node]  # fixed, and read by a live node or the output
    live: list[Node]  # trainable, or downstream of something that is
    lead_in: int


class Program:
    def __init__(self, expressions: str | Sequence[str], columns: Sequence[str], dtype: str = "float64") -> None:
        graph = Graph(columns)
        self.columns, self.dtype = graph.columns, dtype
        self.texts: list[str] = []
        self.outputs: list[Node] = []
        for text, series in parse_all(expressions):
            with blaming(text):
                self.outputs.append(graph.add(series))
            self.texts.append(text)
            if sum(node.width for node in self.outputs) > MAX_CHANNELS:
                raise ConfigError(f"The features have over {MAX_CHANNELS:,} channels, which is the limit. Use fewer.")
        self.source, self.nodes, self.columns_read = graph.source, graph.nodes, graph.columns_read
        self.split = self.cut()

    @property
    def names(self) -> list[str]:
        """An expression of one channel keeps its spelling, so that it finds its own column in a table."""
        pairs = zip(self.texts, self.outputs, strict=True)
        return [name for text, node in pairs for name in ([text] if node.width == 1 else node.names)]

    @property
    def warmups(self) -> list[int]:
        return [warmup for node in self.outputs for warmup in node.warmups]

    def upstream(self, node: Node) -> list[Node]:
        """The nodes that it takes to compute `node`, in order."""
        needed = {node}
        for each in reversed(self.nodes):
            if each in needed:
                needed.update(each.inputs)
        return [each for each in self.nodes if each in needed]

    def cut(self) -> Split:
        leads: dict[Node, float] = {}
        for node in self.nodes:
            if (node.layer and node.layer._learns) or any(each in leads for each in node.inputs):
                # Layers wait out their input's warm-up on a stretch too, which may begin at the very first bar.
                before = max(leads.get(each, each.warmup) for each in node.inputs)
                leads[node] = before + (node.layer.lookback if node.layer else 0)
                if math.isinf(leads[node]):
                    raise ConfigError(
                        f"{node.names[0]} never forgets, so it cannot follow a trainable layer: every update would "
                        "have to run it over all the bars. Put the trainable layer after it, or fix the period."
                    )
        if not leads:
            return Split(self.outputs, [], 0)
        needed = [*(each for node in leads for each in node.inputs), *self.outputs]
        cached = [node for node in dict.fromkeys(needed) if node not in leads]
        return Split(cached, list(leads), int(max(leads.values())))


def initial_state(nodes: Sequence[Node], batch_size: Size, dtype: str) -> State:
    states = tuple(node.layer.initial_state(batch_size) if node.layer else () for node in nodes)
    return tf.zeros([batch_size, 1, 1], dtype), states


def run(nodes: Sequence[Node], given: Values, state: State) -> tuple[Values, State]:
    """The values of `nodes` on the next rows, from those of the nodes that they read."""
    seen, states = state
    values, new_states = dict(given), []
    for node, own in zip(nodes, states, strict=True):
        value = node.combine(*(rounded(values[each]) for each in node.inputs))
        if node.layer:
            value, own = node.layer.step(value, own)
            _check_width(node, value)
        values[node] = _finite_in_warmup(value, seen, node) if node.may_fail else value
        new_states.append(own)
    rows = size(next(iter(given.values())), 1)
    return values, (seen + tf.cast(rows, seen.dtype), tuple(new_states))


def gather(nodes: Sequence[Node], values: Values) -> tf.Tensor:
    return tf.concat([values[node] for node in nodes], axis=2)


def _check_width(node: Node, value: tf.Tensor) -> None:
    if value.shape[2] != node.width:
        raise ConfigError(
            f"{type(node.layer).__name__} gave {value.shape[2]} channels where {node.width} were expected. "
            "A layer with several results for each series names them in `parts`."
        )


def _finite_in_warmup(value: tf.Tensor, seen: tf.Tensor, node: Node) -> tf.Tensor:
    """The first standard deviation is 0, for one, and its logarithm must not spoil what follows."""
    if not node.warmup or (tf.executing_eagerly() and np.min(seen) >= node.warmup):
        return value
    ready = seen + row_numbers(value) >= constant(np.array(node.warmups, float), value)
    return tf.where(ready | tf.math.is_finite(value), value, constant(0, value))
