"""The learners by their settings, and the settings by their names."""

from collections.abc import Callable, Mapping
from typing import Any

from btprep.errors import ConfigError
from btprep.learning.algorithm import Learner
from btprep.learning.dqn import DQN, DQNLearner
from btprep.learning.ppo import PPO, PPOLearner
from btprep.learning.vtrace import VTrace, VTraceLearner

Algorithm = PPO | VTrace | DQN

LEARNERS: dict[type[Algorithm], Callable[..., Learner]] = {PPO: PPOLearner, VTrace: VTraceLearner, DQN: DQNLearner}
ALGORITHMS = {settings.model_fields["name"].default: settings for settings in LEARNERS}


def algorithm_from(table: Mapping[str, Any]) -> Algorithm:
    name = str(table.get("name", "ppo"))
    if name not in ALGORITHMS:
        raise ConfigError(f"There is no algorithm {name!r}. Choose from: {', '.join(map(repr, ALGORITHMS))}.")
    return ALGORITHMS[name](**table)
