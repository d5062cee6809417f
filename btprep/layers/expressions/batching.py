"""Rewrites a program so that nodes which differ only in their input, period or constants become one wide node.

A live step with 200 indicators then compiles a few kernels for each kind of indicator, in place of a few for each one.
The values and the saved state are the same however the nodes are batched.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import Joined
from btprep._runtime.packing import Packing
from btprep.layers.banks import Bank
from btprep.layers.base import CausalLayer, State, is_stock
from btprep.layers.expressions.nodes import Node, initial_state, operation
from btprep.layers.maths.shapes import Size, size, take_channels

MOST_PADDED = 2**16  # values in the window of one node that is batched with nodes of other periods

Place = tuple[Node, int]  # one channel of a node


class Lane(NamedTuple):
    """The part of a node that one channel of a wide layer computes: one of its series, at one of its periods."""

    node: Node
    layer: Any
    series: int
    period: int  # an index into the layer's periods


class JoinedLayout(NamedTuple):
    """How the state of batched nodes maps to a `Joined` one, which has the original nodes' arrays side by side."""

    example: State
    sources: list[np.ndarray]  # the joined columns that fill each array
    back: np.ndarray  # each joined column's index in the flattened batched state
    joined: type[Joined]


class BatchedProgram:
    """A shorter list of `nodes` that computes the same values as the `originals`, from the same `given` nodes.

    With `one_row`, the nodes can take only one bar at a time, which lets windows of different lengths be batched too.
    """

    def __init__(self, originals: Sequence[Node], given: Sequence[Node], dtype: str, *, one_row: bool) -> None:
        self.nodes: list[Node] = []
        self._originals, self._dtype = originals, dtype
        self.places = {node: channels_of(node) for node in given}  # where each original's channels lie
        self._selections: dict[tuple[Place, ...], Node] = {}
        self._lanes: dict[Node, list[Lane]] = {}  # of each wide layer
        self._unbatched: dict[Node, Node] = {}  # the original of each node that was left alone
        for level in _levels([node for node in originals if node not in given]):
            batches: dict[Hashable, list[Node]] = {}
            for node in level:
                batches.setdefault(_batch_key(node, one_row), []).append(node)
            for key, batch in batches.items():
                self._add(batch, alone=key is batch[0] or (len(batch) == 1 and len(_periods(batch[0])) == 1))

    def gather(self, originals: Sequence[Node], values: dict[Node, tf.Tensor]) -> tf.Tensor:
        """Return the channels of some original nodes side by side, from the values of the batched ones."""
        sources, channels = _located([place for node in originals for place in self.places[node]])
        return take_channels(tf.concat([values[node] for node in sources], axis=2), channels)

    def initial_state(self, batch_size: Size) -> State:
        return initial_state(self.nodes, batch_size, self._dtype)

    def split_state(self, state: Joined) -> State:
        """Make the state of the batched nodes from the form that callers hold, which does not depend on batching."""
        (joined,), (example, sources, _, _) = state, self._layout

        def piece(like: tf.Tensor, indices: np.ndarray) -> tf.Tensor:
            return tf.cast(tf.reshape(take_channels(joined, indices), [size(joined, 0), *like.shape[1:]]), like.dtype)

        return tf.nest.pack_sequence_as(example, list(map(piece, tf.nest.flatten(example), sources)))

    def join_state(self, state: State) -> Joined:
        """Undo `split_state`. The result is float64, which holds the values of any other type of state exactly."""
        leaves = [tf.cast(x, tf.float64) for x in tf.nest.flatten(state)]
        rows = [tf.reshape(x, [size(x, 0), math.prod(x.shape[1:])]) for x in leaves]
        return self._layout.joined(take_channels(tf.concat(rows, axis=1), self._layout.back))

    @cached_property
    def _layout(self) -> JoinedLayout:
        """Pair each value of the original nodes' state with its place in the batched nodes' state."""
        with tf.init_scope():
            example, original = self.initial_state(1), initial_state(self._originals, 1, self._dtype)
        (wide, wide_size), (narrow, narrow_size) = _numbered(example), _numbered(original)
        (wide_seen, wide_states), (narrow_seen, narrow_states) = wide, narrow
        own = dict(zip(self._originals, narrow_states, strict=True))
        pairs = [(narrow_seen, wide_seen)]
        for node, state in zip(self.nodes, wide_states, strict=True):
            if node in self._unbatched:
                pairs += zip(tf.nest.flatten(own[self._unbatched[node]]), tf.nest.flatten(state), strict=True)
            lanes = self._lanes.get(node, ())
            for place, lane in enumerate(lanes):
                leaves = tf.nest.flatten(lane.layer._state_of_period(own[lane.node], lane.period))
                for part, whole in zip(leaves, tf.nest.flatten(state), strict=True):
                    newest = whole[:, whole.shape[1] - part.shape[1] :]
                    pairs.append((_lane_of(part, lane.series, _series(lane.node)), _lane_of(newest, place, len(lanes))))
        joined, batched = (np.concatenate(side, axis=None) for side in zip(*pairs, strict=True))
        there, back = np.zeros(wide_size, np.int32), np.zeros(narrow_size, np.int32)  # padding may hold anything
        there[batched], back[joined] = joined, batched
        return JoinedLayout(example, [there[x.ravel()] for x in tf.nest.flatten(wide)], back, Joined.like(original))

    def _add(self, batch: list[Node], alone: bool) -> None:
        """Add the one node that computes a batch, and record where each original's channels now lie."""
        first = batch[0]
        if first.picks:
            self.places[first] = [self.places[first.inputs[0]][channel] for channel in first.picks]
            return
        if alone:
            wide = replace(first, inputs=[self._select(self.places[each]) for each in first.inputs])
            self._unbatched[wide] = first
        else:
            wide = self._wide_layer(batch) if first.layer else self._wide_operation(batch)
        self.nodes.append(wide)
        places = iter(channels_of(wide))
        self.places |= {node: list(itertools.islice(places, node.width)) for node in batch}

    def _wide_operation(self, batch: list[Node]) -> Node:
        """Merge operations with the same symbols. Constants that differ become an array, with one for each channel."""

        def operand(terms: Sequence[Any]) -> Node | np.ndarray | float:
            if isinstance(terms[0], Node):
                pairs = zip(batch, terms, strict=True)
                return self._select([self._place(term, n) for node, term in pairs for n in range(node.width)])
            return terms[0] if len(set(terms)) == 1 else np.repeat(terms, [node.width for node in batch])

        terms = [operand(each) for each in zip(*(node.terms for node in batch), strict=True)]
        inputs = [term for term in terms if isinstance(term, Node)]
        return _merged(batch, inputs=inputs, combine=operation(batch[0].symbols, terms))

    def _wide_layer(self, batch: list[Node]) -> Node:
        """Merge layers of one kind into a new layer, with a channel for each lane."""
        lanes = [Lane(x, x.layer, s, n) for x in batch for s in range(_series(x)) for n in range(len(_periods(x)))]
        operands = range(len(batch[0].inputs))
        source = self._select([self._place(lane.node.inputs[n], lane.series) for n in operands for lane in lanes])
        first, periods = lanes[0].layer, np.array([_periods(lane.node)[lane.period] for lane in lanes], float)
        longest = {first._period_name: int(periods.max())} if isinstance(first, Bank) else {}
        layer = type(first)(**_settings(first), **longest, dtype=first.dtype_policy)
        layer._input_warmups, layer._width, layer.built = source.warmups, source.width, True
        if np.ptp(periods):
            layer._period_by_channel = periods
        wide = _merged(batch, inputs=[source], combine=lambda x: x, layer=layer)
        self._lanes[wide] = lanes
        return wide

    def _place(self, original: Node, channel: int) -> Place:
        """Find a channel of an original node. A node of one channel stands for as many as are asked for."""
        return self.places[original][channel if original.width > 1 else 0]

    def _select(self, places: Sequence[Place]) -> Node:
        """Return a node that has just these channels, which is added if it is new."""
        sources, channels = _located(places)
        if list(places) == channels_of(sources[0]):
            return sources[0]
        if (key := tuple(places)) not in self._selections:
            names, warmups = [node.names[n] for node, n in places], [node.warmups[n] for node, n in places]
            node = Node(names, warmups, 0, sources, lambda *xs: take_channels(tf.concat(xs, axis=2), channels))
            self._selections[key] = node
            self.nodes.append(node)
        return self._selections[key]


def _levels(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Yield the nodes by their distance from the columns, so that none reads another of its own level."""
    depths: dict[Node, int] = {}
    for node in nodes:
        deepest = max(depths.get(each, 0) for each in node.inputs)
        depths[node] = deepest + 1 if node.picks else deepest // 2 * 2 + 2  # a pick lies between two levels
    return (list(level) for _, level in itertools.groupby(sorted(nodes, key=depths.__getitem__), depths.get))


def _batch_key(node: Node, one_row: bool) -> Hashable:
    """Return what nodes must agree on to be batched. A node that cannot be is its own key."""
    if node.symbols:
        # XLA turns a power of one number into products, which round differently.
        fixed = [term for term in node.terms if "**" in node.symbols and not isinstance(term, Node)]
        return node.symbols, *(isinstance(term, Node) for term in node.terms), *fixed
    if not (layer := node.layer) or not is_stock(type(layer)) or not layer._is_channelwise or layer._learns:
        return node
    key = type(layer).__name__, repr(_settings(layer)), len(node.inputs)
    if isinstance(layer, Bank) and layer._mixes_periods(one_row) and layer.warmup * node.width <= MOST_PADDED:
        return *key, max(layer.warmup, 255).bit_length() // 3  # so that no window is padded to many times its length
    return (*key, str(_periods(node))) if len(_periods(node)) == 1 else node


def _settings(layer: CausalLayer) -> dict[str, Any]:
    """Return a layer's arguments, apart from its period."""
    return {name: x for name, x in layer._constructor_arguments.items() if name != getattr(layer, "_period_name", None)}


def _periods(node: Node) -> list[int]:
    return node.layer._periods if isinstance(node.layer, Bank) else [0]


def _series(node: Node) -> int:
    """Count the series that a node's layer works on, each of which has a channel in each of its inputs."""
    return max(each.width for each in node.inputs)


def _merged(batch: Sequence[Node], **fields: Any) -> Node:
    """Copy a batch's first node, with the channels of the whole batch and any other `fields`."""
    names, warmups = [x for node in batch for x in node.names], [x for node in batch for x in node.warmups]
    return replace(batch[0], names=names, warmups=warmups, **fields)


def channels_of(node: Node) -> list[Place]:
    return [(node, channel) for channel in range(node.width)]


def _located(places: Sequence[Place]) -> tuple[list[Node], np.ndarray]:
    """Return the nodes that hold some channels, and each channel's index when those nodes lie side by side."""
    sources = list(dict.fromkeys(node for node, _ in places))
    starts = dict(zip(sources, itertools.accumulate((node.width for node in sources), initial=0), strict=False))
    return sources, np.array([starts[node] + channel for node, channel in places])


def _numbered(state: State) -> tuple[State, int]:
    """Replace each value in a state by its index in the flattened state, and count the values."""
    packing = Packing(tf.nest.flatten(state))
    return tf.nest.pack_sequence_as(state, packing.places()), packing.size


def _lane_of(array: np.ndarray, lane: int, count: int) -> np.ndarray:
    """Pick one of `count` series out of an array of state. An array of one channel is a counter for all of them."""
    return array if array.shape[2] == 1 else array[:, :, lane::count]
