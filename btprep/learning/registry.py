"""Algorithms by name: btprep's, the user's own, and those that installed packages offer."""

from collections.abc import Mapping
from typing import Any, get_args

from btprep._runtime.plugins import Named, find
from btprep.errors import ConfigError
from btprep.learning.actor_learner import ActorLearner
from btprep.learning.algorithm import Algorithm
from btprep.learning.direct.algorithm import FUNCTION, Direct, StockObjective
from btprep.learning.direct.trainer import DirectTrainer
from btprep.learning.dqn import DQN
from btprep.learning.fitting import ModelTrainer
from btprep.learning.ppo import PPO
from btprep.learning.preparation import AgentSpec
from btprep.learning.trainer import Trainer
from btprep.learning.vtrace import VTrace

# A table with no name gets the first.
ALGORITHMS: dict[str, type[Algorithm]] = {"ppo": PPO, "vtrace": VTrace, "dqn": DQN, "direct": Direct}
OVERRIDABLE = "targets", "loss", "batches", "score"  # the methods that make a subclass an algorithm of its own


def algorithm_from(table: Mapping[str, Any], code: Named) -> Algorithm:
    """Build the algorithm that a config's or a run's table describes. It may name a class in the user's `code`."""
    settings = dict(table)
    name = str(settings.pop("name", next(iter(ALGORITHMS))))
    kind = find("algorithm", name, {**code, **ALGORITHMS})
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise ConfigError(f"The algorithm {name!r} is {kind!r}, but must be a subclass of btprep.Algorithm.")
    for key in [key for key in settings if key not in kind.model_fields]:
        if owners := [repr(other) for other, built_in in ALGORITHMS.items() if key in built_in.model_fields]:
            raise ConfigError(
                f"{kind.__name__} has no setting {key!r}. Take it out of [algorithm], or choose a learner that has it: "
                f"name = {' or '.join(owners)}."
            )
    if "objective" in settings:
        settings["objective"] = _objective(settings["objective"], code)
    return kind(**settings)


def _objective(given: Any, code: Named) -> Any:
    """Find an objective that is a function of the user's. A saved run needs its code only if it trains again."""
    if isinstance(given, str) and given not in get_args(StockObjective):  # as a config names it
        return code.get(given, given)
    if not (isinstance(given, Mapping) and FUNCTION in given):
        return given

    def missing(*_: Any) -> None:
        raise ConfigError(
            f"The objective is your function {missing.__name__!r}, and a run holds no code. Pass it to load, as in "
            f"custom_objects={{{missing.__name__!r}: ...}}, or give its file with --code."
        )

    missing.__name__ = given[FUNCTION]
    return code.get(given[FUNCTION], missing)


def without_defaults(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's table without the settings that equal the defaults of the built-in algorithm it names."""
    kind = ALGORITHMS.get(str(table.get("name")))
    defaults = kind().model_dump(mode="json") if kind else {}
    return {key: value for key, value in table.items() if key not in defaults or value != defaults[key]}


def algorithm_table(algorithm: Algorithm) -> dict[str, Any]:
    """Invert `algorithm_from`. A subclass that only changes a built-in's defaults is saved as that built-in."""
    kind = type(algorithm)
    built_in = [
        name
        for name, base in ALGORITHMS.items()
        if issubclass(kind, base)
        and kind.model_fields.keys() == base.model_fields.keys()
        and all(getattr(kind, method) is getattr(base, method) for method in OVERRIDABLE if hasattr(base, method))
    ]
    return algorithm.model_dump(mode="json") | {"name": built_in[0] if built_in else kind.__name__}


def new_trainer(spec: AgentSpec) -> Trainer:
    """Make the trainer for an agent whose policy is built."""
    if not spec.policy._needs_learner:
        return ModelTrainer(spec)
    return DirectTrainer(spec) if isinstance(spec.algorithm, Direct) else ActorLearner(spec)
