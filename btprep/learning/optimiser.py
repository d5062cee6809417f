"""Adam on one flat vector of weights, and a round's updates as one loop in the graph.

Adam is a pure function, so an update has a few arguments however many layers there are, and changes no variable: the
policy's weights move once a round, in `commit`.

XLA spreads only large operations over its threads, and a recurrent cell has none. So a minibatch is cut into shards of
whole sequences, which are differentiated side by side. Their gradients, weighted by their steps, add up to its own.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from btprep._runtime.compiling import Compiled, to_numpy, to_tensors
from btprep._runtime.graphs import Nest
from btprep.errors import ConfigError

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-5

Terms = dict[str, tf.Tensor]  # scalars, among them "loss"

LONGEST_CALL = 0.25  # seconds, since Ctrl-C is noticed only between calls
# Sequences in a shard. With fewer, a step of the cell is nearly all overhead; with more, it outgrows the caches.
SMALLEST_SHARD, LARGEST_SHARD = 4, 16
MOST_SHARDS = 64  # each is a call in the graph
COUNT = "count"  # the term that says how many steps the others are means of

Loss = Callable[[Nest, Nest], Terms]  # of some sequences, at the round's rates
ShardResult = tuple[tf.Tensor, Terms]  # the loss's gradient, and its terms


class OptimiserState(NamedTuple):
    """The flat vector of weights, Adam's moments of its gradient, and the count of updates so far."""

    weights: tf.Tensor
    mean: tf.Tensor  # of recent gradients
    square: tf.Tensor  # the mean of their squares
    updates: tf.Tensor


def adam_step(before: OptimiserState, gradient: tf.Tensor, learning_rate: tf.Tensor, max_norm: float) -> OptimiserState:
    """Apply weights -= learning_rate * mean / sqrt(square), with Adam's bias correction."""
    gradient *= max_norm / tf.maximum(tf.norm(gradient), max_norm)
    mean = BETA_1 * before.mean + (1 - BETA_1) * gradient
    square = BETA_2 * before.square + (1 - BETA_2) * gradient**2
    updates = before.updates + 1
    size = learning_rate * tf.sqrt(1 - BETA_2**updates) / (1 - BETA_1**updates)
    return OptimiserState(before.weights - size * mean / (tf.sqrt(square) + EPSILON), mean, square, updates)


def gradient_spread(state: OptimiserState) -> tf.Tensor:
    """Return the root mean square of each weight's recent gradients, by which Adam divides its step."""
    return (tf.sqrt(state.square) + EPSILON) / tf.sqrt(1 - BETA_2**state.updates)


class Adam:
    """Adam's state for some weights. `begin` reads it as an `OptimiserState`, and `commit` writes one back."""

    def __init__(self, weights: Sequence[keras.Variable], max_norm: float, weight_decay: float = 0.0) -> None:
        if not weights:
            raise ConfigError(
                "Every weight of the policy is frozen. Set trainable = True on the parts that should learn."
            )
        self._weights, self._max_norm = list(weights), max_norm
        self.sizes = [math.prod(weight.shape) for weight in weights]  # of their parts of the flat vector
        kernels = np.repeat([len(weight.shape) > 1 and "bias" not in weight.name for weight in weights], self.sizes)
        self._decay = np.float32(weight_decay) * kernels if weight_decay else None
        shapes = {"mean": [sum(self.sizes)], "square": [sum(self.sizes)], "updates": []}
        self.variables = [keras.Variable(tf.zeros(shape), trainable=False, name=name) for name, shape in shapes.items()]
        self.begin = tf.function(self._read, autograph=False).get_concrete_function()
        self.commit = tf.function(self._write, autograph=False).get_concrete_function(self.begin())

    def gradient(
        self,
        weights: tf.Tensor,
        loss: Callable[[], Terms],
        penalty: Callable[[keras.StatelessScope], tf.Tensor] | None = None,
    ) -> tuple[tf.Tensor, Terms]:
        """Return the gradient of `loss` and any `penalty`, as if the layers held `weights`, and the loss's terms."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            with self.holding(weights) as scope:
                terms = loss()
                terms |= {"loss": terms["loss"] + penalty(scope)} if penalty else {}
        return tape.gradient(terms["loss"], weights), terms

    def step(self, before: OptimiserState, gradient: tf.Tensor, learning_rate: tf.Tensor) -> OptimiserState:
        if self._decay is not None:
            before = before._replace(weights=before.weights * (1 - learning_rate * self._decay))
        return adam_step(before, gradient, learning_rate, self._max_norm)

    def holding(self, flat: tf.Tensor) -> keras.StatelessScope:
        """Open a scope in which the layers act as if they held the weights `flat`."""
        return keras.StatelessScope(self._paired_with(flat), collect_losses=True)

    def _read(self) -> OptimiserState:
        flat = tf.concat([tf.reshape(tf.cast(weight, tf.float32), [-1]) for weight in self._weights], axis=0)
        return OptimiserState(flat, *(tf.identity(variable.value) for variable in self.variables))

    def _write(self, state: OptimiserState) -> None:
        for variable, value in [*self._paired_with(state.weights), *zip(self.variables, state[1:], strict=True)]:
            variable.assign(value)

    def _paired_with(self, flat: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        pieces = zip(self._weights, tf.split(flat, self.sizes), strict=True)
        return [(weight, tf.cast(tf.reshape(piece, weight.shape), weight.dtype)) for weight, piece in pieces]


class Updates:
    """Runs updates of Adam on a `loss`, which gives scalars from `weighted_means` and perhaps terms [B] as well."""

    def __init__(self, adam: Adam, loss: Loss, *, cores: int, xla: bool) -> None:
        self._adam, self._loss, self._cores = adam, loss, cores
        self._gradient = tf.function(self._shard_gradient, jit_compile=xla, autograph=False)
        self._step = tf.function(self._joint_step, jit_compile=xla, autograph=False)
        self._compiled = Compiled(self._run, xla=False)
        self._at_once = 1  # updates in a call. It follows their speed, and changes no result.

    def __call__(self, picks: Sequence[np.ndarray], batch: Nest, rates: Nest) -> tuple[OptimiserState, Terms]:
        """Take an update for each of `picks`, which are rows of `batch`. Each term's values come in one array."""
        state, arguments, reports = self._adam.begin(), to_tensors((batch, rates)), []
        for _, of_one_size in groupby(picks, len):
            rows, first = np.stack(list(of_one_size)), 0
            while first < len(rows):
                end, began = min(first + self._at_once, len(rows)), time.perf_counter()
                state, terms = self._compiled(state, rows, first, end, *arguments)
                reports.append(to_numpy(terms))
                self._at_once = max(int((end - first) * LONGEST_CALL / (time.perf_counter() - began)), 1)
                first = end
        return state, {name: np.concatenate([x[name].ravel() for x in reports]) for name in reports[0]}

    def _run(
        self, state: OptimiserState, picks: tf.Tensor, first: tf.Tensor, end: tf.Tensor, batch: Nest, rates: Nest
    ) -> Nest:
        """Take the updates for `picks[first:end]`."""
        shards = shard_count(picks.shape[1], self._cores)

        def update(index: tf.Tensor, state: OptimiserState, reports: Nest) -> Nest:
            results = [self._gradient(state.weights, rows, batch, rates) for rows in tf.split(picks[index], shards)]
            state, terms = self._step(state, results, rates["learning_rate"])
            return index + 1, state, {name: x.write(index - first, terms[name]) for name, x in reports.items()}

        example = self._gradient.get_concrete_function(state.weights, tf.split(picks[0], shards)[0], batch, rates)
        names = [name for name in example.structured_outputs[1] if name != COUNT]
        start = first, state, {name: tf.TensorArray(tf.float32, end - first) for name in names}
        _, state, reports = tf.while_loop(lambda index, *_: index < end, update, start, parallel_iterations=1)
        return state, {name: x.stack() for name, x in reports.items()}

    def _shard_gradient(self, weights: tf.Tensor, rows: tf.Tensor, batch: Nest, rates: Nest) -> ShardResult:
        sequences = tf.nest.map_structure(lambda x: tf.gather(x, rows), batch)
        return self._adam.gradient(weights, lambda: self._loss(sequences, rates))

    def _joint_step(
        self, state: OptimiserState, shard_results: list[ShardResult], learning_rate: tf.Tensor
    ) -> tuple[OptimiserState, Terms]:
        """Take one step of Adam on the shards' gradients, each weighted by its count of steps."""
        counts = tf.stack([terms[COUNT] for _, terms in shard_results])
        fractions = tf.unstack(counts / tf.maximum(tf.reduce_sum(counts), 1))

        def mean(*parts: tf.Tensor) -> tf.Tensor:
            return tf.add_n([fraction * part for fraction, part in zip(fractions, parts, strict=True)])

        gradients, reports = zip(*shard_results, strict=True)
        terms = tf.nest.map_structure(lambda *xs: tf.concat(xs, 0) if xs[0].shape.rank else mean(*xs), *reports)
        return self._adam.step(state, mean(*gradients), learning_rate), terms


def shard_count(sequences: int, cores: int) -> int:
    """Choose how many shards a minibatch has. They are equal, so that they compile once. One core gets one."""
    turns = math.ceil(sequences / (cores * LARGEST_SHARD)) if cores > 1 else 1
    most = min(cores * turns, sequences // SMALLEST_SHARD, MOST_SHARDS)
    return next((count for count in range(most, 1, -1) if sequences % count == 0), 1)


def weighted_means(terms: Mapping[str, tf.Tensor], counted: tf.Tensor) -> Terms:
    """Average each term over the steps where `counted` is 1 and not 0."""
    count = tf.reduce_sum(counted)
    weight = counted / tf.maximum(count, 1)
    return {name: tf.reduce_sum(weight * term) for name, term in terms.items()} | {COUNT: count}
