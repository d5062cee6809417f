"""Loops, reshapes and matrix products, each in the form that XLA runs and differentiates fastest."""

import math
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import optree
import tensorflow as tf

from btprep._runtime.internals import record_gradient, unrecorded

Nest = Any  # arrays in tuples and dicts


class Joined(NamedTuple):
    """Many arrays `[B, ...]`, flattened and side by side as one `[B, S]`. A graph then handles one, not hundreds."""

    values: Any

    @staticmethod
    def like(nest: Nest) -> type["Joined"]:
        """Return the subclass for the arrays of this nest, whose `widths` say how many columns each one fills."""
        return _joined_class(tuple(math.prod(x.shape[1:]) for x in optree.tree_leaves(unjoined(nest))))


@cache
def _joined_class(widths: tuple[int, ...]) -> type[Joined]:
    return type("Joined", (Joined,), {"widths": widths})


def unjoined(nest: Nest) -> Nest:
    """Split each `Joined` in a nest into its flattened arrays, in NumPy. Saved states hold them one after another."""

    def split(part: Any) -> Any:
        return np.split(np.asarray(part.values), np.cumsum(part.widths)[:-1], axis=1) if is_joined(part) else part

    def is_joined(part: Any) -> bool:
        return isinstance(part, Joined)

    return optree.tree_map(split, nest, is_leaf=is_joined)


def with_gradient(function: Callable[..., tuple[Any, Callable]]) -> Callable[..., Any]:
    """Decorate a function that returns its outputs and their backward pass, as `tf.custom_gradient` does.

    A `GradientTape` that is open during the call uses the given gradient. Any other differentiates the forward pass.
    """

    @wraps(function)
    def recorded(*inputs: Any) -> Any:
        tensors = [tf.convert_to_tensor(x) for x in inputs]
        with unrecorded():
            outputs, gradient = function(*tensors)
        record_gradient(function.__name__, tf.nest.flatten(outputs), tensors, gradient)
        return outputs

    return recorded


@with_gradient
def matmul(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Return x @ kernel, with the faster gradient of `kernel_gradient`."""
    return x @ kernel, lambda dy: (dy @ tf.transpose(kernel), kernel_gradient(x, dy))


def kernel_gradient(x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    """Return the kernel's gradient in `y = x @ kernel`, which is x^T @ dy: [..., C] and [..., D] -> [C, D].

    XLA hands a matmul of a transposed matrix to a slower library, whose threads hinder the other shards of an update.
    It does not do so after a transposition of three axes.
    """
    if x.shape[-1] > dy.shape[-1]:  # transposing the narrower one is cheaper
        return tf.transpose(kernel_gradient(dy, x))
    group = math.gcd(x.shape[:-1].num_elements() or 1, 8)
    transposed = tf.transpose(tf.reshape(x, [-1, group, x.shape[-1]]), [2, 0, 1])
    return tf.reshape(transposed, [x.shape[-1], -1]) @ tf.reshape(dy, [-1, dy.shape[-1]])


def dense(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Return x @ kernel over the last axis, as one flat matmul."""
    return map_rows(lambda rows: matmul(rows, kernel), x)


def map_rows(function: Callable[..., tf.Tensor], *xs: tf.Tensor) -> tf.Tensor:
    """Apply a function of matrices to arrays [..., C] that have the same leading axes."""
    leading = sizes_of(xs[0])[:-1]
    y = function(*(tf.reshape(x, [math.prod(leading), x.shape[-1]]) for x in xs))
    return tf.reshape(y, [*leading, y.shape[-1]])


def fold(x: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """Merge two axes, [B, A] -> [B * A] at `axis`, so that each asset becomes a sequence of its own."""
    sizes = sizes_of(x)
    return tf.reshape(x, [*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :]])


def unfold(x: tf.Tensor, assets: int, axis: int = 0) -> tf.Tensor:
    """Undo `fold`: [B * A] -> [B, A] at `axis`."""
    sizes = sizes_of(x)
    return tf.reshape(x, [*sizes[:axis], sizes[axis] // assets, assets, *sizes[axis + 1 :]])


def sizes_of(x: tf.Tensor) -> list[Any]:
    """List the sizes, as numbers where the graph knows them. A reshape cannot infer a -1 beside an axis of size 0."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def take(nest: Nest, index: Any) -> Nest:
    """Return `x[index]` for each array `x` in the nest."""
    return optree.tree_map(lambda x: x[index], nest)


def swap_time(nest: Nest) -> Nest:
    """Swap the first two axes, [B, T, ...] <-> [T, B, ...]. Arrays are batch-first, except around a `scan`."""
    return optree.tree_map(lambda x: tf.transpose(x, [1, 0, *range(2, len(x.shape))]), nest)


def tree_where(xp: ModuleType, where: Nest, fresh: Nest, old: Nest) -> Nest:
    """Select between two nests by rows: from `fresh` where the row is marked in `where`, and otherwise from `old`."""

    @cache
    def marks(rank: int) -> Nest:
        return xp.reshape(where, [*where.shape] + [1] * (rank - len(where.shape)))

    return tf.nest.map_structure(lambda x, y: y if x is y else xp.where(marks(len(y.shape)), x, y), fresh, old)


def scan(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]],
    carry: Nest,
    xs: Nest,
    *,
    static: bool = False,
    reverse: bool = False,
) -> tuple[Nest, Nest]:
    """Run `step(carry, x) -> (carry, y)` along the first axis of `xs`; return the last carry and the stacked `y`s.

    The graph is one loop, or if `static` a copy of `step` for each row.
    """
    first = optree.tree_leaves(xs)[0]
    length = tf.shape(first)[0] if first.shape[0] is None else first.shape[0]

    def step_at(count: Any, carry: Nest) -> tuple[Any, Nest, Nest]:
        row = length - 1 - count if reverse else count
        return row, *step(carry, take(xs, row))

    if first.shape[0] == 1 or (static and first.shape[0] is not None):
        ys = [None] * length
        for count in range(length):
            row, carry, ys[row] = step_at(count, carry)
        return carry, tf.nest.map_structure(lambda *rows: tf.stack(rows), *ys)

    def body(count: tf.Tensor, carry: Nest, arrays: Nest) -> tuple[tf.Tensor, Nest, Nest]:
        row, carry, y = step_at(count, carry)
        return count + 1, carry, tf.nest.map_structure(lambda array, value: array.write(row, value), arrays, y)

    example = step_at(0, carry)[2]  # only for its shapes: nothing uses it, so it is pruned from the graph
    arrays = tf.nest.map_structure(lambda y: tf.TensorArray(y.dtype, length, element_shape=y.shape), example)
    _, carry, arrays = tf.while_loop(
        lambda count, *_: count < length, body, (0, carry, arrays), maximum_iterations=length
    )
    return carry, tf.nest.map_structure(lambda array: array.stack(), arrays)
