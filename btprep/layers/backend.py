"""Imported first, to refuse a Keras that runs on anything but TensorFlow."""

import os

from btprep.errors import ConfigError


def _require_tensorflow(backend: str) -> None:
    if backend != "tensorflow":
        raise ConfigError(
            f"btprep's layers run on TensorFlow, but Keras is set to use {backend}. "
            "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported."
        )


try:
    import keras
except ImportError:  # Keras imports its backend as it loads, and that one may not even be installed
    _require_tensorflow(os.environ.get("KERAS_BACKEND") or "tensorflow")
    raise
_require_tensorflow(keras.backend.backend())
