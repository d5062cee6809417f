import keras
import numpy as np
import tensorflow as tf

from btprep.learning.optimiser import EPSILON, Adam


def test_flat_adam_follows_keras_and_moves_the_weights_only_on_commit():
    x = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
    ours, theirs = (
        keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]) for _ in "ab"
    )
    start = theirs.get_weights()
    ours.set_weights(start)
    adam, reference = (
        Adam(ours.trainable_weights, max_norm=0.5),
        keras.optimizers.Adam(0.05, epsilon=EPSILON, global_clipnorm=0.5),
    )

    optimiser_state = adam.begin()
    for _ in range(30):
        gradient, _ = adam.gradient(optimiser_state.weights, lambda: {"loss": tf.reduce_mean((ours(x) - 1) ** 2)})
        optimiser_state = adam.step(optimiser_state, gradient, 0.05)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((theirs(x) - 1) ** 2)
        reference.apply(tape.gradient(loss, theirs.trainable_weights), theirs.trainable_weights)

    np.testing.assert_array_equal(ours.get_weights()[0], start[0])
    adam.commit(optimiser_state)
    for weight, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(weight, expected, atol=1e-4)


def test_weight_decay_follows_adamw_and_spares_the_biases():
    x = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
    ours, theirs = (keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, bias_initializer="ones")]) for _ in "ab")
    ours.set_weights(theirs.get_weights())
    adam = Adam(ours.trainable_weights, max_norm=1e9, weight_decay=2.0)
    reference = keras.optimizers.AdamW(0.05, weight_decay=2.0, epsilon=EPSILON)
    reference.exclude_from_weight_decay(var_names=["bias"])
    state = adam.begin()
    for _ in range(10):
        state = adam.step(state, adam.gradient(state.weights, lambda: {"loss": tf.reduce_mean(ours(x) ** 2)})[0], 0.05)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(theirs(x) ** 2)
        reference.apply(tape.gradient(loss, theirs.trainable_weights), theirs.trainable_weights)
    np.testing.assert_allclose(state.weights, np.concatenate(theirs.get_weights(), axis=None), atol=1e-5)
