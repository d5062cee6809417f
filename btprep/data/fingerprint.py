"""Telling whether two frames hold the same bars, without keeping either."""

import hashlib

import numpy as np
import pandas as pd

from btprep.data.names import PRICES


def fingerprint(bars: pd.DataFrame) -> str:
    """A digest of the times and prices. Saved runs hold it, so it must not change between releases."""
    digest = hashlib.sha256(np.ascontiguousarray(bars.index.as_unit("us").asi8, "<i8").data)
    for name in PRICES:
        digest.update(np.ascontiguousarray(bars[name], "<f8").data)
    return digest.hexdigest()
