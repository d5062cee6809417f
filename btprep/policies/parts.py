"""Handling Keras objects that may be the user's own."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from btprep.encoders.probes import describe, headline
from btprep.errors import BtprepError, BtprepWarning, ConfigError


def require_layer(role: str, part: object) -> None:
    if not isinstance(part, keras.Layer):
        raise ConfigError(f"The {role} must be an instance of a Keras layer or model, but it is {part!r}.")


def warn(message: str) -> None:
    warnings.warn(message, BtprepWarning, stacklevel=2)


def is_btprep(layer: keras.Layer) -> bool:
    """Whether it is made of btprep's own layers alone, which need no checking."""
    return all(type(part).__module__.startswith("btprep.") for part in layer._flatten_layers())


def custom_objects_of(layer: keras.Layer) -> dict[str, Any]:
    """What Keras would have to be given to rebuild it: the classes and functions in it that are not Keras's own."""
    held = [value for part in layer._flatten_layers() for value in (part, *vars(part).values())]
    found = {x if inspect.isfunction(x) else type(x) for x in held if inspect.isfunction(x) or hasattr(x, "get_config")}
    return {keras.saving.get_registered_name(x): x for x in found if not x.__module__.startswith("keras.")}


def clone(layer: keras.Layer, clones: dict[int, keras.Layer]) -> keras.Layer:
    """The same design with new weights. `clones` remembers it, so that what was shared stays shared."""
    if id(layer) not in clones:
        config = keras.saving.serialize_keras_object(layer)
        with explained(layer, "cannot be copied for the critic"):
            clones[id(layer)] = keras.saving.deserialize_keras_object(config, custom_objects_of(layer))
    return clones[id(layer)]


@contextmanager
def explained(layer: keras.Layer, fault: str) -> Iterator[None]:
    """Turns whatever the user's layer raises into one line that names it. The traceback stays attached."""
    try:
        yield
    except BtprepError:
        raise
    except Exception as error:
        raise ConfigError(f"{describe(layer)} {fault}: {headline(error)}.") from error
