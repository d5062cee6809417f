"""Refuses any Keras backend but TensorFlow. Each package that needs Keras imports this module first."""

import json
import os
from pathlib import Path

from btprep.errors import ConfigError


def _require_tensorflow(backend: str) -> None:
    if backend != "tensorflow":
        raise ConfigError(
            f"btprep's layers run on TensorFlow, but Keras is set to use {backend}. "
            "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported. It overrides "
            "keras.json."
        )


def _chosen_backend() -> str:
    """Return the backend that Keras will choose: from the environment, or else from keras.json."""
    file = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    try:
        return os.environ.get("KERAS_BACKEND") or json.loads(file.read_bytes())["backend"]
    except (OSError, ValueError, LookupError):
        return "tensorflow"


try:
    import keras
except ImportError:  # Keras imports its backend as it loads, and that one may not even be installed
    _require_tensorflow(_chosen_backend())
    raise
_require_tensorflow(keras.backend.backend())
