"""A round's updates as one loop in the graph, with each minibatch shared among the cores.

XLA spreads only large operations over its threads, and a recurrent cell has none. So a minibatch is cut into shards of
whole sequences, which are differentiated side by side. Their gradients, weighted by their steps, add up to its own.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import numpy as np
import tensorflow as tf

from btprep.algorithms.adam import Adam, Descent, Terms
from btprep.compiling import Compiled, to_numpy, to_tensors
from btprep.graphs import Nest

LONGEST_CALL = 0.25  # seconds, since Ctrl-C is noticed only between calls
# Sequences in a shard. With fewer, a step of the cell is nearly all overhead; with more, it outgrows the caches.
SMALLEST_SHARD, LARGEST_SHARD = 4, 16
MOST_SHARDS = 64  # each is a call in the graph
COUNT = "count"  # the term that says how many steps the others are means of

Loss = Callable[[Nest, Nest], Terms]  # of some sequences, at the round's rates
Slope = tuple[tf.Tensor, Terms]  # the loss's gradient, and its terms


class Updates:
    """`loss` gives scalars from `weighted_means`, and may add terms [B] with a value for each sequence."""

    def __init__(self, adam: Adam, loss: Loss, *, cores: int, xla: bool) -> None:
        self._adam, self._loss, self._cores = adam, loss, cores
        self._slope = tf.function(self._shard_slope, jit_compile=xla, autograph=False)
        self._step = tf.function(self._joint_step, jit_compile=xla, autograph=False)
        self._compiled = Compiled(self._run, xla=False, xla_inside=xla)
        self._at_once = 1  # updates in a call. It follows their speed, and changes no result.

    def __call__(self, picks: Sequence[np.ndarray], batch: Nest, rates: Nest) -> tuple[Descent, Terms]:
        """A step down the loss for each of `picks`, which are rows of `batch`. Each term's values come in one array."""
        descent, arguments, reports = self._adam.begin(), to_tensors((batch, rates)), []
        for _, of_one_size in groupby(picks, len):
            rows, first = np.stack(list(of_one_size)), 0
            while first < len(rows):
                end, began = min(first + self._at_once, len(rows)), time.perf_counter()
                descent, terms = self._compiled(descent, rows, first, end, *arguments)
                reports.append(to_numpy(terms))
                self._at_once = max(int((end - first) * LONGEST_CALL / (time.perf_counter() - began)), 1)
                first = end
        return descent, {name: np.concatenate([x[name].ravel() for x in reports]) for name in reports[0]}

    def _run(
        self, descent: Descent, picks: tf.Tensor, first: tf.Tensor, end: tf.Tensor, batch: Nest, rates: Nest
    ) -> Nest:
        """The updates for `picks[first:end]`."""
        shards = shard_count(picks.shape[1], self._cores)

        def update(index: tf.Tensor, descent: Descent, reports: Nest) -> Nest:
            slopes = [self._slope(descent.weights, rows, batch, rates) for rows in tf.split(picks[index], shards)]
            descent, terms = self._step(descent, slopes, rates.learning_rate)
            return index + 1, descent, {name: x.write(index - first, terms[name]) for name, x in reports.items()}

        example = self._slope.get_concrete_function(descent.weights, tf.split(picks[0], shards)[0], batch, rates)
        names = [name for name in example.structured_outputs[1] if name != COUNT]
        start = first, descent, {name: tf.TensorArray(tf.float32, end - first) for name in names}
        _, descent, reports = tf.while_loop(lambda index, *_: index < end, update, start, parallel_iterations=1)
        return descent, {name: x.stack() for name, x in reports.items()}

    def _shard_slope(self, weights: tf.Tensor, rows: tf.Tensor, batch: Nest, rates: Nest) -> Slope:
        sequences = tf.nest.map_structure(lambda x: tf.gather(x, rows), batch)
        return self._adam.slope(weights, lambda: self._loss(sequences, rates))

    def _joint_step(self, descent: Descent, slopes: list[Slope], learning_rate: tf.Tensor) -> tuple[Descent, Terms]:
        counts = tf.stack([terms[COUNT] for _, terms in slopes])
        shares = tf.unstack(counts / tf.maximum(tf.reduce_sum(counts), 1))

        def mean(*parts: tf.Tensor) -> tf.Tensor:
            return tf.add_n([share * part for share, part in zip(shares, parts, strict=True)])

        gradients, reports = zip(*slopes, strict=True)
        terms = tf.nest.map_structure(lambda *xs: tf.concat(xs, 0) if xs[0].shape.rank else mean(*xs), *reports)
        return self._adam.step(descent, mean(*gradients), learning_rate), terms


def shard_count(sequences: int, cores: int) -> int:
    """Shards are equal, so that one compilation serves them all. With `cores=1` a minibatch stays whole."""
    turns = math.ceil(sequences / (cores * LARGEST_SHARD)) if cores > 1 else 1
    most = min(cores * turns, sequences // SMALLEST_SHARD, MOST_SHARDS)
    return next((count for count in range(most, 1, -1) if sequences % count == 0), 1)


def weighted_means(terms: Mapping[str, tf.Tensor], counted: tf.Tensor) -> Terms:
    """The mean of each term over the steps where `counted` is 1 and not 0."""
    count = tf.reduce_sum(counted)
    weight = counted / tf.maximum(count, 1)
    return {name: tf.reduce_sum(weight * term) for name, term in terms.items()} | {COUNT: count}
