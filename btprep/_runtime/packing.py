"""Packs a nest of arrays into one flat vector, and unpacks it. Only tensors make it load TensorFlow.

Each array that crosses into TensorFlow or back holds the GIL for longer than a small graph runs, so they cross as one.
"""

import math
from itertools import accumulate
from typing import Any

import numpy as np
import optree

Nest = Any  # arrays in tuples and dicts

_NUMPY = np.ndarray, np.generic, int, float


class Packing:
    """Packs nests like `example` into float64 vectors, which hold float32, int32 and bool values exactly.

    Leaves go in the order of a tuple's fields and of a dict's sorted keys. A trader's saved state depends on that.
    """

    def __init__(self, example: Nest) -> None:
        leaves, self._structure = optree.tree_flatten(example)
        leaves = [x if hasattr(x, "dtype") else np.asarray(x) for x in leaves]
        self._dtypes = [getattr(x.dtype, "as_numpy_dtype", x.dtype) for x in leaves]
        self._shapes = [tuple(x.shape) for x in leaves]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._slices = [slice(end - size, end) for end, size in zip(accumulate(self._sizes), self._sizes, strict=True)]
        self.size = sum(self._sizes)

    def pack(self, nest: Nest) -> Any:
        """Return the vector: a tensor if `nest` holds any, and otherwise a NumPy array."""
        leaves = optree.tree_leaves(nest)
        if all(isinstance(x, _NUMPY) for x in leaves):
            return np.concatenate(leaves, axis=None, dtype=np.float64)
        import tensorflow as tf

        flat, leaves = tf.constant([-1]), (tf.cast(x, tf.float64) for x in leaves)
        return tf.concat([x if x.shape.rank == 1 else tf.reshape(x, flat) for x in leaves], axis=0)

    def unpack(self, vector: Any) -> Nest:
        """Return the nest: tensors from a tensor, and NumPy arrays from the start of a NumPy array."""
        if isinstance(vector, np.ndarray):
            parts = zip(self._slices, self._shapes, self._dtypes, strict=True)
            leaves = [vector[part].reshape(shape).astype(dtype, copy=False) for part, shape, dtype in parts]
        else:
            import tensorflow as tf

            shapes = {x: tf.constant(x, tf.int32) for x in dict.fromkeys(self._shapes) if len(x) != 1}  # one each
            pieces = zip(tf.split(vector, self._sizes), self._shapes, self._dtypes, strict=True)
            leaves = [tf.cast(tf.reshape(x, shapes[to]) if to in shapes else x, dtype) for x, to, dtype in pieces]
        return self._structure.unflatten(leaves)

    def places(self) -> Nest:
        """Return a nest like the example, in which each value is its own index in the vector."""
        parts = zip(self._slices, self._shapes, strict=True)
        return self._structure.unflatten([np.arange(part.start, part.stop).reshape(shape) for part, shape in parts])
