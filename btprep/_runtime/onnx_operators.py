"""ONNX forms of the TensorFlow operations that tf2onnx lacks, or converts wrongly for blanks and float64.

Importing this module registers them with tf2onnx. They use only kernels that ONNX Runtime 1.14 has for float64.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto, defs, helper
from tf2onnx import handler, onnx_opset, utils  # noqa: F401  # onnx_opset registers tf2onnx's own handlers first

OPSET = 13  # the first with Softmax along any axis, and with Max, Min and Equal of float64

Value = str  # the name of a tensor in the graph
Formula = Callable[..., Value | list[Value] | None]
AnyFormula = TypeVar("AnyFormula", bound=Formula)


class Builder:
    """Adds ONNX nodes in place of one TensorFlow node: `onnx.Add(x, 1)` adds an Add, and returns its output.

    A Python number becomes a constant with the type of the node's result.
    """

    def __init__(self, graph: Any, node: Any) -> None:
        self.graph, self.node, self.dtype = graph, node, graph.get_dtype(node.output[0])

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        def add(*inputs: Value | float | np.ndarray, **attributes: Any) -> Value:
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            return self.graph.make_node(operator, names, attributes, op_name_scope=self.node.name).output[0]

        return add

    @property
    def is_float(self) -> bool:
        return np.issubdtype(helper.tensor_dtype_to_np_dtype(self.dtype), np.floating)

    def constant(self, value: float | np.ndarray, like: Value | None = None) -> Value:
        dtype = helper.tensor_dtype_to_np_dtype(self.graph.get_dtype(like) if like else self.dtype)
        array = value if isinstance(value, np.ndarray) else np.array(value, dtype)
        return self.graph.make_const(utils.make_name("constant"), array).output[0]

    def cast(self, x: Value, dtype: type) -> Value:
        return self.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reduce(self, operator: str, x: Value, axes: list[int], keepdims: bool = False) -> Value:
        if operator == "ReduceSum" or self.graph.opset >= 18:
            return getattr(self, operator)(x, _integers(*axes), keepdims=int(keepdims))
        return getattr(self, operator)(x, axes=axes, keepdims=int(keepdims))


def converts(*operations: str) -> Callable[[AnyFormula], AnyFormula]:
    """Register `formula(onnx, *inputs)` for these operations. Where it returns None, tf2onnx converts as usual."""

    def register(formula: AnyFormula) -> AnyFormula:
        for operation in operations:
            usual = None
            for opset in range(defs.onnx_opset_version() + 1):
                by_opset = handler.tf_op.get_opsets()[""]
                usual = by_opset[opset].get(operation, usual) if opset < len(by_opset) else usual
                if opset >= OPSET:
                    handler.tf_op.register_handler(partial(_replace, formula, usual), opset, [operation], "", {})
        return formula

    return register


def _replace(formula: Formula, usual: Any, graph: Any, node: Any, **options: Any) -> None:
    """Put the formula's results in place of the node's outputs."""
    results = formula(Builder(graph, node), *node.input)
    if results is None:
        convert, own = usual
        operation, node.type = node.type, own.get("onnx_op", node.type)
        convert(graph, node, **own | options | {"tf_op": operation})
        return
    for old, new in zip(node.output, [results] if isinstance(results, str) else results, strict=True):
        graph.copy_shape(old, new)
        graph.copy_dtype(old, new)
        graph.replace_all_inputs(old, new)
    graph.remove_node(node.name)


def _integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


@converts("SelectV2")
def _select(onnx: Builder, condition: Value, x: Value, y: Value) -> Value:
    """tf2onnx multiplies each branch by 0 or 1, so a NaN in the branch that is not taken would spoil the result."""
    if onnx.dtype == TensorProto.BOOL:
        return onnx.Or(onnx.And(condition, x), onnx.And(onnx.Not(condition), y))
    return onnx.Where(condition, x, y)


@converts("Maximum", "Minimum")
def _extreme(onnx: Builder, x: Value, y: Value) -> Value:
    """ONNX does not say what Max and Min make of NaN, and TensorFlow passes it on."""
    first = (onnx.Greater if onnx.node.type == "Maximum" else onnx.Less)(x, y)
    return onnx.Where(onnx.Or(first, onnx.IsNaN(x)) if onnx.is_float else first, x, y)


@converts("Max", "Min")
def _extreme_along_axes(onnx: Builder, x: Value, _: Value) -> Value | None:
    if not (onnx.is_float and (axes := np.ravel(onnx.node.inputs[1].get_tensor_value()).tolist())):
        return None
    reduce = partial(onnx.reduce, axes=axes, keepdims=onnx.node.get_attr_value("keep_dims"))
    return onnx.Add(reduce(f"Reduce{onnx.node.type}", x), reduce("ReduceSum", onnx.Where(onnx.IsNaN(x), x, 0)))


@converts("Sign")
def _sign(onnx: Builder, x: Value) -> Value:
    return onnx.Where(onnx.Greater(x, 0), 1, onnx.Where(onnx.Less(x, 0), -1, x))


@converts("IsFinite")
def _is_finite(onnx: Builder, x: Value) -> Value:
    return onnx.Less(onnx.Abs(x), onnx.constant(math.inf, like=x))


@converts("IsInf")
def _is_infinite(onnx: Builder, x: Value) -> Value:
    return onnx.Equal(onnx.Abs(x), onnx.constant(math.inf, like=x))


@converts("Cos")
def _cosine(onnx: Builder, x: Value) -> Value:
    return onnx.Sin(onnx.Add(x, math.pi / 2))


@converts("Log")
def _log(onnx: Builder, x: Value) -> Value:
    """tf2onnx would round float64 to float32 first."""
    return onnx.Log(x)


@converts("Log1p")
def _log1p(onnx: Builder, x: Value) -> Value:
    """log(u) * x / (u - 1), where u = 1 + x. The ratio cancels the rounding of u."""
    rounded = onnx.Sub(u := onnx.Add(x, 1), 1)
    log = onnx.Log(u)
    mended = onnx.Where(onnx.Equal(rounded, 0), x, onnx.Mul(log, onnx.Div(x, rounded)))
    return onnx.Where(onnx.Less(onnx.Abs(x), 0.5), mended, log)


@converts("Expm1")
def _expm1(onnx: Builder, x: Value) -> Value:
    """(u - 1) * x / log(u), where u = exp(x). The ratio cancels the rounding of u."""
    plain = onnx.Sub(u := onnx.Exp(x), 1)
    mended = onnx.Where(onnx.Equal(plain, 0), x, onnx.Mul(plain, onnx.Div(x, onnx.Log(u))))
    return onnx.Where(onnx.Less(onnx.Abs(x), 0.5), mended, plain)


@converts("FloorDiv")
def _floor_divide(onnx: Builder, x: Value, y: Value) -> Value:
    """ONNX divides integers towards 0, and TensorFlow downwards."""
    return onnx.Floor(onnx.Div(x, y)) if onnx.is_float else onnx.Div(onnx.Sub(x, onnx.Mod(x, y)), y)


@converts("OneHot")
def _one_hot(onnx: Builder, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    """ONNX counts a negative index from the end, where TensorFlow marks nothing."""
    rank = onnx.graph.get_rank(indices) + 1
    axis = onnx.node.get_attr_value("axis", -1) % rank
    classes = onnx.Range(np.array(0), onnx.cast(depth, np.int64), np.array(1))
    classes = onnx.Reshape(classes, _integers(-1, *[1] * (rank - 1 - axis)))
    return _select(onnx, onnx.Equal(onnx.Unsqueeze(onnx.cast(indices, np.int64), _integers(axis)), classes), on, off)


@converts("TopKV2")
def _top(onnx: Builder, x: Value, count: Value) -> list[Value]:
    """tf2onnx would round float64 to float32 first. This is also how TensorFlow sorts."""
    inputs = [x, onnx.Reshape(onnx.cast(count, np.int64), _integers(1))]
    values, indices = onnx.graph.make_node("TopK", inputs, output_count=2, op_name_scope=onnx.node.name).output
    return [values, onnx.Cast(indices, to=onnx.graph.get_dtype(onnx.node.output[1]))]


@converts("Reshape")
def _reshape(onnx: Builder, *_: Value) -> Value | None:
    """To ONNX a size of 0 means the size that the axis had, so an empty result becomes a constant."""
    shape = onnx.graph.get_shape(onnx.node.output[0])
    if not shape or min(shape) != 0:
        return None
    return onnx.constant(np.zeros(shape, helper.tensor_dtype_to_np_dtype(onnx.dtype)))


@converts("Unpack")
def _unstack(onnx: Builder, x: Value) -> list[Value]:
    """From its second run on, an older ONNX Runtime, such as 1.17, corrupts a Split that has outputs to spare."""
    axis = onnx.node.get_attr_value("axis", 0)
    return [onnx.Gather(x, np.array(index), axis=axis) for index in range(len(onnx.node.output))]


@converts("Split", "SplitV")
def _split(onnx: Builder, *inputs: Value) -> list[Value] | None:
    """Take each piece as a Slice, for the same reason."""
    x, along = (inputs[1], 0) if onnx.node.type == "Split" else (inputs[0], 2)
    axis = onnx.node.inputs[along].get_tensor_value()
    shapes = list(map(onnx.graph.get_shape, onnx.node.output))
    if any(shape is None or shape[axis] < 0 for shape in shapes):
        return None
    edges = accumulate((shape[axis] for shape in shapes), initial=0)
    return [onnx.Slice(x, _integers(start), _integers(end), _integers(axis)) for start, end in pairwise(edges)]


@converts("LowerBound", "UpperBound")
def _search_sorted(onnx: Builder, ordered: Value, values: Value) -> Value:
    """Count the entries of each row [R, N] that come before each of its values [R, M]."""
    compare = onnx.Less if onnx.node.type == "LowerBound" else onnx.LessOrEqual
    before = compare(onnx.Unsqueeze(ordered, _integers(1)), onnx.Unsqueeze(values, _integers(2)))
    return onnx.reduce("ReduceSum", onnx.Cast(before, to=onnx.dtype), [2])


@converts("UnsortedSegmentSum", "UnsortedSegmentMax")
def _reduce_segments(onnx: Builder, x: Value, segments: Value, count: Value) -> Value | None:
    """Mask a copy of the values for each segment. This serves where each value has a segment of its own."""
    if onnx.graph.get_rank(x) != onnx.graph.get_rank(segments):
        return None
    numbers = onnx.Range(np.array(0), onnx.cast(count, np.int64), np.array(1))
    flat, owners = (onnx.Reshape(each, _integers(1, -1)) for each in (x, onnx.cast(segments, np.int64)))
    own = onnx.Equal(onnx.Unsqueeze(numbers, _integers(1)), owners)
    if onnx.node.type == "UnsortedSegmentSum":
        return onnx.reduce("ReduceSum", onnx.Where(own, flat, 0), [1])
    limits = (np.finfo if onnx.is_float else np.iinfo)(helper.tensor_dtype_to_np_dtype(onnx.dtype))
    return onnx.reduce("ReduceMax", onnx.Where(own, flat, limits.min), [1])


@converts("Conv2D")
def _convolve(onnx: Builder, x: Value, kernel: Value, bias: Value | None = None) -> Value | None:
    """ONNX Runtime has no Conv of float64. One along a series, [B, 1, N, C], is a matrix product of its windows."""
    height, width, channels, filters = onnx.graph.get_shape(kernel)
    settings = [onnx.node.get_attr_value(name) for name in ("padding", "data_format", "strides", "dilations")]
    plain = height == 1 and settings == [b"VALID", b"NHWC", [1] * 4, [1] * 4]
    if not plain or onnx.dtype != TensorProto.DOUBLE:
        return None
    count = onnx.Sub(onnx.Gather(onnx.Shape(x), np.array(2)), np.array(width - 1))
    starts = onnx.Range(np.array(0), count, np.array(1))
    windows = onnx.Gather(x, onnx.Add(onnx.Unsqueeze(starts, _integers(1)), np.arange(width)), axis=2)
    rows = onnx.Reshape(windows, _integers(0, 0, 0, width * channels))
    sums = onnx.MatMul(rows, onnx.Reshape(kernel, _integers(width * channels, filters)))
    return onnx.Add(sums, bias) if bias else sums
