"""Algorithms by name: btprep's, the user's own, and those that installed packages offer."""

from collections.abc import Mapping
from typing import Any

from btprep._runtime.plugins import Named, find
from btprep.errors import ConfigError
from btprep.learning.actor_learner import ActorLearner
from btprep.learning.algorithm import Algorithm
from btprep.learning.direct.algorithm import Direct
from btprep.learning.direct.trainer import DirectTrainer
from btprep.learning.dqn import DQN
from btprep.learning.fitting import ModelTrainer
from btprep.learning.ppo import PPO
from btprep.learning.preparation import AgentSpec
from btprep.learning.trainer import Trainer
from btprep.learning.vtrace import VTrace

# The first is the one that a table with no name stands for.
ALGORITHMS: dict[str, type[Algorithm]] = {"ppo": PPO, "vtrace": VTrace, "dqn": DQN, "direct": Direct}
METHODS = "targets", "loss", "batches", "score"  # which a subclass may write


def algorithm_from(table: Mapping[str, Any], code: Named) -> Algorithm:
    """The algorithm of a config's or a run's table. Its name may be that of a class in the user's `code`."""
    settings = dict(table)
    name = str(settings.pop("name", next(iter(ALGORITHMS))))
    kind = find("algorithm", name, {**code, **ALGORITHMS})
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise ConfigError(f"The algorithm {name!r} is {kind!r}, but must be a subclass of btprep.Algorithm.")
    for key in [key for key in settings if key not in kind.model_fields]:
        if owners := [repr(other) for other, stock in ALGORITHMS.items() if key in stock.model_fields]:
            raise ConfigError(
                f"{kind.__name__} has no setting {key!r}. Take it out of [algorithm], or choose a learner that has it: "
                f"name = {' or '.join(owners)}."
            )
    return kind(**settings)


def without_defaults(table: Mapping[str, Any]) -> dict[str, Any]:
    """A config's table, less the settings that only repeat the defaults of the stock algorithm that it names."""
    kind = ALGORITHMS.get(str(table.get("name")))
    defaults = kind().model_dump(mode="json") if kind else {}
    return {key: value for key, value in table.items() if key not in defaults or value != defaults[key]}


def algorithm_table(algorithm: Algorithm) -> dict[str, Any]:
    """The inverse of `algorithm_from`. A subclass that changes only the defaults of one of btprep's goes as that."""
    kind = type(algorithm)
    stock = [
        name
        for name, base in ALGORITHMS.items()
        if issubclass(kind, base)
        and kind.model_fields.keys() == base.model_fields.keys()
        and all(getattr(kind, method) is getattr(base, method) for method in METHODS if hasattr(base, method))
    ]
    return algorithm.model_dump(mode="json") | {"name": stock[0] if stock else kind.__name__}


def new_trainer(spec: AgentSpec) -> Trainer:
    """Make the trainer for an agent whose policy is built."""
    if spec.policy._stands_alone:
        return ModelTrainer(spec)
    return DirectTrainer(spec) if isinstance(spec.algorithm, Direct) else ActorLearner(spec)
