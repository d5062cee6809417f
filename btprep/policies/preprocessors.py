"""Building and checking the user's network between the features and the encoder."""

import math
import warnings

import keras
import numpy as np

from btprep.encoders import probes
from btprep.errors import BtprepWarning, ConfigError
from btprep.policies.parts import explained, warn

PROBED_ROWS = 4096


def build_preprocessor(preprocessor: keras.Layer, channels: int, examples: probes.Examples) -> int:
    """Returns the channels of its output."""
    for part in preprocessor._flatten_layers():
        if any(layer.compute_dtype == "float64" for layer in part._flatten_layers(include_self=False)):
            part.autocast = False  # or Keras rounds the prices to float32 before a float64 layer inside sees them

    wanted = f"must turn [B, N, {channels}] into [B, N, C] for any N"
    with explained(preprocessor, f"{wanted}, but fails on that input"), warnings.catch_warnings():
        warnings.simplefilter("ignore", BtprepWarning)  # short inputs are meant
        preprocessor(keras.Input((None, channels), dtype="float64"))
        shapes = {rows: list(preprocessor(examples(rows)).shape) for rows in (63, 64)}
    for rows, shape in shapes.items():
        if len(shape) != 3 or shape[1] != rows:
            raise ConfigError(
                f"The preprocessor {probes.describe(preprocessor)} {wanted}, but it turns {rows} rows into {shape}. "
                'Keep every row, as padding="causal" does.'
            )
    return shape[2]


def check_preprocessor(preprocessor: keras.Layer, examples: probes.Examples) -> int:
    """Refuses one that cannot run along the series. Returns its lookback."""
    name, x = probes.describe(preprocessor), examples(probes.rows_to_probe(preprocessor, PROBED_ROWS))
    if culprit := probes.part_that_looks_ahead(preprocessor, x):
        raise ConfigError(
            f"The preprocessor looks ahead: the output of {culprit} depends on later bars. A row may depend on "
            'earlier rows only: use padding="causal", and mask any attention.'
        )
    if fault := probes.batch_fault(preprocessor, x):
        raise ConfigError(f"The preprocessor {name} {fault}.")
    lookback = getattr(preprocessor, "lookback", None)
    if lookback is None:
        lookback = probes.measure_lookback(preprocessor, x)
    if math.isinf(lookback):
        raise ConfigError(
            f"The preprocessor {name} is recurrent, or still depends on where its input began after "
            f"{PROBED_ROWS // 2:,} bars. Training runs it on stretches of bars, so put it in the encoder, or say how "
            "many bars it needs: preprocessor.lookback = 256."
        )
    takes_prices = np.abs(x).mean(axis=(0, 1)).max() > 10
    if takes_prices and any(each.dtype != "float64" for each in getattr(preprocessor, "inputs", None) or ()):
        warn(
            f"The preprocessor {name} takes raw values through a float32 input, which rounds small moves away. "
            'Start it with keras.Input((None, channels), dtype="float64") and btprep\'s own layers.'
        )
    return int(lookback)
