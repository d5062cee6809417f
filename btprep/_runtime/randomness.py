"""Random streams and initial weights, derived from one seed. Threads share no stream, and none has state to save."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import keras
import numpy as np

_global_seed_lock = threading.RLock()


class Purpose(IntEnum):
    WEIGHTS = 0
    ACTING = 1
    LEARNING = 2


def rng_for(seed: int, purpose: Purpose, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *key)))


@contextmanager
def keras_seeded(seed: int) -> Iterator[None]:
    """Keras takes an initialiser's seed from Python's global generator, and offers no other way in.

    So that generator is borrowed for the block, and handed back exactly as it was.
    """
    with _global_seed_lock:
        state = random.getstate()
        random.seed(int(rng_for(seed, Purpose.WEIGHTS).integers(2**63)))
        try:
            yield
        finally:
            random.setstate(state)


def redraw_initialisers(model: keras.Layer) -> None:
    """Layers not yet built drew their seeds when they were constructed. A seed that the user chose is kept."""
    for layer in model._flatten_layers():
        if not layer.built:
            for name, value in list(vars(layer).items()):
                if isinstance(value, keras.Initializer) and hasattr(value, "seed"):
                    setattr(layer, name, value.clone())
