"""Refuse what cannot fit before allocating it: the system would rather kill the process than say no."""

import psutil

from btprep.errors import ConfigError


def require_memory(needed: float, what: str, way_out: str) -> None:
    free = psutil.virtual_memory().available
    if needed > free:
        raise ConfigError(
            f"{what} would take about {needed / 1e9:,.1f} GB of memory, but {free / 1e9:,.1f} GB is free. {way_out}"
        )
