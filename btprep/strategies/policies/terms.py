"""The terms that a `SparsePolicy` weighs: a constant, its features, their pairs and tails, and windows of the clock.

The score is linear in the weights. `Terms` lays all of them out as one vector, names them, and evaluates them in NumPy
for the regression. `SparseCell` computes the same score in the model.

Axes: C channels of features, K terms, R rows.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import matmul

CUTS = np.array([0.5, 1.0, 1.5, 2.0], np.float32)  # where a feature's tails begin. Each is a ramp 1 wide, to 1.
DAY = 86_400
WEEKDAYS = "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"


class Dial(NamedTuple):
    """A turn of the clock, cut into equal bins."""

    function: str
    seconds: int
    labels: Sequence[str]  # of each bin's start

    @property
    def directions(self) -> np.ndarray:
        """[2, bins]: the sine and cosine of each bin's middle, half a second early so that no bar lies on an edge."""
        angles = 2 * np.pi * ((np.arange(len(self.labels)) + 0.5) / len(self.labels) - 0.5 / self.seconds)
        return np.array([np.sin(angles), np.cos(angles)], np.float32)

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The first bin and the length of every window of up to half a turn."""
        bins = len(self.labels)
        return [(start, length) for start in range(bins) for length in range(1, bins // 2 + 1)]

    @property
    def windows(self) -> np.ndarray:
        """[bins, windows]: 1 where a bin lies in a window."""
        starts, lengths = np.array(self.spans).T
        return ((np.arange(len(self.labels))[:, None] - starts) % len(self.labels) < lengths).astype(np.float32)


DIALS = Dial("time_of_day", DAY, [f"{hour:02}:00" for hour in range(24)]), Dial("time_of_week", 7 * DAY, WEEKDAYS)


class Terms:
    """Every term that can be made of features with these `names`, in the order of `families`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, width = list(names), len(names)
        self.clocks = [  # each dial that the features have, with the channels of its sine and cosine
            (dial, [channel, self.names.index(cosine)])
            for dial in DIALS
            for channel, name in enumerate(names)
            if name.startswith(f"{dial.function}(")
            and name.endswith(").sin")
            and (cosine := name[:-3] + "cos") in names
        ]
        self._windows = [dial.windows for dial, _ in self.clocks]
        sizes = [1 + width, width**2, len(CUTS) * width, *(windows.shape[1] for windows in self._windows)]
        self.families = [range(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]
        self.count = sum(sizes)

    @property
    def look_alikes(self) -> list[np.ndarray]:
        """Return groups [G, n] of terms that differ little: a feature's tails, and the windows that start together."""
        _, _, tails, *clocks = map(np.array, self.families)
        starts = [own.reshape(len(dial.labels), -1) for own, (dial, _) in zip(clocks, self.clocks, strict=True)]
        return [tails.reshape(len(CUTS), -1).T, *starts]

    def sums(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the sums over the rows of term * y and of its square, [2, K], for `x` [R, C] and `y` [R]."""
        y, gates = np.stack([y, y * y]), np.tanh(x)
        plain = np.stack([x, x * x]) * y[..., None]
        tails = [np.stack([y[0] @ tail, y[1] @ (tail * tail)]) for tail in (_tail(x, cut) for cut in CUTS)]
        pairs = np.stack([gates.T @ plain[0], (gates * gates).T @ plain[1]]).reshape(2, -1)
        clocks = [
            np.stack([np.bincount(bins, each, len(windows)) for each in y]) @ windows
            for bins, windows in zip(self._bins(x), self._windows, strict=True)
        ]
        return np.concatenate([y.sum(axis=1, keepdims=True), plain.sum(axis=1), pairs, *tails, *clocks], axis=1)

    def values(self, x: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Return the terms with the ascending numbers `chosen`, which must include the first family: [R, chosen]."""
        _, pairs, tails, *clocks = (chosen[(chosen >= x.start) & (chosen < x.stop)] - x.start for x in self.families)
        (gate, gated), (cut, channel) = np.divmod(pairs, len(self.names)), np.divmod(tails, len(self.names))
        of_pairs, of_tails = np.tanh(x[:, gate]) * x[:, gated], _tail(x[:, channel], CUTS[cut])
        of_clocks = [each[:, own][bins] for each, own, bins in zip(self._windows, clocks, self._bins(x), strict=True)]
        return np.concatenate([np.ones_like(x[:, :1]), x, of_pairs, of_tails, *of_clocks], axis=1)

    def name(self, number: int) -> str:
        """Describe one term, as an expression where there is one."""
        family = next(index for index, numbers in enumerate(self.families) if number in numbers)
        place = number - self.families[family].start
        row, channel = divmod(place, len(self.names))
        if family == 0:
            return ["1", *self.names][place]
        if family == 1:
            return f"squash({self.names[row]}) * ({self.names[channel]})"
        if family == 2:
            return f"the tails of {self.names[channel]}, from {CUTS[row]:g} to {CUTS[row] + 1:g}"
        dial = self.clocks[family - 3][0]
        start, length = dial.spans[place]
        return f"bars that start from {dial.labels[start]} until {dial.labels[(start + length) % len(dial.labels)]}"

    def for_cell(self, weights: np.ndarray) -> tuple[float, list[np.ndarray]]:
        """Split the weights [K] into the constant, and the values of a `SparseCell`'s variables."""
        linear, pairs, tails, *clocks = (weights[x.start : x.stop] for x in self.families)
        by_bin = [windows @ own for windows, own in zip(self._windows, clocks, strict=True)]
        return linear[0], [linear[1:], *(x.reshape(-1, len(self.names)) for x in (pairs, tails)), *by_bin]

    def _bins(self, x: np.ndarray) -> list[np.ndarray]:
        return [(x[:, channels] @ dial.directions).argmax(axis=1) for dial, channels in self.clocks]


def _tail(x: np.ndarray, cut: Any) -> np.ndarray:
    """Return sign(x) * clip(abs(x) - cut, 0, 1)."""
    return np.minimum(np.maximum(x, -cut - 1), cut + 1) - np.minimum(np.maximum(x, -cut), cut)


def _row_sums(x: tf.Tensor) -> tf.Tensor:
    """Sum [B, C] to [B, 1] by a matrix product. Before a reduction, XLA would write out every intermediate array."""
    return x @ tf.ones([x.shape[-1], 1])


class InteractionCell(keras.layers.Layer):
    """sum over i of x[i] * (linear[i] + sum over j of tanh(x[j]) * pairs[j, i]): [B, C] -> [B, 1].

    Any input can turn any other's weight up or down. The output is linear in the weights, so they can start at 0, an L1
    penalty selects among them as in the lasso, and the mean of several cells is the cell with their mean weights.
    """

    state_size = ()

    def build(self, x_shape: tuple[Any, ...]) -> None:
        self.linear = self.add_weight((x_shape[-1],), "zeros", name="linear")
        self.pairs = self.add_weight((x_shape[-1], x_shape[-1]), "zeros", name="pairs")

    def call(self, x: tf.Tensor, states: Sequence[tf.Tensor], training: bool = False) -> tuple[tf.Tensor, tuple]:
        return _row_sums(x * (self.linear + matmul(tf.tanh(x), self.pairs))), ()


class SparseCell(InteractionCell):
    """An `InteractionCell` whose first inputs are the features of `terms`, with weights for their tails and clocks."""

    def __init__(self, terms: Terms, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.terms = terms

    def build(self, x_shape: tuple[Any, ...]) -> None:
        super().build(x_shape)
        self.tails = self.add_weight((len(CUTS), len(self.terms.names)), "zeros", name="tails")
        self.clocks = [self.add_weight((len(x.labels),), "zeros", name=x.function) for x, _ in self.terms.clocks]

    def call(self, x: tf.Tensor, states: Sequence[tf.Tensor], training: bool = False) -> tuple[tf.Tensor, tuple]:
        features = x[:, : len(self.terms.names)]
        ramps = sum(self.tails[row] * tf.clip_by_value(tf.abs(features) - cut, 0, 1) for row, cut in enumerate(CUTS))
        score = _row_sums(tf.where(features < 0, -ramps, ramps))[:, 0]
        for weights, (dial, (sine, cosine)) in zip(self.clocks, self.terms.clocks, strict=True):
            nearness = x[:, sine, None] * dial.directions[0] + x[:, cosine, None] * dial.directions[1]
            score += tf.gather(weights, tf.argmax(nearness, axis=-1))
        return super().call(x, states)[0] + score[:, None], ()
