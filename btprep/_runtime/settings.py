"""The base class of settings, and checks of plain arguments. All raise a ConfigError that says what to change."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import numpy as np
import pydantic

from btprep._runtime.limits import free_memory
from btprep.errors import ConfigError, suggest

DEFAULT_STEPS = 300_000

Count = Annotated[int, pydantic.Field(ge=1, strict=True)]
Window = Annotated[Count, pydantic.Field(le=1_000_000)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


class Settings(pydantic.BaseModel):
    """Frozen settings that are checked when made, and refuse unknown keys.

    A field's docstring is its description in `btprep init` and in `--help`.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def __init__(self, /, **values: Any) -> None:
        owner = self.model_config.get("title") or type(self).__name__
        refuse_unknown(values, type(self).model_fields, owner)
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise ConfigError(_explain(owner, error)) from None


def refuse_unknown(keys: Iterable[str], known: Iterable[str], owner: str) -> None:
    """Raise a ConfigError, with a suggestion, for the first key that is not `known`."""
    known = list(known)
    for key in keys:
        if key not in known:
            raise ConfigError(f"{owner} has no setting {key!r}. {suggest(key, known)}")


def arguments_of(make: Callable[..., Any]) -> list[str]:
    """List the named arguments of a function or class, with those that a class passes to bases outside Keras."""
    chain = [kind.__init__ for kind in make.__mro__] if isinstance(make, type) else [make]  # type: ignore[misc]
    names: dict[str, None] = {}
    for function in chain:
        if getattr(function, "__module__", "").startswith("keras."):
            break
        parameters = inspect.signature(function).parameters.values()
        names |= dict.fromkeys(x.name for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL))
        if not any(x.kind is x.VAR_KEYWORD for x in parameters):
            break
    return [name for name in names if name != "self"]


def require_memory(needed: float, what: str, way_out: str) -> None:
    """Raise a ConfigError if fewer than `needed` bytes are free."""
    free = free_memory()
    if needed > free:
        raise ConfigError(
            f"{what} would take about {needed / 1e9:,.1f} GB of memory, but {free / 1e9:,.1f} GB is free. {way_out}"
        )


def check_counts(least: int = 1, **counts: int) -> None:
    """Raise a ConfigError unless each named value is a whole number of at least `least`."""
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < least:
            raise ConfigError(f"{name} is {count!r}, but must be a whole number of at least {least}.")


def _explain(owner: str, error: pydantic.ValidationError) -> str:
    """Turn pydantic's error into one plain message."""
    faults = error.errors()
    for fault in faults:
        if fault["type"] == "value_error":  # one of btprep's own checks, whose message is complete
            return str(fault["ctx"]["error"])
    first = faults[0]
    key = first["loc"][0]
    if first["type"] == "missing":
        return f"{owner} needs a value for {key!r}."
    return f"{owner} cannot take {key} = {first['input']!r}. {first['msg'].replace('Input', 'It')}."
