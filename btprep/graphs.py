"""The few shapes of graph that the rest is made of, each in the form that XLA runs fastest."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Nest = Any  # tensors in tuples and dicts


def dense(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """x @ kernel over the last axis, as one flat matmul."""
    flat = tf.reshape(x, [-1, x.shape[-1]]) @ kernel
    return tf.reshape(flat, tf.concat([tf.shape(x)[:-1], [kernel.shape[1]]], axis=0))


def swap_time(nest: Nest) -> Nest:
    """[B, T, ...] <-> [T, B, ...]. Arrays are batch-first, except around a `scan`."""
    return tf.nest.map_structure(lambda x: tf.transpose(x, [1, 0, *range(2, len(x.shape))]), nest)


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
    first = tf.nest.flatten(xs)[0]
    length = tf.shape(first)[0] if first.shape[0] is None else first.shape[0]

    def step_at(count: Any, carry: Nest) -> tuple[Any, Nest, Nest]:
        row = length - 1 - count if reverse else count
        return row, *step(carry, tf.nest.map_structure(lambda x: x[row], xs))

    if static and first.shape[0] is not None:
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
