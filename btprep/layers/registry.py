"""The names by which feature expressions know layers."""

import keyword
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TypeVar

import keras

from btprep.errors import ConfigError, suggest
from btprep.layers.base import CausalLayer

COLUMN_FUNCTION = "col"

Kind = TypeVar("Kind", bound=type[CausalLayer])

FUNCTIONS: dict[str, type[CausalLayer]] = {}


def register(name: str) -> Callable[[Kind], Kind]:
    """A class decorator that gives a layer a name in feature expressions, and lets Keras load it."""
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise ConfigError(f'{name!r} cannot be the name of a function. Write, for example, @register("momentum").')
    if name == COLUMN_FUNCTION or (name in FUNCTIONS and is_stock(FUNCTIONS[name])):
        raise ConfigError(f"{name!r} is one of btprep's own functions. Choose another name.")

    def decorate(kind: Kind) -> Kind:
        if not isinstance(kind, type) or not issubclass(kind, CausalLayer):
            raise ConfigError(f"Only a subclass of Rolling or CausalLayer can be registered, and {kind!r} is neither.")
        if keras.saving.get_registered_name(kind) == kind.__name__:
            keras.saving.register_keras_serializable("btprep" if is_stock(kind) else "Custom")(kind)
        FUNCTIONS[name] = kind
        return kind

    return decorate


def find(name: str) -> type[CausalLayer]:
    """A registered layer, or one that an installed package offers under the entry point group "btprep.layers"."""
    if name not in FUNCTIONS:
        for offer in entry_points(group="btprep.layers", name=name):
            register(name)(offer.load())
    if name not in FUNCTIONS:
        raise ConfigError(
            f"There is no function {name!r}. {suggest(name, [*FUNCTIONS, COLUMN_FUNCTION])} "
            "If it is a layer of your own, import the code that registers it first."
        )
    return FUNCTIONS[name]


def is_stock(kind: type) -> bool:
    return kind.__module__.startswith("btprep.")
