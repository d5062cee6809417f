"""Make Keras's initial weights depend on the agent's seed alone."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import keras

from btprep.randomness import Purpose, rng_for

_borrowing = threading.RLock()


@contextmanager
def keras_seeded(seed: int) -> Iterator[None]:
    """Keras takes an initialiser's seed from Python's global generator, and offers no other way in.

    So that generator is borrowed for the block, and handed back exactly as it was.
    """
    with _borrowing:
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
