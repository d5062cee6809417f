"""Helpers to check, copy and reload Keras objects that may be the user's own."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from btprep._runtime.internals import layers_in
from btprep.encoders.probes import describe, headline
from btprep.errors import BtprepError, ConfigError
from btprep.layers.base import is_stock

KERAS_KEYS = "name", "trainable", "dtype"


def require_layer(role: str, part: object) -> None:
    if not isinstance(part, keras.Layer):
        raise ConfigError(f"The {role} must be an instance of a Keras layer or model, but it is {part!r}.")


def is_btprep(layer: keras.Layer) -> bool:
    """Return whether the layer is made only of btprep's own layers, which need no checking."""
    return all(is_stock(type(part)) for part in layers_in(layer))


def custom_objects_of(layer: keras.Layer) -> dict[str, Any]:
    """Return the `custom_objects` needed to rebuild the layer: its classes and functions that are not Keras's."""
    held = [value for part in layers_in(layer) for value in (part, *vars(part).values())]
    found = {x if inspect.isfunction(x) else type(x) for x in held if inspect.isfunction(x) or hasattr(x, "get_config")}
    return {keras.saving.get_registered_name(x): x for x in found if not x.__module__.startswith("keras.")}


def acceptable(config: Any) -> Any:
    """Drop the keys that Keras adds to a saved config, wherever a user's constructor does not take them."""
    if isinstance(config, list):
        return list(map(acceptable, config))
    if not isinstance(config, dict):
        return config
    config = {key: acceptable(value) for key, value in config.items()}
    name = config.get("registered_name")
    kind = keras.saving.get_registered_object(name) if isinstance(name, str) else None
    if isinstance(kind, type) and isinstance(config.get("config"), dict):
        parameters = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            config["config"] = {k: x for k, x in config["config"].items() if k in parameters or k not in KERAS_KEYS}
    return config


def clone(layer: keras.Layer, clones: dict[int, keras.Layer]) -> keras.Layer:
    """Copy a layer's design with new weights. `clones` memoises the copies, so shared layers stay shared."""
    if id(layer) not in clones:
        clones[id(layer)] = copy_of_design(layer, built=True)
    return clones[id(layer)]


def copy_of_design(layer: keras.Layer, built: bool = False) -> keras.Layer:
    """Make a new layer from the same config. It is unbuilt, unless `built` asks for the original's shapes."""
    with explained(layer, "cannot be copied"), keras.saving.custom_object_scope(custom_objects_of(layer)):
        config = acceptable(keras.saving.serialize_keras_object(layer))
        return keras.saving.deserialize_keras_object(config if built else config | {"build_config": None})


@contextmanager
def explained(part: keras.Layer | str, fault: str) -> Iterator[None]:
    """Turn an error from the user's layer into a one-line ConfigError that names it. The traceback is kept."""
    try:
        yield
    except BtprepError:
        raise
    except Exception as error:
        raise ConfigError(f"{part if isinstance(part, str) else describe(part)} {fault}: {headline(error)}.") from error
