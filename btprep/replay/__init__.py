"""A replay buffer that stores steps and samples sequences. Nothing here loads TensorFlow."""

from btprep.replay.prefetching import prefetch
from btprep.replay.returns import NStep, n_step_returns
from btprep.replay.samplers import Prioritised, RewardBalanced, Uniform
from btprep.replay.store import SequenceReplay, Sequences

__all__ = [
    "NStep",
    "Prioritised",
    "RewardBalanced",
    "SequenceReplay",
    "Sequences",
    "Uniform",
    "n_step_returns",
    "prefetch",
]
