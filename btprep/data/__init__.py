"""Reads, checks, splits and generates bars. Nothing here loads TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

from btprep.data.io.options import ReadOptions as ReadOptions

if TYPE_CHECKING:
    from btprep.data.io.reader import read_bars
    from btprep.data.splitting import split

__all__ = ["read_bars", "split"]

# Loaded on first use, so that `btprep --help` can list the options without waiting for pandas.
_HOMES = {"read_bars": "io.reader", "split": "splitting"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
