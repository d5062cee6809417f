"""Turns rewards into the targets that a learner fits."""

from collections.abc import Mapping

import keras
import numpy as np


def advantages(steps: Mapping[str, np.ndarray], discount: float, gae_lambda: float) -> np.ndarray:
    """Return GAE's advantages, [B, T]: A[t] = r + discount * V[t + 1] - V[t] + discount * lambda * A[t + 1].

    V[t + 1] is 0 after a termination. After a time limit it is the value of the `final` observation, whose own
    advantage is 0, so no episode's rewards leak into the one before.
    """
    errors = steps["reward"] + discount * np.where(steps["terminated"], 0, steps["next_value"]) - steps["value"]
    estimates, later = np.empty(errors.shape), np.zeros(len(errors))
    for t in reversed(range(errors.shape[1])):
        later = estimates[:, t] = np.where(steps["final"][:, t], 0, errors[:, t] + discount * gae_lambda * later)
    return estimates


def running_returns(steps: Mapping[str, np.ndarray], discount: float) -> np.ndarray:
    """Return R[t] = r + discount * R[t - 1] within each episode, [B, T]. It has the scale of the values to learn."""
    sums, earlier = np.empty(steps["reward"].shape), np.zeros(len(steps["reward"]))
    for t in range(steps["reward"].shape[1]):
        earlier = sums[:, t] = steps["reward"][:, t] + discount * np.where(steps["start"][:, t], 0, earlier)
    return sums


class RewardScale:
    """The root mean square of every reward so far.

    It never forgets, or an agent that has learnt to stay flat would see its few small rewards grow without bound.
    """

    def __init__(self) -> None:
        self.sums = keras.Variable(np.zeros(2), dtype="float64", trainable=False, name="reward_sums")

    def update(self, rewards: np.ndarray) -> float:
        count, squares = sums = self.sums.numpy() + np.array([rewards.size, np.square(rewards).sum()])
        self.sums.assign(sums)
        return float(np.sqrt(squares / count)) if squares else 1.0
