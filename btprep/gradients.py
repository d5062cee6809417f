"""Hand-written backward passes: how to declare one, and the one that every matmul of weights needs."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record


def with_gradient(function: Callable[..., tuple[Any, Callable]]) -> Callable[..., Any]:
    """Like `tf.custom_gradient`, which keeps every graph that it is used in for ever: 40 MB an agent.

    A `GradientTape` that is open during the call uses the given gradient. Any other differentiates the forward pass.
    """

    @wraps(function)
    def recorded(*inputs: Any) -> Any:
        tensors = [tf.convert_to_tensor(x) for x in inputs]
        with record.stop_recording():
            outputs, gradient = function(*tensors)
        record.record_operation(function.__name__, tf.nest.flatten(outputs), tensors, gradient)
        return outputs

    return recorded


@with_gradient
def matmul(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    return x @ kernel, lambda dy: (dy @ tf.transpose(kernel), kernel_gradient(x, dy))


def kernel_gradient(x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    """x^T @ dy over all leading axes, [..., C] and [..., D] -> [C, D]: the kernel's gradient in `y = x @ kernel`.

    XLA hands a matmul of a transposed matrix to a slower library, whose threads hinder the other shards of an update.
    It does not do so after a transposition of three axes.
    """
    if x.shape[-1] > dy.shape[-1]:  # transposing the narrower one is cheaper
        return tf.transpose(kernel_gradient(dy, x))
    group = math.gcd(x.shape[:-1].num_elements() or 1, 8)
    transposed = tf.transpose(tf.reshape(x, [-1, group, x.shape[-1]]), [2, 0, 1])
    return tf.reshape(transposed, [x.shape[-1], -1]) @ tf.reshape(dy, [-1, dy.shape[-1]])
