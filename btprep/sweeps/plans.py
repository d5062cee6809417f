"""A sweep's plan: its bars, folds and seeds, the grid or random draw of its settings, and how each agent is made."""

import copy
import hashlib
import inspect
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from btprep._runtime.plugins import Named
from btprep._runtime.settings import DEFAULT_STEPS, Settings, refuse_unknown
from btprep.config import Config, make_agent, read_config
from btprep.data.folds import Fold, Folds
from btprep.data.instruments import Instruments, all_times, fingerprint
from btprep.errors import ConfigError, DataError
from btprep.sweeps import user_code

if TYPE_CHECKING:
    from btprep.agent import Agent

NOT_SETTINGS = {
    "seed": "Seeds are crossed with the settings, and never chosen among. Give their number as seeds.",
    "test": "The folds decide what is tested.",
    "data": "The bars are read once, before the sweep. Run a sweep for each way of reading them.",
}

MAX_TRIALS = 100_000
MAX_SETTINGS = 100_000
DIGITS = 5  # significant digits of a drawn number, so that it can be read and typed again
ATTEMPTS = 100  # tries for each draw, after which no new combination is taken to be left
SEED_LIMIT = 2**32  # NumPy's global generator takes no more
DEFAULT_SEEDS = 3

PLACEHOLDER = re.compile(r"\{(\w+)\}")  # in a rule, for a setting's value
RULE_VALIDATION = 0.8  # a rule needs its training bars only to warm up, so most of a fold can go to choosing

Setting = dict[str, Any]


class Trial(NamedTuple):
    """Identifies one trial. `fold` and `setting` are indices into the plan's lists."""

    fold: int
    seed: int
    setting: int


@dataclass(frozen=True, eq=False)
class Plan:
    """All that decides a sweep's trials, wherever they run. There is a trial for each fold, seed and setting."""

    bars: Instruments
    factory: "AgentFactory"
    folds: list[Fold]
    seeds: list[int]
    settings: list[Setting]
    warm_start: bool

    @property
    def trials(self) -> list[Trial]:
        return [Trial(*x) for x in itertools.product(range(len(self.folds)), self.seeds, range(len(self.settings)))]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The plan as JSON-ready data. Two sweeps are the same if their identities are equal."""
        config, code = self.factory.config, self.factory.function or self.factory.code
        return {
            "bars": _digest(self.bars),
            "settings": self.settings,
            "seeds": self.seeds,
            "steps": DEFAULT_STEPS if config.steps is None else config.steps,
            "folds": [fold.describe() for fold in self.folds],
            "warm_start": self.warm_start,
            "config": config.model_dump(mode="json", exclude_defaults=True, exclude={"steps", *NOT_SETTINGS}),
            "code": user_code.digest(code) if code else None,
        }


def make_plan(
    bars: Instruments,
    factory: "AgentFactory",
    settings: Mapping[str, Any],
    draws: int | None,
    folds: Folds,
    seeds: int | Sequence[int] | None,
) -> Plan:
    """Check a sweep's arguments, and work out its folds, seeds and settings."""
    if not len(times := all_times(bars.values())):
        raise DataError("There are no bars to sweep over.")
    if seeds is None:
        seeds = DEFAULT_SEEDS if factory.rule is None else 1
    if factory.rule is not None and "validation" not in folds.model_fields_set:
        folds = folds.model_copy(update={"validation": RULE_VALIDATION})
    seeds = _list_seeds(seeds, factory.config.seed)
    tried = combinations(settings, draws, seeds[0])
    factory.check_keys(settings.keys())
    laid_out = folds.lay_out(times, validated=len(tried) > 1)
    if (count := len(laid_out) * len(seeds) * len(tried)) > MAX_TRIALS:
        raise ConfigError(
            f"{len(laid_out):,} folds, {len(seeds):,} seeds and {len(tried):,} settings make {count:,} trials, over "
            f"the limit of {MAX_TRIALS:,}. Ask for fewer, or divide the sweep."
        )
    return Plan(bars, factory, laid_out, seeds, tried, folds.warm_start)


def _list_seeds(given: Any, first: int) -> list[int]:
    """Turn a count or a sequence of seeds into a checked list. A count starts at `first`."""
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
    """Hash every column of the bars, since any may be a feature or a cost."""
    digest = hashlib.sha256(fingerprint(bars).encode())
    for name, values in (column for frame in bars.values() for column in frame.items()):
        digest.update(name.encode())
        digest.update(values.fillna(np.inf).to_numpy("<f8").tobytes())  # blanks differ in their bits
    return digest.hexdigest()


@dataclass(frozen=True)
class AgentFactory:
    """Makes each trial's agent, from a config or with the user's function."""

    config: Config = field(default_factory=Config)
    code: Named = field(default_factory=dict)
    """The user's own classes, which the config may name."""
    function: Callable[..., "Agent"] | None = None
    """The user's function that makes the agent. With one, the config says only how long to train."""

    @classmethod
    def of(cls, agent: "AgentFactory | Callable[..., Agent] | str | PathLike | None") -> "AgentFactory":
        """Make a factory from whatever `sweep` takes as its `agent`."""
        if agent is None or isinstance(agent, AgentFactory):
            return agent or cls()
        if isinstance(agent, str | PathLike):
            return cls(read_config(Path(agent)))
        if not callable(agent):
            raise ConfigError(
                f"A sweep makes a new agent for each trial, so it cannot take {agent!r}. Give it a config file, or a "
                "function such as lambda seed: btprep.Agent(seed=seed)."
            )
        return cls(function=agent)

    @property
    def rule(self) -> str | None:
        """The config's expression, if its policy is a rule."""
        policy = self.config.policy
        is_rule = policy.get("name") == "rule" and "rule" not in self.code
        return str(policy.get("expression", "")) if is_rule else None

    @property
    def placeholders(self) -> list[str]:
        """The names that the rule has in braces. Each is a key to sweep."""
        return PLACEHOLDER.findall(self.rule or "")

    def check_keys(self, keys: Collection[str]) -> None:
        """Refuse keys that cannot be swept, without TensorFlow. Deeper config keys are checked as an agent is made."""
        for name in self.placeholders:
            if name in Config.model_fields:
                raise ConfigError(f"The rule has {{{name}}}, but {name} is a key of the config. Choose another name.")
            if name not in keys:
                raise ConfigError(f"The rule has {{{name}}}, which has no values. Give some, as in --set {name}=8,12.")
        for key in keys:
            if (table := key.partition(".")[0]) in NOT_SETTINGS and (key == "seed" or not self.function):
                raise ConfigError(f"{key} cannot be swept. {NOT_SETTINGS[table]}")
        if self.function:
            _check_arguments(self.function, ["seed", *(key for key in keys if key != "steps")])
        else:
            known = [*self.placeholders, *(key for key in Config.model_fields if key not in NOT_SETTINGS)]
            owner = "The config" if self.rule is None else "A rule names each number to sweep in braces, and this one"
            refuse_unknown([key.partition(".")[0] for key in keys], known, owner)

    def configure(self, setting: Setting, seed: int) -> Config:
        """Return the config with this setting and seed put in."""
        tables: dict[str, Any] = self.config.model_dump(exclude_unset=True) | {"seed": seed}
        keys = setting.keys() & {"steps"} if self.function else setting.keys() - self.placeholders
        for key in sorted(keys):  # a table before its own keys
            _put(tables, key.split("."), copy.deepcopy(setting[key]))
        if self.placeholders:
            tables["policy"]["expression"] = _fill_placeholders(str(tables["policy"].get("expression")), setting)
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


def _fill_placeholders(rule: str, setting: Setting) -> str:
    """Write the setting's values in place of their names. A negative one is bracketed, as `-1 ** 2` is -1."""

    def written(placeholder: re.Match[str]) -> str:
        text = str(setting.get(placeholder[1], placeholder[0]))
        return f"({text})" if text.startswith("-") else text

    return PLACEHOLDER.sub(written, rule)


def _put(table: dict[str, Any], path: list[str], value: Any) -> None:
    """Set a value in nested tables, making those that are missing."""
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


class Range(Settings, title="A range"):
    """A range to draw a setting's values from. They are whole numbers if both ends are."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if not (0 if self.log else -math.inf) < self.low < self.high:
            raise ValueError(f"A range is from {self.low} to {self.high}, but must rise, and with log, from above 0.")
        return self

    def draw(self, rng: np.random.Generator) -> int | float:
        whole = isinstance(self.low, int) and isinstance(self.high, int)
        low, high = self.low, self.high + whole
        x = math.exp(rng.uniform(math.log(low), math.log(high))) if self.log else rng.uniform(low, high)
        return min(max(math.floor(x) if whole else float(f"{x:.{DIGITS}g}"), self.low), self.high)


def combinations(given: Mapping[str, Any], draws: int | None, seed: int) -> list[Setting]:
    """List the settings to try: every combination in order, or `draws` different ones at random.

    Each key of `given` has a list of values, or a range.
    """
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise ConfigError(f'settings must map names to values, as in {{"window": [32, 64]}}, but it is {given!r}.')
    options = {key: _checked_values(key, values) for key, values in given.items()}
    lists = {key: values for key, values in options.items() if isinstance(values, list)}
    if draws is None and (ranges := [key for key in options if key not in lists]):
        raise ConfigError(f"{ranges[0]} has a range, which has to be drawn from. Give draws, or a list of values.")

    size = math.prod(map(len, lists.values())) if lists == options else math.inf
    if (count := min(size, draws or size)) > MAX_SETTINGS:
        raise ConfigError(f"There are {count:,} settings to try, over the limit of {MAX_SETTINGS:,}. Take fewer draws.")
    if count == size:
        return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
    return _draw(options, int(count), np.random.default_rng(seed))


def describe_setting(setting: Setting) -> str:
    return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in setting.items())


def _checked_values(key: str, values: Any) -> list | Range:
    """Check one key's values, and convert them as JSON would, since the sweep's folder compares them in that form."""
    try:
        values = json.loads(json.dumps(values, allow_nan=False, default=_to_json))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"The values of {key} must be finite numbers, text, or lists and dicts of those, but they are {values!r}. "
            "To try several classes, sweep their names and look them up in your function."
        ) from error
    if isinstance(values, dict):
        return Range(**values)
    if not isinstance(values, list) or not values:
        raise ConfigError(
            f'{key} is {values!r}, but must be a list of values to try, or a range such as {{"low": 1, "high": 9}}.'
        )
    return list({json.dumps(value): value for value in values}.values())


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, range) and not value[MAX_SETTINGS:]:
        return list(value)
    raise TypeError(value)


def _draw(options: Mapping[str, list | Range], count: int, rng: np.random.Generator) -> list[Setting]:
    drawn: dict[str, Setting] = {}
    for _ in range(ATTEMPTS * count):
        setting = {key: x.draw(rng) if isinstance(x, Range) else x[rng.integers(len(x))] for key, x in options.items()}
        drawn[json.dumps(setting)] = setting
        if len(drawn) == count:
            break
    return list(drawn.values())
