"""Starting PPO or V-trace from what `Direct` learnt."""

from typing import cast

import numpy as np

from btprep.market import Market
from btprep.strategies.parts import copy_of_design
from btprep.strategies.policies.heads import AimHead, GaussianHead, LinearHead, middle_and_half
from btprep.strategies.policies.policy import Policy

FIRST_STD = 0.2  # of a continuous action
STRETCH = 3.0  # a usual aim is about a third of a full position, which rounding would turn into none
SHARPNESS = 12.0  # of a discrete choice, which inertia then holds until the aim is well past half way to the next


def handed_over(taught: Policy, market: Market) -> Policy:
    """Copy a policy that `Direct` built, with a stochastic head whose likeliest action follows the same aim.

    The copy's core also takes the last action and return, which at first count for nothing. It has no no-trade band,
    and does not size its position by risk.
    """
    policy = copy_of_design(taught)
    policy.risk_expression, policy.from_bars = taught.risk_expression, taught.from_bars
    for name, stream in taught.market_streams().items():
        if name in policy.streams:
            policy.streams[name].default_to(stream.expressions)
    policy.build_for(taught.columns, market.choices, {name: x.plan for name, x in taught.streams.items()})
    policy.learnt_from = taught.learnt_from
    for new, old in zip(policy.trunks, taught.trunks, strict=True):
        for weight, value in zip(new.weights, old.get_weights(), strict=True):
            weight.assign(_widened(value, weight.shape, at=old.core.widths[0]))
    _aim_alike(policy, taught.head, market)
    return policy


def _widened(value: np.ndarray, shape: tuple[int, ...], at: int) -> np.ndarray:
    """Pad a weight of the first cell with zeros, for new inputs after the first `at`. Any other is unchanged."""
    for axis, size in enumerate(shape):
        if size > value.shape[axis]:
            value = np.insert(value, [at] * (size - value.shape[axis]), 0, axis)
    return value


def _aim_alike(policy: Policy, taught: AimHead, market: Market) -> None:
    """Set the head's outputs, all but its value, to multiples of the taught score."""
    head, gain = cast(LinearHead, policy.head), taught.gain.numpy()
    if isinstance(head, GaussianHead):
        slopes, offsets = np.ones(1), np.zeros(1)
        head.log_std.assign(np.log(FIRST_STD * gain))
    else:  # logits of -SHARPNESS * (action - STRETCH * score) ** 2 / 2, less the part that they have in common
        middle, half = middle_and_half(market.positions)
        actions = (np.array(market.positions) - middle) / half
        slopes, offsets = SHARPNESS * STRETCH * actions, -SHARPNESS * actions**2 / 2
    kernel = gain * (np.ones((1, 1)) if taught.kernel is None else taught.kernel.numpy())
    head.kernel.assign(np.concatenate([kernel * slopes, head.kernel[:, -1:]], axis=1))
    head.bias.assign(np.r_[gain * taught.bias.numpy() * slopes + offsets, 0])
