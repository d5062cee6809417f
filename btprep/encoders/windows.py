"""The slow, obvious way to encode a series, which works for any encoder."""

import keras
import tensorflow as tf


def encode_windows(encoder: keras.Layer, x: tf.Tensor, window: int) -> tf.Tensor:
    """Encode every window on its own, [B, N, C] -> [B, N - W + 1, D]."""
    steps = tf.shape(x)[1] - window + 1
    windows = tf.gather(x, tf.range(steps)[:, None] + tf.range(window), axis=1)
    encodings = encoder(tf.reshape(windows, [-1, window, x.shape[-1]]), training=False)
    return tf.reshape(encodings, [tf.shape(x)[0], steps, encodings.shape[-1]])
