"""N-step returns within sampled sequences."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from btprep._runtime.settings import check_counts
from btprep.errors import ConfigError, DataError


class NStep(NamedTuple):
    """The parts of n-step targets, each `[B, T]`.

    A step's target is `returns + discounts * np.take_along_axis(values, bootstrap, axis=1)`.

    Attributes:
        returns: the discounted sum of rewards.
        discounts: the weight of the value that follows it, which is 0 after a termination.
        bootstrap: the step of the sequence whose value completes the target.
        valid: false where there is no target: on a `final` record, or with nothing to bootstrap from.
    """

    returns: np.ndarray
    discounts: np.ndarray
    bootstrap: np.ndarray
    valid: np.ndarray


def n_step_returns(data: Mapping[str, np.ndarray], steps: int, discount: float) -> NStep:
    """Sum the discounted rewards ahead of each step: `returns[t] = r[t] + discount * r[t + 1] + ...`.

    The sum ends sooner at a step flagged `terminated`, which leaves no value. It also ends before a `final` record, and
    before the last step of the sequence or of an episode, whose value then completes it.

    Args:
        data: "reward", `[B, T]`, and any of the flags "terminated", "final" and "start".
        steps: the most rewards in a sum.
        discount: the weight of a reward one step later, from 0 to 1.

    Returns:
        An `NStep`.
    """
    check_counts(steps=steps)
    if not 0 <= discount <= 1:
        raise ConfigError(f"discount is {discount!r}, but must be from 0 to 1.")
    reward, terminated, final, start = _columns(data)
    has_next = np.pad(~start[:, 1:], [(0, 0), (0, 1)])
    valid = ~final & (terminated | has_next)

    length, rows = reward.shape[1], np.arange(len(reward))[:, None]
    at, going = np.broadcast_to(np.arange(length), reward.shape), valid
    returns, discounts = np.zeros(reward.shape), np.ones(reward.shape)
    for _ in range(min(steps, length)):
        returns += discounts * np.where(going, reward[rows, at], 0)
        ended = going & terminated[rows, at]
        discounts = np.where(ended, 0, np.where(going, discounts * discount, discounts))
        at = at + (going & ~ended)
        going = going & ~ended & valid[rows, at]
    dtype = np.result_type(reward, np.float32)
    return NStep(returns.astype(dtype), (discounts * valid).astype(dtype), at, valid)


def _columns(data: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    flags = "terminated", "final", "start"
    shapes = {name: np.shape(data[name]) for name in ("reward", *flags) if name in data}
    shape = shapes.get("reward", ())
    if len(shape) != 2 or set(shapes.values()) != {shape}:
        raise DataError(f"n-step returns need a 'reward' and any flags to be [B, T], but they are {shapes}.")
    return [np.asarray(data["reward"]), *(np.asarray(data.get(name, np.zeros(shape)), bool) for name in flags)]
