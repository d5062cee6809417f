"""Tests of a user's network for look-ahead, batch mixing, lookback and XLA support. None changes its weights."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from btprep._runtime.internals import layers_in
from btprep.encoders.series import encode_windows
from btprep.errors import BtprepWarning
from btprep.layers import CausalLayer

TOLERANCE = 1e-5  # of the largest output: above float32's rounding, and what training and backtests must agree to
MAX_ROWS, RECURRENT_ROWS = 2**17, 64  # a recurrent layer is slow to probe, and has no fixed lookback to cover

Network = Callable[[tf.Tensor], tf.Tensor]
Examples = Callable[[int], np.ndarray]  # from a count of rows to a plausible input, [B, rows, C]


def noise(channels: int) -> Examples:
    """Return a function that makes fixed Gaussian input with this many channels."""
    return lambda rows: np.random.default_rng(0).normal(size=(4, rows, channels)).astype("float32")


def describe(layer: keras.Layer) -> str:
    """Name a layer for a message."""
    return f"{type(layer).__name__} {layer.name!r}"


def headline(error: BaseException) -> str:
    """Return the first line of an error that gives its cause, past the lines that Keras adds for each layer."""
    lines = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()
    told = [line for line in lines if line.strip() and not line.startswith("Exception encountered")]
    return (told[0] if told else type(error).__name__)[:300].rstrip(".")


@contextmanager
def as_if_trained(layer: keras.Layer) -> Iterator[None]:
    """Add noise to the weights for the block, since one that starts at zero hides a path that training will open."""
    rng = np.random.default_rng(0)
    perturbed = [(w, w + rng.normal(0, math.prod(w.shape[:-1]) ** -0.5 / 2, w.shape)) for w in layer.trainable_weights]
    with keras.StatelessScope(perturbed), _in_full_precision(), any_index(layer), short_inputs_allowed():
        yield


def short_inputs_allowed() -> AbstractContextManager:
    """Return a context that silences btprep's warnings, since the checks feed a layer short inputs on purpose."""
    return warnings.catch_warnings(action="ignore", category=BtprepWarning)


@contextmanager
def any_index(layer: keras.Layer) -> Iterator[None]:
    """Let each `Embedding` in the layer take any number for the block, since the checks feed it made-up values."""
    embeddings = [part for part in layers_in(layer) if isinstance(part, keras.layers.Embedding)]
    with ExitStack() as stack:
        for part in embeddings:
            stack.enter_context(patched(part, "call", partial(_wrapped_round, part.call, part.input_dim)))
        yield


def _wrapped_round(look_up: Network, count: int, indices: tf.Tensor) -> tf.Tensor:
    return look_up(tf.cast(indices, tf.int32) % count)


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an object another attribute for the block, without Keras tracking it."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


@contextmanager
def _in_full_precision() -> Iterator[None]:
    """Switch off TensorFloat-32, which recent GPUs use by default and which is far coarser than `TOLERANCE`."""
    usual = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(usual)


def part_that_looks_ahead(layer: keras.Layer, x: np.ndarray) -> str | None:
    """Name the layer, or the part of it, whose output depends on a later row, if there is one.

    This is for networks. `layers.causality.look_ahead` is for indicators: it is exact, and plants spikes and NaNs,
    which masked attention lets through to earlier rows though it learns nothing from later ones.
    """
    with as_if_trained(layer):
        if not _sees_later_rows(layer, x):
            return None
        for part in reversed(layers_in(layer, itself=False)):  # the innermost first
            shape = (part.get_build_config() or {}).get("input_shape", ())
            takes_a_series = len(shape) == 3 and isinstance(shape[2], int) and shape[1] in (None, x.shape[1])
            if takes_a_series and _sees_later_rows(part, np.exp(noise(shape[2])(x.shape[1]))):
                return describe(part)
    return describe(layer)


def batch_fault(layer: keras.Layer, x: np.ndarray, call: Network | None = None) -> str | None:
    """Say how the layer, or a `call` of it, misreads the axes of a batch `[B, W, C]`, as by mixing its items."""
    with as_if_trained(layer):
        batches = x, x, np.concatenate([x[:1], 3 * x[1:]])
        first, again, beside_others = (np.asarray((call or layer)(batch)) for batch in batches)
    if part := _part_with_channels_first(layer):
        return (
            f"would work across the features and not along the bars, since {part} takes channels_first from Keras's "
            'settings. Call keras.config.set_image_data_format("channels_last") before making it'
        )
    if not np.allclose(first, again, rtol=TOLERANCE, atol=0, equal_nan=True):
        return "gives another result when it is called again. Draw nothing at random"
    if not np.allclose(first[0], beside_others[0], rtol=100 * TOLERANCE, atol=TOLERANCE / 10, equal_nan=True):
        return "mixes the items of a batch, which hold later bars. Check the axis of each mean and sum"
    return None


def takes_any_scale(encoder: keras.Layer, x: np.ndarray) -> bool:
    """Tell whether an encoder normalises its windows or looks values up, so that its input need not be near 1.

    The output of any other explodes on inputs like prices, or saturates and stops varying.
    """
    if any(isinstance(part, keras.layers.Embedding | keras.layers.Normalization) for part in layers_in(encoder)):
        return True
    usual, on_prices = (np.median(np.std(encoder(each), axis=0)) for each in (x, 1e3 * (100 + x)))
    return bool(usual / 3 < on_prices < usual * 3)


def rows_to_probe(layer: keras.Layer, at_least: int) -> int:
    """Choose an input length that covers every path through the layers whose lookback is known."""
    known = _known_lookback(layer)
    return RECURRENT_ROWS if math.isinf(known) else min(max(at_least, 4 * int(known)), MAX_ROWS)


def measure_lookback(layer: keras.Layer, x: np.ndarray) -> float:
    """Count the rows after which a segment equals a full pass. It is infinite past half of `x`."""
    cut = x.shape[1] // 4 + 1
    with as_if_trained(layer):
        unsettled = _rows_that_differ(np.asarray(layer(x[:, cut:])), np.asarray(layer(x))[:, cut:])
    measured = int(unsettled.max(initial=-1)) + 1
    # An experiment can miss a faint path that training will strengthen, so known layers are taken at their word.
    return max(measured, _known_lookback(layer)) if measured <= x.shape[1] // 2 else math.inf


def fast_path_fault(encoder: keras.Layer, window: int, examples: Examples) -> str | None:
    """Say why `encode_series` cannot stand in for encoding each window, if it cannot."""
    if math.isinf(_known_lookback(encoder)):
        return "it is recurrent, so it can learn to reach back further than the window"
    margin = rows_to_probe(encoder, min(4 * window, 1024))  # on both sides of the window whose encoding is traced
    x = tf.constant(examples(window + 2 * margin), tf.float32)
    with as_if_trained(encoder):
        slow = encode_windows(encoder, x[:, margin : margin + window + 3], window).numpy()
        try:
            with tf.GradientTape() as tape:
                tape.watch(x)
                fast = encoder.encode_series(x)
                traced = fast[:, margin : margin + 1] ** 2
        except Exception as error:  # whatever the user's code raises
            return f"it cannot run on more bars than one window ({headline(error)})"
        if fast.shape != (expected := [len(slow), 2 * margin + 1, slow.shape[2]]):
            return f"it turns {x.shape.as_list()} into {fast.shape.as_list()}, not {expected}"
        gradient = tape.gradient(traced, x, unconnected_gradients="zero")
    sensitivity = np.abs(tf.convert_to_tensor(gradient)).max(axis=(0, 2))
    if sensitivity[-margin:].max() > 1e-7 * sensitivity.max():
        return "it looks at later bars"
    if sensitivity[:margin].max() > 1e-7 * sensitivity.max():
        return f"it reaches back further than the window of {window} bars"
    if len(_rows_that_differ(fast[:, margin : margin + 4].numpy(), slow)):
        return "its output depends on where the window starts, as with a position embedding"
    return None


def xla_fault(network: Network, x: np.ndarray, weights: list[keras.Variable]) -> str | None:
    """Say why XLA cannot compile the network or its gradient, if it cannot. It skips the slow part of compiling."""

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


def _part_with_channels_first(layer: keras.Layer) -> str | None:
    """Name a convolution or pooling layer that is channels_first, if that is Keras's default and so may be unmeant."""
    if keras.config.image_data_format() != "channels_first":
        return None
    parts = [part for part in layers_in(layer) if not isinstance(part, keras.layers.Flatten)]
    return next((describe(part) for part in parts if getattr(part, "data_format", None) == "channels_first"), None)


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
    """Find the rows that differ, judging each channel on its own scale so that a volume cannot hide a return."""
    largest = np.abs(b).max(axis=(0, 1))
    allowed = TOLERANCE * np.maximum(largest, np.minimum(largest.max(), 1) / 10)  # a quiet channel still rounds
    return np.flatnonzero((np.abs(a - b) > allowed).any(axis=(0, 2)))


def _known_lookback(layer: keras.Layer) -> float:
    """Bound the lookback of the layers for which it is known. A recurrent one may learn to remember for any time."""
    if isinstance(layer, CausalLayer):
        return layer.lookback
    if isinstance(layer, keras.layers.RNN):
        return math.inf
    if isinstance(layer, keras.layers.Conv1D | keras.layers.DepthwiseConv1D | keras.layers.SeparableConv1D):
        return (layer.kernel_size[0] - 1) * layer.dilation_rate[0]
    return sum(map(_known_lookback, layers_in(layer, itself=False, nested=False)))
