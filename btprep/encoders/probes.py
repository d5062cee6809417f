"""Experiments on a user's network, which find out what it may be trusted with. None changes its weights."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf

from btprep.encoders.windows import encode_windows
from btprep.errors import BtprepWarning
from btprep.layers import CausalLayer

TOLERANCE = 1e-5  # of the largest output: above float32's rounding, and what training and backtests must agree to

Network = Callable[[tf.Tensor], tf.Tensor]
Examples = Callable[[int], np.ndarray]  # from a count of rows to a plausible input, [B, rows, C]


def noise(channels: int) -> Examples:
    return lambda rows: np.random.default_rng(0).normal(size=(4, rows, channels)).astype("float32")


def describe(layer: keras.Layer) -> str:
    return f"{type(layer).__name__} {layer.name!r}"


def headline(error: BaseException) -> str:
    """Keras wraps an error once for each layer around it, in bold and with its arguments."""
    lines = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()
    told = [line for line in lines if line.strip() and not line.startswith("Exception encountered")]
    return (told[0] if told else type(error).__name__)[:300].rstrip(".")


@contextmanager
def as_if_trained(layer: keras.Layer) -> Iterator[None]:
    """With noise on its weights, since one that starts at zero hides a path that training will open."""
    rng = np.random.default_rng(0)
    shaken = [(w, w + rng.normal(0, math.prod(w.shape[:-1]) ** -0.5 / 2, w.shape)) for w in layer.trainable_weights]
    with keras.StatelessScope(shaken), warnings.catch_warnings():
        warnings.simplefilter("ignore", BtprepWarning)  # short inputs are meant
        yield


def look_ahead(layer: keras.Layer, x: np.ndarray) -> str | None:
    """Names the layer, or the part of it, whose output depends on a later row, if there is one."""
    with as_if_trained(layer):
        if not _sees_later_rows(layer, x):
            return None
        for part in reversed(layer._flatten_layers(include_self=False)):  # the innermost first
            shape = (part.get_build_config() or {}).get("input_shape", ())
            takes_a_series = len(shape) == 3 and isinstance(shape[2], int) and shape[1] in (None, x.shape[1])
            if takes_a_series and _sees_later_rows(part, np.exp(noise(shape[2])(x.shape[1]))):
                return describe(part)
    return describe(layer)


def mixes_batch(layer: keras.Layer, x: np.ndarray) -> bool:
    """Whether one item's output depends on the others in its batch."""
    with as_if_trained(layer):
        whole, beside_others = (np.asarray(layer(batch))[0] for batch in (x, np.concatenate([x[:1], 3 * x[1:]])))
    return not np.allclose(whole, beside_others, rtol=0, atol=TOLERANCE * np.abs(whole).max(), equal_nan=True)


def measure_lookback(layer: keras.Layer, examples: Examples, limit: int) -> float:
    """The rows after which a stretch equals a full pass, or infinity if that is not within `limit`."""
    parts = layer._flatten_layers()
    if any(
        isinstance(part, keras.layers.RNN) for part in parts
    ):  # it can learn to remember for longer than it does now
        return math.inf
    # An experiment can miss a faint path that training will strengthen, so known layers are taken at their word.
    known, rows = sum(map(_known_lookback, parts)), 256
    with as_if_trained(layer):
        while known <= limit and rows <= 4 * limit:
            x, cut = examples(rows), rows // 4 + 1
            unsettled = _rows_that_differ(np.asarray(layer(x[:, cut:])), np.asarray(layer(x))[:, cut:])
            measured = int(unsettled.max(initial=-1)) + 1
            if max(known, measured) < rows // 4:
                return max(known, measured)
            rows *= 2
    return math.inf


def fast_path_fault(encoder: keras.Layer, window: int, examples: Examples) -> str | None:
    """Why `encode_series` cannot stand in for encoding each window, if it cannot."""
    x, middle = tf.constant(examples(window + 8), tf.float32), 4
    with as_if_trained(encoder):
        slow = encode_windows(encoder, x, window).numpy()
        try:
            with tf.GradientTape() as tape:
                tape.watch(x)
                fast = encoder.encode_series(x)
                one = fast[:, middle] ** 2
        except Exception as error:  # whatever the user's code raises
            return f"it cannot run on more bars than one window ({headline(error)})"
        if fast.shape != slow.shape:
            return f"it turns {x.shape.as_list()} into {fast.shape.as_list()}, not {list(slow.shape)}"
        pull = np.abs(tf.convert_to_tensor(tape.gradient(one, x, unconnected_gradients="zero"))).max(axis=(0, 2))
    if pull[middle + window :].max() > 1e-7 * pull.max():
        return "it looks at later bars"
    if pull[:middle].max() > 1e-7 * pull.max():
        return f"it reaches back further than the window of {window} bars"
    if len(_rows_that_differ(fast.numpy(), slow)):
        return "its output depends on where the window starts, as with a position embedding"
    return None


def xla_fault(network: Network, x: np.ndarray, weights: list[keras.Variable]) -> str | None:
    """Why XLA cannot compile the network or its gradient, if it cannot. This stops short of the slow part."""

    @tf.function(jit_compile=True, autograph=False)
    def forward_and_back(x: tf.Tensor) -> tuple:
        with tf.GradientTape() as tape:
            y = network(x)
        return y, tape.gradient(y, [weight.value for weight in weights], unconnected_gradients="zero")

    try:
        forward_and_back.experimental_get_compiler_ir(tf.constant(x))(stage="hlo")
    except (ValueError, tf.errors.OpError) as error:
        return headline(error)
    return None


def _sees_later_rows(layer: keras.Layer, x: np.ndarray) -> bool:
    whole = np.asarray(layer(x))
    if whole.shape[:2] != x.shape[:2] or whole.ndim != 3:
        return False
    for cut in (x.shape[1] // 2, x.shape[1] // 2 + 1, x.shape[1] - 1):
        changed = np.concatenate([x[:, :cut], 3 * x[::-1, cut:]], axis=1)
        if len(_rows_that_differ(np.asarray(layer(changed))[:, :cut], whole[:, :cut])):
            return True
    return False


def _rows_that_differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.flatnonzero(~np.isclose(a, b, rtol=0, atol=TOLERANCE * np.abs(b).max(), equal_nan=True).all(axis=(0, 2)))


def _known_lookback(layer: keras.Layer) -> float:
    if isinstance(layer, CausalLayer):
        return layer.lookback
    if isinstance(layer, keras.layers.Conv1D):
        return (layer.kernel_size[0] - 1) * layer.dilation_rate[0]
    return 0
