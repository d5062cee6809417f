"""Heads turn the core's output into a choice and a value: for a few positions, any amount, DQN, or `Direct`."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.graphs import dense, fold, unfold
from btprep.errors import ConfigError

# Added to the logit of the last action. An agent that explores by changing its mind at every bar meets little but fees,
# and learns to stay flat before it has held a position for long enough to see one pay.
INERTIA = 3.0

# A Gaussian's mean may pass the limits, -1 and 1, by a little, so that the most likely action can reach them.
MEAN_LIMIT = 1.25
LOG_ROOT_TAU = math.log(math.tau) / 2

FIRST_BAND = 0.05  # of half the range of positions
LARGEST_SIZE = 3.0  # times a usual position, however calm the asset

HeadKind = Literal["policy", "q", "direct"]  # the chances of actions, their values, or an aim


class Categorical(NamedTuple):
    """A distribution over each asset's actions, and the value of the state. Actions are [..., A]."""

    log_probs: tf.Tensor  # [..., A, actions]
    value: tf.Tensor  # [...]

    def choose(self, noise: tf.Tensor) -> tf.Tensor:
        """Draw a sample, given the head's noise, or the most likely action, given zeros."""
        return tf.argmax(self.log_probs + noise, axis=-1, output_type=tf.int32)

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        return _sum_over_taken(self.log_probs, action)

    def entropy(self) -> tf.Tensor:
        return -tf.reduce_sum(self.log_probs * tf.exp(self.log_probs), axis=[-2, -1])

    def unless(self, forced: tf.Tensor) -> "Categorical":
        """Replace the distribution of each `forced` asset, [..., A], by a constant, so that it gives no gradient."""
        even = -math.log(self.log_probs.shape[-1])
        return self._replace(log_probs=tf.where(forced[..., None], even, self.log_probs))

    def table(self, positions: Sequence[float]) -> dict[Any, np.ndarray]:
        """Return the output as named columns for the user, which here are the probability of each position."""
        return {position: np.exp(self.log_probs[..., index]) for index, position in enumerate(positions)}


class Gaussian(NamedTuple):
    """A normal distribution over each asset's action, and the value of the state. Its methods are `Categorical`'s."""

    mean: tf.Tensor  # [..., A]
    log_std: tf.Tensor  # [..., A]
    value: tf.Tensor

    def choose(self, noise: tf.Tensor) -> tf.Tensor:
        return self.mean + tf.exp(self.log_std) * noise[..., 0]

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        distance = (action - self.mean) * tf.exp(-self.log_std)
        return -tf.reduce_sum(distance**2 / 2 + self.log_std + LOG_ROOT_TAU, axis=-1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self.log_std + LOG_ROOT_TAU + 0.5, axis=-1)

    def unless(self, forced: tf.Tensor) -> "Gaussian":
        return self._replace(mean=tf.where(forced, 0.0, self.mean), log_std=tf.where(forced, 0.0, self.log_std))

    def table(self, positions: Sequence[float]) -> dict[Any, np.ndarray]:
        middle, half = middle_and_half(positions)
        return {"mean": middle + half * self.mean, "std": half * np.exp(self.log_std)}


class ActionValues(NamedTuple):
    """What each action is worth. Assets choose apart, and what they give up against their best actions adds up."""

    advantages: tf.Tensor  # [..., A, actions], 0 for the best action and less for the others
    value: tf.Tensor  # [...] of taking the best actions

    def choose(self, noise: tf.Tensor) -> tf.Tensor:
        return tf.argmax(self.advantages + noise, axis=-1, output_type=tf.int32)

    def of(self, action: tf.Tensor) -> tf.Tensor:
        return self.value + _sum_over_taken(self.advantages, action)

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        """Q-learning has no use for the chance of an action, so none is recorded."""
        return tf.zeros_like(self.value)

    def unless(self, forced: tf.Tensor) -> "ActionValues":
        return self._replace(advantages=tf.where(forced[..., None], 0.0, self.advantages))

    def table(self, positions: Sequence[float]) -> dict[Any, np.ndarray]:
        values = self.value[..., None, None] + self.advantages
        return {position: values[..., index] for index, position in enumerate(positions)}


class Aim(NamedTuple):
    """An action to aim for, and a band around it within which the last action stands. Nothing is left to chance."""

    aim: tf.Tensor  # [..., A]
    band: tf.Tensor  # [..., A]
    last_action: tf.Tensor  # [..., A]
    value: tf.Tensor  # [...] 0, as it has no value function; NaN if an aim is

    def choose(self, noise: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(self.last_action, self.aim - self.band), self.aim + self.band)

    def unless(self, forced: tf.Tensor) -> "Aim":
        return self._replace(aim=tf.where(forced, 0.0, self.aim))

    def table(self, positions: Sequence[float]) -> dict[Any, np.ndarray]:
        middle, half = middle_and_half(positions)
        return {"aim": middle + half * self.aim, "band": half * self.band}


def middle_and_half(positions: Sequence[float]) -> tuple[float, float]:
    """Return the position that an action of 0 stands for, and what an action of 1 adds to it."""
    return (max(positions) + min(positions)) / 2, (max(positions) - min(positions)) / 2


def size_for(xp: ModuleType, risk: Any, usual: Any, power: Any) -> Any:
    """Return the size of a position with this volatility, as a multiple of one with the usual volatility."""
    return xp.maximum(risk / usual, 1 / LARGEST_SIZE) ** -power


def _sum_over_taken(by_action: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(by_action * tf.one_hot(action, by_action.shape[-1]), axis=[-2, -1])


Distribution = Categorical | Gaussian
HeadOutput = Distribution | ActionValues | Aim


class LinearHead(keras.layers.Layer):
    """One linear layer from the core to the outputs. All assets share its weights, and their values are averaged."""

    kind: HeadKind = "policy"

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size, self.width = size, size + 1

    def build(self, actor_shape: tuple[int | None, ...]) -> None:
        near_zero = keras.initializers.VarianceScaling(1e-4)
        self.kernel = self.add_weight((actor_shape[-1], self.width), near_zero, name="kernel")
        self.bias = self.add_weight((self.width,), "zeros", name="bias")

    def _project(self, actor: tf.Tensor, critic: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        """Project [..., A, D] onto the distribution's parameters [..., A, size], and the value [...]."""
        outputs = dense(actor, self.kernel) + self.bias
        values = outputs if critic is None else dense(critic, self.kernel) + self.bias
        return outputs[..., :-1], tf.reduce_mean(values[..., -1], axis=-1)


class CategoricalHead(LinearHead):
    """An action is the index of one of `size` positions."""

    no_action = np.int32(-1)
    inertia = INERTIA

    def call(self, actor: tf.Tensor, critic: tf.Tensor | None, last_action: tf.Tensor) -> HeadOutput:
        logits, value = self._project(actor, critic)
        return Categorical(tf.nn.log_softmax(logits + self.inertia * self.as_input(last_action)), value)

    def as_input(self, action: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(action, self.size)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.gumbel(size=(*shape, self.size))

    def target(self, action: tf.Tensor, positions: Sequence[float]) -> tf.Tensor:
        return tf.gather(tf.constant(positions, tf.float64), action)


class QHead(CategoricalHead):
    """Duelling: Q = V + the action's score - the mean score, so V learns from every step, whatever the action."""

    kind: HeadKind = "q"

    def call(self, actor: tf.Tensor, critic: tf.Tensor | None, last_action: tf.Tensor) -> ActionValues:
        scores, value = self._project(actor, critic)
        best, mean = tf.reduce_max(scores, axis=-1), tf.reduce_mean(scores, axis=-1)
        return ActionValues(scores - best[..., None], value + tf.reduce_sum(best - mean, axis=-1))


class GaussianHead(LinearHead):
    """An action from -1 to 1 spans the lowest position to the highest. One beyond those is clipped.

    An action of several numbers lies along the axis of the assets, and one core chooses them all.
    """

    no_action = np.float32(0)

    def build(self, actor_shape: tuple[int | None, ...]) -> None:
        super().build(actor_shape)
        shape = (self.size,) if self.size > 1 else ()
        self.log_std = self.add_weight(shape, keras.initializers.Constant(math.log(0.5)), name="log_std")

    def call(self, actor: tf.Tensor, critic: tf.Tensor | None, last_action: tf.Tensor) -> Gaussian:
        outputs, value = self._project(actor, critic)
        mean = MEAN_LIMIT * tf.tanh(fold(outputs, axis=len(outputs.shape) - 2))
        return Gaussian(mean, self.log_std + tf.zeros_like(mean), value)

    def as_input(self, action: tf.Tensor) -> tf.Tensor:
        return unfold(tf.clip_by_value(action, -1, 1), self.size, axis=len(action.shape) - 1)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal((*shape, 1))

    def target(self, action: tf.Tensor, positions: Sequence[float]) -> tf.Tensor:
        fraction = (tf.cast(tf.clip_by_value(action, -1, 1), tf.float64) + 1) / 2
        return min(positions) + fraction * (max(positions) - min(positions))


class AimHead(keras.layers.Layer):
    """The head that `Direct` trains: it trades to the edge of a learned no-trade band around its aim.

    An action from -1 to 1 spans the positions, and if `discrete` is rounded to one of them. A core with one output
    gives the aim's score itself. A head that is `sized` multiplies the score and the band by
    (usual_risk / risk) ** risk_power, so that a volatile asset or time holds less.
    """

    kind: HeadKind = "direct"
    no_action = np.float32(0)
    width = 1

    def __init__(self, discrete: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.discrete, self.sized = discrete, False

    def build(self, actor_shape: tuple[int | None, ...]) -> None:
        width, small = actor_shape[-1], keras.initializers.VarianceScaling(1e-2)
        self.kernel = None if width == 1 else self.add_weight((width, 1), small, name="kernel")
        self.bias = self.add_weight((), "zeros", name="bias")
        self.log_band = self.add_weight((), keras.initializers.Constant(math.log(FIRST_BAND)), name="log_band")
        self.gain = self.add_weight((), "ones", trainable=False, name="gain")  # less where weights share the equity
        self.flat = self.add_weight((), "zeros", trainable=False, name="flat")  # 1 if it is to hold no position
        if self.sized:
            self.usual_risk = self.add_weight((), "ones", trainable=False, name="usual_risk")
            self.risk_power = self.add_weight((), "zeros", trainable=False, name="risk_power")

    def call(
        self, actor: tf.Tensor, critic: tf.Tensor | None, last_action: tf.Tensor, risk: tf.Tensor | None = None
    ) -> Aim:
        score = (actor if self.kernel is None else dense(actor, self.kernel))[..., 0] + self.bias
        size = tf.convert_to_tensor(self.gain)
        if risk is not None:
            size *= size_for(tnp, risk, *map(tf.convert_to_tensor, (self.usual_risk, self.risk_power)))
        band = size * tf.exp(self.log_band)
        aim = (1 + band) * tf.tanh(size * score)  # so that the band's near edge just spans -1 to 1
        return Aim(aim, band + tf.zeros_like(aim), last_action, 0 * tf.reduce_sum(aim, axis=-1))

    def as_input(self, action: tf.Tensor) -> tf.Tensor:
        """Return no channels, since only the band uses the last action."""
        return action[..., None][..., :0]

    def target(self, action: tf.Tensor, positions: Sequence[float]) -> tf.Tensor:
        middle, half = middle_and_half(positions)
        position = middle + half * tf.cast(tf.clip_by_value(action, -1, 1), tf.float64)
        if self.discrete:
            choices = tf.constant(positions, tf.float64)
            position = tf.gather(choices, tf.argmin(tf.abs(position[..., None] - choices), axis=-1))
        return tf.where(self.flat > 0, tf.zeros_like(position), position)


Head = CategoricalHead | GaussianHead | AimHead


def head_for(choices: int | None, kind: HeadKind, action_size: int | None = None) -> Head:
    """Make the head for a learner and its actions. `action_size` is None for trading, which alone gets inertia."""
    if kind == "direct":
        return AimHead(discrete=choices is not None, name="head")
    if choices is not None:
        head = {"policy": CategoricalHead, "q": QHead}[kind](choices, name="head")
        head.inertia = 0.0 if action_size else INERTIA
        return head
    if kind == "q":
        raise ConfigError(
            "DQN chooses among a few actions, but these are continuous. Use PPO or VTrace, or a list of choices."
        )
    return GaussianHead(action_size or 1, name="head")
