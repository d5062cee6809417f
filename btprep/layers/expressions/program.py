"""A list of expressions as one `Program`, and `run`, which advances it by some rows of tensors."""

import math
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import unfold
from btprep.errors import ConfigError
from btprep.layers.base import State
from btprep.layers.cross_sections import CrossSectional
from btprep.layers.expressions.batching import BatchedProgram
from btprep.layers.expressions.nodes import MAX_CHANNELS, GraphBuilder, Node, initial_state
from btprep.layers.expressions.syntax import blaming, parse_all
from btprep.layers.maths.guards import constant, finite_gradient, rounded
from btprep.layers.maths.shapes import row_numbers, size

Values = dict[Node, tf.Tensor]
# "inputs" are what `Features` is called on: the columns, and then the cross-sections. "cached" is all that no trainable
# weight affects, which `Features.finish` turns into the "outputs".
Stage = Literal["inputs", "cached", "outputs"]


class Split(NamedTuple):
    """The nodes divided into those that can be computed once and those that change with training."""

    cached: list[Node]  # fixed, and read by a trainable node or the output
    trainable: list[Node]  # with weights that learn, or downstream of a node that has some
    lead_in: int  # the cached rows after which the trainable nodes equal a full pass


class Program:
    """A list of expressions as one graph over `columns`, with `nodes` in running order and one output for each."""

    def __init__(self, expressions: str | Sequence[str], columns: Sequence[str], dtype: str = "float64") -> None:
        graph = GraphBuilder(columns)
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
        self.functions_used = graph.functions_used
        self.cross_sections = [node for node in self.nodes if node.is_cross_sectional]
        self.split = self.split_at_trainable()
        self._batched: dict[tuple, BatchedProgram] = {}

    @property
    def names(self) -> list[str]:
        """Each channel's name. An expression of one channel keeps its spelling, so that it finds its column."""
        pairs = zip(self.texts, self.outputs, strict=True)
        return [name for text, node in pairs for name in ([text] if node.width == 1 else node.names)]

    @property
    def warmups(self) -> list[int]:
        return [warmup for node in self.outputs for warmup in node.warmups]

    def stage(self, name: Stage) -> list[Node]:
        """Return the nodes whose channels, side by side, make up a stage."""
        inputs = [self.source, *self.cross_sections]
        return {"inputs": inputs, "cached": self.split.cached, "outputs": self.outputs}[name]

    def run_from(self, stage: Stage, nodes: Sequence[Node], x: tf.Tensor) -> Values:
        """Compute `nodes` with a new state, from the channels `x` of an earlier stage."""
        given = self.stage(stage)
        pieces = tf.split(x, [node.width for node in given], axis=2) if len(given) > 1 else [x]
        return run(nodes, dict(zip(given, pieces, strict=True)), initial_state(nodes, size(x, 0), self.dtype))[0]

    def upstream(self, nodes: Collection[Node], known: Collection[Node] = ()) -> list[Node]:
        """List in order the nodes that are needed to compute `nodes`, given the values of the `known` ones."""
        needed = set(nodes)
        for each in reversed(self.nodes):
            if each in needed and each not in known:
                needed.update(each.inputs)
        return [each for each in self.nodes if each in needed]

    def batched(self, nodes: Sequence[Node], known: Collection[Node] = (), *, one_row: bool = False) -> BatchedProgram:
        """Return the batched form of some built nodes, to be run on the columns and the `known` nodes' values."""
        given = self.source, *(node for node in nodes if node in known)
        if (key := (tuple(nodes), given, one_row)) not in self._batched:
            self._batched[key] = BatchedProgram(nodes, given, self.dtype, one_row=one_row)
        return self._batched[key]

    def split_at_trainable(self) -> Split:
        """Divide the nodes into cached and trainable ones, or raise a ConfigError if one cannot follow a weight."""
        lead_ins: dict[Node, float] = {}
        for node in self.nodes:
            if (node.layer and node.layer._learns) or any(each in lead_ins for each in node.inputs):
                if node.is_cross_sectional:
                    raise ConfigError(
                        f"{node.names[0]} compares assets, so it cannot follow a trainable layer: an update sees only "
                        "some of the assets' bars. Put the trainable layer after it, or fix the period."
                    )
                # Layers wait out their input's warm-up on a segment too, which may begin at the very first bar.
                before = max(lead_ins.get(each, each.warmup) for each in node.inputs)
                lead_ins[node] = before + (node.layer.lookback if node.layer else 0)
                if math.isinf(lead_ins[node]):
                    raise ConfigError(
                        f"{node.names[0]} never forgets, so it cannot follow a trainable layer: every update would "
                        "have to run it over all the bars. Put the trainable layer after it, or fix the period."
                    )
        if not lead_ins:
            return Split(self.outputs, [], 0)
        needed = [*(each for node in lead_ins for each in node.inputs), *self.outputs]
        cached = [node for node in dict.fromkeys(needed) if node not in lead_ins]
        return Split(cached, list(lead_ins), int(max(lead_ins.values())))


def run(nodes: Sequence[Node], given: Values, state: State, present: tf.Tensor | None = None) -> tuple[Values, State]:
    """Compute `nodes` on the next rows, from the values of the nodes that they read.

    A cross-sectional node is either `given`, or worked out across the batch. That is then G sets of A assets, and
    `present`, bool `[G, A, N]`, says which have a bar.
    """
    seen, states = state
    values, new_states = dict(given), []
    may_be_blank = _with_hidden_blanks(nodes)
    for node, own in zip(nodes, states, strict=True):
        if node in given:
            new_states.append(own)
            continue
        inputs = [rounded(values[each]) for each in node.inputs]
        # A branch that `where` does not take has a gradient of 0, but 0 times a blank in it would be NaN.
        value = node.combine(*(map(finite_gradient, inputs) if node in may_be_blank else inputs))
        if isinstance(node.layer, CrossSectional):
            value = node.layer.across(value, _section_members(node, present, seen + row_numbers(value)))
        elif node.layer:
            value, own = node.layer.step(value, own)
            _check_width(node, value)
        values[node] = _finite_in_warmup(value, seen, node) if node.may_fail else value
        new_states.append(own)
    rows = size(next(iter(given.values())), 1)
    return values, (seen + tf.cast(rows, seen.dtype), tuple(new_states))


def gather(nodes: Sequence[Node], values: Values) -> tf.Tensor:
    """Concatenate the channels of `nodes`."""
    return tf.concat([values[node] for node in nodes], axis=2)


def _section_members(node: Node, present: tf.Tensor | None, ages: tf.Tensor) -> tf.Tensor:
    """Mark the assets that have a bar and whose input to `node` has warmed up: bool `[G, A, N, C]`."""
    if present is None:
        raise ConfigError(
            f"{node.names[0]} compares assets, and these rows do not say which are side by side. Train on "
            "{symbol: bars} rather than in an environment of raw bars, or give `step` its argument `present`."
        )
    return present[..., None] & unfold(_is_warm(node, ages), size(present, 1))


def _is_warm(node: Node, ages: tf.Tensor) -> tf.Tensor:
    """Mark where each of the node's channels is past its warm-up, on rows that have `ages` rows before them."""
    return ages >= constant(np.array(node.warmups, float), ages)


def _with_hidden_blanks(nodes: Sequence[Node]) -> set[Node]:
    """Find the nodes whose NaNs a later layer, such as `where`, may keep from the output."""
    hidden: set[Node] = set()
    for node in reversed(nodes):
        if node in hidden or (node.layer and node.layer._hides_blanks):
            hidden.update(node.inputs)
    return hidden


def _check_width(node: Node, value: tf.Tensor) -> None:
    """Raise a ConfigError if a user's layer gave another number of channels than it declares."""
    if value.shape[2] != node.width:
        raise ConfigError(
            f"{type(node.layer).__name__} gave {value.shape[2]} channels where {node.width} were expected. "
            "A layer with several results for each series names them in `parts`."
        )


def _finite_in_warmup(value: tf.Tensor, seen: tf.Tensor, node: Node) -> tf.Tensor:
    """Replace any value that is not finite during the node's warm-up by 0."""
    # The first standard deviation is 0, for one, and its logarithm must not spoil what follows.
    if not node.warmup or (tf.executing_eagerly() and np.min(seen) >= node.warmup):
        return value
    return tf.where(_is_warm(node, seen + row_numbers(value)) | tf.math.is_finite(value), value, constant(0, value))
