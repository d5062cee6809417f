"""Learning: pure loss functions under thin classes."""

from btprep.algorithms.ppo import PPO
from btprep.algorithms.schedules import Schedule

__all__ = ["PPO", "Schedule"]
