"""What decides a sweep's trials, wherever they run: its bars, folds, seeds and settings, and how each agent is made."""

import copy
import hashlib
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from btprep._runtime.plugins import Named
from btprep._runtime.settings import refuse_unknown
from btprep.config import Config, make_agent, read_config
from btprep.data.instruments import Instruments, all_times, fingerprint
from btprep.errors import ConfigError, DataError
from btprep.sweeps import own_code
from btprep.sweeps.folds import Fold, Folds
from btprep.sweeps.grid import Setting, combinations

if TYPE_CHECKING:
    from btprep.agent import Agent

NOT_SETTINGS = {
    "seed": "Seeds are crossed with the settings, and never chosen among. Give their number as seeds.",
    "test": "The folds decide what is tested.",
    "data": "The bars are read once, before the sweep. Run a sweep for each way of reading them.",
}

MAX_TRIALS = 100_000
SEED_LIMIT = 2**32  # NumPy's global generator takes no more


@dataclass(frozen=True)
class Recipe:
    config: Config = field(default_factory=Config)
    code: Named = field(default_factory=dict)
    """The user's own classes, which the config may name."""
    function: Callable[..., "Agent"] | None = None
    """If there is one, it makes the agent, and the config says only how long to train."""

    @classmethod
    def of(cls, agent: "Recipe | Callable[..., Agent] | str | PathLike | None") -> "Recipe":
        if agent is None or isinstance(agent, Recipe):
            return agent or cls()
        if isinstance(agent, str | PathLike):
            return cls(read_config(Path(agent)))
        if not callable(agent):
            raise ConfigError(
                f"A sweep makes a new agent for each trial, so it cannot take {agent!r}. Give it a config file, or a "
                "function such as lambda seed: btprep.Agent(seed=seed)."
            )
        return cls(function=agent)

    def check_keys(self, keys: Collection[str]) -> None:
        """What can be told without TensorFlow. A config's deeper keys are checked as its agent is made."""
        for key in keys:
            if (table := key.partition(".")[0]) in NOT_SETTINGS and (key == "seed" or not self.function):
                raise ConfigError(f"{key} cannot be swept. {NOT_SETTINGS[table]}")
        if self.function:
            _check_arguments(self.function, ["seed", *(key for key in keys if key != "steps")])
        else:
            known = Config.model_fields.keys() - NOT_SETTINGS
            refuse_unknown([key.partition(".")[0] for key in keys], known, "The config")

    def configure(self, setting: Setting, seed: int) -> Config:
        tables = self.config.model_dump(exclude_unset=True) | {"seed": seed}
        for key in sorted(setting.keys() & {"steps"} if self.function else setting):  # a table before its own keys
            _put(tables, key.split("."), copy.deepcopy(setting[key]))
        return Config(**tables)

    def make(self, setting: Setting, seed: int) -> "Agent":
        if not self.function:
            return make_agent(self.configure(setting, seed), code=self.code)
        agent = self.function(seed=seed, **{key: value for key, value in setting.items() if key != "steps"})
        if getattr(agent, "seed", None) != seed:
            found = f"one with the seed {agent.seed}" if hasattr(agent, "seed") else repr(agent)
            raise ConfigError(
                f"Given the seed {seed}, the function must return a btprep.Agent with that seed, but it gave {found}. "
                "End it with: return btprep.Agent(..., seed=seed)."
            )
        return agent


def _put(table: dict[str, Any], path: list[str], value: Any) -> None:
    for key in path[:-1]:
        if not isinstance(inner := table.get(key), dict):
            table[key] = {"name": inner} if isinstance(inner, str) else {}  # a name alone is short for its table
        table = table[key]
    table[path[-1]] = value


def _check_arguments(function: Callable[..., Any], names: list[str]) -> None:
    signature = inspect.signature(function)
    owner = f"The function {getattr(function, '__name__', function)}"
    if not any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values()) and "seed" in signature.parameters:
        refuse_unknown(names, [*signature.parameters, "steps"], owner)
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise ConfigError(
            f"{owner} cannot be called with {', '.join(names)}: {error}. It must take seed and each setting by name, "
            "and have a default for any other argument."
        ) from error


class Trial(NamedTuple):
    fold: int
    seed: int
    setting: int


@dataclass(frozen=True, eq=False)
class Plan:
    bars: Instruments
    recipe: Recipe
    folds: list[Fold]
    seeds: list[int]
    settings: list[Setting]
    warm_start: bool

    @property
    def trials(self) -> list[Trial]:
        return [Trial(*x) for x in itertools.product(range(len(self.folds)), self.seeds, range(len(self.settings)))]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """As JSON. Two sweeps are the same if these are."""
        config, code = self.recipe.config, self.recipe.function or self.recipe.code
        return {
            "bars": _digest(self.bars),
            "settings": self.settings,
            "seeds": self.seeds,
            "steps": config.steps,
            "folds": [fold.describe() for fold in self.folds],
            "warm_start": self.warm_start,
            "config": config.model_dump(mode="json", exclude_defaults=True, exclude={"steps", *NOT_SETTINGS}),
            "code": own_code.digest(code) if code else None,
        }


def make_plan(
    bars: Instruments,
    recipe: Recipe,
    settings: Mapping[str, Any],
    draws: int | None,
    folds: Folds,
    seeds: int | Sequence[int],
) -> Plan:
    if not len(times := all_times(bars.values())):
        raise DataError("There are no bars to sweep over.")
    seeds = _list_seeds(seeds, recipe.config.seed)
    tried = combinations(settings, draws, seeds[0])
    recipe.check_keys(settings.keys())
    laid_out = folds.lay_out(times, validated=len(tried) > 1)
    if (count := len(laid_out) * len(seeds) * len(tried)) > MAX_TRIALS:
        raise ConfigError(
            f"{len(laid_out):,} folds, {len(seeds):,} seeds and {len(tried):,} settings make {count:,} trials, over "
            f"the limit of {MAX_TRIALS:,}. Ask for fewer, or divide the sweep."
        )
    return Plan(bars, recipe, laid_out, seeds, tried, folds.warm_start)


def _list_seeds(given: Any, first: int) -> list[int]:
    seeds = range(first, first + given) if isinstance(given, int | np.integer) else given
    if (
        not isinstance(seeds, Sequence | np.ndarray)
        or not 0 < len(seeds[: MAX_TRIALS + 1]) <= MAX_TRIALS
        or not all(isinstance(seed, int | np.integer) and 0 <= seed < SEED_LIMIT for seed in seeds)
        or len(set(seeds)) < len(seeds)
    ):
        raise ConfigError(
            f"seeds is {given!r}, but must be a count from 1 to {MAX_TRIALS:,}, or a list of different seeds. Each "
            f"seed is a whole number below {SEED_LIMIT:,}."
        )
    return list(map(int, seeds))


def _digest(bars: Instruments) -> str:
    """Of every column, since any may be a feature or a cost."""
    digest = hashlib.sha256(fingerprint(bars).encode())
    for name, values in (column for frame in bars.values() for column in frame.items()):
        digest.update(name.encode())
        digest.update(values.fillna(np.inf).to_numpy("<f8").tobytes())  # blanks differ in their bits
    return digest.hexdigest()
