"""Warns of features on a scale that a network learns badly from."""

import warnings

import numpy as np
import pandas as pd

from btprep.errors import BtprepWarning
from btprep.layers.features import Features, compute_features

SAMPLE_BARS = 8_192
LARGEST = 20.0  # root mean square
SMALLEST = 0.01  # standard deviation
MOST_NAMED = 5


def warn_of_bad_scales(features: Features, bars: pd.DataFrame) -> None:
    """One BtprepWarning for all the channels that are far from unit scale on the first bars."""
    sample = compute_features(bars.iloc[: features.warmup + SAMPLE_BARS], features).to_numpy()[features.warmup :]
    if len(sample) < 2:
        return
    described = zip(features.channel_names, map(_fault, sample.T), strict=True)
    faults = [f"{name!r} {fault}" for name, fault in described if fault]
    if faults:
        more = f"; and {len(faults) - MOST_NAMED} more" if len(faults) > MOST_NAMED else ""
        warnings.warn(
            f"Badly scaled features: {'; '.join(faults[:MOST_NAMED])}{more}. A network learns best from values of "
            "about 1 in size. Wrap each in zscore(..., 256) or standardise(...), or divide it by its usual size.",
            BtprepWarning,
            stacklevel=2,
        )


def _fault(values: np.ndarray) -> str | None:
    if (magnitude := np.sqrt(np.mean(np.square(values)))) > LARGEST:
        return f"is about {magnitude:.3g} in size"
    if np.ptp(values) == 0:
        return f"is {values[0]:.3g} on all of the first {len(values):,} bars"
    if (spread := np.std(values)) < SMALLEST:
        return f"varies by only {spread:.2g}"
    return None
