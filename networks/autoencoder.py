"""Pretrains any encoder on bars alone, by teaching it to keep what is needed to redraw its window.

pretrain(encoder, train, features)
policy = bp.RecurrentPolicy(features, encoder)      # a built encoder keeps its weights, and trains on
"""

from collections.abc import Sequence

import keras
import numpy as np
import pandas as pd

import btprep as bp


def pretrain(
    encoder: keras.Layer,
    bars: pd.DataFrame,
    features: Sequence[str],
    *,
    window: int | None = None,
    updates: int = 1000,
    batch_size: int = 256,
    half_life: float = 4,
    seed: int = 0,
) -> np.ndarray:
    """Train, and return each update's error as a fraction of the features' variance. Use training bars only.

    A bar counts half as much as the one `half_life` bars after it, or a small code would spend itself on old bars.
    """
    policy = bp.RecurrentPolicy(features, encoder, window=window)
    bp.Agent(policy, algorithm=bp.PPO(), seed=seed).fit(bars, steps=0)  # checks the encoder, and seeds and builds it
    table = bp.compute_features(bars, features).dropna().to_numpy("float32")
    window = window or encoder.window
    windows = np.lib.stride_tricks.sliding_window_view(table, window, axis=0).swapaxes(1, 2)
    weight = 0.5 ** (np.arange(window)[::-1] / half_life)

    decoder = keras.layers.Dense(windows[0].size, kernel_initializer=keras.initializers.GlorotUniform(seed))
    shape = windows.shape[1:]
    model = keras.Sequential([keras.Input(shape), encoder, decoder, keras.layers.Reshape(shape)])
    model.compile(keras.optimizers.Adam(3e-3), "mse", jit_compile=True)
    weights, rng = np.tile(weight / weight.mean(), (batch_size, 1)), np.random.default_rng(seed)
    errors = []
    for _ in range(updates):
        batch = windows[rng.integers(len(windows), size=batch_size)]
        model.reset_metrics()
        errors.append(model.train_on_batch(batch, batch, sample_weight=weights))
    return np.array(errors) / table.var(axis=0).mean()
