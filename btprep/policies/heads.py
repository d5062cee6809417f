"""From the core's output to a choice and a value."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from btprep.graphs import dense

# Added to the logit of the last action. An agent that explores by changing its mind at every bar meets little but fees,
# and learns to stay flat before it has held a position for long enough to see one pay.
INERTIA = 3.0


class Decision(NamedTuple):
    """A distribution over each asset's actions, and the value of the state."""

    log_probs: tf.Tensor  # [..., A, actions]
    value: tf.Tensor  # [...]

    def choose(self, noise: tf.Tensor) -> tf.Tensor:
        """A sample if `noise` is Gumbel's, or the most likely action if it is zero: [..., A]."""
        return tf.argmax(self.log_probs + noise, axis=-1, output_type=tf.int32)

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self.log_probs * tf.one_hot(action, self.log_probs.shape[-1]), axis=[-2, -1])

    def entropy(self) -> tf.Tensor:
        return -tf.reduce_sum(self.log_probs * tf.exp(self.log_probs), axis=[-2, -1])


class CategoricalHead(keras.layers.Layer):
    """[..., A, D] -> a `Decision`. All assets share its weights, and their values are averaged."""

    def __init__(self, actions: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.actions = actions

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        near_uniform = keras.initializers.VarianceScaling(1e-4)
        self.kernel = self.add_weight((input_shape[-1], self.actions + 1), near_uniform, name="kernel")
        self.bias = self.add_weight((self.actions + 1,), "zeros", name="bias")

    def call(self, x: tf.Tensor, last_action: tf.Tensor) -> Decision:
        outputs = dense(x, self.kernel) + self.bias
        logits = outputs[..., :-1] + INERTIA * tf.one_hot(last_action, self.actions)
        return Decision(tf.nn.log_softmax(logits), tf.reduce_mean(outputs[..., -1], axis=-1))
