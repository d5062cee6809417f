"""Random streams and initial weights, derived from one seed. Threads share no stream, and none has state to save."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import keras
import numpy as np

from btprep._runtime.compiling import refuse_if_forked
from btprep._runtime.internals import layers_in

_global_seed_lock = threading.RLock()


class Purpose(IntEnum):
    """What a random stream is for. The numbers go into its seed, so changing one changes results."""

    WEIGHTS = 0
    ACTING = 1
    LEARNING = 2


def rng_for(seed: int, purpose: Purpose, *key: int) -> np.random.Generator:
    """Make the independent generator for this seed, purpose and key."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *key)))


@contextmanager
def keras_seeded(seed: int) -> Iterator[None]:
    """Seed the Keras initialisers that are made in the block.

    Keras takes their seeds from Python's global generator, and offers no other way in. So that generator is seeded for
    the block, and then restored exactly.
    """
    refuse_if_forked()  # every model is built or loaded in this block
    with _global_seed_lock:
        state = random.getstate()
        random.seed(int(rng_for(seed, Purpose.WEIGHTS).integers(2**63)))
        try:
            yield
        finally:
            random.setstate(state)


def redraw_initialisers(model: keras.Layer) -> None:
    """Reseed the initialisers of unbuilt layers, which drew seeds when constructed. A user's own seed is kept."""
    for layer in layers_in(model):
        if not layer.built:
            for name, value in list(vars(layer).items()):
                if isinstance(value, keras.Initializer) and hasattr(value, "seed"):
                    setattr(layer, name, value.clone())
