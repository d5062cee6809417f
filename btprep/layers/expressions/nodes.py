"""Joins expressions into one graph over known columns, in which a shared subexpression appears once."""

import ast
import fnmatch
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from btprep.errors import ConfigError, suggest
from btprep.layers.base import TIME, CausalLayer, Channel, State, constructor, is_stock
from btprep.layers.cross_sections import CrossSectional
from btprep.layers.expressions.syntax import Call, ColumnRef, Operation, Series, column_expression
from btprep.layers.maths import guards, logic
from btprep.layers.maths.shapes import Size, take_channels

MAX_CHANNELS = 4_096
MAX_HISTORY = 100_000_000  # values that one layer holds

_UNARY: dict[str, Callable[..., tf.Tensor]] = {"-": operator.neg, "not": logic.negate}
_BINARY: dict[str, Callable[..., tf.Tensor]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": guards.divide,
    "**": guards.power,
    "and": logic.both,
    "or": logic.either,
}


@dataclass(frozen=True, eq=False)
class Node:
    """One step of a program: `combine` joins the values of its `inputs`, and any `layer` then runs on the result."""

    names: Sequence[str]  # an expression for each channel
    warmups: Sequence[int]  # of each channel, counted from the first bar
    lookback: float
    inputs: Sequence["Node"]
    combine: Callable[..., tf.Tensor]
    layer: CausalLayer | None = None
    may_fail: bool = False  # whether finite input can give a value that is not finite
    picks: Sequence[int] = ()  # for a node that only selects channels of its input, their indices
    symbols: tuple[str, ...] = ()  # for arithmetic, a comparison or logic, the operators
    terms: Sequence["Node | float"] = ()  # and their operands

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def warmup(self) -> int:
        return max(self.warmups)

    @property
    def is_cross_sectional(self) -> bool:
        return isinstance(self.layer, CrossSectional)


class GraphBuilder:
    """Turns parsed expressions into nodes, and reuses the node of any subexpression that it has seen."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = list(columns)
        self.source = Node([column_expression(name) for name in columns], [0] * len(columns), 0, [], tf.identity)
        self.columns_read: set[str] = set()
        self.functions_used: dict[str, type[CausalLayer]] = {}
        self._nodes: dict[Hashable, Node] = {}

    @property
    def nodes(self) -> list[Node]:
        """All the nodes but the source, each after its inputs."""
        return list(self._nodes.values())

    def add(self, series: Series) -> Node:
        """Return the node that computes `series`. A new one is made, with its inputs, only if there is none yet."""
        match series:
            case ColumnRef():
                names = self._matches(series)
                self.columns_read.update(names)
                return self._pick(self.source, [self.columns.index(name) for name in names])
            case Operation(symbols, operands):
                terms = [each if isinstance(each, float) else self.add(each) for each in operands]
                if not any(isinstance(term, Node) for term in terms):
                    terms[0] = self.add(operands[0])
                return self._reuse((symbols, *terms), lambda: _operation_node(symbols, terms))
            case Call():
                return self._call(series)
            case _:
                return self._reuse(series, lambda: _number_node(series, self.source))

    def _reuse(self, key: Hashable, make: Callable[[], Node]) -> Node:
        """Return the node with this key, and call `make` for it only the first time."""
        if key not in self._nodes:
            self._nodes[key] = make()
        return self._nodes[key]

    def _matches(self, column: ColumnRef) -> list[str]:
        """List the columns that a name or a quoted pattern stands for."""
        if column.name in self.columns:
            return [column.name]
        matches = [name for name in self.columns if name != TIME and fnmatch.fnmatchcase(name, column.name)]
        if column.quoted and matches:
            return matches
        raise ConfigError(f"There is no column {column.name!r}. {suggest(column.name, self.columns)}")

    def _pick(self, node: Node, channels: list[int]) -> Node:
        """Return a node that selects some of another node's channels."""
        combine = functools.partial(take_channels, indices=np.array(channels))
        names, warmups = [node.names[each] for each in channels], [node.warmups[each] for each in channels]
        picked = Node(names, warmups, node.lookback, [node], combine, picks=channels)
        return self._nodes.setdefault((node, *channels), picked)

    def _call(self, call: Call) -> Node:
        inputs = [self.add(each) for each in call.inputs]
        self.functions_used[call.function.rpartition(".")[2]] = type(call.layer)
        given = dict(call.arguments)
        settings = [given.get(name, each.default) for name, each in constructor(type(call.layer)).parameters.items()]
        node = self._reuse((call.function, repr(settings), *inputs), lambda: _call_node(call, inputs))
        if call.part is None:
            return node
        parts = call.layer.parts
        return self._pick(node, list(range(parts.index(call.part), node.width, len(parts))))


def initial_state(nodes: Sequence[Node], batch_size: Size, dtype: str) -> State:
    """Return the count of bars seen, and each node's own state, before the first bar."""
    states = tuple(node.layer.initial_state(batch_size) if node.layer else () for node in nodes)
    return tf.zeros([batch_size, 1, 1], dtype), states


def _call_node(call: Call, inputs: list[Node]) -> Node:
    """Make the node of a function call."""
    kind, width = type(call.layer), _common_width(inputs)
    layer = kind(**call.layer._constructor_arguments) if is_stock(kind) else call.layer
    widened = [_widened(node, width) for node in inputs]
    names = [name for node in widened for name in node.names]
    warmups = [warmup for node in widened for warmup in node.warmups]
    layer._check_width(len(names))
    layer._input_warmups = warmups
    channels = layer._channels(len(names))
    if len(channels) > MAX_CHANNELS:
        raise ConfigError(f"It has {len(channels):,} channels, and the limit is {MAX_CHANNELS:,}. Use smaller banks.")
    if layer.warmup * len(channels) > MAX_HISTORY:
        raise ConfigError(f"Its channels times its longest period exceed {MAX_HISTORY:,}, the limit. Reduce either.")

    def combine(*series: tf.Tensor) -> tf.Tensor:
        return tf.concat([x if x.shape[2] == width else tf.tile(x, [1, 1, width]) for x in series], axis=2)

    return Node(
        names=[_call_name(call, channel, names) for channel in channels],
        warmups=[channel.warmup + max(warmups[source] for source in channel.sources) for channel in channels],
        lookback=layer.lookback + max(node.lookback for node in inputs),
        inputs=inputs,
        combine=combine,
        layer=layer,
        may_fail=bool(layer._needs) or not is_stock(type(layer)),
    )


def _number_node(value: float, source: Node) -> Node:
    """Make the node of a number that stands for a series. It reads the bars only to count them."""
    return Node([f"{value:.15g}"], [0], 0, [source], lambda x: tf.zeros_like(x[:, :, :1]) + guards.constant(value, x))


def _operation_node(symbols: tuple[str, ...], terms: list[Node | float]) -> Node:
    """Make the node of arithmetic, a comparison or logic."""
    inputs = [term for term in terms if isinstance(term, Node)]
    width = _common_width(inputs)
    operands = [_widened(term, width).names if isinstance(term, Node) else [f"{term:.15g}"] * width for term in terms]
    return Node(
        names=[_operation_name(symbols, names) for names in zip(*operands, strict=True)],
        warmups=[max(warmups) for warmups in zip(*(_widened(node, width).warmups for node in inputs), strict=True)],
        lookback=max(node.lookback for node in inputs),
        inputs=inputs,
        combine=operation(symbols, terms),
        may_fail="**" in symbols,
        symbols=symbols,
        terms=terms,
    )


def operation(symbols: Sequence[str], terms: Sequence[Node | np.ndarray | float]) -> Callable[..., tf.Tensor]:
    """Make the function that applies the symbols to the terms. It takes the value of each term that is a node."""

    def combine(*series: tf.Tensor) -> tf.Tensor:
        rest = iter(series)
        values = [next(rest) if isinstance(term, Node) else guards.constant(term, series[0]) for term in terms]
        if symbols[0] in logic.COMPARISONS:
            return logic.compare(symbols, values)
        return _UNARY[symbols[0]](*values) if len(values) == 1 else functools.reduce(_BINARY[symbols[0]], values)

    return combine


def _common_width(nodes: list[Node]) -> int:
    """Return the width to which the nodes broadcast, or raise a ConfigError."""
    widths = sorted({node.width for node in nodes} - {1})
    if len(widths) > 1:
        raise ConfigError(
            f"It combines {widths[0]} channels with {widths[1]}. They are paired in order, "
            "so give both sides the same number, or one side a single channel."
        )
    return widths[0] if widths else 1


def _widened(node: Node, width: int) -> Node:
    """Copy a node, with its names and warm-ups repeated to fill `width` channels."""
    times = width // node.width
    return replace(node, names=[*node.names] * times, warmups=[*node.warmups] * times)


def _call_name(call: Call, channel: Channel, inputs: list[str]) -> str:
    """Write an expression for one channel of a call."""
    layer = call.layer
    words = [] if layer.columns else [inputs[source] for source in channel.sources[: layer.arity]]
    optional = [words.pop()] if layer._optional and getattr(layer, layer._optional) else []  # it is written last
    for name, value in call.arguments:
        single = channel.period if isinstance(value, list) and value == getattr(layer, "period", None) else value
        words.append(f"{name}={single!r}" if name in call.keywords else repr(single))
    words += [f"{layer._operands[-1]}={series}" if call.keywords else series for series in optional]
    return f"{call.function}({', '.join(words)})" + (f".{channel.part}" if channel.part else "")


def _operation_name(symbols: Sequence[str], operands: Sequence[str]) -> str:
    """Write an expression for one channel of an operation, with only the brackets that it needs."""
    before = symbols if len(operands) == 1 else ["", *symbols]
    text = " ".join(f"{symbol} ({name})" for symbol, name in zip(before, operands, strict=True))
    return ast.unparse(ast.parse(text.strip()))
