"""Random streams, each derived from the seed and its own key. Threads share none, and none has a state to save."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    WEIGHTS = 0
    ACTING = 1
    LEARNING = 2


def rng_for(seed: int, purpose: Purpose, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *key)))
