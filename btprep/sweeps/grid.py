"""The settings to try: every combination of some values, or a random draw."""

import itertools
import json
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from btprep._runtime.settings import Settings
from btprep.errors import ConfigError

MAX_SETTINGS = 100_000
DIGITS = 5  # of a drawn number, so that it can be read and typed again
PATIENCE = 100  # attempts for each draw, after which there are taken to be no new combinations left

Setting = dict[str, Any]


class Range(Settings, title="A range"):
    """Whole numbers, if both ends are."""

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
    """All of them in order, or as many different ones as `draws`. Each key has a list of values, or a range."""
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise ConfigError(f'settings must map names to values, as in {{"window": [32, 64]}}, but it is {given!r}.')
    options = {key: _options(key, values) for key, values in given.items()}
    lists = {key: values for key, values in options.items() if isinstance(values, list)}
    if draws is None and (ranges := [key for key in options if key not in lists]):
        raise ConfigError(f"{ranges[0]} has a range, which has to be drawn from. Give draws, or a list of values.")

    size = math.prod(map(len, lists.values())) if lists == options else math.inf
    if (count := min(size, draws or size)) > MAX_SETTINGS:
        raise ConfigError(f"There are {count:,} settings to try, over the limit of {MAX_SETTINGS:,}. Take fewer draws.")
    if count == size:
        return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
    return _draw(options, int(count), np.random.default_rng(seed))


def in_words(setting: Setting) -> str:
    return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in setting.items())


def _options(key: str, values: Any) -> list | Range:
    """As JSON has them, since that is how the sweep's folder knows them again."""
    try:
        values = json.loads(json.dumps(values, allow_nan=False, default=_plain))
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


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, range) and not value[MAX_SETTINGS:]:
        return list(value)
    raise TypeError(value)


def _draw(options: Mapping[str, list | Range], count: int, rng: np.random.Generator) -> list[Setting]:
    drawn: dict[str, Setting] = {}
    for _ in range(PATIENCE * count):
        setting = {key: x.draw(rng) if isinstance(x, Range) else x[rng.integers(len(x))] for key, x in options.items()}
        drawn[json.dumps(setting)] = setting
        if len(drawn) == count:
            break
    return list(drawn.values())
